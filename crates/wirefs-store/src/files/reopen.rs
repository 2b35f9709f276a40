//! From a handle back to its file: by the kernel, by the table of names, or by a search.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::fcntl_dupfd_cloexec;
use wirefs_sys::files::{KernelHandle, open_by_handle};

use super::handle::Proof;
use super::identify::Sighting;
use super::name::{Name, is_dots};
use super::traits::Medium;
use super::volume::Volume;
use crate::attributes::{stat, stat_at};
use crate::{Context, Errno, Error, Handle, Kind, Result};

/// The deepest that a file may lie. A path of `PATH_MAX` bytes is no deeper.
pub(crate) const MAX_DEPTH: usize = 2048;
/// How many names a search reads before it calls a file gone.
const MAX_SEARCHED_NAMES: usize = 1_000_000;
/// How many folders a search keeps waiting their turn.
const MAX_QUEUED_FOLDERS: usize = 100_000;

/// The names that lead from a volume's root to a file, with `/` between them.
type Route = Vec<u8>;

impl Context<'_> {
    /// Opens, as `O_PATH`, the file that an authentic handle names.
    pub(crate) fn reopen(&self, volume: &Volume, file: &Handle) -> Result<OwnedFd> {
        let opened = match file.proof() {
            Proof::Root if file.fileid() != volume.root_fileid => return Err(Error::Stale),
            Proof::Root => {
                // Even closing a descriptor can wait there.
                self.leave_loop_if(volume.traits.medium == Medium::Remote)?;
                return Ok(fcntl_dupfd_cloexec(&volume.root, 0)?);
            }
            Proof::Kernel(format, bytes) if volume.traits.opens_by_handle => {
                self.leave_loop_if(volume.traits.medium != Medium::Memory)?;
                open_by_handle(volume.root.as_fd(), &KernelHandle::new(format.into(), bytes)?)
                    .map_err(gone_means_stale)?
            }
            _ => {
                self.leave_loop_if(!self.store().names_are_in_memory(volume))?;
                self.reopen_by_name(volume, file)?
            }
        };
        let status = stat(&opened)?;
        let same = status.stx_ino == file.fileid() && Kind::of(&status) == file.kind();
        if same && !volume.has_removed(&status) { Ok(opened) } else { Err(Error::Stale) }
    }

    fn reopen_by_name(&self, volume: &Volume, file: &Handle) -> Result<OwnedFd> {
        let route = self.recorded_route(volume, file)?;
        if let Some(route) = &route
            && let Some(opened) = self.try_route(volume, route, file)?
        {
            return Ok(opened);
        }
        self.leave_loop_if(true)?;
        let _alone = self.store().searching.lock();
        // The search before ours may have met the same file, or its folder.
        let route = self.recorded_route(volume, file)?.unwrap_or_default();
        if let Some(opened) = self.try_route(volume, &route, file)? {
            return Ok(opened);
        }
        let last_folder = &route[..route.iter().rposition(|byte| *byte == b'/').unwrap_or(0)];
        let found = self.search(volume, last_folder, file)?;
        found.ok_or(Error::Stale).inspect_err(|_| self.record_gone(volume, file))
    }

    /// `None` if a row is missing on the way.
    fn recorded_route(&self, volume: &Volume, file: &Handle) -> Result<Option<Route>> {
        let (mut fileid, mut names) = (file.fileid(), VecDeque::new());
        while fileid != volume.root_fileid {
            match self.store().names.get((volume.fsid, fileid)) {
                Some(row) if row.is_gone() && names.is_empty() => return Err(Error::Stale),
                Some(row) if !row.is_gone() && names.len() < MAX_DEPTH => {
                    fileid = row.parent;
                    names.push_front(row.name);
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(names.make_contiguous().join(&b'/')))
    }

    /// `None` if the file is not there; stale if another has taken its inode number.
    fn try_route(&self, volume: &Volume, route: &[u8], file: &Handle) -> Result<Option<OwnedFd>> {
        match self.follow(volume, route, true) {
            Ok((opened, Some(found))) if found == *file => Ok(Some(opened)),
            Ok((_, Some(found))) if found.fileid() == file.fileid() => Err(Error::Stale),
            Ok(_) | Err(Error::Stale | Error::Os(Errno::NOENT | Errno::NOTDIR)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Opens the end of a route, name by name, within the volume. If asked, it records each step
    /// and gives the last one's handle.
    fn follow(
        &self,
        volume: &Volume,
        route: &[u8],
        record: bool,
    ) -> Result<(OwnedFd, Option<Handle>)> {
        let mut reached = fcntl_dupfd_cloexec(&volume.root, 0)?;
        let (mut parent, mut handle) = (volume.root_fileid, None);
        for name in route.split(|byte| *byte == b'/').filter(|name| !name.is_empty()) {
            reached = Name::new(name).map_err(|_| Error::Stale)?.open_in(&reached)?;
            let status = stat(&reached)?;
            if !volume.place.holds(&status) {
                return Err(Error::Stale);
            }
            if record {
                let (at, entry) = ((reached.as_fd(), c""), Some((parent, name)));
                handle = Some(self.identify(Sighting { volume, status: &status, at, entry })?);
            }
            parent = status.stx_ino;
        }
        Ok((reached, handle))
    }

    /// Looks in the folder where the file last was, and then from the root, breadth first.
    fn search(&self, volume: &Volume, first: &[u8], file: &Handle) -> Result<Option<OwnedFd>> {
        let mut queue = VecDeque::from([Route::new()]);
        if !first.is_empty() {
            queue.push_front(first.to_vec());
        }
        let mut names_left = MAX_SEARCHED_NAMES;
        while let Some(route) = queue.pop_front() {
            let Some(mut folder) = self.open_to_search(volume, &route)? else { continue };
            while let Some(entry) = folder.read() {
                let entry = entry?;
                let name = entry.file_name();
                if is_dots(name.to_bytes()) {
                    continue;
                }
                let Some(left) = names_left.checked_sub(1) else { return Ok(None) };
                names_left = left;
                let (mut fileid, mut kind) = (entry.ino(), entry.file_type());
                // The numbers in a listing of FUSE or overlayfs need not be the files' own.
                if volume.traits.medium == Medium::Remote || kind == FileType::Unknown {
                    let Ok(status) = stat_at(folder.fd()?, name, AtFlags::empty()) else {
                        continue;
                    };
                    (fileid, kind) =
                        (status.stx_ino, FileType::from_raw_mode(status.stx_mode.into()));
                }
                let child = || [&route[..], name.to_bytes()].join(&b'/');
                if fileid == file.fileid()
                    && let Some(opened) = self.try_route(volume, &child(), file)?
                {
                    return Ok(Some(opened));
                }
                if kind == FileType::Directory && queue.len() < MAX_QUEUED_FOLDERS {
                    queue.push_back(child());
                }
            }
        }
        Ok(None)
    }

    /// `None` for a folder to pass over. Any other failure must not pass for "the file is gone".
    fn open_to_search(&self, volume: &Volume, route: &[u8]) -> Result<Option<Dir>> {
        let opened = self.follow(volume, route, false).and_then(|(folder, _)| {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            Ok(Dir::new(rustix::fs::openat(folder, c".", flags, Mode::empty())?)?)
        });
        match opened {
            Err(Error::Stale | Error::Os(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS)) => Ok(None),
            opened => opened.map(Some),
        }
    }
}

fn gone_means_stale(errno: Errno) -> Error {
    match errno {
        Errno::NOENT | Errno::INVAL => Error::Stale,
        other => other.into(),
    }
}
