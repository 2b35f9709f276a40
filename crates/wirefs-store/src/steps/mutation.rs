//! The part of a call that changes something, and so can no longer be given up and made again.
//!
//! [`mutate`] alone makes a [`Mutation`], after the last check that could send the call to a worker.
//! What runs inside returns an [`OsResult`], which has no way to say "would block". So a step that
//! may give up does not compile there, and acting as the caller, noting a change and syncing are
//! not to be had anywhere else.

use std::os::fd::AsFd;
use std::sync::{MutexGuard, PoisonError};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use wirefs_sys::Patience;
use wirefs_sys::files::keeps_credentials;

use super::{opening, permission};
use crate::attributes::{Attributes, Change, Kind, Stability};
use crate::context::Context;
use crate::error::{Error, OsResult, Result};
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::files::volume::Volume;
use crate::open::file::{Direction, OpenFile};
use crate::open::folder_watch::FolderWatch;
use crate::open::syncs::Mark;
use crate::open::thread_files::FileRef;

/// The most memory that a call on an event loop may fill or free in a file.
pub(crate) const MAX_INLINE_BYTES: u64 = 4 << 20;

/// What a change takes, besides a disk if its file is on one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// It changes data through an open descriptor, so nobody's rights are checked on the way.
    pub(crate) is_data: bool,
    /// A set-ID bit is at stake. Whether that stays depends on the caller's powers and groups.
    pub(crate) is_set_id: bool,
    /// It fills or frees more than [`MAX_INLINE_BYTES`].
    pub(crate) is_long: bool,
}

pub(crate) struct Mutation<'a> {
    cx: &'a Context<'a>,
    becomes_caller: bool,
}

/// A folder whose names the call will change.
pub(crate) fn folder_to_change(cx: &Context<'_>, folder: &Handle) -> Result<FileRef> {
    let folder = opening::folder(cx, folder)?;
    permission::check_writable(cx)?;
    cx.leave_loop_if(!cx.resolver().names_are_in_memory(&folder.volume))?;
    Ok(folder)
}

