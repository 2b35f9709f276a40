//! NFSv4's attributes, to and from the library's.

use wirefs_proto::nfs4::{Attributes, Bitmap, Fattr, FileType, SetTime, Time, Who, attr};
use wirefs_sys::accounts::owners::Class;

use super::owners;
use crate::metadata::{MODE_BITS, NewTime, system_time};
use crate::{Changes, FileKind, Metadata};

const NOBODY: u32 = 65534;

pub(super) const METADATA: Bitmap = Bitmap::of(&[
    attr::TYPE,
    attr::SIZE,
    attr::FSID,
    attr::FILEID,
    attr::MODE,
    attr::NUMLINKS,
    attr::OWNER,
    attr::OWNER_GROUP,
    attr::SPACE_USED,
    attr::TIME_ACCESS,
    attr::TIME_METADATA,
    attr::TIME_MODIFY,
]);

/// `None` without the attributes that every server must have (RFC 8881 §5.6).
pub(super) fn metadata(attributes: &Attributes<'_>) -> Option<Metadata> {
    let time = |time: Option<Time>| {
        time.map_or(std::time::UNIX_EPOCH, |time| system_time(time.seconds, time.nanoseconds))
    };
    let uid = attributes.owner.and_then(|who| owners::id_of(who, Class::User));
    let gid = attributes.owner_group.and_then(|who| owners::id_of(who, Class::Group));
    Some(Metadata {
        kind: match attributes.file_type? {
            FileType::Regular => FileKind::File,
            FileType::Directory => FileKind::Dir,
            FileType::Symlink => FileKind::Symlink,
            _ => FileKind::Other,
        },
        len: attributes.size?,
        used_bytes: attributes.space_used.or(attributes.size)?,
        mode: attributes.mode.unwrap_or(0) & MODE_BITS,
        links: attributes.numlinks.unwrap_or(1),
        uid: uid.unwrap_or(NOBODY),
        gid: gid.unwrap_or(NOBODY),
        has_named_owner: uid.is_none() || gid.is_none(),
        file_system_id: attributes.fsid.map_or(0, |id| id.major ^ id.minor.rotate_left(32)),
        file_id: attributes.fileid.unwrap_or(0),
        accessed: time(attributes.time_access),
        modified: time(attributes.time_modify),
        changed: time(attributes.time_metadata),
    })
}

pub(super) fn settable(storage: &mut Vec<u8>, changes: Changes) -> Fattr<'_> {
    settable_with(storage, changes, &[None, None])
}

/// `names` stand for the new user and group, where there are any.
pub(super) fn settable_with<'a>(
    storage: &'a mut Vec<u8>,
    changes: Changes,
    [user, group]: &[Option<Vec<u8>>; 2],
) -> Fattr<'a> {
    let time = |time| match time {
        NewTime::Server => SetTime::Server,
        NewTime::At { seconds, nanoseconds } => {
            SetTime::Client { time: Time { seconds, nanoseconds } }
        }
    };
    let attributes = Attributes {
        size: changes.len,
        mode: changes.mode,
        owner: user.as_deref().map(Who::Name).or(changes.uid.map(Who::Id)),
        owner_group: group.as_deref().map(Who::Name).or(changes.gid.map(Who::Id)),
        time_access_set: changes.accessed.map(time),
        time_modify_set: changes.modified.map(time),
        ..Attributes::default()
    };
    Fattr::new(storage, &attributes)
}
