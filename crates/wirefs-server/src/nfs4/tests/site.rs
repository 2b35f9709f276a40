//! A server without sockets, and the hosts that call it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use wirefs_proto::nfs4::callback::{
    CallbackCall, CallbackOperation, CallbackResultHead, CallbackSequenceResult,
};
pub use wirefs_proto::nfs4::*;
use wirefs_proto::rpc::{AuthSys, CallHeader, Credential, NFS_PROGRAM, ReplyHeader};
use wirefs_proto::xdr::{Decode, Decoder, Encoder};
use wirefs_store::{Cache, Store};
use wirefs_sys::Patience;
use wirefs_sys::buffer::{Budget, Pool};
use wirefs_transport::Transport;
use wirefs_transport::server::{self as transport, BackChannel, Call, Reply, Wait};

use crate::access::{Access, AccessCache, Peer, SystemResolver, Table};
use crate::config::{Config, ExportList};
use crate::nfs4::{Local, Nfs4, Progress, Settings};
use crate::recalls::Waiting;
use crate::request::{Request, Unanswered};
use crate::watch::{self, ExportSlot, Record, Watch};

pub const LEASE: Duration = Duration::from_secs(90);
pub const GRACE: Duration = Duration::from_secs(120);
/// Paths are relative to the scratch folder.
pub const ONE_EXPORT: &str = "/data 192.0.2.0/24(rw,no_root_squash,fsid=0)";
pub const CHANNEL: Channel = Channel {
    header_padding: 0,
    max_request_bytes: 1_049_620,
    max_response_bytes: 1_049_480,
    max_cached_response_bytes: 7584,
    max_operations: 8,
    max_requests: 4,
    rdma_read_depth: None,
};

pub struct Site {
    pub nfs4: Arc<Nfs4>,
    pub now: Cell<Instant>,
    thread: RefCell<(Local, AccessCache, Cache)>,
    /// Each host's connection has the host's number.
    channels: RefCell<HashMap<u8, BackChannel>>,
    access: Access,
    store: Store,
    config: Config,
    scratch: TempDir,
}

impl Site {
    pub fn new() -> Self {
        Self::with(&["data"], ONE_EXPORT)
    }

    pub fn with(folders: &[&str], exports: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        for folder in folders {
            fs::create_dir_all(scratch.path().join(folder)).unwrap();
        }
        Self::start(scratch, exports)
    }

    fn start(scratch: TempDir, exports: &str) -> Self {
        let mut config = Config::new(scratch.path().join("state"));
        config.exports_files.push(scratch.path().join("exports"));
        config.root_folder = Some(scratch.path().into());
        let store = Store::open(&config.state).unwrap();
        let settings = Settings { lease: LEASE, grace: GRACE, v4_1: true, v4_2: true };
        let site = Self {
            nfs4: Nfs4::open(&store, settings, crate::nfs4::Role::Alone, Arc::new(|| {})).unwrap(),
            now: Instant::now().into(),
            thread: (Local::default(), AccessCache::default(), store.cache()).into(),
            channels: RefCell::default(),
            access: Access::new(&config, Arc::new(SystemResolver)),
            store,
            config,
            scratch,
        };
        site.export(exports);
        site
    }

    pub fn export(&self, exports: &str) {
        fs::write(self.path("exports"), exports).unwrap();
        let ExportList { folders, mut problems } = ExportList::load(&self.config);
        self.access.install(Table::open(&folders, &self.store, &Watch::default(), &mut problems));
    }

    /// Nothing is saved on the way down, as after SIGKILL.
    pub fn restart(self) -> Self {
        self.finish_chores();
        let Self { scratch, nfs4, thread, access, store, .. } = self;
        drop((nfs4, thread, access, store));
        Self::start(scratch, ONE_EXPORT)
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.scratch.path().join(relative)
    }

    pub fn pass(&self, time: Duration) {
        for _ in 0..time.as_secs() {
            self.now.set(self.now.get() + Duration::from_secs(1));
            self.tick();
        }
    }

