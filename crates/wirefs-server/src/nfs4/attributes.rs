//! Between the store's attributes and NFSv4's (RFC 8881 §5).

use std::sync::{Arc, LazyLock};
use std::time::UNIX_EPOCH;

use wirefs_proto::nfs4::attr::*;
use wirefs_proto::nfs4::{
    Ace, Attributes, Bitmap, ChangeInfo, ChangeType, Device, FILES_LAYOUT, Fattr, FileType, Fsid,
    List, OpenArguments, SetTime, Status, Threshold, Time, Who, threshold,
};
use wirefs_proto::xdr::Encoder;
use wirefs_store::{self as store, AclEntry, Acls, Handle, Kind, NewAttributes};
use wirefs_sys::accounts::owners::Class;
use wirefs_sys::buffer::MAX_PAYLOAD_BYTES;

use super::acl;
use super::caller::Caller;
use super::limits::LEAST_STRIPED_BYTES;
use super::namespace::{Node, Pseudo};
use super::service::Nfs4;
use super::stop::{Result, fail};
use crate::access::Owners;

const SUPPORTED: Bitmap = Attributes::KNOWN.without(Bitmap::of(&[TIME_CREATE]));
const IN_CLUSTER: Bitmap = Bitmap::of(&[FS_LAYOUT_TYPES, MDSTHRESHOLD]);
const SINCE_4_2: Bitmap = DELEGATED_TIMES.union(Bitmap::of(&[
    CLONE_BLKSIZE,
    CHANGE_ATTR_TYPE,
    MODE_UMASK,
    XATTR_SUPPORT,
    OPEN_ARGUMENTS,
]));
/// Only the holder of a delegation that covers the times may set these (RFC 9754 §5).
pub const DELEGATED_TIMES: Bitmap = Bitmap::of(&[TIME_DELEG_ACCESS, TIME_DELEG_MODIFY]);
/// What the holder of a write delegation may know better than the disk (§10.4.3).
pub const KEPT_BY_HOLDER: Bitmap =
    Bitmap::of(&[CHANGE, SIZE, TIME_ACCESS, TIME_METADATA, TIME_MODIFY]);
const WRITE_ONLY: Bitmap =
    DELEGATED_TIMES.union(Bitmap::of(&[TIME_ACCESS_SET, TIME_MODIFY_SET, MODE_UMASK]));
const WRITABLE: Bitmap = WRITE_ONLY.union(Bitmap::of(&[SIZE, MODE, OWNER, OWNER_GROUP]));
/// The verifier of an exclusive create lives in the two times.
pub const EXCLUSIVE_CREATE: Bitmap =
    WRITABLE.without(Bitmap::of(&[TIME_ACCESS_SET, TIME_MODIFY_SET])).without(DELEGATED_TIMES);
const SPACE: Bitmap =
    Bitmap::of(&[FILES_AVAIL, FILES_FREE, FILES_TOTAL, SPACE_AVAIL, SPACE_FREE, SPACE_TOTAL]);
const LIMITS: Bitmap =
    Bitmap::of(&[MAXFILESIZE, MAXLINK, MAXNAME, CLONE_BLKSIZE, XATTR_SUPPORT, ACLSUPPORT]);

/// Each bit's number is a value of its argument, or for the last two wishes a flag's (RFC 9754 §3).
const OPEN_TAKES: OpenArguments = OpenArguments {
    access: Bitmap::of(&[1, 2, 3]),
    deny: Bitmap::of(&[0, 1, 2, 3]),
    wishes: Bitmap::of(&[3, 4, 5, 20, 21]),
    claims: Bitmap::of(&[0, 1, 2, 4, 5]),
    create_modes: Bitmap::of(&[0, 1, 2, 3]),
};

const MODE_BITS: u32 = 0o7777;
const UMASK_BITS: u32 = 0o777;

/// Files below this size are read and written at the metadata server (§5.12.6).
static THRESHOLDS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let hints = Bitmap::of(&[threshold::READ_FILE_BYTES, threshold::WRITE_FILE_BYTES]);
    let (values, mut encoded) = (LEAST_STRIPED_BYTES.to_be_bytes().repeat(2), Vec::new());
    Encoder::new(&mut encoded).put(&Threshold {
        layout_type: FILES_LAYOUT,
        hints,
        values: &values,
    });
    encoded
});
const LAYOUT_TYPES: List<'_, u32> = List::from_encoded(1, &FILES_LAYOUT.to_be_bytes());

