//! What to serve and how: the settings, and readers for exports(5) and nfs.conf(5).

mod client;
mod cluster;
mod entries;
mod export_list;
mod exports_file;
mod folder;
mod nfs_conf;
mod nfs_conf_file;
mod options;
mod problem;
mod security;
mod sources;
#[cfg(test)]
mod tests;
mod text;
mod tls;

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use client::Client;
pub(crate) use client::ClientKind;
pub use cluster::Cluster;
pub(crate) use entries::Entries;
pub use export_list::ExportList;
pub(crate) use exports_file::Entry;
pub(crate) use folder::{Folder, NO_ANSWER, Readiness};
pub use options::Options;
pub(crate) use problem::Origin;
pub use problem::{Problem, Severity};
pub(crate) use security::Rights;
pub(crate) use sources::Sources;
pub(crate) use text::escaped;
pub use tls::TlsFiles;

const NFS_PORT: u16 = 2049;
const RDMA_PORT: u16 = 20049;

/// The settings of one server. Start from [`Config::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where the server keeps its identity, its handle key and its list of clients.
    pub state: PathBuf,
    /// Folders to export to `allow` with `options`.
    pub folders: Vec<PathBuf>,
    /// Who may reach `folders`. Empty means loopback only.
    pub allow: Vec<Client>,
    /// The export options of `folders`.
    pub options: Options,
    /// Files in the format of exports(5), or folders of `*.exports` files. With none of these and
    /// no `folders`, the server reads `/etc/exports` and `/etc/exports.d`.
    pub exports_files: Vec<PathBuf>,
    /// The table of exportfs(8). The server writes its exports there, and follows what exportfs
    /// changes.
    pub etab: Option<PathBuf>,
    /// A folder that paths in exports files are relative to.
    pub root_folder: Option<PathBuf>,
    /// The addresses to listen on. Empty means all.
    pub listen: Vec<IpAddr>,
    /// The TCP port of NFS and MOUNT. With 0, the system picks one.
    pub port: u16,
    /// The RDMA port, or `None` for no RDMA.
    pub rdma_port: Option<u16>,
    /// The IP traffic class of RDMA connections, which picks RoCE's lossless queue.
    pub traffic_class: Option<u8>,
    /// Whether to register with rpcbind, where one runs.
    pub rpcbind: bool,
    /// For tests: the port on which other hosts have their rpcbind.
    #[doc(hidden)]
    pub portmapper_port: u16,
    /// The number of event loops. `None` means one for each core.
    pub threads: Option<NonZeroUsize>,
    /// What all buffers may take together. `None` leaves it to the server.
    pub buffer_bytes: Option<usize>,
    /// The versions of NFS to offer.
    pub versions: Versions,
    /// How long a silent NFSv4 client keeps its state.
    pub lease_time: Duration,
    /// The longest time that clients get to reclaim their state after a restart.
    pub grace_time: Duration,
    /// Whether to look up each user's groups here, instead of trusting the 16 that a call carries.
    pub manage_gids: bool,
    /// How long host names, netgroups and users' groups are remembered.
    pub lookup_lifetime: Duration,
    /// Where to serve Prometheus metrics.
    pub metrics: Option<SocketAddr>,
    /// The cluster to be a member of.
    pub cluster: Option<Cluster>,
    /// What clients that ask for TLS are offered. The files are read again on each reload.
    pub tls: Option<TlsFiles>,
}

/// The versions of NFS that a server offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Versions {
    /// NFSv3 and MOUNT.
    pub v3: bool,
    /// NFSv4.1.
    pub v4_1: bool,
    /// NFSv4.2.
    pub v4_2: bool,
}

impl Default for Versions {
    fn default() -> Self {
        Self { v3: true, v4_1: true, v4_2: true }
    }
}

impl Config {
    /// The defaults of `wirefs serve`, with its state in the folder `state`.
    pub fn new(state: impl Into<PathBuf>) -> Self {
        Self {
            state: state.into(),
            folders: Vec::new(),
            allow: Vec::new(),
            options: Options::default(),
            exports_files: Vec::new(),
            etab: None,
            root_folder: None,
            listen: Vec::new(),
            port: NFS_PORT,
            rdma_port: Some(RDMA_PORT),
            traffic_class: None,
            rpcbind: true,
            portmapper_port: wirefs_proto::mount::rpcbind::PORT,
            threads: None,
            buffer_bytes: None,
            versions: Versions::default(),
            lease_time: Duration::from_secs(90),
            grace_time: Duration::from_secs(90),
            manage_gids: false,
            lookup_lifetime: Duration::from_secs(300),
            metrics: None,
            cluster: None,
            tls: None,
        }
    }

    /// Whether the exports come from `/etc/exports` and `/etc/exports.d`.
    pub fn uses_system_exports(&self) -> bool {
        self.folders.is_empty() && self.exports_files.is_empty()
    }

    /// Whether `/etc/exports` is among the files that are read.
    pub fn reads_system_exports(&self) -> bool {
        self.uses_system_exports() || self.exports_files.contains(&sources::SYSTEM_EXPORTS.into())
    }

    /// The settings in effect, and what a move from the kernel server would lose.
    pub fn notes(&self) -> Vec<String> {
        let Versions { v3, v4_1, v4_2 } = self.versions;
        let versions = [("3", v3), ("4.1", v4_1), ("4.2", v4_2)];
        let versions: Vec<&str> = versions.iter().filter(|it| it.1).map(|it| it.0).collect();
        let addresses: Vec<String> = self.listen.iter().map(IpAddr::to_string).collect();
        let mut notes = vec![format!(
            "settings: versions={} listen={} port={} rdma-port={} threads={} lease-time={} \
             grace-time={} manage-gids={}",
            versions.join(","),
            if addresses.is_empty() { "all".to_owned() } else { addresses.join(",") },
            self.port,
            self.rdma_port.map_or("off".to_owned(), |port| port.to_string()),
            self.threads.map_or("one-per-core".to_owned(), |threads| threads.to_string()),
            self.lease_time.as_secs(),
            self.grace_time.as_secs(),
            if self.manage_gids { "y" } else { "n" },
        )];
        notes.extend(self.rdma_port.map(|_| {
            "RDMA calls count as `secure`, so any user of an allowed host can claim any uid".into()
        }));
        notes.push("unlike the kernel server, wirefs has no NFSv4.0 or UDP".into());
        notes
    }
}

/// For the fuzzer: reads `text` as an exports file.
#[doc(hidden)]
pub fn fuzz_exports(text: &[u8]) {
    for entry in exports_file::parse(Path::new("exports"), text, &mut Vec::new()) {
        _ = format!("{} {}({})", escaped(&entry.path), entry.client, entry.options);
    }
}

/// For the fuzzer: reads `text` as nfs.conf, and as every file that it includes.
#[doc(hidden)]
pub fn fuzz_nfs_conf(text: &[u8]) {
    let read = |_: &Path| Ok(text.to_vec());
    let surroundings = nfs_conf_file::Surroundings { read: &read, variable: &|_| None };
    let mut values = nfs_conf_file::Values::new(surroundings);
    _ = values.read(Path::new("nfs.conf"), None);
    Config::new("").take_settings(&mut values, |_| None);
}
