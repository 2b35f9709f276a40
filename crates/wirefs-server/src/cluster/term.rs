//! A member's time as the leader.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

use super::folder::{Owned, server_state};
use super::host::{News, Own};
use super::leader::{Leader, Observed};
use super::records::{Listed, MemberId, Revision, Roster, Standing};
use super::silence::Silence;
use super::view::Ticket;

/// Before a handover, calls in progress get this many rounds to finish.
const HANDOVER_ROUNDS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Steady,
    /// It waits for another member.
    Unsettled,
    Over,
}

pub struct Term {
    number: u32,
    owned: Owned,
    leader: Leader,
    /// Until the term begins: an earlier term, and the silence of its leader.
    awaited: Option<(u32, Silence)>,
    /// Whether a member's offer is the leader's, as of the revisions of the two.
    agreements: BTreeMap<MemberId, ([u64; 2], bool)>,
    /// The revision that carries each request to fence.
    fences: VecDeque<(Revision, Ticket)>,
    last_ticket: Ticket,
    handover_rounds: u32,
}

impl Term {
    /// `None` if another member was quicker. `watched` is what this one knows of the last leader.
    pub fn claim(own: &Own, roster: Roster, watched: (u32, Silence)) -> io::Result<Option<Self>> {
        let number = roster.term();
        let owned = own.folder.claim(own.folder.term(number), |draft| draft.set_roster(&roster))?;
        Ok(owned.map(|owned| Self {
            number,
            owned,
            leader: Leader::new(roster),
            awaited: Some(watched),
            agreements: BTreeMap::new(),
            fences: VecDeque::new(),
            last_ticket: 0,
            handover_rounds: 0,
        }))
    }

    /// `until_ms` is the failover time from before this member's last beat.
    pub fn round(&mut self, own: &Own, slept: Duration, until_ms: u64) -> io::Result<Outcome> {
        if self.is_superseded(own)? {
            return Ok(Outcome::Over);
        } else if self.awaited.is_some() {
            self.try_to_begin(own, slept)?;
        }
        let (observed, before) = (self.observe(own)?, own.view.roster());
        let (fenced, ticket) = own.view.take_fence_requests();
        let striping = self.leader.observe(observed, fenced, slept);
        if std::mem::replace(&mut self.last_ticket, ticket) != ticket {
            self.fences.push_back((self.leader.roster.revision, ticket));
        }
        let is_restriped = striping.map(|striping| own.view.add_striping(striping)).is_some();
        self.leader.roster.beat += 1;
        let written = self.owned.folder.set_roster(&self.leader.roster);
        if self.is_superseded(own)? {
            return Ok(Outcome::Over);
        }
        written?;
        own.view.follow(self.leader.roster.clone(), until_ms);
        log_changes(&before, &self.leader.roster);
        if self.awaited.is_some() {
            return Ok(Outcome::Unsettled);
        }
        self.lead(own, until_ms, is_restriped)
    }

    fn is_superseded(&self, own: &Own) -> io::Result<bool> {
        let latest = own.folder.terms()?.pop();
        if latest != Some(self.number) && self.awaited.is_none() {
            tracing::warn!("another member has taken over; this one stands by from now on");
        }
        Ok(latest != Some(self.number))
    }

    /// Only the last term that began can still be served. Later ones see this one before they do.
    fn try_to_begin(&mut self, own: &Own, slept: Duration) -> io::Result<()> {
        let mut earlier = server_state(own.folder.path());
        for number in own.folder.terms()?.into_iter().rev().filter(|it| *it < self.number) {
            let term = own.folder.term(number);
            if !term.has_begun()? {
                continue;
            }
            let (roster, known) = (term.roster()?, self.awaited.filter(|it| it.0 == number));
            let mut silence = known.map(|(_, silence)| silence).unwrap_or_default();
            // The first look follows the follower's last one at once.
            let has_slept = self.leader.roster.beat > 0;
            silence.observe(roster.beat, if has_slept { slept } else { Duration::ZERO });
            self.awaited = Some((number, silence));
            if term.is_locked()? {
                if !silence.outlasts(roster.failover_time) {
                    return Ok(());
                }
                let heartbeat = own.folder.member(roster.leader).heartbeat()?;
                self.leader.presume_silent(roster.leader, &heartbeat);
            }
            earlier = term.0;
            break;
        }
        own.host.begin_term(&earlier, &self.owned.folder.0)?;
        self.owned.folder.set_begun().inspect_err(|_| own.host.end_term())?;
        self.awaited = None;
        tracing::info!("leading the cluster in term {}", self.number);
        Ok(())
    }

