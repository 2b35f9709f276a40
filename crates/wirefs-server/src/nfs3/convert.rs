//! Between the store's values and NFSv3's.

use wirefs_proto::nfs3::{self, Device, FileType, PostOp, SetAttributes, Status, Wcc};
use wirefs_store::{Attributes, Errno, Error, Kind, NewAttributes, SetTime, Time};

use super::Stop;
use crate::access::Denied;

impl From<Denied> for Stop {
    fn from(denied: Denied) -> Self {
        Self::Status(match denied {
            Denied::WouldBlock => return Self::Park { brief: false },
            Denied::UnknownExport => Status::Stale,
            Denied::NotAllowed => Status::Access,
            Denied::InsecurePort => Status::Perm,
        })
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Status(match error {
            Error::WouldBlock => return Self::Park { brief: false },
            Error::Stale => Status::Stale,
            Error::BadHandle => Status::BadHandle,
            Error::NotDirectory(_) => Status::NotDir,
            Error::NotRegular(Kind::Directory) => Status::IsDir,
            Error::NotRegular(_) => Status::Inval,
            Error::Os(errno) => status(errno),
        })
    }
}

fn status(errno: Errno) -> Status {
    match errno {
        Errno::PERM => Status::Perm,
        Errno::NOENT => Status::NoEnt,
        Errno::NXIO => Status::Nxio,
        // RFC 1813 §3.2: a name that the server cannot take is ACCES.
        Errno::ACCESS | Errno::ILSEQ => Status::Access,
        Errno::EXIST => Status::Exist,
        Errno::XDEV => Status::Xdev,
        Errno::NODEV => Status::NoDev,
        Errno::NOTDIR => Status::NotDir,
        Errno::ISDIR => Status::IsDir,
        Errno::INVAL => Status::Inval,
        Errno::FBIG | Errno::TOOBIG => Status::Fbig,
        Errno::NOSPC => Status::NoSpc,
        Errno::ROFS => Status::Rofs,
        Errno::MLINK => Status::Mlink,
        Errno::NAMETOOLONG => Status::NameTooLong,
        Errno::NOTEMPTY => Status::NotEmpty,
        Errno::DQUOT => Status::Dquot,
        Errno::STALE => Status::Stale,
        Errno::CANCELED => Status::NotSync,
        Errno::OPNOTSUPP => Status::NotSupp,
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN => Status::Jukebox,
        _ => Status::Io,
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

/// Attributes from before a change would tell the client that nobody else changed the object in
/// between (RFC 1813 §2.6), which a server in user space cannot know.
pub(super) fn wcc(after: &Attributes) -> Wcc {
    Wcc { before: None, after: post_op(after) }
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
