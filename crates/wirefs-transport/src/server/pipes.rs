//! Pipes, which carry pages of a file to a socket without a copy.
//!
//! A pipe holds its pages, so a reply knows its length for good, whatever becomes of the file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use wirefs_sys::buffer::MAX_PAYLOAD_BYTES;
use wirefs_sys::sync::LocalMutex;

/// Pipes of one loop. A connection needs one while its socket is full; without one, data is copied.
const PIPES_LIMIT: usize = 32;

struct Ends {
    reader: OwnedFd,
    writer: OwnedFd,
}

#[derive(Default)]
pub(super) struct Pipes {
    empty: LocalMutex<Vec<Ends>>,
    open: AtomicUsize,
}

impl Pipes {
    /// A pipe with `length` bytes of `file` from `offset`, if it could be given them all.
    pub fn fill(
        self: &Arc<Self>,
        file: BorrowedFd<'_>,
        mut offset: u64,
        length: usize,
    ) -> Option<Pipe> {
        let empty = self.empty.lock().pop();
        let ends = empty.or_else(|| self.open())?;
        let filled =
            splice(file, Some(&mut offset), &ends.writer, None, length, SpliceFlags::NONBLOCK);
        let unsent = AtomicUsize::new(filled.unwrap_or(0));
        let pipe = Pipe { ends: Some(ends), length, unsent, home: self.clone() };
        (filled == Ok(length)).then_some(pipe)
    }

    pub fn close_empty(&self) {
        let empty = std::mem::take(&mut *self.empty.lock());
        self.open.fetch_sub(empty.len(), Relaxed);
    }

    #[cold]
    fn open(&self) -> Option<Ends> {
        (self.open.load(Relaxed) < PIPES_LIMIT).then_some(())?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // An ordinary user's pipes may hold `fs.pipe-user-pages-soft` between them.
        fcntl_setpipe_size(&writer, MAX_PAYLOAD_BYTES).ok()?;
        self.open.fetch_add(1, Relaxed);
        Some(Ends { reader, writer })
    }
}

/// A payload in a pipe.
pub(crate) struct Pipe {
    /// Present until it is dropped.
    ends: Option<Ends>,
    pub length: usize,
    unsent: AtomicUsize,
    home: Arc<Pipes>,
}

impl Pipe {
    /// Moves what it can of the rest to `socket`, which does not block.
    pub fn send(&self, socket: impl AsFd, has_more: bool) -> rustix::io::Result<usize> {
        let reader = &self.ends.as_ref().ok_or(rustix::io::Errno::BADF)?.reader;
        let flags = if has_more { SpliceFlags::MORE } else { SpliceFlags::empty() };
        let count = splice(reader, None, socket, None, self.unsent.load(Relaxed), flags)?;
        self.unsent.fetch_sub(count, Relaxed);
        Ok(count)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        // What is left in a pipe must never reach another reply.
        if *self.unsent.get_mut() == 0 {
            self.home.empty.lock().extend(self.ends.take());
        } else {
            self.home.open.fetch_sub(1, Relaxed);
        }
    }
}
