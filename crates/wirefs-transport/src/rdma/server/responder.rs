//! The serving side of the protocol: takes calls, fetches their chunks, and answers each once.
//!
//! A call waits in its receive buffer until there is memory for it. That is the only
//! back-pressure, and the peer feels it through its credits.

use std::collections::VecDeque;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::ops::Range;
use std::task::{Context, Poll};
use std::time::Instant;

use wirefs_proto::rdma::{
    Body, Chunk, Header, Lists, Refusal, Unusable, encode_header, encode_refusal,
};
use wirefs_proto::rpc;
use wirefs_proto::xdr::Encoder;
use wirefs_sys::buffer::{Buffer, Pool};
use wirefs_verbs::{Access, Done, Piece};

use super::credits::Credits;
use super::fetch::Layout;
use super::placing::{Exchange, LAZY_BYTES, Outcome};
use crate::rdma::Pause;
use crate::rdma::link::Link;
use crate::rdma::sizing::CALLBACK_CREDITS;
use crate::server::{Dispatcher, Message, Reply, Served, Service};

/// Bulk data that one connection may have on the wire: over half a millisecond at 100 Gb/s.
const MOVING_BYTES_LIMIT: usize = 8 << 20;

type Flow = io::Result<ControlFlow<Pause>>;

/// A call whose RDMA Reads are under way.
struct Fetch {
    tag: usize,
    message: Range<usize>,
    since: Instant,
}

pub(in crate::rdma) struct Responder<S: Service> {
    dispatcher: Dispatcher<S>,
    fetch_pool: Pool,
    credits: Credits,
    /// The grant as the loop's counter has it.
    counted_credits: usize,
    /// Whether a reply may withdraw its call's key, which spares the client that round to its device.
    invalidates: bool,
    /// Indexed by tag.
    exchanges: Vec<Exchange>,
    free_tags: Vec<usize>,
    /// Reads complete in order, so the buffers in `fetched` are those of the first fetches.
    fetches: VecDeque<Fetch>,
    fetched: VecDeque<Buffer>,
    answers: VecDeque<(usize, Result<Reply, Refusal>)>,
    moving_bytes: usize,
    /// The buffer of the next call, while it cannot be registered.
    unregistered: Option<Buffer>,
    /// Callbacks that await their reply, and how many the client allows (RFC 8167 §4.1).
    callbacks_out: usize,
    callback_credits: usize,
    header: Vec<u8>,
    reads: Vec<Piece>,
}

impl<S: Service> Responder<S> {
    pub fn new(
        dispatcher: Dispatcher<S>,
        fetch_pool: Pool,
        link: &mut impl Link,
        first_credits: usize,
        invalidates: bool,
    ) -> Self {
        Self {
            dispatcher,
            fetch_pool,
            credits: Credits::new(first_credits, |wanted| link.set_receives(wanted)),
            counted_credits: 0,
            invalidates,
            exchanges: Vec::new(),
            free_tags: Vec::new(),
            fetches: VecDeque::new(),
            fetched: VecDeque::new(),
            answers: VecDeque::new(),
            moving_bytes: 0,
            unregistered: None,
            callbacks_out: 0,
            callback_credits: 1,
            header: Vec::new(),
            reads: Vec::new(),
        }
    }

    /// Whether a call has been taken and not yet answered.
    pub fn is_busy(&self) -> bool {
        self.free_tags.len() < self.exchanges.len()
    }

    /// Whether the server is stopping, and every call taken has been answered.
    pub fn has_drained(&self) -> bool {
        self.dispatcher.is_draining() && !self.is_busy()
    }

    pub fn review_credits(&mut self, is_scarce: bool) {
        self.credits.review(is_scarce);
    }

    pub fn take_done(&mut self, done: Done) {
        let (Done::Read(buffer) | Done::Written(buffer)) = &done;
        self.moving_bytes -= bulk_bytes(buffer);
        if let Done::Read(buffer) = done {
            self.fetched.push_back(buffer);
        }
    }

