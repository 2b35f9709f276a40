//! Removing and renaming.

use rustix::fs::{self, AtFlags, Statx};

use crate::attributes::{has_other_names, stat, stat_at};
use crate::context::MAX_INLINE_BYTES;
use crate::files::identify::Sighting;
use crate::files::name::Name;
use crate::files::traits::Medium;
use crate::open::cache::NodeRef;
use crate::open::node::{Direction, Node};
use crate::{Change, Context, Errno, Error, Handle, Kind, Result};

/// The folder that a name left, and the one that it entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renamed {
    pub from: Change,
    pub to: Change,
}

/// A file that is about to lose a name.
struct Loser {
    status: Statx,
    /// `None` for a mount point, which the kernel will refuse to remove.
    handle: Option<Handle>,
    /// Keeps a held file open across its removal.
    kept: Option<NodeRef>,
}

impl Context<'_> {
    /// `directory` says whether the name must be a folder, must not be one, or may be either.
    pub fn remove(&self, folder: &Handle, name: &[u8], directory: Option<bool>) -> Result<Change> {
        let folder = self.folder_to_change(folder)?;
        let name = Name::new(name)?;
        let before = self.describe(&folder)?;
        let loser = self.prepare_loss(&folder, &name)?;
        let is_folder = directory.unwrap_or(Kind::of(&loser.status) == Kind::Directory);
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let acting = self.act_as_caller()?;
        fs::unlinkat(&folder, name.text(), flags).map_err(|errno| match errno {
            Errno::EXIST => Errno::NOTEMPTY,
            other => other,
        })?;
        drop(acting);
        self.finish_loss(&folder, loser);
        let change = self.finish_change(&folder, before)?;
        if !folder.volume.traits.stable_positions {
            self.store().listings.note_removal(
                &folder.handle,
                self.cookie_of(name.text()),
                &change,
            );
        }
        Ok(change)
    }

    pub fn rename(
        &self,
        from: &Handle,
        from_name: &[u8],
        to: &Handle,
        to_name: &[u8],
    ) -> Result<Renamed> {
        if from.fsid() != to.fsid() {
            return Err(Errno::XDEV.into());
        }
        let (source, target) = (self.folder_to_change(from)?, self.folder_to_change(to)?);
        let (old_name, new_name) = (Name::new(from_name)?, Name::new(to_name)?);
        let (source_before, target_before) = (self.describe(&source)?, self.describe(&target)?);
        let (moved, _) = self.examine(&source, &old_name)?;
        let replaced = match self.prepare_loss(&target, &new_name) {
            Err(Error::Os(Errno::NOENT)) => None,
            loser => Some(loser?),
        };
        let acting = self.act_as_caller()?;
        fs::renameat(&source, old_name.text(), &target, new_name.text())?;
        drop(acting);
        if let Some(replaced) = replaced {
            // Between two names of one file, a rename does nothing (rename(2)).
            if replaced.status.stx_ino == moved.stx_ino {
                let [from, to] =
                    [source_before, target_before].map(|now| Change { before: now, after: now });
                return Ok(Renamed { from, to });
            }
            self.finish_loss(&target, replaced);
        }
        self.store().changes.note((target.volume.place.device, moved.stx_ino));
        self.record_new_name(Sighting::in_folder(&target, new_name.text(), &moved));
        if from == to {
            let change = self.finish_change(&target, target_before)?;
            return Ok(Renamed { from: change, to: change });
        }
        self.note_change(&source);
        let to = self.finish_change(&target, target_before)?;
        Ok(Renamed { from: self.finish_change(&source, source_before)?, to })
    }

    /// A name's status, and its handle unless it is a mount point.
    fn examine(&self, folder: &Node, name: &Name) -> Result<(Statx, Option<Handle>)> {
        let status = match stat_at(folder, name.text(), AtFlags::STATX_DONT_SYNC) {
            Ok(status) => status,
            // The caller may have no right to learn that, or more rights than the server.
            Err(_) => {
                let _acting = self.act_as_caller()?;
                stat_at(folder, name.text(), AtFlags::STATX_DONT_SYNC)?
            }
        };
        let mut seen = Sighting::in_folder(folder, name.text(), &status);
        // This name is about to go, so the table had better keep another.
        seen.entry.take_if(|_| has_other_names(&status));
        let handle = folder.volume.place.holds(&status).then(|| self.identify(seen).ok());
        Ok((status, handle.flatten()))
    }

    fn prepare_loss(&self, folder: &Node, name: &Name) -> Result<Loser> {
        let (status, handle) = self.examine(folder, name)?;
        self.leave_loop_if(status.stx_blocks > MAX_INLINE_BYTES / 512)?;
        let mut kept = None;
        // FUSE and NFS hide an open file under another name, and so keep it, instead of removing it.
        let hides_open_files = folder.medium() == Medium::Remote;
        match handle {
            Some(handle) if self.store().nodes.is_held(&handle) => {
                let node = self.node(&handle)?;
                if hides_open_files && handle.kind() == Kind::Regular {
                    let _ = self.data(&node, Direction::Read);
                }
                kept = Some(node);
            }
            Some(handle) if hides_open_files => self.store().close_one(&handle),
            _ => {}
        }
        Ok(Loser { status, handle, kept })
    }

    fn finish_loss(&self, folder: &Node, Loser { status, handle, kept }: Loser) {
        let Some(handle) = handle else { return };
        let store = self.store();
        store.changes.note((folder.volume.place.device, status.stx_ino));
        if has_other_names(&status) {
            return;
        }
        self.record_gone(&folder.volume, &handle);
        if let Some(node) = store.nodes.get(&handle) {
            // A local program may have linked the file meanwhile.
            if stat(&node).is_ok_and(|now| now.stx_nlink == 0) {
                node.set_removed();
            }
            if kept.is_none() {
                store.close_one(&handle);
            }
        }
    }
}
