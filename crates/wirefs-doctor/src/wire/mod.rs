//! The `wire` rung: bytes between two hosts, with no protocol around them.
//!
//! The doctor connects and sends an [`Order`]. Data then flows for the time that it names.

pub mod rdma;
pub mod tcp;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::buffer::{Budget, Buffer, Pool};

use crate::report::Direction;

pub const BLOCK_BYTES: usize = 1 << 20;
/// The longest that one order may keep an agent busy.
pub const SLICE_LIMIT: Duration = Duration::from_secs(10);
/// How long a silent peer is waited for.
const PATIENCE: Duration = Duration::from_secs(10);
/// Streams that an agent serves at once on each transport.
const STREAMS_LIMIT: usize = 64;
/// "wfw", and the version of this exchange.
const MAGIC: u32 = 0x7766_7701;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Order {
    direction: Direction,
    slice: Duration,
}

impl Order {
    const BYTES: usize = 12;

    fn encode(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let is_write = self.direction == Direction::Write;
        Encoder::new(&mut bytes).u32(MAGIC).bool(is_write).u32(self.slice.as_millis() as u32);
        bytes
    }

    fn decode(decoder: &mut Decoder<'_>) -> io::Result<Self> {
        let (Ok(MAGIC), Ok(is_write), Ok(millis)) = (decoder.u32(), decoder.bool(), decoder.u32())
        else {
            return Err(garbled());
        };
        let slice = Duration::from_millis(millis.into()).min(SLICE_LIMIT);
        Ok(Self { direction: Direction::BOTH[usize::from(is_write)], slice })
    }
}

/// Counts what arrives. The first part of a slice is left out, while windows open.
pub struct Meter {
    start: Instant,
    slice: Duration,
    counting_since: Option<Instant>,
    bytes: u64,
}

impl Meter {
    pub fn start(slice: Duration) -> Self {
        Self { start: Instant::now(), slice, counting_since: None, bytes: 0 }
    }

    /// Notes an arrival, and returns bytes a second once the slice is over.
    pub fn add(&mut self, bytes: usize) -> Option<f64> {
        let now = Instant::now();
        let Some(since) = self.counting_since else {
            self.counting_since = (now - self.start >= self.slice / 4).then_some(now);
            return None;
        };
        self.bytes += bytes as u64;
        (now - since >= self.slice * 3 / 4).then(|| self.bytes as f64 / (now - since).as_secs_f64())
    }
}

/// Page-aligned, since a copy to or from anything else is several times slower, and written, so
/// that its pages are real.
pub fn block(pool: &Pool) -> Buffer {
    let mut buffer = pool.take_anyway(BLOCK_BYTES);
    buffer.fill(0x5a);
    buffer
}

pub fn pool() -> Pool {
    Pool::new(Budget::new(usize::MAX))
}

/// The sum of what `stream` measures on each of `ends`, all at once.
fn together<T: Send>(
    ends: Vec<T>,
    stream: impl Fn(T) -> io::Result<f64> + Sync,
) -> io::Result<f64> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = ends.into_iter().map(|end| scope.spawn(|| stream(end))).collect();
        threads.into_iter().map(|thread| thread.join().expect("streams do not panic")).sum()
    })
}

/// Runs each stream of an agent on a thread of its own, up to [`STREAMS_LIMIT`].
#[derive(Default)]
struct Streams(Arc<()>);

impl Streams {
    fn spawn(&self, stream: impl FnOnce() -> io::Result<()> + Send + 'static) {
        if Arc::strong_count(&self.0) > STREAMS_LIMIT {
            return tracing::debug!("refused a stream: {STREAMS_LIMIT} are running");
        }
        let place = self.0.clone();
        let spawned = std::thread::Builder::new().name("wire".into()).spawn(move || {
            let _place = place;
            stream().unwrap_or_else(|error| tracing::debug!("a stream ended: {error}"));
        });
        if let Err(error) = spawned {
            tracing::warn!("cannot start a thread for a stream: {error}");
        }
    }
}

fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the other end is not a wirefs doctor or agent")
}
