//! Asking the kernel about a file.

use std::ffi::CStr;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{AtFlags, Mode, OFlags, Statx, StatxAttributes, StatxFlags, makedev};
use rustix::io::Errno;
use wirefs_sys::files::mount_id;

use crate::attributes::{Kind, Time};
use crate::clock::file_time;
use crate::error::OsResult;

/// How long a file may go on changing under one ctime, on the coarsest file system.
pub(crate) const CTIME_GRAIN_SECONDS: u64 = 2;

#[derive(Clone, Copy)]
pub(crate) struct Status {
    statx: Statx,
    /// Read before the kernel was asked.
    pub(crate) asked_at: Time,
}

impl Deref for Status {
    type Target = Statx;

    #[inline]
    fn deref(&self) -> &Statx {
        &self.statx
    }
}

impl Status {
    pub(crate) fn kind(&self) -> Kind {
        Kind::of(self)
    }

    pub(crate) fn changed(&self) -> Time {
        Time::of(self.stx_ctime)
    }

    pub(crate) fn has_other_names(&self) -> bool {
        self.stx_nlink > 1 && self.kind() != Kind::Directory
    }

    pub(crate) fn has_attribute(&self, any_of: StatxAttributes) -> bool {
        self.stx_attributes.intersects(any_of)
    }

    /// Whether a change at `time` or later could have this ctime.
    #[inline]
    pub(crate) fn may_have_changed_since(&self, time: Time) -> bool {
        let changed = self.changed();
        if changed.nanoseconds == 0 {
            changed.seconds.saturating_add(CTIME_GRAIN_SECONDS as i64) > time.seconds
        } else {
            changed >= time
        }
    }

    /// Whether the file's next change is sure to move its ctime.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        !self.may_have_changed_since(self.asked_at)
            || self.changed().seconds.abs_diff(self.asked_at.seconds) > CTIME_GRAIN_SECONDS
    }
}

/// One mount of one file system, for as long as it stays mounted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mount {
    pub(crate) id: u64,
    pub(crate) device: u64,
}

impl Mount {
    /// `status` must come from [`stat_at`] or [`stat_with_mount`].
    pub(crate) fn of(status: &Status) -> Self {
        Self { id: status.stx_mnt_id, device: makedev(status.stx_dev_major, status.stx_dev_minor) }
    }

    pub(crate) fn holds(self, status: &Status) -> bool {
        let other = Self::of(status);
        // On overlayfs only folders are sure to show the mount's own device.
        other == self || (other.id == self.id && status.kind() != Kind::Directory)
    }
}

/// The status of an open file, perhaps without its mount.
#[inline]
pub(crate) fn stat(file: impl AsFd) -> OsResult<Status> {
    ask(file.as_fd(), c"", AtFlags::empty())
}

pub(crate) fn stat_with_mount(file: impl AsFd) -> OsResult<Status> {
    stat_at(file, c"", AtFlags::empty())
}

/// The status of `name` in `folder`, or of `folder` if the name is empty. Follows no link.
#[inline]
pub(crate) fn stat_at(folder: impl AsFd, name: &CStr, flags: AtFlags) -> OsResult<Status> {
    let mut status = ask(folder.as_fd(), name, flags)?;
    if status.stx_mask & StatxFlags::MNT_ID.bits() == 0 {
        status.statx.stx_mnt_id = find_mount_id(folder.as_fd(), name)?;
    }
    Ok(status)
}

#[inline]
fn ask(folder: BorrowedFd<'_>, name: &CStr, flags: AtFlags) -> OsResult<Status> {
    let flags = flags | AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    let asked_at = file_time();
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
    Ok(Status { statx: rustix::fs::statx(folder, name, flags, wanted)?, asked_at })
}

/// For kernels such as RHEL 8's, whose `statx` does not say.
#[cold]
fn find_mount_id(folder: BorrowedFd<'_>, name: &CStr) -> OsResult<u64> {
    match mount_id(folder, name) {
        Ok(id) => Ok(id),
        Err(_) if name.is_empty() => mount_id_from_proc(folder),
        Err(_) => {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            mount_id_from_proc(rustix::fs::openat(folder, name, flags, Mode::empty())?.as_fd())
        }
    }
}

fn mount_id_from_proc(file: BorrowedFd<'_>) -> OsResult<u64> {
    let text = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    let id = text.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    id.ok_or(Errno::IO)
}

#[cfg(test)]
impl Status {
    pub(crate) fn with_times(changed: Time, asked_at: Time) -> Self {
        let mut statx = stat(rustix::fs::CWD).unwrap().statx;
        (statx.stx_ctime.tv_sec, statx.stx_ctime.tv_nsec) = (changed.seconds, changed.nanoseconds);
        Self { statx, asked_at }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_are_told_apart_without_the_help_of_statx() {
        let root = std::fs::File::open("/").unwrap();
        // procfs has no kernel handles, and tmpfs has.
        for name in [c"", c"proc", c"dev/shm"] {
            let told = stat_at(&root, name, AtFlags::empty()).unwrap().stx_mnt_id;
            assert_eq!(find_mount_id(root.as_fd(), name), Ok(told));
        }
        assert_ne!(find_mount_id(root.as_fd(), c""), find_mount_id(root.as_fd(), c"proc"));
    }
}