    /// Does all that can be done now. The caller flushes the link afterwards.
    pub fn advance(&mut self, cx: &mut Context<'_>, link: &mut impl Link) -> io::Result<Pause> {
        while let Poll::Ready((tag, reply)) = self.dispatcher.poll_finished(cx) {
            self.answers.push_back((tag, Ok(reply.ok_or_else(unanswerable)?)));
        }
        self.send_callbacks(link);
        let pause = loop {
            let flow = if !self.answers.is_empty() {
                self.send_answer(link)?
            } else if !self.fetched.is_empty() {
                self.serve_fetched()?
            } else {
                self.take_call(cx, link)?
            };
            if let Break(pause) = flow {
                break pause;
            }
        };
        self.send_callbacks(link);
        self.dispatcher.flush(cx);
        if self.counted_credits != self.credits.granted() {
            let counter = &self.dispatcher.counters().credits;
            counter.subtract(self.counted_credits as u64);
            self.counted_credits = self.credits.granted();
            counter.add(self.counted_credits as u64);
        }
        Ok(pause)
    }

    fn take_call<L: Link>(&mut self, cx: &mut Context<'_>, link: &mut L) -> Flow {
        let Some(message) = link.message() else { return Ok(Break(Pause::Event)) };
        match Header::decode(message) {
            // Only the RPC header tells the two directions apart (RFC 8167 §4.1).
            Ok(Header { credits, body: Body::Message { inline: Some(rpc), .. }, .. })
                if self.dispatcher.take_callback_reply(rpc) =>
            {
                self.callbacks_out = self.callbacks_out.saturating_sub(1);
                self.callback_credits = (credits as usize).clamp(1, CALLBACK_CREDITS);
            }
            Ok(Header { body: Body::Refused(_), .. }) => {
                self.callbacks_out = self.callbacks_out.saturating_sub(1);
            }
            _ if !self.has_room() => return Ok(Break(Pause::Event)),
            Ok(Header { xid, body: Body::Message { lists, inline }, .. }) => {
                let has_reads = lists.call.is_some() || lists.data.is_some_and(|d| d.1.bytes() > 0);
                if let Some(call) = inline.filter(|_| !has_reads) {
                    let tag = self.begin(xid, Some(&lists));
                    self.serve(tag, Message::Borrowed(call))?;
                } else if let Some(layout) = Layout::new(&lists, inline) {
                    let (mut buffer, key) = match self.buffer_for(cx, &layout, link)? {
                        Continue(registered) => registered,
                        Break(pause) => return Ok(Break(pause)),
                    };
                    layout.fill(&mut buffer, inline);
                    self.reads.extend(layout.reads(&lists));
                    let (tag, message) = (self.begin(xid, Some(&lists)), layout.message());
                    self.fetches.push_back(Fetch { tag, message, since: Instant::now() });
                    self.moving_bytes += bulk_bytes(&buffer);
                    link.read(buffer, key, self.reads.drain(..));
                } else {
                    self.refuse(xid, Refusal::Chunks);
                }
            }
            Err(Unusable::Refuse { xid, refusal }) => self.refuse(xid, refusal),
            Err(Unusable::Discard) => {}
        }
        // The receive is posted again before the reply can go out (RFC 8166 §3.3.1).
        link.release_message();
        self.credits.note_call(|wanted| link.set_receives(wanted));
        Ok(Continue(()))
    }

    fn has_room(&mut self) -> bool {
        let is_short = self.moving_bytes > 0 && !self.dispatcher.pool().has_room();
        self.exchanges.len() - self.free_tags.len() < self.credits.honoured()
            && self.moving_bytes < MOVING_BYTES_LIMIT
            && !(is_short || self.dispatcher.is_full() || self.dispatcher.is_draining())
    }

    fn buffer_for<L: Link>(
        &mut self,
        cx: &mut Context<'_>,
        layout: &Layout,
        link: &L,
    ) -> io::Result<ControlFlow<Pause, (Buffer, L::Registration)>> {
        let buffer = match self.unregistered.take() {
            Some(buffer) => Poll::Ready(buffer),
            None => self.dispatcher.poll_buffer(cx, &self.fetch_pool, layout.message().end),
        };
        let Poll::Ready(buffer) = buffer else { return Ok(Break(Pause::Event)) };
        let Some(key) = link.register(&buffer, layout.message(), Access::ReadInto)? else {
            self.unregistered = Some(buffer);
            return Ok(Break(Pause::Memory));
        };
        Ok(Continue((buffer, key)))
    }

