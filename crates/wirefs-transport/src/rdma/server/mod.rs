//! Listens for RDMA connections, and hands each to a loop.

mod connection;
mod credits;
mod fetch;
mod placing;
mod poller;
mod responder;
mod setup;
mod trouble;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tokio::task::spawn_local;
use wirefs_verbs::{Endpoint, Error, Event, EventChannel, Offer, memlock};

#[cfg(test)]
pub(super) use responder::Responder;

use super::Events;
use crate::server::{Arrival, LoopCounters, Loops, Server, Service};

/// How often a listener that has no device looks for one.
const LISTEN_RETRY: Duration = Duration::from_secs(2);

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

    async fn accept<S: Service>(
        self,
        loops: &Loops<S>,
        counters: &Arc<LoopCounters>,
    ) -> io::Result<()> {
        let Self { mut endpoint, channel, traffic_class } = self;
        let (events, address) = (Events::new(channel)?, endpoint.local_address());
        loop {
            match events.next().await? {
                (_, Event::Request(request, offer)) => {
                    admit(loops, counters, request, offer, address.port(), traffic_class).await;
                }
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

async fn admit<S: Service>(
    loops: &Loops<S>,
    counters: &Arc<LoopCounters>,
    request: Endpoint,
    offer: Offer,
    port: u16,
    traffic_class: Option<u8>,
) {
    let peer = request.peer_address();
    let found = super::off_the_loop(move || Ok((request.device()?, request))).await;
    let (device, request) = match found {
        Ok(found) => found,
        Err(error) => return trouble::note_end(counters, "an unknown device", peer, &error),
    };
    trouble::watch(&device, counters);
    let Some((index, admission)) = loops.admissions.admit(peer, port, Arrival::Rdma(device.name()))
    else {
        return request.reject();
    };
    loops.run_on(index, move |event_loop| {
        let event_loop = event_loop.clone();
        spawn_local(async move {
            let (name, peer) = (device.name().to_owned(), admission.peer.address);
            let ended = match setup::accept(request, device, offer, traffic_class).await {
                Ok(accepted) => connection::serve(accepted, &event_loop, admission).await,
                Err(error) => Err(error),
            };
            ended.unwrap_or_else(|error| {
                trouble::note_end(&event_loop.counters, &name, peer, &error)
            });
        });
    });
}

impl<S: Service> Server<S> {
    /// Call this before any connection is served, from a thread that has kept its credentials.
    pub fn accept_rdma(&self, listener: Listener) {
        self.accept_rdma_from(async { listener });
    }

    /// The same for a host whose device is still to come. Returns false, and does nothing, if none
    /// is likely to: the kernel has no RDMA loaded, or rdma-core or the memlock limit is lacking.
    pub fn await_rdma(&self, address: SocketAddr, traffic_class: Option<u8>) -> bool {
        let is_likely = std::path::Path::new("/sys/class/infiniband").exists()
            && matches!(wirefs_verbs::probe(), Ok(()) | Err(Error::NoDevice))
            && super::sizing::check_memlock().is_ok();
        if is_likely {
            self.accept_rdma_from(async move {
                loop {
                    tokio::time::sleep(LISTEN_RETRY).await;
                    if let Ok(listener) = Listener::bind(address, traffic_class) {
                        tracing::info!("a device has come: serving RDMA on {address}");
                        return listener;
                    }
                }
            });
        }
        is_likely
    }

    fn accept_rdma_from(&self, listener: impl Future<Output = Listener> + Send + 'static) {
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
        self.loops.run_on(0, move |event_loop| {
            let counters = event_loop.counters.clone();
            spawn_local(async move {
                if let Err(error) = listener.await.accept(&loops, &counters).await {
                    tracing::error!("cannot accept RDMA connections: {error}");
                }
            });
        });
    }
}
