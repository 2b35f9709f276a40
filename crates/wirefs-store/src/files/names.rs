//! The table of names: where each file was last seen, for volumes that cannot open by handle.
//!
//! It is one sparse file of fixed buckets, so it takes no memory of ours, has a fixed largest size
//! and survives SIGKILL without a sync. A row is only a hint: whatever it leads to is checked, and
//! a search stands in for a row that is lost.
//!
//! A bucket is a version byte, then rows, newest first, then zeros. A row is a 1, the fsid, inode
//! number, parent's inode number and mtime as 8 little-endian bytes each, the generation as 4, the
//! name's length as 1, and the name.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::{ReadWriteFlags, preadv2};
use wirefs_sys::sync::SharedMutex;

use super::traits::Medium;
use crate::state::open_private;

const VERSION: u8 = 1;
const BUCKET_BYTES: usize = 4096;
/// 1 GiB in all: about 15 million files with names of 30 bytes.
const BUCKETS: u64 = 1 << 18;
/// Files made together have close numbers, and share a bucket.
const NEIGHBOURS: u64 = 16;
const LOCKS: usize = 64;

/// A file's fsid and inode number.
pub(crate) type FileKey = (u64, u64);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Row {
    pub(crate) parent: u64,
    /// Empty once the file is gone.
    pub(crate) name: Vec<u8>,
    /// These two are 0 where the kernel tells files apart. Once the file is gone, the first holds
    /// the MAC of its handle.
    pub(crate) modified: u64,
    pub(crate) generation: u32,
}

impl Row {
    pub(crate) fn is_gone(&self) -> bool {
        self.name.is_empty()
    }

    /// What stays behind a removed file, so that the next with its number is told from it.
    pub(crate) fn gone(mac: u64, generation: u32) -> Self {
        Self { modified: mac, generation, ..Self::default() }
    }
}

/// A row as it lies in a bucket.
struct StoredRow<'a>(&'a [u8]);

impl<'a> StoredRow<'a> {
    const HEAD_BYTES: usize = 38;

    fn encode(key: FileKey, row: &Row) -> Vec<u8> {
        let mut bytes = vec![1];
        bytes.extend([key.0, key.1, row.parent, row.modified].map(u64::to_le_bytes).as_flattened());
        bytes.extend(row.generation.to_le_bytes());
        bytes.push(row.name.len() as u8);
        bytes.extend(&row.name);
        bytes
    }

    fn all_in(bucket: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut rest = bucket.strip_prefix(&[VERSION]).unwrap_or_default();
        std::iter::from_fn(move || {
            let &[1, .., name_bytes] = rest.get(..Self::HEAD_BYTES)? else { return None };
            let row;
            (row, rest) = rest.split_at_checked(Self::HEAD_BYTES + usize::from(name_bytes))?;
            Some(Self(row))
        })
    }

    fn number(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.0[1..].as_chunks().0[index])
    }

    fn key(&self) -> FileKey {
        (self.number(0), self.number(1))
    }

    fn decode(&self) -> Row {
        Row {
            parent: self.number(2),
            modified: self.number(3),
            generation: u32::from_le_bytes(self.0[33..].as_chunks().0[0]),
            name: self.0[Self::HEAD_BYTES..].to_vec(),
        }
    }
}

pub(crate) struct Names {
    file: File,
    pub(crate) in_memory: bool,
    locks: [SharedMutex<()>; LOCKS],
    warned: AtomicBool,
}

impl Names {
    pub(crate) fn open(state: &Path) -> io::Result<Self> {
        let file = open_private(&state.join("names"))?;
        let in_memory = Medium::of(rustix::fs::fstatfs(&file)?.f_type as u32) == Medium::Memory;
        let locks = std::array::from_fn(|_| SharedMutex::new(()));
        Ok(Self { file, in_memory, locks, warned: AtomicBool::new(false) })
    }

    pub(crate) fn get(&self, key: FileKey) -> Option<Row> {
        let _lock = self.lock_of(key).lock();
        find(&self.read(key), key)
    }

