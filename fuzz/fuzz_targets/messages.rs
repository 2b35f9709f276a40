//! Every decoder of what a peer sends. The first byte picks one.

#![no_main]

use std::io::Read;

use wirefs_proto::rdma::{Body, Header, InlineSizes};
use wirefs_proto::xdr::{Decode, Decoder, Encode, Encoder};
use wirefs_proto::{gss, mount, nfs3, nfs4, nfsacl, nlm, rpc};
use wirefs_sys::buffer::{Budget, Pool};
use wirefs_transport::tcp::inbox::{Event, Inbox, Target};

fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).put(value);
    bytes
}

/// What decodes must encode to something that decodes, and then encodes the same again.
macro_rules! round_trips {
    ($($kind:ty),* $(,)?) => {
        &[$(|bytes| {
            if let Ok(value) = <$kind>::decode(&mut Decoder::new(bytes)) {
                let canonical = encoded(&value);
                let again = <$kind>::decode(&mut Decoder::new(&canonical)).unwrap();
                assert_eq!(encoded(&again), canonical);
            }
        }),*]
    };
}

const CODECS: &[fn(&[u8])] = round_trips![
    rpc::CallHeader,
    rpc::ReplyHeader,
    gss::GssCredential,
    gss::InitResult,
    mount::MountResult,
    mount::List<mount::Export>,
    mount::List<mount::rpcbind::Binding>,
    nfs3::GetattrResult,
    nfs3::SetattrArgs,
    nfs3::SetattrResult,
    nfs3::LookupResult,
    nfs3::AccessResult,
    nfs3::ReadlinkResult,
    nfs3::ReadArgs,
    nfs3::ReadResult,
    nfs3::WriteArgs,
    nfs3::WriteResult,
    nfs3::CreateArgs,
    nfs3::CreateResult,
    nfs3::SymlinkArgs,
    nfs3::MknodArgs,
    nfs3::RenameArgs,
    nfs3::RenameResult,
    nfs3::LinkResult,
    nfs3::ReaddirPlusArgs,
    nfs3::Listed<nfs3::EntryPlus>,
    nfs3::FsstatResult,
    nfs3::FsinfoResult,
    nfs3::CommitResult,
    nfsacl::SetArgs,
    nlm::LockArgs,
    nlm::ShareArgs,
    nlm::nsm::Notice,
    nfs4::Operation,
    nfs4::CompoundReply,
    nfs4::ResultHead,
    nfs4::Attributes,
    nfs4::Entry,
    nfs4::ExchangeIdResult,
    nfs4::CreateSessionResult,
    nfs4::SequenceResult,
    nfs4::OpenResult,
    nfs4::CreateResult,
    nfs4::ReadResult,
    nfs4::WriteResult,
    nfs4::SeekResult,
    nfs4::CopyResult,
];

const OTHERS: &[fn(&[u8])] = &[records, rdma, payloads, envelopes];

fn records(bytes: &[u8]) {
    thread_local!(static POOL: Pool = Pool::new(Budget::new(usize::MAX)));
    let Some((&[step, start, length], mut stream)) = bytes.split_first_chunk() else { return };
    let range = usize::from(start)..usize::from(start) + usize::from(length);
    let mut inbox = Inbox::new(POOL.with(Pool::clone));
    while let Ok(event) = inbox.next_event() {
        match event {
            Event::NeedBytes if stream.is_empty() => return,
            Event::NeedBytes => {
                let mut next = &stream[..stream.len().min(usize::from(step) + 1)];
                let count = inbox.receive(|parts| next.read_vectored(parts)).unwrap();
                assert!(count > 0);
                stream = &stream[count..];
            }
            Event::Begun { .. } => {
                let buffer = POOL.with(|pool| pool.take_anyway(range.len()));
                inbox.place(Some(Target { range: range.clone(), buffer, offset: 0 }));
            }
            Event::Placed { rest, length, .. } => {
                let placed = range.end.min(length) - range.start.min(length);
                assert_eq!(rest.len() + placed, length);
            }
            Event::Whole(_) => {}
        }
    }
}

fn rdma(bytes: &[u8]) {
    let sizes = InlineSizes::decode(bytes);
    assert_eq!(InlineSizes::decode(&sizes.encode()), sizes);
    if let Ok(Header { body: Body::Message { lists, .. }, .. }) = Header::decode(bytes) {
        let chunks = [lists.call, lists.data.map(|(_, chunk)| chunk), lists.write, lists.reply];
        for chunk in chunks.into_iter().flatten() {
            let lengths = chunk.segments().map(|segment| u64::from(segment.length));
            assert_eq!(chunk.bytes(), lengths.sum());
        }
    }
}

fn payloads(bytes: &[u8]) {
    for find in [nfs3::read_data, nfs3::write_data, nfs4::read_data, nfs4::write_data] {
        assert!(find(bytes).is_none_or(|data| data.start <= bytes.len()));
    }
}

/// With no key nothing that is signed can pass, and no sequence number can pass twice.
fn envelopes(bytes: &[u8]) {
    assert!(rpc::reply_verifier(bytes).is_none_or(|verifier| verifier.len() <= 400));
    for flavor in [gss::Flavor::Krb5i, gss::Flavor::Krb5p] {
        let envelope = wirefs_transport::gss::Envelope { flavor, sequence: 0 };
        assert!(envelope.open(&mut Default::default(), bytes).is_none());
    }
    let mut window = gss::Window::default();
    for sequence in bytes.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word)).take(16) {
        window.admit(sequence);
        assert!(!window.admit(sequence));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&choice, bytes)) = bytes.split_first() {
        OTHERS.iter().chain(CODECS).cycle().nth(choice.into()).unwrap()(bytes);
    }
});
