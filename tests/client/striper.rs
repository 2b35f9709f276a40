//! Relays that make one plain server look like a pNFS cluster, of any shape that RFC 8881 allows.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use wirefs_proto::nfs4::callback::{CallbackCall, CallbackOperation, Recalled};
use wirefs_proto::nfs4::*;
use wirefs_proto::rpc::{CallHeader, Credential, ReplyHeader, xid};
use wirefs_proto::xdr::{Decoder, Encode, Encoder};

use crate::relay::{Kind, Meddler, Relay, word_from_end};
use crate::site::Site;

pub const UNIT: usize = 64 << 10;
/// The metadata server's place in [`Script::seen`]. Data servers count from 0.
pub const MDS: usize = 9;
const STATUS_AT: usize = ReplyHeader::SUCCESS_BYTES;
const LAYOUT_STATEID: Stateid = Stateid { seqid: 1, other: [7; 12] };

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It takes writes and stores zeros. Its COMMIT has another verifier.
    Forgets,
    /// The same, but it cuts the connection at COMMIT.
    Dies,
    Fences,
}

#[derive(Default)]
pub struct Script {
    pub util: u32,
    pub handles: Vec<Vec<u8>>,
    /// Layouts cover this much each, or else the whole file.
    pub segment_bytes: Option<u64>,
    pub threshold_bytes: u64,
    pub fault: Option<(usize, Fault)>,
    /// What the metadata server answers to one kind of operation.
    pub refusal: Option<(Op, Status)>,
    pub wants_to_recall: bool,
    pub recall_status: Option<Status>,
    /// Who got which operation, and its offset, or the last byte of a LAYOUTCOMMIT.
    pub seen: Vec<(usize, Op, u64)>,
    pub last_handle: Vec<u8>,
    pub ports: Vec<u16>,
    session: SessionId,
}

impl Script {
    pub fn count(&self, who: usize, op: Op) -> usize {
        self.seen.iter().filter(|seen| (seen.0, seen.1) == (who, op)).count()
    }

    /// The result of an operation that the real server would not understand.
    fn answer(&self, operation: &Operation<'_>) -> Option<Vec<u8>> {
        let (mut a, mut b) = (Vec::new(), Vec::new());
        Some(match *operation {
            Operation::Getattr(wanted) if wanted.has(attr::FS_LAYOUT_TYPES) => {
                let values = encoded(&[self.threshold_bytes; 2]);
                let hints = [Threshold {
                    layout_type: FILES_LAYOUT,
                    hints: Bitmap::of(&[0, 1]),
                    values: &values,
                }];
                let (fs_layout_types, mdsthreshold) =
                    (Some(List::new(&mut a, &[FILES_LAYOUT])), Some(List::new(&mut b, &hints)));
                encoded(&[Attributes { fs_layout_types, mdsthreshold, ..Attributes::default() }])
            }
            Operation::LayoutGet(LayoutGetArgs { offset, mode, .. }) => {
                let handles: Vec<&[u8]> = self.handles.iter().map(|it| &it[..]).collect();
                let (util, handles) = (self.util | UNIT as u32, List::new(&mut a, &handles));
                let body = encoded(&[FilesLayout {
                    device: [1; 16],
                    util,
                    first_stripe: 1,
                    pattern_offset: 0,
                    handles,
                }]);
                let length = self.segment_bytes.unwrap_or(WHOLE_FILE);
                let layouts = [Layout {
                    offset: offset - offset % length,
                    length,
                    mode,
                    layout_type: FILES_LAYOUT,
                    body: &body,
                }];
                encoded(&[LayoutGetResult {
                    return_on_close: false,
                    stateid: LAYOUT_STATEID,
                    layouts: List::new(&mut b, &layouts),
                }])
            }
            Operation::GetDeviceInfo(_) => {
                let mut body = encoded(&[3u32, 0, 1, 2, 3]);
                for port in &self.ports {
                    let address = DataAddress {
                        socket: SocketAddr::from(([127, 0, 0, 1], *port)),
                        is_rdma: false,
                    }
                    .universal();
                    let both = [b"udp", b"tcp"]
                        .map(|netid| NetAddress { netid, address: address.as_bytes() });
                    body.extend(encoded(&[List::new(&mut a, &both)]));
                }
                encoded(&[DeviceInfoResult {
                    layout_type: FILES_LAYOUT,
                    body: &body,
                    notices: Bitmap::EMPTY,
                }])
            }
            Operation::LayoutCommit(_) | Operation::LayoutReturn(_) => encoded(&[false]),
            _ => return None,
        })
    }
}

fn encoded<T: Encode>(items: &[T]) -> Vec<u8> {
    let mut bytes = Vec::new();
    items.iter().for_each(|item| _ = Encoder::new(&mut bytes).put(item));
    bytes
}

/// The status and result to give in the server's place.
type Answer = (Status, Vec<u8>);

pub struct Member {
    who: usize,
    port: u16,
    script: Arc<Mutex<Script>>,
    /// For each call, its last operation.
    pending: HashMap<Option<u32>, (Op, Option<Answer>)>,
}

pub struct Cluster {
    pub script: Arc<Mutex<Script>>,
    pub metadata_server: Relay<Member>,
    pub data_servers: Vec<Relay<Member>>,
}

