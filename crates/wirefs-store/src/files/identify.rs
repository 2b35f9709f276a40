//! From a file to its handle.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::Statx;
use wirefs_sys::files::KernelHandle;

use super::handle::Proof;
use super::names::Row;
use super::traits::{Medium, ProofSource, fits_in_ours};
use super::volume::Volume;
use crate::attributes::{has_other_names, stat};
use crate::open::node::Node;
use crate::state::Purpose;
use crate::store::Shared;
use crate::{Context, Handle, Kind, Patience, Result, Time};

/// A file that a call has come upon.
#[derive(Clone, Copy)]
pub(crate) struct Sighting<'a> {
    pub(crate) volume: &'a Volume,
    pub(crate) status: &'a Statx,
    /// A folder and a name in it, or the file itself and an empty name.
    pub(crate) at: (BorrowedFd<'a>, &'a CStr),
    /// Its folder's inode number and its name, if known.
    pub(crate) entry: Option<(u64, &'a [u8])>,
}

impl<'a> Sighting<'a> {
    pub(crate) fn in_folder(folder: &'a Node, name: &'a CStr, status: &'a Statx) -> Self {
        let entry = Some((folder.handle.fileid(), name.to_bytes()));
        Self { volume: &folder.volume, status, at: (folder.as_fd(), name), entry }
    }
}

impl Context<'_> {
    /// The handle of a file. Records where it was seen, if its volume needs that.
    pub(crate) fn identify(&self, seen: Sighting<'_>) -> Result<Handle> {
        self.identify_with(seen, |row| self.generation(seen, row))
    }

    /// The same for a file that we have just made, and that so is not the one in the table.
    pub(crate) fn identify_new(&self, seen: Sighting<'_>) -> Result<Handle> {
        self.identify_with(seen, |row| row.generation.wrapping_add(1))
    }

    fn identify_with(
        &self,
        seen: Sighting<'_>,
        generation: impl Fn(&Row) -> u32,
    ) -> Result<Handle> {
        let Sighting { volume, status, at: (folder, name), .. } = seen;
        if volume.starts_at(status) {
            return Ok(self.seal(seen, Proof::Root));
        }
        if volume.traits.proofs == ProofSource::OurTable {
            let generation = self.record(seen, generation)?;
            return Ok(self.seal(seen, Proof::Generation(generation)));
        }
        if !volume.traits.opens_by_handle {
            self.record(seen, |_| 0)?;
        }
        let compare_only = volume.traits.proofs == ProofSource::KernelToCompare;
        let handle = KernelHandle::of(folder, name, compare_only)?;
        let proof = if fits_in_ours(&handle) && !compare_only {
            Proof::Kernel(handle.format() as u8, handle.bytes())
        } else {
            Proof::Digest(self.store().state.key.hash(Purpose::KernelHandle, 0, handle.bytes()))
        };
        Ok(self.seal(seen, proof))
    }

    fn seal(&self, seen: Sighting<'_>, proof: Proof<'_>) -> Handle {
        self.export.seal.make(seen.volume.number, seen.status.stx_ino, Kind::of(seen.status), proof)
    }

    /// Brings the file's row up to date, and returns its generation. That starts at 0, so that
    /// most handles outlive even the table.
    fn record(&self, seen: Sighting<'_>, generation: impl Fn(&Row) -> u32) -> Result<u32> {
        let (names, key) = (&self.store().names, (seen.volume.fsid, seen.status.stx_ino));
        let Some((parent, name)) = seen.entry else {
            if seen.volume.traits.proofs != ProofSource::OurTable {
                return Ok(0);
            }
            return Ok(names.get(key).map_or(0, |row| row.generation));
        };
        let modified = modified(seen.volume, seen.status);
        let row = names.update(key, self.patience, |old| Row {
            parent,
            name: name.to_vec(),
            modified,
            generation: old.map_or(0, &generation),
        })?;
        Ok(row.generation)
    }

    /// An inode number under a new name is a renamed file, or a new file that took a removed one's
    /// number. In doubt it counts as new: a stale handle does less harm than a write gone astray.
    fn generation(&self, seen: Sighting<'_>, row: &Row) -> u32 {
        let still_open = || {
            let node = self.store().nodes.get(&self.seal(seen, Proof::Generation(row.generation)));
            node.is_some_and(|node| {
                !node.is_removed() && stat(&node).is_ok_and(|now| !node.volume.has_removed(&now))
            })
        };
        let same = !row.is_gone()
            && (seen.entry == Some((row.parent, &row.name))
                || row.modified == modified(seen.volume, seen.status)
                || has_other_names(seen.status)
                || still_open());
        row.generation.wrapping_add(u32::from(!same))
    }

    /// Records that we gave a file a new name. Should that fail, a search will find the file.
    pub(crate) fn record_new_name(&self, seen: Sighting<'_>) {
        if !seen.volume.traits.opens_by_handle {
            let _ = self.record(seen, |row| row.generation);
        }
    }

    /// Records that a file is gone, which spares a search for it.
    pub(crate) fn record_gone(&self, volume: &Volume, file: &Handle) {
        if !volume.traits.opens_by_handle {
            let key = (volume.fsid, file.fileid());
            let gone = |old: Option<&Row>| Row::gone(old.map_or(0, |row| row.generation));
            let _ = self.store().names.update(key, Patience::MayWait, gone);
        }
    }
}

impl Shared {
    /// Whether a volume's names can be read and changed without waiting.
    pub(crate) fn names_are_in_memory(&self, volume: &Volume) -> bool {
        volume.traits.medium == Medium::Memory
            && (volume.traits.opens_by_handle || self.names.in_memory)
    }

    /// Keeps the mtime of a file that we close, by which it is known again after a local rename.
    pub(crate) fn record_closing(&self, node: &Node) {
        if let Proof::Generation(generation) = node.handle.proof()
            && let Ok(status) = stat(node)
            && !node.volume.has_removed(&status)
        {
            let key = (node.volume.fsid, node.handle.fileid());
            let modified = modified(&node.volume, &status);
            if let Some(row) = self.names.get(key).filter(|row| row.generation == generation) {
                let revise = |old: Option<&Row>| Row { modified, ..old.unwrap_or(&row).clone() };
                let _ = self.names.update(key, Patience::MayWait, revise);
            }
        }
    }
}

fn modified(volume: &Volume, status: &Statx) -> u64 {
    match volume.traits.proofs {
        ProofSource::OurTable => Time::of(status.stx_mtime).in_nanoseconds(),
        _ => 0,
    }
}
