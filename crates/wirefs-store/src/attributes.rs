//! What a file is like, and what a caller may set.

use rustix::fs::{FileType, Statx, StatxTimestamp};

/// The set-user-ID and set-group-ID bits of a mode.
pub(crate) const SET_ID: u32 = 0o6000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    // Handles store these numbers.
    Regular = 0,
    Directory = 1,
    Symlink = 2,
    Block = 3,
    Character = 4,
    Socket = 5,
    Fifo = 6,
}

impl Kind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Regular,
        Self::Directory,
        Self::Symlink,
        Self::Block,
        Self::Character,
        Self::Socket,
        Self::Fifo,
    ];

    pub(crate) fn of(stat: &Statx) -> Self {
        Self::from_type(FileType::from_raw_mode(stat.stx_mode.into())).unwrap_or(Self::Socket)
    }

    pub(crate) fn from_type(file_type: FileType) -> Option<Self> {
        Some(match file_type {
            FileType::RegularFile => Self::Regular,
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Symlink,
            FileType::BlockDevice => Self::Block,
            FileType::CharacterDevice => Self::Character,
            FileType::Fifo => Self::Fifo,
            FileType::Socket => Self::Socket,
            FileType::Unknown => return None,
        })
    }
}

/// A file on this host, whatever the export, for as long as its file system stays mounted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// A time since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Time {
    pub(crate) fn of(time: StatxTimestamp) -> Self {
        Self { seconds: time.tv_sec, nanoseconds: time.tv_nsec }
    }

    /// Wraps, so it serves only to tell times apart.
    pub(crate) fn in_nanoseconds(self) -> u64 {
        (self.seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(self.nanoseconds.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub kind: Kind,
    /// The low 12 bits.
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// Bytes on the disk.
    pub used: u64,
    /// The major and minor number of a device node.
    pub device: (u32, u32),
    /// The device that holds the file.
    pub host_device: u64,
    /// Names a file system within an export, and depends on no device number.
    pub fsid: u64,
    pub fileid: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    /// Moves on every change. It can also fall, for one at a restart.
    pub change: u64,
}

impl Attributes {
    pub fn file_id(&self) -> FileId {
        FileId { device: self.host_device, inode: self.fileid }
    }

    pub(crate) fn new(stat: &Statx, host_device: u64, fsid: u64, change: u64) -> Self {
        Self {
            kind: Kind::of(stat),
            mode: u32::from(stat.stx_mode) & 0o7777,
            links: stat.stx_nlink,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            size: stat.stx_size,
            used: stat.stx_blocks.saturating_mul(512),
            device: (stat.stx_rdev_major, stat.stx_rdev_minor),
            host_device,
            fsid,
            fileid: stat.stx_ino,
            accessed: Time::of(stat.stx_atime),
            modified: Time::of(stat.stx_mtime),
            changed: Time::of(stat.stx_ctime),
            change,
        }
    }
}

/// A file before and after a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub before: Attributes,
    pub after: Attributes,
    /// Whether this call is known to be all that changed the file in between.
    pub atomic: bool,
}

impl Change {
    pub(crate) fn none(now: Attributes) -> Self {
        Self { before: now, after: now, atomic: true }
    }
}

/// What a write has made safe from a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stability {
    /// Nothing until a commit.
    Unstable,
    /// The data, and what it takes to find it.
    Data,
    /// The data and all attributes.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetTime {
    Now,
    To(Time),
}

/// The attributes to set; the others stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NewAttributes {
    pub mode: Option<u32>,
    /// Taken out of a new file's mode, unless its folder has a default ACL (RFC 8275 §5).
    pub umask: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<SetTime>,
    pub modified: Option<SetTime>,
}
