//! A service that echoes, in every way that a call can wait.

#![allow(dead_code)]

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::Patience;
use wirefs_sys::buffer::{PAGE_BYTES, Pool};
use wirefs_sys::ring::{Direction, FileTransfer};
use wirefs_transport::client::{Connection, Data, Request, Sink};
use wirefs_transport::server::{
    BackChannel, Call, Peer, Placement, Reply, Server, Service, Settings, Signal, Step, Wait,
};

/// The ways to serve a call. A reply has [`ANSWER`] in their place, as in RPC.
pub const INLINE: u32 = 0;
pub const ANSWER: u32 = 1;
/// These two wait at the gate, on one export.
pub const BRIEF: u32 = 2;
pub const LONG: u32 = 3;
/// On a worker, for an export that never stalls.
pub const HEALTHY: u32 = 4;
pub const FROM_FILE: u32 = 5;
pub const SHRINKING_FILE: u32 = 6;
/// Written to a file and read back, both as transfers.
pub const THROUGH_RING: u32 = 7;
pub const AWAITS_SIGNAL: u32 = 8;
/// For a signal that never comes, from a worker.
pub const AWAITS_DEADLINE: u32 = 9;
pub const RAISES_SIGNAL: u32 = 10;
/// The data of the reply to a call that had no room to wait.
pub const LATER: &[u8] = b"later";
pub const TRAILER: u32 = 0xfeed;
pub const DATA_POSITION: usize = 12;
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A call is an XID, a way to serve it, data and a trailer.
#[derive(Default)]
pub struct Echo {
    /// Calls wait while a test holds this for writing.
    pub gate: RwLock<()>,
    pub at_gate: AtomicUsize,
    pub misaligned: AtomicUsize,
    pub signal: Signal,
    /// Of the last call.
    pub back_channel: Mutex<Option<BackChannel>>,
    pub callback_replies: Mutex<Vec<Vec<u8>>>,
    pub closed: Mutex<Vec<u64>>,
}

struct Plan(File, Direction);

impl AsFd for Plan {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl FileTransfer for Plan {
    fn direction(&self) -> Direction {
        self.1
    }

    fn offset(&self) -> u64 {
        0
    }

    fn may_block(&self) -> bool {
        self.1 == Direction::Write
    }
}

fn worker(export: u64, brief: bool) -> Option<Wait> {
    Some(Wait::Worker { export, brief })
}

impl Echo {
    fn wait_for(&self, way: u32, runs: usize, patience: Patience) -> Option<Wait> {
        let after = |signal, wait| Some(Wait::Signal { signal, deadline: Instant::now() + wait });
        match (way, patience) {
            (BRIEF | LONG, Patience::Inline) => return worker(1, way == BRIEF),
            (HEALTHY, Patience::Inline) => return worker(2, true),
            (AWAITS_DEADLINE, Patience::Inline) if runs == 0 => return worker(2, false),
            (AWAITS_DEADLINE, Patience::MayWait) => {
                return after(Signal::default(), PATIENCE / 10_000);
            }
            (AWAITS_SIGNAL, _) if runs == 0 => return after(self.signal.clone(), 10 * PATIENCE),
            (RAISES_SIGNAL, _) => self.signal.raise(),
            (BRIEF | LONG, _) => {
                self.at_gate.fetch_add(1, SeqCst);
                drop(self.gate.read());
            }
            _ => {}
        }
        None
    }
}

/// Leaves `data` in the reply's room, unless there is something to wait for.
fn fill_room(way: u32, data: &[u8], reply: &mut Reply) -> Option<Wait> {
    let Some(room) = reply.try_room(data.len()) else { return worker(2, false) };
    if way != THROUGH_RING {
        room.copy_from_slice(data);
        return None;
    }
    match reply.take_transferred::<Plan>() {
        None => reply.ask_to_write(Plan(tempfile::tempfile().unwrap(), Direction::Write), data),
        Some((Plan(file, direction), moved)) => {
            assert_eq!(moved.unwrap(), data.len());
            (direction == Direction::Write).then_some(())?;
            reply.ask_to_read(Plan(file, Direction::Read), data.len());
        }
    }
    worker(2, false)
}

impl Service for Echo {
    type Local = ();
    /// How often the call has run.
    type Progress = usize;

    fn local(&self) {}

