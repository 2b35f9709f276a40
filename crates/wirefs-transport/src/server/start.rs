//! Starts and stops the loops, and shares new connections out among them.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};
use wirefs_sys::buffer::{Budget, Pool};
use wirefs_sys::sync::SharedMutex;

use super::event_loop::{EventLoop, Order};
use super::numa::{Arrival, FAR_CONNECTIONS, Homes};
use super::workers::Workers;
use super::{Counter, Lane, LoopCounters, Peer, Service};
use crate::{Transport, tcp};

/// Connections of all clients together. TCP ones also get at most half of the descriptors.
const CONNECTIONS_LIMIT: usize = 65_536;
const CONNECTIONS_PER_CLIENT_LIMIT: usize = 4096;
const LISTEN_BACKLOG: i32 = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub loops: NonZeroUsize,
    /// What all the loops' buffers may take together.
    pub buffer_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let loops = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self { loops, buffer_bytes: 256 << 20 }
    }
}

/// Listens on `address`. The unspecified IPv6 address takes IPv4 too.
pub fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(!address.ip().is_unspecified())?;
    }
    socket.bind(&address.into())?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(socket.into())
}

/// Who is connected.
#[derive(Default)]
struct Census {
    by_client: FxHashMap<IpAddr, usize>,
    connections: usize,
    admitted: u64,
    /// Whether the last connection was refused, so that a flood is logged once.
    is_refusing: bool,
}

/// A connection's place under the limits, and in its loop's count.
pub(crate) struct Ticket {
    pub peer: Peer,
    census: Arc<SharedMutex<Census>>,
    counters: Arc<LoopCounters>,
}

fn connections(counters: &LoopCounters, transport: Transport) -> &Counter {
    match transport {
        Transport::Tcp => &counters.tcp_connections,
        Transport::Rdma => &counters.rdma_connections,
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        connections(&self.counters, self.peer.transport).subtract(1);
        let (mut census, client) = (self.census.lock(), self.peer.address.ip());
        census.connections -= 1;
        if let Some(count @ 2..) = census.by_client.remove(&client) {
            census.by_client.insert(client, count - 1);
        }
    }
}

/// The way into every loop, from any thread.
pub(crate) struct Loops<S: Service> {
    orders: Vec<mpsc::UnboundedSender<Order<S>>>,
    counters: Vec<Arc<LoopCounters>>,
    homes: Homes,
    census: Arc<SharedMutex<Census>>,
}

impl<S: Service> Loops<S> {
    /// Runs `errand` on loop `index`, where it may `spawn_local`. A stopped loop drops it.
    pub fn run_on(&self, index: usize, errand: impl FnOnce(&Rc<EventLoop<S>>) + Send + 'static) {
        let _ = self.orders[index].send(Order::Run(Box::new(errand)));
    }

    /// Admits a connection to the near loop that has fewest, unless a limit forbids it.
    pub fn admit(&self, address: SocketAddr, arrival: Arrival<'_>) -> Option<(usize, Ticket)> {
        let transport = match arrival {
            Arrival::Tcp(_) => Transport::Tcp,
            Arrival::Rdma(_) => Transport::Rdma,
        };
        let nearest = self.homes.nearest(arrival);
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let descriptors =
            getrlimit(Resource::Nofile).current.filter(|_| transport == Transport::Tcp);
        let limit =
            descriptors.map_or(CONNECTIONS_LIMIT, |n| CONNECTIONS_LIMIT.min(n as usize / 2));
        let mut census = self.census.lock();
        let (total, own) = (census.connections, *census.by_client.get(&address.ip()).unwrap_or(&0));
        let is_refused = total >= limit || own >= CONNECTIONS_PER_CLIENT_LIMIT;
        if is_refused && !census.is_refusing {
            tracing::warn!(
                "refused a connection from {address}: it has {own} of {CONNECTIONS_PER_CLIENT_LIMIT}, \
                 and all clients have {total} of {limit}; `ulimit -n` raises the second limit"
            );
        }
        census.is_refusing = is_refused;
        if is_refused {
            return None;
        }
        census.by_client.insert(address.ip(), own + 1);
        census.connections += 1;
        census.admitted += 1;
        // Ties go round, so that one mount's connections land on different loops.
        let count = self.counters.len();
        let load = |&index: &usize| {
            let (own, is_far) = (&self.counters[index], self.homes.of_loop(index) != nearest);
            let distance = if is_far { FAR_CONNECTIONS } else { 0 };
            own.tcp_connections.get() + own.rdma_connections.get() + distance
        };
        let index = (0..count).map(|n| (n + census.admitted as usize) % count).min_by_key(load)?;
        let counters = self.counters[index].clone();
        connections(&counters, transport).add(1);
        let peer = Peer { address, transport, connection: census.admitted };
        Some((index, Ticket { peer, census: self.census.clone(), counters }))
    }

