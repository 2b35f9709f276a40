//! Listing a server's folders, and adding up what they hold.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use wirefs_client::{Client, FileKind, Metadata, Node};

use crate::entry::{MAX_DEPTH, too_deep};
use crate::failure::{At, Result, missing_or_hidden};
use crate::job::Job;
use crate::location::Location;

/// A name in a listing.
pub struct Listed {
    pub name: OsString,
    pub metadata: Metadata,
    /// Where a symbolic link points, if that was asked for.
    pub target: Option<PathBuf>,
}

pub struct Folder {
    client: Client,
    shown: PathBuf,
    depth: usize,
}

/// The entry that `location` names, which can be listed if it is a folder or leads to one.
pub async fn look_at(location: &Location, job: &Job) -> Result<(Listed, Option<Folder>)> {
    let (shown, url) = (location.shown(), location.url()?);
    let (client, name) = job.servers.locate(url).await.at(&shown)?;
    let node = client.symlink_node(&name).await.map_err(missing_or_hidden).at(&shown)?;
    let folder = name.as_os_str().is_empty().then_some(Folder { client, shown, depth: 0 });
    let target = node.read_link().await.ok();
    Ok((Listed { name: name.into(), metadata: node.metadata().clone(), target }, folder))
}

impl Folder {
    /// Its entries, in the order of their bytes.
    pub async fn list(&self, with_targets: bool, with_hidden: bool) -> Result<Vec<Listed>> {
        let mut listing = self.client.read_dir("").await.at(&self.shown)?;
        let mut entries = Vec::new();
        while let Some(entry) = listing.next_entry().await.at(&self.shown)? {
            if with_hidden || !entry.name.as_encoded_bytes().starts_with(b".") {
                let target = match with_targets && entry.metadata.kind == FileKind::Symlink {
                    true => self.client.read_link(&entry.name).await.ok(),
                    false => None,
                };
                entries.push(Listed { name: entry.name, metadata: entry.metadata, target });
            }
        }
        entries.sort_by(|first, second| first.name.cmp(&second.name));
        Ok(entries)
    }

    /// Its subfolder `name`. A symbolic link is refused.
    pub async fn enter(&self, name: &Path) -> Result<Self> {
        let (shown, depth) = (self.shown.join(name), self.depth + 1);
        if depth >= MAX_DEPTH {
            return Err(too_deep(&shown));
        }
        let client = self.client.symlink_node(name).await.and_then(Node::try_into).at(&shown)?;
        Ok(Self { client, shown, depth })
    }
}

/// Adds up sizes as du(1) does: a file with several names counts once.
pub struct Usage<'a> {
    job: &'a Job,
    /// Lengths, and not the space that files take.
    is_apparent: bool,
    counted: HashSet<(u64, u64)>,
}

impl<'a> Usage<'a> {
    pub fn new(job: &'a Job, is_apparent: bool) -> Self {
        Self { job, is_apparent, counted: HashSet::new() }
    }

    pub fn of_entry(&mut self, metadata: &Metadata) -> u64 {
        let is_dir = metadata.kind == FileKind::Dir;
        let id = (metadata.file_system_id, metadata.file_id);
        match self.is_apparent {
            _ if !is_dir && metadata.links > 1 && !self.counted.insert(id) => 0,
            true if is_dir => 0,
            true => metadata.len,
            false => metadata.used_bytes,
        }
    }

    /// What is in `folder`. `report` hears of each subfolder's total, after those inside it, with
    /// its path from `path`. Folders that cannot be read go to the job, and count as empty.
    pub async fn of_contents(
        &mut self,
        folder: &Folder,
        path: &Path,
        report: &mut impl FnMut(&Path, usize, u64) -> std::io::Result<()>,
    ) -> std::io::Result<u64> {
        let (mut total, mut subfolders) = (0u64, Vec::new());
        let add_files = async {
            let mut listing = folder.client.read_dir("").await?;
            while let Some(entry) = listing.next_entry().await? {
                let bytes = self.of_entry(&entry.metadata);
                match entry.metadata.kind {
                    FileKind::Dir => subfolders.push((entry.name, bytes)),
                    _ => total = total.saturating_add(bytes),
                }
            }
            wirefs_client::Result::Ok(())
        };
        let added = add_files.await;
        self.job.note(added.at(&folder.shown));
        subfolders.sort();
        for (name, mut bytes) in subfolders {
            let path = path.join(&name);
            match folder.enter(name.as_ref()).await {
                Ok(inner) => {
                    let contents = Box::pin(self.of_contents(&inner, &path, report)).await?;
                    bytes = bytes.saturating_add(contents);
                }
                Err(failure) if failure.kind() == ErrorKind::NotFound => continue,
                Err(failure) => self.job.note(Err(failure)),
            }
            report(&path, folder.depth + 1, bytes)?;
            total = total.saturating_add(bytes);
        }
        Ok(total)
    }
}
