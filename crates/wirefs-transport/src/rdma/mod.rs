//! RPC over RDMA (RFC 8166), on a reliable connection.
//!
//! Chunks and credits are the work of `server/responder.rs` and `client/requester.rs`. They see
//! only a `Link`, so tests can also feed them bad messages. The other files drive a device.

mod client;
mod completions;
mod link;
mod server;
mod sizing;
#[cfg(test)]
mod tests;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep};
use wirefs_proto::xdr::padding;
use wirefs_sys::buffer::{Buffer, Pool};
use wirefs_verbs::{Event, EventChannel, Token, Watched};

pub use server::Listener;

/// How soon work that found no buffer, or no room under the memlock limit, is tried again.
const MEMORY_RETRY: Duration = Duration::from_millis(1);

/// Why a connection has done all that it can for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    /// A completion, a caller or a worker will wake it.
    Event,
    /// It needs memory that other connections hold, and nothing will say when they let go.
    Memory,
}

fn wake_for_memory(timer: &mut Pin<Box<Sleep>>, cx: &mut Context<'_>) {
    timer.as_mut().reset(Instant::now() + MEMORY_RETRY);
    if timer.as_mut().poll(cx).is_ready() {
        cx.waker().wake_by_ref();
    }
}

/// For what waits for a device's firmware. Each loop has one thread for that.
async fn off_the_loop<T: Send + 'static>(
    step: impl FnOnce() -> wirefs_verbs::Result<T> + Send + 'static,
) -> io::Result<T> {
    Ok(tokio::task::spawn_blocking(step).await??)
}

/// Fails as `Unsupported`, with one line that says why, if this process cannot use RDMA.
fn open_channel() -> io::Result<Arc<EventChannel>> {
    let unsupported = |error| io::Error::new(io::ErrorKind::Unsupported, error);
    let channel = EventChannel::new().map_err(unsupported)?;
    sizing::check_memlock()?;
    Ok(channel)
}

/// The connection manager's events, for a task to wait on.
struct Events(Watched<EventChannel>);

impl Events {
    fn new(channel: Arc<EventChannel>) -> io::Result<Self> {
        channel.watch().map(Self)
    }

    fn channel(&self) -> &Arc<EventChannel> {
        self.0.get()
    }

    fn poll_next(&self, cx: &mut Context<'_>) -> Poll<io::Result<(Token, Event)>> {
        loop {
            let mut readable = ready!(self.0.poll_readable(cx))?;
            match self.channel().next()? {
                Some(event) => return Poll::Ready(Ok(event)),
                None => readable.clear_ready(),
            }
        }
    }

    async fn next(&self) -> io::Result<(Token, Event)> {
        std::future::poll_fn(|cx| self.poll_next(cx)).await
    }
}

/// The parts of a message whose `data` stays in the stream, at `position` in `head`.
fn interleave<'a>(head: &'a [u8], position: usize, data: &'a [u8]) -> [&'a [u8]; 4] {
    let (before, after) = head.split_at(position);
    [before, data, &[0; 3][..padding(data.len())], after]
}

/// Copies a long message to a buffer, overdrawing the budget if need be.
fn join(parts: &[&[u8]], pool: &Pool) -> Buffer {
    let mut buffer = pool.take_anyway(parts.iter().map(|part| part.len()).sum());
    let mut filled = 0;
    for part in parts {
        buffer[filled..filled + part.len()].copy_from_slice(part);
        filled += part.len();
    }
    buffer
}
