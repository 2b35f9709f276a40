//! Extended attributes in the `user.` namespace (RFC 8276 §8.4).

use wirefs_proto::nfs4::{
    List, ListXattrsArgs, ListXattrsResult, SetXattrArgs, SetXattrMode, Status,
};
use wirefs_proto::xdr::padding;
use wirefs_store::XattrMode;

use crate::nfs4::attributes::change_info;
use crate::nfs4::compound::{Compound, real};
use crate::nfs4::stop::{Result, fail};

/// The cookie, the count of names and `eof`.
const LIST_FRAME_BYTES: usize = 16;

impl Compound<'_, '_> {
    pub(super) fn get_xattr(&mut self, name: &[u8]) -> Result {
        let file = real(self.progress.current, Status::NotSupp)?;
        let value = self.caller.on(&file)?.xattr(&file, name)?;
        self.put(&&value[..]);
        Ok(())
    }

    pub(super) fn set_xattr(&mut self, args: &SetXattrArgs<'_>) -> Result {
        let file = self.target()?;
        let mode = match args.mode {
            SetXattrMode::Either => XattrMode::Either,
            SetXattrMode::Create => XattrMode::Create,
            SetXattrMode::Replace => XattrMode::Replace,
        };
        let change = self.caller.on(&file)?.set_xattr(&file, args.name, args.value, mode)?;
        self.put(&change_info(&change));
        Ok(())
    }

    pub(super) fn remove_xattr(&mut self, name: &[u8]) -> Result {
        let file = self.target()?;
        let change = self.caller.on(&file)?.remove_xattr(&file, name)?;
        self.put(&change_info(&change));
        Ok(())
    }

    /// A cookie counts the names already sent.
    pub(super) fn list_xattrs(&mut self, args: &ListXattrsArgs) -> Result {
        let file = real(self.progress.current, Status::NotSupp)?;
        let mut names = self.caller.on(&file)?.xattr_names(&file)?;
        names.sort_unstable();
        let skipped = usize::try_from(args.cookie).ok();
        let rest = skipped.and_then(|skipped| names.get(skipped..)).ok_or(Status::BadCookie)?;
        let (limit, mut bytes) = (self.room(0).min(args.max_bytes as usize), LIST_FRAME_BYTES);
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
        self.put(&ListXattrsResult { cookie, names: List::new(&mut Vec::new(), &page), eof });
        Ok(())
    }
}
