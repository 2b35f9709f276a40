//! What a workload needs of its target, whether that is local or an NFS server.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::plan::{Plan, Writes};
use crate::stream::{Control, Finished};
use crate::target::Target;
use crate::verify::{COMPRESSIBLE_CHUNK_BYTES, Stamp};
use crate::workload::Workload;
use crate::{local, remote};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A regular file or a device.
    Data,
    Folder,
    Other,
}

/// The size of a character device, and of a file that is to fill its file system.
pub(crate) const ENDLESS_BYTES: u64 = 1 << 60;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub kind: Kind,
    pub bytes: u64,
    pub file_id: u64,
}

/// Names are relative to the folder.
pub(crate) trait Folder {
    /// The same for every way to reach `name` that differs only in options.
    fn full_name(&self, name: &Path) -> PathBuf;
    /// Follows symbolic links.
    fn entry(&self, name: &Path) -> io::Result<Entry>;
    /// Makes an empty file, and fails if the name is taken.
    fn create(&self, name: &Path) -> io::Result<()>;
    fn set_len(&self, name: &Path, bytes: u64) -> io::Result<()>;
    fn remove(&self, name: &Path) -> io::Result<()>;
    fn create_folder(&self, name: &Path) -> io::Result<()>;
    fn remove_folder(&self, name: &Path) -> io::Result<()>;
    /// Opens the files of one stream, and does all the set-up that is not to be measured.
    fn engine<'a>(&'a self, task: Task<'a>) -> Result<Box<dyn Engine + 'a>>;
}

impl dyn Folder + '_ {
    pub fn find(&self, name: &Path) -> Result<Option<Entry>> {
        match self.entry(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => self.named("look up", name, result.map(Some)),
        }
    }

    /// Says in the error what was done to which file.
    pub fn named<T>(&self, verb: &str, name: &Path, result: io::Result<T>) -> Result<T> {
        result.doing(|| format!("{verb} {}", self.full_name(name).display()))
    }
}

/// One stream's share of a workload.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub workload: &'a Workload,
    pub files: &'a [Assignment],
    pub stream: u64,
    /// The workload whose writes this task reads back.
    pub reads_back: Option<(&'a Workload, &'a Writes)>,
}

/// The part of a file that a stream covers.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub name: PathBuf,
    pub region: Range<u64>,
    /// Whether this program made the file.
    pub is_scratch: bool,
}

impl Task<'_> {
    pub fn plan(&self) -> Plan {
        let regions: Vec<_> = self.files.iter().map(|file| file.region.clone()).collect();
        match self.reads_back {
            Some((writer, writes)) => Plan::new(writer, &regions, self.stream).reading_back(writes),
            None => Plan::new(self.workload, &regions, self.stream),
        }
    }

    /// What to write to `file`, or in a workload that only reads, what to find there.
    pub fn stamp(&self, file: &Assignment) -> Option<Stamp> {
        let Workload { verify_pattern, dedupe, .. } = self.workload;
        self.workload.is_stamped().then(|| Stamp::new(&file.name, verify_pattern, dedupe))
    }

    /// Gives each buffer its contents, which also has its pages mapped before the clock starts.
    pub fn filler(&self) -> impl FnMut(&mut [u8]) + use<> {
        let zeros = self.workload.zero_data || !self.workload.pattern.writes();
        let mut random = fastrand::Rng::with_seed(self.stream);
        let percent = if zeros { 100 } else { self.workload.compressible_percent as usize };
        move |bytes| {
            for chunk in bytes.chunks_mut(COMPRESSIBLE_CHUNK_BYTES) {
                let (compressible, rest) = chunk.split_at_mut(chunk.len() * percent / 100);
                compressible.fill(0);
                random.fill(rest);
            }
        }
    }
}

/// A stream that is ready to start.
pub(crate) trait Engine {
    fn run(self: Box<Self>, control: Control) -> Result<Finished>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Names and attributes, for which one connection is enough.
    Housekeeping,
    Load {
        block_bytes: u64,
        /// Its writes share one buffer, so any number can wait for a commit.
        shares_buffer: bool,
    },
}

/// Opens the target's folder. The name is that of the target within it, if the target is a file.
pub(crate) fn open(
    target: &Target,
    purpose: Purpose,
) -> Result<(Box<dyn Folder>, Option<PathBuf>)> {
    match target {
        Target::Local(path) => local::open(path),
        Target::Remote(url) => remote::open(url, purpose),
    }
}

pub(crate) fn is_file(target: &Target) -> Result<bool> {
    open(target, Purpose::Housekeeping).map(|(_, name)| name.is_some())
}
