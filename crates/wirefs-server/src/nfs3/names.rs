//! The procedures that look up, make and remove names.

use wirefs_proto::nfs3::{
    self, CreateArgs, CreateHow, CreateOk, FileType, LinkArgs, LinkWcc, LookupOk, MkdirArgs,
    MknodArgs, Place, RenameArgs, RenameWcc, SetAttributes, Status, SymlinkArgs,
};
use wirefs_store::{
    Context, CreateMode, Created, Error, Found, Handle, Kind, NewAttributes, Special,
};
use wirefs_transport::server::Reply;

use super::convert::{new_attributes, post_op, wcc_of};
use super::recalls::for_file;
use super::{Done, Stop, arguments, enter, handle, succeed};
use crate::file_state::Intent;
use crate::request::Request;

/// Looks `name` up, where it may also be `.` or `..`. An export's root is its own parent.
pub(super) fn find(store: &Context<'_>, folder: &Handle, name: &[u8]) -> Result<Found, Error> {
    let itself = || match store.attributes(folder)? {
        attributes if attributes.kind == Kind::Directory => {
            Ok(Found { handle: *folder, attributes })
        }
        attributes => Err(Error::NotDirectory(attributes.kind)),
    };
    match name {
        b"." => itself(),
        b".." => store.parent(folder)?.map_or_else(itself, Ok),
        _ => store.lookup(folder, name),
    }
}

pub(super) fn lookup(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let Place { directory, name } = arguments(request)?;
    let (store, folder) = enter(request, directory)?;
    let found = find(&store, &folder, name)?;
    if found.handle.export() != folder.export() {
        request.enter(found.handle.export())?;
    }
    for_file(request, found.attributes.file_id(), Intent::Inspect)?;
    let object = nfs3::Handle(found.handle.as_bytes());
    succeed(reply, LookupOk { object, attributes: post_op(&found.attributes), directory: None })
}

pub(super) fn create(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let CreateArgs { place, how } = arguments(request)?;
    let (store, folder) = enter(request, place.directory)?;
    let (mode, attributes) = match how {
        CreateHow::Unchecked(attributes) => (CreateMode::Unchecked, new_attributes(&attributes)),
        CreateHow::Guarded(attributes) => (CreateMode::Guarded, new_attributes(&attributes)),
        CreateHow::Exclusive(verifier) => {
            (CreateMode::Exclusive(verifier), NewAttributes::default())
        }
    };
    match store.create(&folder, new_name(place.name)?, mode, &attributes) {
        Err(Error::NotRegular(kind)) if kind != Kind::Directory => Err(Stop::Status(Status::Exist)),
        created => succeed_created(reply, &created?),
    }
}

pub(super) fn mkdir(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let MkdirArgs { place, attributes } = arguments(request)?;
    make(request, reply, place, Special::Directory, &attributes)
}

pub(super) fn symlink(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let SymlinkArgs { place, attributes, target } = arguments(request)?;
    make(request, reply, place, Special::Symlink(target), &attributes)
}

pub(super) fn mknod(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let MknodArgs { place, node } = arguments(request)?;
    let special = match node.kind {
        FileType::Block => Special::Block(node.device.major, node.device.minor),
        FileType::Character => Special::Character(node.device.major, node.device.minor),
        FileType::Socket => Special::Socket,
        FileType::Fifo => Special::Fifo,
        FileType::Regular | FileType::Directory | FileType::Symlink => {
            return Err(Stop::Status(Status::BadType));
        }
    };
    make(request, reply, place, special, &node.attributes)
}

fn make(
    request: &mut Request<'_>,
    reply: &mut Reply,
    place: Place<'_>,
    special: Special<'_>,
    attributes: &SetAttributes,
) -> Done {
    let (store, folder) = enter(request, place.directory)?;
    let attributes = NewAttributes { size: None, ..new_attributes(attributes) };
    succeed_created(reply, &store.make(&folder, new_name(place.name)?, special, &attributes)?)
}

/// RFC 1813 §3.3.9: `.` and `..` are always taken.
fn new_name(name: &[u8]) -> Result<&[u8], Stop> {
    if matches!(name, b"." | b"..") { Err(Stop::Status(Status::Exist)) } else { Ok(name) }
}

fn succeed_created(reply: &mut Reply, created: &Created) -> Done {
    let object = Some(nfs3::Handle(created.handle.as_bytes()));
    let (attributes, directory) = (post_op(&created.attributes), wcc_of(&created.folder));
    succeed(reply, CreateOk { object, attributes, directory })
}

pub(super) fn remove(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    unlink(request, reply, false)
}

pub(super) fn rmdir(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    unlink(request, reply, true)
}

fn unlink(request: &mut Request<'_>, reply: &mut Reply, is_directory: bool) -> Done {
    let Place { directory, name } = arguments(request)?;
    let (store, folder) = enter(request, directory)?;
    succeed(reply, wcc_of(&store.remove(&folder, name, Some(is_directory))?))
}

pub(super) fn rename(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let RenameArgs { from, to } = arguments(request)?;
    let (store, from_folder) = enter(request, from.directory)?;
    let renamed = store.rename(&from_folder, from.name, &handle(to.directory)?, to.name)?;
    succeed(reply, RenameWcc { from: wcc_of(&renamed.from), to: wcc_of(&renamed.to) })
}

pub(super) fn link(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let LinkArgs { file, place } = arguments(request)?;
    let (store, folder) = enter(request, place.directory)?;
    let linked = store.link(&handle(file)?, &folder, new_name(place.name)?)?;
    succeed(reply, LinkWcc { file: post_op(&linked.attributes), directory: wcc_of(&linked.folder) })
}
