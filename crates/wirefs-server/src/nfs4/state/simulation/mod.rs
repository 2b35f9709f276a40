//! Clients open, lock and return files at random, lose connections, ignore recalls and fall silent.
//! There is no thread, socket, disk or real time, so a seed replays exactly:
//! `SEED=7 cargo test -p wirefs-server simulation -- --nocapture` prints its run.

mod host;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_proto::nfs4::{Status, share};
use wirefs_store::{FileId, Handle};
use wirefs_transport::server::Signal;

use super::State;
use super::account::Offer;
use super::client::Standing;
use super::common::Common;
use super::holdings::Resources;
use super::issued::{StateKey, Target};
use crate::file_state::{Conflict, DelegationKind, FileTable, Intent, Lock, Range, Share};
use host::{Host, Temper, Wire};

const HOSTS: usize = 4;
const FILES: usize = 4;
const STEPS: usize = 4000;
const LEASE: Duration = Duration::from_secs(32);
const TICK: Duration = Duration::from_millis(500);

fn target(file: usize) -> Target {
    let mut bytes = [0; 30];
    (bytes[0], bytes[14]) = (1, file as u8);
    Target {
        handle: Handle::from_bytes(&bytes).unwrap(),
        id: FileId { device: 1, inode: file as u64 },
    }
}

struct World {
    state: State,
    hosts: Vec<Host>,
    dice: fastrand::Rng,
    now: Instant,
    connections: u64,
    /// Calls that wait: what for, since when, and on which file.
    suspended: Vec<(Signal, Instant, usize)>,
    trace: Vec<String>,
    seen: BTreeMap<&'static str, usize>,
}

