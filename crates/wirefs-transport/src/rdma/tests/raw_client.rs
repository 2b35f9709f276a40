//! The responder against calls shaped as Linux shapes them, and against broken ones.

use wirefs_proto::rdma::{Body, Header, Lists, Refusal, Segment, encode_header};
use wirefs_verbs::{Access, Lent};

use super::*;
use crate::MAX_PAYLOAD_BYTES;

const XID: u32 = 5;
const CREDITS: usize = 3;
const UNTOUCHED: u8 = 0xee;

struct Client {
    link: SoftLink,
    server: Serving,
    pool: Pool,
}

/// Each segment has a key of its own.
type Lending = (Vec<Segment>, Vec<soft::Loan>);

impl Client {
    fn new(accept: Accept<'_>) -> Self {
        let (fabric, sizes) = (Fabric::new(), sizes(CREDITS, 1024));
        let server = accept(&fabric, sizes, usize::MAX);
        Self { link: SoftLink::new(&fabric, sizes, usize::MAX), server, pool: unlimited_pool() }
    }

    fn lend<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>, access: Access) -> Lending {
        let lend = |bytes: &[u8]| {
            let buffer = crate::rdma::join(&[bytes], &self.pool);
            let key = self.link.register(&buffer, 0..bytes.len(), access).unwrap().unwrap();
            let (loan, remote) = self.link.lend(key, Lent::Sink(buffer));
            (
                Segment { handle: remote.key, length: bytes.len() as u32, offset: remote.address },
                loan,
            )
        };
        parts.map(lend).unzip()
    }

    fn readable(&mut self, bytes: &[u8], segment_bytes: usize) -> Lending {
        self.lend(bytes.chunks(segment_bytes), Access::PeerReads)
    }

    fn writable(&mut self, lengths: &[usize]) -> Lending {
        let blanks: Vec<_> = lengths.iter().map(|&length| vec![UNTOUCHED; length]).collect();
        self.lend(blanks.iter().map(Vec::as_slice), Access::PeerWrites)
    }

    /// The server's answer, if it gives one.
    fn exchange(&mut self, message: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.link.send(&[message]);
        self.link.flush()?;
        self.link.step(&mut self.server.link, drop);
        for round in 0.. {
            self.server.advance()?;
            self.server.step(&mut self.link);
            if round > 8 && !self.server.responder.is_busy() {
                break;
            }
        }
        (0..8).for_each(|_| self.server.step(&mut self.link));
        let answer = self.link.message().map(<[u8]>::to_vec);
        answer.iter().for_each(|_| self.link.release_message());
        Ok(answer)
    }

    fn call(&mut self, lists: &Lists<&[Segment]>, inline: &[u8]) -> Vec<u8> {
        self.exchange(&message(lists, inline)).unwrap().unwrap()
    }
}

fn message(lists: &Lists<&[Segment]>, inline: &[u8]) -> Vec<u8> {
    let mut message = Vec::new();
    encode_header(&mut Encoder::new(&mut message), XID, 128, lists, lists.call.is_none());
    [&message, inline].concat()
}

fn contents(link: &mut SoftLink, loans: Vec<soft::Loan>) -> Vec<u8> {
    let parts: Vec<_> = loans.into_iter().map(|l| link.take_back(l).buffer().to_vec()).collect();
    parts.concat()
}

/// The lengths in the answer's Write and Reply chunks, and its inline message.
type Seen<'a> = (Option<Vec<u32>>, Option<Vec<u32>>, Option<&'a [u8]>);

fn look_at(answer: &[u8]) -> Result<Seen<'_>, Refusal> {
    let header = Header::decode(answer).unwrap();
    assert_eq!((header.xid, header.credits), (XID, CREDITS as u32));
    match header.body {
        Body::Message { lists, inline } => {
            let [write, reply] = [lists.write, lists.reply]
                .map(|chunk| chunk.map(|chunk| chunk.segments().map(|s| s.length).collect()));
            Ok((write, reply, inline))
        }
        Body::Refused(refusal) => Err(refusal),
    }
}

fn whole(word: u32, data: &[u8]) -> Vec<u8> {
    crate::rdma::interleave(&head(XID, word, data.len(), 8), DATA_POSITION, data).concat()
}

#[test]
fn a_reply_invalidates_a_key_only_if_its_call_has_no_other() {
    on_a_loop(|accept| {
        let mut client = Client::new(accept);
        for (lengths, is_invalidated) in [(&[100][..], true), (&[99, 4], false), (&[], false)] {
            let (segments, _loans) = client.writable(lengths);
            let lists = Lists { write: Some(&segments[..]), ..Lists::default() };
            client.call(&lists, &whole(0, &pattern(1, 99)));
            let key = segments.first().map(|segment| segment.handle);
            assert_eq!(client.server.link.invalidated, key.filter(|_| is_invalidated));
        }
    });
}

#[test]
fn segments_are_filled_in_order_and_the_padding_segment_is_left_alone() {
    on_a_loop(|accept| {
        let mut client = Client::new(accept);
        let data = pattern(1, MAX_PAYLOAD_BYTES - 3);
        // A Read chunk may or may not hold the padding.
        for sent in [data.clone(), [&data[..], &[0; 3]].concat()] {
            let (read, _loans) = client.readable(&sent, 120 << 10);
            let (write, loans) = client.writable(&[4000, 0, data.len() - 4000, 4]);
            let data_chunk = Some((DATA_POSITION as u32, &read[..]));
            let lists = Lists { data: data_chunk, write: Some(&write), ..Lists::default() };
            let answer = client.call(&lists, &head(XID, 0, data.len(), 8));
            let lengths = vec![4000, 0, data.len() as u32 - 4000, 0];
            let inline = head(XID, 1, data.len(), 8);
            assert_eq!(look_at(&answer), Ok((Some(lengths), None, Some(&inline[..]))));
            assert!(contents(&mut client.link, loans) == [&data[..], &[UNTOUCHED; 4]].concat());
        }
    });
}

