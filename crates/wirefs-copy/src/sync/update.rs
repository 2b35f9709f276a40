//! Bringing one file or link up to date.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::OwnedMutexGuard;
use wirefs_client::FileKind;

use super::partial::{Partial, Unfinished, remove_stray};
use super::run::{Action, Compare, FirstName, Run};
use crate::contents::{CHANGED, not_copied};
use crate::entry::Entry;
use crate::failure::{Failure, Result};
use crate::file::File;
use crate::info::Info;
use crate::temporary::whole_or_not_at_all;
use crate::tree::copy_link;

/// A name of the source, and what the destination has of it.
pub(super) struct Item {
    pub from: Entry,
    pub info: Info,
    pub to: Entry,
    pub found: Option<Info>,
    /// From the top of either tree.
    pub path: PathBuf,
    pub partials: Vec<(Partial, Info)>,
}

/// One of a file's several names. The first to be met holds the lock from then on.
pub(super) enum Linked {
    First(OwnedMutexGuard<Option<(PathBuf, (u64, u64))>>),
    Later(Arc<FirstName>),
}

impl Linked {
    pub fn of(run: &Run, info: &Info) -> Option<Self> {
        let first = run.first_name_of(info)?;
        Some(first.clone().try_lock_owned().map_or(Self::Later(first), Self::First))
    }
}

/// Whether the listings alone show that `found` needs no copy.
pub(super) fn looks_current(run: &Run, info: &Info, found: &Info) -> bool {
    run.plan.compare == Compare::SizeAndTime
        && (info.kind, found.kind) == (FileKind::File, FileKind::File)
        && info.len == found.len
        && info.has_time_of(found)
}

pub(super) async fn update(run: &Run, item: Item, linked: Option<Linked>) -> Result<()> {
    let mut first = match linked {
        None => return update_alone(run, item).await.map(drop),
        Some(Linked::First(first)) => first,
        Some(Linked::Later(first)) => first.lock_owned().await,
    };
    if let Some((path, id)) = first.clone() {
        drop(first);
        return link(run, item, &path, id).await;
    }
    let (to, path) = (item.to.clone(), item.path.clone());
    if update_alone(run, item).await? {
        let id = if run.is_dry() { to.info().await.ok() } else { Some(to.info().await?) };
        *first = Some((path, id.map_or((0, 0), |copy| copy.id())));
    }
    Ok(())
}

/// Returns whether the copy is there now.
async fn update_alone(run: &Run, item: Item) -> Result<bool> {
    let (job, source) = (run.job(), (&item.from, &item.info));
    if item.info.kind == FileKind::Other {
        job.warn(Err(not_copied(&item.from.shown)));
        return Ok(false);
    }
    if let Some(found) = item.found
        && has_same_contents(run, &item, &found).await?
    {
        remove_partials(run, &item).await?;
        let differed = job.align(source, (&item.to, found)).await;
        match differed {
            Ok(true) => {
                run.announce(Action::Update, &item.path);
                job.progress.updated.fetch_add(1, Relaxed)
            }
            _ => job.progress.unchanged.fetch_add(1, Relaxed),
        };
        job.warn(differed.map(drop));
        return Ok(true);
    }
    if !make_way(run, &item).await? {
        return Ok(false);
    }
    run.announce(Action::Copy, &item.path);
    match item.info.kind {
        kind if run.is_dry() => {
            let bytes = if kind == FileKind::File { item.info.len } else { 0 };
            job.progress.sent_bytes.fetch_add(bytes, Relaxed);
            job.progress.files.fetch_add(1, Relaxed);
        }
        FileKind::Symlink => {
            remove_partials(run, &item).await?;
            copy_link(job, source, &temporary(run, &item), &item.to).await?;
        }
        _ => {
            let source = Arc::new(item.from.open().await?);
            copy_file(run, item, &source).await.and(source.close().await)?;
        }
    }
    Ok(true)
}

fn temporary(run: &Run, item: &Item) -> Entry {
    Partial::new(&item.to, &item.info, run.id).beside(&item.to)
}

async fn remove_partials(run: &Run, item: &Item) -> Result<()> {
    for (partial, _) in item.partials.iter().filter(|_| !run.is_dry()) {
        remove_stray(&partial.beside(&item.to)).await?;
    }
    Ok(())
}

