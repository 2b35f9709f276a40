//! Listens for RDMA connections, and hands each to a loop.

mod connection;
mod fetch;
mod placing;
mod poller;
mod responder;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tokio::task::spawn_local;
use wirefs_sys::sync::SharedMutex;
use wirefs_verbs::{Endpoint, Error, Event, EventChannel, Offer, memlock};

#[cfg(test)]
pub(super) use responder::Responder;

use super::Events;
use crate::server::{Arrival, Loops, Server, Service};

/// How often a listener whose device has gone tries to come back.
const LISTEN_RETRY: Duration = Duration::from_secs(2);
/// Refused connections are logged at most this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// A bound RDMA port. Requests wait in it until [`Server::accept_rdma`].
pub struct Listener {
    endpoint: wirefs_verbs::Listener,
    channel: Arc<EventChannel>,
    traffic_class: Option<u8>,
}

impl Listener {
    /// The unspecified address stands for every device, present or still to come.
    ///
    /// An error of the kind `Unsupported` says in one line why this host cannot serve RDMA.
    pub fn bind(address: SocketAddr, traffic_class: Option<u8>) -> io::Result<Self> {
        let channel = super::open_channel()?;
        let endpoint = listen(&channel, address, traffic_class)?;
        Ok(Self { endpoint, channel, traffic_class })
    }

    pub fn local_address(&self) -> SocketAddr {
        self.endpoint.local_address()
    }

    async fn accept<S: Service>(self, loops: &Loops<S>) -> io::Result<()> {
        let Self { mut endpoint, channel, traffic_class } = self;
        let (events, address) = (Events::new(channel)?, endpoint.local_address());
        loop {
            match events.next().await? {
                (_, Event::Request(request, offer)) => admit(loops, request, offer, traffic_class),
                (token, Event::Closed(error)) if endpoint.has(token) => {
                    tracing::warn!("RDMA on {address} waits for its device: {error}");
                    drop(endpoint);
                    endpoint = loop {
                        tokio::time::sleep(LISTEN_RETRY).await;
                        if let Ok(endpoint) = listen(events.channel(), address, traffic_class) {
                            break endpoint;
                        }
                    };
                }
                // A request that ended on the way to its loop, which will fail to accept it.
                _ => {}
            }
        }
    }
}

fn listen(
    channel: &Arc<EventChannel>,
    address: SocketAddr,
    traffic_class: Option<u8>,
) -> io::Result<wirefs_verbs::Listener> {
    match wirefs_verbs::Listener::bind(channel, address, traffic_class) {
        Ok(listener) => Ok(listener),
        Err(Error::Refused { source, .. }) => Err(match Errno::from_io_error(&source) {
            Some(Errno::NODEV | Errno::ADDRNOTAVAIL) => {
                let reason = format!("no RDMA device has the address {}", address.ip());
                io::Error::new(ErrorKind::Unsupported, reason)
            }
            _ => source,
        }),
        Err(error) => Err(error.into()),
    }
}

fn admit<S: Service>(loops: &Loops<S>, request: Endpoint, offer: Offer, class: Option<u8>) {
    let address = request.peer_address();
    let admitted = request.device().inspect_err(|error| warn_of_refusal(address, error)).ok();
    let admitted =
        admitted.and_then(|device| loops.admissions.admit(address, Arrival::Rdma(device.name())));
    let Some((index, admission)) = admitted else {
        return request.reject();
    };
    loops.run_on(index, move |event_loop| {
        match connection::accept(request, &offer, class, event_loop, admission) {
            Ok(served) => drop(spawn_local(async move {
                if let Err(error) = served.await {
                    tracing::debug!("closed the RDMA connection from {address}: {error}");
                }
            })),
            Err(error) => warn_of_refusal(address, &error),
        }
    });
}

fn warn_of_refusal(address: SocketAddr, error: &dyn std::error::Error) {
    static LAST: std::sync::LazyLock<SharedMutex<Option<Instant>>> =
        std::sync::LazyLock::new(SharedMutex::default);
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
        *last = Some(Instant::now());
        tracing::warn!("refused an RDMA connection from {address}: {error}");
    }
}

impl<S: Service> Server<S> {
    /// Call this before any connection is served, from a thread that has kept its credentials.
    pub fn accept_rdma(&self, listener: Listener) {
        if let Some(bytes) = memlock::limit_bytes()
            && bytes < 2 * self.budget().limit_bytes()
        {
            tracing::warn!(
                "the memlock limit is {} MiB, so RDMA runs with smaller pools; {}",
                bytes >> 20,
                memlock::REMEDY
            );
        }
        // The kernel takes RDMA commands only under the very credentials that opened the device.
        // A thread that has once changed its own cannot get those back.
        for index in 0..self.counters().len() {
            self.loops.run_on(index, |_| wirefs_sys::files::keep_credentials());
        }
        let loops = self.loops.clone();
        self.loops.run_on(0, move |_| {
            spawn_local(async move {
                if let Err(error) = listener.accept(&loops).await {
                    tracing::error!("cannot accept RDMA connections: {error}");
                }
            });
        });
    }
}
