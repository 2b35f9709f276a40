//! Hands each RPC call to its program, and counts it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use wirefs_proto::gss::Flavor;
use wirefs_proto::rpc::{BadCall, CallHeader, NFS_PROGRAM, Refusal, ReplyHeader};
use wirefs_proto::xdr::Decoder;
use wirefs_proto::{mount, nfs3, nfs4, nfsacl, nlm};
use wirefs_store::Store;
use wirefs_sys::Patience;
use wirefs_transport::Transport;
use wirefs_transport::server::{Call, Peer, Reply, Service, Signal, Step, Wait};

use crate::access::{Access, AccessCache, Claim, Protection};
use crate::cluster::{Leadership, View};
use crate::config::{Config, Versions};
use crate::kerberos::{Kerberos, Signed, Verified};
use crate::mount::Mount;
use crate::nfs3::Nfs3;
use crate::nfs4::Nfs4;
use crate::nlm::Nlm;
use crate::recalls::Waiting;
use crate::request::{Request, Unanswered};
use crate::throttle::{self, Booking, Throttle, Verdict};
use crate::watch::{ExportSlot, Meter, Operation, Record, Watch};

const NULL_PROCEDURE: u32 = 0;
/// A call that waits to learn who leads is woken then, and looks by itself this often.
const DOUBT_POLL: Duration = Duration::from_secs(1);

pub(crate) struct NfsService {
    pub access: Arc<Access>,
    pub watch: Arc<Watch>,
    pub store: Store,
    pub nfs4: Arc<Nfs4>,
    pub nlm: Arc<Nlm>,
    pub member: Option<Member>,
    pub throttle: Throttle,
    versions: Versions,
    kerberos: Kerberos,
    mount: Mount,
    nfs3: Nfs3,
}

/// What a server has besides, as a member of a cluster.
pub(crate) struct Member {
    pub view: Arc<View>,
    pub data_server: Arc<Nfs4>,
    /// The data server's ports, on TCP and on RDMA.
    pub data_ports: OnceLock<(u16, Option<u16>)>,
}

impl Member {
    #[inline]
    fn is_for_data_server(&self, peer: &Peer) -> bool {
        self.data_ports.get().is_some_and(|&(tcp, rdma)| match peer.transport {
            Transport::Rdma => Some(peer.local_port) == rdma,
            _ => peer.local_port == tcp,
        })
    }
}

pub(crate) struct Local {
    grants: AccessCache,
    files: wirefs_store::Cache,
    meter: Meter,
    throttle: throttle::Local,
    nfs3: crate::nfs3::Local,
    nfs4: crate::nfs4::Local,
    data_server: crate::nfs4::Local,
}

#[derive(Default)]
pub(crate) struct Progress {
    has_run: bool,
    started: Option<Instant>,
    waiting_since: Option<Instant>,
    /// Of a call that came with RPCSEC_GSS, which can be checked only once.
    verified: Option<Box<Verified>>,
    booking: Option<Box<Booking>>,
    /// A parked COMPOUND has run in part. Any other parked call has done nothing yet.
    compound: crate::nfs4::Progress,
    nfs3: crate::nfs3::Progress,
}

/// A call whose credential has been checked, without whatever protected it.
struct Opened<'a> {
    header: &'a CallHeader<'a>,
    arguments: &'a [u8],
    claim: Option<Claim<'a>>,
    flavor: Flavor,
}

impl NfsService {
    pub fn new(
        access: Arc<Access>,
        watch: Arc<Watch>,
        store: Store,
        config: &Config,
        nfs4: Arc<Nfs4>,
        member: Option<Member>,
        throttle: Throttle,
    ) -> Self {
        let nlm = Nlm::new(nfs4.clone(), access.clone(), store.clone(), config.portmapper_port);
        let versions = config.versions;
        Self {
            access,
            watch,
            store,
            nfs4,
            nlm,
            member,
            throttle,
            versions,
            kerberos: Kerberos::default(),
            mount: Mount::default(),
            nfs3: Nfs3::new(),
        }
    }

    #[inline]
    fn waiting<'a>(&'a self, now: Instant, since: &'a mut Option<Instant>) -> Waiting<'a> {
        Waiting {
            files: self.nfs4.files(),
            now,
            lease: self.nfs4.settings.lease,
            since,
            wait: None,
        }
    }

