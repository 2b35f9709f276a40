//! What each kind of file system can be trusted with.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, Statx};
use rustix::io::Errno;
use wirefs_sys::files::{KernelHandle, open_by_handle};

use super::handle::MAX_KERNEL_BYTES;
use crate::error::OsResult;
use crate::status::stat;

// The magic numbers of statfs(2).
const BTRFS: u32 = 0x9123_683e;
const CEPH: u32 = 0x00c3_6400;
const EXT4: u32 = 0xef53;
const F2FS: u32 = 0xf2f5_2010;
const FUSE: u32 = 0x6573_5546;
const GPFS: u32 = 0x4750_4653;
const LUSTRE: u32 = 0x0bd0_0bd0;
const MSDOS: u32 = 0x4d44;
const OVERLAY: u32 = 0x794c_7630;
const RAMFS: u32 = 0x8584_58f6;
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;
const ZFS: u32 = 0x2fc1_2fc1;

/// Which calls can wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    /// None.
    Memory,
    /// All but those on the inode of an open file, and on cached names and pages.
    Disk,
    /// Any, since a daemon or a network may be behind it.
    Remote,
}

/// Where a handle's [`Proof`](super::handle::Proof) comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProofSource {
    Kernel,
    /// A kernel handle that tells files apart but opens none.
    KernelToCompare,
    OurTable,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Traits {
    magic: u32,
    pub(crate) medium: Medium,
    pub(crate) proofs: ProofSource,
    /// If not, the table of names leads from a handle to its file.
    pub(crate) opens_by_handle: bool,
    /// Whether a position in a folder survives changes to the folder.
    pub(crate) stable_positions: bool,
    /// Whether a new file and its name reach the disk in one step, so that one sync covers both.
    pub(crate) syncs_name_with_file: bool,
    /// Whether syncing one change of metadata makes all earlier ones stable.
    pub(crate) has_ordered_journal: bool,
    /// Whether the kernel shows what it caches, through `RWF_NOWAIT` and `cachestat`.
    pub(crate) shows_cache: bool,
    /// The most that the kernel reads ahead when asked once: one request of the block device.
    pub(crate) read_ahead_step: u64,
    /// Whether several direct streams can keep up with read-ahead: a solid-state disk, or many servers.
    pub(crate) reads_directly: bool,
    /// Whether a direct write stores what a buffered one would: nothing compresses the cache.
    pub(crate) writes_directly: bool,
    /// Lustre, GPFS or CephFS: other hosts change it, and the kernel keeps its cache coherent.
    pub(crate) is_cluster: bool,
    /// Whether a file's mode and POSIX ACL are all that decides who may use it.
    pub(crate) has_posix_rights: bool,
    /// Whether every change passes through this kernel, where inotify sees it.
    pub(crate) reports_changes: bool,
    /// Whether a change that follows a `statx` always gets a new ctime (multigrain timestamps).
    pub(crate) has_fine_ctime: bool,
    pub(crate) max_links: u32,
}

