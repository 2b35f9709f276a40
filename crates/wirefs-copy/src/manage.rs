//! Making and removing names on a server.

use std::io::ErrorKind;
use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use wirefs_client::{Client, DirEntry, FileKind};

use crate::ends;
use crate::entry::{MAX_DEPTH, Side, too_deep};
use crate::failure::{At, Failure, Result, missing_or_hidden};
use crate::job::Job;
use crate::location::Location;

/// How many names are read before they are removed. Some servers skip entries when a folder
/// changes during a listing, so each batch comes from a new one.
const REMOVAL_BATCH: usize = 4096;
const REMOVALS_IN_FLIGHT: usize = 32;

/// With `parents`, makes the missing folders above it too, and accepts one that exists.
pub async fn make_folder(location: &Location, parents: bool, mode: u32, job: &Job) -> Result<()> {
    let (url, shown) = (location.url()?, location.shown());
    let (mut above, mut missing) = (url.path.as_path(), Vec::new());
    let mut folder = loop {
        match (job.servers.open_dir(url, above).await, above.parent().zip(above.file_name())) {
            (Err(error), Some((parent, name)))
                if error.kind() == ErrorKind::NotFound && (parents || missing.is_empty()) =>
            {
                missing.push(name);
                above = parent;
            }
            (Err(error), _) => return Err(missing_or_hidden(error)).at(&shown),
            (Ok(folder), _) => break folder,
        }
    };
    if missing.is_empty() && !parents {
        return Err(Failure::new(&shown, ErrorKind::AlreadyExists, "it already exists"));
    }
    for name in missing.iter().rev() {
        folder = match folder.create_dir(name, mode).await {
            Err(error) if parents && error.kind() == ErrorKind::AlreadyExists => {
                folder.open_dir(name).await
            }
            made => made,
        }
        .at(&shown)?;
    }
    Ok(())
}

/// Removes a file or a link, or with `recursive` a folder and all in it. It follows no link, and
/// stops at the first failure.
pub async fn remove(location: &Location, recursive: bool, job: &Job) -> Result<()> {
    let entry = ends::open_name(location, job, "remove").await?;
    match (entry.info().await?.kind, &entry.folder) {
        (FileKind::Dir, Side::Remote(folder)) if recursive => {
            // A name that goes missing inside does not mean that the folder is gone.
            remove_tree(folder, &entry.name, &entry.shown, 0).await.map_err(Failure::unexpected)
        }
        (FileKind::Dir, _) => {
            let cause = "it is a folder: add -r to remove it";
            Err(Failure::new(&entry.shown, ErrorKind::IsADirectory, cause))
        }
        _ => entry.remove_file().await,
    }
}

async fn remove_tree(parent: &Client, name: &Path, shown: &Path, depth: usize) -> Result<()> {
    if depth >= MAX_DEPTH {
        return Err(too_deep(shown));
    }
    let folder: Client = parent.symlink_node(name).await.and_then(TryInto::try_into).at(shown)?;
    loop {
        let (mut listing, mut batch) = (folder.read_dir("").await.at(shown)?, Vec::new());
        while batch.len() < REMOVAL_BATCH
            && let Some(entry) = listing.next_entry().await.at(shown)?
        {
            batch.push(entry);
        }
        let is_last = batch.len() < REMOVAL_BATCH;
        let (folders, files): (Vec<_>, Vec<_>) =
            batch.into_iter().partition(|entry| entry.metadata.kind == FileKind::Dir);
        let removals = stream::iter(files).map(async |DirEntry { name, .. }| {
            match folder.remove_file(&name).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                outcome => outcome.at(&shown.join(name)),
            }
        });
        removals.buffer_unordered(REMOVALS_IN_FLIGHT).try_collect::<()>().await?;
        for DirEntry { name, .. } in folders {
            Box::pin(remove_tree(&folder, name.as_ref(), &shown.join(&name), depth + 1)).await?;
        }
        if is_last {
            return parent.remove_dir(name).await.at(shown);
        }
    }
}
