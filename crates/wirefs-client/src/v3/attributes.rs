//! NFSv3's attributes, to and from the library's.

use wirefs_proto::nfs3::{Attributes, FileType, SetAttributes, SetTime, Time};

use crate::metadata::{MODE_BITS, NewTime, system_time};
use crate::{Changes, FileKind, Metadata};

pub(super) fn metadata(attributes: &Attributes) -> Metadata {
    let time = |time: Time| system_time(time.seconds.into(), time.nanoseconds);
    Metadata {
        kind: match attributes.kind {
            FileType::Regular => FileKind::File,
            FileType::Directory => FileKind::Dir,
            FileType::Symlink => FileKind::Symlink,
            _ => FileKind::Other,
        },
        len: attributes.size,
        used_bytes: attributes.used,
        mode: attributes.mode & MODE_BITS,
        links: attributes.links,
        uid: attributes.uid,
        gid: attributes.gid,
        has_named_owner: false,
        file_system_id: attributes.fsid,
        file_id: attributes.file_id,
        accessed: time(attributes.atime),
        modified: time(attributes.mtime),
        changed: time(attributes.ctime),
    }
}

pub(super) fn settable(changes: Changes) -> SetAttributes {
    let time = |time| match time {
        None => SetTime::Keep,
        Some(NewTime::Server) => SetTime::Server,
        // NFSv3 can say only the years 1970 to 2106.
        Some(NewTime::At { seconds, nanoseconds }) => {
            SetTime::Client(Time { seconds: seconds.clamp(0, u32::MAX.into()) as u32, nanoseconds })
        }
    };
    let Changes { mode, uid, gid, len, accessed, modified } = changes;
    SetAttributes { mode, uid, gid, size: len, atime: time(accessed), mtime: time(modified) }
}