fn in_minor_version(minor_version: u32) -> Bitmap {
    if minor_version >= 2 { SUPPORTED } else { SUPPORTED.without(SINCE_4_2) }
}

#[inline]
fn supported(nfs4: &Nfs4, minor_version: u32) -> Bitmap {
    let known = in_minor_version(minor_version);
    if nfs4.cluster().is_some() { known } else { known.without(IN_CLUSTER) }
}

/// Those of `asked` that will be answered. Unknown ones are left out (§18.7.3).
#[inline]
pub fn readable(asked: Bitmap, nfs4: &Nfs4, minor_version: u32) -> Result<Bitmap> {
    let known = asked.intersection(supported(nfs4, minor_version));
    if known.intersects(WRITE_ONLY) { fail(Status::Inval) } else { Ok(known) }
}

/// Others may use the folder at the same time, so no change is atomic.
pub fn change_info(change: &store::Change) -> ChangeInfo {
    ChangeInfo { atomic: change.atomic, before: change.before.change, after: change.after.change }
}

/// What holds for a whole file system. Each part is fetched only if it is wanted.
#[derive(Clone, Copy, Default)]
pub struct Volume {
    space: Option<store::Space>,
    limits: Option<store::Limits>,
}

impl Volume {
    const PSEUDO: Self = Self {
        space: Some(store::Space {
            total_bytes: 0,
            free_bytes: 0,
            available_bytes: 0,
            total_files: 0,
            free_files: 0,
            available_files: 0,
        }),
        limits: Some(store::Limits {
            max_name_bytes: 255,
            max_links: 1,
            max_file_bytes: i64::MAX as u64,
            block_bytes: 4096,
            xattrs: false,
            acls: false,
        }),
    };

    #[inline]
    pub fn of(files: &store::Context<'_>, file: &Handle, wanted: Bitmap) -> Result<Self> {
        Ok(Self {
            space: wanted.intersects(SPACE).then(|| files.space(file)).transpose()?,
            limits: wanted.intersects(LIMITS).then(|| files.limits(file)).transpose()?,
        })
    }
}

/// All that is needed to answer for one file.
pub struct Facts {
    pub node: Node,
    pub file: store::Attributes,
    pub volume: Volume,
    /// Whether it is the root of an export or of a file system.
    pub is_root: bool,
    /// Of its user and its group, where they are not to be numbers.
    pub owner_names: [Option<Arc<[u8]>>; 2],
    /// The number of its ACL's entries, and their wire form, if that is wanted.
    pub acl: Option<(u32, Vec<u8>)>,
}

fn encoded_acl(acls: &Acls, kind: Kind, owners: Owners<'_>) -> Result<(u32, Vec<u8>)> {
    let (aces, mut bytes) = (acl::from_posix(acls, kind == Kind::Directory), Vec::new());
    for ace in &aces {
        let name = match ace.who {
            Who::Id(id) => owners.name_of(acl::class_of(ace), id)?,
            Who::Name(_) => None,
        };
        Encoder::new(&mut bytes)
            .put(&Ace { who: name.as_deref().map_or(ace.who, Who::Name), ..*ace });
    }
    Ok((aces.len() as u32, bytes))
}

impl Facts {
    #[inline]
    pub fn of(
        node: Node,
        wanted: Bitmap,
        caller: &mut Caller<'_, '_>,
        nfs4: &Nfs4,
    ) -> Result<Self> {
        let handle = match node {
            Node::Real(handle) => handle,
            Node::Pseudo(folder) => return Self::of_pseudo(folder, caller, nfs4),
        };
        let files = caller.on(&handle)?;
        let is_root = handle.kind() == Kind::Directory
            && wanted.has(MOUNTED_ON_FILEID)
            && is_root(&files, &handle)?;
        let volume = Volume::of(&files, &handle, wanted)?;
        let acls = wanted.has(ACL).then(|| files.acls(&handle)).transpose()?;
        let file = files.attributes(&handle)?;
        let acl = acls.map(|(it, _)| encoded_acl(&it, file.kind, caller.owners())).transpose()?;
        Ok(Self { node, file, volume, is_root, owner_names: Default::default(), acl })
    }

