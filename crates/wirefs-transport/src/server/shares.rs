//! Decides whose call the next free worker gets. It has no threads, and is given the time.
//!
//! Exports take turns, and within each its clients do. No export gets every worker, and no client
//! gets all of an export's, so what stalls holds up only the calls that need it.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

/// Workers of one loop that one export may occupy, and one client address on that export.
pub(super) const WORKERS_PER_EXPORT_LIMIT: usize = 48;
const WORKERS_PER_CLIENT_LIMIT: usize = 32;
/// An export on which calls run, and none has ended for this long, counts as stalled.
const STALLED_AFTER: Duration = Duration::from_secs(2);

/// Whose share a call uses, and how much of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    pub export: u64,
    pub client: IpAddr,
    /// Calls of one export that name the same series run one at a time, in order.
    pub series: Option<u64>,
    pub bytes: usize,
}

struct Client<T> {
    queued: VecDeque<(Claim, T)>,
    running: usize,
    has_turn: bool,
}

struct Export<T> {
    clients: FxHashMap<IpAddr, Client<T>>,
    /// Clients that have a call and may have another worker.
    turns: VecDeque<IpAddr>,
    /// For each series that has a call queued or running, those that come after it.
    series: FxHashMap<u64, VecDeque<(Claim, T)>>,
    running: usize,
    bytes: usize,
    has_turn: bool,
    progressed_at: Instant,
}

impl<T> Export<T> {
    fn update(&mut self, address: IpAddr, change: impl FnOnce(&mut Client<T>)) {
        let new_client = || Client { queued: VecDeque::new(), running: 0, has_turn: false };
        let client = self.clients.entry(address).or_insert_with(new_client);
        change(client);
        let is_ready = !client.queued.is_empty() && client.running < WORKERS_PER_CLIENT_LIMIT;
        if is_ready && !std::mem::replace(&mut client.has_turn, true) {
            self.turns.push_back(address);
        }
    }

    /// The call after one that has left its series.
    fn next_in_series(&mut self, claim: &Claim) -> Option<(Claim, T)> {
        let Entry::Occupied(mut rest) = self.series.entry(claim.series?) else { return None };
        rest.get_mut().pop_front().or_else(|| rest.remove().pop_front())
    }

    fn enqueue(&mut self, (claim, call): (Claim, T)) {
        self.update(claim.client, |client| client.queued.push_back((claim, call)));
    }
}

pub(super) struct Shares<T> {
    exports: FxHashMap<u64, Export<T>>,
    /// Exports that have a call and may have another worker.
    turns: VecDeque<u64>,
}

impl<T> Shares<T> {
    pub fn new() -> Self {
        Self { exports: FxHashMap::default(), turns: VecDeque::new() }
    }

    pub fn has_next(&self) -> bool {
        !self.turns.is_empty()
    }

    /// What an export's calls hold, queued or running.
    pub fn bytes_of(&self, export: u64) -> usize {
        self.exports.get(&export).map_or(0, |export| export.bytes)
    }

    pub fn push(&mut self, claim: Claim, call: T, now: Instant) {
        let export = self.exports.entry(claim.export).or_insert_with(|| {
            let (clients, turns, series, running, bytes, has_turn) = Default::default();
            Export { clients, turns, series, running, bytes, has_turn, progressed_at: now }
        });
        export.bytes += claim.bytes;
        if export.running == 0 {
            export.progressed_at = now;
        }
        match claim.series.map(|series| export.series.entry(series)) {
            Some(Entry::Occupied(rest)) => return rest.into_mut().push_back((claim, call)),
            Some(Entry::Vacant(place)) => drop(place.insert(VecDeque::new())),
            None => {}
        }
        export.enqueue((claim, call));
        self.offer_turn(claim.export);
    }

    /// The call whose turn it is. It counts as running until [`end`](Self::end).
    pub fn next(&mut self) -> Option<(Claim, T)> {
        while let Some(id) = self.turns.pop_front() {
            let Some(export) = self.exports.get_mut(&id) else { continue };
            let mut next = None;
            if let Some(address) = export.turns.pop_front() {
                export.update(address, |client| {
                    next = client.queued.pop_front();
                    client.running += usize::from(next.is_some());
                    client.has_turn = false;
                });
            }
            export.running += usize::from(next.is_some());
            export.has_turn = false;
            self.offer_turn(id);
            if next.is_some() {
                return next;
            }
        }
        None
    }

    /// Notes that a call has run. If its worker `may_go_on`, that gets the next of the series.
    pub fn end(&mut self, claim: &Claim, may_go_on: bool, now: Instant) -> Option<(Claim, T)> {
        let export = self.exports.get_mut(&claim.export)?;
        export.bytes -= claim.bytes;
        export.progressed_at = now;
        match export.next_in_series(claim) {
            Some(next) if may_go_on => return Some(next),
            Some(next) => export.enqueue(next),
            None => {}
        }
        export.running -= 1;
        export.update(claim.client, |client| client.running -= 1);
        self.offer_turn(claim.export);
        None
    }

