//! The agent: the far end of the `wire`, `rpc` and `disk` rungs, and the server's settings.

mod disk;
mod echo;
mod peer;
mod protocol;
mod selftest;
mod service;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ipnet::IpNet;
use wirefs_bench::Cancel;
use wirefs_transport::rdma;
use wirefs_transport::server::{Server, Settings, bind_tcp};

use crate::gate::Gate;
use crate::{Error, Result, wire};
use disk::Disk;
pub use peer::Peer;
use protocol::Description;
pub use protocol::Request;
pub use selftest::self_test;
use service::AgentService;

/// The port of the agent's RPC program, over TCP and RDMA. The next one carries bare streams.
pub const AGENT_PORT: u16 = 20490;
const TICK: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentSettings {
    /// The only networks that are served.
    pub allow: Vec<IpNet>,
    /// The only folder that is touched.
    pub scratch: Option<PathBuf>,
    /// `None` is every address.
    pub listen: Option<IpAddr>,
    /// 0 takes any free ports.
    pub port: u16,
}

impl AgentSettings {
    pub fn new(allow: Vec<IpNet>) -> Self {
        Self { allow, scratch: None, listen: None, port: AGENT_PORT }
    }
}

/// A running agent. Dropping it stops it and removes its scratch file.
pub struct Agent {
    address: SocketAddr,
    service: Arc<AgentService>,
    cancel: Cancel,
    wire_listener: Arc<TcpListener>,
    /// Closing it ends the RDMA listener's thread.
    stop: Option<std::io::PipeWriter>,
    threads: Vec<JoinHandle<()>>,
    _server: Server<AgentService>,
}

impl Agent {
    /// Listens and serves in the background. `cancel` cuts a disk load short.
    pub fn start(settings: AgentSettings, cancel: Cancel) -> Result<Self> {
        let disk = settings.scratch.map(|folder| Disk::open(&folder, &cancel)).transpose()?;
        let gate = Arc::new(Gate::new(settings.allow));
        let ip = settings.listen.unwrap_or_else(every_address);
        let wire_port = if settings.port == 0 { 0 } else { settings.port.wrapping_add(1) };
        let ((listener, address), (wire_listener, wire_address)) =
            (listen(ip, settings.port)?, listen(ip, wire_port)?);

        let starting = || Error::io("start the agent");
        let wire_rdma = beside_tcp(wire_address, settings.port == 0, wire::rdma::Listener::bind)
            .inspect_err(|error| tracing::info!("serving TCP only: {error}"))
            .ok();
        let rpc_rdma = wire_rdma.as_ref().and_then(|_| {
            let bound = beside_tcp(address, settings.port == 0, |address| {
                rdma::Listener::bind(address, None)
            });
            bound.inspect_err(|error| tracing::warn!("no RPC over RDMA: {error}")).ok()
        });
        let ports = Description {
            wire_tcp_port: wire_address.port(),
            wire_rdma_port: wire_rdma.as_ref().map(wire::rdma::Listener::port),
            rpc_rdma_port: rpc_rdma.as_ref().map(|listener| listener.local_address().port()),
            ..Description::default()
        };
        let service = Arc::new(AgentService::new(gate.clone(), ports, disk));
        let server = Server::start(service.clone(), Settings::default()).map_err(starting())?;
        rpc_rdma.into_iter().for_each(|listener| server.accept_rdma(listener));
        server.accept_tcp(listener).map_err(starting())?;

        let (stopped, stop) = std::io::pipe().map_err(starting())?;
        let wire_listener = Arc::new(wire_listener);
        let (tcp, tcp_gate) = (wire_listener.clone(), gate.clone());
        let mut threads = vec![std::thread::spawn(move || wire::tcp::serve(&tcp, &tcp_gate))];
        threads.extend(wire_rdma.map(|listener| {
            std::thread::spawn(move || {
                let served = listener.serve(&gate, &stopped);
                served.unwrap_or_else(|error| tracing::error!("bare RDMA has stopped: {error}"));
            })
        }));
        let stop = Some(stop);
        Ok(Self { address, service, cancel, wire_listener, stop, threads, _server: server })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns once the `cancel` that it was started with is set.
    pub fn wait(self) {
        while !self.cancel.is_cancelled() {
            std::thread::sleep(TICK);
            self.service.tidy();
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // On Linux this wakes `accept`.
        let _ = rustix::net::shutdown(&*self.wire_listener, rustix::net::Shutdown::Both);
        self.stop = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
        self.service.remove_scratch();
    }
}

/// Binds for RDMA the port that TCP has. iWARP shares TCP's ports, so there it is two further on.
fn beside_tcp<L>(
    tcp: SocketAddr,
    is_any: bool,
    bind: impl Fn(SocketAddr) -> io::Result<L>,
) -> io::Result<L> {
    bind(tcp).or_else(|error| match error.kind() {
        // Beside a port that the kernel picked, it may pick another.
        io::ErrorKind::AddrInUse if is_any => bind(SocketAddr::new(tcp.ip(), 0)),
        io::ErrorKind::AddrInUse => bind(SocketAddr::new(tcp.ip(), tcp.port().wrapping_add(2))),
        _ => Err(error),
    })
}

fn every_address() -> IpAddr {
    let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

fn listen(ip: IpAddr, port: u16) -> Result<(TcpListener, SocketAddr)> {
    let address = SocketAddr::new(ip, port);
    let bound = bind_tcp(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = bound.map_err(|error| {
        Error::Failed(format!("cannot listen on {address}: {error}; see --port and --listen"))
    })?;
    Ok((listener, address))
}

/// Every address of `HOST` or `HOST:PORT`; at least one.
pub(crate) fn resolve(peer: &str) -> Result<Vec<SocketAddr>> {
    let bare = peer.trim_start_matches('[').trim_end_matches(']');
    let found = match bare.parse() {
        Ok(ip) => Ok(vec![SocketAddr::new(ip, AGENT_PORT)].into_iter()),
        Err(_) if peer.contains(':') => peer.to_socket_addrs(),
        Err(_) => (peer, AGENT_PORT).to_socket_addrs(),
    };
    let addresses: Vec<_> = found.map_err(Error::io(format!("find the peer {peer}")))?.collect();
    if addresses.is_empty() {
        return Err(Error::Failed(format!("the peer {peer} has no address")));
    }
    Ok(addresses)
}

/// This host's address on the way to `peer`. Connecting a UDP socket sends nothing.
pub(crate) fn address_toward(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, AGENT_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
