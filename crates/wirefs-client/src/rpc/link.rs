//! One connection's place in a client, and the task that keeps it filled.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use wirefs_transport::client::Connection;

use super::{Backoff, Caller, Procedure, Shared};
use crate::{Error, Result, Transport};

/// A link that is silent for this share of the timeout is pinged.
const QUIET_SHARE: u32 = 12;
/// It is dropped after this share more, so that its calls can still succeed on another.
const DEAD_SHARE: u32 = 3;
/// Caps both, so that a long timeout does not slow the move to another rail.
const LONGEST_BASIS: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub(crate) struct Endpoint {
    pub address: SocketAddr,
    pub transport: Transport,
    pub traffic_class: Option<u8>,
    /// Whether it gets the TLS and Kerberos that the URL asks for. MOUNT and rpcbind have neither.
    pub is_protected: bool,
}

impl Endpoint {
    pub fn tcp(address: SocketAddr) -> Self {
        Self { address, transport: Transport::Tcp, traffic_class: None, is_protected: false }
    }

    /// A connection on which an RPC server has answered.
    pub async fn connect(&self, caller: &Caller) -> Result<Connection> {
        let Self { address, transport, traffic_class, is_protected } = *self;
        let protection = is_protected.then_some(&caller.protection);
        let greeted = caller.promptly(async {
            let connection = match (transport, protection.and_then(|it| it.tls.as_ref())) {
                (Transport::Tcp, None) => Connection::tcp(address, &caller.pool).await,
                (Transport::Tcp, Some(tls)) => Connection::tls(address, &caller.pool, tls).await,
                (Transport::Rdma, Some(_)) => return Err(Error::invalid("it cannot carry TLS")),
                (Transport::Rdma, None) if caller.trusts_server => {
                    Connection::rdma_trusting(address, &caller.pool, traffic_class).await
                }
                (Transport::Rdma, None) => {
                    Connection::rdma(address, &caller.pool, traffic_class).await
                }
            };
            let connection = connection.map_err(|error| Error::from_io(&error))?;
            if let Some(protection) = protection {
                protection
                    .authenticate(&connection)
                    .await
                    .map_err(|error| Error::from_io(&error))?;
            }
            caller.exchange(&connection, Procedure::PING, &()).await.map(|_| connection)
        });
        greeted.await.map_err(|error| {
            error.reworded(|cause| format!("cannot reach {address} over {transport}: {cause}"))
        })
    }
}

pub(super) struct Link {
    pub endpoint: Endpoint,
    /// The latest one, which may have closed.
    pub connection: ArcSwap<Connection>,
    /// A reply has come since the keeper last looked.
    pub heard: AtomicBool,
    pub lost: Notify,
}

impl Link {
    pub fn new(endpoint: Endpoint, connection: Connection) -> Self {
        let connection = ArcSwap::from_pointee(connection);
        Self { endpoint, connection, heard: AtomicBool::new(true), lost: Notify::new() }
    }

    pub fn live(&self) -> Option<Connection> {
        let connection = Connection::clone(&self.connection.load());
        if connection.is_closed() {
            self.lost.notify_one();
            return None;
        }
        Some(connection)
    }

    /// Whether a reply has come since the last look.
    fn note_replies(&self, shared: &Shared) -> bool {
        let heard = self.heard.swap(false, Relaxed);
        if heard {
            *shared.heard_at.lock() = Instant::now();
        }
        heard
    }
}

/// Watches link `index` and reconnects it, for as long as the client lives. All timers of the data
/// path are here, so that a call needs none.
pub(super) async fn keep(shared: Arc<Shared>, index: usize) {
    let keeper = Keeper(&shared);
    let link = &shared.links[index];
    let address = link.endpoint.address;
    let mut backoff = Backoff::default();
    loop {
        let was_of_use = watch(&shared, link).await;
        tracing::debug!("lost a connection to {address}");
        if was_of_use {
            backoff = Backoff::default();
        }
        let connection = loop {
            backoff.pause().await;
            match link.endpoint.connect(&shared.caller).await {
                Ok(connection) => break connection,
                Err(cause) => keeper.note_failure(&cause),
            }
        };
        shared.reconnections.fetch_add(1, Release);
        *shared.heard_at.lock() = Instant::now();
        link.connection.store(Arc::new(connection));
        keeper.announce(None);
        tracing::debug!("connected to {address} again");
    }
}

/// Returns when the link's connection has closed, or has been closed for its silence. Says whether
/// it answered anything after its greeting.
async fn watch(shared: &Shared, link: &Link) -> bool {
    let mut was_of_use = false;
    let connection = link.connection.load_full();
    let basis = shared.caller.timeout.min(LONGEST_BASIS);
    loop {
        let is_quiet = timeout(basis / QUIET_SHARE, link.lost.notified()).await.is_err();
        let heard = link.note_replies(shared);
        was_of_use |= heard;
        if connection.is_closed() {
            return was_of_use;
        }
        if heard || !is_quiet {
            continue;
        }
        if shared.heard_at.lock().elapsed() >= basis / QUIET_SHARE {
            shared.caller.pool.trim();
        }
        let ping = shared.caller.exchange(&connection, Procedure::PING, &());
        match timeout(basis / DEAD_SHARE, ping).await {
            Ok(Ok(_)) => (*shared.heard_at.lock(), was_of_use) = (Instant::now(), true),
            Ok(Err(_)) => return link.note_replies(shared) || was_of_use,
            Err(_) if link.note_replies(shared) => {}
            Err(_) => {
                connection.close();
                return was_of_use;
            }
        }
    }
}

struct Keeper<'a>(&'a Shared);

impl Keeper<'_> {
    fn announce(&self, given_up: Option<Error>) {
        *self.0.given_up.lock() = given_up;
        self.0.changed.notify_waiters();
    }

    /// Only a failed attempt gives the server up, since the silence may be this process's own sleep.
    fn note_failure(&self, cause: &Error) {
        let silence = self.0.heard_at.lock().elapsed();
        if silence >= self.0.caller.timeout {
            let seconds = self.0.caller.timeout.as_secs_f64();
            let message = format!("the server has not answered for {seconds} s: {cause}");
            self.announce(Some(Error::new(ErrorKind::TimedOut, message)));
        }
    }
}

impl Drop for Keeper<'_> {
    fn drop(&mut self) {
        let message = "the runtime that made this client has shut down";
        self.announce(Some(Error::new(ErrorKind::NotConnected, message)));
    }
}
