//! Random work through a relay that loses and repeats messages, crashes the server and moves its
//! clock, checked against a model. The seed fixes the work and the dice; threads vary the rest.
//!
//! `WIREFS_SEEDS=100..200 cargo test --test client simulation` tries other seeds.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::net::TcpStream;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::join_all;
use wirefs_client::{Client, File, FileKind, OpenOptions};
use wirefs_proto::nfs4::Status;
use wirefs_proto::rpc::ReplyHeader;
use wirefs_proto::xdr::Decoder;

use crate::relay::{self, Kind, Meddler, Relay, kind_of, word_from_end};
use crate::site::Site;

const STEPS: usize = 100;
const LEASE: Duration = Duration::from_secs(90);
const MAX_CONNECTIONS: usize = 3;
const LANES: usize = 4;
/// Calls that run at once keep to a lane each, since overlapping ones have no defined order.
const LANE_BYTES: usize = 16 << 10;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    cuts: usize,
    late_copies: usize,
    crashes: usize,
    garbled_writes: usize,
    clock_jumps: usize,
    /// Sessions refused by the same run of the server that had granted them.
    expiries: usize,
}

struct Weather {
    site: Site,
    dice: Rng,
    has_sessions: bool,
    /// What the server has acknowledged and not committed, and so may lose.
    unstable: Vec<Range<u64>>,
    /// How much of `unstable` the latest COMMIT covers.
    committing: usize,
    delayed: Option<Vec<u8>>,
    has_served: bool,
    tally: Tally,
}

impl Weather {
    fn one_in(&mut self, chances: usize) -> bool {
        self.dice.usize(..chances) == 0
    }

    fn crash(&mut self) {
        let (path, unstable) = (self.site.export.join("data"), std::mem::take(&mut self.unstable));
        self.tally.crashes += 1;
        self.tally.garbled_writes += unstable.len();
        (self.committing, self.has_served) = (0, false);
        self.site.restart(|| {
            for range in unstable {
                let file = fs::File::options().write(true).open(&path).unwrap();
                file.write_all_at(&vec![0xdd; range.clone().count()], range.start).unwrap();
            }
        });
    }

    /// In steps, since the server takes one long jump for a stall of its own and forgives it. Half
    /// of the time the absent client's state is then needed, and taken.
    fn outlast_leases(&mut self) {
        for step in 0..=10 {
            self.site.server().tick_at(Instant::now() + LEASE * step / 8);
        }
        if self.dice.bool() {
            self.site.evict_clients();
        }
        self.tally.clock_jumps += 1;
    }

    /// A call that the network held back arrives after its retry has been answered.
    fn deliver_late(&mut self, call: &[u8]) {
        let mut stream = TcpStream::connect(("127.0.0.1", self.server_port())).unwrap();
        relay::send(&mut stream, call).and_then(|()| relay::receive(&mut stream)).unwrap();
        self.tally.late_copies += 1;
    }
}

impl Meddler for Weather {
    fn server_port(&self) -> u16 {
        self.site.server().port()
    }

    fn call(&mut self, message: &mut Vec<u8>) -> bool {
        if let Some(late) = self.delayed.take_if(|_| self.dice.usize(..20) == 0) {
            self.deliver_late(&late);
        }
        if self.one_in(150) {
            self.outlast_leases();
        }
        if self.one_in(40) {
            self.tally.cuts += 1;
            // Only a session protects against a late copy.
            self.delayed = self.has_sessions.then(|| message.clone());
            return false;
        }
        match kind_of(message) {
            Kind::Commit => self.committing = self.unstable.len(),
            Kind::Read if self.one_in(4) => halve(word_from_end(message, 4)),
            _ => {}
        }
        true
    }

    fn reply(&mut self, message: &mut Vec<u8>, call: Kind) -> bool {
        if self.one_in(100) {
            self.crash();
            return false;
        }
        if self.one_in(40) {
            self.tally.cuts += 1;
            return false;
        }
        let status = Decoder::new(&message[ReplyHeader::SUCCESS_BYTES..]).get();
        let succeeded = status == Ok(Status::Ok);
        self.has_served |= succeeded && call != Kind::Other;
        self.tally.expiries += usize::from(self.has_served && status == Ok(Status::BadSession));
        match call {
            Kind::Commit if succeeded => {
                drop(self.unstable.drain(..std::mem::take(&mut self.committing)))
            }
            // In both versions the reply ends with the count, the stability and the verifier.
            Kind::Write { offset, is_stable: false } if succeeded => {
                *word_from_end(message, 12) = [0; 4];
                if self.one_in(4) {
                    halve(word_from_end(message, 16));
                }
                let count = u32::from_be_bytes(*word_from_end(message, 16));
                self.unstable.push(offset..offset + u64::from(count));
            }
            _ => {}
        }
        true
    }
}

