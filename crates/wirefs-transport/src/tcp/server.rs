//! One client's TCP connection, served on the loop that owns it.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};
use wirefs_sys::buffer::{PAGE_BYTES, Pool};
use wirefs_sys::sync::LocalMutex;

use super::inbox::{Event, Inbox, Target};
use super::outbox::{Outbox, Outgoing, Part};
use super::{Stream, TURNS_PER_POLL, tune, yield_now};
use crate::server::{
    Admission, Dispatcher, EventLoop, Message, Outlet, Payload, Reply, Sent, Served, Service,
};
use crate::tls::Acceptor;

/// Calls that may be suspended at once, when they have stalled or wait for signals.
const SUSPENDED_CALLS_LIMIT: usize = 1024;
/// Replies go out after this many, so that the client works while the rest are served.
const REPLIES_PER_SEND: usize = 16;
/// No further call is taken while this much waits to be sent.
const UNSENT_BYTES_LIMIT: usize = 128 << 10;

/// A connection that moves no byte for this long, in the middle of a record, is closed.
const STALL_LIMIT: Duration = Duration::from_secs(120);
/// The same while others wait for buffers; also how often stalls are looked for.
const STALL_LIMIT_WHEN_SHORT: Duration = Duration::from_secs(5);

impl Outgoing for Reply {
    fn head(&self) -> &[u8] {
        &self.head
    }

    fn payload(&self) -> Option<(usize, Part<'_>)> {
        let attachment = self.attachment.as_ref()?;
        let part = match &attachment.payload {
            Payload::Buffer(buffer) => Part::Bytes(buffer),
            Payload::Pages(pipe) => Part::Pages(pipe),
        };
        Some((attachment.position, part))
    }
}

/// What the connection's task shares with the workers.
struct Socket {
    stream: Stream,
    outbox: LocalMutex<Outbox<Reply>>,
}

impl Outlet for Socket {
    fn send(&self, reply: Reply) -> Sent {
        let Some(mut outbox) = self.outbox.try_lock().filter(|outbox| outbox.len() == 0) else {
            return Sent::No(reply);
        };
        outbox.push(reply);
        // The task will meet any error itself.
        let _ = outbox.send_once(&self.stream, drop);
        if outbox.len() == 0 { Sent::Wholly } else { Sent::InPart }
    }
}

/// Why no further call is being served.
enum Pause {
    NeedBytes,
    SendReplies,
    /// For a buffer, or for suspended calls to end.
    AwaitRoom,
}

struct Connection<S: Service> {
    socket: Arc<Socket>,
    dispatcher: Dispatcher<S>,
    pool: Pool,
    inbox: Inbox,
    /// Messages on their way to the outbox.
    ready: Vec<Reply>,
    /// Of those, and of what the outbox held when it was last seen.
    unsent_bytes: usize,
    timer: Pin<Box<Sleep>>,
    /// Since when the peer has moved no byte in the middle of a record, in either direction.
    waiting_since: Option<Instant>,
}

pub(super) async fn serve<S: Service>(
    socket: std::net::TcpStream,
    event_loop: Rc<EventLoop<S>>,
    mut admission: Admission,
    tls: Acceptor,
) -> io::Result<()> {
    let (socket, client) = (TcpStream::from_std(socket)?, admission.peer.address);
    tune(&socket)?;
    // Staging buffers are bounded by the connections, and stay out of the client's share.
    let staging = &event_loop.buffers.pool;
    let mut inbox = Inbox::new(staging.clone());
    let stream;
    (stream, admission.peer.security) =
        Stream::accept(socket, client, &tls, &mut inbox, staging).await?;
    let dispatcher = Dispatcher::new(&event_loop, admission, SUSPENDED_CALLS_LIMIT);
    let socket = Arc::new(Socket { stream, outbox: LocalMutex::new(Outbox::new()) });
    dispatcher.set_outlet(Arc::<Socket>::downgrade(&socket));
    let mut connection = Connection {
        socket,
        pool: dispatcher.pool().clone(),
        dispatcher,
        inbox,
        ready: Vec::new(),
        unsent_bytes: 0,
        timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
        waiting_since: None,
    };
    std::future::poll_fn(|cx| {
        let polled = connection.poll(cx);
        connection.inbox.rest();
        polled
    })
    .await
}

