//! NSM: hearing that a client has restarted, and telling clients that we have.
//!
//! Notices come over UDP, to whoever rpcbind names as the status monitor. That is rpc.statd if it
//! runs, and we then subscribe to it. Otherwise it is us.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::net::UdpSocket;
use tokio::time::sleep;
use wirefs_proto::nlm::{self, Name, nsm};
use wirefs_proto::rpc::{CallHeader, Refusal, ReplyHeader};
use wirefs_proto::xdr::{Decoder, Encoder};

use super::hosts::{Host, HostKey};
use super::outgoing::Route;
use super::service::Nlm;
use crate::rpc_call::results;

/// rpc.statd calls only this procedure, of NLM. A version that no kernel has keeps our entry in
/// rpcbind apart from that of a lockd on this host.
const NOTICE_PROCEDURE: u32 = 16;
pub(crate) const NOTICE_VERSION: u32 = 64;
const MAX_DATAGRAM_BYTES: usize = 2048;
const NOTIFY_GAP: Duration = Duration::from_secs(1);
const LOCAL: Route =
    Route { from: IpAddr::V4(Ipv4Addr::LOCALHOST), to: IpAddr::V4(Ipv4Addr::LOCALHOST) };

/// Where notices arrive.
#[derive(Default)]
pub(crate) struct Sockets {
    pub from_clients: Vec<std::net::UdpSocket>,
    pub from_statd: Option<std::net::UdpSocket>,
}

