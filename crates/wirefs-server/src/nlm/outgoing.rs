//! Calls to a client's lockd or statd, which its rpcbind leads to. All go over TCP.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use wirefs_proto::mount::rpcbind::{self, Binding, Mapping, Procedure};
use wirefs_proto::xdr::Encode;

use crate::rpc_call::{LAST_FRAGMENT, record, results};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 256;
const MAX_REPLY_BYTES: usize = 4096;

pub enum Failure {
    /// The other end cannot have acted on it.
    NotSent(io::Error),
    Unanswered(io::Error),
}

impl From<Failure> for io::Error {
    fn from((Failure::NotSent(error) | Failure::Unanswered(error)): Failure) -> Self {
        error
    }
}

#[derive(Clone, Copy)]
pub struct Route {
    pub from: IpAddr,
    pub to: IpAddr,
}

pub struct Outgoing {
    portmapper: u16,
    connections: Semaphore,
}

impl Outgoing {
    pub fn new(portmapper: u16) -> Self {
        Self { portmapper, connections: Semaphore::new(MAX_CONNECTIONS) }
    }

    pub async fn port_of(&self, route: Route, program: u32, version: u32) -> io::Result<u16> {
        let get = |version| [rpcbind::PROGRAM, version, Procedure::Get as u32];
        let port = if route.to.is_ipv4() {
            let mapping = Mapping { program, version, protocol: rpcbind::TCP, port: 0 };
            let reply = self.call(route, self.portmapper, get(rpcbind::PORTMAP_VERSION), &mapping);
            u16::try_from(results::<u32>(&reply.await?)?).ok()
        } else {
            let binding = Binding { program, version, netid: b"tcp6", address: b"", owner: b"" };
            let reply = self.call(route, self.portmapper, get(rpcbind::VERSION), &binding);
            rpcbind::universal_port(results(&reply.await?)?)
        };
        let unknown = || io::Error::other(format!("its rpcbind knows no program {program}"));
        port.filter(|&port| port != 0).ok_or_else(unknown)
    }

    /// Takes a program, a version and a procedure, and returns the whole reply.
    pub async fn call(
        &self,
        route: Route,
        port: u16,
        procedure: [u32; 3],
        arguments: &(impl Encode + Sync),
    ) -> Result<Vec<u8>, Failure> {
        let _connection = self.connections.acquire().await;
        let mut stream = in_time(connect(route, port)).await.map_err(Failure::NotSent)?;
        in_time(exchange(&mut stream, &record(procedure, arguments)))
            .await
            .map_err(Failure::Unanswered)
    }
}

async fn in_time<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(TIMEOUT, step).await?
}

async fn connect(Route { from, to }: Route, port: u16) -> io::Result<TcpStream> {
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if !from.is_unspecified() {
        socket.bind(SocketAddr::new(from, 0))?;
    }
    socket.connect(SocketAddr::new(to, port)).await
}

/// These replies are short, and come in one fragment.
async fn exchange(stream: &mut TcpStream, call: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(call).await?;
    let length = (stream.read_u32().await? ^ LAST_FRAGMENT) as usize;
    if length > MAX_REPLY_BYTES {
        return Err(io::Error::other("its reply is malformed"));
    }
    let mut reply = vec![0; length];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}