    fn tick(&self) {
        self.nfs4.tick(self.now.get());
        self.finish_chores();
    }

    pub fn finish_chores(&self) {
        eventually(|| self.nfs4.chores.are_done().then_some(()));
    }

    fn channel(&self, host: u8) -> BackChannel {
        let address = SocketAddr::from(([192, 0, 2, host], 800));
        let peer = transport::Peer {
            address,
            transport: Transport::Rdma,
            security: Default::default(),
            local_port: 2049,
            local_address: None,
            connection: host.into(),
        };
        self.channels
            .borrow_mut()
            .entry(host)
            .or_insert_with(|| BackChannel::detached(peer))
            .clone()
    }

    /// Runs a call once. False if it parked.
    pub fn run(&self, call: &mut Pending, patience: Patience) -> bool {
        self.wait_after(call, patience).is_none()
    }

    /// Runs a call once, and gives what it parked for.
    pub fn wait_after(&self, call: &mut Pending, patience: Patience) -> Option<Wait> {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let credential = Credential::Sys(AuthSys { uid, gid, ..AuthSys::default() });
        let header =
            CallHeader { xid: 1, program: NFS_PROGRAM, version: 4, procedure: 1, credential };
        let peer = Peer { address: SocketAddr::from(([192, 0, 2, call.host], 800)), rdma: true };
        let (local, grants, files) = &mut *self.thread.borrow_mut();
        let (export, operation) = (ExportSlot::NONE, watch::Operation::Other);
        let record = Record { export, peer, operation, bytes: 0, failed: false, uid: 0, file: 0 };
        let (arguments, access) = (&call.arguments[..], &self.access);
        let mut request = Request {
            header: &header,
            arguments,
            peer,
            claim: crate::access::Claim::of(&header.credential),
            protection: Default::default(),
            patience,
            may_suspend: true,
            is_put_off: false,
            export: 0,
            waiting: Waiting {
                files: self.nfs4.files(),
                now: self.now.get(),
                lease: LEASE,
                since: &mut call.waiting_since,
                wait: None,
            },
            access,
            grants,
            files,
            record,
        };
        let channel = self.channel(call.host);
        let (arrived, reply, progress) =
            (Call::new(arguments, &channel), &mut call.reply, &mut call.progress);
        let served = crate::nfs4::serve(&self.nfs4, local, &mut request, &arrived, reply, progress);
        let Err(Unanswered::Park { brief }) = served else { return None };
        Some(request.waiting.wait.unwrap_or(Wait::Worker { export: 0, brief }))
    }

    /// Runs a call as far as it gets without others, and gives what it then waits for.
    fn advance(&self, call: &mut Pending) -> Option<Wait> {
        let mut wait = self.wait_after(call, Patience::Inline);
        while let Some(Wait::Worker { .. }) = wait {
            wait = self.wait_after(call, Patience::MayWait);
        }
        wait
    }

    pub fn suspends(&self, call: &mut Pending) -> bool {
        self.advance(call).is_some()
    }

    /// Time passes while the call waits.
    pub fn finish(&self, mut call: Pending) -> Answer {
        while let Some(Wait::Signal { signal, deadline }) = self.advance(&mut call) {
            self.tick();
            while !signal.is_raised() && self.now.get() < deadline {
                self.now.set(deadline.min(self.now.get() + Duration::from_secs(1)));
                self.tick();
            }
        }
        call.answer()
    }

    pub fn exchange(&self, host: u8, verifier: Verifier) -> Answer {
        let (owner, protection) = (&[b'h', b'0' + host], ProtectionAsked::None);
        let args = ExchangeIdArgs { verifier, owner, flags: 0, protection, implementation: None };
        self.finish(Pending::new(host, &[Operation::ExchangeId(args)], b""))
    }

