//! NLM on the wire, against a server in this process and a stand-in for a client's daemons.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::fs::FlockOperation;
use rustix::net::{AddressFamily, SocketType};
use tempfile::TempDir;
use wirefs_proto::mount::{self, DirPath, MountResult, rpcbind};
use wirefs_proto::nfs3::{self, Handle, LookupResult, Place};
use wirefs_proto::nlm::{self, Status::*, *};
use wirefs_proto::rpc::{AuthSys, CallHeader, Credential, NFS_PROGRAM, ReplyHeader};
use wirefs_proto::xdr::{Decode, Decoder, Encode, Encoder};
use wirefs_server::config::Cluster;
use wirefs_server::watch::Control;
use wirefs_server::{Config, Server};

const PATIENCE: Duration = Duration::from_secs(60);

fn encoded(parts: &[&dyn Encode]) -> Vec<u8> {
    let mut bytes = Vec::new();
    parts.iter().for_each(|part| part.encode(&mut Encoder::new(&mut bytes)));
    bytes
}

fn header([program, version, procedure]: [u32; 3]) -> CallHeader<'static> {
    let credential = Credential::Sys(AuthSys::default());
    CallHeader { xid: 1, program, version, procedure, credential }
}

fn send(mut stream: &TcpStream, parts: &[&dyn Encode]) {
    let message = encoded(parts);
    stream
        .write_all(&[&(message.len() as u32 | 1 << 31).to_be_bytes(), &message[..]].concat())
        .unwrap();
}

/// Leaks the message, so that values can borrow from it.
fn receive(mut stream: &TcpStream) -> Option<Decoder<'static>> {
    let mut mark = [0; 4];
    stream.read_exact(&mut mark).ok()?;
    let mut message = vec![0; u32::from_be_bytes(mark) as usize & !(1 << 31)];
    stream.read_exact(&mut message).ok()?;
    Some(Decoder::new(message.leak()))
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[derive(Debug, PartialEq)]
enum Heard {
    Grant { svid: u32 },
    Restart { of: Vec<u8> },
}

/// Plays rpcbind, lockd and statd on one port of 127.0.0.2. This host has no rpc.statd.
fn run_daemons(listener: &TcpListener, accepts: &AtomicBool, heard: &mpsc::Sender<Heard>) {
    for stream in listener.incoming().flatten() {
        let Some(mut call) = receive(&stream) else { continue };
        let (program, ok) = (
            CallHeader::decode(&mut call).unwrap().program,
            ReplyHeader { xid: 1, outcome: Ok(()) },
        );
        if program == rpcbind::PROGRAM {
            send(&stream, &[&ok, &u32::from(listener.local_addr().unwrap().port())]);
        } else if program == nlm::PROGRAM {
            let TestArgs { cookie, lock, .. } = call.get().unwrap();
            let status = if accepts.load(SeqCst) { Granted } else { Denied };
            send(&stream, &[&ok, &Answer { cookie, status }]);
            _ = heard.send(Heard::Grant { svid: lock.svid });
        } else {
            send(&stream, &[&ok]);
            _ = heard
                .send(Heard::Restart { of: call.get::<nsm::Change>().unwrap().host.0.to_vec() });
        }
    }
}

struct Site {
    server: Server,
    config: Config,
    accepts_grants: Arc<AtomicBool>,
    heard: mpsc::Receiver<Heard>,
    folders: [TempDir; 2],
}

impl Site {
    fn new(options: &str) -> Self {
        Self::within(options, None)
    }

    fn within(options: &str, cluster: Option<Cluster>) -> Self {
        let folders = [TempDir::new().unwrap(), TempDir::new().unwrap()];
        fs::write(folders[1].path().join("file"), "").unwrap();
        let mut config = Config::new(folders[0].path());
        config.folders.push(folders[1].path().canonicalize().unwrap());
        config.options = format!("{options},insecure,no_root_squash").parse().unwrap();
        (config.listen, config.port, config.rdma_port) = (vec![[127, 0, 0, 1].into()], 0, None);
        config.cluster = cluster;
        let daemons = TcpListener::bind("127.0.0.2:0").unwrap();
        config.portmapper_port = daemons.local_addr().unwrap().port();
        let (accepts_grants, (tell, heard)) = (Arc::new(AtomicBool::new(true)), mpsc::channel());
        let accepts = accepts_grants.clone();
        std::thread::spawn(move || run_daemons(&daemons, &accepts, &tell));
        Self {
            server: Server::start(config.clone()).unwrap(),
            config,
            accepts_grants,
            heard,
            folders,
        }
    }

