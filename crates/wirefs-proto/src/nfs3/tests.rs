use super::*;

pub(crate) fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).put(value);
    bytes
}

pub(crate) fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// If `bytes` start with a `T`, checks that it encodes as it came and that no shorter prefix
/// decodes.
pub(crate) fn survives<'a, T: Encode + Decode<'a>>(bytes: &'a [u8]) -> bool {
    let mut decoder = Decoder::new(bytes);
    let Ok(value) = decoder.get::<T>() else { return false };
    let (again, original) = (encoded(&value), &bytes[..decoder.position()]);
    assert_eq!(again.len(), original.len());
    // Padding may arrive as anything, and leaves as zeros.
    assert!(again.iter().zip(original).all(|(again, original)| again == original || *again == 0));
    assert!(Decoder::new(&bytes[..original.len() - 1]).get::<T>().is_err());
    true
}

/// Tries each type on random words, most of them small enough to be lengths and discriminants.
macro_rules! codec_properties {
    ($($kind:ty),*) => {
        #[test]
        fn whatever_decodes_encodes_the_same() {
            use proptest::prelude::*;
            use proptest::strategy::ValueTree;

            let word = prop_oneof![8 => 0..2u32, 3 => 0..8u32, 1 => any::<u32>()];
            let mut runner = proptest::test_runner::TestRunner::deterministic();
            let tree = prop::collection::vec(word, 20_000).new_tree(&mut runner).unwrap();
            let noise = words(&tree.current());
            $(
                let starts = (0..noise.len()).step_by(4);
                let decoded = starts.filter(|&start| survives::<$kind>(&noise[start..])).count();
                assert!(decoded > 20, "{} decoded {decoded} times", stringify!($kind));
            )*
        }
    };
}
pub(crate) use codec_properties;

codec_properties! {
    GetattrResult, SetattrArgs, SetattrResult, Place, LookupResult, AccessArgs, AccessResult,
    ReadlinkResult, ReadArgs, ReadResult, WriteArgs, WriteResult, CreateArgs, CreateResult,
    MkdirArgs, SymlinkArgs, MknodArgs, RenameArgs, RenameResult, LinkArgs, LinkResult, ReaddirArgs,
    ReaddirPlusArgs, ReaddirResult, Listed<Entry>, Listed<EntryPlus>, FsstatResult, FsinfoResult,
    PathconfResult, CommitArgs, CommitResult
}

#[test]
fn attributes_keep_the_order_of_the_rfc() {
    let wire = words(&(1..=21).collect::<Vec<_>>());
    let attributes: Attributes = Decoder::new(&wire).get().unwrap();
    assert_eq!(wire.len(), Attributes::ENCODED_BYTES);
    assert_eq!((attributes.mode, attributes.links, attributes.uid, attributes.gid), (2, 3, 4, 5));
    assert_eq!((attributes.size, attributes.file_id), (6 << 32 | 7, 14 << 32 | 15));
    assert_eq!((attributes.mtime.seconds, attributes.ctime.nanoseconds), (18, 21));
}

#[test]
fn data_is_found_once_its_length_has_arrived() {
    let write = words(&[4, 9, 0, 4096, 5, 2, 5]);
    assert_eq!(write_data(&write), Some(28..33));
    assert_eq!(write_data(&write[..27]), None);
    let read = words(&[0, 0, 5, 1, 5]);
    assert_eq!(read_data(&read), Some(20..25));
    assert_eq!(read_data(&read[..19]), None);
    assert_eq!(read_data(&encoded(&ReadResult::Err(Status::Stale.into()))), None);
}

#[test]
fn a_long_handle_is_refused() {
    let wire = encoded(&Handle(&[0; MAX_HANDLE_BYTES + 1]));
    assert_eq!(Decoder::new(&wire).get::<Handle>(), Err(xdr::Error::TooLong));
}