fn halve(count: &mut [u8; 4]) {
    *count = u32::from_be_bytes(*count).div_ceil(2).to_be_bytes();
}

struct Run {
    relay: Relay<Weather>,
    dice: Rng,
    client: Client,
    file: File,
    contents: Vec<u8>,
    folder: Client,
    names: BTreeMap<String, FileKind>,
    /// The client has met the effects of every fault up to this tally.
    met: Tally,
}

impl Run {
    fn ranges(&mut self) -> Vec<Range<usize>> {
        let range = |lane: usize| {
            let start = self.dice.usize(..LANE_BYTES);
            lane * LANE_BYTES + start..lane * LANE_BYTES + self.dice.usize(start..=LANE_BYTES)
        };
        (0..LANES).map(range).filter(|range| !range.is_empty()).collect()
    }

    async fn write(&mut self, stable: bool) {
        let mut writes = Vec::new();
        for range in self.ranges() {
            let mut buffer = self.client.buffer(range.len()).unwrap();
            self.dice.fill(&mut buffer);
            self.contents.resize(self.contents.len().max(range.end), 0);
            self.contents[range.clone()].copy_from_slice(&buffer);
            writes.push((buffer, range.start as u64));
        }
        let write = async |(buffer, offset)| match stable {
            true => self.file.write_stable_at(buffer, offset).await.unwrap(),
            false => self.file.write_at(buffer, offset).await.unwrap(),
        };
        join_all(writes.into_iter().map(write)).await;
    }

    async fn read(&mut self) {
        let ranges = self.ranges();
        let read = async |range: Range<usize>| {
            let buffer = self.client.buffer(range.len()).unwrap();
            let found = self.file.read_at(buffer, range.start as u64).await.unwrap();
            let len = self.contents.len();
            assert!(*found == self.contents[range.start.min(len)..range.end.min(len)], "{range:?}");
        };
        join_all(ranges.into_iter().map(read)).await;
    }

    /// What has been synced must be on the disk, however the server then fails.
    async fn sync_and_crash(&mut self) {
        self.file.sync().await.unwrap();
        let mut weather = self.relay.meddler();
        weather.crash();
        assert!(fs::read(weather.site.export.join("data")).unwrap() == self.contents);
    }

    async fn change_a_name(&mut self) {
        let [name, other] = [(); 2].map(|()| self.dice.choice(NAMES).unwrap());
        let (found, folder) = (self.names.get(name).copied(), &self.folder);
        let (mut after, before) = (self.names.clone(), self.met);
        let mut make = |kind| *after.entry(name.into()).or_insert(kind);
        let mut may_echo = false;
        let (outcome, should_succeed) = match self.dice.usize(..6) {
            0 => {
                may_echo = make(FileKind::Dir) == FileKind::Dir;
                (folder.create_dir(name, 0o755).await.map(drop), found.is_none())
            }
            1 => {
                may_echo = make(FileKind::Symlink) == FileKind::Symlink;
                (folder.symlink("target", name).await, found.is_none())
            }
            2 => {
                make(FileKind::File);
                let created = folder.open_with(name, OpenOptions::new().create_new(true)).await;
                (async { created?.close().await }.await, found.is_none())
            }
            3 if found != Some(FileKind::Dir) && !self.names.contains_key(other) => {
                after.extend(self.names.get(name).map(|kind| (other.into(), *kind)));
                after.remove(name);
                (folder.rename(name, other).await, found.is_some())
            }
            _ => {
                may_echo = after.remove(name).is_none();
                let removed = match found {
                    Some(FileKind::Dir) => folder.remove_dir(name).await,
                    _ => folder.remove_file(name).await,
                };
                (removed, found.is_some())
            }
        };
        let weather = self.relay.meddler();
        let was_forgotten = weather.tally.crashes > before.crashes
            || weather.tally.clock_jumps > before.clock_jumps
            || !weather.has_sessions && weather.tally.cuts > before.cuts;
        match outcome {
            Ok(()) => {
                assert!(should_succeed || may_echo && was_forgotten, "{name} in {:?}", self.names)
            }
            Err(error) => {
                let is_refusal =
                    matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound);
                assert!(!should_succeed && is_refusal, "{error}: {name} in {:?}", self.names);
            }
        }
        self.names = after;
    }

    async fn use_every_connection(&mut self) {
        self.met = self.relay.meddler().tally;
        for _ in 0..MAX_CONNECTIONS {
            assert_eq!(self.folder.metadata("").await.unwrap().kind, FileKind::Dir);
        }
    }

    async fn list(&self) {
        let (mut listing, mut found) = (self.folder.read_dir("").await.unwrap(), BTreeMap::new());
        while let Some(entry) = listing.next_entry().await.unwrap() {
            found.insert(entry.name.into_string().unwrap(), entry.metadata.kind);
        }
        assert_eq!(found, self.names);
    }

    async fn step(&mut self) {
        match self.dice.usize(..40) {
            0..12 => self.write(false).await,
            12 => self.write(true).await,
            13..20 => self.read().await,
            20 => {
                self.contents.resize(self.dice.usize(..LANES * LANE_BYTES), 0);
                self.file.set_len(self.contents.len() as u64).await.unwrap();
            }
            21 => assert_eq!(self.file.metadata().await.unwrap().len, self.contents.len() as u64),
            22 => self.sync_and_crash().await,
            23..26 => drop(self.client.metadata("data").now_or_never()),
            26..28 => self.list().await,
            28..31 => self.use_every_connection().await,
            _ => self.change_a_name().await,
        }
    }
}

