//! What the server's own threads share.

use std::sync::Arc;
use std::time::Instant;

use wirefs_sys::buffer::Budget;
use wirefs_transport::server::LoopCounters;
use wirefs_transport::tls::Acceptor;

use super::exports::{Exporter, Reloaded};
use crate::cluster::Membership;
use crate::config::{Config, Origin};
use crate::service::NfsService;

pub(crate) struct Running {
    pub config: Config,
    pub service: Arc<NfsService>,
    pub loops: Vec<Arc<LoopCounters>>,
    pub budget: Arc<Budget>,
    pub membership: Option<Membership>,
    pub port: u16,
    pub rdma_port: Option<u16>,
    pub started: Instant,
    pub(super) tls: Acceptor,
    pub(super) exporter: Exporter,
}

impl Running {
    pub(crate) fn reload(&self) -> Reloaded {
        let loaded = self.config.tls.iter().try_for_each(|files| files.load_into(&self.tls));
        let problem = loaded.err().map(|error| {
            Origin::CommandLine.error(format_args!("the old certificates stay in force: {error}"))
        });
        problem.iter().for_each(|problem| problem.log());
        let mut reloaded = self.exporter.reload(&self.config);
        reloaded.problems.extend(problem);
        reloaded
    }
}
