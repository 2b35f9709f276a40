//! Opens the server's ports, and explains why one cannot be opened.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use rustix::net::{AddressFamily, SocketType, sockopt};
use wirefs_transport::rdma::Listener;
use wirefs_transport::server::{Server, bind_tcp};

use super::StartError;
use crate::config::Config;
use crate::service::NfsService;

/// The addresses to listen on. A port that is taken shows here, before anything has been opened.
pub(super) fn claim_addresses(config: &Config) -> Result<Vec<IpAddr>, StartError> {
    let mut addresses = config.listen.clone();
    addresses.sort_unstable();
    addresses.dedup();
    if addresses.is_empty() {
        let has_ipv6 = probe((Ipv6Addr::UNSPECIFIED, 0).into()).is_ok();
        addresses.push(if has_ipv6 {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        });
    }
    for &address in &addresses {
        let address = SocketAddr::new(address, config.port);
        probe(address).map_err(|error| refusal("TCP", address, "--port", &error))?;
    }
    Ok(addresses)
}

/// Binds without listening, so that nobody takes the server for ready.
fn probe(address: SocketAddr) -> io::Result<()> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket(family, SocketType::STREAM, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    Ok(rustix::net::bind(&socket, &address)?)
}

pub(super) fn accept_tcp(
    loops: &Server<NfsService>,
    addresses: &[IpAddr],
    mut port: u16,
    flag: &str,
) -> Result<u16, StartError> {
    for &address in addresses {
        let address = SocketAddr::new(address, port);
        let accept = |listener: TcpListener| {
            let port = listener.local_addr()?.port();
            loops.accept_tcp(listener).map(|()| port)
        };
        port = bind_tcp(address)
            .and_then(accept)
            .map_err(|error| refusal("TCP", address, flag, &error))?;
    }
    Ok(port)
}

/// A host without RDMA is served over TCP, but a port that is taken is a mistake.
pub(super) fn accept_rdma(
    loops: &Server<NfsService>,
    addresses: &[IpAddr],
    config: &Config,
) -> Result<Option<u16>, StartError> {
    let Some(wanted) = config.rdma_port else { return Ok(None) };
    let mut bound = None;
    let mut absence = None;
    for &address in addresses {
        let address = SocketAddr::new(address, bound.unwrap_or(wanted));
        match try_rdma(loops, address, "--rdma-port", config)? {
            Ok(port) => bound = Some(port),
            Err(error) => {
                loops.await_rdma(address, config.traffic_class);
                absence = Some(error);
            }
        }
    }
    if let (None, Some(error)) = (bound, absence) {
        tracing::info!("serving TCP only: {error}");
    }
    Ok(bound)
}

/// Layouts name only the rails that a member had when it started, so this waits for no device.
pub(super) fn accept_data_rdma(
    loops: &Server<NfsService>,
    addresses: &[IpAddr],
    wanted: u16,
    config: &Config,
) -> Result<Option<u16>, StartError> {
    let mut bound = None;
    for &address in addresses {
        let address = SocketAddr::new(address, bound.unwrap_or(wanted));
        bound = try_rdma(loops, address, "--data-rdma-port", config)?.ok().or(bound);
    }
    Ok(bound)
}

/// The port, or else why there is no RDMA at `address`.
fn try_rdma(
    loops: &Server<NfsService>,
    address: SocketAddr,
    flag: &str,
    config: &Config,
) -> Result<io::Result<u16>, StartError> {
    match Listener::bind(address, config.traffic_class) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            Err(refusal("RDMA", address, flag, &error))
        }
        bound => Ok(bound.map(|listener| {
            let port = listener.local_address().port();
            loops.accept_rdma(listener);
            port
        })),
    }
}

pub(super) fn bind_metrics(address: SocketAddr) -> Result<TcpListener, StartError> {
    bind_tcp(address).map_err(|error| refusal("metrics", address, "--metrics", &error))
}

fn refusal(what: &str, address: SocketAddr, flag: &str, error: &io::Error) -> StartError {
    let (ip, port) = (address.ip(), address.port());
    StartError(match error.kind() {
        ErrorKind::AddrInUse => {
            format!(
                "{what} port {port} is in use: stop the other server, or pick another with {flag}"
            )
        }
        ErrorKind::PermissionDenied => {
            format!("only root may listen on {what} port {port}: pick a higher one with {flag}")
        }
        ErrorKind::AddrNotAvailable => {
            format!(
                "cannot listen on {ip}: name an address of this host, as `ip address` lists them"
            )
        }
        _ => format!("cannot listen for {what} on {address}: {error}"),
    })
}
