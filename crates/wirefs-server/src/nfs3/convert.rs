//! Between the store's values and NFSv3's.

use wirefs_proto::nfs3::{self, Device, FileType, PostOp, SetAttributes, Wcc};
use wirefs_store::{Attributes, Change, Error, Kind, NewAttributes, SetTime, Time};

use super::Stop;
use crate::access::Denied;
use crate::recalls::Delayed;
use crate::status::Statuses;

impl From<Denied> for Stop {
    fn from(denied: Denied) -> Self {
        Statuses::of_denial(denied).map_or(Self::Park { brief: false }, |it| Self::Status(it.v3))
    }
}

impl From<Delayed> for Stop {
    fn from(delayed: Delayed) -> Self {
        match delayed {
            Delayed::Suspend => Self::Park { brief: false },
            Delayed::TryLater => Self::Status(nfs3::Status::Jukebox),
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Statuses::of_error(error).map_or(Self::Park { brief: false }, |it| Self::Status(it.v3))
    }
}

/// The wire holds the low 32 bits of the seconds (RFC 1813 §2.6).
fn wire_time(time: Time) -> nfs3::Time {
    nfs3::Time { seconds: time.seconds as u32, nanoseconds: time.nanoseconds }
}

pub(super) fn store_time(time: nfs3::Time) -> Time {
    Time { seconds: time.seconds.into(), nanoseconds: time.nanoseconds }
}

#[inline]
pub(super) fn wire_attributes(attributes: &Attributes) -> nfs3::Attributes {
    nfs3::Attributes {
        kind: match attributes.kind {
            Kind::Regular => FileType::Regular,
            Kind::Directory => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
            Kind::Block => FileType::Block,
            Kind::Character => FileType::Character,
            Kind::Socket => FileType::Socket,
            Kind::Fifo => FileType::Fifo,
        },
        mode: attributes.mode,
        links: attributes.links,
        uid: attributes.uid,
        gid: attributes.gid,
        size: attributes.size,
        used: attributes.used,
        device: Device { major: attributes.device.0, minor: attributes.device.1 },
        fsid: attributes.fsid,
        file_id: attributes.fileid,
        atime: wire_time(attributes.accessed),
        mtime: wire_time(attributes.modified),
        ctime: wire_time(attributes.changed),
    }
}

pub(super) fn post_op(attributes: &Attributes) -> PostOp {
    Some(wire_attributes(attributes))
}

pub(super) fn wcc(after: &Attributes) -> Wcc {
    Wcc { before: None, after: post_op(after) }
}

/// Attributes from before a change tell the client that nobody else changed the object in between
/// (RFC 1813 §2.6).
pub(super) fn wcc_of(Change { before, after, atomic }: &Change) -> Wcc {
    let (mtime, ctime) = (wire_time(before.modified), wire_time(before.changed));
    Wcc { before: atomic.then_some(nfs3::Before { size: before.size, mtime, ctime }), ..wcc(after) }
}

pub(super) fn new_attributes(wire: &SetAttributes) -> NewAttributes {
    let time = |time| match time {
        nfs3::SetTime::Keep => None,
        nfs3::SetTime::Server => Some(SetTime::Now),
        nfs3::SetTime::Client(time) => Some(SetTime::To(store_time(time))),
    };
    NewAttributes {
        // Some clients send the file's type in the mode.
        mode: wire.mode.map(|mode| mode & 0o7777),
        uid: wire.uid,
        gid: wire.gid,
        size: wire.size,
        accessed: time(wire.atime),
        modified: time(wire.mtime),
        ..NewAttributes::default()
    }
}
