//! From a file to its handle.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

use wirefs_sys::Patience;
use wirefs_sys::files::KernelHandle;

use super::catalog::Resolver;
use super::handle::{Handle, Proof};
use super::names::{FileKey, Names, Row};
use super::traits::{ProofSource, fits_in_ours};
use super::volume::Volume;
use crate::attributes::Time;
use crate::error::{Error, OsResult, Result};
use crate::state::Purpose;
use crate::status::{Status, stat};

/// A file that a call has reached, and that has no handle yet.
#[derive(Clone, Copy)]
pub(crate) struct Reached<'a> {
    pub(crate) volume: &'a Volume,
    pub(crate) status: &'a Status,
    /// A folder and a name in it, or the file itself and an empty name.
    pub(crate) at: (BorrowedFd<'a>, &'a CStr),
    /// Its folder's inode number and its name, if known.
    pub(crate) entry: Option<(u64, &'a [u8])>,
}

impl Reached<'_> {
    fn key(&self) -> FileKey {
        (self.volume.fsid, self.status.stx_ino)
    }

    fn row(&self, (parent, name): (u64, &[u8]), generation: u32) -> Row {
        let has_generations = self.volume.traits.proofs == ProofSource::OurTable;
        let generation = if has_generations { generation } else { 0 };
        Row {
            parent,
            name: name.to_vec(),
            modified: modified(self.volume, self.status),
            generation,
        }
    }
}

/// The handle of a file. Records where it is, if its volume needs that.
pub(crate) fn identify(resolver: &Resolver<'_>, file: Reached<'_>) -> Result<Handle> {
    let (names, next) = (&resolver.catalog.names, |row: &Row| next_generation(resolver, file, row));
    if resolver.patience == Patience::MayWait || names.in_memory || !needs_row(resolver, file) {
        return Ok(make_handle(resolver, file, record(resolver, file, next))?);
    }
    let is_right = |row: &Row| file.entry.is_none_or(|entry| file.row(entry, next(row)) == *row);
    let row = names.get_if_cached(file.key()).filter(is_right).ok_or(Error::WouldBlock)?;
    file.volume.census.note(file.status.stx_ino);
    Ok(make_handle(resolver, file, row.generation)?)
}

/// The same for a file that we have just made, and that so is not the one in the table.
pub(crate) fn identify_new(resolver: &Resolver<'_>, file: Reached<'_>) -> OsResult<Handle> {
    make_handle(resolver, file, record(resolver, file, |row| row.generation.wrapping_add(1)))
}

/// Records that we gave a file a new name.
pub(crate) fn record_new_name(resolver: &Resolver<'_>, file: Reached<'_>) {
    record(resolver, file, |row| row.generation);
}

fn needs_row(resolver: &Resolver<'_>, file: Reached<'_>) -> bool {
    resolver.records_names(file.volume)
        && !file.volume.starts_at(file.status)
        && (file.entry.is_some() || file.volume.traits.proofs == ProofSource::OurTable)
}

fn make_handle(resolver: &Resolver<'_>, file: Reached<'_>, generation: u32) -> OsResult<Handle> {
    let Reached { volume, status, at: (folder, name), .. } = file;
    if volume.starts_at(status) {
        return Ok(sign(resolver, file, Proof::Root));
    }
    if volume.traits.proofs == ProofSource::OurTable {
        return Ok(sign(resolver, file, Proof::Generation(generation)));
    }
    let compare_only = volume.traits.proofs == ProofSource::KernelToCompare;
    let handle = KernelHandle::of(folder, name, compare_only)?;
    let proof = if fits_in_ours(&handle) && !compare_only {
        Proof::Kernel(handle.format() as u8, handle.bytes())
    } else {
        Proof::Digest(resolver.catalog.state.key.hash(Purpose::KernelHandle, 0, handle.bytes()))
    };
    Ok(sign(resolver, file, proof))
}

fn sign(resolver: &Resolver<'_>, file: Reached<'_>, proof: Proof<'_>) -> Handle {
    resolver.export.signer.make(file.volume.number, file.status.stx_ino, file.status.kind(), proof)
}

/// Brings the file's row up to date, and returns its generation. That starts at 0, so that most
/// handles outlive even the table.
fn record(resolver: &Resolver<'_>, file: Reached<'_>, generation: impl Fn(&Row) -> u32) -> u32 {
    if !needs_row(resolver, file) {
        return 0;
    }
    file.volume.census.note(file.status.stx_ino);
    let names = &resolver.catalog.names;
    let row = match file.entry {
        Some(entry) => names.update(file.key(), |old| file.row(entry, old.map_or(0, &generation))),
        None => names.get(file.key()).unwrap_or_default(),
    };
    row.generation
}

/// An inode number under a new name is a renamed file, or a new file that took a removed one's
/// number. In doubt it counts as new: a stale handle does less harm than a write gone astray.
fn next_generation(resolver: &Resolver<'_>, file: Reached<'_>, row: &Row) -> u32 {
    let same = !row.is_gone()
        && (file.entry == Some((row.parent, &row.name))
            || row.modified == modified(file.volume, file.status)
            || file.status.has_other_names()
            || resolver.open_files.has_open(&sign(
                resolver,
                file,
                Proof::Generation(row.generation),
            )));
    row.generation.wrapping_add(u32::from(!same))
}

/// Records that a file is gone, which spares a search for it. A row that has changed since it was
/// `known` belongs to a new file with the same number.
pub(crate) fn record_gone(names: &Names, file: &Handle, known: Option<&Row>) {
    names.update((file.fsid(), file.fileid()), |old| match old {
        Some(row) if old != known => row.clone(),
        _ => Row::gone(file.mac(), old.map_or(0, |row| row.generation)),
    });
}

/// Keeps the mtime of a file that we close, by which it is known again after a local rename.
pub(crate) fn record_closing(names: &Names, volume: &Volume, handle: &Handle, file: impl AsFd) {
    if let Proof::Generation(generation) = handle.proof()
        && let Ok(status) = stat(file)
        && !volume.has_removed(&status)
    {
        let key = (volume.fsid, handle.fileid());
        let modified = modified(volume, &status);
        if let Some(row) = names.get(key).filter(|row| row.generation == generation) {
            names.update(key, |old| Row { modified, ..old.unwrap_or(&row).clone() });
        }
    }
}

fn modified(volume: &Volume, status: &Status) -> u64 {
    match volume.traits.proofs {
        ProofSource::OurTable => Time::of(status.stx_mtime).in_nanoseconds(),
        _ => 0,
    }
}
