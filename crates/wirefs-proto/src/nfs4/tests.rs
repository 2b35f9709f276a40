use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::xdr::{self, Decoder, Encode, Encoder};

fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).put(value);
    bytes
}

fn from_words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

#[test]
fn attributes_are_laid_out_as_the_rfc_says() {
    let attributes = Attributes {
        size: Some(5),
        mode: Some(0o644),
        owner: Some(Who::Id(1234)),
        time_modify_set: Some(SetTime::Client { time: Time { seconds: -1, nanoseconds: 7 } }),
        ..Attributes::default()
    };
    let (owner, all) = (u32::from_be_bytes(*b"1234"), u32::MAX);
    let wire = from_words(&[2, 0x10, 0x40_0012, 36, 0, 5, 0o644, 4, owner, 1, all, all, 7]);
    assert_eq!(encoded(&attributes), wire);
    assert_eq!(Decoder::new(&wire).get(), Ok(attributes));
}

#[test]
fn unknown_attributes_and_stray_bytes_are_errors() {
    let archive = Fattr { mask: Bitmap::of(&[14]), values: &[0; 4] };
    assert_eq!(archive.parse(), Err(xdr::Error::BadValue));
    let long_mode = Fattr { mask: Bitmap::of(&[attr::MODE]), values: &[0; 8] };
    assert_eq!(long_mode.parse(), Err(xdr::Error::TooLong));
    let far_bit = from_words(&[6, 1, 0, 0, 0, 0, 8]);
    assert_eq!(Decoder::new(&far_bit).get(), Ok(Bitmap::of(&[0, 127])));
}

#[test]
fn only_plain_decimal_owners_are_ids() {
    for name in [&b"root@example.org"[..], b"", b"+1", b"-1", b"4294967296"] {
        assert_eq!(Decoder::new(&encoded(&name)).get(), Ok(Who::Name(name)));
    }
    assert_eq!(Decoder::new(&encoded(&Who::Id(u32::MAX))).get(), Ok(Who::Id(u32::MAX)));
}

#[test]
fn later_operations_are_illegal_in_minor_version_1() {
    assert_eq!(Op::in_minor_version(69, 1), Op::Illegal);
    assert_eq!(Op::in_minor_version(69, 2), Op::Seek);
    assert_eq!(Op::in_minor_version(2, 2), Op::Illegal);
}

/// Mostly tiny words, which pass as lengths and discriminants and so reach deep into a message.
fn plausible_words() -> impl Strategy<Value = Vec<u32>> {
    prop::collection::vec(prop_oneof![12 => 0..2u32, 3 => 0..8u32, 1 => any::<u32>()], 0..80)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

    #[test]
    fn whatever_decodes_survives_the_wire_and_no_prefix_decodes(words in plausible_words()) {
        for number in 0..80 {
            let bytes = from_words(&[&[number], &words[..]].concat());
            let Ok(operation) = Decoder::new(&bytes).get::<Operation>() else { continue };
            let again = encoded(&operation);
            let mut decoder = Decoder::new(&again);
            prop_assert_eq!(decoder.get(), Ok(operation));
            prop_assert!(decoder.rest().is_empty());
            prop_assert!(Decoder::new(&again[..again.len() - 1]).get::<Operation>().is_err());
        }
    }

    #[test]
    fn any_attribute_set_survives_the_wire(bits: u128, wanted: u128) {
        let mask = Bitmap(bits).intersection(Attributes::KNOWN);
        // Words of 1 are a valid value of every attribute, once there are enough of them.
        let ones = from_words(&[1; 120]);
        let parsed = (0..ones.len()).step_by(4).find_map(|length| {
            Fattr { mask, values: &ones[..length] }.parse().ok()
        });
        let attributes = parsed.unwrap();
        prop_assert_eq!(attributes.mask(), mask);
        let bytes = encoded(&attributes);
        prop_assert_eq!(Decoder::new(&bytes).get(), Ok(attributes));
        let mut some = Vec::new();
        attributes.encode_only(Bitmap(wanted), &mut Encoder::new(&mut some));
        let decoded: Attributes = Decoder::new(&some).get().unwrap();
        prop_assert_eq!(decoded.mask(), mask.intersection(Bitmap(wanted)));
    }

    #[test]
    fn data_is_found_once_its_length_has_arrived(
        tag in prop::collection::vec(any::<u8>(), 0..20),
        handle in prop::collection::vec(any::<u8>(), 0..=MAX_HANDLE_BYTES),
        length: u32,
    ) {
        let (stateid, stability) = (Stateid::ANONYMOUS, Stability::Unstable);
        let mut call = Vec::new();
        Encoder::new(&mut call)
            .put(&CompoundCall { tag: &tag, minor_version: 2, operations: 3 })
            .bytes(&from_words(&[53, 0, 0, 0, 0, 1, 0, 0, 0]))
            .put(&Operation::PutFh(&handle))
            .put(&Operation::Write(WriteArgs { stateid, offset: 0, stability, length }));
        let mut reply = Vec::new();
        Encoder::new(&mut reply)
            .put(&CompoundReply { status: Status::Ok, tag: &tag, results: 3 })
            .bytes(&from_words(&[53, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 22, 0, 25, 0, 1, length]));
        for (head, find) in [(call, write_data as fn(&[u8]) -> _), (reply, read_data)] {
            prop_assert_eq!(find(&head), Some(head.len()..head.len() + length as usize));
            prop_assert!((0..head.len()).all(|cut| find(&head[..cut]).is_none()));
        }
    }
}
