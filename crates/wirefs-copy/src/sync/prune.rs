//! `--delete`: removing what only the destination has.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Table;
use super::partial::remove_stray;
use super::run::{Action, Run};
use super::update::{Item, Linked, update};
use crate::attributes::OWNER_BITS;
use crate::entry::{Entry, MAX_DEPTH, too_deep};
use crate::failure::{At, Failure, Result};
use crate::info::Info;

const REMOVALS_IN_FLIGHT: usize = 32;

fn folded(name: &OsStr) -> String {
    name.to_string_lossy().to_lowercase()
}

/// Compares the folder at `path` once more, so that it goes by what the source has now.
pub(super) async fn prune(run: &Run, path: &Path) -> Result<()> {
    let (top, _) = run.destination.get().expect("a folder to prune has been entered");
    let (from, to) = tokio::try_join!(run.source.descend(path), top.descend(path))?;
    let (mut table, mut listing) = (Table::read(&to).await?, from.list().await?);
    let (mut blocked, mut respelled) = (Vec::new(), HashSet::new());
    while let entries @ [_, ..] = &listing.next().await.at(&from.shown)?[..] {
        for (name, info) in entries {
            let (filter, path) = (&run.plan.filter, path.join(name));
            match table.take(name) {
                // Where letter case is ignored, its copy is there under another spelling.
                None if !run.is_dry() && to.child(name).info_if_any().await?.is_some() => {
                    respelled.insert(folded(name));
                }
                Some(found) if found.is_dir() && is_file_to_copy(info) && filter.covers(&path) => {
                    blocked.extend(
                        (!filter.excludes(&path, false)).then(|| (name.clone(), *info, found)),
                    );
                }
                _ => {}
            }
        }
    }
    if !run.is_dry() {
        to.allow(OWNER_BITS, to.info().await?.mode).await;
    }
    let remove = async {
        if run.plan.filter.covers(path) {
            let extras = table.unmatched().filter(|(name, _)| !respelled.contains(&folded(name)));
            remove_all(run, &to, path, extras.collect()).await?;
        }
        for (name, info, found) in blocked {
            let (from, to, path) = (from.child(&name), to.child(&name), path.join(&name));
            if !remove_tree(run, &to, &found, &path).await? {
                let cause = "a folder with excluded names has the name of a file to be copied";
                return Err(Failure::new(&to.shown, ErrorKind::IsADirectory, cause));
            }
            let item = Item { from, info, to, found: None, path, partials: Vec::new() };
            update(run, item, Linked::of(run, &info)).await?;
        }
        Ok(())
    };
    let removed = remove.await;
    removed.and(run.job().finish_folder((&from, &from.info().await?), &to, false).await)
}

fn is_file_to_copy(info: &Info) -> bool {
    !info.is_dir() && info.kind != wirefs_client::FileKind::Other
}

/// Removes `names` from the entered `folder`, but for what is excluded. Returns whether all went.
async fn remove_all(
    run: &Run,
    folder: &Entry,
    path: &Path,
    names: Vec<(&OsStr, &Info)>,
) -> Result<bool> {
    let (mut files, mut is_empty) = (Vec::new(), true);
    for (name, info) in names {
        let path = path.join(name);
        if run.plan.filter.excludes(&path, info.is_dir()) {
            is_empty = false;
        } else if info.is_dir() {
            is_empty &= Box::pin(remove_tree(run, &folder.child(name), info, &path)).await?;
        } else {
            files.push(name);
        }
    }
    let remove = async |name| {
        run.job().check()?;
        run.announce(Action::Delete, &path.join(name));
        if !run.is_dry() {
            remove_stray(&folder.child(name)).await?;
        }
        run.job().progress.deleted.fetch_add(1, Relaxed);
        Ok(())
    };
    stream::iter(files)
        .map(remove)
        .buffer_unordered(REMOVALS_IN_FLIGHT)
        .try_collect::<()>()
        .await?;
    Ok(is_empty)
}

async fn remove_tree(run: &Run, entry: &Entry, info: &Info, path: &Path) -> Result<bool> {
    run.job().check()?;
    if path.iter().count() >= MAX_DEPTH {
        return Err(too_deep(&entry.shown));
    }
    if info.file_id == run.source_id && entry.is_same_as(&run.source).await? {
        return Err(Failure::new(
            &entry.shown,
            ErrorKind::InvalidInput,
            "will not delete the source",
        ));
    }
    if !run.is_dry() {
        entry.allow(OWNER_BITS, info.mode).await;
    }
    let folder = entry.enter().await?;
    let mut table = Table::read(&folder).await?;
    for partial in table.take_other_partials().iter().filter(|_| !run.is_dry()) {
        remove_stray(&folder.child(partial.to_string().as_ref())).await?;
    }
    if !remove_all(run, &folder, path, table.unmatched().collect()).await? {
        return Ok(false);
    }
    run.announce(Action::Delete, path);
    if !run.is_dry() {
        entry.remove_dir().await?;
    }
    run.job().progress.deleted.fetch_add(1, Relaxed);
    Ok(true)
}
