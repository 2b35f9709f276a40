//! Connects to a server over RDMA, and drives that connection.

mod call;
mod requester;

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep, timeout};
use wirefs_proto::rdma::InlineSizes;
use wirefs_sys::buffer::Pool;
use wirefs_sys::sync::SharedMutex;
use wirefs_verbs::{CompletionQueue, Device, Domain, Endpoint, Event, QueuePair, Role};

pub(super) use requester::Requester;

use super::completions::Completions;
use super::sizing::{CLIENT_CALLBACK_CREDITS, INLINE, sizes};
use super::{Events, MEMORY_RETRY, Pause};
use crate::client::Connection;

const RESOLVE_LIMIT: Duration = Duration::from_secs(3);
/// Left alone, the connection manager would go on asking a silent host for over a minute.
const CONNECT_LIMIT: Duration = Duration::from_secs(15);
/// A server that owes a reply and has been silent for this long is pinged, to see if it is alive.
const KEEPALIVE: Duration = Duration::from_secs(5);

impl Connection {
    /// Connects over RDMA, and spawns the connection's driver on the current runtime.
    ///
    /// An error of the kind `Unsupported` says in one line why this host cannot use RDMA.
    pub async fn rdma(
        server: SocketAddr,
        pool: &Pool,
        traffic_class: Option<u8>,
    ) -> io::Result<Self> {
        Self::rdma_as(Role::Client, server, pool, traffic_class).await
    }

    /// The same, but the server can reach every buffer of `pool` that has been near a call, also
    /// afterwards. On a device without memory windows, that spares each call a registration.
    pub async fn rdma_trusting(
        server: SocketAddr,
        pool: &Pool,
        traffic_class: Option<u8>,
    ) -> io::Result<Self> {
        Self::rdma_as(Role::TrustingClient, server, pool, traffic_class).await
    }

    async fn rdma_as(
        role: Role,
        server: SocketAddr,
        pool: &Pool,
        traffic_class: Option<u8>,
    ) -> io::Result<Self> {
        let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "no answer over RDMA");
        let (mut wire, inline) = timeout(CONNECT_LIMIT, Wire::connect(role, server, traffic_class))
            .await
            .map_err(silent)??;
        let (connection, submissions) = Self::with_queue();
        let driver = Driver {
            requester: Requester::new(submissions, &mut wire.pair, inline, pool.clone()),
            wire,
            retry: Box::pin(sleep(MEMORY_RETRY)),
            tick: Box::pin(sleep(KEEPALIVE)),
            has_heard: false,
        };
        tokio::spawn(driver.run());
        Ok(connection)
    }
}

/// Connections to one server share a domain, so that a slab is registered once for them all.
fn domain_for(device: &Arc<Device>, role: Role, server: IpAddr) -> io::Result<Arc<Domain>> {
    type Domains = Vec<(IpAddr, Weak<Domain>)>;
    static DOMAINS: LazyLock<SharedMutex<Domains>> = LazyLock::new(SharedMutex::default);
    let mut domains = DOMAINS.lock();
    domains.retain(|(_, domain)| domain.strong_count() > 0);
    let for_server = domains.iter().filter(|(address, _)| *address == server);
    let mut alive = for_server.filter_map(|(_, domain)| domain.upgrade());
    if let Some(domain) = alive.find(|domain| domain.device() == device && domain.role() == role) {
        return Ok(domain);
    }
    let domain = Domain::new(device, role)?;
    domains.push((server, Arc::downgrade(&domain)));
    Ok(domain)
}

struct Wire {
    pair: QueuePair,
    completions: Completions,
    events: Events,
}

impl Wire {
    async fn connect(
        role: Role,
        server: SocketAddr,
        class: Option<u8>,
    ) -> io::Result<(Self, InlineSizes)> {
        let events = Events::new(super::open_channel()?)?;
        let step = async || match events.next().await?.1 {
            Event::Closed(error) => Err(error),
            event => Ok(event),
        };
        let mut endpoint = Endpoint::new(events.channel())?;
        if let Some(class) = class {
            endpoint.set_traffic_class(class)?;
        }
        endpoint.resolve_address(server, RESOLVE_LIMIT)?;
        step().await?;
        endpoint.resolve_route(RESOLVE_LIMIT)?;
        step().await?;

        let device = endpoint.device()?;
        let sizes = sizes(device.limits(), INLINE, CLIENT_CALLBACK_CREDITS)?;
        let queue = CompletionQueue::new(&device, sizes.completions())?;
        let domain = domain_for(&device, role, server.ip())?;
        let mut pair = QueuePair::new(endpoint, &domain, &queue, sizes)?;
        pair.connect(&INLINE.encode())?;
        let Event::Established(offer) = step().await? else {
            return Err(io::Error::other("the RDMA connection manager skipped a step"));
        };
        let inline = INLINE.agree(InlineSizes::decode(&offer.private_data));
        Ok((Self { pair, completions: Completions::new(queue)?, events }, inline))
    }
}

struct Driver {
    wire: Wire,
    requester: Requester<QueuePair>,
    retry: Pin<Box<Sleep>>,
    tick: Pin<Box<Sleep>>,
    has_heard: bool,
}

impl Driver {
    async fn run(mut self) {
        let Err(cause) = std::future::poll_fn(|cx| self.poll(cx)).await;
        self.requester.fail(self.wire.pair, cause);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Infallible>> {
        let Wire { pair, completions, events, .. } = &mut self.wire;
        let mut outcome = Ok(());
        if let Poll::Ready(batch) = completions.poll_batch(cx)? {
            outcome = batch.iter_mut().try_for_each(|completion| pair.complete(completion, drop));
            self.has_heard = true;
            // Callers run before the queue is polled again.
            cx.waker().wake_by_ref();
        }
        // Replies that came before a failure are still good.
        if self.requester.advance(cx, pair)? == Pause::Memory {
            super::wake_for_memory(&mut self.retry, cx);
        }
        while let Poll::Ready((_, event)) = events.poll_next(cx)? {
            if let Event::Closed(error) = event {
                return Poll::Ready(Err(error));
            }
        }
        outcome.map_err(|error| {
            let device = pair.domain().device().name();
            io::Error::new(
                io::ErrorKind::ConnectionReset,
                format!("RDMA failed on {device}: {error}"),
            )
        })?;
        while self.requester.is_busy() && self.tick.as_mut().poll(cx).is_ready() {
            if !std::mem::take(&mut self.has_heard) {
                pair.ping();
            }
            self.tick.as_mut().reset(Instant::now() + KEEPALIVE);
        }
        pair.flush()?;
        Poll::Pending
    }
}