async fn has_same_contents(run: &Run, item: &Item, found: &Info) -> Result<bool> {
    match item.info.kind {
        kind if kind != found.kind || run.plan.compare == Compare::Nothing => Ok(false),
        FileKind::Symlink => Ok(item.from.read_link().await? == item.to.read_link().await?),
        _ if run.plan.compare == Compare::Contents && item.info.len == found.len => {
            // A copy that cannot be read is as good as a different one.
            let Ok(copy) = item.to.open().await.map(Arc::new) else { return Ok(false) };
            let source = Arc::new(item.from.open().await?);
            let difference = run.transfer.first_difference(&source, &copy, item.info).await;
            source.close().await.and(copy.close().await)?;
            Ok(difference?.is_none())
        }
        _ => Ok(looks_current(run, &item.info, found)),
    }
}

/// Removes an empty folder that has the name. A full one is left for `--delete`, and the result
/// is then false.
async fn make_way(run: &Run, item: &Item) -> Result<bool> {
    if !item.found.is_some_and(|found| found.is_dir()) {
        return Ok(true);
    }
    if run.plan.deletes {
        run.prune_later(item.path.parent().unwrap_or(Path::new("")));
        return Ok(false);
    }
    let is_empty = super::Table::read(&item.to.enter().await?).await?.is_empty();
    match is_empty {
        true if run.is_dry() => Ok(true),
        true => item.to.remove_dir().await.map(|()| true),
        false => {
            let cause = "a folder has the name of a file to be copied; --delete would remove it";
            Err(Failure::new(&item.to.shown, ErrorKind::IsADirectory, cause))
        }
    }
}

async fn copy_file(run: &Run, item: Item, source: &Arc<File>) -> Result<()> {
    let (job, transfer) = (run.job(), &run.transfer);
    let info = transfer.examine(source).await?;
    let fresh = Partial::new(&item.to, &info, run.id);
    let copy = Arc::new(Unfinished::start(&item.to, fresh, item.partials).await?);
    job.progress.resumed_bytes.fetch_add(copy.recorded_bytes(), Relaxed);
    job.progress.bytes.fetch_add(copy.recorded_bytes(), Relaxed);
    let fill = async {
        transfer.begin(source, &copy.file, info).await?;
        let last_segment = copy.fill(transfer, (source, info), &run.unrecorded).await?;
        transfer.conclude(source, &copy.file, info).await?;
        job.finish_file((&item.from, &info), (&copy.entry(), &copy.file)).await?;
        job.check().map(|()| last_segment)
    };
    let filled = fill.await;
    let (temporary, can_resume, file) =
        (copy.entry(), copy.recorded_bytes() > 0, copy.file.clone());
    drop(copy);
    let named = match (filled, file.close().await) {
        (Ok(_last_segment), Ok(())) => temporary.rename_to(&item.to.name).await,
        (filled, closed) => filled.and(closed),
    };
    match &named {
        Ok(()) => _ = job.progress.files.fetch_add(1, Relaxed),
        Err(failure) if can_resume && failure.kind() != CHANGED => {}
        Err(_) => _ = temporary.remove_file().await,
    }
    named
}

/// Makes `item` a further name of the copy at `path`, whose id is `id`.
async fn link(run: &Run, item: Item, path: &Path, id: (u64, u64)) -> Result<()> {
    remove_partials(run, &item).await?;
    if item.found.is_some_and(|found| found.id() == id) {
        run.job().progress.unchanged.fetch_add(1, Relaxed);
        return Ok(());
    }
    if !make_way(run, &item).await? {
        return Ok(());
    }
    run.announce(Action::Link, &item.path);
    if let (false, Some((top, _)), Some(name)) =
        (run.is_dry(), run.destination.get(), path.file_name())
    {
        let first = top.descend(path.parent().unwrap_or(Path::new(""))).await?.child(name);
        let temporary = temporary(run, &item);
        whole_or_not_at_all(&temporary, &item.to, temporary.hard_link(&first)).await?;
    }
    run.job().progress.files.fetch_add(1, Relaxed);
    Ok(())
}
