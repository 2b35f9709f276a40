//! What the arguments of a copy mean: which ends are files, folders or pipes.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{CWD, OFlags};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use wirefs_client::{Client, FileKind, Url};

use crate::contents::Transfer;
use crate::folder::{Entry, Info, Side};
use crate::job::{Job, Options};
use crate::local::{self, blocking};
use crate::location::{At, Failure, Location, Result, missing_or_hidden};

/// How many connections a URL gets by default, given as many cores.
const CONNECTIONS: usize = 4;

enum End {
    /// Standard input or output, a device or a FIFO.
    Pipe(fs::File),
    /// It has no `Info` if it does not exist.
    Named(Entry, Option<Info>),
}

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
    let (to, client) = match open(destination, true, job).await {
        Ok(opened) => opened,
        Err(failure) => return job.note(Err(failure)),
    };
    job.note(copy_all(sources, destination, &to, client.as_ref(), job).await);
    disconnect(client).await;
}

/// The copy is safe by now, and a server that is not told only waits out the lease.
async fn disconnect(client: Option<Client>) {
    if let Some(client) = client {
        let _ = client.disconnect().await;
    }
}

async fn copy_all(
    sources: &[Location],
    destination: &Location,
    to: &End,
    to_client: Option<&Client>,
    job: &Arc<Job>,
) -> Result<()> {
    if sources.len() > 1 && matches!(to, End::Named(..)) && folder(to).is_none() {
        let cause = "several sources need a folder that exists to go into";
        return Err(Failure::new(&destination.shown(), ErrorKind::NotADirectory, cause));
    }
    let mut tasks = JoinSet::new();
    for source in sources.iter().take_while(|_| job.check().is_ok()) {
        let (from, from_client) = match open(source, false, job).await {
            Ok(opened) => opened,
            Err(failure) => {
                job.note(Err(failure));
                continue;
            }
        };
        let client = to_client.or(from_client.as_ref()).expect("one end is remote").clone();
        let transfer = Transfer { job: job.clone(), client };
        job.note(transfer.dispatch((source, from), (destination, to), &mut tasks).await);
        if from_client.is_some() {
            std::mem::take(&mut tasks).join_all().await;
            disconnect(from_client).await;
        }
    }
    tasks.join_all().await;
    match to {
        End::Named(entry, _) => entry.sync_folder().await,
        End::Pipe(_) => Ok(()),
    }
}

fn folder(end: &End) -> Option<&Entry> {
    match end {
        End::Named(entry, Some(Info { kind: FileKind::Dir, .. })) => Some(entry),
        _ => None,
    }
}

impl Transfer {
    async fn dispatch(
        &self,
        (source, from): (&Location, End),
        (destination, to): (&Location, &End),
        tasks: &mut JoinSet<()>,
    ) -> Result<()> {
        let refuse = |end: &Location, kind, cause| Err(Failure::new(&end.shown(), kind, cause));
        let is_tree = folder(&from).is_some();
        let entry = match (to, source.name()) {
            (End::Pipe(_), _) if is_tree => {
                return refuse(source, ErrorKind::IsADirectory, "it is a folder");
            }
            _ if is_tree && !self.job.options.recursive => {
                return refuse(
                    source,
                    ErrorKind::IsADirectory,
                    "it is a folder: add -r to copy it",
                );
            }
            (End::Pipe(pipe), _) => return self.pour(from, pipe, &destination.shown()).await,
            (End::Named(entry, _), Some(name)) if folder(to).is_some() => entry.child(name),
            (End::Named(..), None) if folder(to).is_some() && !is_tree => {
                return refuse(destination, ErrorKind::IsADirectory, "it is a folder: add a name");
            }
            (End::Named(_, None), _) if destination.ends_in_slash() && !is_tree => {
                return refuse(destination, ErrorKind::NotFound, "no such folder");
            }
            (End::Named(entry, _), _) => entry.clone(),
        };
        match from {
            End::Named(from, Some(info)) => self.start((from, info), entry, None, tasks).await,
            End::Named(_, None) => unreachable!("a missing source fails to open"),
            End::Pipe(_) if self.job.options.verify => {
                refuse(source, ErrorKind::InvalidInput, "a pipe cannot be verified")
            }
            End::Pipe(pipe) => {
                let fill = |target| async move {
                    self.drain(Arc::new(pipe), &source.shown(), &target).await?;
                    target.finish_stream(0o666 & !self.job.options.umask).await
                };
                self.make_file(&entry, fill).await
            }
        }
    }