impl World {
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let common = Common::new(LEASE, 7, Arc::new(|| {}));
        let state = State::new(Arc::new(FileTable::new(now)), common, Vec::new(), now);
        let hosts =
            (0..HOSTS).map(|number| Host::mount(&state, number, number as u64, now)).collect();
        let (dice, connections) = (fastrand::Rng::with_seed(seed), HOSTS as u64);
        let (suspended, trace, seen) = Default::default();
        Self { state, hosts, dice, now, connections, suspended, trace, seen }
    }

    fn note(&mut self, event: &'static str, host: usize, file: usize) {
        *self.seen.entry(event).or_default() += 1;
        self.trace.push(format!("{event}: host {host}, file {file}"));
    }

    fn step(&mut self) {
        let (host, file) = (self.dice.usize(..HOSTS), self.dice.usize(..FILES));
        let action = self.dice.u32(..100);
        match action {
            0..20 => (0..self.dice.u32(1..6)).for_each(|_| self.pass_time()),
            20..23 => self.write_without_state(file),
            23..25 => self.change_temper(host),
            _ if self.hosts[host].temper == Temper::Silent || !self.renew(host) => {}
            25..50 => self.open(host, file),
            50..75 => self.close(host, file),
            75..87 => self.lock(host, file),
            87..95 => self.unlock(host, file),
            _ => self.reconnect(host),
        }
        self.check_losses();
        self.check_exclusion();
    }

    fn pass_time(&mut self) {
        self.now += TICK;
        for host in 0..HOSTS {
            if self.hosts[host].temper != Temper::Obedient {
                self.hosts[host].misbehaved = Some(self.now);
            }
            if self.hosts[host].temper != Temper::Silent && self.renew(host) {
                self.serve_callbacks(host);
            }
        }
        self.state.tick(self.now);
        self.state.settle(self.state.take_unsettled(), self.now);
        self.suspended.retain(|(signal, ..)| !signal.is_raised());
        for (_, since, file) in &self.suspended {
            assert!(self.now <= *since + LEASE, "a call has waited a whole lease for file {file}");
        }
    }

    fn change_temper(&mut self, host: usize) {
        let tempers = [Temper::Obedient, Temper::Obedient, Temper::Deaf, Temper::Silent];
        self.hosts[host].temper = self.dice.choice(tempers).unwrap();
    }

    /// False if the host had to mount again.
    fn renew(&mut self, host: usize) -> bool {
        let was_absent = self.hosts[host].client().standing() == Standing::Absent;
        if self.hosts[host].renew(self.now) {
            if was_absent {
                self.note("came back", host, 0);
            }
            return true;
        }
        self.connections += 1;
        self.hosts[host] = Host::mount(&self.state, host, self.connections, self.now);
        self.note("mounted again", host, 0);
        false
    }

    /// A callback may have run although its reply is lost.
    fn reconnect(&mut self, host: usize) {
        self.hosts[host].answer(false);
        self.state.connection_closed(self.hosts[host].wire.connection, self.now);
        assert_ne!(self.hosts[host].client().status_flags(), 0, "the client is not told");
        self.connections += 1;
        let wire = Arc::new(Wire { connection: self.connections, calls: Default::default() });
        let session = self.hosts[host].session.id;
        self.state.registry().bind_back_channel(&session, wire.clone(), self.now).unwrap();
        self.hosts[host].wire = wire;
    }

    fn serve_callbacks(&mut self, host: usize) {
        if self.hosts[host].temper != Temper::Obedient {
            return;
        }
        while let Some(reply) = self.hosts[host].answer(self.dice.u32(..5) == 0) {
            self.state.callback_replied(self.hosts[host].wire.connection, &reply, self.now);
        }
        let client = self.hosts[host].client().clone();
        for key in std::mem::take(&mut self.hosts[host].beliefs.recalled) {
            if let Ok(released) = self.state.account(&client, self.now).return_delegation(&key) {
                let file = released.file.inode as usize;
                self.hosts[host].beliefs.delegations.remove(&file);
                self.trace.push(format!("returned: host {host}, file {file}"));
                *self.seen.entry("returned").or_default() += 1;
            }
        }
    }

    fn suspend(&mut self, signal: Signal, host: usize, file: usize) {
        self.suspended.push((signal, self.now, file));
        self.note("suspended", host, file);
    }

    fn open(&mut self, host: usize, file: usize) {
        let access =
            self.dice.choice([share::READ, share::READ, share::WRITE, share::BOTH]).unwrap();
        let deny = if self.dice.u32(..10) == 0 { self.dice.u32(1..=3) } else { share::NONE };
        let kind = if access == share::READ { DelegationKind::Read } else { DelegationKind::Write };
        let mut offer = Some(Offer {
            kind,
            has_times: false,
            is_brief: access == share::WRITE,
            replaces_open: self.dice.bool(),
            is_reclaim: false,
            change: 0,
            resources: Resources::default(),
        });
        let (client, wanted) = (self.hosts[host].client().clone(), Share { access, deny });
        let mut account = self.state.account(&client, self.now);
        offer.take_if(|_| !account.has_room_for_delegation());
        let opened =
            account.open(target(file), b"owner", wanted, &mut Resources::default(), &mut offer);
        drop(account);
        let opened = match opened {
            Err(Conflict::Passing(signal)) => return self.suspend(signal, host, file),
            Err(Conflict::Lasting(_)) => return self.note("share denied", host, file),
            Ok(opened) => opened,
        };
        if let Some(stateid) = opened.open {
            let opens = &mut self.hosts[host].beliefs.opens;
            let (_, share) = opens.entry(file).or_insert((stateid.other, wanted));
            *share = share.union(wanted);
            self.note("opened", host, file);
        }
        if let Some(stateid) = opened.delegation {
            self.hosts[host].beliefs.delegations.insert(file, (stateid.other, kind));
            self.note("delegated", host, file);
        }
    }

    fn close(&mut self, host: usize, file: usize) {
        let Some((key, _)) = self.hosts[host].beliefs.opens.remove(&file) else { return };
        self.hosts[host].beliefs.locks.remove(&file);
        self.state.account(self.hosts[host].client(), self.now).close(&key).unwrap();
        self.note("closed", host, file);
    }

    fn lock(&mut self, host: usize, file: usize) {
        let Some(&(open, share)) = self.hosts[host].beliefs.opens.get(&file) else { return };
        let (client, exclusive) = (self.hosts[host].client().clone(), share.access != share::READ);
        let owner = self.state.account(&client, self.now).lock_owner(b"locker");
        let wanted = Lock { owner, range: Range::ALL, exclusive };
        match self.state.files.with(target(file).id, self.now, |state| state.check_lock(&wanted)) {
            Err(Conflict::Passing(signal)) => self.suspend(signal, host, file),
            Err(Conflict::Lasting(_)) => self.note("lock denied", host, file),
            Ok(()) => {
                let stateid = self.state.account(&client, self.now).lock(&open, wanted).unwrap();
                self.hosts[host].beliefs.locks.insert(file, (stateid.other, exclusive));
                self.note("locked", host, file);
            }
        }
    }

    fn unlock(&mut self, host: usize, file: usize) {
        let Some((key, _)) = self.hosts[host].beliefs.locks.remove(&file) else { return };
        self.state.account(self.hosts[host].client(), self.now).unlock(&key, Range::ALL).unwrap();
    }

    /// As NFSv3 does.
    fn write_without_state(&mut self, file: usize) {
        if let Err(signal) =
            self.state.files.recall_for(target(file).id, None, Intent::Write, self.now)
        {
            return self.suspend(signal, HOSTS, file);
        }
        let is_cached = self.hosts.iter().any(|host| host.beliefs.delegations.contains_key(&file));
        assert!(!is_cached, "file {file} changed under a delegation");
        self.note("written", HOSTS, file);
    }

    /// Only a client that has misbehaved loses anything, and it is told.
    fn check_losses(&mut self) {
        for number in 0..HOSTS {
            let (host, now) = (&mut self.hosts[number], self.now);
            let client = host.client().clone();
            let status = |key: &StateKey| {
                let issued = client.holdings().issued(key).cloned();
                issued.ok_or(Status::BadStateid)?.check(client.id, 0)
            };
            if client.standing() == Standing::Expired {
                assert!(host.renewed + LEASE <= now, "host {number} expired within its lease");
                if !std::mem::take(&mut host.beliefs).opens.is_empty() {
                    self.note("expired with state", number, 0);
                }
                continue;
            }
            let keys = host.beliefs.opens.values().map(|it| it.0);
            keys.chain(host.beliefs.locks.values().map(|it| it.0))
                .for_each(|key| status(&key).unwrap());
            let lost = host.beliefs.delegations.iter().filter(|(_, (key, _))| status(key).is_err());
            for (file, key) in lost.map(|(&file, &(key, _))| (file, key)).collect::<Vec<_>>() {
                let host = &mut self.hosts[number];
                assert!(host.misbehaved.is_some_and(|last| now < last + LEASE), "revoked unfairly");
                assert_eq!(
                    (status(&key), client.status_flags() != 0),
                    (Err(Status::DelegRevoked), true)
                );
                host.beliefs.delegations.remove(&file);
                self.state.account(&client, now).free(&key).unwrap();
                self.note("revoked", number, file);
            }
        }
    }

    /// No two hosts believe things that cannot both be true.
    fn check_exclusion(&self) {
        let pairs = (0..HOSTS).flat_map(|one| (0..HOSTS).map(move |other| (one, other)));
        for (one, other) in pairs.filter(|(one, other)| one != other) {
            let (mine, theirs) = (&self.hosts[one].beliefs, &self.hosts[other].beliefs);
            for (file, (_, kind)) in &mine.delegations {
                let Share { access, deny } =
                    theirs.opens.get(file).map(|it| it.1).unwrap_or_default();
                assert!(access & share::WRITE == 0 && deny & share::READ == 0, "file {file}");
                let is_shared = access != 0 || theirs.delegations.contains_key(file);
                assert!(*kind == DelegationKind::Read || !is_shared, "file {file}");
            }
            for (file, (_, share)) in &mine.opens {
                assert!(theirs.opens.get(file).is_none_or(|(_, it)| it.access & share.deny == 0));
            }
            for (file, (_, exclusive)) in &mine.locks {
                assert!(!(*exclusive && theirs.locks.contains_key(file)), "file {file}");
            }
        }
    }
}

