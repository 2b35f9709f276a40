//! One connection's way to the service, whichever transport carries it.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use wirefs_sys::Patience;
use wirefs_sys::buffer::{Buffer, Pool};

use super::event_loop::EventLoop;
use super::listen::Ticket;
use super::workers::{Finished, Job, Mailbox};
use super::{Call, LoopCounters, Peer, Reply, Service, Step, Wait};

/// Calls of one connection that may wait for workers at once.
const PARKED_CALLS_LIMIT: usize = 128;
/// The bytes of those that wait long, which run side by side.
const LONG_BYTES_LIMIT: usize = 16 << 20;
/// Brief ones run in turn, so a deeper queue only pushes their data out of the CPU's cache.
const BRIEF_BYTES_LIMIT: usize = 2 << 20;
const SPARE_REPLIES_LIMIT: usize = 1024;

pub(crate) enum Message<'a> {
    /// In the transport's own buffer, and copied if the call parks.
    Borrowed(&'a [u8]),
    Placed(Buffer, Range<usize>),
}

pub(crate) enum Served {
    Reply(Reply),
    /// The reply will come from [`Lane::poll_finished`].
    Parked,
    Close,
}

pub(crate) struct Lane<S: Service> {
    event_loop: Rc<EventLoop<S>>,
    ticket: Ticket,
    mailbox: Arc<Mailbox<S>>,
    /// Parked as brief since the last flush.
    batch: VecDeque<Job<S>>,
    finished: VecDeque<Finished>,
    parked_calls: usize,
    /// By [`Wait`].
    parked_bytes: [usize; 2],
}

impl<S: Service> Lane<S> {
    pub fn new(event_loop: &Rc<EventLoop<S>>, ticket: Ticket) -> Self {
        let mailbox = Arc::new(Mailbox::new(ticket.peer));
        event_loop.mailboxes.borrow_mut().insert(ticket.peer.connection, mailbox.clone());
        Self {
            event_loop: event_loop.clone(),
            ticket,
            mailbox,
            batch: VecDeque::new(),
            finished: VecDeque::new(),
            parked_calls: 0,
            parked_bytes: [0; 2],
        }
    }

    pub fn peer(&self) -> &Peer {
        &self.ticket.peer
    }

    pub fn pool(&self) -> &Pool {
        &self.event_loop.pool
    }

    pub fn counters(&self) -> &LoopCounters {
        &self.event_loop.counters
    }

    pub fn parked(&self) -> usize {
        self.parked_calls
    }

    /// Whether the next call has to wait until a parked one has finished.
    pub fn is_full(&self) -> bool {
        self.parked_calls >= PARKED_CALLS_LIMIT
            || self.parked_bytes[Wait::Long as usize] >= LONG_BYTES_LIMIT
            || self.parked_bytes[Wait::Brief as usize] >= BRIEF_BYTES_LIMIT
            || (self.parked_calls > 0 && self.pool().budget().is_spent())
    }

    /// Whether the server is stopping: take no new call, answer the rest, and drop the lane.
    /// The task that last polled [`poll_finished`](Self::poll_finished) is woken for this.
    pub fn is_draining(&self) -> bool {
        self.event_loop.is_draining.get()
    }

    pub fn new_reply(&self) -> Reply {
        let (spare, transport) =
            (self.event_loop.spare_replies.borrow_mut().pop(), self.peer().transport);
        let mut reply = spare.unwrap_or_else(|| Reply::new(self.pool().clone(), transport));
        reply.transport = transport;
        reply
    }

    /// Takes back a reply that has been sent.
    pub fn recycle(&self, mut reply: Reply) {
        reply.clear();
        let mut spare_replies = self.event_loop.spare_replies.borrow_mut();
        if spare_replies.len() < SPARE_REPLIES_LIMIT {
            spare_replies.push(reply);
        }
    }

    /// Runs one call. If it parks, `tag` comes back with its reply.
    pub fn serve(&mut self, message: Message<'_>, mut reply: Reply, tag: usize) -> Served {
        let event_loop = &self.event_loop;
        event_loop.note_work();
        event_loop.counters.calls.add(1);
        let bytes = match &message {
            Message::Borrowed(bytes) => bytes,
            Message::Placed(buffer, range) => &buffer[range.clone()],
        };
        let (call, mut progress) =
            (Call { message: bytes, peer: self.peer() }, S::Progress::default());
        let mut local = event_loop.local.borrow_mut();
        let wait = match event_loop.service.serve(
            &mut local,
            &call,
            &mut reply,
            &mut progress,
            Patience::Inline,
        ) {
            Step::Reply => return Served::Reply(reply),
            Step::Close => return Served::Close,
            Step::Park(wait) => wait,
        };
        let (buffer, range) = match message {
            Message::Placed(buffer, range) => (buffer, range),
            Message::Borrowed(bytes) => {
                // `is_full` bounds the overdraft to one small call for each connection.
                let mut buffer = self.pool().take_anyway(bytes.len());
                buffer.copy_from_slice(bytes);
                (buffer, 0..bytes.len())
            }
        };
        self.parked_calls += 1;
        self.parked_bytes[wait as usize] += buffer.len();
        event_loop.counters.parked_calls.add(1);
        let job =
            Job { buffer, range, reply, progress, tag, parked_as: wait, parked_at: Instant::now() };
        match wait {
            Wait::Brief => self.batch.push_back(job),
            Wait::Long => event_loop.workers.submit_long(&self.mailbox, job),
        }
        Served::Parked
    }

    /// Hands brief calls to a worker. Call this after each run of [`serve`](Self::serve).
    pub fn flush(&mut self) {
        self.event_loop.publish_costs();
        if !self.batch.is_empty() {
            self.event_loop.workers.submit_brief(&self.mailbox, &mut self.batch);
        }
    }

    /// The tag and the reply of a parked call. No reply means that the connection must close.
    pub fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<(usize, Option<Reply>)> {
        if self.finished.is_empty() {
            self.mailbox.collect(&mut self.finished, cx.waker());
        }
        let Some(finished) = self.finished.pop_front() else { return Poll::Pending };
        self.event_loop.note_work();
        self.parked_calls -= 1;
        self.parked_bytes[finished.parked_as as usize] -= finished.call_bytes;
        Poll::Ready((finished.tag, finished.reply))
    }
}

impl<S: Service> Drop for Lane<S> {
    fn drop(&mut self) {
        self.mailbox.is_closed.store(true, Relaxed);
        // A parked call may hold a session's slot, and then runs although nobody gets its reply.
        self.flush();
        self.event_loop.mailboxes.borrow_mut().remove(&self.ticket.peer.connection);
        self.event_loop.lane_closed.notify_one();
        self.event_loop.note_work();
    }
}
