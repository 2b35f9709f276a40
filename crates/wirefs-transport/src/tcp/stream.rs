//! The bytes of one connection, in the clear or through TLS, and how its ends agree on that
//! (RFC 9289 §4.1). Only a connection's first call may ask for TLS.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use wirefs_proto::rpc;
use wirefs_proto::xdr::Encoder;
use wirefs_sys::buffer::Pool;
use wirefs_sys::sync::LocalMutex;

use super::inbox::Inbox;
use super::session::Session;
use super::{LAST_FRAGMENT, MARK_BYTES, socket};
use crate::TransportSecurity;
use crate::tls::{Acceptor, Connector};
use crate::warnings::Warnings;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);
/// With its record mark.
const PROBE_BYTES: usize = 44;
/// The longest reply that a NULL call can have.
const ANSWER_BYTES_LIMIT: usize = 512;

static WARNINGS: Warnings = Warnings::on("TLS");

pub(crate) struct Stream {
    pub(super) socket: TcpStream,
    tls: Option<LocalMutex<Session>>,
}

impl Stream {
    pub fn plain(socket: TcpStream) -> Self {
        Self { socket, tls: None }
    }

    /// Asks for TLS, and fails unless the server agrees and proves its name.
    pub async fn start_tls(
        mut socket: TcpStream,
        tls: &Connector,
        pool: &Pool,
    ) -> io::Result<Self> {
        socket.write_all(&probe(1, rpc::NFS_PROGRAM, wirefs_proto::nfs4::VERSION)).await?;
        let length = (socket.read_u32().await? & !LAST_FRAGMENT) as usize;
        let mut answer = vec![0; length.min(ANSWER_BYTES_LIMIT)];
        socket.read_exact(&mut answer).await?;
        if rpc::reply_verifier(&answer) != Some(rpc::STARTTLS) {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "the server does not offer TLS",
            ));
        }
        let session = Session::shake_hands(tls.connect()?, &socket, pool.clone()).await?;
        Ok(Self { socket, tls: Some(LocalMutex::new(session)) })
    }

    /// Reads as far as shows whether the client asks for TLS. If not, that much is left in `inbox`.
    pub(super) async fn accept(
        mut socket: TcpStream,
        client: SocketAddr,
        tls: &Acceptor,
        inbox: &mut Inbox,
        pool: &Pool,
    ) -> io::Result<(Self, TransportSecurity)> {
        let (mut first, mut count) = ([0; PROBE_BYTES], 0);
        while count < PROBE_BYTES && first[..count] == like_probe(&first)[..count] {
            match socket.read(&mut first[count..]).await? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                more => count += more,
            }
        }
        let is_probe = count == PROBE_BYTES && first[..] == like_probe(&first);
        let Some(connection) = is_probe.then(|| tls.accept()).flatten() else {
            if is_probe {
                WARNINGS.warn(format_args!(
                    "refused {}: it asks for TLS, and this server has no --tls-certificate",
                    client.ip()
                ));
            }
            inbox.receive(|parts| (&first[..count]).read_vectored(parts))?;
            return Ok((Self::plain(socket), TransportSecurity::None));
        };
        let mut consent = Vec::new();
        rpc::put_tls_consent(&mut Encoder::new(&mut consent), word(&first, 1));
        socket.write_all(&record(&consent)).await?;
        let shaken =
            timeout(HANDSHAKE_LIMIT, Session::shake_hands(connection?, &socket, pool.clone()));
        let session =
            shaken.await.unwrap_or_else(|late| Err(late.into())).inspect_err(|error| {
                WARNINGS
                    .warn(format_args!("refused {}: its handshake failed: {error}", client.ip()));
            })?;
        let security = match session.has_peer_certificate() {
            true => TransportSecurity::MutualTls,
            false => TransportSecurity::Tls,
        };
        Ok((Self { socket, tls: Some(LocalMutex::new(session)) }, security))
    }

    /// Reads once into `inbox`. The end of the stream is `UnexpectedEof`.
    #[inline]
    pub(super) fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
    ) -> Poll<io::Result<()>> {
        match &self.tls {
            None => socket::poll_read(&self.socket, cx, |fill| inbox.receive(fill)).map_ok(drop),
            Some(session) => session.lock().poll_receive(&self.socket, cx, inbox),
        }
    }

    /// After `WouldBlock`, the next call must start with the same bytes.
    #[inline]
    pub(super) fn send(&self, slices: &[IoSlice<'_>], has_more: bool) -> io::Result<usize> {
        match &self.tls {
            None => socket::send(&self.socket, slices, has_more),
            Some(session) => session.lock().send(&self.socket, slices),
        }
    }
}

fn record(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32 | LAST_FRAGMENT).to_be_bytes(), message].concat()
}

fn probe(xid: u32, program: u32, version: u32) -> Vec<u8> {
    record(rpc::tls_probe(xid, program, version).map(u32::to_be_bytes).as_flattened())
}

fn word(bytes: &[u8; PROBE_BYTES], index: usize) -> u32 {
    u32::from_be_bytes(bytes.as_chunks::<MARK_BYTES>().0[index])
}

/// The probe that has the XID, the program and the version of this record.
fn like_probe(record: &[u8; PROBE_BYTES]) -> Vec<u8> {
    probe(word(record, 1), word(record, 4), word(record, 5))
}
