//! The log, on standard error. A line that cannot be written is lost, and costs nothing else.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

/// How many lines may wait for a slow reader. Further ones are counted and dropped.
const QUEUED_LINES_MAX: usize = 16_384;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

enum Item {
    Log(Vec<u8>),
    Output(String),
    /// Dropped once all before it is written.
    Mark(#[expect(dead_code)] SyncSender<()>),
}

static QUEUE: OnceLock<SyncSender<Item>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

pub fn start(is_verbose: bool) {
    tracing_subscriber::fmt()
        .with_writer(|| Log)
        .with_max_level(if is_verbose { tracing::Level::DEBUG } else { tracing::Level::INFO })
        .with_target(false)
        .without_time()
        .init();
}

/// From now on a thread of its own writes the log, so that a reader who stalls stops no event loop.
pub fn stop_waiting() {
    let (queue, items) = sync_channel(QUEUED_LINES_MAX);
    if std::thread::Builder::new().name("wirefs-log".into()).spawn(|| write_all(items)).is_ok() {
        QUEUE.get_or_init(|| queue);
    }
}

/// A line for standard output, which like the log is not worth waiting for.
pub fn print(line: &str) {
    send(Item::Output(format!("{line}\n")));
}

/// Waits a moment for the lines that are queued.
pub fn flush() {
    let (mark, passed) = sync_channel(0);
    send(Item::Mark(mark));
    _ = passed.recv_timeout(FLUSH_PATIENCE);
}

fn send(item: Item) {
    match QUEUE.get() {
        Some(queue) => _ = queue.try_send(item).inspect_err(|_| _ = DROPPED.fetch_add(1, Relaxed)),
        None => write(item),
    }
}

fn write_all(items: Receiver<Item>) {
    for item in items {
        write(item);
        if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
            _ = writeln!(
                io::stderr(),
                " WARN {dropped} lines were dropped: the log is read too slowly"
            );
        }
    }
}

fn write(item: Item) {
    _ = match item {
        Item::Log(line) => io::stderr().write_all(&line),
        Item::Output(line) => io::stdout().write_all(line.as_bytes()),
        Item::Mark(_) => Ok(()),
    };
}

struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        send(Item::Log(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
