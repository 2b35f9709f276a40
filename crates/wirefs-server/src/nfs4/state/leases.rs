//! What the passing of time does: leases run out, recalls are repeated, delegations are revoked,
//! and the grace period ends (RFC 8881 §8.3, §8.4, §10.4.5).

use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_store::FileId;

use super::State;
use super::client::{Client, Standing};
use super::holdings::Released;
use super::issued::key_of;
use crate::file_state::{Holder, Range};

/// How long an absent client keeps what nobody else needs.
const ABSENCE_LIMIT: Duration = Duration::from_secs(24 * 3600);
/// While there are clients, ticks come this often in a lease, so that a gap shows.
const TICKS_PER_LEASE: u32 = 8;

/// Notices when the server itself was stopped or starved, and clients could not renew.
#[derive(Default)]
pub(super) struct Clock {
    planned: Option<Instant>,
    /// Nothing is taken from a client before this.
    excused_until: Option<Instant>,
}

/// What a tick leaves for threads that may wait for a disk.
#[derive(Default)]
pub struct Ticked {
    /// When to tick again, unless woken sooner.
    pub next: Option<Instant>,
    pub released: Vec<Released>,
    /// The files on which a client that has just become absent has locks.
    pub lapsed: Vec<FileId>,
    pub is_unsettled: bool,
}

impl State {
    pub fn tick(&self, now: Instant) -> Ticked {
        let (mut ticked, mut clock) = (Ticked::default(), self.clock.lock());
        let interval = self.common.lease / TICKS_PER_LEASE;
        if let Some(late) = clock.planned.map(|planned| now.saturating_duration_since(planned))
            && late > interval
        {
            clock.excused_until = Some(now + (late + interval).min(self.common.lease));
        }
        let excused_until = clock.excused_until.filter(|&until| until > now);
        for id in self.common.take_due(now) {
            let Some(client) = self.registry().client(id) else { continue };
            self.account(&client, now).tick();
            match excused_until {
                Some(until) if client.standing() != Standing::Expired => {
                    self.common.remind(id, until)
                }
                _ => {
                    self.keep_lease(&client, now, &mut ticked);
                    self.revoke_overdue(&client, now, &mut ticked);
                }
            }
            client.with_callbacks(|callbacks| callbacks.send_due(now));
        }
        let mut registry = self.registry();
        if excused_until.is_none()
            && let late @ [first, ..] = &registry.recovery.tick(now)[..]
        {
            let count = late.len();
            tracing::warn!("clients that did not reclaim in time: {count}, the first \"{first}\"");
        }
        ticked.is_unsettled = !registry.departed.is_empty() || registry.recovery.is_unsettled();
        let grace = registry.recovery.grace_deadline();
        let is_needed = grace.is_some() || !registry.records.is_empty();
        let deadlines = [grace, self.common.next_due(), Some(now + interval)].into_iter().flatten();
        // A deadline that has passed is excused, or waits for the stored list.
        let soonest =
            |deadline: Instant| if deadline > now { deadline } else { now + interval / 16 };
        clock.planned = deadlines.map(soonest).min().filter(|_| is_needed);
        Ticked { next: clock.planned, ..ticked }
    }

    fn revoke_overdue(&self, client: &Arc<Client>, now: Instant, ticked: &mut Ticked) {
        let overdue = client.with_callbacks(|callbacks| callbacks.take_overdue(now));
        let before = ticked.released.len();
        let revoke = |serial| self.account(client, now).revoke(&key_of(self.common.boot, serial));
        ticked.released.extend(overdue.into_iter().filter_map(revoke));
        if let count @ 1.. = ticked.released.len() - before {
            let (name, address) = (&client.name, client.creator.address.ip());
            tracing::warn!(
                "client \"{name}\" at {address} ignored a recall; delegations revoked: {count}"
            );
        }
    }

    fn keep_lease(&self, client: &Arc<Client>, now: Instant, ticked: &mut Ticked) {
        let (id, lease) = (client.id, self.common.lease);
        let Some(renewed) = self.last_renewal(client, now) else { return };
        let is_over = renewed + lease <= now;
        if is_over && client.change_standing(Standing::Present, Standing::Absent) {
            self.note_absence(client, now, ticked);
        }
        if renewed + ABSENCE_LIMIT <= now {
            client.expire(now);
        }
        if client.standing() != Standing::Expired {
            // Also for an absent client, whose return is not announced here.
            return self.common.remind(id, if is_over { now + lease } else { renewed + lease });
        }
        let holdings = client.holdings();
        let (opens, delegations) = (holdings.open_count(), holdings.delegation_count());
        drop(holdings);
        if opens + delegations > 0 {
            tracing::warn!(
                "the lease of client \"{}\" at {} expired; releasing its {opens} open files, their \
                 locks and {delegations} delegations",
                client.name,
                client.creator.address.ip()
            );
        }
        self.registry().remove_client(id);
    }

    /// `None` if the client is gone. The slots are read once a lease, without the registry's lock.
    fn last_renewal(&self, client: &Client, now: Instant) -> Option<Instant> {
        let (known, sessions) =
            self.registry().records.get(&client.id).map(|it| (it.renewed, it.sessions.clone()))?;
        if known + self.common.lease > now {
            return Some(known);
        }
        let renewals = sessions.iter().filter_map(|session| session.renewed(now));
        let renewed = renewals.fold(known, Instant::max);
        let mut registry = self.registry();
        let record = registry.records.get_mut(&client.id)?;
        record.renewed = record.renewed.max(renewed);
        let (renewed, mut holdings) = (record.renewed, client.holdings());
        holdings.shrink();
        // A restart need not wait for a client that has held nothing for a while. No call of its
        // own is running, and one that begins now finds that it must be enrolled again.
        let is_idle = !std::mem::take(&mut holdings.has_opened) && renewed < now;
        if is_idle && holdings.is_empty() && registry.recovery.withdraw(&client.name) {
            holdings.is_enrolled = false;
        }
        Some(renewed)
    }

    /// Whoever waits for its state already need not ask again to get it.
    fn note_absence(&self, client: &Arc<Client>, now: Instant, ticked: &mut Ticked) {
        client.fence();
        let holdings = client.holdings();
        let (is_empty, locked) = (holdings.is_empty(), holdings.locked_files());
        drop(holdings);
        if is_empty || client.with_callbacks(|callbacks| callbacks.is_contested()) {
            return client.expire(now);
        }
        for file in locked {
            self.files.with(file.id, now, |state| state.wake_waiters(Range::ALL));
            ticked.lapsed.push(file.id);
        }
    }

    /// For a server that serves no more calls: the next run waits only for those who hold state.
    pub fn withdraw_idle_clients(&self) {
        let mut registry = self.registry();
        for client in registry.clients() {
            let mut holdings = client.holdings();
            if holdings.is_empty() && registry.recovery.withdraw(&client.name) {
                // A call that is stuck on a disk must not add state afterwards.
                (holdings.is_enrolled, holdings.is_closed) = (false, true);
            }
        }
    }
}
