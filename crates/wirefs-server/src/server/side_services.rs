//! What NFSv3 clients need beside the NFS port: entries in rpcbind, and NLM's calls and notices.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::Running;
use crate::nlm::{Keeper, Sockets, notify_awaited};
use crate::rpcbind::{self, Registration};

pub(super) struct SideServices {
    _registration: Option<Registration>,
    _keeper: Option<Keeper>,
}

impl SideServices {
    pub fn start(running: &Running, addresses: &[IpAddr]) -> io::Result<Self> {
        let (config, port) = (&running.config, running.port);
        let bound: Vec<SocketAddr> = addresses.iter().map(|&ip| (ip, port).into()).collect();
        let mut sockets = Sockets::default();
        if config.versions.v3 && config.rpcbind {
            match Sockets::bind(&bound) {
                Ok(bound) => sockets = bound,
                Err(error) => tracing::warn!(
                    "cannot listen on UDP port {port}: {error}; the locks of an NFSv3 client that \
                     crashes stay until `wirefs evict`"
                ),
            }
        } else if config.versions.v3 {
            rpcbind::note_unregistered("--no-rpcbind was given");
        }
        let registers = config.rpcbind && config.port != 0;
        let _registration = registers.then(|| rpcbind::register(&bound, &sockets, config.versions));
        if running.membership.is_none() {
            notify_awaited(&running.service.nlm);
        }
        let start_keeper = || Keeper::start(running.service.nlm.clone(), sockets);
        Ok(Self { _registration, _keeper: config.versions.v3.then(start_keeper).transpose()? })
    }
}
