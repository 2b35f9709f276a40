//! Extended attributes in the `user.` namespace (RFC 8276 §8.4).

use wirefs_proto::nfs4::{
    List, ListXattrsArgs, ListXattrsResult, SetXattrArgs, SetXattrMode, Status,
};
use wirefs_proto::xdr::padding;
use wirefs_store::XattrMode;

use super::conflicts::before_altering;
use crate::nfs4::attributes::change_info;
use crate::nfs4::compound::{Compound, real};
use crate::nfs4::stop::{Result, fail};

/// The cookie, the count of names and `eof`.
const LIST_FRAME_BYTES: usize = 16;

pub(super) fn get_xattr(c: &mut Compound<'_, '_>, name: &[u8]) -> Result {
    let file = real(c.progress.current, Status::NotSupp)?;
    let value = c.caller.on(&file)?.xattr(&file, name)?;
    c.put(&&value[..]);
    Ok(())
}

pub(super) fn set_xattr(c: &mut Compound<'_, '_>, args: &SetXattrArgs<'_>) -> Result {
    let file = c.target()?;
    let mode = match args.mode {
        SetXattrMode::Either => XattrMode::Either,
        SetXattrMode::Create => XattrMode::Create,
        SetXattrMode::Replace => XattrMode::Replace,
    };
    let _own = before_altering(c, &file)?;
    let change = c.caller.on(&file)?.set_xattr(&file, args.name, args.value, mode)?;
    c.put(&change_info(&change));
    Ok(())
}

pub(super) fn remove_xattr(c: &mut Compound<'_, '_>, name: &[u8]) -> Result {
    let file = c.target()?;
    let _own = before_altering(c, &file)?;
    let change = c.caller.on(&file)?.remove_xattr(&file, name)?;
    c.put(&change_info(&change));
    Ok(())
}

/// A cookie counts the names already sent.
pub(super) fn list_xattrs(c: &mut Compound<'_, '_>, args: &ListXattrsArgs) -> Result {
    let file = real(c.progress.current, Status::NotSupp)?;
    let mut names = c.caller.on(&file)?.xattr_names(&file)?;
    names.sort_unstable();
    let skipped = usize::try_from(args.cookie).ok();
    let rest = skipped.and_then(|skipped| names.get(skipped..)).ok_or(Status::BadCookie)?;
    let (limit, mut bytes) = (c.room(0).min(args.max_bytes as usize), LIST_FRAME_BYTES);
    let fits = |name: &&[u8]| {
        bytes += 4 + name.len() + padding(name.len());
        bytes <= limit
    };
    let page: Vec<&[u8]> = rest.iter().map(Vec::as_slice).take_while(fits).collect();
    let eof = page.len() == rest.len();
    if limit < LIST_FRAME_BYTES || page.is_empty() && !eof {
        return fail(Status::TooSmall);
    }
    let cookie = args.cookie + page.len() as u64;
    c.put(&ListXattrsResult { cookie, names: List::new(&mut Vec::new(), &page), eof });
    Ok(())
}
