//! Several processes that serve one folder as a cluster.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;
use wirefs_proto::nfs4::exchange_flags::{USE_NON_PNFS, USE_PNFS_DS, USE_PNFS_MDS};
use wirefs_proto::nfs4::{Claim, IoMode, Operation, Stateid, Status, share};

use crate::session::{Opened, Session};
use crate::site::{Server, Site, eventually};

const ROLES: u32 = USE_NON_PNFS | USE_PNFS_MDS | USE_PNFS_DS;
const RECLAIM: Claim<'_> = Claim::Previous { delegation_type: 0 };

struct Member {
    server: Server,
    /// Holds its state folder and its log.
    host: Site,
}

impl Member {
    fn leads(&self) -> bool {
        self.host.run("status --leading").0 == 0
    }

    fn standings(&self) -> Vec<String> {
        let status: Value = serde_json::from_str(&self.host.run("status --json").1).unwrap();
        let members = status["cluster"]["members"].as_array().unwrap().iter();
        let mut all: Vec<_> =
            members.map(|it| it["standing"].as_str().unwrap().to_owned()).collect();
        all.sort();
        all
    }
}

/// Holds the cluster's folder, and the export `a` with the file `big`.
struct Shared(Site);

impl Shared {
    fn new() -> Self {
        let site = Site::new();
        site.write("a/big", &"old ".repeat(1 << 20), 0o666);
        Self(site)
    }

    fn words(&self, more: &str) -> String {
        let (export, folder) = (self.0.path("a"), self.0.path("cluster"));
        format!(
            "{} --cluster {} --allow 127.0.0.0/29 -o insecure{more}",
            export.display(),
            folder.display()
        )
    }

    fn join(&self, more: &str) -> Member {
        let host = Site::new();
        Member { server: host.serve(&self.words(more)), host }
    }

    /// The first leads.
    fn members<const N: usize>(&self, more: &str) -> [Member; N] {
        let members: [Member; N] = std::array::from_fn(|_| self.join(more));
        eventually("all serve", || members[0].standings() == ["serving"; N]);
        members
    }

    fn open(&self, session: &mut Session, name: &str, access: u32) -> Result<Opened, Status> {
        let handle = session.find(&self.0.path(name));
        session.open(&handle, access, Claim::Handle)
    }

    /// A client with `big` open for writing.
    fn writer(&self, leader: &Member, host: u8) -> (Session, Opened) {
        let mut session = Session::mount(leader.server.port, host);
        let file = self.open(&mut session, "a/big", share::BOTH).unwrap();
        (session, file)
    }

    fn stored(&self) -> String {
        fs::read_to_string(self.0.path("a/big")).unwrap()[..3].to_owned()
    }
}

#[test]
fn every_member_serves_a_large_file_and_only_the_leader_a_small_one() {
    let shared = Shared::new();
    let members = shared.members::<3>("");
    let (mut session, big) = shared.writer(&members[0], 1);
    assert_eq!(session.flags & ROLES, USE_PNFS_MDS);
    let striped = session.layout(&big, IoMode::ReadWrite).unwrap();
    assert_eq!(striped.ports.len(), 3);
    for (&port, text) in striped.ports.iter().zip(["one", "two", "six"]) {
        let mut data = Session::mount(port, 1);
        assert_eq!(data.flags & ROLES, USE_PNFS_DS);
        assert_eq!(data.read(&striped.file, 3), Ok(shared.stored()));
        assert_eq!(data.write(&striped.file, text), Ok(()));
        assert_eq!(session.read(&big, 3).unwrap(), text);
    }
    let small = shared.open(&mut session, "a/file", share::READ).unwrap();
    assert_eq!(session.layout(&small, IoMode::Read).err(), Some(Status::LayoutUnavailable));

    let mut to_standby = crate::wire::Caller::new(&members[1].server, 1);
    assert!(to_standby.try_exchange([100_003, 4, 0], &0_u32, b"").is_err());
    let (_, listing, _) = members[1].host.run("status");
    assert!(
        listing.contains("Standing by") && listing.matches("standby").count() == 2,
        "{listing}"
    );
}

