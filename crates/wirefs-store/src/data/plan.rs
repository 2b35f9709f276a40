//! A read or write that the store has decided on, for an event loop to run without waiting.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use wirefs_sys::ring::{self, FileTransfer};

use crate::files::traits::Medium;
use crate::open::file::Direction;
use crate::open::thread_files::Authorised;
use crate::streams::{Direct, DirectFile};

/// What the store needs to know of whoever reads or writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Asker {
    pub wants_attributes: bool,
    /// Whether it can run a [`Plan`]. If not, what needs the disk needs a worker.
    pub runs_plans: bool,
    /// The data of all its client's calls that are under way.
    pub client_bytes: u64,
}

pub enum Started<T> {
    Done(T),
    /// Nothing has been read or changed yet. Run it and finish the call, or drop it.
    Planned(Plan),
}

pub struct Plan {
    /// First, so that it is never the last descriptor of its file to close.
    direct: Option<DirectFile>,
    pub(super) file: Authorised,
    pub(super) range: Range<u64>,
    /// Present for a write: the verifier from before it.
    pub(super) verifier: Option<[u8; 8]>,
}

impl Plan {
    pub(super) fn read(file: Authorised, direct: Option<DirectFile>, range: Range<u64>) -> Self {
        Self { direct, file, range, verifier: None }.counted()
    }

    pub(super) fn write(
        file: Authorised,
        direct: DirectFile,
        range: Range<u64>,
        verifier: [u8; 8],
    ) -> Self {
        Self { direct: Some(direct), file, range, verifier: Some(verifier) }.counted()
    }

    fn counted(self) -> Self {
        self.state().in_flight_bytes.fetch_add(self.length() as u64, Relaxed);
        self
    }

    pub fn length(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    /// The bytes moved. After an error a worker tries the usual way, and reports what it meets.
    pub(super) fn check(&self, result: io::Result<usize>) -> Option<usize> {
        let is_refusal = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::INVAL);
        if self.direct.is_some() && result.as_ref().is_err_and(is_refusal) {
            self.state().is_refused.store(true, Relaxed);
        }
        result.ok()
    }

    fn state(&self) -> &Direct {
        let direction = if self.verifier.is_some() { Direction::Write } else { Direction::Read };
        &self.file.view.file.streams().direct[direction as usize]
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.state().in_flight_bytes.fetch_sub(self.length() as u64, Relaxed);
    }
}

impl AsFd for Plan {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.direct.as_ref().map_or(self.file.view.as_fd(), |direct| direct.as_fd())
    }
}

impl FileTransfer for Plan {
    fn direction(&self) -> ring::Direction {
        if self.verifier.is_some() { ring::Direction::Write } else { ring::Direction::Read }
    }

    fn offset(&self) -> u64 {
        self.range.start
    }

    /// Before Linux 6.12, even starting a write waits for a frozen file system.
    fn may_block(&self) -> bool {
        self.verifier.is_some() || self.file.view.file.medium() == Medium::Remote
    }
}
