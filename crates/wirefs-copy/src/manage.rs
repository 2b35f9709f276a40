//! Listing, making and removing names on a server.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use wirefs_client::{Client, DirEntry, FileKind, Metadata, Url};

use crate::location::{At, Failure, Location, Result, missing_or_hidden};
use crate::tree::{MAX_DEPTH, too_deep};

/// How many names are read before they are removed. Some servers skip entries when a folder
/// changes during a listing, so each batch comes from a new one.
const REMOVAL_BATCH: usize = 4096;
const REMOVALS_IN_FLIGHT: usize = 32;

fn url(location: &Location) -> Result<&Url> {
    match location {
        Location::Remote { url, .. } => Ok(url),
        _ => Err(Failure::new(&location.shown(), ErrorKind::InvalidInput, "not an nfs:// URL")),
    }
}

async fn connect_at(url: &Url, path: &Path) -> wirefs_client::Result<Client> {
    let mut url = url.clone();
    url.path = path.into();
    Client::connect(&url).await
}

/// The outcome of the work is what counts, so a failure to say goodbye is not reported.
async fn then_disconnect<T>(client: Client, work: impl AsyncFnOnce(&Client) -> T) -> T {
    let outcome = work(&client).await;
    let _ = client.disconnect().await;
    outcome
}

/// A name in a listing.
pub struct Listed {
    pub name: OsString,
    pub metadata: Metadata,
    /// Where a symbolic link points, if that was asked for.
    pub target: Option<PathBuf>,
}

/// The entries of a folder in the order of their bytes, or the one entry of anything else.
pub async fn list(
    location: &Location,
    with_targets: bool,
    with_hidden: bool,
) -> Result<Vec<Listed>> {
    let shown = location.shown();
    let (client, name) = Client::locate(url(location)?).await.at(&shown)?;
    let list = async |client: &Client| {
        let mut entries = Vec::new();
        if name.as_os_str().is_empty() {
            let mut listing = client.read_dir("").await?;
            while let Some(DirEntry { name, metadata, .. }) = listing.next_entry().await? {
                if with_hidden || !name.as_encoded_bytes().starts_with(b".") {
                    entries.push(Listed { name, metadata, target: None });
                }
            }
        } else {
            let metadata = client.symlink_metadata(&name).await?;
            entries.push(Listed { name: name.into(), metadata, target: None });
        }
        for entry in &mut entries {
            if with_targets && entry.metadata.kind == FileKind::Symlink {
                entry.target = client.read_link(&entry.name).await.ok();
            }
        }
        entries.sort_by(|first, second| first.name.cmp(&second.name));
        wirefs_client::Result::Ok(entries)
    };
    then_disconnect(client, list).await.map_err(missing_or_hidden).at(&shown)
}

/// With `parents`, makes the missing folders above it too, and accepts one that exists.
pub async fn make_folder(location: &Location, parents: bool, mode: u32) -> Result<()> {
    let (url, shown) = (url(location)?, location.shown());
    let (mut above, mut missing) = (url.path.as_path(), Vec::new());
    let client = loop {
        match (connect_at(url, above).await, above.parent().zip(above.file_name())) {
            (Err(error), Some((parent, name)))
                if error.kind() == ErrorKind::NotFound && (parents || missing.is_empty()) =>
            {
                missing.push(name);
                above = parent;
            }
            (connected, _) => break connected.at(&shown)?,
        }
    };
    let make = async |client: &Client| {
        if missing.is_empty() && !parents {
            return Err(Failure::new(&shown, ErrorKind::AlreadyExists, "it already exists"));
        }
        let mut folder = client.clone();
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
    };
    then_disconnect(client, make).await
}

/// Removes a file or a link, or with `recursive` a folder and all in it. It follows no link, and
/// stops at the first failure.
pub async fn remove(location: &Location, recursive: bool) -> Result<()> {
    let (url, shown) = (url(location)?, location.shown());
    let (Some(parent), Some(name)) = (url.path.parent(), location.name()) else {
        return Err(Failure::new(&shown, ErrorKind::InvalidInput, "will not remove /, . or .."));
    };
    let remove = async |folder: &Client| match folder.symlink_metadata(name).await.at(&shown)?.kind
    {
        FileKind::Dir if recursive => remove_tree(folder, name.as_ref(), &shown, 0).await,
        FileKind::Dir => Err(Failure::new(
            &shown,
            ErrorKind::IsADirectory,
            "it is a folder: add -r to remove it",
        )),
        _ => folder.remove_file(name).await.at(&shown),
    };
    then_disconnect(connect_at(url, parent).await.at(&shown)?, remove).await
}

async fn remove_tree(parent: &Client, name: &Path, shown: &Path, depth: usize) -> Result<()> {
    if depth >= MAX_DEPTH {
        return Err(too_deep(shown));
    }
    let folder = parent.open_dir(name).await.at(shown)?;
    let listed_id = parent.symlink_metadata(name).await.at(shown)?.file_id;
    if folder.metadata("").await.at(shown)?.file_id != listed_id {
        return Err(Failure::new(shown, ErrorKind::Other, "it was replaced during its removal"));
    }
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
