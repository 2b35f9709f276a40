//! The responder and the requester on software links: against each other, and each against
//! messages that the test writes as Linux would, or garbles.

mod both_ends;
mod raw_client;
mod raw_server;
mod soft;

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};
use std::{io, thread};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::Patience;
use wirefs_sys::buffer::{Budget, PAGE_BYTES, Pool};
use wirefs_verbs::Sizes;

use super::link::Link;
use super::server::Responder;
use super::sizing::CALLBACK_CREDITS;
use crate::client::{Data, Request, Sink};
use crate::server::{
    Arrival, Call, Dispatcher, Placement, Reply, Server, Service, Settings, Step, Wait,
};
use soft::{Fabric, SoftLink};

/// Flags of a call to [`Echo`].
const PARKS: u32 = 4;
const IN_STREAM: u32 = 2;
/// In calls and replies alike, data follows the XID, one word and its length.
const DATA_POSITION: usize = 12;

/// Returns a call's data, and then the bytes that followed the data.
struct Echo;

impl Service for Echo {
    type Local = ();
    type Progress = ();

    fn local(&self) {}

    fn payload_position(_: &[u8]) -> Option<usize> {
        Some(DATA_POSITION)
    }

    fn serve(
        &self,
        (): &mut (),
        call: &Call,
        reply: &mut Reply,
        (): &mut (),
        patience: Patience,
    ) -> Step {
        let mut decoder = Decoder::new(call.message);
        let (Ok(xid), Ok(flags), Ok(data)) = (decoder.u32(), decoder.u32(), decoder.get::<&[u8]>())
        else {
            return Step::Close;
        };
        if flags & PARKS != 0 && patience == Patience::Inline {
            return Step::Suspend(Wait::Worker { export: 0, brief: false });
        }
        if data.len() > 16 << 10 && decoder.rest().len() < 64 {
            assert_eq!(data.as_ptr().addr() % PAGE_BYTES, 0, "bulk data is misaligned");
        }
        let placement =
            if flags & IN_STREAM == 0 { Placement::Direct } else { Placement::InStream };
        reply.encoder().u32(xid).u32(1).u32(data.len() as u32);
        reply.room(data.len()).copy_from_slice(data);
        reply.attach_room(data.len(), placement);
        reply.encoder().bytes(decoder.rest());
        Step::Reply
    }
}

fn pattern(seed: u32, length: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|index| (seed * 31 + index) as u8 | 1).collect();
    period.repeat(length.div_ceil(period.len()))[..length].to_vec()
}

/// A message of [`Echo`]'s without its data. The word of a reply is 1.
fn head(xid: u32, word: u32, data_bytes: usize, trailer_bytes: usize) -> Vec<u8> {
    let mut head = Vec::new();
    Encoder::new(&mut head)
        .u32(xid)
        .u32(word)
        .u32(data_bytes as u32)
        .bytes(&pattern(7, trailer_bytes));
    head
}

fn request(pool: &Pool, xid: u32, flags: u32, data_bytes: usize, trailer_bytes: usize) -> Request {
    // Not at the start of its buffer, so that offsets are tested.
    let (mut buffer, range) = (pool.take_anyway(data_bytes + 5), 5..data_bytes + 5);
    buffer[range.clone()].copy_from_slice(&pattern(xid, data_bytes));
    let head = head(xid, flags, data_bytes, trailer_bytes);
    let in_stream = if flags & IN_STREAM == 0 { 0 } else { data_bytes.next_multiple_of(4) };
    Request {
        most_reply_bytes: head.len() + in_stream,
        head,
        data: Some(Data { position: DATA_POSITION, buffer: Arc::new(buffer), range }),
        sink: Some(Sink { buffer: pool.take_anyway(data_bytes), locate: |_| Some(DATA_POSITION) }),
    }
}

fn sizes(receives: usize, inline_bytes: usize) -> Sizes {
    let (sends, send_queue) = (receives.div_ceil(2), receives);
    Sizes {
        least_receives: receives,
        receives,
        receive_bytes: inline_bytes,
        sends,
        send_bytes: inline_bytes,
        send_queue,
    }
}

fn unlimited_pool() -> Pool {
    Pool::new(Budget::new(usize::MAX))
}

fn context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

struct Dice(TestRng);

impl Dice {
    fn new(seed: u8) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }
}

/// A responder and its link.
struct Serving {
    responder: Responder<Echo>,
    link: SoftLink,
}

impl Serving {
    fn advance(&mut self) -> io::Result<()> {
        // Gives the workers a turn.
        thread::yield_now();
        self.responder.advance(&mut context(), &mut self.link)?;
        Ok(self.link.flush()?)
    }

    fn step(&mut self, peer: &mut SoftLink) {
        self.link.step(peer, |done| self.responder.take_done(done));
    }
}

/// Makes the server's side of a new connection, given its sizes and what it may pin.
type Accept<'a> = &'a dyn Fn(&Rc<Fabric>, Sizes, usize) -> Serving;

/// Runs `test` on the loop of a real server.
fn on_a_loop(test: impl FnOnce(Accept<'_>) + Send + 'static) {
    let settings = Settings { loops: NonZeroUsize::MIN, ..Settings::default() };
    let server = Server::start(Arc::new(Echo), settings).unwrap();
    let (loops, (sender, outcome)) = (server.loops.clone(), mpsc::channel());
    server.loops.run_on(0, move |event_loop| {
        let accept = |fabric: &Rc<Fabric>, sizes: Sizes, pinnable_bytes| {
            let (_, admission) = loops
                .admissions
                .admit(([127, 0, 0, 1], 1).into(), 0, Arrival::Rdma("soft"))
                .unwrap();
            let dispatcher = Dispatcher::new(event_loop, admission, sizes.receives);
            let pool = dispatcher.pool().clone();
            let receives = sizes.receives + CALLBACK_CREDITS;
            let mut link = SoftLink::new(fabric, Sizes { receives, ..sizes }, pinnable_bytes);
            let responder = Responder::new(dispatcher, pool, &mut link, sizes.receives, true);
            Serving { responder, link }
        };
        sender.send(catch_unwind(AssertUnwindSafe(|| test(&accept)))).unwrap();
    });
    outcome.recv().unwrap().unwrap_or_else(|panic| resume_unwind(panic));
    assert_eq!(server.counters()[0].credits.get(), 0);
}
