//! How a call of any version waits for other clients to give a file up (RFC 8881 §10.4.4).

use std::time::{Duration, Instant};

use wirefs_store::FileId;
use wirefs_transport::server::{Signal, Wait};

use crate::file_state::{FileTable, Intent};

/// A holder flushes its data at each close, so the disk has all that another client is promised,
/// and attributes are answered from there after this long.
pub const INSPECTION_WAIT: Duration = Duration::from_secs(1);
/// Half of the time after which Linux takes a call for lost.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delayed {
    /// The call is to be suspended, and [`Waiting::wait`] says what for.
    Suspend,
    /// It has waited long enough, and the client is to ask again.
    TryLater,
}

/// One call's waiting for others.
pub struct Waiting<'a> {
    pub files: &'a FileTable,
    pub now: Instant,
    pub lease: Duration,
    /// When the call first waited. It lasts from one run of the call to the next.
    pub since: &'a mut Option<Instant>,
    /// What to suspend for, if not for a worker.
    pub wait: Option<Wait>,
}

impl Waiting<'_> {
    /// Plans to wait for `signal`, until the call has waited for `limit` in all.
    pub fn for_signal(&mut self, signal: Signal, limit: Duration) -> Delayed {
        let deadline = *self.since.get_or_insert(self.now) + limit;
        if deadline <= self.now {
            return Delayed::TryLater;
        }
        self.wait = Some(Wait::Signal { signal, deadline });
        Delayed::Suspend
    }

    pub fn so_far(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| self.now.saturating_duration_since(since))
    }

    /// A client that is told to try later sleeps for seconds, so it is told seldom.
    pub fn limit(&self) -> Duration {
        (self.lease / 3).min(LONGEST_WAIT)
    }

    /// Succeeds once no delegation forbids `actor` to do as it intends. NFSv3 has no actor.
    #[inline]
    pub fn for_recalls(
        &mut self,
        file: FileId,
        actor: Option<u64>,
        intent: Intent,
    ) -> Result<(), Delayed> {
        let Err(signal) = self.files.recall_for(file, actor, intent, self.now) else {
            return Ok(());
        };
        let limit = if intent == Intent::Inspect { INSPECTION_WAIT } else { self.limit() };
        match self.for_signal(signal, limit) {
            Delayed::TryLater if intent == Intent::Inspect => Ok(()),
            delayed => Err(delayed),
        }
    }
}
