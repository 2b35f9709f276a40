//! Limits the connections, and shares new ones out among the loops.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};
use wirefs_sys::sync::SharedMutex;

use super::counters::{Counter, LoopCounters};
use super::mailbox::Peer;
pub(crate) use super::numa::Arrival;
use super::numa::{FAR_CONNECTIONS, Homes};
use crate::{Transport, TransportSecurity};

/// Connections of all clients together. TCP ones also get at most half of the descriptors.
const CONNECTIONS_LIMIT: usize = 65_536;
const CONNECTIONS_PER_CLIENT_LIMIT: usize = 4096;

/// Who is connected.
#[derive(Default)]
struct Census {
    by_client: FxHashMap<IpAddr, usize>,
    connections: usize,
    admitted: u64,
    /// Whether the last connection was refused, so that a flood is logged once.
    is_refusing: bool,
}

/// A connection's place under the limits, and in its loop's count.
pub(crate) struct Admission {
    pub peer: Peer,
    census: Arc<SharedMutex<Census>>,
    counters: Arc<LoopCounters>,
}

fn connections(counters: &LoopCounters, transport: Transport) -> &Counter {
    match transport {
        Transport::Tcp => &counters.tcp_connections,
        Transport::Rdma => &counters.rdma_connections,
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        connections(&self.counters, self.peer.transport).subtract(1);
        let (mut census, client) = (self.census.lock(), self.peer.address.ip());
        census.connections -= 1;
        if let Some(count @ 2..) = census.by_client.remove(&client) {
            census.by_client.insert(client, count - 1);
        }
    }
}

pub(crate) struct Admissions {
    /// By loop.
    pub(super) counters: Vec<Arc<LoopCounters>>,
    pub(super) homes: Homes,
    census: Arc<SharedMutex<Census>>,
}

impl Admissions {
    pub(super) fn new(loops: usize) -> Self {
        let counters = (0..loops).map(|_| Arc::default()).collect();
        Self { counters, homes: Homes::of_this_host(loops), census: Arc::default() }
    }

    /// Admits a connection to the near loop that has fewest, unless a limit forbids it.
    pub fn admit(
        &self,
        address: SocketAddr,
        local_port: u16,
        arrival: Arrival<'_>,
    ) -> Option<(usize, Admission)> {
        let transport = match arrival {
            Arrival::Tcp(_) => Transport::Tcp,
            Arrival::Rdma(_) => Transport::Rdma,
        };
        let local_address = match arrival {
            Arrival::Tcp(stream) => stream.local_addr().ok().map(|it| it.ip().to_canonical()),
            Arrival::Rdma(_) => None,
        };
        let nearest = self.homes.nearest(arrival);
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let descriptors =
            getrlimit(Resource::Nofile).current.filter(|_| transport == Transport::Tcp);
        let limit =
            descriptors.map_or(CONNECTIONS_LIMIT, |n| CONNECTIONS_LIMIT.min(n as usize / 2));
        let mut census = self.census.lock();
        let (total, own) = (census.connections, *census.by_client.get(&address.ip()).unwrap_or(&0));
        let is_refused = total >= limit || own >= CONNECTIONS_PER_CLIENT_LIMIT;
        if is_refused && !census.is_refusing {
            tracing::warn!(
                "refused a connection from {address}: it has {own} of {CONNECTIONS_PER_CLIENT_LIMIT}, \
                 and all clients have {total} of {limit}; `ulimit -n` raises the second limit"
            );
        }
        census.is_refusing = is_refused;
        if is_refused {
            return None;
        }
        census.by_client.insert(address.ip(), own + 1);
        census.connections += 1;
        census.admitted += 1;
        // Ties go round, so that one mount's connections land on different loops.
        let count = self.counters.len();
        let load = |&index: &usize| {
            let (own, is_far) = (&self.counters[index], self.homes.of_loop(index) != nearest);
            let distance = if is_far { FAR_CONNECTIONS } else { 0 };
            own.tcp_connections.get() + own.rdma_connections.get() + distance
        };
        let index = (0..count).map(|n| (n + census.admitted as usize) % count).min_by_key(load)?;
        let counters = self.counters[index].clone();
        connections(&counters, transport).add(1);
        let (security, connection) = (TransportSecurity::None, census.admitted);
        let peer = Peer { address, transport, security, local_port, local_address, connection };
        Some((index, Admission { peer, census: self.census.clone(), counters }))
    }
}