#[inline]
pub(crate) fn mutate<T>(
    cx: &Context<'_>,
    file: &OpenFile,
    needs: Needs,
    change: impl FnOnce(&Mutation<'_>) -> OsResult<T>,
) -> Result<T> {
    let (user, in_memory) = (&cx.store().user, file.medium() == Medium::Memory);
    cx.leave_loop_if(!in_memory || needs.is_long)?;
    let becomes_caller = !(needs.is_data && in_memory) || needs.is_set_id;
    if becomes_caller {
        // Root's changes leave set-ID bits alone, which takes a power that an RDMA loop lacks.
        let lacks_power = needs.is_set_id && user.is_root() && keeps_credentials();
        cx.leave_loop_if(lacks_power || !user.can_act_as(cx.identity))?;
    } else {
        user.limit_powers_to(cx.identity)?;
    }
    let gate = &file.long_change;
    let is_on_loop = cx.patience == Patience::Inline;
    let _brief = is_on_loop.then(|| gate.try_read().map_err(|_| Error::WouldBlock)).transpose()?;
    let _long =
        (in_memory && needs.is_long).then(|| gate.write().unwrap_or_else(PoisonError::into_inner));
    Ok(change(&Mutation { cx, becomes_caller })?)
}

/// For a call that changes nothing, but makes earlier changes stable.
pub(crate) fn make_stable<T>(
    cx: &Context<'_>,
    file: &OpenFile,
    sync: impl FnOnce(&Mutation<'_>) -> OsResult<T>,
) -> Result<T> {
    cx.leave_loop_if(must_sync(cx, file) || file.medium() == Medium::Remote)?;
    Ok(sync(&Mutation { cx, becomes_caller: false })?)
}

#[inline]
pub(crate) fn must_sync(cx: &Context<'_>, file: &OpenFile) -> bool {
    cx.options.sync && file.medium() != Medium::Memory
}

impl<'a> Mutation<'a> {
    /// Runs system calls under the caller's rights and quota.
    #[inline]
    pub(crate) fn as_caller<T>(&self, calls: impl FnOnce() -> OsResult<T>) -> OsResult<T> {
        let user = &self.cx.store().user;
        let _acting = self.becomes_caller.then(|| user.act_as(self.cx.identity)).transpose()?;
        calls()
    }

    pub(crate) fn describe(&self, file: &OpenFile) -> OsResult<Attributes> {
        self.describe_through(file, file)
    }

    #[inline]
    pub(crate) fn describe_through(
        &self,
        file: &OpenFile,
        through: impl AsFd,
    ) -> OsResult<Attributes> {
        let status = opening::status_waiting(self.cx, file, through)?;
        Ok(opening::attributes_of(self.cx, &file.volume, &status))
    }

    #[inline]
    pub(crate) fn note_change(&self, file: &OpenFile) {
        self.cx.store().changes.note(file.id());
    }

    /// Runs a system call that changes a file's data.
    #[inline]
    pub(crate) fn change_data<T>(
        &self,
        file: &OpenFile,
        call: impl FnOnce() -> OsResult<T>,
    ) -> OsResult<T> {
        let outcome = self.as_caller(call);
        self.note_change(file);
        if must_sync(self.cx, file) {
            file.syncs.set_dirty();
        }
        // Some file systems tell a writer, and no later sync, that earlier data was lost.
        let verifier = &self.cx.store().open.verifier;
        match outcome {
            Err(Errno::IO) => verifier.change(),
            Err(Errno::NOSPC | Errno::DQUOT) if file.medium() == Medium::Remote => {
                verifier.change()
            }
            _ => {}
        }
        outcome
    }

    /// Ends a change of a file's metadata.
    pub(crate) fn finish(&self, file: &OpenFile, before: Attributes) -> OsResult<Change> {
        self.note_change(file);
        self.sync(file)?;
        Ok(Change { before, after: self.describe(file)?, atomic: false })
    }

    /// Keeps our other calls from changing a folder's names. Take two by rising inode number.
    pub(crate) fn lock_folder(&'a self, folder: &'a OpenFile) -> OsResult<LockedFolder<'a>> {
        let watches = &self.cx.store().watches;
        let start =
            || folder.volume.traits.reports_changes.then(|| watches.watch(folder, folder.id()))?;
        let watch = folder.watch.get_or_init(start).as_ref().map(|watch| (watch, watch.lock()));
        Ok(LockedFolder { mutation: self, folder, watch, before: self.describe(folder)? })
    }

    pub(crate) fn sync(&self, file: &OpenFile) -> OsResult<()> {
        self.sync_since(file, Stability::File, file.syncs.mark())
    }

    #[inline]
    pub(crate) fn sync_since(
        &self,
        file: &OpenFile,
        stability: Stability,
        since: Mark,
    ) -> OsResult<()> {
        if stability == Stability::Unstable || !must_sync(self.cx, file) {
            return Ok(());
        }
        let opened = match (file.opened_at_all(), file.handle.kind()) {
            (Some(opened), _) => Ok(opened),
            (None, Kind::Regular | Kind::Directory) => {
                let allowance = &self.cx.store().open.descriptors.cached;
                opening::open_waiting(self.cx, file, OFlags::RDONLY)
                    .map(|opened| file.set_opened(Direction::Read, allowance.count(opened)))
            }
            // Links and special files cannot be opened to be synced.
            _ => Err(Errno::ACCESS),
        };
        match opened {
            // The change is made, so a shortage of descriptors must not have it tried again.
            Err(Errno::ACCESS | Errno::MFILE | Errno::NFILE) => sync_metadata(&file.volume),
            opened => file.sync_through(opened?.as_fd(), stability, since),
        }
    }
}

pub(crate) struct LockedFolder<'a> {
    mutation: &'a Mutation<'a>,
    folder: &'a OpenFile,
    watch: Option<(&'a FolderWatch, MutexGuard<'a, ()>)>,
    before: Attributes,
}

impl LockedFolder<'_> {
    /// Call once so many `names` have come or gone. The folder is not synced yet.
    pub(crate) fn changed(self, names: u64) -> OsResult<Change> {
        if names == 0 {
            return Ok(Change::none(self.before));
        }
        self.mutation.note_change(self.folder);
        let after = self.mutation.describe(self.folder);
        let atomic = self.watch.is_some_and(|(watch, _locked)| watch.take_events() == names);
        Ok(Change { before: self.before, after: after?, atomic })
    }
}

/// Makes every change of metadata so far stable. A journal is written in order, so syncing a new,
/// nameless file does that without waiting for other writers' data, as `syncfs` would.
fn sync_metadata(volume: &Volume) -> OsResult<()> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let make = || rustix::fs::openat(&volume.root, c".", flags, Mode::empty()).ok();
    match volume.traits.has_ordered_journal.then(make).flatten() {
        Some(nameless) => rustix::fs::fsync(nameless),
        None => rustix::fs::syncfs(&volume.root),
    }
}
