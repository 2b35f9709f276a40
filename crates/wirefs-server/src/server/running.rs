//! What the server's own threads share.

use std::sync::Arc;
use std::time::Instant;

use wirefs_sys::buffer::Budget;
use wirefs_transport::server::LoopCounters;

use super::exports::{Exporter, Reloaded};
use crate::cluster::Membership;
use crate::config::Config;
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
    pub(super) exporter: Exporter,
}

impl Running {
    pub(crate) fn reload(&self) -> Reloaded {
        self.exporter.reload(&self.config)
    }
}
