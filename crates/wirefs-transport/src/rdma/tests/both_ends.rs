//! Our requester against our responder, with the order of events drawn from a seed.

use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use wirefs_proto::rdma::InlineSizes;

use super::*;
use crate::MAX_PAYLOAD_BYTES;
use crate::client::{Connection, Lost, Response};
use crate::rdma::client::Requester;

type Answer = Pin<Box<dyn Future<Output = Result<Response, Lost>>>>;

struct Rig {
    fabric: Rc<Fabric>,
    connection: Connection,
    requester: Requester<SoftLink>,
    link: SoftLink,
    server: Serving,
    pool: Pool,
    /// With the XID and the lengths of data and trailer.
    calls: Vec<(Answer, u32, usize, usize)>,
    last_xid: u32,
}

impl Rig {
    fn new(accept: Accept<'_>, client: Sizes, server: Sizes, pinnable_bytes: usize) -> Self {
        let (fabric, pool) = (Fabric::new(), unlimited_pool());
        let (connection, submissions) = Connection::with_queue();
        let inline =
            InlineSizes { send_bytes: client.send_bytes, receive_bytes: server.send_bytes };
        let mut link = SoftLink::new(&fabric, client, pinnable_bytes);
        Self {
            connection,
            requester: Requester::new(submissions, &mut link, inline, pool.clone()),
            link,
            server: accept(&fabric, server, pinnable_bytes),
            fabric,
            pool,
            calls: Vec::new(),
            last_xid: 0,
        }
    }

    fn call(&mut self, flags: u32, data_bytes: usize, trailer_bytes: usize) {
        self.last_xid += 1;
        let request = request(&self.pool, self.last_xid, flags, data_bytes, trailer_bytes);
        // The whole test is one turn of a task, which tokio would otherwise cut short.
        let answer = Box::pin(tokio::task::unconstrained(self.connection.call(request)));
        self.calls.push((answer, self.last_xid, data_bytes, trailer_bytes));
    }

    fn advance_client(&mut self) {
        self.requester.advance(&mut context(), &mut self.link).unwrap();
        self.link.flush().unwrap();
        self.calls.retain_mut(|(answer, xid, data_bytes, trailer_bytes)| {
            let Poll::Ready(response) = answer.as_mut().poll(&mut context()) else { return true };
            let response = response.unwrap();
            assert!(response.head == head(*xid, 1, *data_bytes, *trailer_bytes), "call {xid}");
            assert!(*response.data.unwrap() == pattern(*xid, *data_bytes), "call {xid}");
            false
        });
    }

    /// Runs until every call has its reply, and checks each.
    fn finish(&mut self, dice: &mut Dice) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !self.calls.is_empty() || self.requester.is_busy() {
            assert!(Instant::now() < deadline, "stalled with {} calls", self.calls.len());
            match dice.below(4) {
                0 => self.advance_client(),
                1 => self.link.step(&mut self.server.link, drop),
                2 => self.server.advance().unwrap(),
                _ => self.server.step(&mut self.link),
            }
        }
        assert_eq!((self.fabric.loans(), self.server.responder.is_busy()), (0, false));
    }
}

#[test]
fn every_length_around_the_inline_threshold_arrives_whole() {
    on_a_loop(|accept| {
        let mut rig = Rig::new(accept, sizes(4, 1024), sizes(4, 1024), usize::MAX);
        for length in (0..9).chain(880..1040) {
            rig.call(0, length, 4);
            rig.call(IN_STREAM, length, 4);
            rig.call(0, 3, length);
        }
        rig.finish(&mut Dice::new(0));
    });
}

#[test]
fn mixed_calls_survive_few_credits_short_queues_and_little_pinned_memory() {
    on_a_loop(|accept| {
        for seed in 0..24 {
            let mut dice = Dice::new(seed);
            let inline_bytes = [1024, 4096, 9216][dice.below(3)];
            let [client, server] = [(); 2].map(|()| sizes(1 + dice.below(9), inline_bytes));
            // Enough for one call that has a chunk of each kind.
            let pinnable_bytes = [usize::MAX, 3 * MAX_PAYLOAD_BYTES + 100][dice.below(2)];
            let mut rig = Rig::new(accept, client, server, pinnable_bytes);
            for _ in 0..40 {
                let (data_bytes, trailer_bytes) = match dice.below(8) {
                    0 | 1 => (MAX_PAYLOAD_BYTES - dice.below(4), 8),
                    2 => (dice.below(20_000), dice.below(20_000)),
                    _ => (dice.below(20_000), 8),
                };
                rig.call(2 * dice.below(4) as u32, data_bytes, trailer_bytes);
            }
            rig.finish(&mut dice);
        }
    });
}

#[test]
fn a_small_payload_needs_no_rdma_operation_between_our_two_ends() {
    on_a_loop(|accept| {
        let ours = sizes(4, crate::rdma::sizing::INLINE.send_bytes);
        let mut rig = Rig::new(accept, ours, ours, usize::MAX);
        rig.call(0, 8192, 400);
        rig.finish(&mut Dice::new(0));
        assert_eq!(rig.fabric.operations.get(), 0);
        rig.call(0, MAX_PAYLOAD_BYTES, 8);
        rig.finish(&mut Dice::new(0));
        assert_eq!(rig.fabric.operations.get(), 2);
    });
}

#[test]
fn a_dropped_call_keeps_its_memory_lent_until_the_reply() {
    on_a_loop(|accept| {
        let mut rig = Rig::new(accept, sizes(2, 1024), sizes(2, 1024), usize::MAX);
        rig.call(0, 100_000, 8);
        rig.advance_client();
        rig.calls.clear();
        rig.advance_client();
        assert_eq!(rig.fabric.loans(), 2);
        rig.call(0, 100_000, 8);
        rig.finish(&mut Dice::new(0));
    });
}

#[test]
fn a_lost_connection_gives_every_sink_back() {
    on_a_loop(|accept| {
        let mut rig = Rig::new(accept, sizes(2, 1024), sizes(2, 1024), usize::MAX);
        (0..3).for_each(|_| rig.call(0, 50_001, 8));
        rig.advance_client();
        rig.requester.fail(rig.link, io::ErrorKind::ConnectionReset.into());
        for (mut answer, ..) in rig.calls {
            let Poll::Ready(Err(lost)) = answer.as_mut().poll(&mut context()) else { panic!() };
            assert_eq!(lost.sink.map(|sink| sink.len()), Some(50_001));
        }
        assert_eq!(rig.fabric.loans(), 0);
    });
}
