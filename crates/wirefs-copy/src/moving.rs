//! Moving: a rename where one will do, and otherwise a copy and then a removal.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use wirefs_client::FileKind;

use crate::attributes::OWNER_BITS;
use crate::copy::several_need_a_folder;
use crate::ends::{self, Role};
use crate::entry::{Entry, Side};
use crate::failure::{At, Failure, Result};
use crate::info::Info;
use crate::job::Job;
use crate::location::Location;
use crate::sync::{self, Compare, Plan, Table};

/// Moves as mv(1) does: into `destination` if it is a folder, and otherwise to that name.
/// The arguments must have passed [`check_usage`](crate::check_usage). Failures go to `job`.
pub async fn move_to(sources: &[Location], destination: &Location, job: &Arc<Job>) {
    job.note(move_all(sources, destination, job).await);
}

async fn move_all(sources: &[Location], destination: &Location, job: &Arc<Job>) -> Result<()> {
    let (target, found) = ends::open_stored(destination, Role::Target, job).await?;
    let is_folder = found.is_some_and(|info| info.is_dir());
    if sources.len() > 1 && !is_folder {
        return Err(several_need_a_folder(destination));
    }
    let mut names = HashSet::new();
    for source in sources.iter().take_while(|_| job.check().is_ok()) {
        let step = async {
            let refuse = |at: &Location, kind, cause| Err(Failure::new(&at.shown(), kind, cause));
            let from = ends::open_name(source, job, "move").await?;
            let info = from.info().await?;
            let to = match is_folder {
                _ if !names.insert(from.name.clone()) => {
                    let cause = "not moved, since an earlier source has the same name";
                    return refuse(source, ErrorKind::AlreadyExists, cause);
                }
                _ if source.ends_in_slash() && !info.is_dir() => {
                    return refuse(source, ErrorKind::NotADirectory, "not a folder");
                }
                true => target.child(from.name.as_os_str()),
                false if destination.ends_in_slash() && !info.is_dir() => {
                    return refuse(destination, ErrorKind::NotFound, "no such folder");
                }
                false => ends::open_name(destination, job, "replace").await?,
            };
            move_one(&from, info, &to, job).await
        };
        job.note(step.await);
    }
    Ok(())
}

async fn move_one(from: &Entry, info: Info, to: &Entry, job: &Arc<Job>) -> Result<()> {
    let refuse = |kind, cause| Err(Failure::new(&to.shown, kind, cause));
    match to.info_if_any().await? {
        Some(_) if from.is_same_as(to).await? => return Err(same_file(from)),
        Some(found) if found.is_dir() && !info.is_dir() => {
            return refuse(ErrorKind::IsADirectory, "it is a folder");
        }
        Some(found) if !found.is_dir() && info.is_dir() => {
            return refuse(ErrorKind::NotADirectory, "not a folder");
        }
        Some(found) if found.is_dir() && !Table::read(&to.enter().await?).await?.is_empty() => {
            return refuse(ErrorKind::DirectoryNotEmpty, "the folder is not empty");
        }
        _ => {}
    }
    if let (Side::Remote(source), Side::Remote(target)) = (&from.folder, &to.folder) {
        match source.rename_into(&from.name, target, &to.name).await {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
            renamed => return renamed.at(&from.shown),
        }
    }
    let failures = job.progress.failures.load(Relaxed);
    let plan = Plan { compare: Compare::Nothing, ..Plan::default() };
    sync::run((from.clone(), info), to.clone(), plan, job).await?;
    job.check()?;
    if job.progress.failures.load(Relaxed) > failures {
        return Err(Failure::new(&from.shown, ErrorKind::Other, "not removed, after a failure"));
    }
    remove_copied(from, to, job).await
}

fn same_file(from: &Entry) -> Failure {
    Failure::new(&from.shown, ErrorKind::InvalidInput, "it is the same file as its destination")
}

/// Removes only what is at `to` as well, so that nothing that came or changed meanwhile is lost.
async fn remove_copied(from: &Entry, to: &Entry, job: &Job) -> Result<()> {
    job.check()?;
    let (info, copy) = tokio::try_join!(from.info(), to.info_if_any())?;
    let is_there = copy.is_some_and(|copy| match info.kind {
        FileKind::File => copy.kind == info.kind && copy.len == info.len && info.has_time_of(&copy),
        kind => copy.kind == kind,
    });
    if !is_there {
        return Err(Failure::new(&from.shown, ErrorKind::Other, "not removed: its copy differs"));
    }
    if copy.is_some_and(|copy| copy.file_id == info.file_id) && from.is_same_as(to).await? {
        return Err(same_file(from));
    }
    if !info.is_dir() {
        return from.remove_file().await;
    }
    let (inside, copies) = tokio::try_join!(from.enter(), to.enter())?;
    inside.allow(OWNER_BITS, info.mode).await;
    for (name, _) in Table::read(&inside).await?.unmatched() {
        job.note(Box::pin(remove_copied(&inside.child(name), &copies.child(name), job)).await);
    }
    from.remove_dir().await
}
