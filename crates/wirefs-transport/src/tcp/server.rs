//! One client's TCP connection, served on the loop that owns it.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};
use wirefs_sys::buffer::PAGE_BYTES;

use super::inbox::{Event, Inbox, Target};
use super::outbox::{Outbox, Outgoing, Part};
use super::{TURNS_PER_POLL, poll_receive, tune, yield_now};
use crate::server::{Lane, Message, Payload, Reply, Served, Service};

/// Replies go out after this many, so that the client works while the rest are served.
const REPLIES_PER_SEND: usize = 16;
/// No further call is taken while this much waits to be sent.
const QUEUED_BYTES_LIMIT: usize = 128 << 10;

/// A connection that holds part of a record for this long is closed.
const STALL_LIMIT: Duration = Duration::from_secs(120);
/// The same while others wait for buffers; also how often stalls are looked for.
const STALL_LIMIT_WHEN_SHORT: Duration = Duration::from_secs(5);
const BUFFER_RETRY: Duration = Duration::from_millis(2);

impl Outgoing for Reply {
    fn head(&self) -> &[u8] {
        &self.head
    }

    fn payload(&self) -> Option<(usize, Part<'_>)> {
        let attachment = self.attachment.as_ref()?;
        let part = match &attachment.payload {
            Payload::Buffer(buffer) => Part::Bytes(buffer),
            Payload::File { file, offset, length } => {
                Part::File { file: file.as_fd(), offset: *offset, length: *length }
            }
        };
        Some((attachment.position, part))
    }
}

/// Why no further call is being served.
enum Pause {
    NeedBytes,
    NeedBuffer,
    SendReplies,
    AwaitWorkers,
}

struct Connection<S: Service> {
    stream: TcpStream,
    lane: Lane<S>,
    inbox: Inbox,
    outbox: Outbox<Reply>,
    timer: Pin<Box<Sleep>>,
    /// Since when the peer has kept us waiting in the middle of a record, in either direction.
    waiting_since: Option<Instant>,
}

pub(crate) async fn serve<S: Service>(
    stream: std::net::TcpStream,
    lane: Lane<S>,
) -> io::Result<()> {
    let stream = TcpStream::from_std(stream)?;
    tune(&stream)?;
    let mut connection = Connection {
        stream,
        inbox: Inbox::new(lane.pool().clone()),
        lane,
        outbox: Outbox::new(),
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
            while let Poll::Ready((_, reply)) = self.lane.poll_finished(cx) {
                self.outbox.push(reply.ok_or_else(unanswerable)?);
            }
            let pause = loop {
                if let Break(pause) = self.serve_next()? {
                    break pause;
                }
            };
            self.lane.flush();
            if self.poll_send(cx)?.is_pending() {
                return self.poll_stall(cx);
            }
            match pause {
                Pause::SendReplies => {}
                Pause::AwaitWorkers if self.lane.parked() == 0 => return Poll::Ready(Ok(())),
                Pause::AwaitWorkers => return Poll::Pending,
                Pause::NeedBuffer => ready!(self.poll_timer(cx, Instant::now() + BUFFER_RETRY)),
                Pause::NeedBytes => match poll_receive(&self.stream, cx, &mut self.inbox)? {
                    Poll::Ready(()) => {}
                    Poll::Pending if self.inbox.holds_bytes() => return self.poll_stall(cx),
                    Poll::Pending => return Poll::Pending,
                },
            }
        }
        yield_now(cx)
    }

    fn serve_next(&mut self) -> io::Result<ControlFlow<Pause>> {
        if self.outbox.len() >= REPLIES_PER_SEND || self.outbox.queued_bytes() >= QUEUED_BYTES_LIMIT
        {
            return Ok(Break(Pause::SendReplies));
        }
        if self.lane.is_full() || self.lane.is_draining() {
            return Ok(Break(Pause::AwaitWorkers));
        }
        let message = match self.inbox.next_event().map_err(io::Error::other)? {
            Event::NeedBytes => return Ok(Break(Pause::NeedBytes)),
            Event::Begun { prefix, most_bytes } => {
                let offset = S::payload_position(prefix).unwrap_or(0).wrapping_neg() % PAGE_BYTES;
                let Some(buffer) = self.lane.pool().take(offset + most_bytes) else {
                    return Ok(Break(Pause::NeedBuffer));
                };
                self.inbox.place(Some(Target { range: 0..most_bytes, buffer, offset }));
                return Ok(Continue(()));
            }
            Event::Whole(record) => Message::Borrowed(record),
            Event::Placed { target: Some(Target { buffer, offset, .. }), length, .. } => {
                Message::Placed(buffer, offset..offset + length)
            }
            Event::Placed { target: None, .. } => unreachable!("every large call gets a target"),
        };
        match self.lane.serve(message, self.lane.new_reply(), 0) {
            Served::Reply(reply) => self.outbox.push(reply),
            Served::Parked => {}
            Served::Close => return Err(unanswerable()),
        }
        // While replies are stuck, only sending one is progress.
        if self.outbox.len() <= 1 {
            self.end_wait();
        }
        Ok(Continue(()))
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let queued = self.outbox.len();
        let polled = self.outbox.poll_flush(&self.stream, cx, |reply| self.lane.recycle(reply));
        if self.outbox.len() < queued {
            self.end_wait();
        }
        polled
    }

    fn end_wait(&mut self) {
        if let Some(since) = self.waiting_since.take() {
            self.lane.counters().wire_ns.add_time(since.elapsed());
        }
    }

    /// Waits for the peer, and gives up on one that holds buffers for too long.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let now = Instant::now();
        let waited = now - *self.waiting_since.get_or_insert(now);
        let is_short = self.lane.pool().budget().is_spent();
        if waited >= if is_short { STALL_LIMIT_WHEN_SHORT } else { STALL_LIMIT } {
            return Poll::Ready(Err(io::Error::other("it stalled in the middle of a record")));
        }
        ready!(self.poll_timer(cx, now + STALL_LIMIT_WHEN_SHORT));
        yield_now(cx)
    }

    /// Has the task woken by `deadline`. A timer that will fire sooner is left alone.
    fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        if self.timer.is_elapsed() || deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
        self.timer.as_mut().poll(cx)
    }
}

fn unanswerable() -> io::Error {
    io::Error::other("it sent a record that cannot be answered")
}
