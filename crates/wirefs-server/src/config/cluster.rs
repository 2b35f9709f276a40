//! The settings of a member of a cluster.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

/// Start from [`Cluster::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// A folder that all members share, on the file system that they serve.
    pub folder: PathBuf,
    /// How long this member may be silent before the others go on without it.
    pub failover_time: Duration,
    /// The addresses that layouts name. Empty means all that the server listens on.
    pub rails: Vec<IpAddr>,
    /// The data server's TCP port. With 0, the system picks one.
    pub data_port: u16,
    /// The same for RDMA, if the server offers it.
    pub data_rdma_port: u16,
}

impl Cluster {
    /// The defaults of `wirefs serve --cluster`.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            failover_time: Duration::from_secs(10),
            rails: Vec::new(),
            data_port: 2050,
            data_rdma_port: 20050,
        }
    }
}