impl<S: Service> Connection<S> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        for _ in 0..TURNS_PER_POLL {
            self.collect(cx)?;
            let pause = loop {
                if let Break(pause) = self.serve_next(cx)? {
                    break pause;
                }
            };
            self.dispatcher.flush(cx);
            // Asked first: a worker that ends the last call may leave a part of its reply unsent.
            let has_drained = self.dispatcher.is_draining() && self.dispatcher.is_idle();
            if self.poll_send(cx)?.is_pending() {
                return self.poll_stall(cx);
            }
            match pause {
                _ if has_drained => return Poll::Ready(Ok(())),
                Pause::SendReplies => {}
                Pause::AwaitRoom => {
                    self.end_wait();
                    return Poll::Pending;
                }
                Pause::NeedBytes => match self.socket.stream.poll_receive(cx, &mut self.inbox)? {
                    Poll::Ready(()) => self.end_wait(),
                    Poll::Pending if self.inbox.holds_bytes() => return self.poll_stall(cx),
                    Poll::Pending => return Poll::Pending,
                },
            }
        }
        yield_now(cx)
    }

    /// Takes the replies of suspended calls, and callbacks while the client is reading.
    fn collect(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while let Poll::Ready((_, reply)) = self.dispatcher.poll_finished(cx) {
            self.queue(reply.ok_or_else(unanswerable)?);
        }
        while self.unsent_bytes < UNSENT_BYTES_LIMIT
            && let Some(callback) = self.dispatcher.next_callback()
        {
            let mut message = self.dispatcher.new_reply();
            message.encoder().bytes(&callback);
            self.queue(message);
        }
        Ok(())
    }

    fn queue(&mut self, message: Reply) {
        self.unsent_bytes += message.wire_bytes();
        self.ready.push(message);
    }

    fn serve_next(&mut self, cx: &mut Context<'_>) -> io::Result<ControlFlow<Pause>> {
        if self.ready.len() >= REPLIES_PER_SEND || self.unsent_bytes >= UNSENT_BYTES_LIMIT {
            return Ok(Break(Pause::SendReplies));
        }
        // A record that has its buffer is read to the end, since suspended calls may need that.
        let is_full = !self.inbox.is_placing() && self.dispatcher.is_full();
        if is_full || self.dispatcher.is_draining() {
            return Ok(Break(Pause::AwaitRoom));
        }
        let message = match self.inbox.next_event().map_err(io::Error::other)? {
            Event::NeedBytes => return Ok(Break(Pause::NeedBytes)),
            Event::Begun { prefix, most_bytes } => {
                let offset = S::payload_position(prefix).unwrap_or(0).wrapping_neg() % PAGE_BYTES;
                let granted = self.dispatcher.poll_buffer(cx, &self.pool, offset + most_bytes);
                let Poll::Ready(buffer) = granted else { return Ok(Break(Pause::AwaitRoom)) };
                self.inbox.place(Some(Target { range: 0..most_bytes, buffer, offset }));
                return Ok(Continue(()));
            }
            Event::Whole(record) => Message::Borrowed(record),
            Event::Placed { target: Some(Target { buffer, offset, .. }), length, .. } => {
                Message::Placed(buffer, offset..offset + length)
            }
            Event::Placed { target: None, .. } => unreachable!("every large call gets a target"),
        };
        if !self.dispatcher.take_callback_reply(message.bytes()) {
            match self.dispatcher.serve(message, 0) {
                Served::Reply(reply) => self.queue(reply),
                Served::Suspended => {}
                Served::Close => return Err(unanswerable()),
            }
        }
        Ok(Continue(()))
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Socket { stream, outbox } = &*self.socket;
        // A worker that is sending wakes this task if it leaves anything.
        let must_send = self.unsent_bytes > 0 || self.dispatcher.is_draining();
        let outbox = if must_send { Some(outbox.lock()) } else { outbox.try_lock() };
        let Some(mut outbox) = outbox else { return Poll::Ready(Ok(())) };
        self.ready.drain(..).for_each(|message| outbox.push(message));
        let before = outbox.unsent_bytes();
        let mut recycle = |reply| self.dispatcher.recycle(reply);
        // The kernel reports room only once much is free, which takes a slow reader long.
        if before > 0 && self.waiting_since.is_some() && self.timer.is_elapsed() {
            let _ = outbox.send_once(stream, &mut recycle);
        }
        let polled = outbox.poll_flush(stream, cx, recycle);
        self.unsent_bytes = outbox.unsent_bytes();
        if let Some(since) = self.waiting_since.take_if(|_| self.unsent_bytes < before) {
            self.dispatcher.counters().wire_ns.add_time(since.elapsed());
        }
        polled
    }

    fn end_wait(&mut self) {
        if let Some(since) = self.waiting_since.take() {
            self.dispatcher.counters().wire_ns.add_time(since.elapsed());
        }
    }

    /// Waits for the peer, and gives up on one that holds buffers and does nothing.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let now = Instant::now();
        let waited = now - *self.waiting_since.get_or_insert(now);
        let is_short = self.dispatcher.are_buffers_short();
        if waited >= if is_short { STALL_LIMIT_WHEN_SHORT } else { STALL_LIMIT } {
            return Poll::Ready(Err(io::Error::other("it stalled in the middle of a record")));
        }
        // A timer that will fire sooner is left alone.
        if self.timer.is_elapsed() {
            self.timer.as_mut().reset(now + STALL_LIMIT_WHEN_SHORT);
        }
        ready!(self.timer.as_mut().poll(cx));
        yield_now(cx)
    }
}

fn unanswerable() -> io::Error {
    io::Error::other("it sent a record that cannot be answered")
}