    /// A host with a session, that has yet to send RECLAIM_COMPLETE.
    pub fn connect(&self, number: u8, verifier: Verifier) -> Host<'_> {
        self.connect_with(number, verifier, 0)
    }

    pub fn connect_callable(&self, number: u8) -> Host<'_> {
        self.connect_with(number, [0; 8], session_flags::CONN_BACK_CHAN)
    }

    fn connect_with(&self, number: u8, verifier: Verifier, flags: u32) -> Host<'_> {
        let exchanged = self.exchange(number, verifier);
        let ExchangeIdResult { client_id, sequence_id, .. } = exchanged.get();
        let create = Operation::CreateSession(CreateSessionArgs {
            client_id,
            sequence_id,
            flags,
            fore: CHANNEL,
            back: CHANNEL,
            callback_program: 0,
            callback_security: CallbackSecurity::ONLY_NONE,
        });
        let created = self.finish(Pending::new(number, &[create], b""));
        let session = created.get::<CreateSessionResult>().session;
        Host { site: self, number, client_id, session, sequence_id: 0.into() }
    }

    pub fn mount(&self, number: u8) -> Host<'_> {
        let host = self.connect(number, [0; 8]);
        host.complete_reclaim();
        host
    }

    /// A host with a back channel.
    pub fn mount_callable(&self, number: u8) -> Host<'_> {
        let host = self.connect_callable(number);
        host.complete_reclaim();
        host
    }
}

/// Waits for another thread's work.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub struct Pending {
    pub host: u8,
    pub arguments: Vec<u8>,
    pub reply: Reply,
    progress: Progress,
    waiting_since: Option<Instant>,
}

impl Pending {
    /// `data` follows each WRITE.
    pub fn new(host: u8, operations: &[Operation<'_>], data: &[u8]) -> Self {
        let mut arguments = Vec::new();
        let mut encoder = Encoder::new(&mut arguments);
        let count = operations.len() as u32;
        encoder.put(&CompoundCall { tag: b"tag", minor_version: 2, operations: count });
        for operation in operations {
            encoder.put(operation).bytes(if operation.op() == Op::Write { data } else { b"" });
        }
        // As over RDMA, all data is copied, so that the whole reply can be read here.
        let reply = Reply::new(Pool::new(Budget::new(16 << 20)), Transport::Rdma);
        Self { host, arguments, reply, progress: Progress::default(), waiting_since: None }
    }

    pub fn answer(&self) -> Answer {
        let mut bytes = Vec::new();
        assert!(self.reply.copy_from(0, &mut bytes));
        Answer(bytes)
    }
}

#[derive(Debug, PartialEq)]
pub struct Answer(pub Vec<u8>);

impl Answer {
    pub fn status(&self) -> Status {
        Decoder::new(&self.0).get().unwrap()
    }

    /// A decoder at the first result, after that of SEQUENCE, that is more than a status.
    pub fn body(&self) -> Decoder<'_> {
        use Op::*;
        let mut decoder = Decoder::new(&self.0);
        assert_eq!(decoder.get::<CompoundReply>().unwrap().tag, b"tag");
        loop {
            match decoder.get::<ResultHead>().unwrap().op {
                Sequence => _ = decoder.get::<SequenceResult>().unwrap(),
                PutFh | PutRootFh | SaveFh | Lookup | LookupParent => {}
                _ => return decoder,
            }
        }
    }

    #[track_caller]
    pub fn get<'a, T: Decode<'a>>(&'a self) -> T {
        assert_eq!(self.status(), Status::Ok);
        self.body().get().unwrap()
    }

