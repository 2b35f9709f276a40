//! Going down a name and up a folder, without leaving the export.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, Mode, ResolveFlags, Statx};
use wirefs_sys::files::{KernelHandle, open_by_handle, open_without_mounts};

use crate::attributes::stat;
use crate::files::identify::Sighting;
use crate::files::name::{Name, PATH_ONLY};
use crate::files::reopen::MAX_DEPTH;
use crate::files::traits::Medium;
use crate::files::volume::{Place, Volume};
use crate::open::node::Node;
use crate::{Attributes, Context, Errno, Error, Handle, Patience, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub handle: Handle,
    pub attributes: Attributes,
}

impl Context<'_> {
    /// Refuses `.` and `..`.
    ///
    /// A mount point that is itself exported gives the root of that export. Any other is entered
    /// with [`Options::crossmnt`](crate::Options), and else shows the folder that the mount covers.
    pub fn lookup(&self, folder: &Handle, name: &[u8]) -> Result<Found> {
        let folder = self.folder(folder)?;
        self.look_in(&folder, &Name::new(name)?).map_err(|error| match error {
            Error::Os(Errno::NOENT) => self.describe(&folder).err().unwrap_or(error),
            _ => error,
        })
    }

    pub(super) fn look_in(&self, folder: &Node, name: &Name) -> Result<Found> {
        self.leave_loop_if(folder.medium() == Medium::Remote)?;
        self.make_room()?;
        let file = self.open_name(folder, name)?;
        let status = stat(&file)?;
        let entry = (folder.handle.fileid(), name.text().to_bytes());
        if folder.volume.place.holds(&status) {
            return self.found(Arc::clone(&folder.volume), file, &status, Some(entry));
        }
        self.leave_loop_if(true)?;
        if let Some(export) = self.store().exports.at(&status) {
            let own = export.open_volume(0)?.ok_or(Error::Stale)?;
            return Ok(Found {
                handle: export.root(),
                attributes: self.attributes_of(&own, &status),
            });
        }
        if self.options.crossmnt || status.stx_mnt_id == folder.volume.place.mount {
            let volume = self.enter(rustix::io::fcntl_dupfd_cloexec(&file, 0)?)?;
            return self.found(volume, file, &status, None);
        }
        let covered = open_covered(folder, name).map_err(|_| Errno::ACCESS)?;
        let status = stat(&covered)?;
        self.found(Arc::clone(&folder.volume), covered, &status, Some(entry))
    }

    fn open_name(&self, folder: &Node, name: &Name) -> Result<OwnedFd> {
        let _acting = self.act_as_caller()?;
        if self.patience == Patience::MayWait {
            return name.open_in(folder);
        }
        let mut limits = ResolveFlags::NO_XDEV;
        limits.set(ResolveFlags::CACHED, folder.medium() != Medium::Memory);
        match fs::openat2(folder, name.text(), PATH_ONLY, Mode::empty(), limits) {
            Err(errno @ (Errno::NOENT | Errno::ACCESS)) => Err(errno.into()),
            opened => opened.map_err(|_| Error::WouldBlock),
        }
    }

    /// Keeps the file open, since a call on it usually follows.
    fn found(
        &self,
        volume: Arc<Volume>,
        file: OwnedFd,
        status: &Statx,
        entry: Option<(u64, &[u8])>,
    ) -> Result<Found> {
        let at = (file.as_fd(), c"");
        let handle = self.identify(Sighting { volume: &volume, status, at, entry })?;
        let attributes = self.attributes_of(&volume, status);
        if self.store().nodes.get(&handle).is_none() {
            self.keep(Node::new(self.store(), handle, volume, file))?;
        }
        Ok(Found { handle, attributes })
    }

    /// `None` at the export's root. Stale for a folder that was moved out of the export.
    pub fn parent(&self, folder: &Handle) -> Result<Option<Found>> {
        let node = self.folder(folder)?;
        if *folder == self.export.root() {
            return Ok(None);
        }
        self.leave_loop_if(node.medium() == Medium::Remote || folder.volume() != 0)?;
        self.describe(&node)?;
        self.make_room()?;
        let parent = {
            let _acting = self.act_as_caller()?;
            open_parent(&node)?
        };
        let status = stat(&parent)?;
        let volume = self.volume_around(&parent, &status)?;
        self.found(volume, parent, &status, None).map(Some)
    }

    /// Climbs from a folder to the export's root, which proves that it lies within the export, and
    /// passes the root of its volume on the way.
    fn volume_around(&self, folder: &OwnedFd, status: &Statx) -> Result<Arc<Volume>> {
        let (own, place) = (self.volume(0)?, Place::of(status));
        let (mut here, mut status) = (rustix::io::fcntl_dupfd_cloexec(folder, 0)?, *status);
        let mut nested_root = None;
        for _ in 0..MAX_DEPTH {
            if own.starts_at(&status) {
                return nested_root.map_or(Ok(own), |root| self.enter(root));
            }
            // On a loop the folder is in the export's own volume, so what lies above that is outside.
            self.leave_loop_if(Place::of(&status) != own.place)?;
            let above = open_parent(&here)?;
            let above_status = stat(&above)?;
            if (Place::of(&above_status), above_status.stx_ino)
                == (Place::of(&status), status.stx_ino)
            {
                break;
            }
            let left = std::mem::replace(&mut here, above);
            if nested_root.is_none() && Place::of(&above_status) != place {
                nested_root = Some(left);
            }
            status = above_status;
        }
        Err(Error::Stale)
    }
}

fn open_parent(folder: impl AsFd) -> Result<OwnedFd> {
    Ok(fs::openat(folder, c"..", PATH_ONLY, Mode::empty())?)
}

/// What lies under a mount point. Only root can reach it, and only by handle.
fn open_covered(folder: &Node, name: &Name) -> Result<OwnedFd, Errno> {
    if !folder.volume.traits.opens_by_handle {
        return Err(Errno::ACCESS);
    }
    let bare = open_without_mounts(folder.as_fd())?;
    open_by_handle(folder.volume.root.as_fd(), &KernelHandle::of(bare.as_fd(), name.text(), false)?)
}
