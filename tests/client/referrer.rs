//! A relay that makes one folder of a server look like a referral (RFC 8881 §11.5.7).

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use wirefs_proto::nfs4::{self, Bitmap, CompoundReply, Fattr, Op, Operation, ResultHead, Status};
use wirefs_proto::rpc::{CallHeader, NFS_PROGRAM, ReplyHeader, xid};
use wirefs_proto::xdr::{Decoder, Encoder};

use crate::relay::{Kind, Meddler, Relay};
use crate::site::Site;

const FS_LOCATIONS: Bitmap = Bitmap::of(&[24]);

pub struct Referrer {
    port: u16,
    name: &'static str,
    locations: Vec<u8>,
    /// The calls that look the folder up, and whether each asks where it is.
    pending: HashMap<Option<u32>, bool>,
}

pub fn referring(site: &Site, name: &'static str, port: u16, path: &Path) -> Relay<Referrer> {
    let (mut locations, [high, low]) = (Vec::new(), port.to_be_bytes());
    let mut encoder = Encoder::new(&mut locations);
    encoder.u32(0).u32(1).u32(1).opaque(format!("127.0.0.1.{high}.{low}").as_bytes());
    encoder.u32(path.iter().count() as u32 - 1);
    path.iter().skip(1).for_each(|name| _ = encoder.opaque(name.as_bytes()));
    Relay::start(Referrer { port: site.server().port(), name, locations, pending: HashMap::new() })
}

impl Meddler for Referrer {
    fn server_port(&self) -> u16 {
        self.port
    }

    fn call(&mut self, message: &mut Vec<u8>) -> bool {
        let mut decoder = Decoder::new(message);
        let CallHeader { program, version, procedure, .. } =
            CallHeader::decode(&mut decoder).unwrap();
        if (program, version, procedure) == (NFS_PROGRAM, 4, nfs4::COMPOUND) {
            let count = decoder.get::<nfs4::CompoundCall>().unwrap().operations;
            let operations: Vec<Operation> = (0..count).map(|_| decoder.get().unwrap()).collect();
            if operations.contains(&Operation::Lookup(self.name.as_bytes())) {
                self.pending
                    .insert(xid(message), operations.contains(&Operation::Getattr(FS_LOCATIONS)));
            }
        }
        true
    }

    fn reply(&mut self, message: &mut Vec<u8>, _: Kind) -> bool {
        let Some(asks_where) = self.pending.remove(&xid(message)) else { return true };
        let mut decoder = Decoder::new(&message[ReplyHeader::SUCCESS_BYTES..]);
        decoder.get::<CompoundReply>().and(decoder.get::<ResultHead>()).unwrap();
        let sequence: nfs4::SequenceResult = decoder.get().unwrap();
        let (status, op) =
            if asks_where { (Status::Ok, Op::Getattr) } else { (Status::Moved, Op::GetFh) };
        message.truncate(ReplyHeader::SUCCESS_BYTES);
        let mut encoder = Encoder::new(message);
        encoder.put(&CompoundReply { status, tag: b"", results: 2 });
        encoder.put(&ResultHead { op: Op::Sequence, status: Status::Ok }).put(&sequence);
        encoder.put(&ResultHead { op, status });
        if asks_where {
            encoder.put(&Fattr { mask: FS_LOCATIONS, values: &self.locations });
        }
        true
    }
}
