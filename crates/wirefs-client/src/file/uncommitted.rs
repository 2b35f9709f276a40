//! Data that the server has taken but may still lose (RFC 8881 §18.32.3, RFC 1813 §3.3.7).
//!
//! Each write is kept with the verifier of its reply until a COMMIT returns the same verifier. If
//! it returns another, everything kept is written again, in its first order. What a data
//! server took is kept until the metadata server has heard of it too (RFC 8881 §12.5.4).

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use futures_util::future::{join_all, try_join_all};
use tokio::sync::{Mutex, RwLock};
use wirefs_proto::nfs4::Verifier;
use wirefs_sys::sync::LocalMutex;

use super::Inner;
use super::transfer::{PARTS_IN_FLIGHT, Sending};
use crate::protocol::{Extent, Written};
use crate::v4::pnfs::Target;
use crate::{Error, Result};

/// How often one commit writes its data again before it blames the server.
const MAX_REWRITES: usize = 16;

struct Kept {
    extent: Extent,
    /// `None` after a failed COMMIT, when no later one can vouch for the data.
    verifier: Option<Verifier>,
    /// The client's count of reconnections before the write was sent.
    reconnections: u64,
    /// The data server that took it, if one did.
    target: Option<Target>,
}

impl Kept {
    /// Who commits it. `None` is the server that opened the file.
    fn committer(&self) -> Option<&Target> {
        self.target.as_ref().filter(|target| !target.commits_through_mds())
    }
}

pub(super) struct Uncommitted {
    /// In the order of the replies.
    log: LocalMutex<VecDeque<Kept>>,
    kept_bytes: AtomicUsize,
    /// The least `reconnections` in the log.
    oldest: AtomicU64,
    /// Counts up at the start and at the end of each rewrite.
    rewrites: AtomicU64,
    /// Held through a commit, which alone removes from the log.
    committing: Mutex<()>,
    /// Shared by writes, and held alone while old data is written again so as not to bury new.
    writing: RwLock<()>,
}

impl Uncommitted {
    pub fn new() -> Self {
        Self {
            log: LocalMutex::default(),
            kept_bytes: AtomicUsize::new(0),
            oldest: AtomicU64::new(u64::MAX),
            rewrites: AtomicU64::new(0),
            committing: Mutex::new(()),
            writing: RwLock::new(()),
        }
    }
}

/// The first part of a buffer bears the cost of all of it.
fn cost(extent: &Extent) -> usize {
    if extent.range.start == 0 { extent.buffer.capacity() } else { size_of::<Kept>() }
}

fn overlap(first: &Extent, second: &Extent) -> bool {
    let end = |extent: &Extent| extent.offset + extent.range.len() as u64;
    first.offset < end(second) && second.offset < end(first)
}

impl Inner {
    /// Whether a write should commit before it adds more. From a quarter of the allowance one
    /// write commits while the rest go on, and from a half they all wait.
    pub(super) fn should_commit(&self) -> bool {
        let (mine, all) = (self.uncommitted.kept_bytes.load(Relaxed), &self.server.allowance);
        let is_idle = || self.uncommitted.committing.try_lock().is_ok();
        mine > 0
            && (mine >= all.limit_bytes / 2
                || all.kept_bytes.load(Relaxed) >= all.limit_bytes
                || mine >= all.limit_bytes / 4 && is_idle())
    }

    /// Waits for a commit under way, and commits if that has not freed enough.
    pub(super) async fn make_room(&self) -> Result<()> {
        drop(self.uncommitted.committing.lock().await);
        if self.should_commit() { self.commit().await } else { Ok(()) }
    }

    pub(super) fn rewrites(&self) -> u64 {
        self.uncommitted.rewrites.load(SeqCst)
    }

    /// False if the server may have restarted while data was kept, or was being given it again.
    pub(super) fn has_had_every_write_since(&self, rewrites: u64) -> bool {
        self.uncommitted.oldest.load(SeqCst) >= self.server.rpc.reconnections()
            && self.rewrites() == rewrites
            && rewrites.is_multiple_of(2)
    }

    pub(super) async fn write(&self, extent: Extent, stable: bool) -> Result<()> {
        let _shared = self.uncommitted.writing.read().await;
        let reconnections = self.server.rpc.reconnections();
        let keep = |extent: Extent, written: Written| {
            let mut log = self.uncommitted.log.lock();
            // Stable data is kept too while older data might be written again over it.
            if !written.is_stable || !log.is_empty() {
                self.uncommitted.kept_bytes.fetch_add(cost(&extent), Relaxed);
                self.server.allowance.kept_bytes.fetch_add(cost(&extent), Relaxed);
                self.uncommitted.oldest.fetch_min(reconnections, SeqCst);
                log.push_back(Kept {
                    extent,
                    verifier: Some(written.verifier),
                    reconnections,
                    target: written.target,
                });
            }
        };
        self.send(extent, if stable { Sending::Stable } else { Sending::Unstable }, &keep).await
    }

