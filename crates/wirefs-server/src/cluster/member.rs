//! One member's rounds: it beats, follows the leader, and takes over from one that is gone.
//!
//! A leader writes its roster and then looks for a later term. A successor makes its term and then
//! looks at that roster. So one of them sees the other, and the successor can wait out the time
//! that the leader gave itself.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_store::boot_id;

use super::folder::{ClusterFolder, Owned};
use super::host::{Host, Own};
use super::records::{Heartbeat, Rail, Roster, Standing, VERSION, first_revision};
use super::silence::Silence;
use super::term::{Outcome, Term};
use super::view::{View, uptime_ms};

const BEATS_PER_FAILOVER: u32 = 10;
/// While members wait for each other, they beat this much faster.
const HASTE: u32 = 5;
/// How many of a leader's beats a newcomer waits for, if it finds the leader's lock free.
const LOCK_TEST_BEATS: u32 = 3;

pub struct Settings {
    pub folder: PathBuf,
    pub failover_time: Duration,
    pub rails: Vec<Rail>,
}

pub struct Member {
    own: Own,
    registration: Owned,
    heartbeat: Heartbeat,
    /// The latest term that it has seen of another, and that leader's silence.
    watched: (u32, Silence),
    /// How long the cluster has been without a leader.
    leaderless: Duration,
    term: Option<Term>,
    is_in_haste: bool,
}

impl Member {
    pub fn register(settings: Settings, view: Arc<View>, host: Arc<dyn Host>) -> io::Result<Self> {
        let folder = ClusterFolder::open(&settings.folder, view.member)?;
        let (offer_revision, offer) = (host.offer_revision(), host.offer());
        let heartbeat = Heartbeat {
            version: VERSION,
            failover_time: settings.failover_time,
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            rails: settings.rails,
            offer: offer_revision,
            ..Heartbeat::default()
        };
        let own = Own { folder, view, host, offer, offer_revision };
        check_against_leader(&own)?;
        let registration = enter(&own, &heartbeat)?;
        let (watched, leaderless) = Default::default();
        Ok(Self {
            own,
            registration,
            heartbeat,
            watched,
            leaderless,
            term: None,
            is_in_haste: true,
        })
    }

    pub fn run(&mut self) {
        let (beat, mut trouble) = (self.heartbeat.failover_time / BEATS_PER_FAILOVER, None);
        loop {
            let (pause, began) =
                (if self.is_in_haste { beat / HASTE } else { beat }, Instant::now());
            if !self.own.view.sleep(pause) {
                return;
            }
            let last = trouble.take();
            trouble = self.round(began.elapsed().min(pause)).err().map(|error| error.to_string());
            let folder = self.own.folder.path().display();
            match (&trouble, &last) {
                (Some(error), _) if trouble != last => {
                    tracing::error!("cannot use the cluster's folder {folder}: {error}");
                }
                (None, Some(_)) => tracing::info!("the cluster's folder {folder} works again"),
                _ => {}
            }
        }
    }

    /// `slept` is the time since the last round ended.
    pub fn round(&mut self, slept: Duration) -> io::Result<()> {
        let until_ms = uptime_ms() + self.heartbeat.failover_time.as_millis() as u64;
        self.is_in_haste = false;
        self.beat()?;
        if self.term.is_none() {
            self.follow(slept, until_ms)?;
        }
        let Some(term) = &mut self.term else { return Ok(()) };
        let outcome = term.round(&self.own, slept, until_ms)?;
        self.heartbeat.seen = self.own.view.roster().revision;
        self.is_in_haste = outcome != Outcome::Steady;
        if outcome == Outcome::Over {
            self.end_term();
        }
        Ok(())
    }