    fn of_pseudo(folder: Pseudo, caller: &mut Caller<'_, '_>, nfs4: &Nfs4) -> Result<Self> {
        caller.path_of(folder)?;
        let started = nfs4.started.duration_since(UNIX_EPOCH).unwrap_or_default();
        let time = store::Time { seconds: started.as_secs() as i64, nanoseconds: 0 };
        let reloads = caller.table().generation();
        let file = store::Attributes {
            kind: Kind::Directory,
            mode: 0o555,
            links: 1,
            uid: 0,
            gid: 0,
            size: 0,
            used: 0,
            device: (0, 0),
            host_device: 0,
            fsid: 0,
            fileid: folder.fileid(),
            accessed: time,
            modified: time,
            changed: time,
            change: started.as_nanos() as u64 + reloads,
        };
        let acls = Acls { access: AclEntry::of_mode(file.mode), default: Vec::new() };
        Ok(Self {
            node: Node::Pseudo(folder),
            file,
            volume: Volume::PSEUDO,
            is_root: false,
            owner_names: Default::default(),
            acl: Some(encoded_acl(&acls, file.kind, caller.owners())?),
        })
    }

    #[inline]
    pub fn with_owner_names(mut self, wanted: Bitmap, owners: Owners<'_>) -> Result<Self> {
        if wanted.has(OWNER) || wanted.has(OWNER_GROUP) {
            let store::Attributes { uid, gid, .. } = self.file;
            self.owner_names =
                [owners.name_of(Class::User, uid)?, owners.name_of(Class::Group, gid)?];
        }
        Ok(self)
    }

    /// A root's own number may be in use in the folder above it, where `find` would see a loop.
    fn mounted_on_fileid(&self) -> u64 {
        let store::Attributes { fsid, fileid, .. } = self.file;
        if self.is_root { (fsid ^ fileid) & 0x7fff_ffff | 0x4000_0000 } else { fileid }
    }

    #[inline]
    pub fn values(&self, nfs4: &Nfs4, minor_version: u32) -> Attributes<'_> {
        let (file, Volume { space, limits }) = (&self.file, &self.volume);
        let time = |store::Time { seconds, nanoseconds }| Some(Time { seconds, nanoseconds });
        let is_real = matches!(self.node, Node::Real(_));
        Attributes {
            supported_attrs: Some(supported(nfs4, minor_version)),
            file_type: Some(file_type(file.kind)),
            // Handles never expire.
            fh_expire_type: Some(0),
            change: Some(file.change),
            size: Some(file.size),
            link_support: Some(true),
            symlink_support: Some(true),
            named_attr: Some(false),
            fsid: Some(Fsid { major: file.fsid, minor: u64::from(is_real) }),
            unique_handles: Some(false),
            lease_time: Some(nfs4.settings.lease.as_secs() as u32),
            rdattr_error: Some(Status::Ok),
            acl: self.acl.as_ref().map(|(count, bytes)| List::from_encoded(*count, bytes)),
            aclsupport: limits.map(|limits| if limits.acls { acl::SUPPORT } else { 0 }),
            cansettime: Some(true),
            case_insensitive: Some(false),
            case_preserving: Some(true),
            chown_restricted: Some(true),
            filehandle: Some(self.node.as_bytes()),
            fileid: Some(file.fileid),
            files_avail: space.map(|space| space.available_files),
            files_free: space.map(|space| space.free_files),
            files_total: space.map(|space| space.total_files),
            homogeneous: Some(true),
            maxfilesize: limits.map(|limits| limits.max_file_bytes),
            maxlink: limits.map(|limits| limits.max_links),
            maxname: limits.map(|limits| limits.max_name_bytes),
            maxread: Some(MAX_PAYLOAD_BYTES as u64),
            maxwrite: Some(MAX_PAYLOAD_BYTES as u64),
            mode: Some(file.mode),
            no_trunc: Some(true),
            numlinks: Some(file.links),
            owner: Some(self.owner_names[0].as_deref().map_or(Who::Id(file.uid), Who::Name)),
            owner_group: Some(self.owner_names[1].as_deref().map_or(Who::Id(file.gid), Who::Name)),
            rawdev: Some(Device { major: file.device.0, minor: file.device.1 }),
            space_avail: space.map(|space| space.available_bytes),
            space_free: space.map(|space| space.free_bytes),
            space_total: space.map(|space| space.total_bytes),
            space_used: Some(file.used),
            time_access: time(file.accessed),
            time_delta: Some(Time { seconds: 0, nanoseconds: 1 }),
            time_metadata: time(file.changed),
            time_modify: time(file.modified),
            mounted_on_fileid: Some(self.mounted_on_fileid()),
            suppattr_exclcreat: Some(
                EXCLUSIVE_CREATE.intersection(in_minor_version(minor_version)),
            ),
            clone_blksize: limits.map(|limits| limits.block_bytes),
            change_attr_type: Some(ChangeType::Undefined),
            xattr_support: limits.map(|limits| limits.xattrs),
            open_arguments: Some(OPEN_TAKES),
            fs_layout_types: Some(LAYOUT_TYPES),
            mdsthreshold: Some(List::from_encoded(1, &THRESHOLDS)),
            ..Attributes::default()
        }
    }
}

