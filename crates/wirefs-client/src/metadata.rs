//! What is known about a file, and changes to it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The kind of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Dir,
    /// A symbolic link.
    Symlink,
    /// A device, a socket or a FIFO.
    Other,
}

/// The attributes of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// Its kind.
    pub kind: FileKind,
    /// Its length in bytes.
    pub len: u64,
    /// The disk space that it takes.
    pub used_bytes: u64,
    /// Its permission, set-ID and sticky bits.
    pub mode: u32,
    /// How many names it has.
    pub links: u32,
    /// Its owner, or 65534 if the server gives a name that this host does not know.
    pub uid: u32,
    /// Its group, or 65534 if the server gives a name that this host does not know.
    pub gid: u32,
    /// The server gave its owner or its group as such a name, so `uid` or `gid` says nothing.
    pub has_named_owner: bool,
    /// Tells its file system from the server's others.
    pub file_system_id: u64,
    /// Its inode number.
    pub file_id: u64,
    /// When it was last read.
    pub accessed: SystemTime,
    /// When its contents last changed.
    pub modified: SystemTime,
    /// When its contents or attributes last changed.
    pub changed: SystemTime,
}

pub(crate) const MODE_BITS: u32 = 0o7777;

/// The size of a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Space {
    /// Used and free space together.
    pub total_bytes: u64,
    /// Free space, with what is reserved for root.
    pub free_bytes: u64,
    /// What this user may still fill.
    pub available_bytes: u64,
}

/// Attributes to change. The others stay as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Changes {
    pub(crate) mode: Option<u32>,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) len: Option<u64>,
    pub(crate) accessed: Option<NewTime>,
    pub(crate) modified: Option<NewTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NewTime {
    Server,
    At { seconds: i64, nanoseconds: u32 },
}

impl Changes {
    /// No change.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the permission, set-ID and sticky bits.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode: Some(mode & MODE_BITS), ..self }
    }

    /// Sets the owner.
    pub fn uid(self, uid: u32) -> Self {
        Self { uid: Some(uid), ..self }
    }

    /// Sets the group.
    pub fn gid(self, gid: u32) -> Self {
        Self { gid: Some(gid), ..self }
    }

    /// Sets the time of the last read.
    pub fn accessed(self, time: SystemTime) -> Self {
        Self { accessed: Some(NewTime::at(time)), ..self }
    }

    /// Sets the time of the last change to the contents.
    pub fn modified(self, time: SystemTime) -> Self {
        Self { modified: Some(NewTime::at(time)), ..self }
    }

    /// Sets both times by the server's clock.
    pub(crate) fn touch(self) -> Self {
        Self { accessed: Some(NewTime::Server), modified: Some(NewTime::Server), ..self }
    }
}

const NANOSECONDS: i128 = 1_000_000_000;

impl NewTime {
    fn at(time: SystemTime) -> Self {
        let since_epoch = match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Self::At {
            seconds: since_epoch.div_euclid(NANOSECONDS) as i64,
            nanoseconds: since_epoch.rem_euclid(NANOSECONDS) as u32,
        }
    }
}

/// A time that the system cannot hold reads as the epoch.
pub(crate) fn system_time(seconds: i64, nanoseconds: u32) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time =
        if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds.into())))
        .unwrap_or(UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_before_the_epoch_count_nanoseconds_forward() {
        let time = UNIX_EPOCH - Duration::from_millis(250);
        assert_eq!(NewTime::at(time), NewTime::At { seconds: -1, nanoseconds: 750_000_000 });
        assert_eq!(system_time(-1, 750_000_000), time);
        assert_eq!(system_time(i64::MAX, u32::MAX), UNIX_EPOCH);
    }
}
