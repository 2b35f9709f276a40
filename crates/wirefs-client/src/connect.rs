//! Agreeing on the best version that both ends have, and finding the first folder.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use wirefs_proto::nfs4::Status;
use wirefs_sys::buffer::{Budget, PAGE_BYTES, Pool};

use crate::paths::Namespace;
use crate::protocol::Protocol;
use crate::reach::{TRIAL, port, reach, reach_best};
use crate::rpc::{Caller, Endpoint, Rpc};
use crate::server::{Allowance, Negotiated, Object, Reached, Referrals, Server, Top};
use crate::v3::mount::{Mounts, Root, Service};
use crate::{Buffer, Error, Result, Transport, Url, Version, error, v3, v4};

const DEFAULT_UNCOMMITTED_BYTES: usize = 128 << 20;
/// What the pool may hold for calls in flight before it gives up idle buffers of other sizes.
const IN_FLIGHT_BYTES: usize = 64 << 20;

/// What a client is wanted for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Goal {
    /// A path that is not a folder gives the folder above it.
    pub or_parent: bool,
    /// Its absolute paths must outlast a renaming of its folder.
    pub is_shared: bool,
}

/// A folder, and the rest of the URL's path: nothing, or one name.
type Entered = (Reached, PathBuf);

struct Attempt<'a> {
    url: &'a Url,
    path: PathBuf,
    goal: Goal,
    hops: usize,
    /// A folder that NFSv4 refers elsewhere is an empty stub to NFSv3.
    has_met_referral: AtomicBool,
    rpc: Arc<Rpc>,
    endpoints: Vec<Endpoint>,
    connections: usize,
    uncommitted_bytes: usize,
}

fn connect_after_referral(url: Url, hops: usize) -> BoxFuture<'static, Result<Reached>> {
    Box::pin(async move { Ok(connect(&url, Goal::default(), hops).await?.0) })
}

/// `hops` is how many referrals have led here.
pub(crate) async fn connect(url: &Url, goal: Goal, hops: usize) -> Result<Entered> {
    url.check()?;
    let uncommitted_bytes = url.uncommitted.unwrap_or(DEFAULT_UNCOMMITTED_BYTES);
    let pool = Pool::new(Budget::new(uncommitted_bytes.saturating_add(IN_FLIGHT_BYTES)));
    let caller = Caller::new(url, pool)?;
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
    let attempt = Attempt {
        url,
        path,
        goal,
        hops,
        has_met_referral: false.into(),
        rpc,
        endpoints,
        connections,
        uncommitted_bytes,
    };
    match url.version {
        Some(version) => attempt.mount(version).await,
        None => attempt.mount_best().await,
    }
}

