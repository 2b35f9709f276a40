//! Making, linking, renaming and removing names (RFC 8881 §18.4, §18.9, §18.25, §18.26).

use wirefs_proto::nfs4::{
    Bitmap, CreateArgs, CreateResult, NewObject, RenameArgs, RenameResult, Status, attr,
};
use wirefs_store::{Kind, Special};

use crate::nfs4::attributes::{self, change_info};
use crate::nfs4::compound::{Compound, real};
use crate::nfs4::namespace::{Node, name_symlink};
use crate::nfs4::stop::{Result, fail};

impl Compound<'_, '_> {
    pub(super) fn create(&mut self, args: &CreateArgs<'_>) -> Result {
        let folder = self.target()?;
        let mut new = attributes::to_set(&args.attributes, self.header.minor_version)?;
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
        let made = self.caller.on(&folder)?.make(&folder, args.name, what, &new)?;
        let attributes_set = args.attributes.mask.without(ignored);
        self.put(&CreateResult { directory: change_info(&made.folder), attributes_set });
        self.move_to(Node::Real(made.handle));
        Ok(())
    }

    pub(super) fn link(&mut self, name: &[u8]) -> Result {
        let (folder, file) = (self.target()?, real(self.progress.saved, Status::IsDir)?);
        if file.kind() == Kind::Directory {
            return fail(Status::IsDir);
        }
        let linked = self.caller.on(&folder)?.link(&file, &folder, name).map_err(name_symlink)?;
        self.put(&change_info(&linked.folder));
        Ok(())
    }

    pub(super) fn remove(&mut self, name: &[u8]) -> Result {
        let folder = self.target()?;
        self.check_no_reclaim_pending()?;
        let change = self.caller.on(&folder)?.remove(&folder, name, None)?;
        self.put(&change_info(&change));
        Ok(())
    }

    pub(super) fn rename(&mut self, args: &RenameArgs<'_>) -> Result {
        let (from, to) = (real(self.progress.saved, Status::Rofs)?, self.target()?);
        self.check_no_reclaim_pending()?;
        let renamed = self.caller.on(&to)?.rename(&from, args.from, &to, args.to)?;
        let (source, target) = (change_info(&renamed.from), change_info(&renamed.to));
        self.put(&RenameResult { source, target });
        Ok(())
    }

    /// For what could take a file from a client that has yet to reclaim its open (§8.4.2.1).
    #[inline]
    pub(super) fn check_no_reclaim_pending(&self) -> Result {
        if self.nfs4.in_grace() { fail(Status::Grace) } else { Ok(()) }
    }
}
