//! Everything that the server remembers of its NFSv4 clients.
//!
//! [`State`] is given the time and makes no system call, so the one lock around it is held only
//! briefly. READ and WRITE do not take it: see [`session`] and [`ticket`].

mod channel;
pub mod client_list;
pub mod clients;
pub mod file_locks;
pub mod lock_table;
pub mod opens;
mod recovery;
pub mod session;
pub mod ticket;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_proto::nfs4::{SessionId, Status};

use clients::{Client, Sender};
use opens::Opens;
use recovery::Recovery;
use session::Session;

const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// Deadlines closer together than this are met in one tick.
const TICK_INTERVAL: Duration = Duration::from_secs(1);

/// Ids that no other run of the server gives out (RFC 8881 §8.4.2).
struct Ids {
    random: RandomState,
    boot: u32,
    serial: u64,
}

impl Ids {
    fn new() -> Self {
        let random = RandomState::new();
        Self { boot: random.hash_one(0u64) as u32, random, serial: 0 }
    }

    fn next_client(&mut self) -> u64 {
        self.serial += 1;
        (u64::from(self.boot) << 32).wrapping_add(self.serial)
    }

    /// Cannot be guessed, since a session id is all that a request needs to act as its client.
    fn next_session(&mut self) -> SessionId {
        let unique = self.next_client();
        (u128::from(unique) << 64 | u128::from(self.random.hash_one(self.serial))).to_be_bytes()
    }
}

/// What must be stored, and what may happen once it is.
pub struct Unsettled {
    pub list: Option<Vec<String>>,
    pub departed: Vec<u64>,
    pub ends_grace: bool,
}

pub struct State {
    pub clients: HashMap<u64, Client>,
    pub sessions: HashMap<SessionId, Arc<Session>>,
    /// Of all sessions together.
    pub slots: usize,
    pub opens: Opens,
    pub recovery: Recovery,
    /// Clients by name. A name may have one record of each kind.
    confirmed: HashMap<String, u64>,
    unconfirmed: HashMap<String, u64>,
    clients_by_address: HashMap<IpAddr, usize>,
    /// Removed clients whose opens and locks are still in force.
    departed: Vec<u64>,
    ids: Ids,
    lease: Duration,
    next_tick: Option<Instant>,
    last_warning: Option<Instant>,
}

impl State {
    pub fn new(earlier_clients: Vec<String>, lease: Duration, grace_deadline: Instant) -> Self {
        let mut ids = Ids::new();
        let awaited = earlier_clients.into_iter().map(|name| (name, ids.next_client())).collect();
        Self {
            clients: HashMap::new(),
            sessions: HashMap::new(),
            slots: 0,
            opens: Opens::new(ids.boot),
            recovery: Recovery::new(awaited, grace_deadline, lease),
            confirmed: HashMap::new(),
            unconfirmed: HashMap::new(),
            clients_by_address: HashMap::new(),
            departed: Vec::new(),
            ids,
            lease,
            next_tick: None,
            last_warning: None,
        }
    }

    /// The client of a session, which may have been removed since its SEQUENCE.
    pub fn client(&mut self, id: u64) -> Result<&mut Client, Status> {
        self.clients.get_mut(&id).ok_or(Status::DeadSession)
    }

    pub fn knows(&self, name: &str) -> bool {
        self.confirmed.contains_key(name)
    }

    /// Whether the client may be given an open or a lock.
    pub fn admit(&mut self, id: u64, reclaim: bool) -> Result<(), Status> {
        let client = self.clients.get(&id).ok_or(Status::DeadSession)?;
        self.recovery.admit(&client.name, client.reclaim_complete, reclaim)
    }

    pub fn enrol(&mut self, id: u64) {
        if let Some(client) = self.clients.get(&id) {
            self.recovery.enrol(&client.name);
        }
    }

    pub fn complete_reclaim(&mut self, id: u64) -> Result<(), Status> {
        let client = self.clients.get_mut(&id).ok_or(Status::DeadSession)?;
        if std::mem::replace(&mut client.reclaim_complete, true) {
            return Err(Status::CompleteAlready);
        }
        self.recovery.complete(&client.name, self.opens.count_of(id) > 0);
        Ok(())
    }

    /// Removes a client, or stops waiting for one of the last run. False if there is none.
    pub fn evict(&mut self, id: u64) -> bool {
        let awaited = self.recovery.awaited().iter().find(|(_, awaited)| **awaited == id);
        if let Some(name) = awaited.map(|(name, _)| name.clone()) {
            self.recovery.forget(&name);
            return true;
        }
        let known = self.clients.contains_key(&id);
        self.remove_client(id);
        known
    }

    /// Ends the leases and the grace period that are over. Returns when to come back.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        // Clients could not renew while the server itself was stopped or starved.
        let stalled = self.next_tick.is_some_and(|planned| now > planned + self.lease / 4);
        let mut expired = Vec::new();
        for (&id, client) in &mut self.clients {
            if stalled {
                client.renewed = now;
            } else if client.renewed + self.lease <= now {
                client.note_renewals(now);
                expired.extend((client.renewed + self.lease <= now).then_some(id));
            }
        }
        for id in expired {
            if let opens @ 1.. = self.opens.count_of(id) {
                let Client { name, creator: Sender { address, .. }, .. } = &self.clients[&id];
                tracing::warn!(
                    "the lease of client \"{name}\" at {} expired; releasing its {opens} open \
                     files and their locks",
                    address.ip()
                );
            }
            self.remove_client(id);
        }
        if let late @ [first, ..] = &self.recovery.tick(now)[..] {
            let count = late.len();
            tracing::warn!("clients that did not reclaim in time: {count}, the first \"{first}\"");
        }
        let leases = self.clients.values().map(|client| client.renewed + self.lease);
        let grace = self.recovery.grace_deadline().filter(|&deadline| deadline > now);
        self.next_tick = leases.chain(grace).min().map(|next| next.max(now + TICK_INTERVAL));
        self.next_tick
    }

    /// Whether no tick is planned, or none in time for a lease that starts `now`.
    pub fn needs_tick(&self, now: Instant) -> bool {
        self.next_tick.is_none_or(|planned| planned > now + self.lease)
    }

    pub fn take_unsettled(&mut self) -> Unsettled {
        Unsettled {
            list: self.recovery.take_unsaved(),
            departed: std::mem::take(&mut self.departed),
            ends_grace: self.recovery.is_complete(),
        }
    }

    pub fn warn_of_limit(&mut self, what: &str, Sender { address, now, .. }: Sender) {
        if self.last_warning.is_none_or(|last| now >= last + WARNING_INTERVAL) {
            self.last_warning = Some(now);
            tracing::warn!("refused {}: the limit on {what} is reached", address.ip());
        }
    }
}
