//! The procedures that read and set the attributes of a file or of its file system.

use wirefs_proto::nfs3::{self, AccessArgs, AccessOk, FsinfoOk, FsstatOk, PathconfOk, SetattrArgs};
use wirefs_sys::buffer::{MAX_PAYLOAD_BYTES, PAGE_BYTES};
use wirefs_transport::server::Reply;

use super::convert::{new_attributes, post_op, store_time, wcc_of, wire_attributes};
use super::listing::LISTING_BYTES_LIMIT;
use super::{Done, arguments, enter, succeed};
use crate::access_bits;
use crate::request::Request;

pub(super) fn getattr(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let file = arguments(request)?;
    let (store, file) = enter(request, file)?;
    succeed(reply, wire_attributes(&store.attributes(&file)?))
}

pub(super) fn setattr(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let SetattrArgs { object, attributes, guard } = arguments(request)?;
    let (store, file) = enter(request, object)?;
    let change =
        store.set_attributes(&file, &new_attributes(&attributes), guard.map(store_time))?;
    succeed(reply, wcc_of(&change))
}

pub(super) fn access(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let AccessArgs { object, access: asked } = arguments(request)?;
    let (store, file) = enter(request, object)?;
    let (may, attributes) = store.access(&file)?;
    let granted = access_bits::allowed(attributes.kind, may);
    succeed(reply, AccessOk { attributes: post_op(&attributes), access: asked & granted })
}

pub(super) fn fsstat(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let file = arguments(request)?;
    let (store, file) = enter(request, file)?;
    let space = store.space(&file)?;
    let results = FsstatOk {
        attributes: None,
        total_bytes: space.total_bytes,
        free_bytes: space.free_bytes,
        available_bytes: space.available_bytes,
        total_files: space.total_files,
        free_files: space.free_files,
        available_files: space.available_files,
        invariant_seconds: 0,
    };
    succeed(reply, results)
}

pub(super) fn fsinfo(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let file = arguments(request)?;
    let (store, file) = enter(request, file)?;
    let (payload_bytes, page_bytes) = (MAX_PAYLOAD_BYTES as u32, PAGE_BYTES as u32);
    let results = FsinfoOk {
        attributes: post_op(&store.attributes(&file)?),
        read_max: payload_bytes,
        read_preferred: payload_bytes,
        read_multiple: page_bytes,
        write_max: payload_bytes,
        write_preferred: payload_bytes,
        write_multiple: page_bytes,
        readdir_preferred: LISTING_BYTES_LIMIT as u32,
        max_file_size: store.limits(&file)?.max_file_bytes,
        time_delta: nfs3::Time { seconds: 0, nanoseconds: 1 },
        properties: nfs3::FSF_LINK
            | nfs3::FSF_SYMLINK
            | nfs3::FSF_HOMOGENEOUS
            | nfs3::FSF_CAN_SET_TIME,
    };
    succeed(reply, results)
}

pub(super) fn pathconf(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let file = arguments(request)?;
    let (store, file) = enter(request, file)?;
    let limits = store.limits(&file)?;
    let results = PathconfOk {
        attributes: None,
        link_max: limits.max_links,
        name_max: limits.max_name_bytes,
        no_truncation: true,
        chown_restricted: true,
        case_insensitive: false,
        case_preserving: true,
    };
    succeed(reply, results)
}
