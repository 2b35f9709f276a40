//! One server as a client sees it, and the other servers that it has referred the client to.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use tokio::sync::Mutex;

use crate::protocol::{Handle, Location, Protocol};
use crate::rpc::Rpc;
use crate::v3::mount::Mounts;
use crate::v4::pnfs::Layouts;
use crate::{Error, Result, Transport, Url, Version};

/// How many referrals may lead one to the next.
const MAX_HOPS: usize = 8;
/// How many referrals one server may send a client along. Each has a session.
const MAX_REFERRALS: usize = 1024;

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

/// The memory that all of a client's files may keep between them, for uncommitted data.
pub(crate) struct Allowance {
    pub limit_bytes: usize,
    pub kept_bytes: AtomicUsize,
}

/// Where absolute paths start.
pub(crate) enum Top {
    Root(Handle),
    Exports(Mounts),
}

/// A file or folder, on the server that holds it.
#[derive(Clone)]
pub(crate) struct Object {
    pub server: Arc<Server>,
    pub handle: Handle,
}

/// The server that a URL names, and the folder that it leads to, which may be on another.
pub(crate) type Reached = (Arc<Server>, Object);

pub(crate) struct Referrals {
    /// Connects to a URL, after this many referrals.
    connect: fn(Url, usize) -> BoxFuture<'static, Result<Reached>>,
    hops: usize,
    followed: Mutex<Vec<(Location, Reached)>>,
    was_met: AtomicBool,
}

impl Referrals {
    pub fn new(
        connect: fn(Url, usize) -> BoxFuture<'static, Result<Reached>>,
        hops: usize,
    ) -> Self {
        Self { connect, hops, followed: Mutex::default(), was_met: AtomicBool::new(false) }
    }

    pub fn was_met(&self) -> bool {
        self.was_met.load(Relaxed)
    }
}

/// What all the clones of a client and their files share.
pub(crate) struct Server {
    pub protocol: Protocol,
    pub rpc: Arc<Rpc>,
    /// Of a pNFS metadata server.
    pub layouts: Option<Arc<Layouts>>,
    /// With the version that was agreed.
    pub url: Url,
    pub top: Top,
    pub allowance: Allowance,
    pub referrals: Referrals,
    /// Set once the first folder is found, since the I/O sizes are that folder's.
    pub agreed: OnceLock<Negotiated>,
}

impl Server {
    pub fn negotiated(&self) -> &Negotiated {
        self.agreed.get().expect("no file is opened before the first folder is found")
    }

    /// The folder from which the absolute `path` is looked up, and the rest of the path.
    pub async fn start_of(self: &Arc<Self>, path: &Path) -> Result<(Object, PathBuf)> {
        let (handle, top) = match &self.top {
            Top::Root(handle) => (handle.clone(), "/".into()),
            Top::Exports(mounts) => {
                let root = Box::pin(mounts.root_of(self.rpc.caller(), path)).await?;
                (root.handle, root.path)
            }
        };
        let rest = path.strip_prefix(top).expect("a root is above the paths that it serves");
        Ok((Object { server: self.clone(), handle }, rest.into()))
    }

    /// The folder at the first of `locations` that can be reached (RFC 8881 §11.5.7).
    pub async fn follow(&self, locations: Result<Vec<Location>>) -> Result<Object> {
        let referrals = &self.referrals;
        referrals.was_met.store(true, Relaxed);
        // The kind is never the cause's, lest a missing target pass for a missing name.
        let failed = |cause: String| Error::new(ErrorKind::HostUnreachable, cause);
        let locations = locations
            .map_err(|error| failed(format!("cannot read the server's referral: {error}")))?;
        let mut followed = referrals.followed.lock().await;
        if let Some((_, (_, dir))) = followed.iter().find(|(at, _)| locations.contains(at)) {
            return Ok(dir.clone());
        }
        if referrals.hops >= MAX_HOPS || followed.len() >= MAX_REFERRALS {
            return Err(failed("too many referrals".into()));
        }
        let mut failure = failed("the server refers to another, and names none".into());
        for location in locations {
            let url = self.url_of(&location);
            let shown = Url { port: url.port, ..Url::new(&url.host, &url.path) };
            match (referrals.connect)(url, referrals.hops + 1).await {
                Ok((server, dir)) => {
                    followed.push((location, (server, dir.clone())));
                    return Ok(dir);
                }
                Err(error) => failure = failed(format!("referred to {shown}: {error}")),
            }
        }
        Err(failure)
    }

    /// Keeps the options that are about this client, and drops those about this server.
    fn url_of(&self, Location { host, port, path }: &Location) -> Url {
        let url = Url { path: path.clone(), ..self.url.clone() };
        if host.is_empty() {
            return url;
        }
        let (rails, rdma_port, mount_port) = (Vec::new(), None, None);
        Url { host: host.clone(), port: *port, rails, rdma_port, mount_port, ..url }
    }

    /// Ends the session, and those that referrals led to.
    pub fn end(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            let mut outcome = end(self.layouts.as_deref(), &self.protocol).await;
            for (_, (server, _)) in self.referrals.followed.lock().await.iter() {
                outcome = outcome.and(server.end().await);
            }
            outcome
        })
    }
}

async fn end(layouts: Option<&Layouts>, protocol: &Protocol) -> Result<()> {
    if let Some(layouts) = layouts {
        layouts.end().await;
    }
    protocol.end().await
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let (layouts, protocol) = (self.layouts.take(), self.protocol.clone());
            runtime.spawn(async move { end(layouts.as_deref(), &protocol).await });
        }
    }
}
