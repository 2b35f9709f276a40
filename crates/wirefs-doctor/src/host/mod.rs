//! Reads a host's settings and counters from sysfs and procfs. Nothing here writes.

mod activity;
mod mounts;
mod mountstats;
mod ports;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::report::Host;
pub use activity::Watch;
pub use mounts::Place;
pub use mountstats::MountStats;

/// Settings that are the whole of one file.
const FILES: [(&str, &str); 15] = [
    ("kernel", "proc/sys/kernel/osrelease"),
    ("nfsd.threads", "proc/fs/nfsd/threads"),
    ("nfsd.max_block_size", "proc/fs/nfsd/max_block_size"),
    ("net.ipv4.tcp_rmem", "proc/sys/net/ipv4/tcp_rmem"),
    ("net.ipv4.tcp_wmem", "proc/sys/net/ipv4/tcp_wmem"),
    ("net.ipv4.tcp_congestion_control", "proc/sys/net/ipv4/tcp_congestion_control"),
    ("sunrpc.rdma_slot_table_entries", "proc/sys/sunrpc/rdma_slot_table_entries"),
    ("sunrpc.rpc_debug", "proc/sys/sunrpc/rpc_debug"),
    ("sunrpc.nfs_debug", "proc/sys/sunrpc/nfs_debug"),
    ("sunrpc.nfsd_debug", "proc/sys/sunrpc/nfsd_debug"),
    ("sunrpc.nlm_debug", "proc/sys/sunrpc/nlm_debug"),
    ("vm.dirty_bytes", "proc/sys/vm/dirty_bytes"),
    ("cpu.governor", "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
    ("numa.nodes", "sys/devices/system/node/online"),
    ("lustre.version", "sys/fs/lustre/version"),
];

const MODULE_PARAMETERS: [(&str, &[&str]); 5] = [
    ("nfs", &["max_session_slots"]),
    ("sunrpc", &["tcp_max_slot_table_entries"]),
    ("ko2iblnd", &["conns_per_peer", "credits", "peer_credits", "concurrent_sends"]),
    ("ksocklnd", &["conns_per_peer", "credits", "peer_credits"]),
    ("hfi1", &["krcvqs", "num_sdma"]),
];

/// The folder that holds `sys` and `proc`: `/`, except in tests.
#[derive(Clone, Debug)]
pub struct System(PathBuf);

impl System {
    pub fn this() -> Self {
        Self("/".into())
    }

    /// Describes the host. `local` is its address toward the other end, if there is one.
    pub fn host(&self, local: Option<IpAddr>) -> Host {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let interface = local.and_then(|local| {
            let owner = interfaces.into_iter().find(|interface| interface.ip() == local)?;
            // An alias such as `eth0:1` has no folder of its own.
            owner.name.split(':').next().map(String::from)
        });
        self.host_through(interface.as_deref())
    }

    fn host_through(&self, interface: Option<&str>) -> Host {
        let name = text(self.0.join("proc/sys/kernel/hostname")).unwrap_or_default();
        Host { name, settings: self.settings(), ports: self.ports(interface) }
    }

    fn settings(&self) -> BTreeMap<String, String> {
        let files = FILES.iter().map(|(name, path)| (name.to_string(), path.to_string()));
        let parameters = MODULE_PARAMETERS.iter().flat_map(|(module, names)| {
            names.iter().map(move |name| {
                (format!("{module}.{name}"), format!("sys/module/{module}/parameters/{name}"))
            })
        });
        let mut settings: BTreeMap<_, _> = files
            .chain(parameters)
            .filter_map(|(name, path)| Some((name, text(self.0.join(path))?.replace('\t', " "))))
            .collect();
        let cores = self.core_times().len();
        let (quota, cgroup) = self.server_quota().unzip();
        let derived = [
            ("nfsd.cpu_quota_percent", quota.map(|percent| percent.to_string())),
            ("nfsd.cgroup", cgroup),
            ("os", self.field("etc/os-release", "PRETTY_NAME=").map(|os| os.replace('"', ""))),
            ("cpu.model", self.field("proc/cpuinfo", "model name")),
            ("cpu.cores", (cores > 0).then(|| cores.to_string())),
            ("memlock", self.memlock()),
        ];
        settings
            .extend(derived.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
        settings
    }

    /// The tightest `cpu.max` above this host's NFS server, in percent of a core, and its cgroup.
    fn server_quota(&self) -> Option<(u64, String)> {
        let is_server = |folder: &PathBuf| match text(folder.join("comm")).as_deref() {
            Some("wirefs") => {
                text(folder.join("cmdline")).is_some_and(|it| it.contains("\0serve\0"))
            }
            name => matches!(name, Some("nfsd" | "ganesha.nfsd")),
        };
        let groups = text(self.processes().find(is_server)?.join("cgroup"))?;
        let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
        let quota = |group: &Path| {
            let limit = text(self.0.join("sys/fs/cgroup").join(group).join("cpu.max"))?;
            let (quota, period) = limit.split_once(' ')?;
            let percent = (quota.parse::<u64>().ok()? * 100).checked_div(period.parse().ok()?)?;
            Some((percent, group.to_str()?.to_owned()))
        };
        Path::new(own).ancestors().filter_map(quota).min()
    }

    /// The folder of each in procfs.
    fn processes(&self) -> impl Iterator<Item = PathBuf> {
        let names = names(self.0.join("proc")).into_iter();
        let numbers = names.filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()));
        numbers.map(|pid| self.0.join("proc").join(pid))
    }

    /// The soft limit in bytes, or `unlimited`, which CAP_IPC_LOCK amounts to.
    fn memlock(&self) -> Option<String> {
        const CAP_IPC_LOCK: u64 = 1 << 14;
        let capabilities = self.field("proc/self/status", "CapEff");
        let capabilities = capabilities.and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        if capabilities.is_some_and(|bits| bits & CAP_IPC_LOCK != 0) {
            return Some("unlimited".into());
        }
        let limits = self.field("proc/self/limits", "Max locked memory")?;
        limits.split_whitespace().next().map(String::from)
    }

    /// The rest of the first line of `file` that starts with `key`.
    fn field(&self, file: &str, key: &str) -> Option<String> {
        let text = text(self.0.join(file))?;
        let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
        Some(rest.trim_start_matches([' ', '\t', ':']).into())
    }
}

/// The trimmed contents of a file. Many attributes exist, and yet fail to read.
fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).trim().into())
}

/// The first word of a file, as in `16.0 GT/s PCIe`.
fn number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.split_whitespace().next()?.parse().ok()
}

/// The names in a folder, sorted.
fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.sort();
    names
}
