//! Making, linking, renaming and removing names (RFC 8881 §18.4, §18.9, §18.25, §18.26).

use wirefs_proto::nfs4::{
    Bitmap, CreateArgs, CreateResult, NewObject, RenameArgs, RenameResult, Status, attr,
};
use wirefs_store::{Kind, Special};

use super::conflicts::{before_altering, before_unlinking};
use super::metadata::{prepare_acls, set_acls};
use crate::nfs4::attributes::{self, change_info};
use crate::nfs4::compound::{Compound, real};
use crate::nfs4::namespace::{Node, name_symlink};
use crate::nfs4::stop::{Result, fail};

pub(super) fn create(c: &mut Compound<'_, '_>, args: &CreateArgs<'_>) -> Result {
    let folder = c.target()?;
    let mut new = attributes::to_set(&args.attributes, c.header.minor_version, c.caller.owners())?;
    let mut ignored = Bitmap::of(&[attr::SIZE]);
    new.size = None;
    let what = match args.object {
        NewObject::Directory => Special::Directory,
        NewObject::BlockDevice { device } => Special::Block(device.major, device.minor),
        NewObject::CharacterDevice { device } => Special::Character(device.major, device.minor),
        NewObject::Socket => Special::Socket,
        NewObject::Fifo => Special::Fifo,
        NewObject::Symlink { target: b"" } => return fail(Status::Inval),
        NewObject::Symlink { target } => {
            (new.mode, ignored) = (None, ignored.with(attr::MODE).with(attr::MODE_UMASK));
            Special::Symlink(target)
        }
        _ => return fail(Status::BadType),
    };
    let kind = match what {
        Special::Directory => Kind::Directory,
        Special::Symlink(_) => Kind::Symlink,
        _ => Kind::Regular,
    };
    let acls = prepare_acls(c, &folder, &args.attributes, kind)?;
    let made = c.caller.on(&folder)?.make(&folder, args.name, what, &new)?;
    set_acls(c, &made.handle, acls)?;
    let attributes_set = args.attributes.mask.without(ignored);
    c.put(&CreateResult { directory: change_info(&made.folder), attributes_set });
    c.move_to(Node::Real(made.handle));
    Ok(())
}

pub(super) fn link(c: &mut Compound<'_, '_>, name: &[u8]) -> Result {
    let (folder, file) = (c.target()?, real(c.progress.saved, Status::IsDir)?);
    if file.kind() == Kind::Directory {
        return fail(Status::IsDir);
    }
    let _own = before_altering(c, &file)?;
    let linked = c.caller.on(&folder)?.link(&file, &folder, name).map_err(name_symlink)?;
    c.put(&change_info(&linked.folder));
    Ok(())
}

pub(super) fn remove(c: &mut Compound<'_, '_>, name: &[u8]) -> Result {
    let folder = c.target()?;
    c.check_no_reclaim_pending()?;
    let _own = before_unlinking(c, &folder, name)?;
    let change = c.caller.on(&folder)?.remove(&folder, name, None)?;
    c.put(&change_info(&change));
    Ok(())
}

pub(super) fn rename(c: &mut Compound<'_, '_>, args: &RenameArgs<'_>) -> Result {
    let (from, to) = (real(c.progress.saved, Status::Rofs)?, c.target()?);
    c.check_no_reclaim_pending()?;
    let _own = (before_unlinking(c, &from, args.from)?, before_unlinking(c, &to, args.to)?);
    let renamed = c.caller.on(&to)?.rename(&from, args.from, &to, args.to)?;
    let (source, target) = (change_info(&renamed.from), change_info(&renamed.to));
    c.put(&RenameResult { source, target });
    Ok(())
}
