//! Who is calling, and the two answers that they can get.

use std::net::SocketAddr;
use std::sync::Arc;

use wirefs_proto::gss::Flavor;
use wirefs_proto::rpc::Credential;
use wirefs_store::{Context, Export, Identity, Options};
use wirefs_sys::Patience;
use wirefs_transport::{Transport, TransportSecurity};

use crate::watch::ExportSlot;

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub address: SocketAddr,
    pub rdma: bool,
}

impl Peer {
    /// No RDMA client has a privileged port, so all count as secure, as in the kernel server.
    #[inline]
    pub(super) fn is_secure(self) -> bool {
        self.rdma || self.address.port() < FIRST_UNPRIVILEGED_PORT
    }
}

impl From<&wirefs_transport::server::Peer> for Peer {
    #[inline]
    fn from(peer: &wirefs_transport::server::Peer) -> Self {
        Self { address: peer.address, rdma: peer.transport == Transport::Rdma }
    }
}

/// What vouches for a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Protection {
    pub flavor: Flavor,
    pub transport: TransportSecurity,
    /// Whether `sec=` and `xprtsec=` are let pass, for the few calls that clients cannot protect.
    pub is_waived: bool,
}

impl Protection {
    pub const WAIVED: Self =
        Self { flavor: Flavor::Sys, transport: TransportSecurity::None, is_waived: true };
}

/// Who a call says that it comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim<'a> {
    pub uid: u32,
    pub gid: u32,
    pub groups: &'a [u32],
}

impl<'a> Claim<'a> {
    /// `None` is the anonymous user. Only a context can say who is behind RPCSEC_GSS.
    #[inline]
    pub fn of(credential: &'a Credential<'_>) -> Option<Self> {
        match credential {
            Credential::None | Credential::Gss { .. } => None,
            Credential::Sys(sys) => Some(Self { uid: sys.uid, gid: sys.gid, groups: &sys.groups }),
        }
    }
}

/// What one user of one client may do in one export.
pub(crate) struct Grant {
    pub export: Arc<Export>,
    pub identity: Identity,
    pub options: Options,
    pub meter: ExportSlot,
    /// Those that the export takes from this client, the best first.
    pub flavors: Vec<Flavor>,
}

impl Grant {
    #[inline]
    pub fn context<'a>(
        &'a self,
        cache: &'a wirefs_store::Cache,
        patience: Patience,
    ) -> Context<'a> {
        Context {
            cache,
            export: &self.export,
            identity: &self.identity,
            options: self.options,
            patience,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denied {
    /// The name service must be asked, which only a worker may do.
    WouldBlock,
    /// The export's disk, or the name service, may answer later.
    Unavailable,
    UnknownExport,
    NotAllowed,
    InsecurePort,
    /// The export asks for another flavour, or for TLS.
    WrongSecurity,
}