    /// Each goes inline, with no chunks (RFC 8167 §5.3).
    fn send_callbacks(&mut self, link: &mut impl Link) {
        while self.callbacks_out < self.callback_credits
            && link.can_send()
            && let Some(call) = self.dispatcher.next_callback()
        {
            let (xid, wanted) = (rpc::xid(&call).unwrap_or(0), CALLBACK_CREDITS as u32);
            self.header.clear();
            encode_header(
                &mut Encoder::new(&mut self.header),
                xid,
                wanted,
                &Lists::default(),
                true,
            );
            link.send(&[&self.header, &call]);
            self.callbacks_out += 1;
        }
    }

    fn begin(&mut self, xid: u32, lists: Option<&Lists<Chunk<'_>>>) -> usize {
        let tag = self.free_tags.pop().unwrap_or_else(|| {
            self.exchanges.push(Exchange::default());
            self.exchanges.len() - 1
        });
        self.exchanges[tag].begin(xid, lists, self.invalidates);
        tag
    }

    fn refuse(&mut self, xid: u32, refusal: Refusal) {
        let tag = self.begin(xid, None);
        self.answers.push_back((tag, Err(refusal)));
    }

    fn serve_fetched(&mut self) -> Flow {
        if let Some((buffer, fetch)) = self.fetched.pop_front().zip(self.fetches.pop_front()) {
            let Fetch { tag, message, since } = fetch;
            self.dispatcher.counters().wire_ns.add_time(since.elapsed());
            if rpc::xid(&buffer[message.clone()]) == Some(self.exchanges[tag].xid) {
                self.serve(tag, Message::Placed(buffer, message))?;
            } else {
                self.answers.push_back((tag, Err(Refusal::Chunks)));
            }
        }
        Ok(Continue(()))
    }

    fn serve(&mut self, tag: usize, message: Message<'_>) -> io::Result<()> {
        match self.dispatcher.serve(message, tag) {
            Served::Reply(reply) => self.answers.push_back((tag, Ok(reply))),
            Served::Suspended => {}
            // Silence would leak the call's credit (RFC 8166 §4.5.4).
            Served::Close => return Err(unanswerable()),
        }
        Ok(())
    }

    fn send_answer(&mut self, link: &mut impl Link) -> Flow {
        let Some((tag, answer)) = self.answers.front_mut().filter(|_| link.can_send()) else {
            return Ok(Break(Pause::Event));
        };
        let (exchange, credits, header) =
            (&mut self.exchanges[*tag], self.credits.granted() as u32, &mut self.header);
        let outcome = match answer {
            Ok(reply) => exchange.send(link, reply, credits, header, self.dispatcher.pool())?,
            Err(refusal) => Outcome::Refused(*refusal),
        };
        match outcome {
            Outcome::NeedsMemory => return Ok(Break(Pause::Memory)),
            Outcome::Sent(0) => {}
            Outcome::Sent(bytes) => {
                self.moving_bytes += bytes;
                // The wire starts on this reply while the next one is read.
                link.flush()?;
            }
            Outcome::Refused(refusal) => {
                header.clear();
                encode_refusal(&mut Encoder::new(header), exchange.xid, credits, refusal);
                link.send(&[header]);
            }
        }
        self.free_tags.push(*tag);
        self.credits.note_reply(|wanted| link.set_receives(wanted));
        if let Some((_, Ok(reply))) = self.answers.pop_front() {
            self.dispatcher.recycle(reply);
        }
        Ok(Continue(()))
    }
}

impl<S: Service> Drop for Responder<S> {
    fn drop(&mut self) {
        self.dispatcher.counters().credits.subtract(self.counted_credits as u64);
    }
}

/// What `buffer` counts as on the wire. Small ones may be held long, so nothing waits for them.
fn bulk_bytes(buffer: &Buffer) -> usize {
    if buffer.len() > LAZY_BYTES { buffer.len() } else { 0 }
}

fn unanswerable() -> io::Error {
    io::Error::other("it sent a message that cannot be answered")
}