fn run(seed: u64) -> World {
    let mut world = World::new(seed);
    (0..STEPS).for_each(|_| world.step());
    for host in &world.hosts {
        world.state.registry().evict(host.client().id);
    }
    world.state.settle(world.state.take_unsettled(), world.now);
    let World { state, suspended, .. } = &world;
    assert!(suspended.iter().all(|(signal, ..)| signal.is_raised()), "seed {seed}");
    let left = [&state.common.opens, &state.common.delegations, &state.common.locks];
    assert_eq!(left.map(|tally| tally.clones()), [0; 3], "seed {seed}");
    assert!(!state.files.restricts_any(Intent::Alter) && state.files.locked_ranges() == 0);
    world
}

#[test]
fn state_stays_exclusive_and_nobody_waits_longer_than_a_lease() {
    if let Ok(seed) = std::env::var("SEED") {
        return println!("{}", run(seed.parse().unwrap()).trace.join("\n"));
    }
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in 0..24 {
        println!("seed {seed}");
        run(seed)
            .seen
            .into_iter()
            .for_each(|(event, count)| *seen.entry(event).or_default() += count);
    }
    let rare =
        ["revoked", "expired with state", "came back", "returned", "lock denied", "share denied"];
    assert!(rare.iter().all(|event| seen.get(event) >= Some(&10)), "{seen:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(1).trace, run(1).trace);
    assert_ne!(run(1).trace, run(2).trace);
}
