//! The names that lead from a volume's root to a file.

use std::collections::{HashSet, VecDeque};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::catalog::Resolver;
use super::handle::Handle;
use super::identify::{Reached, identify};
use super::name::Name;
use super::volume::Volume;
use crate::error::{Error, Result};
use crate::status::stat_with_mount;

/// The names, with `/` between them.
pub(crate) type Route = Vec<u8>;

/// A file that is where its route says.
pub(crate) struct Located {
    pub(crate) route: Route,
    /// Opened as `O_PATH`.
    pub(crate) file: OwnedFd,
}

pub(crate) fn names_of(route: &[u8]) -> impl Iterator<Item = &[u8]> {
    route.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}

pub(crate) fn folder_of(route: &[u8]) -> &[u8] {
    &route[..route.iter().rposition(|byte| *byte == b'/').unwrap_or(0)]
}

/// What the table of names says. `None` if a row is missing on the way, or if rows of different
/// ages form a circle.
pub(super) fn recorded(
    resolver: &Resolver<'_>,
    volume: &Volume,
    file: &Handle,
) -> Result<Option<Route>> {
    let (mut fileid, mut names, mut passed) = (file.fileid(), VecDeque::new(), HashSet::new());
    while fileid != volume.root_fileid {
        match resolver.catalog.names.get((volume.fsid, fileid)) {
            Some(row) if row.is_gone() && row.modified == file.mac() => return Err(Error::Stale),
            Some(row) if !row.is_gone() && passed.insert(fileid) => {
                fileid = row.parent;
                names.push_front(row.name);
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(names.make_contiguous().join(&b'/')))
}

/// `None` if the file is not there; stale if another has taken its inode number.
pub(super) fn confirm(
    resolver: &Resolver<'_>,
    volume: &Volume,
    route: Route,
    wanted: &Handle,
) -> Result<Option<Located>> {
    match follow(volume, &route, |step| identify(resolver, step)) {
        Ok((file, Some(found))) if found == *wanted => Ok(Some(Located { route, file })),
        Ok((_, Some(found))) if found.fileid() == wanted.fileid() => Err(Error::Stale),
        Ok(_) | Err(Error::Stale | Error::Os(Errno::NOENT | Errno::NOTDIR)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Opens the end of a route, name by name, within the volume. Also gives what `visit` made of the
/// last step.
pub(crate) fn follow<T>(
    volume: &Volume,
    route: &[u8],
    mut visit: impl FnMut(Reached<'_>) -> Result<T>,
) -> Result<(OwnedFd, Option<T>)> {
    let mut file = fcntl_dupfd_cloexec(&volume.root, 0)?;
    let (mut parent, mut last) = (volume.root_fileid, None);
    for name in names_of(route) {
        file = Name::new(name).map_err(|_| Error::Stale)?.open_in(&file)?;
        let status = stat_with_mount(&file)?;
        if !volume.mount.holds(&status) {
            return Err(Error::Stale);
        }
        let (at, entry) = ((file.as_fd(), c""), Some((parent, name)));
        last = Some(visit(Reached { volume, status: &status, at, entry })?);
        parent = status.stx_ino;
    }
    Ok((file, last))
}