impl Cluster {
    /// Stripe unit N lies on data server (N + 1) % 3.
    pub fn start(site: &Site) -> Self {
        let (script, port) = (Arc::<Mutex<Script>>::default(), site.server().port());
        let member = |who| {
            Relay::start(Member { who, port, script: script.clone(), pending: HashMap::new() })
        };
        let (metadata_server, data_servers) = (member(MDS), Vec::from([0, 1, 2].map(member)));
        script.lock().unwrap().ports = data_servers.iter().map(|relay| relay.port).collect();
        Self { script, metadata_server, data_servers }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }
}

impl Meddler for Member {
    fn server_port(&self) -> u16 {
        self.port
    }

    fn call(&mut self, message: &mut Vec<u8>) -> bool {
        let (original, mut script) = (message.clone(), self.script.lock().unwrap());
        let mut decoder = Decoder::new(&original);
        let header = CallHeader::decode(&mut decoder).unwrap();
        let Ok(call) = decoder.get::<CompoundCall>() else { return true };
        let mut operations: Vec<Operation> =
            (0..call.operations).map(|_| decoder.get().unwrap()).collect();
        let fault = script.fault.filter(|(who, _)| *who == self.who).map(|(_, fault)| fault);
        let (mut data, mut offset, mut owner) = (decoder.rest().to_vec(), 0, Vec::new());
        let last = operations[operations.len() - 1];
        let op = last.op();
        for operation in &mut operations {
            match operation {
                Operation::Sequence(args) if self.who == MDS => script.session = args.session,
                Operation::PutFh(handle) => script.last_handle = handle.to_vec(),
                Operation::LayoutCommit(args) => offset = args.last_written.unwrap(),
                Operation::Read(ReadArgs { stateid, offset: at, .. })
                | Operation::Write(WriteArgs { stateid, offset: at, .. }) => {
                    offset = *at;
                    if self.who != MDS {
                        assert!(
                            stateid.seqid == 0
                                && *stateid != Stateid::ANONYMOUS
                                && stateid.other != LAYOUT_STATEID.other
                        );
                        *stateid = Stateid::ANONYMOUS;
                    }
                }
                _ => {}
            }
        }
        if let Operation::ExchangeId(args) = last {
            // To the one real server, each member is another client.
            owner.extend([args.owner, &[self.who as u8]].concat());
            operations[0] =
                Operation::ExchangeId(ExchangeIdArgs { owner: &owner, flags: 0, ..args });
        }
        script.seen.push((self.who, op, offset));
        let refusal =
            script.refusal.filter(|(refused, _)| *refused == op).map(|(_, status)| status);
        let answer = match (fault, op) {
            (Some(Fault::Dies), Op::Commit) => return false,
            (Some(Fault::Fences), Op::Read | Op::Write) => Some((Status::PnfsNoLayout, Vec::new())),
            _ => refusal
                .map(|status| (status, Vec::new()))
                .or(script.answer(&last).map(|it| (Status::Ok, it))),
        };
        if answer.is_some() {
            (_, data) = (operations.pop(), Vec::new());
        }
        if fault.is_some() {
            data.fill(0);
        }
        self.pending.insert(xid(message), (op, answer));
        let call = CompoundCall { operations: operations.len() as u32, ..call };
        *message = [encoded(&[header]), encoded(&[call]), encoded(&operations), data].concat();
        true
    }

    fn reply(&mut self, message: &mut Vec<u8>, _: Kind) -> bool {
        let forgets = self.script.lock().unwrap().fault == Some((self.who, Fault::Forgets));
        match self.pending.remove(&xid(message)) {
            Some((Op::ExchangeId, _)) => {
                let role = if self.who == MDS {
                    exchange_flags::USE_PNFS_MDS
                } else {
                    exchange_flags::USE_PNFS_DS
                };
                message[STATUS_AT + 33] = (role >> 16) as u8;
            }
            // The real server may have made it stable, unasked.
            Some((Op::Write, None)) => *word_from_end(message, 12) = [0; 4],
            Some((Op::Commit, _)) if forgets => word_from_end(message, 4)[0] ^= 1,
            Some((op, Some((status, result)))) if message[STATUS_AT..][..4] == [0; 4] => {
                message[STATUS_AT..][..4].copy_from_slice(&encoded(&[status]));
                message[STATUS_AT + 11] += 1;
                message.extend([encoded(&[ResultHead { op, status }]), result].concat());
            }
            _ => {}
        }
        true
    }

    fn callback(&mut self) -> Option<Vec<u8>> {
        let mut script = self.script.lock().unwrap();
        (self.who == MDS && std::mem::take(&mut script.wants_to_recall)).then_some(())?;
        let (session, stateid) = (script.session, Stateid { seqid: 2, ..LAYOUT_STATEID });
        let recalled =
            Recalled::File { handle: &script.last_handle, offset: 0, length: 1, stateid };
        let header = CallHeader {
            xid: 1,
            program: 0x4000_0000,
            version: 1,
            procedure: 1,
            credential: Credential::None,
        };
        let operations = [
            CallbackOperation::Sequence {
                session,
                sequence_id: 1,
                slot: 0,
                highest_slot: 0,
                cache_this: false,
                referring: List::EMPTY,
            },
            CallbackOperation::LayoutRecall {
                layout_type: FILES_LAYOUT,
                mode: IoMode::Any,
                changed: false,
                recalled,
            },
        ];
        let call = CallbackCall { tag: b"", minor_version: 2, ident: 0, operations: 2 };
        Some([encoded(&[header]), encoded(&[call]), encoded(&operations)].concat())
    }

    fn callback_reply(&mut self, message: &[u8]) {
        self.script.lock().unwrap().recall_status = Decoder::new(&message[STATUS_AT..]).get().ok();
    }
}
