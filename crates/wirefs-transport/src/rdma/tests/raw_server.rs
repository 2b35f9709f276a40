//! The requester against replies that our own server would not send.

use std::pin::pin;
use std::task::Poll;

use wirefs_proto::rdma::{InlineSizes, Lists, Refusal, Segment, encode_header, encode_refusal};

use super::*;
use crate::client::Connection;
use crate::rdma::client::Requester;

struct Rig {
    connection: Connection,
    requester: Requester<SoftLink>,
    link: SoftLink,
    server: SoftLink,
    pool: Pool,
}

impl Rig {
    fn new() -> Self {
        let (fabric, pool) = (Fabric::new(), unlimited_pool());
        let (connection, submissions) = Connection::with_queue();
        let inline = InlineSizes { send_bytes: 1024, receive_bytes: 1024 };
        let [mut link, server] =
            [7, 99].map(|receives| SoftLink::new(&fabric, sizes(receives, 1024), usize::MAX));
        let requester = Requester::new(submissions, &mut link, inline, pool.clone());
        Self { connection, requester, link, server, pool }
    }

    /// Delivers `message`, and returns how many calls the requester then sends.
    fn tell(&mut self, message: &[u8]) -> io::Result<usize> {
        self.server.send(&[message]);
        self.server.flush()?;
        self.server.step(&mut self.link, drop);
        let mut calls = 0;
        loop {
            self.requester.advance(&mut context(), &mut self.link)?;
            self.link.flush()?;
            self.link.step(&mut self.server, drop);
            if self.server.message().is_none() {
                return Ok(calls);
            }
            self.server.release_message();
            calls += 1;
        }
    }
}

fn reply(xid: u32, credits: u32, lists: &Lists<&[Segment]>, inline: &[u8]) -> Vec<u8> {
    let mut message = Vec::new();
    encode_header(&mut Encoder::new(&mut message), xid, credits, lists, !inline.is_empty());
    [&message, inline].concat()
}

fn segment(length: u32) -> [Segment; 1] {
    [Segment { handle: 1, length, offset: 0 }]
}

#[test]
fn a_grant_replaces_the_last_and_is_kept_between_one_and_our_receives() {
    let mut rig = Rig::new();
    (1..30).for_each(|xid| drop(rig.connection.call(request(&rig.pool, xid, 0, 0, 0))));
    let mut grant = |xid, word, credits| {
        rig.tell(&reply(xid, credits, &Lists::default(), &head(xid, word, 0, 0))).unwrap()
    };
    assert_eq!(grant(99, 1, 50), 1, "a stray reply grants nothing");
    assert_eq!(grant(1, 0, 50), 0, "nor does a callback");
    assert_eq!(grant(1, 1, 3), 3);
    assert_eq!(grant(2, 1, 3), 1);
    assert_eq!((grant(3, 1, 0), grant(4, 1, 0), grant(5, 1, 0)), (0, 0, 1));
    assert_eq!(grant(6, 1, u32::MAX), 6);
}

#[test]
fn padding_counted_in_a_write_chunk_is_not_data() {
    let mut rig = Rig::new();
    let answer = pin!(rig.connection.call(request(&rig.pool, 1, 0, 5001, 0)));
    rig.tell(b"").unwrap();
    let padded = segment(5004);
    let lists = Lists { write: Some(&padded[..]), ..Lists::default() };
    rig.tell(&reply(1, 1, &lists, &head(1, 1, 5001, 0))).unwrap();
    let Poll::Ready(Ok(response)) = answer.poll(&mut context()) else { panic!() };
    assert_eq!(response.data.unwrap().len(), 5001);
}

#[test]
fn a_reply_that_claims_what_cannot_be_ends_the_connection() {
    let (short, long, none) = (segment(10), segment(6000), Lists::default());
    let mut refusal = Vec::new();
    encode_refusal(&mut Encoder::new(&mut refusal), 1, 1, Refusal::Chunks);
    for (data_bytes, message) in [
        (5000, reply(1, 1, &Lists { write: Some(&short), ..none }, &head(1, 1, 5000, 0))),
        (5000, reply(1, 1, &Lists { write: Some(&long), ..none }, &head(1, 1, 6000, 0))),
        (5000, reply(1, 1, &Lists { reply: Some(&short), ..none }, &[])),
        (5000, reply(1, 1, &Lists { data: Some((4, &short)), ..none }, &head(1, 1, 0, 0))),
        (5000, reply(1, 1, &none, &head(1, 1, 5000, 0))),
        (10, reply(1, 1, &Lists { write: Some(&short), ..none }, &head(1, 1, 10, 0))),
        (10, refusal),
    ] {
        let mut rig = Rig::new();
        let mut answer = pin!(rig.connection.call(request(&rig.pool, 1, 0, data_bytes, 0)));
        rig.tell(b"").unwrap();
        let error = rig.tell(&message).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        rig.requester.fail(rig.link, error);
        assert!(matches!(answer.as_mut().poll(&mut context()), Poll::Ready(Err(_))));
    }
}
