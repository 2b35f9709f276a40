//! Data that the server has taken but may still lose (RFC 8881 §18.32.3, RFC 1813 §3.3.7).
//!
//! Each write is kept with the verifier of its reply until a COMMIT returns the same verifier. If
//! it returns another, everything kept is written again, in its first order.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use futures_util::future::try_join_all;
use tokio::sync::{Mutex, RwLock};
use wirefs_proto::nfs4::Verifier;
use wirefs_sys::sync::LocalMutex;

use super::Inner;
use super::transfer::PARTS_IN_FLIGHT;
use crate::protocol::{Extent, Written};
use crate::{Error, Result};

/// How often one commit writes its data again before it blames the server.
const MAX_REWRITES: usize = 16;

struct Kept {
    extent: Extent,
    /// `None` after a failed COMMIT, when no later one can vouch for the data.
    verifier: Option<Verifier>,
    /// The client's count of reconnections before the write was sent.
    reconnections: u64,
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
                log.push_back(Kept { extent, verifier: Some(written.verifier), reconnections });
            }
        };
        self.send(extent, stable, &keep).await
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
        let verifier = Some(self.protocol().commit(&self.opened.handle).await?);
        std::mem::forget(doubt);
        let mut log = log.lock();
        if log.range(..count).any(|kept| kept.verifier != verifier) {
            return Ok(false);
        }
        self.release(log.drain(..count));
        let oldest = log.iter().map(|kept| kept.reconnections).min();
        self.uncommitted.oldest.store(oldest.unwrap_or(u64::MAX), SeqCst);
        Ok(true)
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
                kept.verifier = *verifier;
            }
            done += verifiers.len();
        }
    }

    /// The verifier of the first part. If a later part has another, so will the COMMIT.
    async fn rewrite_one(&self, extent: Extent) -> Result<Option<Verifier>> {
        let first = OnceLock::new();
        self.send(extent, false, &|_, written| _ = first.set(written.verifier)).await?;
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
