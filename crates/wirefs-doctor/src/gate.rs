//! Who an agent serves.

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ipnet::IpNet;

const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Decides who is served, on every port and transport.
pub(crate) struct Gate {
    allow: Vec<IpNet>,
    last_logged: Mutex<Option<Instant>>,
}

impl Gate {
    pub fn new(allow: Vec<IpNet>) -> Self {
        Self { allow, last_logged: Mutex::default() }
    }

    pub fn admits(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        let is_allowed = self.allow.iter().any(|network| network.contains(&peer));
        if !is_allowed
            && let Ok(mut last) = self.last_logged.try_lock()
            && last.is_none_or(|last| last.elapsed() > REFUSAL_LOG_INTERVAL)
        {
            *last = Some(Instant::now());
            tracing::warn!("refused {peer}; `--allow {peer}` would serve it");
        }
        is_allowed
    }
}
