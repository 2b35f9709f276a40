//! Whether a figure measured a cache instead of the storage.

use std::fs::File;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{Advice, fadvise, fstatfs};

use crate::usage::Crew;
use crate::workload::Workload;

/// A smaller share of cached reads does not change a figure enough to mention.
const NOTABLE_SHARE: f64 = 0.1;
/// Two of the largest folios, so that at least one lies wholly inside and can be dropped.
const PROBE_BYTES: u64 = 4 << 20;

/// Where the data of a run came from or went to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cache {
    /// The storage: the I/O was direct, the reads all missed, or the writes were synced.
    Bypassed,
    /// This share of the bytes read, at least a tenth, came from this host's page cache.
    Hit(f64),
    /// The writes were never synced, so they may only have reached memory.
    Unsynced,
    /// The file system is itself memory.
    Memory,
    /// The reads left this host, but the server may have answered from its memory.
    ServerMayCache,
    /// The reads were buffered, on a file system that does not say what it fetched.
    Unknown,
}

impl Cache {
    /// What to tell a reader of the figure, and how to measure the storage instead.
    pub fn warning(&self) -> Option<String> {
        Some(match self {
            Self::Bypassed => return None,
            Self::Hit(share) => format!(
                "{:.0}% of the bytes read came from this host's cache; use direct=1, or a size \
                 larger than memory",
                share * 100.0
            ),
            Self::Unsynced => {
                "the writes were not synced and may only have reached a cache; add end_fsync=1"
                    .into()
            }
            Self::Memory => "this file system is memory, so no disk was measured".into(),
            Self::ServerMayCache => "the server may have answered from its cache; to measure its \
                                     disks, use a size larger than its memory"
                .into(),
            Self::Unknown => {
                "the reads may have come from a cache, which this file system hides; use direct=1"
                    .into()
            }
        })
    }

    /// Our client keeps no data, so only the server's cache is in question.
    pub(crate) fn of_our_client(workload: &Workload) -> Self {
        match (workload.pattern.reads(), workload.syncs()) {
            (true, _) => Self::ServerMayCache,
            (false, true) => Self::Bypassed,
            (false, false) => Self::Unsynced,
        }
    }

    /// The verdict's name in JSON.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Bypassed => "bypassed",
            Self::Hit(_) => "hit",
            Self::Unsynced => "unsynced",
            Self::Memory => "memory",
            Self::ServerMayCache => "server-may-cache",
            Self::Unknown => "unknown",
        }
    }

    /// The verdict on two streams together, given the bytes that each read.
    pub(crate) fn combine(self, bytes: u64, other: Self, other_bytes: u64) -> Self {
        let cached = |verdict, bytes| match verdict {
            Self::Hit(share) => share * bytes as f64,
            _ => 0.0,
        };
        let cached = cached(self, bytes) + cached(other, other_bytes);
        let doubtful = |verdict: &Self| !matches!(verdict, Self::Bypassed | Self::Hit(_));
        match cached / (bytes + other_bytes).max(1) as f64 {
            share if share >= NOTABLE_SHARE => Self::Hit(share),
            _ => [self, other].into_iter().find(doubtful).unwrap_or(Self::Bypassed),
        }
    }
}

/// What lies behind a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Backing {
    Disk,
    Memory,
    Server,
    /// A layered or unfamiliar file system.
    Other,
}

impl Backing {
    pub fn of(file: &File) -> Self {
        // The magic numbers are statfs(2)'s, and Lustre's, GPFS's and BeeGFS's own.
        const MEMORY: [u32; 3] = [0x0102_1994, 0x8584_58f6, 0x9584_58f6];
        const DISK: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010];
        const SERVER: [u32; 9] = [
            0x6969,      // NFS
            0x6573_5546, // FUSE
            0x0bd0_0bd0, // Lustre
            0x00c3_6400, // Ceph
            0xff53_4d42, // CIFS
            0xfe53_4d42, // SMB2
            0x0102_1997, // 9P
            0x4750_4653, // GPFS
            0x1983_0326, // BeeGFS
        ];
        // A block device's node lives on a tmpfs.
        if file.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Self::Disk;
        }
        match fstatfs(file).map(|system| system.f_type as u32) {
            Ok(magic) if MEMORY.contains(&magic) => Self::Memory,
            Ok(magic) if DISK.contains(&magic) => Self::Disk,
            Ok(magic) if SERVER.contains(&magic) => Self::Server,
            _ => Self::Other,
        }
    }
}

