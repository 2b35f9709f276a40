//! The duplicate-request cache (RFC 1813 §4.5): a resent call that must not run twice gets the
//! reply to its first run.
//!
//! A client resends what a connection still owed it when that stalled or broke, which is among the
//! last that the connection carried. So room is made at the cost of the connection that has most
//! replies here, and a busy client cannot push out those of one that has been cut off.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use wirefs_sys::sync::SharedMutex;
use wirefs_transport::server::Signal;

const SHARDS: usize = 64;
const REPLIES_PER_SHARD: usize = 4096;
/// Twice a Linux client's default time-out over TCP.
const REPLY_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    client: IpAddr,
    xid: u32,
    /// Of the procedure, caller and arguments: one host's processes may pick the same XID.
    digest: u64,
    shard: usize,
}

pub(super) enum Seen {
    Never(FirstRun),
    /// Raised when the first copy has ended, either way.
    Running(Signal),
    Answered(Box<[u8]>),
}

enum State {
    Running(Option<Signal>),
    Answered(Box<[u8]>),
}

#[derive(Default)]
struct Shard {
    calls: FxHashMap<Key, State>,
    /// The answered ones, oldest first.
    by_connection: HashMap<SocketAddr, VecDeque<(Instant, Key)>>,
    answered: usize,
}

impl Shard {
    fn make_room_for(&mut self, connection: SocketAddr) {
        let fair_share = REPLIES_PER_SHARD / self.by_connection.len().max(1);
        let has_fair_share =
            self.by_connection.get(&connection).is_some_and(|it| it.len() >= fair_share);
        let queue = match has_fair_share {
            true => self.by_connection.get_mut(&connection),
            false => self.by_connection.values_mut().find(|queue| queue.len() >= fair_share.max(1)),
        };
        if let Some((_, key)) = queue.and_then(VecDeque::pop_front) {
            self.calls.remove(&key);
            self.answered -= 1;
        }
        if self.by_connection.len() > 2 * REPLIES_PER_SHARD {
            self.by_connection.retain(|_, queue| !queue.is_empty());
        }
    }

    fn expire(&mut self, now: Instant) {
        self.by_connection.retain(|_, queue| {
            let old = queue.partition_point(|(at, _)| now.duration_since(*at) >= REPLY_LIFETIME);
            queue.drain(..old).for_each(|(_, key)| _ = self.calls.remove(&key));
            self.answered -= old;
            if queue.capacity() > 4 * queue.len() {
                queue.shrink_to_fit();
            }
            !queue.is_empty()
        });
        if self.calls.is_empty() {
            *self = Self::default();
        }
    }
}

pub(super) struct Replies {
    shards: [Arc<SharedMutex<Shard>>; SHARDS],
    hasher: RandomState,
}

impl Replies {
    pub fn new() -> Self {
        Self { shards: std::array::from_fn(|_| Arc::default()), hasher: RandomState::new() }
    }

    /// Without a `port`, a copy from any connection of the client counts as the same call. With
    /// one, a connection keeps to one shard, whose lock then stays on its core.
    pub fn key(&self, client: IpAddr, port: Option<u16>, xid: u32, call: impl Hash) -> Key {
        let digest = self.hasher.hash_one((xid, port, call));
        let spread = port.map_or(digest, |port| self.hasher.hash_one((client, port)));
        Key { client, xid, digest, shard: spread as usize % SHARDS }
    }

    pub fn begin(&self, key: Key) -> Seen {
        let shard = &self.shards[key.shard];
        let calls = &mut shard.lock().calls;
        match calls.get_mut(&key) {
            Some(State::Answered(reply)) => Seen::Answered(reply.clone()),
            Some(State::Running(ended)) => Seen::Running(ended.get_or_insert_default().clone()),
            None => {
                calls.insert(key, State::Running(None));
                Seen::Never(FirstRun { shard: Some(shard.clone()), key })
            }
        }
    }

    /// Frees old replies, and returns whether any are left.
    pub fn sweep(&self, now: Instant) -> bool {
        self.shards.iter().fold(false, |holds_any, shard| {
            let mut shard = shard.lock();
            shard.expire(now);
            holds_any || !shard.calls.is_empty()
        })
    }
}

/// The right to run a call. It lasts while the call waits, so that no copy overtakes it. Dropping
/// it says that the call has changed nothing.
pub(super) struct FirstRun {
    shard: Option<Arc<SharedMutex<Shard>>>,
    key: Key,
}

impl FirstRun {
    pub fn finish(mut self, connection: SocketAddr, reply: &[u8], now: Instant) {
        let Some(shard) = self.shard.take() else { return };
        let (answered, mut shard) = (State::Answered(reply.into()), shard.lock());
        if shard.answered >= REPLIES_PER_SHARD {
            shard.make_room_for(connection);
        }
        shard.answered += 1;
        shard.by_connection.entry(connection).or_default().push_back((now, self.key));
        wake_copies(shard.calls.insert(self.key, answered));
    }
}

impl Drop for FirstRun {
    fn drop(&mut self) {
        wake_copies(self.shard.as_ref().and_then(|shard| shard.lock().calls.remove(&self.key)));
    }
}

fn wake_copies(ended: Option<State>) {
    if let Some(State::Running(Some(signal))) = ended {
        signal.raise();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    fn first_run(replies: &Replies, key: Key) -> FirstRun {
        let Seen::Never(run) = replies.begin(key) else { panic!("{key:?} was seen") };
        run
    }

    #[test]
    fn a_resent_call_waits_for_the_first_and_gets_its_reply_until_that_expires() {
        let (replies, start) = (Replies::new(), Instant::now());
        let key = replies.key(CLIENT, None, 1, "remove a");
        let first = first_run(&replies, key);
        let Seen::Running(ended) = replies.begin(key) else { panic!("it ran twice") };
        assert!(!ended.is_raised());
        first.finish((CLIENT, 1).into(), b"done", start);
        assert!(ended.is_raised() && replies.sweep(start + REPLY_LIFETIME / 2));
        assert!(matches!(replies.begin(key), Seen::Answered(reply) if *reply == *b"done"));
        assert!(!replies.sweep(start + REPLY_LIFETIME));
        first_run(&replies, key);
    }

    #[test]
    fn another_call_with_the_same_xid_runs_and_so_does_a_withdrawn_one() {
        let replies = Replies::new();
        let key = replies.key(CLIENT, None, 1, "remove a");
        let first = first_run(&replies, key);
        first_run(&replies, replies.key(CLIENT, None, 1, "remove b"));
        first_run(&replies, replies.key([192, 0, 2, 1].into(), None, 1, "remove a"));
        drop(first);
        first_run(&replies, key);
    }

    #[test]
    fn a_busy_connection_makes_room_at_its_own_cost() {
        let (replies, now) = (Replies::new(), Instant::now());
        let key = |xid| Key { client: CLIENT, xid, digest: 0, shard: 0 };
        let answer =
            |port, xid| first_run(&replies, key(xid)).finish((CLIENT, port).into(), b"", now);
        let last = 10 * REPLIES_PER_SHARD as u32;
        answer(1, 0);
        (1..=last).for_each(|xid| answer(2, xid));
        let kept = [0, 1, last].map(|xid| matches!(replies.begin(key(xid)), Seen::Answered(_)));
        assert_eq!(kept, [true, false, true]);
        assert_eq!(replies.shards[0].lock().calls.len(), REPLIES_PER_SHARD);
    }
}
