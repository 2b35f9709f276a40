//! Answers the agent's RPC program.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use wirefs_proto::rpc::{AuthError, BadCall, CallHeader, Refusal, ReplyHeader};
use wirefs_proto::xdr::Decoder;
use wirefs_sys::Patience;
use wirefs_sys::sync::SharedMutex;
use wirefs_transport::MAX_PAYLOAD_BYTES;
use wirefs_transport::server::{Call, Placement, Reply, Service, Step, Wait};

use super::address_toward;
use super::disk::Disk;
use super::protocol::{self, CONTROL_BYTES_LIMIT, Description, Request};
use crate::gate::Gate;
use crate::host::{System, Watch};
use crate::{Error, Result};

pub struct AgentService {
    gate: Arc<Gate>,
    ports: Description,
    disk: Option<Disk>,
    watch: SharedMutex<Option<Watch>>,
}

impl AgentService {
    pub fn new(gate: Arc<Gate>, ports: Description, disk: Option<Disk>) -> Self {
        Self { gate, ports, disk, watch: SharedMutex::new(None) }
    }

    pub fn tidy(&self) {
        self.disk.iter().for_each(Disk::tidy);
    }

    pub fn remove_scratch(&self) {
        self.disk.iter().for_each(Disk::remove_file);
    }

    fn check(&self, header: &CallHeader<'_>, peer: IpAddr) -> std::result::Result<(), Refusal> {
        let (low, high) = (protocol::VERSION, protocol::VERSION);
        match header {
            _ if !self.gate.admits(peer) => Err(Refusal::Auth(AuthError::TOO_WEAK)),
            _ if header.program != protocol::PROGRAM => Err(Refusal::Program),
            _ if header.version != protocol::VERSION => Err(Refusal::ProgramVersion { low, high }),
            _ => Ok(()),
        }
    }

    /// Appends the results to `reply`.
    fn run(
        &self,
        procedure: u32,
        arguments: &mut Decoder<'_>,
        peer: IpAddr,
        reply: &mut Reply,
    ) -> std::result::Result<(), Refusal> {
        match procedure {
            protocol::NULL => {}
            protocol::READ => {
                // The room holds zeros, or what an allowed peer once sent to be thrown away or echoed.
                let length = reply.room(arguments.u32()? as usize).len();
                reply.encoder().u32(length as u32);
                reply.attach_room(length, Placement::Direct);
            }
            protocol::WRITE => _ = arguments.opaque(MAX_PAYLOAD_BYTES)?,
            protocol::ECHO => {
                let data = arguments.opaque(MAX_PAYLOAD_BYTES)?;
                let text = arguments.opaque(MAX_PAYLOAD_BYTES)?.iter().map(|byte| !byte);
                reply.room(data.len()).iter_mut().zip(data).for_each(|(to, from)| *to = !from);
                reply.encoder().u32(data.len() as u32);
                reply.attach_room(data.len(), Placement::Direct);
                reply.encoder().opaque(&text.collect::<Vec<_>>());
            }
            protocol::CONTROL => {
                let answer = serde_json::from_slice(arguments.opaque(CONTROL_BYTES_LIMIT)?)
                    .map_err(|error| format!("this agent does not know that request: {error}"))
                    .and_then(|request| self.control(request, peer).map_err(|e| e.to_string()));
                reply.encoder().opaque(json!(answer).to_string().as_bytes());
            }
            _ => return Err(Refusal::Procedure),
        }
        Ok(())
    }

    fn control(&self, request: Request, peer: IpAddr) -> Result<Value> {
        let system = System::this();
        let no_scratch = || Error::Failed("the agent was started without --scratch".into());
        let disk = || self.disk.as_ref().ok_or_else(no_scratch);
        Ok(match request {
            Request::Describe => json!(Description {
                host: system.host(address_toward(peer)),
                scratch_file_system: self.disk.as_ref().map(|disk| disk.file_system.clone()),
                ..self.ports.clone()
            }),
            Request::Disk { load, millis } => {
                json!(disk()?.sample(load, Duration::from_millis(millis))?)
            }
            Request::Everyday { work, millis } => {
                json!(disk()?.pace(work, Duration::from_millis(millis))?)
            }
            Request::Evict { paths } => json!(disk()?.evict(&paths)),
            Request::Watch => {
                *self.watch.lock() = Some(system.watch(system.nfsd_threads()));
                Value::Null
            }
            Request::Activity => {
                let watch = self.watch.lock().take();
                json!(watch.map(Watch::finish).unwrap_or_default())
            }
            Request::Finish => {
                self.remove_scratch();
                Value::Null
            }
        })
    }
}

impl Service for AgentService {
    type Local = ();
    type Progress = ();

    fn local(&self) {}

    fn payload_position(prefix: &[u8]) -> Option<usize> {
        let mut decoder = Decoder::new(prefix);
        let header = CallHeader::decode(&mut decoder).ok()?;
        decoder
            .u32()
            .ok()
            .filter(|_| matches!(header.procedure, protocol::WRITE | protocol::ECHO))?;
        Some(decoder.position())
    }

    fn serve(
        &self,
        (): &mut (),
        call: &Call<'_>,
        reply: &mut Reply,
        (): &mut (),
        patience: Patience,
    ) -> Step {
        let (mut arguments, peer) = (Decoder::new(call.message), call.peer.address.ip());
        let (xid, checked) = match CallHeader::decode(&mut arguments) {
            Ok(header) => (header.xid, self.check(&header, peer).map(|()| header.procedure)),
            Err(BadCall::Refused { xid, refusal }) => (xid, Err(refusal)),
            Err(BadCall::Garbled) => return Step::Close,
        };
        if checked == Ok(protocol::CONTROL) && patience == Patience::Inline {
            return Step::Suspend(Wait::Worker { export: 0, brief: false });
        }
        reply.encoder().put(&ReplyHeader { xid, outcome: Ok(()) });
        let outcome =
            checked.and_then(|procedure| self.run(procedure, &mut arguments, peer, reply));
        if outcome.is_err() {
            reply.truncate(0);
            reply.encoder().put(&ReplyHeader { xid, outcome });
        }
        Step::Reply
    }
}
