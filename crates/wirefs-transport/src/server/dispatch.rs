//! Hands one connection's calls to the service, whichever transport carries them, and says when
//! the connection has to stop taking more.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Weak;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep};
use wirefs_proto::rpc;
use wirefs_sys::Patience;
use wirefs_sys::buffer::{Buffer, Pool};

use super::admission::Admission;
use super::counters::LoopCounters;
use super::event_loop::{EventLoop, STALL_CHECK};
use super::job::{Job, Weight};
use super::mailbox::{BackChannel, Finished, Kind, Mailbox, Outlet, Peer};
use super::reply::Reply;
use super::service::{Call, Service, Step};
use crate::{Transport, TransportSecurity};

/// The window: while this many calls are suspended and they keep ending, no more are read.
const WINDOW_CALLS: usize = 128;
/// Or this many bytes of calls that run side by side.
const WINDOW_LONG_BYTES: usize = 32 << 20;
/// Brief ones run in turn, so a deeper queue only pushes their data out of the CPU's cache.
const WINDOW_BRIEF_BYTES: usize = 2 << 20;
const SPARE_REPLIES_LIMIT: usize = 1024;

pub(crate) enum Message<'a> {
    /// In the transport's own buffer, and copied if the call suspends.
    Borrowed(&'a [u8]),
    Placed(Buffer, Range<usize>),
}

impl Message<'_> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Placed(buffer, range) => &buffer[range.clone()],
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each call an allocation")]
pub(crate) enum Served {
    Reply(Reply),
    /// The reply will come from [`Dispatcher::poll_finished`], or go out by the outlet.
    Suspended,
    Close,
}

pub(crate) struct Dispatcher<S: Service> {
    event_loop: Rc<EventLoop<S>>,
    _admission: Admission,
    channel: BackChannel,
    /// The client's share of the loop's buffers.
    pool: Pool,
    finished: VecDeque<Finished>,
    has_callbacks: bool,
    /// Set when a full window has stopped moving, so that a renewal or a call for another export
    /// does not wait behind stalled ones. The hard limits still hold.
    is_window_lifted: bool,
    has_moved: bool,
    was_full: bool,
    /// An export that had more than its share when a call of ours last queued for it.
    crowded_export: Option<u64>,
    stall_check: Option<Pin<Box<Sleep>>>,
    /// The buffer that the next call has queued for.
    granted: Option<oneshot::Receiver<Buffer>>,
}

impl<S: Service> Dispatcher<S> {
    /// No more than `call_limit` calls are suspended at once, whatever they wait for.
    pub fn new(event_loop: &Rc<EventLoop<S>>, admission: Admission, call_limit: usize) -> Self {
        let (peer, channel) = (admission.peer, BackChannel::new(admission.peer, call_limit));
        event_loop.connections.borrow_mut().insert(peer.connection, channel.clone());
        Self {
            event_loop: event_loop.clone(),
            _admission: admission,
            channel,
            pool: event_loop.buffers.share_of(peer.address.ip()),
            finished: VecDeque::new(),
            has_callbacks: false,
            is_window_lifted: false,
            has_moved: false,
            was_full: false,
            crowded_export: None,
            stall_check: None,
            granted: None,
        }
    }

    pub fn set_outlet(&self, outlet: Weak<dyn Outlet>) {
        let _ = self.mailbox().outlet.set(outlet);
    }

