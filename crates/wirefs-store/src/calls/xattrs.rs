//! Extended attributes. Only those under `user.` are served, without that prefix (RFC 8276 §5).

use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use crate::attributes::Change;
use crate::context::Context;
use crate::error::{OsResult, Result};
use crate::files::handle::Handle;
use crate::files::name::MAX_NAME_BYTES;
use crate::files::proc::path_through_proc;
use crate::files::traits::Medium;
use crate::open::file::OpenFile;
use crate::steps::mutation::{Needs, mutate};
use crate::steps::{opening, permission};

const PREFIX: &[u8] = b"user.";
/// The kernel's limit on a value, and on a list of names (xattr(7)).
const MAX_XATTR_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XattrMode {
    Either,
    Create,
    Replace,
}

pub(crate) fn xattr(cx: &Context<'_>, file: &Handle, name: &[u8]) -> Result<Vec<u8>> {
    let (file, name) = (opening::file(cx, file)?, full_name(name)?);
    let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
    on_xattrs(cx, &file, |path| fs::getxattr(path, name, spare_capacity(&mut value)))?;
    Ok(value)
}

pub(crate) fn xattr_names(cx: &Context<'_>, file: &Handle) -> Result<Vec<Vec<u8>>> {
    let mut list = Vec::with_capacity(MAX_XATTR_BYTES);
    let file = opening::file(cx, file)?;
    on_xattrs(cx, &file, |path| fs::listxattr(path, spare_capacity(&mut list)))?;
    let names = list.split(|byte| *byte == 0).filter_map(|name| name.strip_prefix(PREFIX));
    Ok(names.map(<[u8]>::to_vec).collect())
}

pub(crate) fn set_xattr(
    cx: &Context<'_>,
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
    change_xattrs(cx, file, |path| fs::setxattr(path, name, value, flags))
}

pub(crate) fn remove_xattr(cx: &Context<'_>, file: &Handle, name: &[u8]) -> Result<Change> {
    let name = full_name(name)?;
    change_xattrs(cx, file, |path| fs::removexattr(path, name))
}

fn change_xattrs(
    cx: &Context<'_>,
    file: &Handle,
    call: impl FnOnce(String) -> OsResult<()>,
) -> Result<Change> {
    let file = opening::file(cx, file)?;
    permission::check_writable(cx)?;
    let before = opening::describe(cx, &file)?;
    mutate(cx, &file, Needs::default(), |mutation| {
        mutation.as_caller(|| call(path_through_proc(&file)))?;
        mutation.finish(&file, before)
    })
}

fn on_xattrs<T>(
    cx: &Context<'_>,
    file: &OpenFile,
    call: impl FnOnce(String) -> OsResult<T>,
) -> Result<T> {
    cx.leave_loop_if(file.medium() != Medium::Memory)?;
    let _acting = cx.act_as_caller()?;
    Ok(call(path_through_proc(file))?)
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