    /// Takes out the calls that are queued for a stalled export, if `is_wanted` picks them.
    pub fn withdraw_stalled(
        &mut self,
        now: Instant,
        is_wanted: impl Fn(&T) -> bool,
    ) -> Vec<(Claim, T)> {
        let mut withdrawn = Vec::new();
        for export in self.exports.values_mut() {
            if export.running == 0 || now < export.progressed_at + STALLED_AFTER {
                continue;
            }
            let withdraw = |calls: &mut VecDeque<(Claim, T)>, out: &mut Vec<_>| {
                let (taken, kept) = calls.drain(..).partition(|(_, call)| is_wanted(call));
                *calls = kept;
                out.extend::<VecDeque<_>>(taken);
            };
            let (mut queued, mut later) = (Vec::new(), Vec::new());
            export.series.values_mut().for_each(|rest| withdraw(rest, &mut later));
            export.clients.values_mut().for_each(|it| withdraw(&mut it.queued, &mut queued));
            for (claim, _) in &queued {
                export.next_in_series(claim).into_iter().for_each(|next| export.enqueue(next));
            }
            queued.append(&mut later);
            export.bytes -= queued.iter().map(|(claim, _)| claim.bytes).sum::<usize>();
            withdrawn.append(&mut queued);
        }
        withdrawn
    }

    pub fn forget_idle(&mut self) {
        self.exports.retain(|_, export| {
            export.clients.retain(|_, client| client.running > 0 || client.has_turn);
            export.has_turn || !export.clients.is_empty()
        });
    }

    fn offer_turn(&mut self, id: u64) {
        if let Some(export) = self.exports.get_mut(&id)
            && !export.turns.is_empty()
            && export.running < WORKERS_PER_EXPORT_LIMIT
            && !std::mem::replace(&mut export.has_turn, true)
        {
            self.turns.push_back(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(export: u64, host: u8, series: Option<u64>) -> Claim {
        Claim { export, client: [192, 0, 2, host].into(), series, bytes: 10 }
    }

    fn start_all(shares: &mut Shares<u32>) -> Vec<u32> {
        std::iter::from_fn(|| shares.next()).map(|(_, call)| call).collect()
    }

    #[test]
    fn a_greedy_client_and_a_stalled_export_leave_workers_for_the_rest() {
        let (mut shares, now) = (Shares::new(), Instant::now());
        (0..500).for_each(|_| shares.push(claim(1, 1, None), 0, now));
        assert_eq!(start_all(&mut shares).len(), WORKERS_PER_CLIENT_LIMIT);
        (0..500).for_each(|_| shares.push(claim(1, 2, None), 0, now));
        let left = WORKERS_PER_EXPORT_LIMIT - WORKERS_PER_CLIENT_LIMIT;
        assert_eq!(start_all(&mut shares).len(), left);
        shares.push(claim(2, 1, None), 7, now);
        assert_eq!(start_all(&mut shares), [7]);
        // A newcomer waits for one turn of each rival, and not for their queues.
        shares.push(claim(1, 3, None), 8, now);
        (0..3).for_each(|_| assert!(shares.end(&claim(1, 1, None), true, now).is_none()));
        assert!(start_all(&mut shares).contains(&8));
    }

    #[test]
    fn a_series_runs_in_order_and_apart_from_that_of_another_export() {
        let (mut shares, now) = (Shares::new(), Instant::now());
        let brief = claim(1, 1, Some(5));
        (0..3).for_each(|call| shares.push(brief, call, now));
        shares.push(claim(2, 1, Some(5)), 9, now);
        assert_eq!(start_all(&mut shares), [0, 9]);
        assert_eq!(shares.end(&brief, true, now), Some((brief, 1)));
        assert_eq!(shares.end(&brief, false, now), None);
        assert_eq!(start_all(&mut shares), [2]);
        assert_eq!((shares.end(&brief, true, now), shares.bytes_of(1)), (None, 0));
        shares.forget_idle();
        assert_eq!(shares.exports.len(), 1);
    }

    #[test]
    fn only_calls_queued_for_a_stalled_export_are_withdrawn() {
        let (mut shares, start) = (Shares::new(), Instant::now());
        for export in [1, 2] {
            (0..4).for_each(|call| shares.push(claim(export, 1, Some(5)), call, start));
        }
        assert_eq!(start_all(&mut shares), [0, 0]);
        assert!(shares.withdraw_stalled(start + STALLED_AFTER / 2, |_| true).is_empty());
        shares.end(&claim(2, 1, Some(5)), true, start + STALLED_AFTER / 2);
        let withdrawn = shares.withdraw_stalled(start + STALLED_AFTER, |&call| call != 2);
        assert_eq!(withdrawn, [1, 3].map(|call| (claim(1, 1, Some(5)), call)));
        assert_eq!(shares.bytes_of(1), 20);
    }
}