    fn observe(&mut self, own: &Own) -> io::Result<Vec<Observed>> {
        let mut observed = Vec::new();
        for id in own.folder.members()? {
            let member = own.folder.member(id);
            if !member.is_locked()? {
                member.remove()?;
                continue;
            }
            let heartbeat = member.heartbeat()?;
            let revisions = [own.offer_revision, heartbeat.offer];
            if self.agreements.get(&id).is_none_or(|(known, _)| *known != revisions) {
                let difference = member.offer()?.difference_from(&own.offer);
                if let Some(difference) = &difference {
                    let host = heartbeat.host.escape_debug();
                    tracing::warn!("a member on {host} is left out of layouts: {difference}");
                }
                self.agreements.insert(id, (revisions, difference.is_none()));
            }
            let (agrees, is_in_use) = (self.agreements[&id].1, own.view.is_in_a_striping(id));
            observed.push(Observed { id, heartbeat, agrees, is_in_use });
        }
        self.agreements.retain(|id, _| observed.iter().any(|member| member.id == *id));
        Ok(observed)
    }

    fn lead(&mut self, own: &Own, until_ms: u64, is_restriped: bool) -> io::Result<Outcome> {
        let (view, roster) = (&own.view, &self.leader.roster);
        let is_empty =
            roster.member(view.member).is_some_and(|it| it.standing == Standing::Drained);
        let hands_over = is_empty && view.has_successor();
        self.handover_rounds = if hands_over { self.handover_rounds + 1 } else { 0 };
        let mut news = News {
            stripings_changed: view.retire_stripings() | is_restriped,
            predecessor_holds_locks: self.clear_earlier_terms(own)?,
            is_last: self.handover_rounds == 1,
            ..News::default()
        };
        let enforced = self.fences.partition_point(|it| it.0 <= self.leader.acknowledged);
        for (_, ticket) in self.fences.drain(..enforced) {
            view.set_enforced(ticket);
            news.fences_enforced = true;
        }
        own.host.led(news);
        view.lead_until(until_ms, self.handover_rounds > 1);
        let is_changing =
            |it: &Listed| matches!(it.standing, Standing::Joining | Standing::Leaving);
        Ok(match self.handover_rounds {
            0 if self.fences.is_empty() && !roster.members.iter().any(is_changing) => {
                Outcome::Steady
            }
            ..=HANDOVER_ROUNDS => Outcome::Unsettled,
            _ => Outcome::Over,
        })
    }

    /// Returns whether one of them is still held by a leader that has served.
    fn clear_earlier_terms(&self, own: &Own) -> io::Result<bool> {
        let mut is_held = false;
        for number in own.folder.terms()?.into_iter().filter(|number| *number < self.number) {
            let term = own.folder.term(number);
            if term.is_locked()? {
                is_held |= term.has_begun()?;
            } else {
                term.remove()?;
            }
        }
        Ok(is_held)
    }

    /// The lock goes last: a successor takes it to mean that clients' locks are free in the kernel.
    pub fn end(mut self, own: &Own) {
        own.view.lead_until(0, false);
        if self.awaited.is_none() {
            own.host.end_term();
        }
        own.view.clear_stripings();
        self.leader.roster.has_resigned = true;
        _ = self.owned.folder.set_roster(&self.leader.roster);
    }
}

fn log_changes(before: &Roster, now: &Roster) {
    let was = |member: &Listed| before.member(member.id).map(|known| known.standing);
    for member in now.members.iter().filter(|member| was(member) != Some(member.standing)) {
        match member.standing {
            Standing::Serving => tracing::info!("{} serves data", member.name()),
            Standing::Drained => tracing::info!("{} is drained", member.name()),
            Standing::Silent => tracing::warn!("{} has gone silent", member.name()),
            _ => {}
        }
    }
    for member in before.members.iter().filter(|member| now.member(member.id).is_none()) {
        tracing::info!("{} has left the cluster", member.name());
    }
}
