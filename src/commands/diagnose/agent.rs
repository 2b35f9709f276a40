//! `wirefs agent`.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use wirefs_bench::Cancel;
use wirefs_doctor::{AGENT_PORT, Agent, AgentSettings};

#[derive(clap::Args)]
pub struct Arguments {
    /// Serve this address or network, such as 192.0.2.0/24; may be repeated
    #[arg(long, value_name = "NETWORK", required = true, value_parser = network)]
    allow: Vec<IpNet>,

    /// Measure the storage of this folder, the only one that is touched; best, the exported one
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,

    /// Listen on this address only
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<IpAddr>,

    /// Listen on this port and the next, over TCP and RDMA; on iWARP, RDMA takes the two after them
    #[arg(long, default_value_t = AGENT_PORT)]
    port: u16,
}

impl Arguments {
    pub fn run(self) -> anyhow::Result<()> {
        let mut settings = AgentSettings::new(self.allow);
        (settings.scratch, settings.listen, settings.port) = (self.scratch, self.listen, self.port);
        let agent = Agent::start(settings, Cancel::on_signals()?)?;
        tracing::info!(
            "the agent is listening on port {}; Ctrl-C stops it",
            agent.address().port()
        );
        agent.wait();
        Ok(())
    }
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    let one_host = || text.parse::<IpAddr>().ok().map(IpNet::from);
    text.parse().ok().or_else(one_host).ok_or("not an address, nor a network such as 192.0.2.0/24")
}
