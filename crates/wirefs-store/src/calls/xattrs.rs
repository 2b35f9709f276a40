//! Extended attributes. Only those under `user.` are served, without that prefix (RFC 8276 §5).

use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};

use crate::files::name::MAX_NAME_BYTES;
use crate::files::traits::Medium;
use crate::open::descriptor::path_through_proc;
use crate::open::node::Node;
use crate::{Change, Context, Errno, Handle, Result};

const PREFIX: &[u8] = b"user.";
/// The kernel's limit on a value, and on a list of names (xattr(7)).
const MAX_XATTR_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XattrMode {
    Either,
    Create,
    Replace,
}

impl Context<'_> {
    /// Fails with `NODATA` if there is none of that name.
    pub fn xattr(&self, file: &Handle, name: &[u8]) -> Result<Vec<u8>> {
        let (node, name) = (self.node(file)?, full_name(name)?);
        let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
        self.on_xattrs(&node, |path| fs::getxattr(path, name, spare_capacity(&mut value)))?;
        Ok(value)
    }

    pub fn xattr_names(&self, file: &Handle) -> Result<Vec<Vec<u8>>> {
        let mut list = Vec::with_capacity(MAX_XATTR_BYTES);
        let node = self.node(file)?;
        self.on_xattrs(&node, |path| fs::listxattr(path, spare_capacity(&mut list)))?;
        let names = list.split(|byte| *byte == 0).filter_map(|name| name.strip_prefix(PREFIX));
        Ok(names.map(<[u8]>::to_vec).collect())
    }

    pub fn set_xattr(
        &self,
        file: &Handle,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<Change> {
        let name = full_name(name)?;
        let flags = match mode {
            XattrMode::Either => XattrFlags::empty(),
            XattrMode::Create => XattrFlags::CREATE,
            XattrMode::Replace => XattrFlags::REPLACE,
        };
        self.change_xattrs(file, |path| fs::setxattr(path, name, value, flags))
    }

    pub fn remove_xattr(&self, file: &Handle, name: &[u8]) -> Result<Change> {
        let name = full_name(name)?;
        self.change_xattrs(file, |path| fs::removexattr(path, name))
    }

    fn change_xattrs(
        &self,
        file: &Handle,
        call: impl FnOnce(String) -> Result<(), Errno>,
    ) -> Result<Change> {
        let node = self.node(file)?;
        self.check_writable()?;
        let before = self.describe(&node)?;
        self.on_xattrs(&node, call)?;
        self.finish_change(&node, before)
    }

    fn on_xattrs<T>(
        &self,
        node: &Node,
        call: impl FnOnce(String) -> Result<T, Errno>,
    ) -> Result<T> {
        self.leave_loop_if(node.medium() != Medium::Memory)?;
        let _acting = self.act_as_caller()?;
        Ok(call(path_through_proc(node))?)
    }
}

fn full_name(name: &[u8]) -> Result<Vec<u8>> {
    if PREFIX.len() + name.len() > MAX_NAME_BYTES {
        return Err(Errno::NAMETOOLONG.into());
    }
    if name.is_empty() {
        return Err(Errno::INVAL.into());
    }
    Ok([PREFIX, name].concat())
}