    /// Writes a remote file to a pipe, in order.
    async fn pour(&self, from: End, pipe: &fs::File, shown: &Path) -> Result<()> {
        let End::Named(Entry { folder: Side::Remote(client), name, shown: source }, Some(info)) =
            from
        else {
            unreachable!("the source of a local destination is remote");
        };
        if self.job.options.verify {
            return Err(Failure::new(shown, ErrorKind::InvalidInput, "a pipe cannot be verified"));
        }
        self.job.progress.found_bytes.fetch_add(info.len, Relaxed);
        let mut reader = client.open(name).await.at(&source)?.into_reader();
        let mut pipe = tokio::fs::File::from_std(pipe.try_clone().at(shown)?);
        let pour = async {
            while let bytes @ [_, ..] = reader.fill_buf().await.at(&source)? {
                let count = pipe.write(bytes).await.at(shown)?;
                reader.consume(count);
                self.job.progress.bytes.fetch_add(count as u64, Relaxed);
            }
            pipe.flush().await.at(shown)
        };
        self.job.unless_stopped(pour).await??;
        self.job.progress.files.fetch_add(1, Relaxed);
        Ok(())
    }
}

/// Symbolic links that the arguments themselves name are followed.
async fn open(location: &Location, is_target: bool, job: &Job) -> Result<(End, Option<Client>)> {
    let shown = location.shown();
    let opening = async {
        match location {
            Location::Standard => {
                let pipe = match is_target {
                    true => io::stdout().as_fd().try_clone_to_owned(),
                    false => io::stdin().as_fd().try_clone_to_owned(),
                };
                Ok((End::Pipe(pipe?.into()), None))
            }
            Location::Local(path) => {
                let path = path.clone();
                Ok((blocking(move || open_local(path, is_target)).await?, None))
            }
            Location::Remote { url, .. } => open_remote(url, shown.clone(), is_target).await,
        }
    };
    job.unless_stopped(opening).await?.at(&shown)
}

fn open_local(shown: PathBuf, is_target: bool) -> io::Result<End> {
    let (path, info) = match fs::metadata(&shown).and_then(|metadata| local::info(&metadata)) {
        // Renaming a copy over /dev/null or a FIFO would destroy it.
        Ok(info) if info.kind == FileKind::Other => {
            return fs::File::options()
                .read(!is_target)
                .write(is_target)
                .open(shown)
                .map(End::Pipe);
        }
        Ok(info) => (shown.canonicalize()?, Some(info)),
        Err(error) if is_target && error.kind() == ErrorKind::NotFound => {
            (std::path::absolute(&shown)?, None)
        }
        Err(error) => return Err(error),
    };
    let (folder, name) = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if info.is_none_or(|info| info.kind != FileKind::Dir) => {
            (parent, name)
        }
        _ => (path.as_path(), ".".as_ref()),
    };
    let folder = local::open_at(CWD, folder, OFlags::PATH | OFlags::DIRECTORY)?;
    Ok(End::Named(Entry { folder: Side::Local(Arc::new(folder)), name: name.into(), shown }, info))
}

async fn open_remote(
    url: &Url,
    shown: PathBuf,
    is_target: bool,
) -> io::Result<(End, Option<Client>)> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut url = url.clone();
    url.nconnect.get_or_insert(CONNECTIONS.min(cores));
    let (client, name) = Client::locate(&url).await?;
    let name = if name.as_os_str().is_empty() { ".".into() } else { name };
    let info = match client.metadata(&name).await.map(Info::from) {
        Ok(Info { kind: FileKind::Other, .. }) => {
            Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file or a folder"))
        }
        Err(error) if is_target && error.kind() == ErrorKind::NotFound => Ok(None),
        info => info.map(Some).map_err(missing_or_hidden),
    };
    match info {
        Ok(info) => {
            let entry = Entry { folder: Side::Remote(client.clone()), name, shown };
            Ok((End::Named(entry, info), Some(client)))
        }
        Err(error) => {
            disconnect(Some(client)).await;
            Err(error)
        }
    }
}
