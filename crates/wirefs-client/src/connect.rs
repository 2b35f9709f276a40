//! Reaching a server, and agreeing on the best transport and version that both ends have.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use wirefs_proto::nfs4::Status;
use wirefs_sys::buffer::{Budget, PAGE_BYTES, Pool};
use wirefs_transport::client::Connection;

use crate::file::Allowance;
use crate::paths::{Namespace, Root};
use crate::protocol::{Handle, Protocol};
use crate::rpc::{Caller, Endpoint, Rpc};
use crate::{Buffer, Error, Result, Transport, Url, Version, error, v3, v4};

const TCP_PORT: u16 = 2049;
const RDMA_PORT: u16 = 20049;
/// How long to try a better way when there is one that would do.
const TRIAL: Duration = Duration::from_secs(5);
const DEFAULT_UNCOMMITTED_BYTES: usize = 128 << 20;
/// What the pool may hold for calls in flight before it gives up idle buffers of other sizes.
const IN_FLIGHT_BYTES: usize = 64 << 20;

/// What a client and its server agreed on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Negotiated {
    /// The version of NFS.
    pub version: Version,
    /// The transport of every connection.
    pub transport: Transport,
    /// How many connections the client keeps.
    pub connections: usize,
    /// The server's addresses.
    pub addresses: Vec<SocketAddr>,
    /// The most bytes in one READ. A longer buffer takes several, and a copy.
    pub read_size: usize,
    /// The most bytes in one WRITE.
    pub write_size: usize,
    /// How many calls the session allows at once. NFSv3 has no such limit.
    pub slots: Option<usize>,
}

/// What all the clones of a client and their files share.
pub(crate) struct Server {
    pub namespace: Namespace,
    pub rpc: Arc<Rpc>,
    pub negotiated: Negotiated,
    pub allowance: Allowance,
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let protocol = self.namespace.protocol.clone();
            runtime.spawn(async move { end(&protocol).await });
        }
    }
}

pub(crate) async fn end(protocol: &Protocol) -> Result<()> {
    match protocol {
        Protocol::V3(_) => Ok(()),
        Protocol::V4(nfs) => nfs.end().await,
    }
}

/// A folder, and the rest of the URL's path: nothing, or one name.
pub(crate) type Reached = (Arc<Server>, Handle, PathBuf);

struct Attempt<'a> {
    url: &'a Url,
    path: PathBuf,
    or_parent: bool,
    rpc: Arc<Rpc>,
    endpoints: Vec<Endpoint>,
    connections: usize,
    uncommitted_bytes: usize,
}

/// With `or_parent`, a path that is not a folder gives the folder above it.
pub(crate) async fn connect(url: &Url, or_parent: bool) -> Result<Reached> {
    url.check()?;
    let uncommitted_bytes = url.uncommitted.unwrap_or(DEFAULT_UNCOMMITTED_BYTES);
    let pool = Pool::new(Budget::new(uncommitted_bytes.saturating_add(IN_FLIGHT_BYTES)));
    let caller = Caller::new(url, pool);
    let (endpoint, first) = reach_best(url, &caller).await?;
    let mut endpoints = vec![endpoint];
    for rail in &url.rails {
        let (rail, _) = reach(url, &caller, rail, endpoint.transport).await?;
        if endpoints.iter().all(|known| known.address != rail.address) {
            endpoints.push(rail);
        }
    }
    let connections = url.nconnect.unwrap_or(1).max(endpoints.len());
    let rpc = Arc::new(Rpc::connect(caller, first, &endpoints, connections).await?);
    let path = Path::new("/").join(&url.path).components().collect();
    let attempt = Attempt { url, path, or_parent, rpc, endpoints, connections, uncommitted_bytes };
    match url.version {
        Some(version) => attempt.mount(version).await,
        None => attempt.mount_best().await,
    }
}

fn port(url: &Url, transport: Transport) -> u16 {
    let port_is_rdma = url.transport == Some(Transport::Rdma) && url.rdma_port.is_none();
    match transport {
        Transport::Tcp => url.port.filter(|_| !port_is_rdma).unwrap_or(TCP_PORT),
        Transport::Rdma => url.rdma_port.or(url.port).unwrap_or(RDMA_PORT),
    }
}

async fn reach_best(url: &Url, caller: &Caller) -> Result<(Endpoint, Connection)> {
    if url.transport.is_none() && (url.port.is_none() || url.rdma_port.is_some()) {
        let trial = reach(url, caller, &url.host, Transport::Rdma);
        match tokio::time::timeout(TRIAL, trial).await {
            Ok(Ok(reached)) => return Ok(reached),
            Ok(Err(error)) => tracing::debug!("using TCP: {error}"),
            Err(_) => tracing::debug!("using TCP: RDMA did not connect in time"),
        }
    }
    reach(url, caller, &url.host, url.transport.unwrap_or(Transport::Tcp)).await
}