#[test]
fn a_data_server_asks_no_less_than_the_leader() {
    let shared = Shared::new();
    let members = shared.members::<2>("");
    let mut session = Session::mount(members[0].server.port, 1);
    let big = shared.open(&mut session, "a/big", share::READ).unwrap();
    assert_eq!(session.layout(&big, IoMode::ReadWrite).err(), Some(Status::OpenMode));
    let striped = session.layout(&big, IoMode::Read).unwrap();
    let mut data = Session::mount(striped.ports[1], 1);
    assert_eq!(data.write(&striped.file, "new"), Err(Status::PnfsNoLayout));
    assert_eq!(data.read(&big, 3), Err(Status::BadHandle));
    assert_eq!(session.read(&striped.file, 3), Err(Status::BadHandle));
    for at in 0..striped.file.handle.len() {
        let mut forged = striped.file.clone();
        forged.handle[at] ^= 1;
        assert!(data.read(&forged, 3).is_err() && data.write(&forged, "new").is_err(), "byte {at}");
    }
    let anonymous = Opened { stateid: Stateid::ANONYMOUS, ..striped.file.clone() };
    assert_eq!(data.read(&anonymous, 3), Err(Status::BadStateid));
    assert_eq!(data.call(&[Operation::PutRootFh]).err(), Some(Status::NotSupp));

    // A session that an admitted host has made does not admit another.
    let admitted =
        std::mem::replace(&mut data.caller, crate::wire::Caller::to_port(striped.ports[1], 9));
    assert_eq!(data.read(&striped.file, 3), Err(Status::Access));
    data.caller = admitted;
    assert_eq!(data.read(&striped.file, 3).unwrap(), "old");
    if rustix::process::geteuid().is_root() {
        shared.0.write("a/big", "old", 0o600);
        eventually("the mode counts", || data.read(&striped.file, 3) == Err(Status::Access));
    }
    assert_eq!(shared.stored(), "old");
}

#[test]
fn an_evicted_client_is_fenced_before_another_gets_its_lock() {
    let shared = Shared::new();
    let members = shared.members::<3>("");
    let [(mut first, held), (mut second, wanted)] =
        [1, 2].map(|host| shared.writer(&members[0], host));
    first.lock(&held, false).unwrap();
    let striped = first.layout(&held, IoMode::ReadWrite).unwrap();
    let others = second.layout(&wanted, IoMode::ReadWrite).unwrap();
    let mut data: Vec<_> = striped.ports.iter().map(|&port| Session::mount(port, 1)).collect();
    assert_eq!(members[0].host.run("evict 127.0.0.1").0, 0);
    eventually("the lock is free", || second.lock(&wanted, false).is_ok());
    for data in &mut data {
        assert_eq!(data.write(&striped.file, "bad"), Err(Status::PnfsNoLayout));
        assert_eq!(data.write(&others.file, "new"), Ok(()));
    }
}

#[test]
fn locks_outlive_a_leader_and_its_layouts_do_not() {
    let shared = Shared::new();
    let [leader, others @ ..] = shared.members::<3>("");
    let (mut session, file) = shared.writer(&leader, 1);
    session.lock(&file, false).unwrap();
    let old = session.layout(&file, IoMode::ReadWrite).unwrap();
    drop(leader);
    eventually("a takeover", || others.iter().any(Member::leads));
    let leader = others.iter().find(|member| member.leads()).unwrap();

    let mut rival = Session::mount(leader.server.port, 2);
    assert_eq!(shared.open(&mut rival, "a/big", share::BOTH).err(), Some(Status::Grace));
    let mut session = Session::connect(leader.server.port, 1);
    let file = session.open(&file.handle, share::BOTH, RECLAIM).unwrap();
    session.lock(&file, true).unwrap();
    session.call(&[Operation::ReclaimComplete(false)]).unwrap();
    eventually("the grace ends", || shared.open(&mut rival, "a/big", share::BOTH).is_ok());
    let wanted = shared.open(&mut rival, "a/big", share::BOTH).unwrap();
    assert_eq!(rival.lock(&wanted, false), Err(Status::Denied));

    let new = session.layout(&file, IoMode::ReadWrite).unwrap();
    assert_eq!(new.ports.len(), 2);
    for port in new.ports {
        let mut data = Session::mount(port, 1);
        assert_eq!(data.write(&old.file, "bad"), Err(Status::PnfsNoLayout));
        assert_eq!(data.write(&new.file, "new"), Ok(()));
    }
}

