//! The reads and writes that one loop has given to io_uring, and each export's share of them.

use std::io;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use rustc_hash::FxHashMap;
use wirefs_sys::ring::{Direction, Transfer, TransferRing};

use super::job::Job;
use super::mailbox::Kind;
use super::reply::{Need, Transferred};
use super::service::Service;

/// What one export may have in the ring. The rest queues for workers, where clients take turns.
const TRANSFERS_PER_EXPORT_LIMIT: usize = 256;
const BYTES_PER_EXPORT_LIMIT: usize = 40 << 20;

#[derive(Default)]
struct InFlight {
    transfers: usize,
    bytes: usize,
}

pub(super) struct Disk<S: Service> {
    ring: TransferRing<(Job<S>, u64)>,
    exports: FxHashMap<u64, InFlight>,
}

impl<S: Service> Disk<S> {
    pub fn new() -> io::Result<Self> {
        Ok(Self { ring: TransferRing::new()?, exports: FxHashMap::default() })
    }

    pub fn is_idle(&self) -> bool {
        self.ring.in_flight() == 0
    }

    /// Stages the transfer that `job` has asked for, or gives the job back without its plan.
    pub fn stage(&mut self, mut job: Job<S>, export: u64) -> Option<Job<S>> {
        let Some(Need::Transfer { plan, range }) = job.reply.need.take() else { return Some(job) };
        let share = self.exports.entry(export).or_default();
        if share.transfers >= TRANSFERS_PER_EXPORT_LIMIT
            || share.bytes >= BYTES_PER_EXPORT_LIMIT
            || !self.ring.make_room()
        {
            return Some(job);
        }
        job.weigh_as(Kind::Long);
        let (buffer, start) = match plan.direction() {
            Direction::Read => (job.reply.room.take(), 0),
            Direction::Write => (job.buffer.take(), job.message.start),
        };
        let Some(buffer) = buffer else { return Some(job) };
        (share.transfers, share.bytes) = (share.transfers + 1, share.bytes + range.len());
        job.queued_at = Instant::now();
        let range = start + range.start..start + range.end;
        self.ring.stage(Transfer { plan, buffer, range }, (job, export));
        None
    }

    /// False if it has to be called again.
    pub fn submit(&mut self) -> bool {
        self.ring.submit()
    }

    /// The next call whose transfer has ended, with the result in its reply.
    pub fn poll_complete(&mut self, cx: &mut Context<'_>) -> Poll<Job<S>> {
        let (Transfer { plan, buffer, range }, (mut job, export), result) =
            ready!(self.ring.poll_complete(cx));
        let share = self.exports.entry(export).or_default();
        (share.transfers, share.bytes) = (share.transfers - 1, share.bytes - range.len());
        match plan.direction() {
            Direction::Read => job.reply.room = Some(buffer),
            Direction::Write => job.buffer = Some(buffer),
        }
        job.reply.transferred = Some(Transferred { plan, result });
        Poll::Ready(job)
    }
}