    /// Commits if data servers hold writes, of which the metadata server need know nothing yet.
    pub(super) async fn publish(&self) -> Result<()> {
        let has_joined = self.striping.as_ref().is_some_and(|striping| striping.has_joined());
        if has_joined && self.uncommitted.log.lock().iter().any(|kept| kept.target.is_some()) {
            Box::pin(self.commit()).await?;
        }
        Ok(())
    }

    pub(super) async fn commit(&self) -> Result<()> {
        let _alone = self.uncommitted.committing.lock().await;
        for _ in 0..MAX_REWRITES {
            if self.try_commit().await? {
                return Ok(());
            }
            tracing::debug!("the server may have lost uncommitted data; writing it again");
            Box::pin(self.rewrite()).await?;
        }
        Err(Error::new(ErrorKind::Other, "the server keeps losing data before it is committed"))
    }

    /// Whether the server still had all that was in the log at the start.
    async fn try_commit(&self) -> Result<bool> {
        let log = &self.uncommitted.log;
        let count = log.lock().len();
        if count == 0 {
            return Ok(true);
        }
        // If this future is dropped, nobody sees whether the COMMIT failed.
        let doubt = Doubt(self);
        let is_safe = self.commit_first(count).await?;
        std::mem::forget(doubt);
        if !is_safe {
            return Ok(false);
        }
        let mut log = log.lock();
        self.release(log.drain(..count));
        let oldest = log.iter().map(|kept| kept.reconnections).min();
        self.uncommitted.oldest.store(oldest.unwrap_or(u64::MAX), SeqCst);
        Ok(true)
    }

    /// Whether the first `count` writes of the log are now on a disk, and part of the file.
    async fn commit_first(&self, count: usize) -> Result<bool> {
        let (log, mut committers) = (&self.uncommitted.log, Vec::<Option<Target>>::new());
        for kept in log.lock().range(..count) {
            if !committers.iter().any(|known| known.as_ref() == kept.committer()) {
                committers.push(kept.committer().cloned());
            }
        }
        let verifiers = join_all(committers.iter().map(|it| self.commit_at(it.as_ref()))).await;
        let verifiers = verifiers.into_iter().collect::<Result<Vec<_>>>()?;
        let mut striped = Vec::new();
        for kept in log.lock().range(..count) {
            let at = committers.iter().position(|known| known.as_ref() == kept.committer());
            if kept.verifier.is_none() || kept.verifier != at.and_then(|at| verifiers[at]) {
                return Ok(false);
            }
            let Extent { offset, range, .. } = &kept.extent;
            striped
                .extend(kept.target.clone().map(|it| (it, *offset..offset + range.len() as u64)));
        }
        match &self.striping {
            Some(striping) => Ok(striping.publish(striped).await),
            None => Ok(true),
        }
    }

    /// `None` if it is a data server that fails.
    async fn commit_at(&self, committer: Option<&Target>) -> Result<Option<Verifier>> {
        match committer.zip(self.striping.as_ref()) {
            Some((target, striping)) => Ok(striping.commit(target).await),
            None => self.protocol().commit(&self.opened.handle).await.map(Some),
        }
    }

    async fn rewrite(&self) -> Result<()> {
        let _alone = self.uncommitted.writing.write().await;
        let (log, mut done) = (&self.uncommitted.log, 0);
        // Stopping half-way may leave old data over new, so the count stays odd until an end.
        self.uncommitted.rewrites.fetch_or(1, SeqCst);
        let doubt = Doubt(self);
        loop {
            let mut batch: Vec<Extent> = Vec::new();
            for kept in log.lock().range(done..).take(PARTS_IN_FLIGHT) {
                if batch.iter().any(|earlier| overlap(earlier, &kept.extent)) {
                    break;
                }
                batch.push(kept.extent.clone());
            }
            if batch.is_empty() {
                std::mem::forget(doubt);
                self.uncommitted.rewrites.fetch_add(1, SeqCst);
                return Ok(());
            }
            let verifiers = try_join_all(batch.into_iter().map(|it| self.rewrite_one(it))).await?;
            for (kept, verifier) in log.lock().range_mut(done..).zip(&verifiers) {
                (kept.verifier, kept.target) = (*verifier, None);
            }
            done += verifiers.len();
        }
    }

    /// The verifier of the first part. If a later part has another, so will the COMMIT.
    async fn rewrite_one(&self, extent: Extent) -> Result<Option<Verifier>> {
        let first = OnceLock::new();
        self.send(extent, Sending::Again, &|_, written| _ = first.set(written.verifier)).await?;
        Ok(first.into_inner())
    }

    fn release(&self, committed: impl Iterator<Item = Kept>) {
        let bytes = committed.map(|kept| cost(&kept.extent)).sum();
        self.uncommitted.kept_bytes.fetch_sub(bytes, Relaxed);
        self.server.allowance.kept_bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.release(self.uncommitted.log.lock().drain(..));
    }
}

/// Makes the next commit write everything again. A server reports a failed write-back only once,
/// and not every server changes its verifier then.
struct Doubt<'a>(&'a Inner);

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        self.0.uncommitted.log.lock().iter_mut().for_each(|kept| kept.verifier = None);
    }
}