    async fn accept(&self, listener: TcpListener, home: &EventLoop<S>) -> io::Result<()> {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        while !home.is_draining.get() {
            let Ok((stream, address)) = listener.accept().await else {
                // Out of descriptors or memory: the connection waits in the backlog.
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let Ok(stream) = stream.into_std() else { continue };
            let Some((index, ticket)) = self.admit(address, Arrival::Tcp(&stream)) else {
                continue;
            };
            self.run_on(index, move |event_loop| {
                let served = tcp::server::serve(stream, Lane::new(event_loop, ticket));
                spawn_local(async move {
                    if let Err(error) = served.await {
                        tracing::debug!("closed the connection from {address}: {error}");
                    }
                });
            });
        }
        Ok(())
    }
}

/// Running loops. Dropping this answers the calls in progress and then stops them.
pub struct Server<S: Service> {
    pub(crate) loops: Arc<Loops<S>>,
    budget: Arc<Budget>,
    threads: Vec<JoinHandle<()>>,
}

impl<S: Service> Server<S> {
    pub fn start(service: Arc<S>, settings: Settings) -> io::Result<Self> {
        let budget = Budget::new(settings.buffer_bytes);
        let (homes, census) = (Homes::of_this_host(settings.loops.get()), Arc::default());
        let mut loops = Loops { orders: Vec::new(), counters: Vec::new(), homes, census };
        let mut threads = Vec::new();
        for index in 0..settings.loops.get() {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let (sender, orders) = mpsc::unbounded_channel();
            let workers = Workers::new(service.clone(), Arc::default());
            let pool = Pool::new(budget.clone());
            loops.orders.push(sender);
            loops.counters.push(workers.counters.clone());
            let thread = std::thread::Builder::new().name(format!("wirefs-loop-{index}"));
            let home = loops.homes.of_loop(index).cloned();
            threads.push(thread.spawn(move || {
                if let Some(Err(error)) = home.map(|node| node.enter()) {
                    tracing::warn!("cannot keep loop {index} on its NUMA node: {error}");
                }
                LocalSet::new().block_on(&runtime, EventLoop::new(workers, pool).run(orders));
            })?);
        }
        Ok(Self { loops: Arc::new(loops), budget, threads })
    }

    pub fn accept_tcp(&self, listener: TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let loops = self.loops.clone();
        self.loops.run_on(0, move |event_loop| {
            let home = event_loop.clone();
            spawn_local(async move {
                if let Err(error) = loops.accept(listener, &home).await {
                    tracing::error!("cannot accept TCP connections: {error}");
                }
            });
        });
        Ok(())
    }

    /// Runs [`Service::sweep`] on every loop, and returns when they have done so.
    pub fn sweep(&self) {
        let (done, all_done) = std::sync::mpsc::channel::<()>();
        for index in 0..self.threads.len() {
            let done = done.clone();
            self.loops.run_on(index, move |event_loop| {
                event_loop.sweep();
                drop(done);
            });
        }
        drop(done);
        let _ = all_done.recv();
    }

    pub fn counters(&self) -> &[Arc<LoopCounters>] {
        &self.loops.counters
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }
}

impl<S: Service> Drop for Server<S> {
    fn drop(&mut self) {
        for orders in &self.loops.orders {
            let _ = orders.send(Order::Drain);
        }
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
