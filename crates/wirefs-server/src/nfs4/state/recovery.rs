//! The grace period, and who belongs in the durable client list (RFC 8881 §8.4.2, §8.4.3).
//!
//! A client is on the stored list before it gets state, and off it before anyone else may take
//! that state. Then no client can reclaim a lock that another has held in the meantime.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use wirefs_proto::nfs4::Status;

/// How far the deadline moves at a time, while reclaims keep arriving.
const EXTENSION: Duration = Duration::from_secs(2);

pub struct Recovery {
    /// The clients of the last run that have not finished reclaiming, each with an id for `evict`.
    awaited: BTreeMap<String, u64>,
    /// The clients of this run that have had state.
    enrolled: BTreeSet<String>,
    grace_deadline: Option<Instant>,
    /// The deadline moves no further than this.
    last_deadline: Instant,
    /// Whether a reclaim has arrived since the deadline was set.
    reclaiming: bool,
    unsaved: bool,
    is_stale: bool,
}

impl Recovery {
    pub fn new(awaited: BTreeMap<String, u64>, deadline: Instant, lease: Duration) -> Self {
        let grace_deadline = (!awaited.is_empty()).then_some(deadline);
        Self {
            awaited,
            enrolled: BTreeSet::new(),
            grace_deadline,
            last_deadline: deadline + lease,
            reclaiming: false,
            unsaved: false,
            is_stale: false,
        }
    }

    /// `Some` for as long as the grace period lasts.
    pub fn grace_deadline(&self) -> Option<Instant> {
        self.grace_deadline
    }

    pub fn awaited(&self) -> &BTreeMap<String, u64> {
        &self.awaited
    }

    /// Whether a client may be given an open or a lock (§18.51.3).
    pub fn admit(
        &mut self,
        name: &str,
        reclaim_complete: bool,
        reclaim: bool,
    ) -> Result<(), Status> {
        if reclaim && (reclaim_complete || !self.awaited.contains_key(name)) {
            Err(Status::NoGrace)
        } else if !reclaim && (!reclaim_complete || self.grace_deadline.is_some()) {
            Err(Status::Grace)
        } else {
            self.reclaiming |= reclaim;
            Ok(())
        }
    }

    pub fn enrol(&mut self, name: &str) {
        self.unsaved |= self.enrolled.insert(name.to_owned());
    }

    pub fn complete(&mut self, name: &str, has_state: bool) {
        match (self.awaited.remove(name), has_state) {
            (Some(_), true) => drop(self.enrolled.insert(name.to_owned())),
            (None, true) => self.enrol(name),
            (awaited, false) => self.unsaved |= awaited.is_some(),
        }
    }

    /// Takes a client of this run off the list. False if it was not on it.
    pub fn withdraw(&mut self, name: &str) -> bool {
        let was_enrolled = self.enrolled.remove(name);
        self.unsaved |= was_enrolled;
        was_enrolled
    }

    pub fn forget(&mut self, name: &str) {
        self.unsaved |= self.awaited.remove(name).is_some() | self.enrolled.remove(name);
    }

    /// Gives up on those still awaited once the deadline has passed, and returns them.
    pub fn tick(&mut self, now: Instant) -> Vec<String> {
        if self.grace_deadline.is_none_or(|deadline| now < deadline) {
            return Vec::new();
        } else if std::mem::take(&mut self.reclaiming) && now < self.last_deadline {
            self.grace_deadline = Some(now + EXTENSION);
            return Vec::new();
        }
        self.unsaved |= !self.awaited.is_empty();
        // An NLM host is awaited to the end, also when it is back.
        let names = std::mem::take(&mut self.awaited).into_keys();
        names.filter(|name| !self.enrolled.contains(name)).collect()
    }

    /// The list, if it differs from what is stored.
    pub fn take_unsaved(&mut self) -> Option<Vec<String>> {
        let names = self.enrolled.iter().chain(self.awaited.keys());
        let differs = std::mem::take(&mut self.unsaved) | std::mem::take(&mut self.is_stale);
        differs.then(|| names.cloned().collect())
    }

    /// The next client to come or go tries again. A tick does not, or the log would fill.
    pub fn note_failed_save(&mut self) {
        self.is_stale = true;
    }

    /// Whether the grace period may end, once the list as it stands now is stored.
    pub fn is_complete(&self) -> bool {
        self.grace_deadline.is_some() && self.awaited.is_empty()
    }

    pub fn is_unsettled(&self) -> bool {
        self.unsaved || self.is_complete()
    }

    pub fn end_grace(&mut self) {
        self.grace_deadline = None;
    }
}
