//! One file system within an export: the export's own, one mounted below it, or a btrfs subvolume.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::fs::{self, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use wirefs_sys::files::{exceeds_largest_file, may_access};
use wirefs_sys::sync::SharedMutex;

use super::census::Census;
use super::handle::ExportId;
use super::name::MAX_NAME_BYTES;
use super::proc::path_through_proc;
use super::traits::{Medium, Traits};
use crate::acl::ACCESS_ACL;
use crate::attributes::FileId;
use crate::clock::now_ms;
use crate::error::OsResult;
use crate::status::{Mount, Status, stat_with_mount};

/// How late a remount can be noticed.
const READ_ONLY_CHECK_MS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_name_bytes: u32,
    pub max_links: u32,
    pub max_file_bytes: u64,
    pub block_bytes: u32,
    /// Whether the file system keeps `user.` attributes.
    pub xattrs: bool,
    /// Whether it keeps POSIX ACLs.
    pub acls: bool,
}

pub(crate) struct Volume {
    pub(crate) number: u32,
    pub(crate) fsid: u64,
    pub(crate) root: OwnedFd,
    pub(crate) root_fileid: u64,
    pub(crate) mount: Mount,
    pub(crate) traits: Traits,
    pub(crate) needs_crossmnt: bool,
    pub(crate) limits: OnceLock<Limits>,
    /// Lets one search for a moved file run at a time.
    pub(super) searching: SharedMutex<()>,
    pub(super) census: Census,
    /// Some FUSE file systems report no links for every file.
    counts_links: bool,
    read_only: AtomicBool,
    read_only_expires_ms: AtomicU64,
}

impl Volume {
    pub(crate) fn open(export: ExportId, number: u32, root: OwnedFd) -> OsResult<Self> {
        let status = stat_with_mount(&root)?;
        // open_by_handle_at and syncfs refuse an O_PATH descriptor.
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = match fs::openat(&root, c".", flags, Mode::empty()) {
            Err(Errno::ACCESS | Errno::PERM) => root,
            opened => opened?,
        };
        let volume = Self {
            number,
            fsid: export.fsid(number),
            root_fileid: status.stx_ino,
            mount: Mount::of(&status),
            traits: Traits::of(root.as_fd())?,
            needs_crossmnt: false,
            limits: OnceLock::new(),
            searching: SharedMutex::new(()),
            census: Census::default(),
            counts_links: status.stx_nlink > 0,
            read_only: AtomicBool::new(false),
            read_only_expires_ms: AtomicU64::new(0),
            root,
        };
        // The first check loads the root's ACL, so later ones need no disk.
        volume.is_read_only();
        Ok(volume)
    }

    #[inline]
    pub(crate) fn file_id(&self, inode: u64) -> FileId {
        FileId { device: self.mount.device, inode }
    }

    pub(crate) fn has_removed(&self, status: &Status) -> bool {
        status.stx_nlink == 0 && self.counts_links
    }

    pub(crate) fn starts_at(&self, status: &Status) -> bool {
        status.stx_ino == self.root_fileid && Mount::of(status) == self.mount
    }

    pub(crate) fn is_read_only(&self) -> bool {
        let now = now_ms();
        if now >= self.read_only_expires_ms.load(Relaxed) {
            let trial = may_access(self.root.as_fd(), fs::Access::WRITE_OK);
            self.read_only.store(trial == Err(Errno::ROFS), Relaxed);
            self.read_only_expires_ms.store(now + READ_ONLY_CHECK_MS, Relaxed);
        }
        self.read_only.load(Relaxed)
    }

    /// May wait, the first time.
    pub(crate) fn find_limits(&self) -> OsResult<Limits> {
        let status = fs::fstatvfs(&self.root)?;
        let keeps = |name: &CStr| {
            fs::getxattr(path_through_proc(&self.root), name, &mut [0_u8; 0])
                != Err(Errno::OPNOTSUPP)
        };
        let (xattrs, acls) = (keeps(c"user.wirefs"), keeps(ACCESS_ACL));
        let max_name_bytes = match status.f_namemax as usize {
            0 => MAX_NAME_BYTES,
            stated => stated.min(MAX_NAME_BYTES),
        };
        Ok(*self.limits.get_or_init(|| Limits {
            max_name_bytes: max_name_bytes as u32,
            max_links: self.traits.max_links,
            max_file_bytes: self.largest_file(),
            block_bytes: status.f_bsize as u32,
            xattrs,
            acls,
        }))
    }

    /// No call states the limit, but a folder refuses offsets past it: ext4's and F2FS's when asked
    /// for extents, and FAT's when sought.
    fn largest_file(&self) -> u64 {
        let is_fat = self.traits.medium == Medium::Remote && self.traits.max_links == 1;
        let exceeds = |size| match is_fat {
            true => fs::seek(&self.root, SeekFrom::Start(size)) == Err(Errno::INVAL),
            false => exceeds_largest_file(self.root.as_fd(), size),
        };
        let largest = i64::MAX as u64;
        if !exceeds(largest - 1) {
            return largest;
        }
        (0..63)
            .rev()
            .fold(0, |fits, bit| if exceeds(fits | 1 << bit) { fits } else { fits | 1 << bit })
    }
}
