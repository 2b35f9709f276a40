//! Many reads and writes of some files at once, through io_uring.

mod transfers;

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{io, mem};

use io_uring::{IoUring, opcode, types};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::buffer::Buffer;
pub use transfers::{Direction, FileTransfer, Transfer, TransferRing};

/// A queue of fixed depth. It owns each operation's buffers until the kernel is done with them.
///
/// Dropping it waits for the operations in flight.
pub struct Ring<Tag> {
    ring: IoUring,
    files: Vec<OwnedFd>,
    slots: Vec<Slot<Tag>>,
    free_slots: Vec<usize>,
}

struct Slot<Tag> {
    operation: Option<(Tag, Vec<Buffer>)>,
    /// The kernel reads these when it takes the entry, which a failed submission puts off.
    vectors: Vec<libc::iovec>,
}

/// A finished operation.
pub struct Completion<Tag> {
    pub tag: Tag,
    pub buffers: Vec<Buffer>,
    /// The bytes moved, which may be fewer than the buffers hold.
    pub result: io::Result<usize>,
}

impl<Tag> Ring<Tag> {
    /// Fails where io_uring is missing, forbidden, or too old for plain reads (before Linux 5.6).
    pub fn new(files: Vec<OwnedFd>, depth: u32) -> io::Result<Self> {
        let ring = IoUring::new(depth)?;
        if !ring.params().is_feature_rw_cur_pos() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let slots = (0..depth).map(|_| Slot { operation: None, vectors: Vec::new() }).collect();
        Ok(Self { ring, files, slots, free_slots: (0..depth as usize).collect() })
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len() - self.free_slots.len()
    }

    /// Starts to fill `buffers`, in order, from a file, by its index, at an offset.
    ///
    /// # Panics
    /// If the ring is at its depth.
    pub fn read(&mut self, tag: Tag, buffers: Vec<Buffer>, at: (usize, u64)) -> io::Result<()> {
        self.start(false, tag, buffers, at)
    }

    /// Starts to write `buffers`, in order, to a file, by its index, at an offset.
    ///
    /// # Panics
    /// If the ring is at its depth.
    pub fn write(&mut self, tag: Tag, buffers: Vec<Buffer>, at: (usize, u64)) -> io::Result<()> {
        self.start(true, tag, buffers, at)
    }

    fn start(
        &mut self,
        write: bool,
        tag: Tag,
        buffers: Vec<Buffer>,
        (file, at): (usize, u64),
    ) -> io::Result<()> {
        let file = types::Fd(self.files[file].as_raw_fd());
        let index = self.free_slots.pop().expect("the ring is at its depth");
        let slot = &mut self.slots[index];
        slot.vectors.clear();
        slot.vectors.extend(buffers.iter().map(|buffer| libc::iovec {
            iov_base: buffer.address().cast(),
            iov_len: buffer.len(),
        }));
        slot.operation = Some((tag, buffers));
        let entry = match (write, &slot.vectors[..]) {
            (false, [one]) => {
                opcode::Read::new(file, one.iov_base.cast(), one.iov_len as u32).offset(at).build()
            }
            (true, [one]) => {
                opcode::Write::new(file, one.iov_base.cast(), one.iov_len as u32).offset(at).build()
            }
            (false, all) => {
                opcode::Readv::new(file, all.as_ptr(), all.len() as u32).offset(at).build()
            }
            (true, all) => {
                opcode::Writev::new(file, all.as_ptr(), all.len() as u32).offset(at).build()
            }
        };
        // SAFETY: the slot keeps the buffers and vectors, untouched, until `take` sees this entry
        // complete, and `drop` waits for that or leaks them. The files live as long as the ring.
        unsafe { self.ring.submission().push(&entry.user_data(index as u64)) }
            .expect("the submission queue has an entry for every slot");
        self.enter(0)
    }

    /// The next finished operation. `None` if none is in flight, or none finishes in `timeout`.
    pub fn complete(&mut self, timeout: Option<Duration>) -> io::Result<Option<Completion<Tag>>> {
        while self.in_flight() > 0 {
            if let Some(completion) = self.take() {
                return Ok(Some(completion));
            }
            let Some(timeout) = timeout else {
                self.enter(1)?;
                continue;
            };
            let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
            // SAFETY: `self.ring` owns the descriptor, and outlives this call.
            let ring = unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) };
            return match poll(&mut [PollFd::new(&ring, PollFlags::IN)], Some(&timeout)) {
                Ok(_) | Err(rustix::io::Errno::INTR) => Ok(self.take()),
                Err(error) => Err(error.into()),
            };
        }
        Ok(None)
    }

    fn take(&mut self) -> Option<Completion<Tag>> {
        let entry = self.ring.completion().next()?;
        let index = entry.user_data() as usize;
        let (tag, buffers) = self.slots[index].operation.take().expect("an entry completes once");
        self.free_slots.push(index);
        let result = usize::try_from(entry.result())
            .map_err(|_| io::Error::from_raw_os_error(-entry.result()));
        Some(Completion { tag, buffers, result })
    }

    fn enter(&mut self, completions: usize) -> io::Result<()> {
        loop {
            match self.ring.submit_and_wait(completions) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(drop),
            }
        }
    }
}

impl<Tag> Drop for Ring<Tag> {
    fn drop(&mut self) {
        // Dropped last, so that a tag that panics cannot free buffers still in flight.
        let mut finished = Vec::new();
        while let Ok(Some(completion)) = self.complete(None) {
            finished.push(completion);
        }
        if self.in_flight() > 0 {
            // The kernel may still use this memory.
            mem::forget(mem::take(&mut self.slots));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::{Budget, Pool};

    fn ring(file: impl Into<OwnedFd>) -> Ring<u8> {
        Ring::new(vec![file.into()], 2).unwrap()
    }

    fn buffers(parts: &[&[u8]]) -> Vec<Buffer> {
        let pool = Pool::new(Budget::new(usize::MAX));
        let filled = |part: &&[u8]| {
            let mut buffer = pool.take_anyway(part.len());
            buffer.copy_from_slice(part);
            buffer
        };
        parts.iter().map(filled).collect()
    }

    #[test]
    #[ignore = "needs io_uring, which some systems forbid"]
    fn what_is_written_reads_back_and_the_end_is_short() {
        let mut ring = ring(tempfile::tempfile().unwrap());
        ring.write(1, buffers(&[b"ab", b"cd"]), (0, 0)).unwrap();
        ring.write(2, buffers(&[b"ef"]), (0, 4)).unwrap();
        for _ in 0..2 {
            let done = ring.complete(None).unwrap().unwrap();
            assert_eq!(done.result.unwrap(), if done.tag == 1 { 4 } else { 2 });
        }
        ring.read(3, buffers(&[b"...", b"..."]), (0, 1)).unwrap();
        let done = ring.complete(Some(Duration::from_secs(60))).unwrap().unwrap();
        assert_eq!(done.result.unwrap(), 5);
        assert_eq!([&done.buffers[0][..], &done.buffers[1][..]], [b"bcd", b"ef."]);
        assert!(ring.complete(None).unwrap().is_none());
    }

    #[test]
    #[ignore = "needs io_uring, which some systems forbid"]
    fn a_failed_operation_returns_its_buffers() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut ring = ring(std::fs::File::open(file.path()).unwrap());
        ring.write(0, buffers(&[b"x"]), (0, 0)).unwrap();
        let done = ring.complete(None).unwrap().unwrap();
        assert_eq!(done.result.unwrap_err().raw_os_error(), Some(libc::EBADF));
        assert_eq!(&done.buffers[0][..], b"x");
    }
}