    fn payload_position(_: &[u8]) -> Option<usize> {
        Some(DATA_POSITION)
    }

    fn serve(
        &self,
        (): &mut (),
        call: &Call,
        reply: &mut Reply,
        runs: &mut usize,
        patience: Patience,
    ) -> Step {
        let mut decoder = Decoder::new(call.message);
        let (Ok(xid), Ok(way), Ok(data), Ok(TRAILER)) =
            (decoder.u32(), decoder.u32(), decoder.get::<&[u8]>(), decoder.u32())
        else {
            return Step::Close;
        };
        if !call.may_suspend {
            reply.encoder().bytes(&message(xid, ANSWER, LATER));
            return Step::Reply;
        }
        *self.back_channel.lock().unwrap() = Some(call.back_channel());
        let wait = self.wait_for(way, *runs, patience).or_else(|| fill_room(way, data, reply));
        *runs += 1;
        if let Some(wait) = wait {
            return Step::Suspend(wait);
        }
        if data.len() >= 32 << 10 && !data.as_ptr().addr().is_multiple_of(PAGE_BYTES) {
            self.misaligned.fetch_add(1, SeqCst);
        }
        reply.encoder().u32(xid).u32(ANSWER).u32(data.len() as u32);
        if matches!(way, FROM_FILE | SHRINKING_FILE) && reply.takes_pages() {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(data).unwrap();
            assert!(reply.pages_of(file.as_fd(), 1, data.len().max(1)).is_none());
            reply.attach_pages(reply.pages_of(file.as_fd(), 0, data.len()).unwrap());
            if way == SHRINKING_FILE {
                file.set_len(0).unwrap();
            }
        } else {
            reply.attach_room(data.len(), Placement::Direct);
        }
        reply.encoder().u32(TRAILER);
        Step::Reply
    }

    fn callback_replied(&self, _: &Peer, rpc_message: &[u8]) {
        self.callback_replies.lock().unwrap().push(rpc_message.into());
    }

    fn connection_closed(&self, peer: &Peer) {
        self.closed.lock().unwrap().push(peer.connection);
    }
}

pub fn start_with(loops: usize, buffer_bytes: usize) -> (Arc<Echo>, Server<Echo>) {
    let echo = Arc::new(Echo::default());
    let settings = Settings { loops: loops.try_into().unwrap(), buffer_bytes, io_uring: true };
    (echo.clone(), Server::start(echo, settings).unwrap())
}

pub fn message(xid: u32, way: u32, data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).u32(xid).u32(way).opaque(data).u32(TRAILER);
    bytes
}

pub fn request(pool: &Pool, xid: u32, way: u32, data: &[u8]) -> Request {
    let mut head = Vec::new();
    Encoder::new(&mut head).u32(xid).u32(way).u32(data.len() as u32).u32(TRAILER);
    let mut buffer = pool.take_anyway(data.len());
    buffer.copy_from_slice(data);
    Request {
        head,
        data: Some(Data { position: DATA_POSITION, buffer: buffer.into(), range: 0..data.len() }),
        sink: Some(Sink { buffer: pool.take_anyway(data.len()), locate: Echo::payload_position }),
        most_reply_bytes: 32,
    }
}

pub fn pattern(seed: u32, length: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|index| (seed * 31 + index) as u8).collect();
    period.repeat(length.div_ceil(period.len()))[..length].to_vec()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never came to pass");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Has the server call the client many times, and checks the replies.
pub async fn expect_callbacks_answered(echo: &Echo, connection: &Connection, pool: &Pool) {
    let answer = |call: &[u8]| Some(message(Decoder::new(call).u32().ok()?, ANSWER, b"done"));
    connection.serve_callbacks(Arc::new(answer));
    connection.call(request(pool, 1, INLINE, b"")).await.unwrap();
    let channel = echo.back_channel.lock().unwrap().take().unwrap();
    (0..100).for_each(|xid| assert!(channel.send(message(xid, INLINE, b"recall"))));
    let deadline = Instant::now() + PATIENCE;
    while echo.callback_replies.lock().unwrap().len() < 100 {
        assert!(Instant::now() < deadline, "a callback was never answered");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let expected: Vec<_> = (0..100).map(|xid| message(xid, ANSWER, b"done")).collect();
    assert_eq!(*echo.callback_replies.lock().unwrap(), expected);
}