    /// Returns when the call may run, if that is not yet.
    #[cold]
    fn await_turn(
        &self,
        local: &mut throttle::Local,
        request: &mut Request<'_>,
        booking: &mut Option<Box<Booking>>,
        is_new: bool,
    ) -> Option<Instant> {
        let (header, now) = (request.header, request.waiting.now);
        if is_new {
            let who = (request.peer.address.ip(), request.claim.map(|it| it.uid));
            let bytes = || throttle::bytes_asked(header, request.arguments);
            match self.throttle.book(local, who, bytes, (now, request.waiting.limit())) {
                Verdict::Unlimited => {}
                Verdict::Booked(booked) => *booking = Some(booked),
                Verdict::Refused => request.is_put_off = true,
            }
        }
        let starts = booking.as_ref().map(|it| it.starts).filter(|&starts| starts > now);
        request.is_put_off |= starts.is_some() && !request.may_suspend;
        starts.filter(|_| request.may_suspend)
    }

    #[inline]
    fn data_server(&self, peer: &Peer) -> Option<&Arc<Nfs4>> {
        self.member.as_ref().filter(|it| it.is_for_data_server(peer)).map(|it| &it.data_server)
    }

    /// Does what is due, and returns when to call it next. It never waits.
    pub fn tick(&self, now: Instant) -> Option<Instant> {
        let data_server = self.member.as_ref().and_then(|member| member.data_server.tick(now));
        self.nfs4.tick(now).into_iter().chain(data_server).min()
    }

    #[inline]
    fn dispatch(
        &self,
        local: &mut Local,
        call: &Call<'_>,
        reply: &mut Reply,
        progress: &mut Progress,
        patience: Patience,
    ) -> Step {
        let mut decoder = Decoder::new(call.message);
        let header = match CallHeader::decode(&mut decoder) {
            Ok(header) => header,
            Err(BadCall::Garbled) => return Step::Close,
            Err(BadCall::Refused { xid, refusal }) => return refuse(reply, xid, refusal),
        };
        let (arguments, claim) = (decoder.rest(), Claim::of(&header.credential));
        let mut opened = Opened { header: &header, arguments, claim, flavor: Flavor::Sys };
        let Some(signed) = Signed::of(&header, arguments, call.peer.into(), &self.access) else {
            return self.run(local, call, opened, reply, progress, patience);
        };
        let verify = || self.kerberos.verify(&signed, reply, patience);
        let verified = match progress.verified.take().map_or_else(verify, Ok) {
            Ok(verified) => verified,
            Err(step) => return step,
        };
        opened.arguments = verified.arguments(arguments);
        (opened.claim, opened.flavor) = (verified.claim(), verified.flavor());
        match self.run(local, call, opened, reply, progress, patience) {
            Step::Reply => verified.protect(reply).map_or(Step::Close, |()| Step::Reply),
            step => {
                progress.verified = Some(verified);
                step
            }
        }
    }

    #[inline]
    fn run(
        &self,
        local: &mut Local,
        call: &Call<'_>,
        Opened { header, arguments, claim, flavor }: Opened<'_>,
        reply: &mut Reply,
        progress: &mut Progress,
        patience: Patience,
    ) -> Step {
        let is_new = !std::mem::replace(&mut progress.has_run, true);
        if is_new {
            progress.started = local.meter.start();
        }
        if !progress.compound.has_begun() {
            reply.truncate(0);
            reply.encoder().put(&ReplyHeader { xid: header.xid, outcome: Ok(()) });
        }
        let (peer, export, operation) = (call.peer.into(), ExportSlot::NONE, Operation::Other);
        let now = progress.started.filter(|_| is_new).unwrap_or_else(Instant::now);
        let mut request = Request {
            header,
            arguments,
            peer,
            claim,
            protection: Protection { flavor, transport: call.peer.security, is_waived: false },
            patience,
            may_suspend: call.may_suspend,
            is_put_off: false,
            export: 0,
            waiting: self.waiting(now, &mut progress.waiting_since),
            access: &self.access,
            grants: &mut local.grants,
            files: &local.files,
            record: Record { export, peer, operation, bytes: 0, failed: false, uid: 0, file: 0 },
        };
        if !self.throttle.is_unused()
            && let Some(deadline) =
                self.await_turn(&mut local.throttle, &mut request, &mut progress.booking, is_new)
        {
            return Step::Suspend(Wait::Signal { signal: Signal::default(), deadline });
        }
        let (Versions { v3, v4_1, v4_2 }, data_server) =
            (self.versions, self.data_server(call.peer));
        let v3 = v3 && data_server.is_none();
        let served = match (header.program, header.version, header.procedure) {
            (NFS_PROGRAM, nfs4::VERSION, nfs4::COMPOUND) if v4_1 || v4_2 => {
                let (nfs4, local) = match data_server {
                    Some(data_server) => (data_server, &mut local.data_server),
                    None => (&self.nfs4, &mut local.nfs4),
                };
                crate::nfs4::serve(nfs4, local, &mut request, call, reply, &mut progress.compound)
            }
            (NFS_PROGRAM, nfs4::VERSION, NULL_PROCEDURE) if v4_1 || v4_2 => Ok(()),
            (NFS_PROGRAM | nfsacl::PROGRAM, nfs3::VERSION, _) if v3 => {
                self.nfs3.serve(&mut local.nfs3, &mut request, reply, &mut progress.nfs3)
            }
            (nlm::PROGRAM, nlm::VERSION, _) if v3 => {
                crate::nlm::serve(&self.nlm, &mut request, call.peer, reply)
            }
            (mount::PROGRAM, mount::VERSION, _) if v3 => self.mount.serve(&mut request, reply),
            _ => Err(Unanswered::Refused(refusal(header, Versions { v3, v4_1, v4_2 }))),
        };
        let step = match served {
            Ok(()) => Step::Reply,
            Err(Unanswered::Park { brief }) => {
                let worker = Wait::Worker { export: request.export, brief };
                return Step::Suspend(request.waiting.wait.unwrap_or(worker));
            }
            Err(Unanswered::Refused(refusal)) => refuse(reply, header.xid, refusal),
            Err(Unanswered::Close) => Step::Close,
        };
        progress.booking.iter().for_each(|it| self.throttle.settle(it, request.record.bytes));
        request.record.failed |= served.is_err();
        local.meter.record(&request.record, progress.started);
        step
    }
}