/// What one stream's verdict rests on.
#[derive(Clone, Copy)]
pub(crate) struct Evidence {
    pub backing: Backing,
    pub direct: bool,
    pub region_bytes: u64,
    pub read_bytes: u64,
    /// What the kernel fetched for the reads, if this file system counts that.
    pub fetched_bytes: Option<u64>,
}

impl Evidence {
    pub fn verdict(self, workload: &Workload) -> Cache {
        let remote = self.backing == Backing::Server;
        let missed = if remote { Cache::ServerMayCache } else { Cache::Bypassed };
        if self.backing == Backing::Memory {
            return Cache::Memory;
        }
        if !workload.pattern.reads() {
            // A mount commits each direct write by itself.
            return if self.direct || workload.syncs() { Cache::Bypassed } else { Cache::Unsynced };
        }
        if self.direct || self.read_bytes == 0 {
            return missed;
        }
        let fits_in_memory = self.region_bytes * u64::from(workload.streams) < memory_bytes() / 2;
        let fetched = match self.fetched_bytes {
            Some(bytes) => bytes,
            // Without a count, only the first pass is known to be cold.
            None if workload.invalidate && remote && fits_in_memory => self.region_bytes,
            None => return Cache::Unknown,
        };
        match 1.0 - fetched as f64 / self.read_bytes as f64 {
            share if share >= NOTABLE_SHARE => Cache::Hit(share),
            _ => missed,
        }
    }
}

pub(crate) fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram as u64 * u64::from(system.mem_unit)
}

/// Whether a read of `file` that misses the page cache shows in the thread's I/O accounting.
pub(crate) fn counts_misses(file: &File) -> bool {
    let crew = Crew::of_this_thread(false);
    let before = crew.usage();
    let probed = fadvise(file, 0, NonZeroU64::new(PROBE_BYTES), Advice::DontNeed).is_ok()
        && file.read_at(&mut vec![0; PROBE_BYTES as usize], 0).is_ok();
    probed && crew.usage().since(&before, Duration::ZERO).1 > 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pattern;

    #[test]
    fn verdicts_follow_the_evidence() {
        let read = Workload::new(Pattern::Read, 1, 100);
        let verdict = |backing, read_bytes, fetched_bytes| {
            Evidence { backing, direct: false, region_bytes: 100, read_bytes, fetched_bytes }
                .verdict(&read)
        };
        assert_eq!(verdict(Backing::Disk, 100, Some(128)), Cache::Bypassed);
        assert_eq!(verdict(Backing::Disk, 400, Some(100)), Cache::Hit(0.75));
        assert_eq!(verdict(Backing::Server, 100, Some(100)), Cache::ServerMayCache);
        assert_eq!(verdict(Backing::Server, 200, None), Cache::Hit(0.5));
        assert_eq!(verdict(Backing::Other, 100, None), Cache::Unknown);
        assert_eq!(verdict(Backing::Memory, 100, None), Cache::Memory);
    }

    #[test]
    fn streams_combine_by_their_bytes() {
        assert_eq!(Cache::Hit(1.0).combine(100, Cache::Bypassed, 300), Cache::Hit(0.25));
        assert_eq!(Cache::Hit(1.0).combine(1, Cache::Bypassed, 300), Cache::Bypassed);
        assert_eq!(Cache::Bypassed.combine(100, Cache::Unsynced, 0), Cache::Unsynced);
    }
}
