//! A reliable connection, which owns all memory that the device is using for it.
//!
//! Operations are staged, and [`QueuePair::flush`] gives them to the device in one call.

mod connect;
mod lend;
mod post;

use std::ffi::c_uint;
use std::ops::Range;
use std::sync::Arc;

use wirefs_sys::buffer::Buffer;

use crate::ffi::{self, Handle, ibv_sge};
use crate::mailbox::Mailbox;
use crate::send_queue::{SEQUENCES, SendQueue};
use crate::shared_receives::SharedReceives;
use crate::{Access, Completion, CompletionQueue, Domain, Endpoint, Registration, Result};
use lend::{Binding, Lending, Window};
pub use lend::{Lent, Loan, Permit};

/// How much a queue pair holds. None may be zero, or above the device's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// Messages that can arrive before one is released: at first, and at most. And the longest.
    pub least_receives: usize,
    pub receives: usize,
    pub receive_bytes: usize,
    /// Messages that can be on their way out, and the longest.
    pub sends: usize,
    pub send_bytes: usize,
    /// Entries in the device's send queue. More work than this waits its turn.
    pub send_queue: usize,
}

impl Sizes {
    /// The most completions that can be pending. A broken connection reports every request.
    pub fn completions(&self) -> usize {
        self.receives + self.send_queue
    }
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub key: u32,
    pub address: u64,
}

/// One RDMA Read or Write, of `length` bytes at `offset` in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub offset: usize,
    pub length: u32,
    pub remote: Remote,
}

/// When the source of an RDMA Write comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Promptly,
    /// With some later completion, which saves a wake-up.
    Lazily,
}

/// A buffer that the device has finished with. Reads come in order, and so do Writes.
#[derive(Debug)]
pub enum Done {
    Read(Buffer),
    Written(Buffer),
}

struct Work {
    opcode: c_uint,
    local: ibv_sge,
    remote: Remote,
    /// The last request of an operation holds the memory of them all.
    memory: Option<(Registration, Buffer)>,
    binding: Option<Binding>,
}

impl Work {
    fn new(opcode: c_uint, local: ibv_sge, remote: Remote) -> Self {
        Self { opcode, local, remote, memory: None, binding: None }
    }

    fn is_send(&self) -> bool {
        matches!(self.opcode, ffi::IBV_WR_SEND | ffi::IBV_WR_SEND_WITH_INV)
    }
}

pub struct QueuePair {
    /// Absent once it is shut.
    handle: Option<Handle<ffi::ibv_qp>>,
    endpoint: Endpoint,
    serial: u32,
    number: u32,
    shared: Option<Arc<SharedReceives>>,
    sizes: Sizes,
    inline_bytes: u32,
    mailbox: Mailbox,
    queue: SendQueue<Work>,
    unsignalled_sends: usize,
    loans: Vec<Option<Lending>>,
    free_loans: Vec<usize>,
    spare_windows: Vec<Window>,
    domain: Arc<Domain>,
    _completions: Arc<CompletionQueue>,
}

impl QueuePair {
    /// Identifies this queue pair in its completions.
    pub fn serial(&self) -> u32 {
        self.serial
    }

    /// The device's own number for it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// If so, its last completions hold receives that others need: [`disconnect`](Self::disconnect)
    /// it and take them in before it is dropped.
    pub fn shares_receives(&self) -> bool {
        self.shared.is_some()
    }