#[test]
fn an_offered_write_chunk_is_used_for_one_byte_and_echoed_for_none() {
    on_a_loop(|accept| {
        let mut client = Client::new(accept);
        for data in [&b"x"[..], b""] {
            let ((write, _loans), (reply, _more)) =
                (client.writable(&[9, 9]), client.writable(&[99]));
            let lists = Lists { write: Some(&write[..]), reply: Some(&reply), ..Lists::default() };
            let (answer, inline) =
                (client.call(&lists, &whole(0, data)), head(XID, 1, data.len(), 8));
            let lengths = vec![data.len() as u32, 0];
            assert_eq!(look_at(&answer), Ok((Some(lengths), None, Some(&inline[..]))));
        }
    });
}

#[test]
fn a_long_call_with_a_chunk_of_data_gets_a_long_reply() {
    on_a_loop(|accept| {
        let (mut client, data) = (Client::new(accept), pattern(2, 30_001));
        let (call, _loans) = client.readable(&head(XID, PARKS, data.len(), 8), 7);
        let (read, _more) = client.readable(&data, 4096);
        let (reply, loans) = client.writable(&[20_000, 20_000]);
        let data_chunk = Some((DATA_POSITION as u32, &read[..]));
        let lists =
            Lists { call: Some(&call[..]), data: data_chunk, write: None, reply: Some(&reply) };
        let (answer, expected) = (client.call(&lists, &[]), whole(1, &data));
        let lengths = vec![20_000, expected.len() as u32 - 20_000];
        assert_eq!(look_at(&answer), Ok((None, Some(lengths), None)));
        assert!(contents(&mut client.link, loans).starts_with(&expected));
    });
}

#[test]
fn chunks_that_cannot_work_are_refused_and_the_connection_goes_on() {
    on_a_loop(|accept| {
        let (mut client, data) = (Client::new(accept), pattern(3, 2000));
        let (read, _loans) = client.readable(&data, 2000);
        let (small, _more) = client.writable(&[1999]);
        let (other_xid, _yet_more) = client.readable(&head(XID + 1, 0, 0, 0), 99);
        let huge = [Segment { handle: 0, length: u32::MAX, offset: u64::MAX }; 2];
        let empty = [Segment { handle: 0, length: 0, offset: 0 }];
        let with_data = Lists { data: Some((DATA_POSITION as u32, &read[..])), ..Lists::default() };
        for lists in [
            with_data,
            Lists { write: Some(&small), ..with_data },
            Lists { reply: Some(&small), ..with_data },
            Lists { data: Some((4, &huge)), ..with_data },
            Lists { data: Some((400, &read)), ..with_data },
            Lists { call: Some(&huge), ..Lists::default() },
            Lists { call: Some(&empty), ..Lists::default() },
            Lists { call: Some(&other_xid), ..Lists::default() },
        ] {
            let answer = client.call(&lists, &head(XID, 0, data.len(), 8));
            assert_eq!(look_at(&answer), Err(Refusal::Chunks), "{lists:?}");
        }
        let mut good = message(&Lists::default(), &whole(0, b"fine"));
        assert_eq!(client.exchange(&good[..27]).unwrap(), None);
        let answer = client.exchange(&good).unwrap().unwrap();
        assert_eq!(look_at(&answer), Ok((None, None, Some(&whole(1, b"fine")[..]))));
        good[7] = 2;
        assert_eq!(look_at(&client.exchange(&good).unwrap().unwrap()), Err(Refusal::Version));
    });
}

/// A bad key or address is for the device to catch, so the test stops where that would come in.
#[test]
fn garbled_chunk_lists_cost_bounded_memory_and_only_their_own_connection() {
    on_a_loop(|accept| {
        let (mut dice, mut bystander) = (Dice::new(1), Client::new(accept));
        let segments = [Segment { handle: 1, length: 300, offset: 0 }; 3];
        let chunk = Some(&segments[..]);
        for round in 0..3000 {
            let (call, data) = (chunk.filter(|_| round % 2 == 0), chunk.filter(|_| round % 3 == 0));
            let lists =
                Lists { call, data: data.map(|data| (12, data)), write: chunk, reply: chunk };
            let mut garbled = message(&lists, &whole(0, &pattern(4, 500)));
            for _ in 0..=dice.below(3) {
                let value = [0, 1, 2, 12, 64, 1 << 20, 1 << 31, u32::MAX][dice.below(8)];
                Encoder::new(&mut garbled).patch(4 * dice.below(lists.header_bytes() / 4), value);
            }
            let fabric = Fabric::new();
            // The pinnable bytes of the link would run out if a length were believed.
            let mut server = accept(&fabric, sizes(1, 1024), 2 * MAX_PAYLOAD_BYTES);
            let mut link = SoftLink::new(&fabric, sizes(1, 1024), 0);
            link.send(&[&garbled]);
            link.flush().unwrap();
            link.step(&mut server.link, drop);
            assert!(server.advance().is_err() || server.link.message().is_none());
        }
        assert!(look_at(&bystander.call(&Lists::default(), &whole(0, b"fine"))).is_ok());
    });
}
