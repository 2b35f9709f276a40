//! What any member can say of its whole cluster, as of the leader's last beat.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Busy;
use crate::cluster::{Listed, Standing, View};

/// A cluster, as one member sees it. All its text is safe to print.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Counts the changes of leader.
    pub term: u32,
    /// Whether the member that was asked answers clients as the metadata server now.
    pub leading: bool,
    pub members: Vec<MemberStatus>,
}

/// One member of a cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemberStatus {
    /// `joining`, `serving`, `leaving`, `drained`, `differs` or `silent`.
    pub standing: String,
    pub is_leader: bool,
    /// Whether it is the member that was asked.
    pub is_self: bool,
    /// Its data server's addresses.
    pub rdma_rails: Vec<SocketAddr>,
    pub tcp_rails: Vec<SocketAddr>,
    pub connections: u64,
    /// Since its start, as are the next two.
    pub operations: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Its host and first address, and its rates.
    #[serde(flatten)]
    pub busy: Busy,
}

impl ClusterStatus {
    pub(super) fn of(view: &View) -> Self {
        let roster = view.roster();
        let describe = |listed: &Listed| {
            let rails = |is_rdma| {
                listed
                    .rails
                    .iter()
                    .filter(|it| it.is_rdma == is_rdma)
                    .map(|it| it.address)
                    .collect()
            };
            let [operations, read_bytes, written_bytes] = listed.load.totals;
            let is_heard = listed.standing != Standing::Silent;
            let rates = if is_heard { listed.load.per_second } else { [0.0; 3] };
            MemberStatus {
                standing: format!("{:?}", listed.standing).to_lowercase(),
                is_leader: listed.id == roster.leader,
                is_self: listed.id == view.member,
                rdma_rails: rails(true),
                tcp_rails: rails(false),
                connections: listed.load.connections,
                operations,
                read_bytes,
                written_bytes,
                busy: Busy {
                    name: listed.name(),
                    operations_per_second: rates[0],
                    read_bytes_per_second: rates[1],
                    written_bytes_per_second: rates[2],
                    ..Busy::default()
                },
            }
        };
        let mut members: Vec<_> = roster.members.iter().map(describe).collect();
        members.sort_by(|a, b| a.busy.name.cmp(&b.busy.name));
        Self { term: roster.term(), leading: view.leads(), members }
    }
}
