//! Reading a folder as the file system gives it.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use rustix::fs::{self, RawDir, SeekFrom};

use crate::attributes::Kind;
use crate::error::OsResult;
use crate::files::name::is_dots;

/// Cookies below this are reserved (RFC 8881 §18.23.3).
pub(crate) const FIRST_COOKIE: u64 = 3;
/// Marks a position below [`FIRST_COOKIE`]. No position has this bit.
const LOW_POSITION: u64 = 1 << 63;
/// About 60 names. Whatever is read beyond the end of a reply is read, and on ext4 hashed, in vain.
const READ_BYTES: usize = 2 << 10;

pub(crate) struct RawEntry<'a> {
    pub(crate) name: &'a CStr,
    pub(crate) fileid: u64,
    pub(crate) kind: Option<Kind>,
    pub(crate) cookie: u64,
}

pub(crate) type Visitor<'a> = dyn FnMut(RawEntry<'_>) -> ControlFlow<()> + 'a;

/// Reads in the file system's order, with its positions as cookies. True if it reached the end.
pub(crate) fn read_folder(
    reader: &OwnedFd,
    cookie: u64,
    visit: &mut Visitor<'_>,
) -> OsResult<bool> {
    if cookie >= FIRST_COOKIE {
        fs::seek(reader, SeekFrom::Start(cookie & !LOW_POSITION))?;
    }
    let mut buffer = [MaybeUninit::uninit(); READ_BYTES];
    let mut entries = RawDir::new(reader, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let (name, position) = (entry.file_name(), entry.next_entry_cookie());
        let cookie = if position < FIRST_COOKIE { position | LOW_POSITION } else { position };
        let kind = Kind::from_type(entry.file_type());
        if !is_dots(name.to_bytes())
            && visit(RawEntry { name, fileid: entry.ino(), kind, cookie }).is_break()
        {
            return Ok(false);
        }
    }
    Ok(true)
}
