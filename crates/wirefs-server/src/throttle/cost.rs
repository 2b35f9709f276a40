//! What a call will cost, as far as its arguments tell.

use wirefs_proto::nfs4::{CompoundCall, Operation};
use wirefs_proto::rpc::{CallHeader, NFS_PROGRAM};
use wirefs_proto::xdr::Decoder;
use wirefs_proto::{nfs3, nfsacl};
use wirefs_transport::MAX_PAYLOAD_BYTES;

/// `None` for a call that keeps a lease or gives state up, since others may be waiting for that.
pub(crate) fn bytes_asked(header: &CallHeader<'_>, arguments: &[u8]) -> Option<u64> {
    let mut decoder = Decoder::new(arguments);
    match (header.program, header.version, nfs3::Procedure::from_wire(header.procedure)?) {
        (_, _, nfs3::Procedure::Null) => None,
        (NFS_PROGRAM, nfs3::VERSION, nfs3::Procedure::Read) => {
            Some(at_most_a_payload(decoder.get::<nfs3::ReadArgs<'_>>().ok()?.count))
        }
        (NFS_PROGRAM, nfs3::VERSION, nfs3::Procedure::Write) => {
            Some(at_most_a_payload(decoder.get::<nfs3::WriteArgs<'_>>().ok()?.length))
        }
        (NFS_PROGRAM | nfsacl::PROGRAM, nfs3::VERSION, _) => Some(0),
        (NFS_PROGRAM, ..) => of_compound(decoder),
        _ => None,
    }
}

fn at_most_a_payload(count: u32) -> u64 {
    u64::from(count).min(MAX_PAYLOAD_BYTES as u64)
}

fn of_compound(mut decoder: Decoder<'_>) -> Option<u64> {
    let (mut touches_files, mut releases) = (false, false);
    for _ in 0..decoder.get::<CompoundCall<'_>>().ok()?.operations {
        match decoder.get() {
            Ok(Operation::Read(read) | Operation::ReadPlus(read)) => {
                return Some(at_most_a_payload(read.count));
            }
            Ok(Operation::Write(write)) => return Some(at_most_a_payload(write.length)),
            Ok(Operation::Copy(_)) => return Some(MAX_PAYLOAD_BYTES as u64),
            Ok(Operation::PutFh(_) | Operation::PutRootFh) => touches_files = true,
            Ok(Operation::Close(_) | Operation::Unlock(_) | Operation::DelegReturn(_)) => {
                releases = true
            }
            Ok(Operation::Other(_)) | Err(_) => break,
            Ok(_) => {}
        }
    }
    (touches_files && !releases).then_some(0)
}
