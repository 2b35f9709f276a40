//! Unfinished files, whose names say how far they have got, and the copy that resumes them.
//!
//! The name is `.wirefs-1-NAME-SOURCE-RUN-LENGTH`, in hexadecimal: a hash of the final name, a hash
//! of the source's state, the run that last renamed it, and how much of it is on the disk. The 1 is
//! the version of this format. A file is renamed only after that much has been committed, so the
//! record survives a crash of either end.

use std::ffi::OsStr;
use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use wirefs_client::FileKind;

use crate::contents::Transfer;
use crate::entry::{Entry, PRIVATE_FILE};
use crate::failure::{At, Result};
use crate::file::File;
use crate::info::Info;
use crate::servers::lock;

/// How much is copied between two records.
const SEGMENT_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Partial {
    pub name: u64,
    source: u64,
    run: u32,
    len: u64,
}

/// FNV-1a, which unlike the standard library's hashes is the same in every release.
pub(super) fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

impl Partial {
    pub fn new(to: &Entry, source: &Info, run: u32) -> Self {
        let nanoseconds = |time: SystemTime| match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as u64,
            Err(before) => (before.duration().as_nanos() as u64).wrapping_neg(),
        };
        let state =
            [source.file_id, source.len, nanoseconds(source.modified), nanoseconds(source.changed)];
        let source = hash(state.map(u64::to_be_bytes).as_flattened());
        Self { name: hash(to.name.as_os_str().as_bytes()), source, run, len: 0 }
    }

    pub fn parse(name: &OsStr) -> Option<Self> {
        let text = str::from_utf8(name.as_bytes().strip_prefix(b".wirefs-1-")?).ok()?;
        let mut fields = text.split('-').map(|field| u64::from_str_radix(field, 16).ok());
        let mut next = || fields.next().flatten();
        let partial = Self { name: next()?, source: next()?, run: next()? as u32, len: next()? };
        (*partial.to_string() == *name).then_some(partial)
    }

    pub fn beside(self, to: &Entry) -> Entry {
        to.sibling(self.to_string())
    }
}

impl fmt::Display for Partial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, source, run, len } = self;
        write!(formatter, ".wirefs-1-{name:016x}-{source:016x}-{run:08x}-{len:x}")
    }
}

/// An open copy that does not have its name yet.
pub(super) struct Unfinished {
    pub file: Arc<File>,
    to: Entry,
    run: u32,
    recorded: Mutex<Partial>,
    has_failed: AtomicBool,
}

impl Unfinished {
    /// Continues the longest of `left` that was made from this very state of the source, and
    /// removes the others.
    pub async fn start(to: &Entry, fresh: Partial, mut left: Vec<(Partial, Info)>) -> Result<Self> {
        left.sort_by_key(|(partial, _)| std::cmp::Reverse(partial.len));
        let mut resumed = None;
        for (partial, found) in left {
            let entry = partial.beside(to);
            let is_whole =
                found.kind == FileKind::File && found.links == 1 && found.len >= partial.len;
            if resumed.is_none() && partial.source == fresh.source && partial.len > 0 && is_whole {
                entry.allow(PRIVATE_FILE, found.mode).await;
                if let Ok(file) = entry.open_to_continue().await {
                    resumed = Some((partial, file));
                    continue;
                }
            }
            remove_stray(&entry).await?;
        }
        let (recorded, file) = match resumed {
            Some(resumed) => resumed,
            None => (fresh, fresh.beside(to).create().await?),
        };
        let (file, recorded) = (Arc::new(file), Mutex::new(recorded));
        Ok(Self { file, to: to.clone(), run: fresh.run, recorded, has_failed: false.into() })
    }

    pub fn entry(&self) -> Entry {
        lock(&self.recorded).beside(&self.to)
    }

    /// How much a later run would not have to send.
    pub fn recorded_bytes(&self) -> u64 {
        lock(&self.recorded).len
    }

    /// Copies the rest of `source`. What lies past the record is written again with the same bytes,
    /// so it need not be cut off. The result stands for the last segment, until the file is named.
    pub async fn fill(
        self: &Arc<Self>,
        transfer: &Transfer,
        (source, info): (&Arc<File>, Info),
        unrecorded: &Arc<Semaphore>,
    ) -> Result<Option<OwnedSemaphorePermit>> {
        let mut previous = None;
        let copy = async {
            let mut offset = self.recorded_bytes();
            while !self.has_failed.load(Relaxed) {
                let end = transfer.end_of_segment(source, &info, offset, SEGMENT_BYTES).await?;
                let kibibytes = (end - offset).min(SEGMENT_BYTES).div_ceil(1024) as u32;
                let permit = unrecorded.clone().acquire_many_owned(kibibytes).await;
                let permit = permit.expect("the semaphore is never closed");
                if end == info.len {
                    transfer.copy_range(source, &self.file, info, offset..end).await?;
                    return Ok(Some(permit));
                }
                let source = (transfer.clone(), source.clone(), info);
                let segment = self.clone().copy_and_record(source, offset..end, previous.take());
                previous = Some(tokio::spawn(async { (segment.await, drop(permit)).0 }));
                offset = end;
            }
            Ok(None)
        };
        let copied = copy.await;
        self.after(previous).await.and(copied)
    }

    async fn after(&self, segment: Option<JoinHandle<Result<()>>>) -> Result<()> {
        match segment {
            Some(segment) => segment.await.at(&self.to.shown)?,
            None => Ok(()),
        }
    }

    async fn copy_and_record(
        self: Arc<Self>,
        (transfer, source, info): (Transfer, Arc<File>, Info),
        range: Range<u64>,
        previous: Option<JoinHandle<Result<()>>>,
    ) -> Result<()> {
        let steps = async {
            let copied = transfer.copy_range(&source, &self.file, info, range.clone()).await;
            self.after(previous).await.and(copied)?;
            self.file.sync().await?;
            let next = Partial { run: self.run, len: range.end, ..*lock(&self.recorded) };
            self.entry().rename_to(next.to_string().as_ref()).await?;
            *lock(&self.recorded) = next;
            self.to.sync_folder().await
        };
        steps.await.inspect_err(|_| self.has_failed.store(true, Relaxed))
    }
}

/// Another run may have got to it first.
pub(super) async fn remove_stray(entry: &Entry) -> Result<()> {
    match entry.remove_file().await {
        Err(failure) if failure.kind() == std::io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_still_reads() {
        let name = ".wirefs-1-af63dc4c8601ec8c-00000000000000ff-0000000a-1000000";
        let partial = Partial { name: hash(b"a"), source: 255, run: 10, len: 16 << 20 };
        assert_eq!(Partial::parse(name.as_ref()), Some(partial));
        for other in [&format!("{name}-0"), ".wirefs-1-1-2-3-4", ".wirefs-0123456789abcdef"] {
            assert_eq!(Partial::parse(other.as_ref()), None, "{other}");
        }
    }
}