    fn restart(self) -> Self {
        drop(self.server);
        Self { server: Server::start(self.config.clone()).unwrap(), ..self }
    }

    fn file(&self) -> PathBuf {
        self.folders[1].path().join("file")
    }

    fn control(&self) -> Control {
        Control::connect(&self.config.state).unwrap()
    }

    fn next_heard(&self) -> Heard {
        self.heard.recv_timeout(PATIENCE).unwrap()
    }

    fn host(&self, number: u8) -> Host {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, number], 0))).unwrap();
        rustix::net::connect(&socket, &SocketAddr::from(([127, 0, 0, 1], self.server.port())))
            .unwrap();
        let mut host = Host { stream: socket.into(), file: Handle(b""), state: 3 };
        let path = DirPath(self.config.folders[0].as_os_str().as_bytes());
        let root = host.call([mount::PROGRAM, 3, 1], &path).get::<MountResult>().unwrap();
        let place = Place { directory: root.unwrap().root, name: b"file" };
        let found = host.call([NFS_PROGRAM, nfs3::VERSION, 3], &place).get::<LookupResult>();
        host.file = found.unwrap().unwrap().object;
        host
    }
}

struct Host {
    stream: TcpStream,
    file: Handle<'static>,
    state: u32,
}

const COOKIE: Name<'_> = Name(b"cookie");

impl Host {
    fn call(&self, procedure: [u32; 3], arguments: &dyn Encode) -> Decoder<'static> {
        send(&self.stream, &[&header(procedure), arguments]);
        let mut reply = receive(&self.stream).unwrap();
        reply.get::<ReplyHeader>().unwrap().outcome.unwrap();
        reply
    }

    fn ask(&self, procedure: Procedure, arguments: &dyn Encode) -> Status {
        let mut reply = self.call([PROGRAM, VERSION, procedure as u32], arguments);
        let Answer { cookie, status } = reply.get().unwrap();
        assert_eq!(cookie, COOKIE);
        status
    }

    fn range(&self, svid: u32, offset: u64, length: u64) -> Lock<'static> {
        Lock { caller: Name(b"node"), file: self.file, owner: Name(b""), svid, offset, length }
    }

    /// For the whole file, exclusively, without blocking.
    fn asking(&self, svid: u32) -> LockArgs<'static> {
        let (lock, state) = (self.range(svid, 0, 0), self.state);
        LockArgs { cookie: COOKIE, block: false, exclusive: true, lock, reclaim: false, state }
    }

    fn lock(&self, svid: u32) -> Status {
        self.ask(Procedure::Lock, &self.asking(svid))
    }

    fn block(&self, svid: u32) -> Status {
        self.ask(Procedure::Lock, &LockArgs { block: true, ..self.asking(svid) })
    }

    fn unlock(&self, svid: u32) {
        let arguments = UnlockArgs { cookie: COOKIE, lock: self.range(svid, 0, 0) };
        assert_eq!(self.ask(Procedure::Unlock, &arguments), Granted);
    }

    fn tell_of_restart(&self, state: u32) {
        let socket = UdpSocket::bind((self.stream.local_addr().unwrap().ip(), 0)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let change = nsm::Change { host: Name(b"node.example"), state };
        let notice = encoded(&[&header([nsm::PROGRAM, nsm::VERSION, nsm::NOTIFY]), &change]);
        socket.send_to(&notice, self.stream.peer_addr().unwrap()).unwrap();
        socket.recv(&mut [0; 64]).unwrap();
    }
}

#[test]
fn a_lock_excludes_other_owners_by_range_and_kind() {
    let site = Site::new("rw");
    let (one, other) = (site.host(2), site.host(3));
    let lock = |host: &Host, svid, exclusive, offset, length| {
        let lock = host.range(svid, offset, length);
        host.ask(Procedure::Lock, &LockArgs { exclusive, lock, ..host.asking(svid) })
    };
    assert_eq!(lock(&one, 7, false, 10, 5), Granted);
    assert_eq!(lock(&other, 7, true, 14, 1), Denied);
    assert_eq!(lock(&one, 8, true, 0, 0), Denied);
    assert_eq!(lock(&other, 7, true, 15, 0), Granted);
    assert_eq!(lock(&other, 7, false, 0, 15), Granted);
    assert_eq!(lock(&other, 7, false, u64::MAX, 2), TooBig);

    let test = TestArgs { cookie: COOKIE, exclusive: false, lock: one.range(7, 0, 0) };
    let mut reply = one.call([PROGRAM, VERSION, Procedure::Test as u32], &test);
    assert_eq!(reply.get::<Answer>().unwrap().status, Denied);
    let holder = Holder { exclusive: true, svid: 7, owner: Name(b""), offset: 15, length: 0 };
    assert_eq!(Holder::decode(&mut reply), Ok(holder));
}

