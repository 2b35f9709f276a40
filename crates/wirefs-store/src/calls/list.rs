//! Listing a folder.

use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::lookup::{Found, describe_entry};
use crate::attributes::{Attributes, Kind};
use crate::context::Context;
use crate::entries::{RawEntry, read_folder};
use crate::error::{Error, Result};
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::listings::Listing;
use crate::open::file::OpenFile;
use crate::steps::{opening, rights};

/// The largest folder sorted on a loop. tmpfs counts 20 bytes a name.
const MAX_INLINE_FOLDER_BYTES: u64 = 20 * 1024;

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

pub(crate) fn list(
    cx: &Context<'_>,
    folder: &Handle,
    cookie: u64,
    details: bool,
    each: &mut dyn FnMut(&Entry<'_>) -> bool,
) -> Result<Listed> {
    let folder = opening::folder(cx, folder)?;
    cx.leave_loop_if(folder.medium() != Medium::Memory)?;
    cx.leave_loop_if(details && !cx.resolver().names_are_in_memory(&folder.volume))?;
    let status = opening::status(cx, &folder, &folder)?;
    let attributes = opening::attributes_of(cx, &folder.volume, &status);
    let may = rights::of_caller(cx, &folder, &status)?;
    if !may.read {
        return Err(Errno::ACCESS.into());
    }
    let reader = open_to_read(cx, &folder)?;
    let (mut listed_any, mut gave_up) = (false, false);
    let mut visit = |raw: RawEntry<'_>| {
        let details = details.then(|| match may.execute {
            true => describe_entry(cx, &folder, raw.name),
            false => Err(Errno::ACCESS.into()),
        });
        let fileid = match details {
            Some(Err(Error::Os(Errno::NOENT))) => return ControlFlow::Continue(()),
            Some(Err(Error::WouldBlock)) => {
                gave_up = true;
                return ControlFlow::Break(());
            }
            // FUSE and overlayfs may list numbers that are not the files' own.
            Some(Ok(found)) if found.attributes.fsid == attributes.fsid => found.attributes.fileid,
            _ => raw.fileid,
        };
        listed_any = true;
        let RawEntry { name, kind, cookie, .. } = raw;
        let entry = Entry { name: name.to_bytes(), fileid, kind, cookie, details };
        if each(&entry) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let eof = if folder.volume.traits.stable_positions {
        read_folder(&reader, cookie, &mut visit)?
    } else {
        let listing = Listing {
            folder: &folder.handle,
            reader: &reader,
            key: cx.store().catalog.state.key,
            may_sort: cx.leave_loop_if(attributes.size > MAX_INLINE_FOLDER_BYTES),
        };
        cx.store()
            .listings
            .list(&listing, cookie, &mut visit)
            .inspect(|_| cx.store().open.sweep.soon())?
    };
    cx.leave_loop_if(gave_up && !listed_any)?;
    Ok(Listed { eof, attributes })
}

fn open_to_read(cx: &Context<'_>, folder: &OpenFile) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let is_judged_here = folder.volume.traits.has_posix_rights;
    let _acting = (!is_judged_here).then(|| cx.act_as_caller()).transpose()?;
    match fs::openat(folder, c".", flags, Mode::empty()) {
        // A folder may be readable and not searchable.
        Err(Errno::ACCESS) => Ok(cx.store().catalog.proc.reopen(folder, flags)?),
        opened => Ok(opened?),
    }
}
