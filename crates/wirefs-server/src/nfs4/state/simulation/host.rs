//! A client of the simulation: what it believes that it holds, and how it answers callbacks.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use wirefs_proto::nfs4::callback::{
    CallbackCall, CallbackOperation, CallbackResultHead, CallbackSequenceResult,
};
use wirefs_proto::nfs4::{
    CallbackSecurity, Channel, CompoundReply, CreateSessionArgs, Status, session_flags,
};
use wirefs_proto::rpc::{CallHeader, ReplyHeader};
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::sync::SharedMutex;

use crate::file_state::{DelegationKind, Share};
use crate::nfs4::state::State;
use crate::nfs4::state::back_channel::CallbackPath;
use crate::nfs4::state::client::{Client, Sender, Standing};
use crate::nfs4::state::issued::StateKey;
use crate::nfs4::state::session::{Fingerprint, Session};

const CALLBACK_SLOTS: usize = 2;
const CHANNEL: Channel = Channel {
    header_padding: 0,
    max_request_bytes: 4096,
    max_response_bytes: 4096,
    max_cached_response_bytes: 0,
    max_operations: 8,
    max_requests: CALLBACK_SLOTS as u32,
    rdma_read_depth: None,
};

pub struct Wire {
    pub connection: u64,
    pub calls: SharedMutex<VecDeque<Vec<u8>>>,
}

impl CallbackPath for Wire {
    fn connection(&self) -> u64 {
        self.connection
    }

    fn send(&self, message: Vec<u8>) -> bool {
        self.calls.lock().push_back(message);
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temper {
    Obedient,
    /// It renews its lease, and answers no callback.
    Deaf,
    /// It is cut off.
    Silent,
}

/// By the file's number.
#[derive(Default)]
pub struct Beliefs {
    pub opens: BTreeMap<usize, (StateKey, Share)>,
    /// The stateid, and whether the lock is exclusive. Each covers its whole file.
    pub locks: BTreeMap<usize, (StateKey, bool)>,
    pub delegations: BTreeMap<usize, (StateKey, DelegationKind)>,
    pub recalled: Vec<StateKey>,
}

pub struct Host {
    pub session: Arc<Session>,
    pub wire: Arc<Wire>,
    pub temper: Temper,
    /// When it was last other than obedient, and when it last renewed its lease.
    pub misbehaved: Option<Instant>,
    pub renewed: Instant,
    pub beliefs: Beliefs,
    sequence_id: u32,
    callback_ids: [u32; CALLBACK_SLOTS],
}

impl Host {
    pub fn mount(state: &State, number: usize, connection: u64, now: Instant) -> Self {
        let address = SocketAddr::from(([192, 0, 2, number as u8], 800));
        let sender = Sender { uid: Some(0), address, minor_version: 2, now };
        let mut registry = state.registry();
        let name = format!("host {number}");
        let exchanged =
            registry.exchange_id(name.as_bytes(), connection.to_be_bytes(), false, sender).unwrap();
        let args = CreateSessionArgs {
            client_id: exchanged.client,
            sequence_id: exchanged.sequence_id,
            flags: session_flags::CONN_BACK_CHAN,
            fore: CHANNEL,
            back: CHANNEL,
            callback_program: 1,
            callback_security: CallbackSecurity::ONLY_NONE,
        };
        let wire = Arc::new(Wire { connection, calls: SharedMutex::default() });
        let created = registry.create_session(&args, wire.clone(), sender).unwrap();
        Self {
            session: registry.session(&created.session).unwrap().clone(),
            wire,
            temper: Temper::Obedient,
            misbehaved: None,
            renewed: now,
            beliefs: Beliefs::default(),
            sequence_id: 0,
            callback_ids: [0; CALLBACK_SLOTS],
        }
    }

    pub fn client(&self) -> &Arc<Client> {
        &self.session.client
    }

    /// False if the server has let its state go.
    pub fn renew(&mut self, now: Instant) -> bool {
        self.client().change_standing(Standing::Absent, Standing::Present);
        (self.sequence_id, self.renewed) = (self.sequence_id + 1, now);
        let request = Fingerprint {
            uid: None,
            protection: Default::default(),
            operations: 1,
            cache_this: false,
        };
        let mut slot = self.session.slot(0).unwrap();
        slot.begin(self.sequence_id, request, now).unwrap();
        slot.end(now);
        self.client().standing() == Standing::Present
    }

    /// Runs the next callback as Linux would, and returns its reply. `is_busy` has it say DELAY.
    pub fn answer(&mut self, is_busy: bool) -> Option<Vec<u8>> {
        let message = self.wire.calls.lock().pop_front()?;
        let mut call = Decoder::new(&message);
        let xid = CallHeader::decode(&mut call).unwrap().xid;
        call.get::<CallbackCall>().unwrap();
        let Ok(CallbackOperation::Sequence { session, sequence_id, slot, .. }) = call.get() else {
            panic!("a callback without CB_SEQUENCE");
        };
        let last = std::mem::replace(&mut self.callback_ids[slot as usize], sequence_id);
        let status = match call.get().unwrap() {
            _ if sequence_id == last => Status::RetryUncachedRep,
            _ if sequence_id != last + 1 => panic!("callback {sequence_id} follows {last}"),
            _ if is_busy => Status::Delay,
            CallbackOperation::Recall { stateid, .. } => {
                self.beliefs.recalled.push(stateid.other);
                Status::Ok
            }
            _ => Status::Ok,
        };
        let (highest_slot, target_highest_slot, mut reply) = (1, 1, Vec::new());
        Encoder::new(&mut reply)
            .put(&ReplyHeader { xid, outcome: Ok(()) })
            .put(&CompoundReply { status, tag: b"", results: 2 })
            .put(&CallbackResultHead { op: 11, status: Status::Ok })
            .put(&CallbackSequenceResult {
                session,
                sequence_id,
                slot,
                highest_slot,
                target_highest_slot,
            })
            .put(&CallbackResultHead { op: 4, status });
        Some(reply)
    }
}
