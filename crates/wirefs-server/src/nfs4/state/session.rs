//! A session's slot table and reply cache (RFC 8881 §2.10.6).
//!
//! All connections of a mount share one session, so a request writes to its own slot and to
//! nothing else: the slot also records that the lease was renewed.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use wirefs_proto::gss::Flavor;
use wirefs_proto::nfs4::{Channel, SessionId, Status};
use wirefs_sys::sync::LocalMutex;
use wirefs_transport::TransportSecurity;
use wirefs_transport::server::Placement;

use super::client::Client;
use crate::file_state::Tally;

/// Aligned so that its reference count lies on another cache line than what requests read.
#[repr(align(128))]
pub struct Session {
    pub id: SessionId,
    pub client: Arc<Client>,
    pub fore: Channel,
    /// Cloned by each call that waits for another client.
    pub waiting_calls: Tally,
    slots: Box<[LocalMutex<Slot>]>,
    destroyed: AtomicBool,
}

impl Session {
    pub fn new(id: SessionId, client: Arc<Client>, fore: Channel) -> Self {
        let slots = (0..fore.max_requests).map(|_| LocalMutex::default()).collect();
        Self { id, client, fore, waiting_calls: Tally::default(), slots, destroyed: false.into() }
    }

    #[inline]
    pub fn slot(&self, index: u32) -> Option<MutexGuard<'_, Slot>> {
        self.slots.get(index as usize).map(LocalMutex::lock)
    }

    #[inline]
    pub fn is_live(&self) -> bool {
        !self.destroyed.load(Acquire)
    }

    pub(super) fn destroy(&self) {
        self.destroyed.store(true, Release);
    }

    /// When it last renewed its client's lease. A request that is still running does so `now`.
    pub(super) fn renewed(&self, now: Instant) -> Option<Instant> {
        let slots = self.slots.iter().map(LocalMutex::lock);
        slots.filter_map(|slot| if slot.running { Some(now) } else { slot.renewed }).max()
    }
}

/// Enough of a request to notice that another one claims to be its retry (§2.10.6.1.3.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub uid: Option<u32>,
    /// A reply that was protected must not be given again in the clear.
    pub protection: (Flavor, TransportSecurity),
    pub operations: u32,
    pub cache_this: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    New,
    Retry,
}

/// A COMPOUND's results as they went on the wire. Empty if they were not kept.
#[derive(Debug, Default)]
pub struct CachedReply {
    pub bytes: Vec<u8>,
    /// The part that was out of line, and that RDMA must place again.
    pub payload: Option<(Range<usize>, Placement)>,
}

#[derive(Debug, Default)]
pub struct Slot {
    sequence_id: u32,
    request: Option<Fingerprint>,
    running: bool,
    renewed: Option<Instant>,
    pub reply: CachedReply,
}

impl Slot {
    /// A failure leaves the slot as it was (§2.10.6.1.2).
    #[inline]
    pub fn begin(
        &mut self,
        sequence_id: u32,
        request: Fingerprint,
        now: Instant,
    ) -> Result<Arrival, Status> {
        let arrival = match (sequence_id.wrapping_sub(self.sequence_id), self.request) {
            (0, Some(_)) if self.running => return Err(Status::Delay),
            (0, Some(original)) if original != request => return Err(Status::SeqFalseRetry),
            (0, Some(_)) => Arrival::Retry,
            (1, _) if !self.running => Arrival::New,
            _ => return Err(Status::SeqMisordered),
        };
        if arrival == Arrival::New {
            (self.sequence_id, self.request, self.running) = (sequence_id, Some(request), true);
            self.reply.bytes.clear();
        }
        self.renewed = Some(now);
        Ok(arrival)
    }

    #[inline]
    pub fn end(&mut self, now: Instant) {
        (self.running, self.renewed) = (false, Some(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: Fingerprint = Fingerprint {
        uid: Some(7),
        protection: (Flavor::Sys, TransportSecurity::None),
        operations: 3,
        cache_this: true,
    };

    #[test]
    fn only_the_next_number_is_new() {
        let (mut slot, now) = (Slot::default(), Instant::now());
        assert_eq!(slot.begin(0, REQUEST, now), Err(Status::SeqMisordered));
        assert_eq!(slot.begin(1, REQUEST, now), Ok(Arrival::New));
        assert_eq!(slot.begin(1, REQUEST, now), Err(Status::Delay));
        assert_eq!(slot.begin(2, REQUEST, now), Err(Status::SeqMisordered));
        slot.end(now);
        assert_eq!(slot.begin(1, REQUEST, now), Ok(Arrival::Retry));
        let other_user = Fingerprint { uid: Some(8), ..REQUEST };
        assert_eq!(slot.begin(1, other_user, now), Err(Status::SeqFalseRetry));
        assert_eq!(slot.begin(3, REQUEST, now), Err(Status::SeqMisordered));
        assert_eq!(slot.begin(2, REQUEST, now), Ok(Arrival::New));
    }

    #[test]
    fn numbers_wrap_to_zero() {
        let mut slot = Slot { sequence_id: u32::MAX, request: Some(REQUEST), ..Slot::default() };
        assert_eq!(slot.begin(0, REQUEST, Instant::now()), Ok(Arrival::New));
    }
}