#[test]
fn a_leader_that_was_paused_serves_nothing_that_waited_for_it() {
    let shared = Shared::new();
    let [paused, successor] = shared.members(" --failover-time 4");
    let (mut session, file) = shared.writer(&paused, 1);
    session.lock(&file, false).unwrap();
    let striped = session.layout(&file, IoMode::ReadWrite).unwrap();
    let mut data: Vec<_> = striped.ports.iter().map(|&port| Session::mount(port, 1)).collect();
    paused.server.signal(Signal::STOP);
    eventually("a takeover", || successor.leads());

    // The kernel still has the lock that the paused leader took for this client.
    let mut moved = Session::connect(successor.server.port, 1);
    let reopened = moved.open(&file.handle, share::BOTH, RECLAIM).unwrap();
    moved.lock(&reopened, true).unwrap();
    moved.write(&reopened, "new").unwrap();
    paused.server.signal(Signal::CONT);
    assert_eq!(session.try_write(&file, "bad"), None);
    eventually("it serves data again", || successor.standings() == ["serving"; 2]);
    data.iter_mut()
        .for_each(|it| assert_eq!(it.write(&striped.file, "bad"), Err(Status::PnfsNoLayout)));
    assert!(!paused.leads());
    assert_eq!(shared.stored(), "new");

    let local = fs::File::options().write(true).open(shared.0.path("a/big")).unwrap();
    let operation = rustix::fs::FlockOperation::NonBlockingLockExclusive;
    assert!(rustix::fs::fcntl_lock(&local, operation).is_err());
}

#[test]
fn draining_hands_the_lead_over_but_needs_a_successor() {
    let shared = Shared::new();
    let [first] = shared.members("");
    let (status, _, log) = first.host.run("drain");
    assert!(status == 1 && log.contains("no other member"), "{log}");
    let second = shared.join("");
    eventually("both serve", || first.standings() == ["serving"; 2]);
    assert_eq!(first.host.run("drain").0, 0);
    eventually("the other leads", || second.leads());
    assert!(!first.leads());
    eventually("one is drained", || second.standings() == ["drained", "serving"]);
}

#[test]
fn a_member_that_differs_says_why_it_does_not_start() {
    let shared = Shared::new();
    let _leader = shared.members::<1>(",fsid=7");
    let refusal = |words: String| {
        let host = Site::new();
        let output = host.serve_command(&words).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    let log = refusal(shared.words(",fsid=7,ro"));
    assert!(log.contains("its exports differ") && log.contains(",ro,"), "{log}");
    let log = refusal(shared.words(""));
    assert!(log.contains("the leader does not export"), "{log}");
    let [a, b] = ["a", "b"].map(|name| shared.0.path(name).display().to_string());
    let log = refusal(shared.words(",fsid=7").replace(&a, &b));
    assert!(log.contains("is not coherent with the leader's"), "{log}");
}

#[test]
fn a_single_server_becomes_a_cluster_with_its_handles_and_clients() {
    let (shared, host) = (Shared::new(), Site::new());
    let alone =
        host.serve(&format!("{} --allow 127.0.0.1 -o insecure", shared.0.path("a").display()));
    let mut session = Session::mount(alone.port, 1);
    assert_eq!(session.flags & ROLES, USE_NON_PNFS);
    let file = shared.open(&mut session, "a/big", share::BOTH).unwrap();
    assert_eq!(session.layout(&file, IoMode::Read).err(), Some(Status::NotSupp));
    drop(alone);

    let (founder, newcomer) = (host.serve(&shared.words("")), shared.join(""));
    drop(founder);
    eventually("a takeover", || newcomer.leads());
    let mut session = Session::connect(newcomer.server.port, 1);
    let file = session.open(&file.handle, share::BOTH, RECLAIM).unwrap();
    assert_eq!(session.read(&file, 3).unwrap(), "old");
}