impl Service for NfsService {
    type Local = Local;
    type Progress = Progress;

    fn local(&self) -> Local {
        Local {
            grants: AccessCache::default(),
            files: self.store.cache(),
            meter: self.watch.meter(),
            throttle: Default::default(),
            nfs3: Default::default(),
            nfs4: Default::default(),
            data_server: Default::default(),
        }
    }

    fn payload_position(prefix: &[u8]) -> Option<usize> {
        let mut decoder = Decoder::new(prefix);
        let header = CallHeader::decode(&mut decoder).ok()?;
        let data = match header.version {
            nfs3::VERSION => nfs3::write_data(decoder.rest()),
            _ => nfs4::write_data(decoder.rest()),
        };
        Some(decoder.position() + data?.start)
    }

    /// Only a cluster's leader answers on the NFS port. The others send clients away, to find it.
    fn serve(
        &self,
        local: &mut Local,
        call: &Call<'_>,
        reply: &mut Reply,
        progress: &mut Progress,
        patience: Patience,
    ) -> Step {
        let Some(member) = self.member.as_ref().filter(|it| !it.is_for_data_server(call.peer))
        else {
            return self.dispatch(local, call, reply, progress, patience);
        };
        match member.view.leadership(progress.has_run) {
            Leadership::Held => match self.dispatch(local, call, reply, progress, patience) {
                // It was held up for so long that another member may have answered a resent copy.
                Step::Reply if !member.view.leads() => Step::Close,
                step => step,
            },
            Leadership::InDoubt(signal) if call.may_suspend && !progress.has_run => {
                Step::Suspend(Wait::Signal { signal, deadline: Instant::now() + DOUBT_POLL })
            }
            _ => Step::Close,
        }
    }

    /// The client resends such a call, and this copy must not run after what the client does next.
    fn is_abandoned(progress: &Progress) -> bool {
        !progress.compound.has_begun()
    }

    fn callback_replied(&self, peer: &Peer, rpc_message: &[u8]) {
        self.data_server(peer).unwrap_or(&self.nfs4).callback_replied(peer.connection, rpc_message);
    }

    fn connection_closed(&self, peer: &Peer) {
        self.data_server(peer).unwrap_or(&self.nfs4).connection_closed(peer.connection);
    }

    fn sweep(&self, local: &mut Local) -> bool {
        local.nfs4.sweep();
        local.data_server.sweep();
        self.nfs3.sweep(&mut local.nfs3)
    }
}

fn refuse(reply: &mut Reply, xid: u32, refusal: Refusal) -> Step {
    reply.truncate(0);
    reply.encoder().put(&ReplyHeader { xid, outcome: Err(refusal) });
    Step::Reply
}

fn refusal(header: &CallHeader<'_>, Versions { v3, v4_1, v4_2 }: Versions) -> Refusal {
    let low = if v3 { nfs3::VERSION } else { nfs4::VERSION };
    let high = if v4_1 || v4_2 { nfs4::VERSION } else { nfs3::VERSION };
    let only = |version| Refusal::ProgramVersion { low: version, high: version };
    match header.program {
        NFS_PROGRAM if (low..=high).contains(&header.version) => Refusal::Procedure,
        NFS_PROGRAM => Refusal::ProgramVersion { low, high },
        mount::PROGRAM if v3 => only(mount::VERSION),
        nlm::PROGRAM if v3 => only(nlm::VERSION),
        nfsacl::PROGRAM if v3 => only(nfsacl::VERSION),
        _ => Refusal::Program,
    }
}
