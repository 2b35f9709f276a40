//! Reads and writes of many files, which an event loop starts and later sees complete.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use io_uring::{IoUring, opcode, squeue, types};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::buffer::Buffer;
use crate::files::set_file_uid;

const SUBMISSIONS: u32 = 128;
/// Transfers in flight. The completion queue is as long, so it cannot overflow.
const DEPTH: usize = 2048;
const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    /// It has no privileges, whoever starts it: quotas and reserved blocks hold, and set-ID bits
    /// are cleared.
    Write,
}

/// A plan to read or write a file. Its maker gets it back with the result.
pub trait FileTransfer: AsFd + Any + Send {
    fn direction(&self) -> Direction;
    fn offset(&self) -> u64;
    /// Whether merely starting it may wait, so that a thread of the kernel has to.
    fn may_block(&self) -> bool;
}

/// A plan with its memory, which the ring owns until the kernel is done with both.
pub struct Transfer {
    pub plan: Box<dyn FileTransfer>,
    pub buffer: Buffer,
    pub range: Range<usize>,
}

/// It must stay on one thread, inside a runtime. Dropping it leaks what is in flight.
pub struct TransferRing<Tag> {
    readiness: AsyncFd<Arc<IoUring>>,
    /// The credentials for writes, where ours are root's.
    personality: Option<u16>,
    slots: Vec<Option<(Transfer, Tag)>>,
    free_slots: Vec<usize>,
}

impl<Tag> TransferRing<Tag> {
    /// Fails where io_uring is missing or forbidden, and before Linux 5.15, whose helper threads
    /// cannot be made so many that a stalled disk leaves some for the others.
    pub fn new() -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(DEPTH as u32);
        // From Linux 5.19, a completion need not interrupt a thread that is running.
        let ring = builder.clone().setup_coop_taskrun().build(SUBMISSIONS);
        let ring = ring.or_else(|_| builder.build(SUBMISSIONS))?;
        ring.submitter().register_iowq_max_workers(&mut [DEPTH as u32, 0])?;
        let is_root = rustix::process::geteuid().is_root();
        let personality = is_root.then(|| register_nobody(&ring)).transpose()?;
        // SAFETY: the ring keeps its one descriptor open for as long as it lives.
        let readiness =
            unsafe { AsyncFd::register_with_interest(Arc::new(ring), Interest::READABLE) }?;
        Ok(Self { readiness, personality, slots: Vec::new(), free_slots: Vec::new() })
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len() - self.free_slots.len()
    }

    /// Whether [`stage`](Self::stage) may be called. It submits what is staged if that helps.
    pub fn make_room(&mut self) -> bool {
        if self.submissions().is_full() {
            self.submit();
        }
        self.in_flight() < DEPTH && !self.submissions().is_full()
    }

    /// # Panics
    /// If there is no room, or the range lies outside the buffer.
    pub fn stage(&mut self, mut transfer: Transfer, tag: Tag) {
        let length = transfer.buffer[transfer.range.clone()].len() as u32;
        let start = transfer.buffer.address().wrapping_add(transfer.range.start);
        let plan = &mut transfer.plan;
        let (file, offset): (RawFd, _) = (plan.as_fd().as_raw_fd(), plan.offset());
        // To the kernel, the largest offset means the descriptor's own position.
        let (file, offset) = (types::Fd(file), offset.min(i64::MAX as u64));
        let mut entry = match plan.direction() {
            Direction::Read => opcode::Read::new(file, start, length).offset(offset).build(),
            Direction::Write => opcode::Write::new(file, start, length)
                .offset(offset)
                .build()
                .personality(self.personality.unwrap_or(0)),
        };
        if plan.may_block() {
            entry = entry.flags(squeue::Flags::ASYNC);
        }
        let index = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some((transfer, tag));
        // SAFETY: the slot keeps the buffer and the file, untouched, until `take` sees this entry
        // complete, and `drop` leaks them.
        unsafe { self.submissions().push(&entry.user_data(index as u64)) }
            .expect("the caller has made room");
    }

    /// Starts what is staged, in one system call. False if the kernel was short of memory and
    /// left some, so that this has to be called again.
    pub fn submit(&mut self) -> bool {
        if !self.submissions().is_empty() {
            let _ = self.readiness.get_ref().submit();
        }
        self.submissions().is_empty()
    }

    /// The next transfer that has ended, and how many bytes it moved.
    pub fn poll_complete(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<(Transfer, Tag, io::Result<usize>)> {
        loop {
            if let Some(completed) = self.take() {
                return Poll::Ready(completed);
            }
            // This fails only once the runtime is stopping.
            let Ok(mut readable) = ready!(self.readiness.poll_read_ready(cx)) else {
                return Poll::Pending;
            };
            readable.clear_ready();
        }
    }

    fn take(&mut self) -> Option<(Transfer, Tag, io::Result<usize>)> {
        // SAFETY: the queue is reached only here, under `&mut self`.
        let entry = unsafe { self.readiness.get_ref().completion_shared() }.next()?;
        let index = entry.user_data() as usize;
        let (transfer, tag) = self.slots[index].take().expect("an entry completes once");
        self.free_slots.push(index);
        let result = usize::try_from(entry.result())
            .map_err(|_| io::Error::from_raw_os_error(-entry.result()));
        Some((transfer, tag, result))
    }

    fn submissions(&mut self) -> squeue::SubmissionQueue<'_> {
        // SAFETY: the result borrows `self` exclusively, so no other exists.
        unsafe { self.readiness.get_ref().submission_shared() }
    }
}

/// On a thread of its own, since an event loop may not change its credentials.
fn register_nobody(ring: &IoUring) -> io::Result<u16> {
    let register = || {
        set_file_uid(NOBODY)?;
        let mut sets = capabilities(None)?;
        sets.effective = CapabilitySet::empty();
        set_capabilities(None, sets)?;
        ring.submitter().register_personality()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, register)?;
        thread.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
    })
}

impl<Tag> Drop for TransferRing<Tag> {
    fn drop(&mut self) {
        // The kernel may still use this memory, and a stalled disk would make a wait endless.
        self.slots.drain(..).flatten().for_each(|(transfer, _)| std::mem::forget(transfer));
    }
}