impl Traits {
    pub(crate) fn of(root: BorrowedFd<'_>) -> OsResult<Self> {
        let magic = rustix::fs::fstatfs(root)?.f_type as u32;
        // A FUSE handle lasts only while the kernel remembers the file.
        let handle = supported(KernelHandle::of(root, c"", false))?.filter(|_| magic != FUSE);
        let proofs = match handle {
            Some(_) => ProofSource::Kernel,
            None if magic == OVERLAY && KernelHandle::of(root, c"", true).is_ok() => {
                ProofSource::KernelToCompare
            }
            None => ProofSource::OurTable,
        };
        // overlayfs handles vary in length from file to file.
        let opens_by_handle = match handle.filter(|it| magic != OVERLAY && fits_in_ours(it)) {
            Some(handle) => supported(open_by_handle(root, &handle, OFlags::PATH))?.is_some(),
            None => false,
        };
        let is_native = matches!(magic, BTRFS | EXT4 | F2FS | RAMFS | TMPFS | XFS);
        let is_cluster = matches!(magic, CEPH | GPFS | LUSTRE);
        let shows_cache = matches!(magic, BTRFS | EXT4 | F2FS | XFS);
        Ok(Self {
            magic,
            medium: Medium::of(magic),
            proofs,
            opens_by_handle,
            is_cluster,
            has_posix_rights: is_native,
            reports_changes: is_native || matches!(magic, OVERLAY | ZFS),
            has_fine_ctime: matches!(magic, BTRFS | EXT4 | TMPFS | XFS)
                && kernel_release() >= (6, 13),
            stable_positions: match magic {
                BTRFS | CEPH | EXT4 | F2FS | GPFS | LUSTRE | XFS | ZFS => true,
                // Earlier releases count entries, or lose their place at a removed one.
                TMPFS => kernel_release() >= (6, 14),
                _ => false,
            },
            syncs_name_with_file: matches!(magic, EXT4 | XFS),
            has_ordered_journal: magic == XFS || (magic == EXT4 && journal_thread(root).is_some()),
            shows_cache,
            read_ahead_step: queue_setting(root, "max_sectors_kb").unwrap_or(0).clamp(128, 2048)
                << 10,
            reads_directly: is_cluster
                || shows_cache && queue_setting(root, "rotational") == Some(0),
            writes_directly: matches!(magic, EXT4 | XFS),
            max_links: match magic {
                EXT4 => 65_000,
                BTRFS => 65_535,
                MSDOS => 1,
                _ => i32::MAX as u32,
            },
        })
    }

    pub(crate) fn name(&self) -> &'static str {
        match self.magic {
            CEPH => "CephFS",
            GPFS => "GPFS",
            LUSTRE => "Lustre",
            FUSE => "FUSE",
            _ if self.medium == Medium::Remote => "an unknown file system",
            _ => "a local file system",
        }
    }

    /// CephFS takes write-back caching from a file that two hosts write (`ceph_write_iter`).
    pub(crate) fn prefers_one_writer(&self) -> bool {
        self.magic == CEPH
    }
}

impl Medium {
    pub(crate) fn of(magic: u32) -> Self {
        match magic {
            RAMFS | TMPFS => Self::Memory,
            BTRFS | EXT4 | F2FS | XFS | ZFS => Self::Disk,
            _ => Self::Remote,
        }
    }
}

/// Keeps a shortage from passing for a feature that is missing, which would change every handle.
fn supported<T>(trial: OsResult<T>) -> OsResult<Option<T>> {
    match trial {
        Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(errno),
        trial => Ok(trial.ok()),
    }
}

pub(crate) fn fits_in_ours(handle: &KernelHandle) -> bool {
    handle.bytes().len() <= MAX_KERNEL_BYTES && u8::try_from(handle.format()).is_ok()
}

/// The id of an ext4 file system's journal thread, if it has a journal.
fn journal_thread(root: BorrowedFd<'_>) -> Option<u32> {
    let device = std::fs::read_link(block_device(&*stat(root).ok()?)).ok()?;
    let task = Path::new("/sys/fs/ext4").join(device.file_name()?).join("journal_task");
    std::fs::read_to_string(task).ok()?.trim().parse().ok()
}

/// A setting of the file system's block device. A partition has its disk's queue.
fn queue_setting(root: BorrowedFd<'_>, name: &str) -> Option<u64> {
    let device = block_device(&*stat(root).ok()?);
    let read = |queue| std::fs::read_to_string(device.join(queue).join(name));
    read("queue").or_else(|_| read("../queue")).ok()?.trim().parse().ok()
}

fn block_device(status: &Statx) -> PathBuf {
    format!("/sys/dev/block/{}:{}", status.stx_dev_major, status.stx_dev_minor).into()
}

fn kernel_release() -> (u32, u32) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