#[test]
fn a_blocked_owner_is_granted_in_turn_unless_it_has_cancelled_or_gone() {
    let site = Site::new("rw");
    let (waiter, holder) = (site.host(2), site.host(3));
    assert_eq!(holder.lock(1), Granted);
    assert_eq!([waiter.block(5), waiter.block(6), waiter.block(6)], [Blocked; 3]);
    let lock = waiter.range(5, 0, 0);
    waiter
        .ask(Procedure::Cancel, &CancelArgs { cookie: COOKIE, block: true, exclusive: true, lock });
    holder.unlock(1);
    assert_eq!(site.next_heard(), Heard::Grant { svid: 6 });
    assert_eq!(holder.lock(1), Denied);

    site.accepts_grants.store(false, SeqCst);
    assert_eq!(waiter.block(7), Blocked);
    waiter.unlock(6);
    assert_eq!(site.next_heard(), Heard::Grant { svid: 7 });
    eventually(|| holder.lock(1) == Granted);
}

#[test]
fn a_lock_excludes_local_programs() {
    let site = Site::new("rw");
    let (host, local) = (site.host(2), fs::File::options().write(true).open(site.file()).unwrap());
    let lock_locally = || rustix::fs::fcntl_lock(&local, FlockOperation::NonBlockingLockExclusive);
    assert_eq!(host.lock(1), Granted);
    assert!(lock_locally().is_err());
    host.unlock(1);
    lock_locally().unwrap();
}

#[test]
fn a_host_that_restarts_loses_only_its_own_old_locks() {
    let site = Site::new("rw");
    let (mut crashed, other) = (site.host(2), site.host(3));
    let lock_byte = |host: &Host, svid| {
        host.ask(
            Procedure::Lock,
            &LockArgs { lock: host.range(svid, svid.into(), 1), ..host.asking(svid) },
        )
    };
    assert_eq!([lock_byte(&crashed, 1), lock_byte(&other, 3)], [Granted; 2]);
    crashed.state = 5;
    assert_eq!(lock_byte(&crashed, 2), Granted);
    crashed.tell_of_restart(5);
    eventually(|| lock_byte(&other, 1) == Granted);
    assert_eq!([lock_byte(&other, 2), lock_byte(&crashed, 3)], [Denied; 2]);
}

#[test]
fn a_restart_keeps_a_lock_for_its_holder_and_waits_for_nobody_else() {
    let site = Site::new("rw");
    let (holder, idle) = (site.host(2), site.host(3));
    assert_eq!(idle.lock(1), Granted);
    idle.unlock(1);
    assert_eq!(holder.lock(1), Granted);
    let site = site.restart();
    assert_eq!(site.next_heard(), Heard::Restart { of: b"127.0.0.1".to_vec() });
    let (holder, idle) = (site.host(2), site.host(3));
    let reclaim =
        |host: &Host| host.ask(Procedure::Lock, &LockArgs { reclaim: true, ..host.asking(1) });
    assert_eq!(
        [idle.lock(1), reclaim(&idle), reclaim(&holder)],
        [GracePeriod, GracePeriod, Granted]
    );
    let status = site.control().status().unwrap();
    let [client] = &status.clients[..] else { panic!("{status:?}") };
    assert_eq!((&client.version[..], client.locks.len(), status.load.in_grace), ("3", 1, true));

    assert_eq!(site.control().evict("node").unwrap().len(), 1);
    eventually(|| idle.lock(1) == Granted);
    assert_eq!(reclaim(&holder), GracePeriod);
}

#[test]
fn a_read_only_export_takes_only_shared_locks_and_a_changed_handle_none() {
    let site = Site::new("ro");
    let mut host = site.host(2);
    assert_eq!(host.lock(1), ReadOnly);
    assert_eq!(
        host.ask(Procedure::Lock, &LockArgs { exclusive: false, ..host.asking(1) }),
        Granted
    );
    let changed = host.file.0.to_vec().leak();
    *changed.last_mut().unwrap() ^= 1;
    host.file = Handle(changed);
    assert_eq!(host.lock(1), StaleHandle);
}

