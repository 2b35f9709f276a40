//! One name in a folder.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::error::OsResult;

pub(crate) const MAX_NAME_BYTES: usize = 255;

/// Opens a file without touching it, so that a FIFO cannot block nor a device act, and without
/// following a symbolic link.
pub(crate) const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A name that cannot lead out of its folder.
pub(crate) struct Name {
    terminated: [u8; MAX_NAME_BYTES + 1],
}

impl Name {
    pub(crate) fn new(name: &[u8]) -> OsResult<Self> {
        let refusal = match name {
            [] => Errno::INVAL,
            _ if name.len() > MAX_NAME_BYTES => Errno::NAMETOOLONG,
            _ if is_dots(name) || name.contains(&b'/') || name.contains(&0) => Errno::ILSEQ,
            _ => {
                let mut terminated = [0; MAX_NAME_BYTES + 1];
                terminated[..name.len()].copy_from_slice(name);
                return Ok(Self { terminated });
            }
        };
        Err(refusal)
    }

    pub(crate) fn text(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.terminated).unwrap_or_default()
    }

    pub(crate) fn open_in(&self, folder: impl AsFd) -> OsResult<OwnedFd> {
        rustix::fs::openat(folder, self.text(), PATH_ONLY, Mode::empty())
    }
}

pub(crate) fn is_dots(name: &[u8]) -> bool {
    matches!(name, b"." | b"..")
}
