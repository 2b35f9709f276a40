//! The flags of `wirefs serve` for a member of a cluster.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use wirefs_server::config::Cluster;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// Serve as one with all who name this folder, on a file system that they share
    #[arg(long, value_name = "FOLDER")]
    cluster: Option<PathBuf>,

    /// An address that clients reach this member's data at [default: all that it listens on]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', requires = "cluster")]
    rail: Vec<IpAddr>,

    /// How long this member may be silent before the others go on without it [default: 10]
    #[arg(long, value_name = "SECONDS", requires = "cluster", value_parser = value_parser!(u16).range(1..))]
    failover_time: Option<u16>,

    /// The data server's TCP port [default: 2050, or any free one with --port]
    #[arg(long, value_name = "PORT", requires = "cluster")]
    data_port: Option<u16>,

    /// The data server's RDMA port [default: 20050, or any free one with --rdma-port]
    #[arg(long, value_name = "PORT", requires = "cluster")]
    data_rdma_port: Option<u16>,
}

impl ClusterArgs {
    /// Whoever picks the other ports may be running several members on one host.
    pub fn into_config(self, has_port: bool, has_rdma_port: bool) -> Option<Cluster> {
        let mut cluster = Cluster::new(self.cluster?);
        let failover_time = self.failover_time.map(|seconds| Duration::from_secs(seconds.into()));
        cluster.failover_time = failover_time.unwrap_or(cluster.failover_time);
        cluster.rails = self.rail;
        cluster.data_port = self.data_port.unwrap_or(if has_port { 0 } else { cluster.data_port });
        let usual = if has_rdma_port { 0 } else { cluster.data_rdma_port };
        cluster.data_rdma_port = self.data_rdma_port.unwrap_or(usual);
        Some(cluster)
    }
}
