//! What the arguments of a copy mean: what goes where, and under which name.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::contents::{Transfer, changed_meanwhile};
use crate::ends::{self, End, Role, client_of};
use crate::entry::{Entry, Side};
use crate::failure::{At, Failure, Result};
use crate::info::Info;
use crate::job::{Job, Options};
use crate::location::Location;
use crate::tree::{Claims, Copier};

/// Refuses arguments that cannot be right, before anything is touched.
pub fn check_usage(
    sources: &[Location],
    destination: &Location,
    options: Options,
) -> Result<(), &'static str> {
    let is_remote = |location: &Location| matches!(location, Location::Remote { .. });
    let is_standard = |location: &Location| matches!(location, Location::Standard);
    if !is_remote(destination) && !sources.iter().all(is_remote) {
        Err("the source or the destination must be a URL such as nfs://HOST/PATH")
    } else if options.verify && sources.iter().chain([destination]).any(is_standard) {
        Err("--verify reads both ends twice, which a pipe does not allow")
    } else {
        Ok(())
    }
}

/// Copies as cp(1) does: into `destination` if it is a folder, and otherwise to that name.
/// The arguments must have passed [`check_usage`]. Failures go to `job`.
pub async fn copy(sources: &[Location], destination: &Location, job: &Arc<Job>) {
    job.note(copy_all(sources, destination, job).await);
}

pub(crate) fn several_need_a_folder(destination: &Location) -> Failure {
    let cause = "several sources need a folder that exists to go into";
    Failure::new(&destination.shown(), ErrorKind::NotADirectory, cause)
}

/// Whether two of `sources` may lead to one name.
fn may_collide(sources: &[Location]) -> bool {
    let mut names = HashSet::new();
    sources.len() > 1 && !sources.iter().all(|it| it.name().is_some_and(|name| names.insert(name)))
}

async fn copy_all(sources: &[Location], destination: &Location, job: &Arc<Job>) -> Result<()> {
    let to = ends::open(destination, Role::Target, job).await?;
    if sources.len() > 1 && to.entry().is_some() && to.folder().is_none() {
        return Err(several_need_a_folder(destination));
    }
    let (mut tasks, claims) = (JoinSet::new(), may_collide(sources).then(Claims::default));
    for source in sources.iter().take_while(|_| job.check().is_ok()) {
        let start = async {
            let from = ends::open(source, Role::Source, job).await?;
            let client = client_of(to.entry().into_iter().chain(from.entry()));
            let transfer = Transfer { job: job.clone(), client };
            let copier = Copier { transfer, claims: claims.clone() };
            dispatch(&copier, (source, from), (destination, &to), &mut tasks).await
        };
        job.note(start.await);
    }
    tasks.join_all().await;
    match to.entry() {
        Some(entry) => entry.sync_folder().await,
        None => Ok(()),
    }
}

async fn dispatch(
    copier: &Copier,
    (source, from): (&Location, End),
    (destination, to): (&Location, &End),
    tasks: &mut JoinSet<()>,
) -> Result<()> {
    let refuse = |end: &Location, kind, cause| Err(Failure::new(&end.shown(), kind, cause));
    let (job, is_tree) = (&copier.transfer.job, from.folder().is_some());
    let entry = match (to, source.name()) {
        (End::Pipe(_), _) if is_tree => {
            return refuse(source, ErrorKind::IsADirectory, "it is a folder");
        }
        _ if is_tree && !job.options.recursive => {
            return refuse(source, ErrorKind::IsADirectory, "it is a folder: add -r to copy it");
        }
        (End::Pipe(pipe), _) => return pour(job, from, pipe, &destination.shown()).await,
        (End::Named(entry, _), Some(name)) if to.folder().is_some() => entry.child(name),
        (End::Named(..), None) if to.folder().is_some() && !is_tree => {
            return refuse(destination, ErrorKind::IsADirectory, "it is a folder: add a name");
        }
        (End::Named(..), _) if destination.ends_in_slash() && !is_tree => {
            return refuse(destination, ErrorKind::NotFound, "no such folder");
        }
        (End::Named(entry, _), _) => entry.clone(),
    };
    match from {
        End::Named(from, Some(info)) => copier.start((from, info), entry, None, tasks).await,
        End::Named(_, None) => unreachable!("a missing source fails to open"),
        End::Pipe(_) if job.options.verify => {
            refuse(source, ErrorKind::InvalidInput, "a pipe cannot be verified")
        }
        End::Pipe(pipe) => copier.copy_pipe(pipe, &source.shown(), &entry).await,
    }
}

/// Writes a remote file to a pipe, in order.
async fn pour(job: &Job, from: End, pipe: &fs::File, shown: &Path) -> Result<()> {
    let End::Named(Entry { folder: Side::Remote(client), name, shown: source, .. }, _) = from
    else {
        unreachable!("the source of a local destination is remote");
    };
    if job.options.verify {
        return Err(Failure::new(shown, ErrorKind::InvalidInput, "a pipe cannot be verified"));
    }
    let mut pipe = tokio::fs::File::from_std(pipe.try_clone().at(shown)?);
    let pour = async {
        let node = client.node(&name).await.at(&source)?;
        job.progress.found_bytes.fetch_add(node.metadata().len, Relaxed);
        let mut reader = node.open(Default::default()).await.at(&source)?.into_reader();
        while let bytes @ [_, ..] = reader.fill_buf().await.at(&source)? {
            let count = pipe.write(bytes).await.at(shown)?;
            reader.consume(count);
            job.progress.bytes.fetch_add(count as u64, Relaxed);
        }
        pipe.flush().await.at(shown)?;
        let after = node.open_stateless().at(&source)?.metadata().await.at(&source)?;
        match Info::from(&after).has_changed_since(&node.metadata().into()) {
            true => Err(changed_meanwhile(&source)),
            false => Ok(()),
        }
    };
    job.unless_stopped(pour).await??;
    job.progress.files.fetch_add(1, Relaxed);
    Ok(())
}