impl Attempt<'_> {
    async fn mount_best(&self) -> Result<Entered> {
        let mut newer = self.mount(Version::V4_2).await;
        if newer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            newer = self.mount(Version::V4_1).await;
        }
        let newer = match newer {
            Ok(reached) => return Ok(self.unless_exported_to_v3(reached).await),
            Err(error) => error,
        };
        match newer.kind() {
            _ if self.has_met_referral.load(Relaxed) => Err(newer),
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
    async fn unless_exported_to_v3(&self, newer: Entered) -> Entered {
        let ((server, dir), name) = &newer;
        let is_at_top = !name.as_os_str().is_empty()
            && matches!(&server.top, Top::Root(root) if *root == dir.handle)
            && !server.referrals.was_met();
        if !is_at_top || Namespace(server.clone()).find(dir, name, false).await.is_ok() {
            return newer;
        }
        match tokio::time::timeout(TRIAL, self.mount(Version::V3)).await {
            Ok(Ok(older)) if older.1.as_os_str().is_empty() => {
                let _ = server.end().await;
                older
            }
            _ => newer,
        }
    }

    async fn mount(&self, version: Version) -> Result<Entered> {
        let rpc = self.rpc.clone();
        let protocol = match version {
            Version::V3 => Ok(Protocol::V3(v3::Nfs3(rpc))),
            Version::V4_1 => v4::Nfs4::connect(rpc, 1).await.map(Protocol::V4),
            Version::V4_2 => v4::Nfs4::connect(rpc, 2).await.map(Protocol::V4),
        };
        let protocol = protocol.map_err(|error| explain(error, version))?;
        let entered = self.enter(&protocol, version).await;
        if entered.is_err() {
            let _ = protocol.end().await;
        }
        entered.map_err(|error| explain(error, version))
    }

    async fn enter(&self, protocol: &Protocol, version: Version) -> Result<Entered> {
        let (top, start) = self.top(protocol, &self.path).await?;
        let layouts = match protocol {
            Protocol::V4(nfs) if self.url.pnfs != Some(false) => {
                let transport =
                    self.url.uses_tls().then_some(Transport::Tcp).or(self.url.transport);
                v4::pnfs::Layouts::new(nfs, transport, self.url.nconnect.unwrap_or(1))
            }
            _ => None,
        };
        let server = Arc::new(Server {
            layouts,
            protocol: protocol.clone(),
            rpc: self.rpc.clone(),
            url: Url { version: Some(version), ..self.url.clone() },
            top,
            allowance: Allowance { limit_bytes: self.uncommitted_bytes, kept_bytes: 0.into() },
            referrals: Referrals::new(connect_after_referral, self.hops),
            agreed: Default::default(),
        });
        let found = self.find_goal(&server, &start).await;
        self.has_met_referral.fetch_or(server.referrals.was_met(), Relaxed);
        let (dir, name) = match found {
            Ok(found) => found,
            Err(error) => {
                let _ = server.end().await;
                return Err(error);
            }
        };
        let measured = if Arc::ptr_eq(&dir.server, &server) { &dir.handle } else { &start.handle };
        let negotiated = self.negotiate(protocol, version, measured).await?;
        self.rpc.use_every_link();
        tracing::debug!("connected: {negotiated:?}");
        server.agreed.get_or_init(|| negotiated);
        Ok(((server, dir), name))
    }

    async fn find_goal(&self, server: &Arc<Server>, start: &Root) -> Result<(Object, PathBuf)> {
        let error = match find_dir(server, start, &self.path).await {
            Ok(dir) => return Ok((dir, PathBuf::new())),
            Err(error) => error,
        };
        // A server's MOUNT may give the handle of a file, even one that its own host has removed.
        use ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
        let is_other = matches!(error.kind(), NotFound | NotADirectory | StaleNetworkFileHandle);
        let parts = self.path.parent().zip(self.path.file_name());
        let (parent, name) = parts.filter(|_| is_other && self.goal.or_parent).ok_or(error)?;
        let dir = match parent.starts_with(&start.path) {
            true => find_dir(server, start, parent).await?,
            false => find_dir(server, &self.top(&server.protocol, parent).await?.1, parent).await?,
        };
        Ok((dir, name.into()))
    }

    async fn negotiate(
        &self,
        protocol: &Protocol,
        version: Version,
        dir: &[u8],
    ) -> Result<Negotiated> {
        let limits = protocol.limits(dir).await?;
        let size = |limit: u64| {
            let limit = limit.clamp(1, Buffer::MAX_LEN as u64) as usize;
            let aligned = if limit > PAGE_BYTES { limit - limit % PAGE_BYTES } else { limit };
            aligned.min(self.url.io_size.unwrap_or(usize::MAX))
        };
        Ok(Negotiated {
            version,
            transport: self.endpoints[0].transport,
            connections: self.connections,
            addresses: self.endpoints.iter().map(|endpoint| endpoint.address).collect(),
            read_size: size(limits.read),
            write_size: size(limits.write),
            slots: if let Protocol::V4(nfs) = protocol { Some(nfs.slots()) } else { None },
        })
    }

    /// Where absolute paths start, and the folder nearest to `path` that needs no look-up.
    async fn top(&self, protocol: &Protocol, path: &Path) -> Result<(Top, Root)> {
        let has_rails = self.endpoints.len() > 1;
        let strangers = || Error::invalid("the rails do not all lead to the same server");
        match protocol {
            Protocol::V3(nfs) => {
                let tcp = port(self.url, Transport::Tcp);
                let address = SocketAddr::new(self.endpoints[0].address.ip(), tcp);
                let service = Service { nfs: address, port: self.url.mount_port };
                nfs.check_version().await?;
                let folders: Vec<_> = path.ancestors().collect();
                let root = service.mount_first(self.rpc.caller(), &folders).await?;
                if has_rails && !nfs.is_one_server(&root.handle).await? {
                    return Err(strangers());
                }
                let first = (!self.goal.is_shared).then(|| root.clone());
                Ok((Top::Exports(Mounts::new(service, first)), root))
            }
            Protocol::V4(nfs) if has_rails && !nfs.is_one_server().await? => Err(strangers()),
            Protocol::V4(nfs) => {
                let handle = nfs.mount().await?;
                Ok((Top::Root(handle.clone()), Root { handle, path: "/".into() }))
            }
        }
    }
}

async fn find_dir(server: &Arc<Server>, start: &Root, path: &Path) -> Result<Object> {
    let dir = Object { server: server.clone(), handle: start.handle.clone() };
    let rest = Path::new(".").join(path.strip_prefix(&start.path).unwrap_or(path));
    Namespace(server.clone()).find_dir(&dir, &rest).await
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