    pub fn result<'a, T: Decode<'a>>(&'a self) -> Result<T, Status> {
        if self.status() == Status::Ok { Ok(self.get()) } else { Err(self.status()) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Opened {
    pub handle: Vec<u8>,
    pub stateid: Stateid,
}

pub struct Host<'a> {
    site: &'a Site,
    pub number: u8,
    pub client_id: u64,
    pub session: SessionId,
    pub sequence_id: Cell<u32>,
}

impl Host<'_> {
    pub fn prepare(&self, operations: &[Operation<'_>], data: &[u8], cache_this: bool) -> Pending {
        self.sequence_id.set(self.sequence_id.get() + 1);
        let (session, sequence_id) = (self.session, self.sequence_id.get());
        let sequence = SequenceArgs { session, sequence_id, slot: 0, highest_slot: 0, cache_this };
        Pending::new(self.number, &[&[Operation::Sequence(sequence)], operations].concat(), data)
    }

    /// A call that may be under way beside those of `prepare`. Each `slot` but 0 takes one.
    pub fn prepare_in(&self, slot: u32, operations: &[Operation<'_>]) -> Pending {
        let (session, cache_this) = (self.session, false);
        let sequence =
            SequenceArgs { session, sequence_id: 1, slot, highest_slot: slot, cache_this };
        Pending::new(self.number, &[&[Operation::Sequence(sequence)], operations].concat(), b"")
    }

    pub fn call(&self, operations: &[Operation<'_>]) -> Answer {
        self.site.finish(self.prepare(operations, b"", false))
    }

    pub fn on(&self, handle: &[u8], operation: Operation<'_>) -> Answer {
        self.call(&[Operation::PutFh(handle), operation])
    }

    pub fn complete_reclaim(&self) {
        assert_eq!(self.call(&[Operation::ReclaimComplete(false)]).status(), Status::Ok);
    }

    pub fn find(&self, path: &str) -> Result<Vec<u8>, Status> {
        let names = path.split_terminator('/').map(|name| match name {
            ".." => Operation::LookupParent,
            name => Operation::Lookup(name.as_bytes()),
        });
        let walk = [Operation::PutRootFh].into_iter().chain(names).chain([Operation::GetFh]);
        self.call(&walk.collect::<Vec<_>>()).result().map(<[u8]>::to_vec)
    }

    pub fn open_with(&self, at: &[u8], args: OpenArgs<'_>) -> Result<Opened, Status> {
        let answer = self.call(&[Operation::PutFh(at), Operation::Open(args), Operation::GetFh]);
        answer.result::<OpenResult>()?;
        let mut body = answer.body();
        let stateid = body.get::<OpenResult>().unwrap().stateid;
        body.get::<ResultHead>().unwrap();
        Ok(Opened { handle: body.get::<&[u8]>().unwrap().to_vec(), stateid })
    }

    /// Opens a file in the root, making it if need be.
    pub fn open(&self, name: &str, access: u32, deny: u32) -> Result<Opened, Status> {
        self.open_with(&self.find("")?, OpenArgs { access, deny, ..creating(name) })
    }

    pub fn file(&self, name: &str) -> Opened {
        self.open(name, share::BOTH, share::NONE).unwrap()
    }

    pub fn reclaim(&self, handle: &[u8]) -> Result<Opened, Status> {
        let claim = Claim::Previous { delegation_type: 0 };
        self.open_with(handle, OpenArgs { create: None, claim, ..creating("") })
    }

    pub fn close(&self, file: &Opened) -> Status {
        self.on(&file.handle, Operation::Close(CloseArgs { seqid: 0, stateid: file.stateid }))
            .status()
    }

    pub fn write(&self, file: &Opened, offset: u64, data: &[u8]) -> Status {
        let operations = [Operation::PutFh(&file.handle), writing(file.stateid, offset, data)];
        self.site.finish(self.prepare(&operations, data, false)).status()
    }

    pub fn read(&self, file: &Opened) -> Result<Vec<u8>, Status> {
        let read = Operation::Read(ReadArgs { stateid: file.stateid, offset: 0, count: 4096 });
        let answer = self.on(&file.handle, read);
        let (length, mut body) = (answer.result::<ReadResult>()?.length, answer.body());
        body.get::<ReadResult>().unwrap();
        Ok(body.bytes(length as usize).unwrap().to_vec())
    }

    pub fn status_flags(&self) -> u32 {
        let answer = self.call(&[]);
        u32::from_be_bytes(*answer.0.last_chunk().unwrap())
    }

    /// Opens a file in the root, and gives the delegation that came with it.
    pub fn delegation(&self, name: &str, access: u32) -> Option<Opened> {
        let open = Operation::Open(OpenArgs { access, ..creating(name) });
        let answer = self.call(&[Operation::PutRootFh, open]);
        let (Delegation::Read { stateid, .. }
        | Delegation::Write { stateid, .. }
        | Delegation::WriteWithTimes { stateid, .. }) = answer.get::<OpenResult>().delegation
        else {
            return None;
        };
        Some(Opened { handle: self.find(name).unwrap(), stateid })
    }

    pub fn give_back(&self, delegation: &Opened) {
        let answer = self.on(&delegation.handle, Operation::DelegReturn(delegation.stateid));
        assert_eq!(answer.status(), Status::Ok);
    }

    /// Waits for the next callback, and answers with the attributes that `look` returns.
    #[track_caller]
    pub fn answer_callback(
        &self,
        look: impl FnOnce(CallbackOperation<'_>) -> Option<Attributes<'static>>,
    ) {
        let message = eventually(|| self.site.channel(self.number).take_queued());
        let mut call = Decoder::new(&message);
        let xid = CallHeader::decode(&mut call).unwrap().xid;
        call.get::<CallbackCall>().unwrap();
        let Ok(CallbackOperation::Sequence { session, sequence_id, slot, .. }) = call.get() else {
            panic!("a callback without CB_SEQUENCE");
        };
        let (status, highest_slot, target_highest_slot, mut reply) = (Status::Ok, 3, 3, Vec::new());
        Encoder::new(&mut reply)
            .put(&ReplyHeader { xid, outcome: Ok(()) })
            .put(&CompoundReply { status, tag: b"", results: 2 })
            .put(&CallbackResultHead { op: 11, status })
            .put(&CallbackSequenceResult {
                session,
                sequence_id,
                slot,
                highest_slot,
                target_highest_slot,
            })
            .put(&CallbackResultHead { op: call.clone().u32().unwrap(), status })
            .put(&look(call.get().unwrap()).unwrap_or_default());
        self.site.nfs4.callback_replied(self.number.into(), &reply);
    }

    #[track_caller]
    pub fn await_recall(&self) -> Stateid {
        let mut recalled = None;
        self.answer_callback(|callback| {
            let CallbackOperation::Recall { stateid, .. } = callback else {
                panic!("{callback:?}")
            };
            recalled = Some(stateid);
            None
        });
        recalled.unwrap()
    }

    pub fn lock(&self, file: &Opened, lock_type: LockType, offset: u64, length: u64) -> Answer {
        self.on(&file.handle, Operation::Lock(locking(file, lock_type, offset, length)))
    }
}

pub fn creating(name: &str) -> OpenArgs<'_> {
    const MODE_644: Fattr = Fattr { mask: Bitmap::of(&[attr::MODE]), values: &[0, 0, 1, 0xa4] };
    OpenArgs {
        seqid: 0,
        access: share::BOTH,
        deny: share::NONE,
        owner: StateOwner { client_id: 0, name: b"opener" },
        create: Some(CreateHow::Unchecked { attributes: MODE_644 }),
        claim: Claim::Name { name: name.as_bytes() },
    }
}

pub fn writing(stateid: Stateid, offset: u64, data: &[u8]) -> Operation<'static> {
    let (stability, length) = (Stability::Unstable, data.len() as u32);
    Operation::Write(WriteArgs { stateid, offset, stability, length })
}

pub fn locking(file: &Opened, lock_type: LockType, offset: u64, length: u64) -> LockArgs<'static> {
    let owner = StateOwner { client_id: 0, name: b"locker" };
    let locker = Locker::New { open_seqid: 0, open: file.stateid, seqid: 0, owner };
    LockArgs { lock_type, reclaim: false, offset, length, locker }
}
