//! The duplicate-request cache (RFC 1813 §4.5): a resent call that must not run twice gets the
//! reply to its first run.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Condvar;
use std::time::{Duration, Instant};

use wirefs_sys::sync::SharedMutex;

const SHARDS: usize = 64;
/// Replies kept in all; the oldest make room.
const REPLIES_LIMIT: usize = 131_072;
/// Twice a Linux client's default time-out over TCP.
const REPLY_LIFETIME: Duration = Duration::from_secs(120);

/// A client resends on a new connection and maybe from a new port, so neither is part of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    client: IpAddr,
    xid: u32,
    /// Of the procedure, caller and arguments: one host's processes may pick the same XID.
    digest: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Seen {
    /// Run it, and then call `finish` or `withdraw`.
    Never,
    Running,
    Answered(Box<[u8]>),
}

#[derive(Default)]
struct Entries {
    /// `None` while the call runs.
    replies: HashMap<Key, Option<Box<[u8]>>>,
    by_age: VecDeque<(Instant, Key)>,
}

impl Entries {
    fn expire(&mut self, now: Instant) {
        while let Some(&(answered_at, key)) = self.by_age.front()
            && (self.by_age.len() > REPLIES_LIMIT / SHARDS || now - answered_at >= REPLY_LIFETIME)
        {
            self.by_age.pop_front();
            self.replies.remove(&key);
        }
    }
}

#[derive(Default)]
struct Shard {
    entries: SharedMutex<Entries>,
    call_ended: Condvar,
}

pub(super) struct Replies {
    shards: [Shard; SHARDS],
    hasher: RandomState,
}

impl Replies {
    pub fn new() -> Self {
        Self { shards: std::array::from_fn(|_| Shard::default()), hasher: RandomState::new() }
    }

    pub fn key(&self, client: IpAddr, xid: u32, call: impl std::hash::Hash) -> Key {
        Key { client, xid, digest: self.hasher.hash_one((xid, call)) }
    }

    /// Waits for up to `patience` if the same call is running.
    pub fn begin(&self, key: Key, now: Instant, patience: Duration) -> Seen {
        let shard = self.shard(key);
        let is_running = |entries: &mut Entries| matches!(entries.replies.get(&key), Some(None));
        let waited =
            shard.call_ended.wait_timeout_while(shard.entries.lock(), patience, is_running);
        let (mut entries, _) = waited.unwrap_or_else(std::sync::PoisonError::into_inner);
        entries.expire(now);
        match entries.replies.get(&key) {
            Some(Some(reply)) => Seen::Answered(reply.clone()),
            Some(None) => Seen::Running,
            None => {
                entries.replies.insert(key, None);
                Seen::Never
            }
        }
    }

    pub fn finish(&self, key: Key, reply: &[u8], now: Instant) {
        let shard = self.shard(key);
        let mut entries = shard.entries.lock();
        entries.replies.insert(key, Some(reply.into()));
        entries.by_age.push_back((now, key));
        shard.call_ended.notify_all();
    }

    /// Forgets a call that changed nothing.
    pub fn withdraw(&self, key: Key) {
        let shard = self.shard(key);
        shard.entries.lock().replies.remove(&key);
        shard.call_ended.notify_all();
    }

    /// Frees old replies, and returns whether any are left.
    pub fn sweep(&self, now: Instant) -> bool {
        self.shards.iter().fold(false, |holds_any, shard| {
            let mut entries = shard.entries.lock();
            entries.expire(now);
            if entries.replies.is_empty() {
                *entries = Entries::default();
            }
            holds_any || !entries.replies.is_empty()
        })
    }

    fn shard(&self, key: Key) -> &Shard {
        &self.shards[key.digest as usize % SHARDS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    #[test]
    fn a_resent_call_gets_the_first_reply_until_that_expires() {
        let (replies, start) = (Replies::new(), Instant::now());
        let key = replies.key(CLIENT, 1, "remove a");
        assert_eq!(replies.begin(key, start, Duration::ZERO), Seen::Never);
        assert_eq!(replies.begin(key, start, Duration::ZERO), Seen::Running);
        replies.finish(key, b"done", start);
        let later = start + REPLY_LIFETIME / 2;
        assert_eq!(replies.begin(key, later, Duration::ZERO), Seen::Answered(b"done"[..].into()));
        assert!(replies.sweep(later));
        assert!(!replies.sweep(start + REPLY_LIFETIME));
        assert_eq!(replies.begin(key, start + REPLY_LIFETIME, Duration::ZERO), Seen::Never);
    }

    #[test]
    fn another_call_with_the_same_xid_runs_and_so_does_a_withdrawn_one() {
        let (replies, now) = (Replies::new(), Instant::now());
        let begin = |key| replies.begin(key, now, Duration::ZERO);
        let key = replies.key(CLIENT, 1, "remove a");
        assert_eq!(begin(key), Seen::Never);
        assert_eq!(begin(replies.key(CLIENT, 1, "remove b")), Seen::Never);
        assert_eq!(begin(replies.key([192, 0, 2, 1].into(), 1, "remove a")), Seen::Never);
        replies.withdraw(key);
        assert_eq!(begin(key), Seen::Never);
    }

    #[test]
    fn the_oldest_replies_make_room() {
        let (replies, now) = (Replies::new(), Instant::now());
        let key = |xid| Key { client: CLIENT, xid, digest: 0 };
        (0..=(REPLIES_LIMIT / SHARDS) as u32).for_each(|xid| replies.finish(key(xid), b"", now));
        assert_eq!(replies.begin(key(0), now, Duration::ZERO), Seen::Never);
        assert_eq!(replies.begin(key(1), now, Duration::ZERO), Seen::Answered([].into()));
    }
}