impl Sockets {
    /// Takes the UDP ports that have the numbers of the TCP `listeners`.
    pub fn bind(listeners: &[SocketAddr]) -> io::Result<Self> {
        let bind = |address: &SocketAddr| {
            let socket = std::net::UdpSocket::bind(address)?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let from_clients = listeners.iter().map(bind).collect::<io::Result<_>>()?;
        Ok(Self { from_clients, from_statd: Some(bind(&(LOCAL.to, 0).into())?) })
    }
}

/// Tells rpc.statd's notices from those that another local user might send.
#[derive(Clone, Default)]
pub struct Tokens(RandomState);

impl Tokens {
    fn of(&self, address: IpAddr) -> [u8; 16] {
        u128::from(self.0.hash_one(address)).to_be_bytes()
    }
}

pub async fn listen(nlm: Arc<Nlm>, socket: UdpSocket, tokens: Tokens) {
    let mut datagram = [0; MAX_DATAGRAM_BYTES];
    loop {
        let Ok((length, sender)) = socket.recv_from(&mut datagram).await else {
            sleep(NOTIFY_GAP).await;
            continue;
        };
        let mut decoder = Decoder::new(&datagram[..length]);
        let Ok(header) = CallHeader::decode(&mut decoder) else { continue };
        let outcome = hear(&nlm, &header, decoder, sender.ip().to_canonical(), &tokens);
        let mut reply = Vec::new();
        Encoder::new(&mut reply).put(&ReplyHeader { xid: header.xid, outcome });
        _ = socket.send_to(&reply, sender).await;
    }
}

fn hear(
    nlm: &Arc<Nlm>,
    header: &CallHeader<'_>,
    mut arguments: Decoder<'_>,
    sender: IpAddr,
    tokens: &Tokens,
) -> Result<(), Refusal> {
    match (header.program, header.version, header.procedure) {
        (nsm::PROGRAM, nsm::VERSION, nsm::NOTIFY) => {
            let nsm::Change { host, state } = arguments.get()?;
            nlm.host_restarted(sender, host.0, Some(state));
        }
        (nlm::PROGRAM, NOTICE_VERSION, NOTICE_PROCEDURE) => {
            let nsm::Notice { change, token } = arguments.get()?;
            let address = str::from_utf8(change.host.0).ok().and_then(|it| it.parse().ok());
            if let Some(address) = address.filter(|&address| tokens.of(address) == token) {
                nlm.host_restarted(address, b"", Some(change.state));
            }
        }
        // A mount on this host needs the real rpc.statd, which starts only if nobody answers here.
        (nsm::PROGRAM, nsm::VERSION, 0) if !sender.is_loopback() => {}
        _ => return Err(Refusal::Program),
    }
    Ok(())
}

/// Odd, which means "up", and unlike that of any other run in two years. Clients ask no more.
fn new_state() -> u32 {
    let ticks = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() / 64;
    (ticks * 2 + 1) as u32 & i32::MAX as u32
}

/// Has the hosts of the last run, or of a cluster's last leader, reclaim their locks.
pub(crate) fn notify_awaited(nlm: &Arc<Nlm>) {
    let (listed, state) = (nlm.nfs4.awaited_hosts(), new_state());
    for host in listed.iter().filter_map(|it| nlm.host(HostKey::from_listed(it)?)) {
        _ = nlm.tasks.send(Box::pin(notify(nlm.clone(), host, state)));
    }
}

async fn notify(nlm: Arc<Nlm>, host: Arc<Host>, state: u32) {
    let route = Route { from: host.key.server, to: host.key.address };
    let name = route.from.to_string();
    let change = nsm::Change { host: Name(name.as_bytes()), state };
    let send = async || {
        let port = nlm.outgoing.port_of(route, nsm::PROGRAM, nsm::VERSION).await?;
        let procedure = [nsm::PROGRAM, nsm::VERSION, nsm::NOTIFY];
        results::<()>(&nlm.outgoing.call(route, port, procedure, &change).await?)
    };
    while let Err(error) = send().await {
        sleep(NOTIFY_GAP).await;
        if host.is_retired.load(Acquire) {
            return;
        } else if !nlm.nfs4.in_grace() {
            let address = route.to;
            return tracing::warn!(
                "could not tell the statd of {address} to reclaim: {error}; its locks are lost"
            );
        }
    }
}

/// The addresses that rpc.statd watches for us, each with the port that it had when it agreed.
#[derive(Default)]
pub struct Subscriptions {
    pub tokens: Tokens,
    agreed: HashMap<IpAddr, u16>,
    has_warned: bool,
}

impl Subscriptions {
    /// Follows the hosts that are enrolled, and an rpc.statd that has started since.
    pub async fn renew(&mut self, nlm: &Nlm) {
        let hosts = nlm.hosts.lock().all().into_iter().filter(|it| it.is_enrolled.load(Acquire));
        let mut wanted: Vec<_> = hosts.map(|host| host.key.address).collect();
        wanted.dedup();
        if wanted.is_empty() && self.agreed.is_empty() {
            return;
        }
        // Our own entry is for UDP alone.
        let Ok(port) = nlm.outgoing.port_of(LOCAL, nsm::PROGRAM, nsm::VERSION).await else {
            return self.agreed.clear();
        };
        let unwanted: Vec<_> =
            self.agreed.extract_if(|it, _| wanted.binary_search(it).is_err()).collect();
        for (address, _) in unwanted {
            _ = self.ask(nlm, port, nsm::UNMONITOR, address).await;
        }
        wanted.retain(|address| self.agreed.get(address) != Some(&port));
        for address in wanted {
            match self.ask(nlm, port, nsm::MONITOR, address).await {
                Ok(()) => _ = self.agreed.insert(address, port),
                Err(error) if !std::mem::replace(&mut self.has_warned, true) => tracing::warn!(
                    "rpc.statd does not watch {address}: {error}; if that host crashes, its locks \
                     stay until `wirefs evict`"
                ),
                Err(_) => {}
            }
        }
    }

    async fn ask(&self, nlm: &Nlm, port: u16, procedure: u32, address: IpAddr) -> io::Result<()> {
        let name = address.to_string();
        let subscription = nsm::Subscription {
            host: Name(name.as_bytes()),
            subscriber: Name(b"wirefs"),
            program: nlm::PROGRAM,
            version: NOTICE_VERSION,
            procedure: NOTICE_PROCEDURE,
        };
        let called = [nsm::PROGRAM, nsm::VERSION, procedure];
        if procedure == nsm::UNMONITOR {
            return Ok(nlm.outgoing.call(LOCAL, port, called, &subscription).await.map(drop)?);
        }
        let monitor = nsm::Monitor { subscription, token: self.tokens.of(address) };
        match results(&nlm.outgoing.call(LOCAL, port, called, &monitor).await?)? {
            0_u32 => Ok(()),
            _ => Err(io::Error::other("it refused")),
        }
    }
}
