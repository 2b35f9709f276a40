//! Finds a file to read on a target that cannot be written.

use std::collections::VecDeque;
use std::fs::File;
use std::path::{Path, PathBuf};

use wirefs_bench::Target;
use wirefs_client::{Client, FileKind};

use crate::scratch::Files;
use crate::units::MIB;

/// How many names are looked at, nearest first.
const NAMES_LIMIT: usize = 2000;
/// How much of the file is read. Its speed is not known beforehand, so this is small.
const BYTES_LIMIT: u64 = 64 * MIB;

/// A name, with its length unless it is a folder.
type Entry = (PathBuf, Option<u64>);

pub fn largest(target: Target, most_bytes: u64) -> Option<Files> {
    let most_bytes = most_bytes.min(BYTES_LIMIT);
    let (name, bytes) = match &target {
        Target::Local(top) => {
            let is_readable = |name: &Path| File::open(top.join(name)).is_ok();
            search(|folder| list_local(&top.join(folder)), is_readable, most_bytes)?
        }
        Target::Remote(url) => {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            let client = runtime.block_on(Client::connect(&url.parse().ok()?)).ok()?;
            let is_readable = |name: &Path| {
                runtime.block_on(async { client.read_at(name, client.buffer(1)?, 0).await }).is_ok()
            };
            let found = search(
                |folder| runtime.block_on(list_remote(&client, folder)),
                is_readable,
                most_bytes,
            );
            let _ = runtime.block_on(client.disconnect());
            found?
        }
    };
    let mut files = Files::new(target, bytes.min(most_bytes) / MIB * MIB);
    files.existing = Some(name);
    Some(files)
}

fn search(
    list: impl Fn(&Path) -> Vec<Entry>,
    is_readable: impl Fn(&Path) -> bool,
    enough_bytes: u64,
) -> Option<(PathBuf, u64)> {
    let (mut folders, mut names, mut best) = (VecDeque::from([PathBuf::new()]), 0, (None, MIB - 1));
    while let Some(folder) =
        folders.pop_front().filter(|_| names < NAMES_LIMIT && best.1 < enough_bytes)
    {
        for (name, bytes) in list(&folder) {
            let path = folder.join(name);
            names += 1;
            match bytes {
                None => folders.push_back(path),
                Some(bytes) if bytes > best.1 && is_readable(&path) => best = (Some(path), bytes),
                Some(_) => {}
            }
        }
    }
    Some((best.0?, best.1))
}

fn list_local(folder: &Path) -> Vec<Entry> {
    let entries = folder.read_dir().into_iter().flatten().flatten().take(NAMES_LIMIT);
    let entry = |entry: std::fs::DirEntry| {
        let found = entry.metadata().ok().filter(|found| found.is_file() || found.is_dir())?;
        Some((entry.file_name().into(), found.is_file().then_some(found.len())))
    };
    entries.filter_map(entry).collect()
}

async fn list_remote(client: &Client, folder: &Path) -> Vec<Entry> {
    let (Ok(mut listing), mut entries) = (client.read_dir(folder).await, Vec::new()) else {
        return Vec::new();
    };
    while let (true, Ok(Some(entry))) = (entries.len() < NAMES_LIMIT, listing.next_entry().await) {
        match entry.metadata.kind {
            FileKind::File => entries.push((entry.name.into(), Some(entry.metadata.len))),
            FileKind::Dir => entries.push((entry.name.into(), None)),
            _ => {}
        }
    }
    entries
}