    /// Replaces a file's row by what `revise` makes of it, and returns that.
    pub(crate) fn update(&self, key: FileKey, revise: impl Fn(Option<&Row>) -> Row) -> Row {
        let _lock = self.lock_of(key).lock();
        let bucket = self.read(key);
        let old = find(&bucket, key);
        let new = revise(old.as_ref());
        if old.as_ref() != Some(&new) {
            self.write(key, &new, &bucket);
        }
        new
    }

    /// Takes no lock, since its holder may be waiting for the disk. A torn read finds no row, or
    /// one that needs revising.
    pub(crate) fn get_if_cached(&self, key: FileKey) -> Option<Row> {
        let mut bucket = [0; BUCKET_BYTES];
        let into = &mut [IoSliceMut::new(&mut bucket)];
        preadv2(&self.file, into, offset_of(key), ReadWriteFlags::NOWAIT).ok()?;
        find(&bucket, key)
    }

    fn lock_of(&self, key: FileKey) -> &SharedMutex<()> {
        &self.locks[offset_of(key) as usize / BUCKET_BYTES % LOCKS]
    }

    fn read(&self, key: FileKey) -> [u8; BUCKET_BYTES] {
        let mut bucket = [0; BUCKET_BYTES];
        self.warn_of(self.file.read_at(&mut bucket, offset_of(key)).err());
        bucket
    }

    /// The oldest rows fall out of a full bucket.
    fn write(&self, key: FileKey, row: &Row, old_bucket: &[u8]) {
        let mut bucket = Vec::with_capacity(BUCKET_BYTES);
        bucket.push(VERSION);
        bucket.extend(StoredRow::encode(key, row));
        for other in StoredRow::all_in(old_bucket).filter(|other| other.key() != key) {
            if bucket.len() + other.0.len() <= BUCKET_BYTES {
                bucket.extend(other.0);
            }
        }
        bucket.resize(BUCKET_BYTES, 0);
        self.warn_of(self.file.write_all_at(&bucket, offset_of(key)).err());
    }

    fn warn_of(&self, error: Option<io::Error>) {
        if let Some(error) = error
            && !self.warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(%error, "cannot use the state folder's table of names; files will be searched for");
        }
    }
}

fn offset_of((fsid, fileid): FileKey) -> u64 {
    fsid.wrapping_add(fileid / NEIGHBOURS) % BUCKETS * BUCKET_BYTES as u64
}

fn find(bucket: &[u8], key: FileKey) -> Option<Row> {
    StoredRow::all_in(bucket).find(|row| row.key() == key).map(|row| row.decode())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_table_of_version_1_is_read_and_a_full_bucket_drops_its_oldest() {
        let state = tempfile::tempdir().unwrap();
        let stored = b"\x01\x01\x03\0\0\0\0\0\0\0\x21\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\
                       \x09\0\0\0\0\0\0\0\x04\0\0\0\x04name";
        open_private(&state.path().join("names")).unwrap().write_all_at(stored, 5 * 4096).unwrap();
        let names = Names::open(state.path()).unwrap();
        let row = Row { parent: 2, name: b"name".to_vec(), modified: 9, generation: 4 };
        assert_eq!((names.get((3, 33)), names.get((3, 34))), (Some(row), None));

        let long = Row { name: vec![b'x'; 255], ..Row::default() };
        let keys = (1..=20).map(|lap| (3, 33 + lap * BUCKETS * NEIGHBOURS));
        for key in keys.clone() {
            names.update(key, |_| long.clone());
        }
        let kept: Vec<_> = keys.map(|key| names.get(key) == Some(long.clone())).collect();
        assert_eq!(kept, [[false; 7].as_slice(), &[true; 13]].concat());
    }

    #[test]
    fn a_damaged_bucket_yields_no_more_than_it_holds() {
        for byte in 0..=255 {
            let mut bucket = [byte; BUCKET_BYTES];
            bucket[..2].copy_from_slice(&[VERSION, 1]);
            let names: usize = StoredRow::all_in(&bucket).map(|row| row.decode().name.len()).sum();
            assert!(names < BUCKET_BYTES);
        }
    }
}