    pub fn peer(&self) -> &Peer {
        self.channel.peer()
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn counters(&self) -> &LoopCounters {
        &self.event_loop.counters
    }

    /// Whether anyone on this loop waits for a buffer.
    pub fn are_buffers_short(&self) -> bool {
        self.event_loop.buffers.are_short()
    }

    /// Whether the server is stopping: take no new call, answer the rest, and drop this.
    pub fn is_draining(&self) -> bool {
        self.event_loop.is_draining()
    }

    /// Whether no reply is still to come from [`poll_finished`](Self::poll_finished). If one is,
    /// the task is woken when that may have changed.
    pub fn is_idle(&self) -> bool {
        self.mailbox().awaits_backlog.store(true, SeqCst);
        self.suspended_calls() == 0 && self.finished.is_empty() && !self.mailbox().has_finished()
    }

    /// Whether the next call has to wait. If so, the task is woken when that may have changed,
    /// provided that it calls [`flush`](Self::flush).
    #[inline]
    pub fn is_full(&mut self) -> bool {
        if self.mailbox().backlog.active_calls() == 0 {
            (self.is_window_lifted, self.crowded_export) = (false, None);
            return false;
        }
        // The next call has been let in, and a buffer that is granted to it must not lie idle.
        if self.granted.is_some() {
            return false;
        }
        self.is_window_lifted &= self.is_window_full();
        let is_full = self.is_at_limit() || (!self.is_window_lifted && self.is_window_full());
        self.was_full |= is_full;
        is_full
    }

    fn is_window_full(&self) -> bool {
        let backlog = &self.mailbox().backlog;
        backlog.active_calls() >= WINDOW_CALLS
            || backlog.bytes(Kind::Long) >= WINDOW_LONG_BYTES
            || backlog.bytes(Kind::Brief) >= WINDOW_BRIEF_BYTES
    }

    fn is_at_limit(&mut self) -> bool {
        let event_loop = &self.event_loop;
        self.crowded_export
            .take_if(|id| event_loop.workers.bytes_of(*id) <= event_loop.export_share_bytes());
        self.crowded_export.is_some()
            || self.suspended_calls() >= self.mailbox().call_limit
            || !self.pool.has_room()
    }

    fn suspended_calls(&self) -> usize {
        let backlog = &self.mailbox().backlog;
        backlog.active_calls() + backlog.calls(Kind::Passive)
    }

    /// A buffer of `pool` for the next call. Ask for the same until it comes.
    pub fn poll_buffer(&mut self, cx: &mut Context<'_>, pool: &Pool, bytes: usize) -> Poll<Buffer> {
        if self.granted.is_none()
            && let Some(buffer) = pool.take(bytes)
        {
            return Poll::Ready(buffer);
        }
        let granted =
            self.granted.get_or_insert_with(|| self.event_loop.buffers.wait_for(pool, bytes));
        let Poll::Ready(buffer) = Pin::new(granted).poll(cx) else { return Poll::Pending };
        self.granted = None;
        buffer.map_or(Poll::Pending, Poll::Ready)
    }

    pub fn new_reply(&self) -> Reply {
        let (event_loop, transport) = (&self.event_loop, self.peer().transport);
        let mut reply = event_loop.spare_replies.borrow_mut().pop().unwrap_or_else(|| {
            let mut reply = Reply::new(self.pool.clone(), transport);
            reply.pipes = Some(event_loop.pipes.clone());
            reply.has_ring = event_loop.disk.is_some();
            reply
        });
        reply.may_splice =
            transport == Transport::Tcp && self.peer().security == TransportSecurity::None;
        if !reply.pool.is_same(&self.pool) {
            reply.pool = self.pool.clone();
        }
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

    /// Gives `message` to the service if it is the reply to a callback, and says whether it was.
    #[inline]
    pub fn take_callback_reply(&self, message: &[u8]) -> bool {
        let is_reply = rpc::is_reply(message);
        if is_reply {
            self.event_loop.service.callback_replied(self.peer(), message);
        }
        is_reply
    }

    /// Runs one call. If it suspends, `tag` comes back with its reply.
    pub fn serve(&mut self, message: Message<'_>, tag: usize) -> Served {
        let (event_loop, mut reply) = (&self.event_loop, self.new_reply());
        event_loop.note_work();
        event_loop.counters.calls.add(1);
        let bytes = message.bytes();
        reply.begin_run(bytes);
        let (call, mut progress) = (Call::new(bytes, &self.channel), S::Progress::default());
        let step = event_loop.service.serve(
            &mut event_loop.local.borrow_mut(),
            &call,
            &mut reply,
            &mut progress,
            Patience::Inline,
        );
        let wait = match step {
            Step::Reply => return Served::Reply(reply),
            Step::Close => return Served::Close,
            Step::Suspend(wait) => wait,
        };
        let (buffer, message) = match message {
            Message::Placed(buffer, range) => (buffer, range),
            Message::Borrowed(bytes) => {
                // `is_full` bounds the overdraft.
                let mut buffer = self.pool.take_anyway(bytes.len());
                buffer.copy_from_slice(bytes);
                (buffer, 0..bytes.len())
            }
        };
        let (buffer, weight) = (Some(buffer), Weight::new(self.channel.clone()));
        let queued_at = Instant::now();
        let job =
            Job { buffer, message, reply, progress, tag, weight, queued_at, may_be_shed: true };
        self.crowded_export = event_loop.suspend(job, wait).or(self.crowded_export);
        Served::Suspended
    }

    /// Starts what calls have suspended for, and watches for a stall. Call this after each run of
    /// [`serve`](Self::serve).
    pub fn flush(&mut self, cx: &mut Context<'_>) {
        self.event_loop.flush();
        let is_full = self.is_full();
        self.mailbox().awaits_backlog.store(is_full || self.is_draining(), SeqCst);
        // A call that ended since the transport last asked may have woken nobody.
        if std::mem::take(&mut self.was_full) && !(is_full && self.is_full()) {
            cx.waker().wake_by_ref();
        }
        self.was_full = false;
        // With several calls, the reply to a brief one may be left waiting behind one that stalls.
        if !is_full && self.mailbox().backlog.calls(Kind::Brief) < 2 {
            self.has_moved = true;
            return;
        }
        let timer = self.stall_check.get_or_insert_with(|| Box::pin(sleep(STALL_CHECK)));
        if timer.as_mut().poll(cx).is_pending() {
            return;
        }
        timer.as_mut().reset(tokio::time::Instant::now() + STALL_CHECK);
        self.is_window_lifted |= !std::mem::take(&mut self.has_moved);
        if is_full && self.is_at_limit() {
            self.event_loop.shed_stalled(Some(self.peer().connection));
        }
        cx.waker().wake_by_ref();
    }

    /// The tag and the reply of a suspended call. No reply means that the connection must close.
    /// The task is woken for these, for callbacks, and when the server starts to drain.
    pub fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<Finished> {
        if self.finished.is_empty() {
            self.has_callbacks = self.channel.0.collect(&mut self.finished, cx.waker());
        }
        let Some(finished) = self.finished.pop_front() else { return Poll::Pending };
        self.event_loop.note_work();
        self.has_moved = true;
        Poll::Ready(finished)
    }

    /// The next call to the client, of those that [`poll_finished`](Self::poll_finished) has seen.
    #[inline]
    pub fn next_callback(&mut self) -> Option<Vec<u8>> {
        let callback = self.has_callbacks.then(|| self.channel.take_queued()).flatten();
        self.has_callbacks = callback.is_some();
        callback
    }

    fn mailbox(&self) -> &Mailbox {
        &self.channel.0
    }
}

impl<S: Service> Drop for Dispatcher<S> {
    fn drop(&mut self) {
        self.mailbox().close();
        let event_loop = &self.event_loop;
        // A suspended call may hold a session's slot, and then runs although nobody gets its reply.
        event_loop.flush();
        event_loop.connections.borrow_mut().remove(&self.peer().connection);
        event_loop.service.connection_closed(self.peer());
        event_loop.connection_closed.notify_one();
        event_loop.note_work();
    }
}
