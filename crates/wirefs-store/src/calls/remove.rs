//! Removing and renaming.

use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::lookup::in_folder;
use crate::attributes::{Change, Kind};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::files::handle::Handle;
use crate::files::identify::{identify, record_gone, record_new_name};
use crate::files::name::Name;
use crate::files::names::Row;
use crate::files::traits::Medium;
use crate::listings::cookie_of;
use crate::open::file::{Direction, OpenFile};
use crate::open::thread_files::FileRef;
use crate::status::{Status, stat, stat_at};
use crate::steps::mutation::{MAX_INLINE_BYTES, Needs, folder_to_change, mutate};
use crate::steps::opening;

/// The folder that a name left, and the one that it entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renamed {
    pub from: Change,
    pub to: Change,
}

pub(crate) fn remove(
    cx: &Context<'_>,
    folder: &Handle,
    name: &[u8],
    directory: Option<bool>,
) -> Result<Change> {
    let folder = folder_to_change(cx, folder)?;
    let name = Name::new(name)?;
    let victim = Victim::prepare(cx, &folder, &name)?;
    let is_folder = directory.unwrap_or(victim.status.kind() == Kind::Directory);
    let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    mutate(cx, &folder, Needs::default(), |mutation| {
        let locked = mutation.lock_folder(&folder)?;
        mutation.as_caller(|| match fs::unlinkat(&folder, name.text(), flags) {
            Err(Errno::EXIST) => Err(Errno::NOTEMPTY),
            outcome => outcome,
        })?;
        let change = locked.changed(1);
        victim.finish(cx, &folder);
        note_unlisted(cx, &folder, &name);
        mutation.sync(&folder)?;
        change
    })
}

pub(crate) fn rename(
    cx: &Context<'_>,
    (from, old_name): (&Handle, &[u8]),
    (to, new_name): (&Handle, &[u8]),
) -> Result<Renamed> {
    if from.fsid() != to.fsid() {
        return Err(Errno::XDEV.into());
    }
    let (source, target) = (folder_to_change(cx, from)?, folder_to_change(cx, to)?);
    let (old_name, new_name) = (Name::new(old_name)?, Name::new(new_name)?);
    let (moved, _) = examine(cx, &source, &old_name)?;
    let replaced = match Victim::prepare(cx, &target, &new_name) {
        Err(Error::Os(Errno::NOENT)) => None,
        victim => Some(victim?),
    };
    // Between two names of one file, a rename does nothing (rename(2)).
    let is_idle = replaced.as_ref().is_some_and(|it| it.status.stx_ino == moved.stx_ino);
    mutate(cx, &target, Needs::default(), |mutation| {
        let is_rising = from.fileid() <= to.fileid();
        let (lower, higher) = if is_rising { (&source, &target) } else { (&target, &source) };
        let first = mutation.lock_folder(lower)?;
        let is_across = from.fileid() != to.fileid();
        let second = is_across.then(|| mutation.lock_folder(higher)).transpose()?;
        mutation.as_caller(|| fs::renameat(&source, old_name.text(), &target, new_name.text()))?;
        let names = u64::from(!is_idle);
        let first = first.changed(if is_across { names } else { 2 * names });
        let second = second.map_or(first, |second| second.changed(names));
        if !is_idle {
            replaced.into_iter().for_each(|victim| victim.finish(cx, &target));
            cx.store().changes.note(target.volume.file_id(moved.stx_ino));
            record_new_name(&cx.resolver(), in_folder(&target, new_name.text(), &moved));
            if old_name.text() != new_name.text() || is_across {
                note_unlisted(cx, &source, &old_name);
            }
            mutation.sync(&target)?;
            // A journal has both halves in one transaction.
            if is_across && !target.volume.traits.has_ordered_journal {
                mutation.sync(&source)?;
            }
        }
        let (from, to) = if is_rising { (first?, second?) } else { (second?, first?) };
        Ok(Renamed { from, to })
    })
}

fn note_unlisted(cx: &Context<'_>, folder: &OpenFile, name: &Name) {
    if !folder.volume.traits.stable_positions {
        let cookie = cookie_of(cx.store().catalog.state.key, name.text());
        cx.store().listings.note_removal(&folder.handle, cookie);
    }
}

/// A name's status, and its handle unless it is a mount point.
fn examine(cx: &Context<'_>, folder: &OpenFile, name: &Name) -> Result<(Status, Option<Handle>)> {
    let status = match stat_at(folder, name.text(), AtFlags::STATX_DONT_SYNC) {
        Ok(status) => status,
        // The caller may have no right to learn that, or more rights than the server.
        Err(_) => {
            opening::status(cx, folder, folder)?;
            let _acting = cx.act_as_caller()?;
            stat_at(folder, name.text(), AtFlags::STATX_DONT_SYNC)?
        }
    };
    let mut reached = in_folder(folder, name.text(), &status);
    // This name is about to go, so the table had better keep another.
    reached.entry.take_if(|_| status.has_other_names());
    let handle = folder.volume.mount.holds(&status).then(|| identify(&cx.resolver(), reached).ok());
    Ok((status, handle.flatten()))
}

/// A file that is about to lose a name.
struct Victim {
    status: Status,
    /// `None` for a mount point, which the kernel will refuse to remove.
    handle: Option<Handle>,
    /// Its row in the table of names.
    row: Option<Row>,
    /// Keeps a held file open across its removal.
    kept: Option<FileRef>,
}

impl Victim {
    fn prepare(cx: &Context<'_>, folder: &OpenFile, name: &Name) -> Result<Self> {
        let (status, handle) = examine(cx, folder, name)?;
        cx.leave_loop_if(status.stx_blocks > MAX_INLINE_BYTES / 512)?;
        let (table, resolver, mut kept) = (&cx.store().open, cx.resolver(), None);
        // FUSE and NFS hide an open file under another name, and so keep it, instead of removing it.
        let hides_open_files =
            folder.medium() == Medium::Remote && !folder.volume.traits.is_cluster;
        match handle {
            Some(handle) if table.holds_on(&handle) > 0 => {
                kept = match opening::file(cx, &handle) {
                    // Another call was quicker.
                    Err(Error::Stale) => None,
                    file => Some(file?),
                };
                if let Some(file) = &kept {
                    // The kernel would have us wait for a worker that is busy with the file.
                    cx.leave_loop_if(file.long_change.try_read().is_err())?;
                    if hides_open_files && handle.kind() == Kind::Regular {
                        let _ = opening::data(cx, file, Direction::Read);
                    }
                }
            }
            Some(handle) if hides_open_files => table.close_now(&handle, 0),
            _ => {}
        }
        let key = (folder.volume.fsid, status.stx_ino);
        let row = resolver.records_names(&folder.volume).then(|| resolver.catalog.names.get(key));
        Ok(Self { status, handle, row: row.flatten(), kept })
    }

    fn finish(self, cx: &Context<'_>, folder: &OpenFile) {
        let (store, Some(handle)) = (cx.store(), self.handle) else { return };
        store.changes.note(folder.volume.file_id(self.status.stx_ino));
        if self.status.has_other_names() {
            return;
        }
        if cx.resolver().records_names(&folder.volume) {
            record_gone(&store.catalog.names, &handle, self.row.as_ref());
        }
        drop(self.kept);
        let Some(file) = store.open.get(&handle) else { return };
        // A local program may have linked the file meanwhile.
        if stat(&file).is_ok_and(|now| now.stx_nlink == 0) {
            file.set_removed();
        }
        drop(file);
        store.open.close_now(&handle, 0);
    }
}
