use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option};

use super::*;
use crate::xdr::Encoder;

const XID: u32 = 77;

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn owned(lists: Lists<Chunk<'_>>) -> Lists<Vec<Segment>> {
    let own = |chunk: Chunk<'_>| chunk.segments().collect();
    let data = lists.data.map(|(position, chunk)| (position, own(chunk)));
    Lists {
        call: lists.call.map(own),
        data,
        write: lists.write.map(own),
        reply: lists.reply.map(own),
    }
}

/// A whole message, with 64 bytes of RPC unless a chunk holds them.
fn encode(lists: &Lists<Vec<Segment>>) -> Vec<u8> {
    let lists = Lists {
        call: lists.call.as_deref(),
        data: lists.data.as_ref().map(|(position, segments)| (*position, &segments[..])),
        write: lists.write.as_deref(),
        reply: lists.reply.as_deref(),
    };
    let mut message = Vec::new();
    encode_header(&mut Encoder::new(&mut message), XID, 9, &lists, lists.call.is_none());
    assert_eq!(message.len(), lists.header_bytes());
    if lists.call.is_none() {
        message.extend(words(&[XID; 16]));
    }
    message
}

fn any_lists() -> impl Strategy<Value = Lists<Vec<Segment>>> {
    let segment = (any::<u32>(), 64..=u32::MAX, any::<u64>())
        .prop_map(|(handle, length, offset)| Segment { handle, length, offset });
    let chunk = |least| collection::vec(segment.clone(), least..=MAX_SEGMENTS);
    let data = ((1..=16u32).prop_map(|word| word * 4), chunk(1));
    (option::of(chunk(1)), option::of(data), option::of(chunk(0)), option::of(chunk(0)))
        .prop_map(|(call, data, write, reply)| Lists { call, data, write, reply })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8166),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn lists_come_back_as_they_were_sent(sent in any_lists()) {
        let message = encode(&sent);
        let Ok(Header { xid: XID, credits: 9, body: Body::Message { lists, inline } }) =
            Header::decode(&message)
        else {
            panic!("not decoded");
        };
        prop_assert_eq!(inline.map(<[u8]>::len), sent.call.is_none().then_some(64));
        prop_assert_eq!(owned(lists), sent);
    }

    #[test]
    fn a_header_cut_short_is_unusable(sent in any_lists(), cut in any::<prop::sample::Index>()) {
        let message = encode(&sent);
        let header_bytes = message.len() - if sent.call.is_none() { 64 } else { 0 };
        prop_assert!(Header::decode(&message[..cut.index(header_bytes)]).is_err());
    }

    #[test]
    fn a_garbled_header_is_unusable_or_consistent(
        sent in any_lists(),
        damage in collection::vec((any::<prop::sample::Index>(), 0..6u32), 1..4),
    ) {
        let mut message = encode(&sent);
        for (place, value) in damage {
            let word = place.index(message.len() / 4);
            Encoder::new(&mut message).patch(word * 4, value);
        }
        if let Ok(Header { body: Body::Message { lists, inline }, .. }) = Header::decode(&message) {
            let stream = inline.map(|rpc| rpc.len() as u64).or(lists.call.map(Chunk::bytes));
            let position = lists.data.map_or(0, |(position, _)| u64::from(position));
            prop_assert!(position % 4 == 0 && position <= stream.unwrap_or(0));
            prop_assert!(inline.is_none() || lists.call.is_none());
        }
    }

    #[test]
    fn private_data_is_found_at_any_offset(send in 1..=256usize, receive in 1..=256usize, at in 0..40usize) {
        let sizes = InlineSizes { send_bytes: send << 10, receive_bytes: receive << 10 };
        let padded = [&vec![0xf6; at][..], &sizes.encode_as_server(at % 2 == 0), &[0; 20]].concat();
        prop_assert_eq!(allows_invalidation(&padded), at % 2 == 0);
        prop_assert_eq!(InlineSizes::decode(&padded), sizes);
    }
}

