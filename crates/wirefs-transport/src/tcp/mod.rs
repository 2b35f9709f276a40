//! RPC over TCP, with record marking (RFC 5531 §11).

pub(crate) mod client;
pub mod inbox;
mod listen;
mod outbox;
mod server;

use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;
use tokio::net::TcpStream;

use inbox::Inbox;
pub use listen::bind_tcp;

const LAST_FRAGMENT: u32 = 1 << 31;
const MARK_BYTES: usize = 4;

/// A silent peer is probed after this long, and given up after about twice as long.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(KEEPALIVE_IDLE).with_interval(KEEPALIVE_INTERVAL);
    SockRef::from(stream).set_tcp_keepalive(&probes.with_retries(6))
}

/// Reads once into `inbox`. The end of the stream is `UnexpectedEof`.
fn poll_receive(
    stream: &TcpStream,
    cx: &mut Context<'_>,
    inbox: &mut Inbox,
) -> Poll<io::Result<()>> {
    loop {
        ready!(stream.poll_read_ready(cx))?;
        let mut received = None;
        let attempt = stream.try_io(Interest::READABLE, || {
            let mut drained = false;
            received = Some(inbox.receive(|parts| {
                let room: usize = parts.iter().map(|part| part.len()).sum();
                let count = match parts {
                    [only] => {
                        rustix::net::recv(stream, &mut **only, rustix::net::RecvFlags::empty())?.0
                    }
                    _ => rustix::io::readv(stream, parts)?,
                };
                drained = count < room;
                Ok(count)
            })?);
            // A short read emptied the socket. Saying so now saves the call that would find out.
            if drained { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
        match (received, attempt) {
            (Some(0), _) => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
            (Some(_), _) => return Poll::Ready(Ok(())),
            (None, Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            (None, _) => {}
        }
    }
}

/// How many turns a busy connection takes before the loop's other tasks get one.
const TURNS_PER_POLL: usize = 16;

fn yield_now<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
