//! File systems mounted within an export.
//!
//! A nested volume gets its number from its path within the export. The symbolic link
//! `mounts/EXPORT-VOLUME` in the state folder holds that path, and leads back after a restart.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use super::catalog::Resolver;
use super::name::Name;
use super::volume::Volume;
use crate::error::{Error, Result};
use crate::state::Purpose;
use crate::status::{Mount, stat_with_mount};

/// The volume that a handle names. It is gone when its mount point is: while that is merely empty,
/// the disk may yet be mounted.
pub(crate) fn volume(resolver: &Resolver<'_>, number: u32) -> Result<Arc<Volume>> {
    if let Some(volume) = resolver.export.open_volume(number)? {
        return Ok(volume);
    }
    resolver.leave_loop_if(true)?;
    let gone = |errno| match errno {
        Errno::NOENT | Errno::NOTDIR => Error::Stale,
        other => other.into(),
    };
    let path = fs::read_link(record(resolver, number)).map_err(|error| gone(errno_of(&error)))?;
    let own = resolver.export.own_volume()?;
    let (mut reached, mut mount) = (None::<OwnedFd>, own.mount);
    let mut starts_here = false;
    for name in &path {
        let folder = reached.as_ref().unwrap_or(&own.root);
        let next = match Name::new(name.as_bytes())?.open_in(folder) {
            // An outer nested volume may be the one that is not mounted.
            Err(Errno::NOENT) if !starts_here && is_mount_point(resolver, folder)? => {
                return Err(Error::Unavailable);
            }
            opened => opened.map_err(gone)?,
        };
        let status = stat_with_mount(&next)?;
        starts_here = !mount.holds(&status);
        (reached, mount) = (Some(next), Mount::of(&status));
    }
    open(resolver, number, reached.filter(|_| starts_here).ok_or(Error::Unavailable)?)
}

/// The nested volume that starts at `root`. May wait.
pub(crate) fn enter(resolver: &Resolver<'_>, root: OwnedFd) -> Result<Arc<Volume>> {
    let path = path_within_export(resolver, &root)?;
    let number = assign_number(resolver, &path).map_err(|error| errno_of(&error))?;
    match resolver.export.open_volume(number)? {
        Some(volume) if volume.starts_at(&stat_with_mount(&root)?) => Ok(volume),
        _ => open(resolver, number, root),
    }
}

pub(crate) fn path_within_export(resolver: &Resolver<'_>, folder: impl AsFd) -> Result<PathBuf> {
    let proc = &resolver.catalog.proc;
    let export_path = proc.path_of(&resolver.export.own_volume()?.root)?;
    Ok(proc.path_of(folder)?.strip_prefix(export_path).map_err(|_| Error::Stale)?.to_owned())
}

/// Whether a client has ever entered a volume at `folder`.
fn is_mount_point(resolver: &Resolver<'_>, folder: &OwnedFd) -> Result<bool> {
    let path = path_within_export(resolver, folder)?;
    Ok(fs::read_link(record(resolver, number_of(resolver, &path, 0))).is_ok_and(|it| it == path))
}

fn open(resolver: &Resolver<'_>, number: u32, root: OwnedFd) -> Result<Arc<Volume>> {
    let mut volume = Volume::open(resolver.export.id(), number, root)?;
    volume.needs_crossmnt = volume.mount.id != resolver.export.own_volume()?.mount.id;
    resolver.export.add_volume(volume)
}

fn number_of(resolver: &Resolver<'_>, path: &Path, attempt: u64) -> u32 {
    let key = resolver.catalog.state.key;
    (key.hash(Purpose::Volume, attempt, path.as_os_str().as_bytes()) as u32).max(1)
}

fn assign_number(resolver: &Resolver<'_>, path: &Path) -> io::Result<u32> {
    let mut attempt = 0;
    loop {
        let number = number_of(resolver, path, attempt);
        let record = record(resolver, number);
        match std::os::unix::fs::symlink(path, &record) {
            Ok(()) => File::open(&resolver.catalog.state.mounts)?.sync_all()?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        if fs::read_link(&record)? == path {
            return Ok(number);
        }
        attempt += 1;
    }
}

fn record(resolver: &Resolver<'_>, number: u32) -> PathBuf {
    let export = resolver.export.id().0;
    resolver.catalog.state.mounts.join(format!("{export:016x}-{number:08x}"))
}

fn errno_of(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}