async fn simulate(version: &str, seed: u64) -> Tally {
    println!("version {version}, seed {seed}");
    let mut dice = Rng::with_seed(seed);
    let site = Site::with(|config| {
        (config.lease_time, config.grace_time) = (LEASE, Duration::from_millis(50));
        config.threads = 2.try_into().ok();
    });
    fs::create_dir(site.export.join("names")).unwrap();
    fs::write(site.export.join("data"), "").unwrap();
    let relay = Relay::start(Weather {
        site,
        dice: dice.fork(),
        has_sessions: version != "3",
        unstable: Vec::new(),
        committing: 0,
        delayed: None,
        has_served: false,
        tally: Tally::default(),
    });
    let (nconnect, io_size) =
        (dice.usize(1..=MAX_CONNECTIONS), dice.choice([4096, 5000, 1 << 20]).unwrap());
    let uncommitted = dice.choice([256 << 10, 64 << 20]).unwrap();
    let options = format!(
        "?version={version}&nconnect={nconnect}&io_size={io_size}&uncommitted={uncommitted}"
    );
    let url = relay.meddler().site.url_at(relay.port, &options).parse().unwrap();
    // A first connection is not retried, so that a wrong address fails at once.
    let client = loop {
        match Client::connect(&url).await {
            Err(error)
                if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {}
            connected => break connected.unwrap(),
        }
    };
    let file = client.create("data").await.unwrap();
    let folder = client.open_dir("names").await.unwrap();
    let (contents, names, met) = Default::default();
    let mut run = Run { relay, dice, client, file, contents, folder, names, met };
    for _ in 0..STEPS {
        run.step().await;
    }
    run.sync_and_crash().await;
    run.list().await;
    run.file.close().await.unwrap();
    run.client.disconnect().await.unwrap();
    run.relay.meddler().tally
}

async fn simulate_seeds(version: &str) {
    let seeds = std::env::var("WIREFS_SEEDS").unwrap_or("0..3".into());
    let (first, end) = seeds.split_once("..").expect("WIREFS_SEEDS is FIRST..END");
    let mut tallies = Vec::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        tallies.push(simulate(version, seed).await);
    }
    println!("{tallies:?}");
    let happened = |count: fn(&Tally) -> usize| tallies.iter().map(count).sum::<usize>() > 0;
    assert!(happened(|it| it.cuts) && happened(|it| it.garbled_writes));
    assert!(version == "3" || happened(|it| it.expiries) && happened(|it| it.late_copies));
}

#[tokio::test]
async fn version_4_2_agrees_with_the_model() {
    simulate_seeds("4.2").await;
}

#[tokio::test]
async fn version_4_1_agrees_with_the_model() {
    simulate_seeds("4.1").await;
}

#[tokio::test]
async fn version_3_agrees_with_the_model() {
    simulate_seeds("3").await;
}
