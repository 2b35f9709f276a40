//! What a leader makes of the members' heartbeats. It is given the time, and touches no disk.

use std::collections::BTreeMap;
use std::time::Duration;

use super::records::{Heartbeat, Listed, MemberId, Rail, Revision, Roster, Standing};
use super::silence::Silence;
use super::view::Striping;

/// Past this, all layouts are refused once, and the list starts anew.
const MAX_FENCED: usize = 1024;
/// Linux takes no device with more.
const MAX_DATA_SERVERS: usize = 256;

/// A member that still holds its lock.
pub struct Observed {
    pub id: MemberId,
    pub heartbeat: Heartbeat,
    pub agrees: bool,
    /// Whether a layout that is still out names it.
    pub is_in_use: bool,
}

#[derive(Default)]
struct Watched {
    silence: Silence,
    leaving_for: Duration,
}

pub struct Leader {
    pub roster: Roster,
    /// The latest revision that every member enforces, or is too silent to defy.
    pub acknowledged: Revision,
    watched: BTreeMap<MemberId, Watched>,
}

impl Leader {
    pub fn new(roster: Roster) -> Self {
        Self { roster, acknowledged: 0, watched: BTreeMap::new() }
    }

    /// For the last leader, whose silence was watched before this term began.
    pub fn presume_silent(&mut self, id: MemberId, heartbeat: &Heartbeat) {
        let silence = &mut self.watched.entry(id).or_default().silence;
        silence.observe(heartbeat.beat, Duration::ZERO);
        silence.observe(heartbeat.beat, 2 * heartbeat.failover_time);
    }

    /// Brings the roster up to date, with the grantees in `fenced` added. Returns the striping for
    /// new layouts, if it differs from the last.
    pub fn observe(
        &mut self,
        observed: Vec<Observed>,
        fenced: Vec<u64>,
        slept: Duration,
    ) -> Option<Striping> {
        let (before, next) = (self.data_servers(), self.roster.revision + 1);
        self.watched.retain(|id, _| observed.iter().any(|member| member.id == *id));
        let mut members: Vec<_> = observed.iter().map(|it| self.list(it, next, slept)).collect();
        let heard = observed.iter().zip(&members).filter(|(_, it)| it.standing != Standing::Silent);
        let others = heard.filter(|(member, _)| member.id != self.roster.leader);
        let least_seen = others.map(|(member, _)| member.heartbeat.seen).min();

        let has_fenced = !fenced.is_empty();
        self.roster.fenced.extend(fenced);
        let starts_anew = self.roster.fenced.len() > MAX_FENCED;
        if starts_anew {
            self.roster.fenced.clear();
            members.iter_mut().for_each(|member| member.since = next);
        }
        let key = |member: &Listed| (member.id, member.standing);
        if has_fenced || !members.iter().map(key).eq(self.roster.members.iter().map(key)) {
            self.roster.revision = next;
        }
        self.roster.members = members;
        self.acknowledged = least_seen.unwrap_or(Revision::MAX).min(self.roster.revision);
        let (generation, servers) = (self.roster.revision, self.data_servers());
        (starts_anew || servers != before).then_some(Striping { generation, servers })
    }

    fn list(&mut self, member: &Observed, next: Revision, slept: Duration) -> Listed {
        let Observed { id, heartbeat, .. } = member;
        let watched = self.watched.entry(*id).or_default();
        watched.silence.observe(heartbeat.beat, slept);
        let admitted = self.roster.member(*id).filter(|known| known.standing.serves_data());
        let standing = if watched.silence.outlasts(heartbeat.failover_time) {
            Standing::Silent
        } else if heartbeat.is_draining {
            // A client without a back channel hears of no recall, and finds out by being refused.
            watched.leaving_for += slept;
            let lingers = member.is_in_use && watched.leaving_for < self.roster.failover_time;
            if admitted.is_some() && lingers { Standing::Leaving } else { Standing::Drained }
        } else if !member.agrees {
            Standing::Differs
        } else {
            watched.leaving_for = Duration::ZERO;
            let knows =
                |it: &Listed| it.standing != Standing::Joining || heartbeat.seen >= it.since;
            if admitted.is_some_and(knows) { Standing::Serving } else { Standing::Joining }
        };
        let since = admitted.map_or(next, |known| known.since);
        let (host, rails) = (heartbeat.host.clone(), heartbeat.rails.clone());
        Listed { id: *id, host, rails, standing, since, load: heartbeat.load }
    }

    fn data_servers(&self) -> Vec<(MemberId, Vec<Rail>)> {
        let serving = self.roster.members.iter().filter(|it| it.standing == Standing::Serving);
        serving.take(MAX_DATA_SERVERS).map(|it| (it.id, it.rails.clone())).collect()
    }
}