#[test]
fn the_words_are_in_the_order_of_the_specification() {
    let segment = |handle| vec![Segment { handle, length: 500, offset: 6 << 32 | 7 }];
    let lists = Lists {
        call: Some(segment(10)),
        data: Some((8, segment(11))),
        write: Some(segment(12)),
        reply: Some(segment(13)),
    };
    let expected = [
        &[XID, 1, 9, 1][..],
        &[1, 0, 10, 500, 6, 7, 1, 8, 11, 500, 6, 7, 0],
        &[1, 1, 12, 500, 6, 7, 0],
        &[1, 1, 13, 500, 6, 7],
    ];
    assert_eq!(encode(&lists), words(&expected.concat()));
}

#[test]
fn each_fault_gets_the_answer_that_the_specification_gives() {
    let outcome = |message: &[u32]| Header::decode(&words(message)).map(drop);
    let refused = |refusal| Err(Unusable::Refuse { xid: XID, refusal });
    assert_eq!(outcome(&[XID, 1, 1, 0, 0, 0, 0, XID]), Ok(()));
    assert_eq!(outcome(&[XID, 1, 1, 0, 0, 0]), Err(Unusable::Discard));
    assert_eq!(outcome(&[XID, 1, 1, 3, 0, 0, 0]), Err(Unusable::Discard));
    assert_eq!(outcome(&[XID, 2, 1, 0, 0, 0, 0, XID]), refused(Refusal::Version));
    for (fault, rest) in [
        ("XIDs differ", &[0, 0, 0, 0, XID + 1][..]),
        ("RDMA_MSGP", &[2, 0, 0, 0, XID]),
        ("no message anywhere", &[1, 0, 0, 0]),
        ("two messages", &[0, 1, 0, 5, 4, 0, 0, 0, 0, 0, XID]),
        ("odd position", &[0, 1, 2, 5, 4, 0, 0, 0, 0, 0, XID]),
        ("position past the end", &[0, 1, 8, 5, 4, 0, 0, 0, 0, 0, XID]),
        ("two data chunks", &[0, 1, 4, 5, 4, 0, 0, 1, 8, 5, 4, 0, 0, 0, 0, 0, XID, 0]),
        ("two Write chunks", &[0, 0, 1, 0, 1, 0, 0, 0, XID]),
        ("endless Reply chunk", &[0, 0, 0, 1, u32::MAX, XID]),
    ] {
        assert_eq!(outcome(&[&[XID, 1, 1], rest].concat()), refused(Refusal::Chunks), "{fault}");
    }
}

#[test]
fn refusals_decode_although_they_are_short() {
    for (refusal, tail) in [(Refusal::Version, &[1, 1, 1][..]), (Refusal::Chunks, &[2])] {
        let mut message = Vec::new();
        encode_refusal(&mut Encoder::new(&mut message), XID, 5, refusal);
        assert_eq!(message, words(&[&[XID, 1, 5, 4], tail].concat()));
        let header = Header { xid: XID, credits: 5, body: Body::Refused(refusal) };
        assert_eq!(Header::decode(&message), Ok(header));
    }
}

#[test]
fn thresholds_are_the_smaller_of_the_two_ends() {
    let sizes = |send: usize, receive: usize| InlineSizes {
        send_bytes: send << 10,
        receive_bytes: receive << 10,
    };
    assert_eq!(sizes(4, 9).encode(), [0xf6, 0xab, 0x0e, 0x18, 1, 0, 3, 8]);
    assert_eq!(sizes(4, 9).encode_as_server(true)[5], 1);
    assert_eq!(InlineSizes::decode(&[0xf6, 0xab, 0x0e, 0x18, 2, 0, 3, 3]), sizes(1, 1));
    assert_eq!(InlineSizes::decode(&[]), sizes(1, 1));
    assert_eq!(sizes(9, 9).agree(sizes(4, 64)), sizes(9, 4));
}