/// The first address of `host` that answers.
async fn reach(
    url: &Url,
    caller: &Caller,
    host: &str,
    transport: Transport,
) -> Result<(Endpoint, Connection)> {
    let unknown = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::HostUnreachable, format!("cannot find {host}: {cause}"))
    };
    let addresses = tokio::net::lookup_host((host, port(url, transport))).await;
    let mut failure = unknown(&"it has no address");
    for address in addresses.map_err(|error| unknown(&error))? {
        let endpoint = Endpoint { address, transport, traffic_class: url.traffic_class };
        match endpoint.connect(caller).await {
            Ok(connection) => return Ok((endpoint, connection)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

impl Attempt<'_> {
    async fn mount_best(&self) -> Result<Reached> {
        let mut newer = self.mount(Version::V4_2).await;
        if newer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            newer = self.mount(Version::V4_1).await;
        }
        let newer = match newer {
            Ok(reached) => return Ok(self.unless_exported_to_v3(reached).await),
            Err(error) => error,
        };
        match newer.kind() {
            ErrorKind::Unsupported => self.mount(Version::V3).await,
            // A server may show NFSv4 other paths than NFSv3, or none.
            ErrorKind::NotFound | ErrorKind::PermissionDenied => {
                self.mount(Version::V3).await.or(Err(newer))
            }
            _ => Err(newer),
        }
    }

    /// Where `/data` is exported as NFSv4's root, that version would take the URL `/data` for a new
    /// name inside it.
    async fn unless_exported_to_v3(&self, newer: Reached) -> Reached {
        let (server, dir, name) = &newer;
        let is_at_top = !name.as_os_str().is_empty() && *dir == server.namespace.root.handle;
        if !is_at_top || server.namespace.find(dir, name, false).await.is_ok() {
            return newer;
        }
        match tokio::time::timeout(TRIAL, self.mount(Version::V3)).await {
            Ok(Ok(older)) if older.2.as_os_str().is_empty() => {
                let _ = end(&server.namespace.protocol).await;
                older
            }
            _ => newer,
        }
    }

    async fn mount(&self, version: Version) -> Result<Reached> {
        let rpc = self.rpc.clone();
        let protocol = match version {
            Version::V3 => Ok(Protocol::V3(v3::Nfs3(rpc))),
            Version::V4_1 => v4::Nfs4::connect(rpc, 1).await.map(Protocol::V4),
            Version::V4_2 => v4::Nfs4::connect(rpc, 2).await.map(Protocol::V4),
        };
        let protocol = protocol.map_err(|error| explain(error, version))?;
        let reached = self.enter(&protocol, version).await;
        if reached.is_err() {
            let _ = end(&protocol).await;
        }
        reached.map_err(|error| explain(error, version))
    }

    async fn enter(&self, protocol: &Protocol, version: Version) -> Result<Reached> {
        let (namespace, dir, name) = match self.find_dir(protocol, &self.path).await {
            Ok((namespace, dir)) => (namespace, dir, PathBuf::new()),
            Err(error) => {
                // A server's MOUNT may give the handle of a file that its own host has removed.
                use ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
                let is_other =
                    matches!(error.kind(), NotFound | NotADirectory | StaleNetworkFileHandle);
                let parts = self.path.parent().zip(self.path.file_name());
                let (parent, name) = parts.filter(|_| is_other && self.or_parent).ok_or(error)?;
                let (namespace, dir) = self.find_dir(protocol, parent).await?;
                (namespace, dir, name.into())
            }
        };
        let limits = protocol.limits(&dir).await?;
        let size = |limit: u64| {
            let limit = limit.clamp(1, Buffer::MAX_LEN as u64) as usize;
            let aligned = if limit > PAGE_BYTES { limit - limit % PAGE_BYTES } else { limit };
            aligned.min(self.url.io_size.unwrap_or(usize::MAX))
        };
        let negotiated = Negotiated {
            version,
            transport: self.endpoints[0].transport,
            connections: self.connections,
            addresses: self.endpoints.iter().map(|endpoint| endpoint.address).collect(),
            read_size: size(limits.read),
            write_size: size(limits.write),
            slots: if let Protocol::V4(nfs) = protocol { Some(nfs.slots()) } else { None },
        };
        self.rpc.use_every_link();
        tracing::debug!("connected: {negotiated:?}");
        let (rpc, allowance) = (self.rpc.clone(), Allowance::new(self.uncommitted_bytes));
        Ok((Arc::new(Server { namespace, rpc, negotiated, allowance }), dir, name))
    }

    async fn find_dir(&self, protocol: &Protocol, path: &Path) -> Result<(Namespace, Handle)> {
        let namespace =
            Namespace { root: self.root(protocol, path).await?, protocol: protocol.clone() };
        let dir = namespace.find_dir(&namespace.root.handle, path).await?;
        Ok((namespace, dir))
    }

    async fn root(&self, protocol: &Protocol, path: &Path) -> Result<Root> {
        let has_rails = self.endpoints.len() > 1;
        let strangers = || Error::invalid("the rails do not all lead to the same server");
        match protocol {
            Protocol::V3(nfs) => {
                let tcp = port(self.url, Transport::Tcp);
                let address = SocketAddr::new(self.endpoints[0].address.ip(), tcp);
                nfs.check_version().await?;
                let root = v3::mount::mount(self.rpc.caller(), address, self.url.mount_port, path);
                let root = root.await?;
                if has_rails && !nfs.is_one_server(&root.handle).await? {
                    return Err(strangers());
                }
                Ok(root)
            }
            Protocol::V4(nfs) if has_rails && !nfs.is_one_server().await? => Err(strangers()),
            Protocol::V4(nfs) => nfs.mount().await,
        }
    }
}

/// A server gives the same few statuses for a wrong path and for a client that it does not serve.
fn explain(error: Error, version: Version) -> Error {
    let hint = match error.status() {
        Some(Status::NoEnt) => ", or it is not exported to this host".into(),
        Some(Status::Access | Status::Perm) if !rustix::process::geteuid().is_root() => {
            format!(": check that it is exported to this host; {}", error::PORT)
        }
        Some(Status::Access | Status::Perm) => ": check that it is exported to this host".into(),
        _ => String::new(),
    };
    error.reworded(|cause| format!("cannot mount with NFS {version}: {cause}{hint}"))
}
