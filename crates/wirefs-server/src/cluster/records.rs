//! What members write for each other, as JSON. During an upgrade, releases read each other's, so
//! a field may be added under this version, and none may change its meaning.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

/// Random, and new at each start.
pub type MemberId = u64;

/// Orders all rosters: the term, then a count within it.
pub type Revision = u64;

pub fn first_revision(term: u32) -> Revision {
    u64::from(term) << 32
}

/// One way to a member's data server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rail {
    pub address: SocketAddr,
    pub is_rdma: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberLoad {
    pub connections: u64,
    /// Calls, bytes read and bytes written, since its start.
    pub totals: [u64; 3],
    pub per_second: [f64; 3],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    pub version: u32,
    pub beat: u64,
    /// How long after a beat it may still serve.
    pub failover_time: Duration,
    pub host: String,
    pub rails: Vec<Rail>,
    /// Moves when its [`Offer`](super::Offer) does.
    pub offer: u64,
    pub is_draining: bool,
    /// The latest roster that it enforces.
    pub seen: Revision,
    pub load: MemberLoad,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It is admitted, and is put in layouts once it has seen that.
    Joining,
    Serving,
    /// It drains, and serves the layouts that are being recalled.
    Leaving,
    Drained,
    /// Its exports are not the leader's.
    Differs,
    #[default]
    #[serde(other)]
    Silent,
}

impl Standing {
    pub fn serves_data(self) -> bool {
        matches!(self, Self::Joining | Self::Serving | Self::Leaving)
    }

    pub fn is_available(self) -> bool {
        matches!(self, Self::Joining | Self::Serving)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Listed {
    pub id: MemberId,
    pub host: String,
    pub rails: Vec<Rail>,
    pub standing: Standing,
    /// It refuses older layouts. Clients may have given up on calls that wait in its sockets.
    pub since: Revision,
    pub load: MemberLoad,
}

impl Listed {
    /// Its host and its data server's first address. Safe to print.
    pub fn name(&self) -> String {
        let by_tcp = self.rails.iter().filter(|rail| !rail.is_rdma).map(|rail| rail.address);
        let address = by_tcp.min_by_key(|address| address.ip().is_loopback());
        format!(
            "{}/{}",
            self.host.escape_debug(),
            address.map(|it| it.to_string()).unwrap_or_default()
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Roster {
    pub version: u32,
    pub beat: u64,
    /// How long after a beat its leader may still lead.
    pub failover_time: Duration,
    pub leader: MemberId,
    /// The leader's kernel. Its locks are trusted there without a test.
    pub boot_id: String,
    pub has_resigned: bool,
    pub revision: Revision,
    pub members: Vec<Listed>,
    /// The grantees whose layouts data servers refuse.
    pub fenced: Vec<u64>,
}

impl Roster {
    pub fn term(&self) -> u32 {
        (self.revision >> 32) as u32
    }

    pub fn member(&self, id: MemberId) -> Option<&Listed> {
        self.members.iter().find(|member| member.id == id)
    }
}
