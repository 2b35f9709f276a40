//! Finding what an argument names: a file, a folder or a pipe.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, OFlags};
use wirefs_client::{Client, FileKind, Url};

use crate::entry::{Entry, Side};
use crate::failure::{At, Failure, Result, missing_or_hidden};
use crate::info::Info;
use crate::job::Job;
use crate::local::{self, blocking};
use crate::location::Location;

pub(crate) enum End {
    /// Standard input or output, a device or a FIFO.
    Pipe(fs::File),
    /// It has no `Info` if it does not exist.
    Named(Entry, Option<Info>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Source,
    Target,
}

impl End {
    /// It, if it is a folder, which has then been entered.
    pub fn folder(&self) -> Option<&Entry> {
        match self {
            Self::Named(entry, Some(info)) if info.is_dir() => Some(entry),
            _ => None,
        }
    }

    pub fn entry(&self) -> Option<&Entry> {
        if let Self::Named(entry, _) = self { Some(entry) } else { None }
    }
}

/// The first of `entries` that is on a server, whose buffers then need no copy.
pub(crate) fn client_of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Client {
    let client = entries.into_iter().find_map(|entry| match &entry.folder {
        Side::Remote(client) => Some(client.clone()),
        Side::Local(_) => None,
    });
    client.expect("the usage was checked, so one end is remote")
}

/// Symbolic links that the arguments themselves name are followed.
pub(crate) async fn open(location: &Location, role: Role, job: &Job) -> Result<End> {
    let shown = location.shown();
    let opening = async {
        match location {
            Location::Standard => {
                let pipe = match role {
                    Role::Target => io::stdout().as_fd().try_clone_to_owned(),
                    Role::Source => io::stdin().as_fd().try_clone_to_owned(),
                };
                Ok(End::Pipe(pipe?.into()))
            }
            Location::Local(path) => {
                let path = path.clone();
                blocking(move || open_local(path, role)).await
            }
            Location::Remote { url, .. } => open_remote(url, shown.clone(), role, job).await,
        }
    };
    job.unless_stopped(opening).await?.at(&shown)
}

/// As [`open`], where a pipe will not do.
pub(crate) async fn open_stored(
    location: &Location,
    role: Role,
    job: &Job,
) -> Result<(Entry, Option<Info>)> {
    let refused = || Failure::new(&location.shown(), ErrorKind::InvalidInput, NOT_STORED);
    if let Location::Local(path) = location
        && fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
    {
        return Err(refused());
    }
    match open(location, role, job).await? {
        End::Named(entry, info) => Ok((entry, info)),
        End::Pipe(_) => Err(refused()),
    }
}

/// The last name of `location` in the folder above it, whether it is a link, a folder or missing.
pub(crate) async fn open_name(location: &Location, job: &Job, verb: &str) -> Result<Entry> {
    let shown = location.shown();
    let (Some(parent), Some(name)) = (location.path().parent(), location.name()) else {
        let cause = format!("will not {verb} /, . or ..");
        return Err(Failure::new(&shown, ErrorKind::InvalidInput, &cause));
    };
    let folder = match location {
        Location::Remote { url, .. } => {
            let folder = job.unless_stopped(job.servers.open_dir(url, parent)).await?;
            folder.map(Side::Remote).map_err(missing_or_hidden)
        }
        _ => local_folder(&Path::new(".").join(parent)),
    };
    Ok(Entry { folder: folder.at(&shown)?, name: name.into(), shown, follows: false })
}

const NOT_STORED: &str = "not a regular file or a folder";

fn local_folder(path: &Path) -> io::Result<Side> {
    local::open_at(CWD, path, OFlags::PATH | OFlags::DIRECTORY).map(Arc::new).map(Side::Local)
}

fn open_local(shown: PathBuf, role: Role) -> io::Result<End> {
    let is_target = role == Role::Target;
    let (path, info) = match local::info_at(CWD, &shown, rustix::fs::AtFlags::empty()) {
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
        (Some(parent), Some(name)) if info.is_none_or(|info| !info.is_dir()) => (parent, name),
        _ => (path.as_path(), ".".as_ref()),
    };
    let entry = Entry { folder: local_folder(folder)?, name: name.into(), shown, follows: false };
    Ok(End::Named(entry, info))
}

async fn open_remote(url: &Url, shown: PathBuf, role: Role, job: &Job) -> io::Result<End> {
    let (client, name) = job.servers.locate(url).await?;
    let name = if name.as_os_str().is_empty() { ".".into() } else { name };
    let info = match client.metadata(&name).await.map(|metadata| Info::from(&metadata)) {
        Ok(Info { kind: FileKind::Other, .. }) => {
            return Err(io::Error::new(ErrorKind::InvalidInput, NOT_STORED));
        }
        Err(error) if role == Role::Target && error.kind() == ErrorKind::NotFound => None,
        info => Some(info.map_err(missing_or_hidden)?),
    };
    let follows = role == Role::Source;
    Ok(End::Named(Entry { folder: Side::Remote(client), name, shown, follows }, info))
}
