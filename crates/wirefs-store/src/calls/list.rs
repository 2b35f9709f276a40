//! Listing a folder.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, Access, AtFlags, OFlags, RawDir, SeekFrom};
use wirefs_sys::files::may_access;

use crate::attributes::stat_at;
use crate::files::identify::Sighting;
use crate::files::name::{Name, is_dots};
use crate::files::traits::Medium;
use crate::open::node::Node;
use crate::{Attributes, Context, Errno, Error, Found, Handle, Kind, Result};

/// Cookies below this are reserved (RFC 8881 §18.23.3).
pub(super) const FIRST_COOKIE: u64 = 3;
/// Marks a position below [`FIRST_COOKIE`]. No position has this bit.
const LOW_POSITION: u64 = 1 << 63;
/// About 60 names. Whatever is read beyond the end of a reply is read, and on ext4 hashed, in vain.
const READ_BYTES: usize = 2 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    /// At a mount point, that of the covered folder.
    pub fileid: u64,
    /// `None` where the file system's listings do not say.
    pub kind: Option<Kind>,
    /// Resumes the listing after this entry, whatever happens to the folder. Never 0, 1 or 2.
    pub cookie: u64,
    /// `None` unless asked for.
    pub details: Option<Result<Found>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed {
    pub eof: bool,
    pub attributes: Attributes,
}

/// An entry as the file system gives it.
pub(super) struct RawEntry<'a> {
    pub(super) name: &'a CStr,
    pub(super) fileid: u64,
    pub(super) kind: Option<Kind>,
    pub(super) cookie: u64,
}

pub(super) type Visitor<'a> = dyn FnMut(RawEntry<'_>) -> ControlFlow<()> + 'a;

impl Context<'_> {
    /// Lists from a cookie on; 0, 1 and 2 all start. There is no `.` or `..`.
    ///
    /// `each` returns false if the entry did not fit. [`Error::WouldBlock`] comes before the first
    /// entry or not at all.
    pub fn list(
        &self,
        folder: &Handle,
        cookie: u64,
        details: bool,
        each: &mut dyn FnMut(&Entry<'_>) -> bool,
    ) -> Result<Listed> {
        let folder = self.folder(folder)?;
        self.leave_loop_if(folder.medium() != Medium::Memory)?;
        self.leave_loop_if(details && !self.store().names_are_in_memory(&folder.volume))?;
        let attributes = self.describe(&folder)?;
        let acting = self.act_as_caller()?;
        let reader =
            self.store().descriptors.reopen(&folder, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let may_search = details.then(|| may_access(folder.as_fd(), Access::EXEC_OK));
        drop(acting);
        let (mut listed_any, mut gave_up) = (false, false);
        let mut visit = |raw: RawEntry<'_>| {
            let details = may_search.map(|allowed| {
                allowed.map_err(Error::from).and_then(|()| self.details(&folder, raw.name))
            });
            let fileid = match details {
                Some(Err(Error::Os(Errno::NOENT))) => return ControlFlow::Continue(()),
                Some(Err(Error::WouldBlock)) => {
                    gave_up = true;
                    return ControlFlow::Break(());
                }
                // FUSE and overlayfs may list numbers that are not the files' own.
                Some(Ok(found)) if found.attributes.fsid == attributes.fsid => {
                    found.attributes.fileid
                }
                _ => raw.fileid,
            };
            listed_any = true;
            let entry = Entry {
                name: raw.name.to_bytes(),
                fileid,
                kind: raw.kind,
                cookie: raw.cookie,
                details,
            };
            if each(&entry) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let eof = if folder.volume.traits.stable_positions {
            read_folder(&reader, cookie, &mut visit)?
        } else {
            self.list_sorted(&folder.handle, &attributes, &reader, cookie, &mut visit)?
        };
        self.leave_loop_if(gave_up && !listed_any)?;
        Ok(Listed { eof, attributes })
    }

    /// Opens nothing but a mount point, so that a long listing does not flush the cache.
    fn details(&self, folder: &Node, name: &CStr) -> Result<Found> {
        let status = if folder.medium() == Medium::Remote {
            let _acting = self.act_as_caller()?;
            stat_at(folder, name, AtFlags::empty())?
        } else {
            // On a loop, this must not ask a network file system that is mounted here.
            stat_at(folder, name, AtFlags::STATX_DONT_SYNC)?
        };
        if !folder.volume.place.holds(&status) {
            return self.look_in(folder, &Name::new(name.to_bytes())?);
        }
        let handle = self.identify(Sighting::in_folder(folder, name, &status))?;
        Ok(Found { handle, attributes: self.attributes_of(&folder.volume, &status) })
    }
}

/// Reads in the file system's order, with its positions as cookies. True if it reached the end.
pub(super) fn read_folder(reader: &OwnedFd, cookie: u64, visit: &mut Visitor<'_>) -> Result<bool> {
    if cookie >= FIRST_COOKIE {
        fs::seek(reader, SeekFrom::Start(cookie & !LOW_POSITION))?;
    }
    let mut buffer = [MaybeUninit::uninit(); READ_BYTES];
    let mut entries = RawDir::new(reader, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let (name, position) = (entry.file_name(), entry.next_entry_cookie());
        let cookie = if position < FIRST_COOKIE { position | LOW_POSITION } else { position };
        if !is_dots(name.to_bytes())
            && visit(RawEntry {
                name,
                fileid: entry.ino(),
                kind: Kind::from_type(entry.file_type()),
                cookie,
            })
            .is_break()
        {
            return Ok(false);
        }
    }
    Ok(true)
}