#[test]
fn a_share_reservation_holds_until_it_is_given_up_or_its_host_frees_all() {
    let site = Site::new("rw");
    let (one, other) = (site.host(2), site.host(3));
    let ask = |host: &Host, procedure, access, deny| {
        let Lock { caller, file, owner, .. } = host.range(0, 0, 0);
        host.ask(
            procedure,
            &ShareArgs { cookie: COOKIE, caller, file, owner, deny, access, reclaim: false },
        )
    };
    assert_eq!([ask(&one, Procedure::Share, 3, 2), one.lock(1)], [Granted; 2]);
    assert_eq!(ask(&other, Procedure::Share, 2, 0), Denied);
    assert_eq!(ask(&one, Procedure::Unshare, 3, 2), Granted);
    assert_eq!(ask(&other, Procedure::Share, 2, 0), Granted);
    one.call(
        [PROGRAM, VERSION, Procedure::FreeAll as u32],
        &nsm::Change { host: Name(b"node"), state: 0 },
    );
    eventually(|| other.lock(1) == Granted);
}

#[test]
fn a_clusters_next_leader_has_the_holder_reclaim() {
    let (shared, own_state) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut cluster = Cluster::new(shared.path());
    cluster.data_port = 0;
    let mut site = Site::within("rw", Some(cluster));
    let leads = |site: &Site| site.control().status().unwrap().cluster.unwrap().leading;
    eventually(|| leads(&site));
    assert_eq!(site.host(2).lock(1), Granted);
    site.config.state = own_state.path().into();
    site.server = Server::start(site.config.clone()).unwrap();
    assert_eq!(site.next_heard(), Heard::Restart { of: b"127.0.0.1".to_vec() });
    eventually(|| leads(&site));
    let (holder, rival) = (site.host(2), site.host(3));
    assert_eq!(rival.lock(1), GracePeriod);
    let reclaim = LockArgs { reclaim: true, ..holder.asking(1) };
    assert_eq!(holder.ask(Procedure::Lock, &reclaim), Granted);
}

#[test]
fn garbled_calls_for_locks_and_acls_always_get_an_answer() {
    let (site, mut dice) = (Site::new("rw,async"), fastrand::Rng::with_seed(3));
    let host = site.host(3);
    let (lock, list) =
        (host.range(1, 5, 5), [1_u32, 4, 4, 1, 0, 6, 4, 0, 4, 16, 0, 4, 32, 0, 4, 0, 0]);
    let Lock { caller, file, owner, .. } = lock;
    let share =
        ShareArgs { cookie: COOKIE, caller, file, owner, deny: 0, access: 1, reclaim: false };
    let set_acl = [encoded(&[&file]), list.map(u32::to_be_bytes).concat()].concat();
    let calls = [
        ([PROGRAM, VERSION, 1], encoded(&[&TestArgs { cookie: COOKIE, exclusive: true, lock }])),
        ([PROGRAM, VERSION, 2], encoded(&[&host.asking(1)])),
        ([PROGRAM, VERSION, 4], encoded(&[&UnlockArgs { cookie: COOKIE, lock }])),
        ([PROGRAM, VERSION, 20], encoded(&[&share])),
        ([wirefs_proto::nfsacl::PROGRAM, 3, 1], encoded(&[&file, &15_u32])),
        ([wirefs_proto::nfsacl::PROGRAM, 3, 2], set_acl),
    ];
    for _ in 0..3000 {
        let (procedure, mut arguments) = calls[dice.usize(..calls.len())].clone();
        for _ in 0..dice.usize(1..4) {
            // Never 1, which could make a lock block and so call a host that is not there.
            let word = [0, 2, 7, 0x1000, u32::MAX, dice.u32(2..)][dice.usize(..6)];
            let words = arguments.as_chunks_mut().0;
            words[dice.usize(..words.len())] = word.to_be_bytes();
        }
        let header = header(procedure);
        let words = arguments.as_chunks::<4>().0.iter().take(dice.usize(..100));
        let parts: Vec<_> = words.map(|word| word as &dyn Encode).collect();
        send(&host.stream, &[&[&header as &dyn Encode], &parts[..]].concat());
        receive(&host.stream).unwrap().get::<ReplyHeader>().unwrap();
    }
}
