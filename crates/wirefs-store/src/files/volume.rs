//! One file system within an export: the export's own, one mounted below it, or a btrfs subvolume.
//!
//! A nested volume gets its number from its path within the export. The symbolic link
//! `mounts/EXPORT-VOLUME` in the state folder holds that path, and leads back after a restart.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustix::fs::{Mode, OFlags, Statx, makedev};

use super::name::Name;
use super::traits::Traits;
use crate::attributes::stat;
use crate::state::Purpose;
use crate::{Context, Errno, Error, ExportId, Kind, Limits, Result};

/// Where a file is, for as long as its file system stays mounted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(crate) mount: u64,
    pub(crate) device: u64,
}

impl Place {
    pub(crate) fn of(status: &Statx) -> Self {
        let device = makedev(status.stx_dev_major, status.stx_dev_minor);
        Self { mount: status.stx_mnt_id, device }
    }

    pub(crate) fn holds(self, status: &Statx) -> bool {
        let other = Self::of(status);
        // On overlayfs only folders are sure to show the mount's own device.
        other == self || (other.mount == self.mount && Kind::of(status) != Kind::Directory)
    }
}

#[derive(Debug)]
pub(crate) struct Volume {
    pub(crate) number: u32,
    pub(crate) fsid: u64,
    pub(crate) root: OwnedFd,
    pub(crate) root_fileid: u64,
    pub(crate) place: Place,
    pub(crate) traits: Traits,
    pub(crate) needs_crossmnt: bool,
    pub(crate) limits: OnceLock<Limits>,
    /// Some FUSE file systems report no links for every file.
    counts_links: bool,
}

impl Volume {
    pub(crate) fn open(export: ExportId, number: u32, root: OwnedFd) -> Result<Self> {
        let status = stat(&root)?;
        // open_by_handle_at and syncfs refuse an O_PATH descriptor.
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::openat(&root, c".", flags, Mode::empty()).unwrap_or(root);
        Ok(Self {
            number,
            fsid: export.fsid(number),
            root_fileid: status.stx_ino,
            place: Place::of(&status),
            traits: Traits::of(root.as_fd())?,
            needs_crossmnt: false,
            limits: OnceLock::new(),
            counts_links: status.stx_nlink > 0,
            root,
        })
    }

    pub(crate) fn has_removed(&self, status: &Statx) -> bool {
        status.stx_nlink == 0 && self.counts_links
    }

    pub(crate) fn starts_at(&self, status: &Statx) -> bool {
        status.stx_ino == self.root_fileid && Place::of(status) == self.place
    }
}

impl Context<'_> {
    /// The volume that a handle names.
    pub(crate) fn volume(&self, number: u32) -> Result<Arc<Volume>> {
        if let Some(volume) = self.export.open_volume(number)? {
            return Ok(volume);
        }
        self.leave_loop_if(true)?;
        let path = fs::read_link(self.volume_record(number)).map_err(|_| Error::Stale)?;
        let own = self.volume(0)?;
        let (mut reached, mut place) = (None::<OwnedFd>, own.place);
        let mut starts_here = false;
        for name in &path {
            let folder = reached.as_ref().unwrap_or(&own.root);
            let next = Name::new(name.as_bytes())?.open_in(folder).map_err(|_| Error::Stale)?;
            let status = stat(&next)?;
            starts_here = !place.holds(&status);
            (reached, place) = (Some(next), Place::of(&status));
        }
        self.open_nested(number, reached.filter(|_| starts_here).ok_or(Error::Stale)?)
    }

    /// The nested volume that starts at `root`. May wait.
    pub(crate) fn enter(&self, root: OwnedFd) -> Result<Arc<Volume>> {
        let descriptors = &self.store().descriptors;
        let export_path = descriptors.path_of(&self.volume(0)?.root)?;
        let full_path = descriptors.path_of(&root)?;
        let path = full_path.strip_prefix(export_path).map_err(|_| Error::Stale)?;
        let number = self
            .number_volume(path)
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        match self.export.open_volume(number)? {
            Some(volume) if volume.starts_at(&stat(&root)?) => Ok(volume),
            _ => self.open_nested(number, root),
        }
    }

    fn open_nested(&self, number: u32, root: OwnedFd) -> Result<Arc<Volume>> {
        let mut volume = Volume::open(self.export.id(), number, root)?;
        volume.needs_crossmnt = volume.place.mount != self.volume(0)?.place.mount;
        self.export.add_volume(volume)
    }

    fn number_volume(&self, path: &Path) -> io::Result<u32> {
        let state = &self.store().state;
        let mut attempt = 0;
        loop {
            let hash = state.key.hash(Purpose::Volume, attempt, path.as_os_str().as_bytes());
            let number = (hash as u32).max(1);
            let record = self.volume_record(number);
            match std::os::unix::fs::symlink(path, &record) {
                Ok(()) => File::open(state.folder.join("mounts"))?.sync_all()?,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
            if fs::read_link(&record)? == path {
                return Ok(number);
            }
            attempt += 1;
        }
    }

    fn volume_record(&self, number: u32) -> PathBuf {
        self.store().state.folder.join(format!("mounts/{:016x}-{number:08x}", self.export.id().0))
    }
}