    /// Has all pending work end, with completions.
    pub fn disconnect(&mut self) {
        // SAFETY: the identifier is alive.
        unsafe { (self.endpoint.api().rdma_disconnect)(self.endpoint.id()) };
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// Asks for this many receives, and returns how many there will be: memory may allow fewer.
    /// New ones are posted before any Send staged after this, and a surplus goes as it is used.
    pub fn set_receives(&mut self, wanted: usize) -> usize {
        match self.shared {
            Some(_) => wanted.clamp(self.sizes.least_receives, self.sizes.receives),
            None => self.mailbox.set_receives(wanted),
        }
    }

    /// Gives back the send slots that a burst has left.
    pub fn trim(&mut self) {
        self.mailbox.trim();
    }

    /// Makes `range` of `buffer` usable for our own RDMA Reads or Writes.
    #[inline]
    pub fn register(
        &self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Registration> {
        assert!(matches!(access, Access::WriteFrom | Access::ReadInto));
        let flags = access.flags(self.domain.device().limits().is_iwarp);
        self.domain.register(buffer, range, flags, flags)
    }

    /// The oldest message that has arrived and not been released.
    #[inline]
    pub fn message(&self) -> Option<&[u8]> {
        self.mailbox.message()
    }

    /// Frees that message's slot. It is posted again before any Send staged after this.
    #[inline]
    pub fn release_message(&mut self) {
        self.mailbox.release_message();
    }

    /// If not, a completion will make it so.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.mailbox.can_send()
    }

    /// Stages a Send of a copy of `parts`, joined. It arrives after earlier RDMA Writes.
    ///
    /// # Panics
    /// Unless [`can_send`](Self::can_send), and the message fits [`Sizes::send_bytes`].
    #[inline]
    pub fn send(&mut self, parts: &[&[u8]]) {
        self.send_invalidating(parts, None);
    }

    /// Like [`send`](Self::send), and has the peer's device withdraw `key` as the message arrives.
    #[inline]
    pub fn send_invalidating(&mut self, parts: &[&[u8]], key: Option<u32>) {
        let opcode = if key.is_some() { ffi::IBV_WR_SEND_WITH_INV } else { ffi::IBV_WR_SEND };
        let (local, remote) =
            (self.mailbox.fill(parts), Remote { key: key.unwrap_or(0), address: 0 });
        self.unsignalled_sends += 1;
        let is_running_out =
            self.unsignalled_sends >= self.sizes.sends.div_ceil(2) || !self.can_send();
        self.stage(Work::new(opcode, local, remote), is_running_out);
    }

    /// Stages RDMA Writes from `buffer`, which comes back as [`Done::Written`].
    ///
    /// # Panics
    /// If there is no piece, or one lies outside the buffer.
    #[inline]
    pub fn write(
        &mut self,
        buffer: Buffer,
        registration: Registration,
        pieces: impl IntoIterator<Item = Piece>,
        release: Release,
    ) {
        let wants_signal = release == Release::Promptly || registration.is_own();
        self.transfer(ffi::IBV_WR_RDMA_WRITE, (registration, buffer), pieces, wants_signal);
    }

    /// Stages RDMA Reads into `buffer`, which comes back as [`Done::Read`].
    ///
    /// # Panics
    /// If there is no piece, or one lies outside the buffer.
    #[inline]
    pub fn read(
        &mut self,
        buffer: Buffer,
        registration: Registration,
        pieces: impl IntoIterator<Item = Piece>,
    ) {
        self.transfer(ffi::IBV_WR_RDMA_READ, (registration, buffer), pieces, true);
    }

    /// Stages an empty RDMA Write, which needs no key and which the peer's software never sees.
    /// It fails if the peer is dead, and otherwise releases what was to be released lazily.
    pub fn ping(&mut self) {
        let (local, remote) = Default::default();
        self.stage(Work::new(ffi::IBV_WR_RDMA_WRITE, local, remote), true);
    }

    /// Whether finished work may be holding buffers until some later completion.
    pub fn has_lazy_work(&self) -> bool {
        self.queue.has_unsignalled()
    }

    /// Whether everything staged is known to have reached the peer.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Takes in a completion, which is thereby used up. One of another queue pair is left alone.
    #[inline]
    pub fn complete(
        &mut self,
        completion: &mut Completion,
        mut done: impl FnMut(Done),
    ) -> Result<()> {
        if completion.shared_by() == Some(self.number) {
            return self.complete_shared(completion);
        } else if completion.serial() != self.serial {
            return Ok(());
        }
        let sequence = std::mem::take(&mut completion.0.wr_id) as u32;
        completion.outcome()?;
        if sequence == SEQUENCES {
            // SAFETY: only the device makes completions, and this one cannot be used again.
            unsafe { self.mailbox.arrive(completion.0.byte_len as usize) };
            return Ok(());
        }
        for work in self.queue.retire(sequence) {
            let is_send = work.is_send();
            if work.opcode == ffi::IBV_WR_LOCAL_INV {
                self.spare_windows.extend(Self::finish_revoking(&mut self.loans, &work));
            }
            match (work.opcode, work.memory) {
                // SAFETY: Sends are retired in order, and only once they have ended.
                _ if is_send => unsafe { self.mailbox.free_send() },
                (ffi::IBV_WR_RDMA_READ, Some((_, buffer))) => done(Done::Read(buffer)),
                (_, Some((_, buffer))) => done(Done::Written(buffer)),
                (_, None) => {}
            }
        }
        Ok(())
    }

    fn complete_shared(&mut self, completion: &mut Completion) -> Result<()> {
        let number = std::mem::take(&mut completion.0.wr_id) as u32;
        // SAFETY: only the device makes completions, and this one cannot be used again.
        let slot = self.shared.as_ref().and_then(|shared| unsafe { shared.claim(number) });
        let length = completion.outcome().map_or(0, |()| completion.0.byte_len as usize);
        if slot.is_some_and(|slot| !self.mailbox.arrive_in(slot, length)) {
            return Err(crate::Error::Failed("the peer sent more calls than it had credits"));
        }
        completion.outcome()
    }

    /// Ends the connection. The peer can then reach nothing, so every loan can be taken back.
    pub fn shut(&mut self) {
        if self.handle.take().is_some() {
            let (api, id) = (self.endpoint.api(), self.endpoint.id());
            // SAFETY: the identifier is alive, and the queue pair is not used again. Once it is
            // destroyed the device touches none of our memory.
            unsafe {
                (api.rdma_disconnect)(id);
                (api.rdma_destroy_qp)(id);
            }
        }
        self.loans.iter_mut().flatten().for_each(|lending| lending.window = None);
    }

    fn handle(&self) -> Result<*mut ffi::ibv_qp> {
        Ok(self.handle.ok_or(crate::Error::Failed("the connection has ended"))?.get())
    }

    fn transfer(
        &mut self,
        opcode: c_uint,
        memory: (Registration, Buffer),
        pieces: impl IntoIterator<Item = Piece>,
        wants_signal: bool,
    ) {
        let (lkey, start, bytes) = (memory.0.keys.local, memory.1.address(), memory.1.len());
        let work = |Piece { offset, length, remote }| {
            assert!(offset <= bytes && length as usize <= bytes - offset);
            let local = ibv_sge { addr: (start.expose_provenance() + offset) as u64, length, lkey };
            Work::new(opcode, local, remote)
        };
        // Should a piece panic, those already staged must not be left pointing at freed memory.
        let memory = std::mem::ManuallyDrop::new(memory);
        let mut pieces = pieces.into_iter().map(work);
        let mut last = pieces.next().expect("an operation has at least one piece");
        for next in pieces {
            self.stage(std::mem::replace(&mut last, next), false);
        }
        last.memory = Some(std::mem::ManuallyDrop::into_inner(memory));
        self.stage(last, wants_signal);
    }

    fn stage(&mut self, work: Work, wants_signal: bool) {
        // Soft-iWARP lends TCP the pages of unsignalled work from 4 KiB on, and TCP may still hold
        // them when later work completes (`use_sendpage` in siw_qp_tx.c). Signalled work is copied.
        let may_outlast = work.local.length >= 4096 && self.domain.device().limits().is_iwarp;
        if work.opcode == ffi::IBV_WR_RDMA_READ {
            self.queue.push_read(work, wants_signal);
        } else if self.queue.push(work, wants_signal || may_outlast) {
            self.unsignalled_sends = 0;
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.shut();
    }
}