    fn beat(&mut self) -> io::Result<()> {
        let Self { own, heartbeat, .. } = self;
        let offer_revision = own.host.offer_revision();
        if offer_revision != heartbeat.offer {
            (own.offer_revision, own.offer) = (offer_revision, own.host.offer());
            self.registration.folder.set_offer(&own.offer).or_else(unless_removed)?;
            heartbeat.offer = offer_revision;
        }
        heartbeat.beat += 1;
        (heartbeat.is_draining, heartbeat.load) = (own.view.is_draining(), own.host.load());
        if let Err(error) = self.registration.folder.set_heartbeat(heartbeat) {
            // A file system that evicts a host frees its locks, and the leader takes it for dead.
            unless_removed(error)?;
            self.registration = enter(own, heartbeat)?;
        }
        Ok(())
    }

    fn follow(&mut self, slept: Duration, until_ms: u64) -> io::Result<()> {
        let Own { folder, view, .. } = &self.own;
        let latest = folder.terms()?.pop().unwrap_or(0);
        let (roster, known) = (folder.term(latest).roster()?, view.roster());
        if self.watched.0 != latest {
            self.watched = (latest, Silence::default());
        }
        self.watched.1.observe(roster.beat, slept);
        let is_gone =
            self.watched.1.outlasts(roster.failover_time) || !folder.term(latest).is_locked()?;
        let standing = roster.member(view.member).map(|own| own.standing);
        let leader = roster.member(roster.leader).filter(|_| !is_gone);
        if let Some(leader) = leader.filter(|it| known.leader != it.id || known.members.is_empty())
        {
            tracing::info!("standing by: {} leads the cluster in term {latest}", leader.name());
        }
        self.is_in_haste = roster.revision != self.heartbeat.seen
            || standing.is_none_or(|it| it != Standing::Serving && it.serves_data())
            || roster.members.iter().any(|it| it.standing == Standing::Leaving);
        self.heartbeat.seen = roster.revision;
        view.follow(roster, until_ms);

        self.leaderless = if is_gone { self.leaderless + slept } else { Duration::ZERO };
        // A member with other exports leads only if no other will.
        let gives_way = standing == Some(Standing::Differs)
            && self.leaderless < self.heartbeat.failover_time / 2;
        if is_gone && !gives_way && !view.is_draining() {
            let roster = Roster {
                version: VERSION,
                failover_time: self.heartbeat.failover_time,
                leader: view.member,
                boot_id: boot_id().to_owned(),
                revision: first_revision(latest + 1),
                ..Roster::default()
            };
            self.term = Term::claim(&self.own, roster, self.watched)?;
        }
        Ok(())
    }

    fn end_term(&mut self) {
        if let Some(term) = self.term.take() {
            term.end(&self.own);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.end_term();
        _ = self.registration.folder.remove();
    }
}

fn unless_removed(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn enter(own: &Own, heartbeat: &Heartbeat) -> io::Result<Owned> {
    let entered = own.folder.claim(own.folder.member(own.view.member), |draft| {
        draft.set_offer(&own.offer)?;
        draft.set_heartbeat(heartbeat)
    });
    entered?.ok_or_else(|| io::Error::other("this member is listed there already"))
}

fn check_against_leader(own: &Own) -> io::Result<()> {
    let Some(term) = own.folder.terms()?.pop().map(|latest| own.folder.term(latest)) else {
        return Ok(());
    };
    let roster = term.roster()?;
    if roster.version > VERSION {
        return Err(io::Error::other("it is kept by a later release of wirefs"));
    } else if term.is_locked()? {
        let offer = own.folder.member(roster.leader).offer()?;
        // A leader that is leaving has no offer.
        let difference = own.offer.difference_from(&offer).filter(|_| !offer.rights.is_empty());
        return difference.map_or(Ok(()), |difference| Err(io::Error::other(difference)));
    } else if roster.has_resigned || roster.boot_id == boot_id() {
        return Ok(());
    }
    let beat = term.roster()?.beat;
    std::thread::sleep(roster.failover_time / BEATS_PER_FAILOVER * LOCK_TEST_BEATS);
    if term.roster()?.beat > beat {
        return Err(io::Error::other(
            "its locks are not coherent: the leader is alive, and its lock is not seen here; \
             Lustre needs `-o flock`, not `localflock`",
        ));
    }
    Ok(())
}
