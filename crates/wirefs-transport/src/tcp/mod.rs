//! RPC over TCP, with record marking (RFC 5531 §11).

pub(crate) mod client;
pub mod inbox;
mod listen;
mod outbox;
mod server;
mod session;
mod socket;
mod stream;

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

pub use listen::bind_tcp;
pub(crate) use stream::Stream;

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

/// How many turns a busy connection takes before the loop's other tasks get one.
const TURNS_PER_POLL: usize = 16;

fn yield_now<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