fn is_root(files: &store::Context<'_>, folder: &Handle) -> Result<bool> {
    let root = files.export.root();
    if folder.fsid() == root.fsid() {
        return Ok(*folder == root);
    }
    match files.parent(folder) {
        Err(store::Error::WouldBlock) => Err(store::Error::WouldBlock.into()),
        parent => Ok(parent.ok().flatten().is_some_and(|it| it.handle.fsid() != folder.fsid())),
    }
}

pub fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::Regular => FileType::Regular,
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Block => FileType::BlockDevice,
        Kind::Character => FileType::CharacterDevice,
        Kind::Socket => FileType::Socket,
        Kind::Fifo => FileType::Fifo,
    }
}

/// The ACLs that a client wants to set, if any.
pub fn acls_to_set(fattr: &Fattr<'_>, kind: Kind, owners: Owners<'_>) -> Result<Option<Acls>> {
    let values = fattr.mask.has(ACL).then(|| fattr.parse()).transpose()?;
    let Some(aces) = values.and_then(|it| it.acl) else { return Ok(None) };
    acl::to_posix(aces.iter(), kind == Kind::Directory, |who, class| id_of(who, class, owners))
        .map(Some)
}

/// The attributes that a client wants to set, but for the ACL.
pub fn to_set(fattr: &Fattr<'_>, minor_version: u32, owners: Owners<'_>) -> Result<NewAttributes> {
    if !fattr.mask.without(in_minor_version(minor_version)).is_empty() {
        return fail(Status::AttrNotSupp);
    } else if !fattr.mask.without(WRITABLE.with(ACL)).is_empty() {
        return fail(Status::Inval);
    }
    let values = fattr.parse()?;
    let (mode, umask) = match (values.mode, values.mode_umask) {
        (mode, None) => (mode, 0),
        (None, Some(both)) => (Some(both.mode), both.umask),
        (Some(_), Some(_)) => return fail(Status::Inval),
    };
    if mode.is_some_and(|mode| mode > MODE_BITS) || umask > UMASK_BITS {
        return fail(Status::Inval);
    }
    let delegated = |time: Option<Time>| time.map(|time| SetTime::Client { time });
    let accessed = values.time_access_set.or(delegated(values.time_deleg_access));
    let modified = values.time_modify_set.or(delegated(values.time_deleg_modify));
    Ok(NewAttributes {
        mode,
        umask,
        uid: values.owner.map(|who| id_of(who, Class::User, owners)).transpose()?,
        gid: values.owner_group.map(|who| id_of(who, Class::Group, owners)).transpose()?,
        size: values.size,
        accessed: accessed.map(time_to_set).transpose()?,
        modified: modified.map(time_to_set).transpose()?,
    })
}

fn id_of(who: Who<'_>, class: Class, owners: Owners<'_>) -> Result<u32> {
    match who {
        Who::Id(u32::MAX) | Who::Name(b"") => fail(Status::Inval),
        Who::Id(id) => Ok(id),
        Who::Name(name) => Ok(owners.id_of(class, name)?.ok_or(Status::BadOwner)?),
    }
}

fn time_to_set(time: SetTime) -> Result<store::SetTime> {
    match time {
        SetTime::Server => Ok(store::SetTime::Now),
        SetTime::Client { time: Time { nanoseconds: 1_000_000_000.., .. } } => fail(Status::Inval),
        SetTime::Client { time: Time { seconds, nanoseconds } } => {
            Ok(store::SetTime::To(store::Time { seconds, nanoseconds }))
        }
    }
}
