//! Keeps each loop on one NUMA node, and says which node a connection's traffic arrives on.
//!
//! A loop's workers inherit its cores. Linux takes a page from the node that first touches it, so
//! the loop's buffers follow.

use std::net::TcpStream;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A loop on another node counts as having this many more connections. So a device's own node is
/// filled first, and the other cores still help under many clients.
pub(super) const FAR_CONNECTIONS: u64 = 8;

/// Where a connection's bytes reach this host.
#[derive(Clone, Copy)]
pub(crate) enum Arrival<'a> {
    Tcp(&'a TcpStream),
    /// With the device's name in sysfs.
    Rdma(&'a str),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Node {
    number: u32,
    /// All of them, also those that this process may not use.
    cores: Vec<usize>,
}

impl Node {
    /// Confines this thread, and those that it starts, to the node.
    pub fn enter(&self) -> rustix::io::Result<()> {
        let (allowed, mut near) = (sched_getaffinity(None)?, CpuSet::new());
        self.cores_among(&allowed).for_each(|core| near.set(core));
        sched_setaffinity(None, &near)
    }

    fn cores_among(&self, allowed: &CpuSet) -> impl Iterator<Item = usize> {
        self.cores.iter().copied().filter(|&core| core < CpuSet::MAX_CPU && allowed.is_set(core))
    }
}

/// The node of each loop. Empty where there is nothing to choose.
#[derive(Debug, Default)]
pub(super) struct Homes(Vec<Node>);

impl Homes {
    pub fn of_this_host(loops: usize) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        Self::share_out(&nodes_in(Path::new("/sys/devices/system/node")), &allowed, loops)
    }

    /// Nodes take turns, each until it has a loop for every core that may be used.
    fn share_out(nodes: &[Node], allowed: &CpuSet, loops: usize) -> Self {
        let mut turns = Vec::new();
        for node in nodes {
            turns.extend(node.cores_among(allowed).enumerate().map(|(turn, _)| (turn, node)));
        }
        turns.sort_by_key(|(turn, node)| (*turn, node.number));
        let usable = turns.iter().filter(|(turn, _)| *turn == 0).count();
        // With a node left out, the scheduler places the loops better than we would.
        if !(2..=loops).contains(&usable) {
            return Self::default();
        }
        Self(turns.into_iter().cycle().take(loops).map(|(_, node)| node.clone()).collect())
    }

    pub fn of_loop(&self, index: usize) -> Option<&Node> {
        self.0.get(index)
    }

    pub fn nearest(&self, arrival: Arrival<'_>) -> Option<&Node> {
        self.0.first()?;
        match arrival {
            // The core that took the handshake serves the card's queue for this connection.
            Arrival::Tcp(stream) => {
                let core = rustix::net::sockopt::socket_incoming_cpu(stream).ok()? as usize;
                self.0.iter().find(|node| node.cores.contains(&core))
            }
            // The file holds -1 where the firmware does not say.
            Arrival::Rdma(device) => {
                let path = format!("/sys/class/infiniband/{device}/device/numa_node");
                let number: u32 = std::fs::read_to_string(path).ok()?.trim().parse().ok()?;
                self.0.iter().find(|node| node.number == number)
            }
        }
    }
}

fn nodes_in(folder: &Path) -> Vec<Node> {
    let node =
        |number| Node { number, cores: numbered(&folder.join(format!("node{number}")), "cpu") };
    numbered(folder, "node").into_iter().map(node).collect()
}

/// The numbers of a folder's entries that are named like `cpu12`.
fn numbered<N: std::str::FromStr + Ord>(folder: &Path, prefix: &str) -> Vec<N> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut numbers: Vec<N> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
        .collect();
    numbers.sort_unstable();
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Node 0 has cores 0 to 2, node 1 has only memory, and node 2 has cores 10 and 11.
    fn homes(allowed: &[usize], loops: usize) -> Vec<u32> {
        let sysfs = tempfile::tempdir().unwrap();
        let entries = "node0/cpu0 node0/cpu1 node0/cpu2 node0/cpulist node1/cpumap node2/cpu10 \
                       node2/cpu11 possible";
        for entry in entries.split(' ') {
            std::fs::create_dir_all(sysfs.path().join(entry)).unwrap();
        }
        let mut cores = CpuSet::new();
        allowed.iter().for_each(|&core| cores.set(core));
        let homes = Homes::share_out(&nodes_in(sysfs.path()), &cores, loops);
        homes.0.iter().map(|node| node.number).collect()
    }

    #[test]
    fn each_node_gets_loops_for_the_cores_that_may_be_used() {
        assert_eq!(homes(&[0, 1, 2, 10, 11], 5), [0, 2, 0, 2, 0]);
        assert_eq!(homes(&[0, 1, 2, 10, 11], 2), [0, 2]);
        assert_eq!(homes(&[0, 10, 11], 6), [0, 2, 2, 0, 2, 2]);
    }

    #[test]
    fn nothing_is_placed_on_one_node_or_with_fewer_loops_than_nodes() {
        assert_eq!(homes(&[0, 1, 2], 3), [0; 0]);
        assert_eq!(homes(&[0, 10], 1), [0; 0]);
    }
}
