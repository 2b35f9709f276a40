//! The loops, the workers and both ends of RPC over TCP, under a service that echoes.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock};

use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::Patience;
use wirefs_sys::buffer::{Budget, MAX_PAYLOAD_BYTES, PAGE_BYTES, Pool};
use wirefs_transport::client::{Connection, Data, Request, Sink};
use wirefs_transport::server::{
    Call, Placement, Reply, Server, Service, Settings, Step, Wait, bind_tcp,
};

const INLINE: u32 = 0;
const BRIEF: u32 = 5;
const LONG: u32 = 2;
const FROM_FILE: u32 = 3;
const SHRINKING_FILE: u32 = 4;
const TRAILER: u32 = 0xfeed;
const DATA_POSITION: usize = 12;

/// A call is an XID, a way to serve it, data and a trailer. The reply has 1 in place of the way.
#[derive(Default)]
struct Echo {
    /// Parked calls wait while a test holds this for writing.
    gate: RwLock<()>,
    at_gate: AtomicUsize,
    misaligned: AtomicUsize,
}

impl Service for Echo {
    type Local = ();
    type Progress = ();

    fn local(&self) {}

    fn payload_position(_: &[u8]) -> Option<usize> {
        Some(DATA_POSITION)
    }

    fn serve(
        &self,
        (): &mut (),
        call: &Call,
        reply: &mut Reply,
        (): &mut (),
        patience: Patience,
    ) -> Step {
        let mut decoder = Decoder::new(call.message);
        let (Ok(xid), Ok(way), Ok(data), Ok(TRAILER)) =
            (decoder.u32(), decoder.u32(), decoder.get::<&[u8]>(), decoder.u32())
        else {
            return Step::Close;
        };
        match (way, patience) {
            (BRIEF, Patience::Inline) => {
                return Step::Suspend(Wait::Worker { export: 1, brief: true });
            }
            (LONG, Patience::Inline) => {
                return Step::Suspend(Wait::Worker { export: 1, brief: false });
            }
            (BRIEF | LONG, _) => {
                self.at_gate.fetch_add(1, SeqCst);
                drop(self.gate.read());
            }
            _ => {}
        }
        if data.len() >= 32 << 10 && !data.as_ptr().addr().is_multiple_of(PAGE_BYTES) {
            self.misaligned.fetch_add(1, SeqCst);
        }
        reply.encoder().u32(xid).u32(1).u32(data.len() as u32);
        if let FROM_FILE | SHRINKING_FILE = way {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(data).unwrap();
            assert!(reply.pages_of(file.as_fd(), 1, data.len().max(1)).is_none());
            match reply.pages_of(file.as_fd(), 0, data.len()) {
                Some(pages) => reply.attach_pages(pages),
                None => drop(reply.encoder().bytes(data)),
            }
            if way == SHRINKING_FILE {
                file.set_len(0).unwrap();
            }
        } else {
            reply.room(data.len()).copy_from_slice(data);
            reply.attach_room(data.len(), Placement::Direct);
        }
        reply.encoder().u32(TRAILER);
        Step::Reply
    }
}

fn start() -> (Arc<Echo>, Server<Echo>, SocketAddr) {
    let echo = Arc::new(Echo::default());
    let settings = Settings { loops: 2.try_into().unwrap(), ..Settings::default() };
    let server = Server::start(echo.clone(), settings).unwrap();
    let listener = bind_tcp("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = listener.local_addr().unwrap();
    server.accept_tcp(listener).unwrap();
    (echo, server, address)
}

fn message(xid: u32, way: u32, data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).u32(xid).u32(way).opaque(data).u32(TRAILER);
    bytes
}

fn record(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32 | 1 << 31).to_be_bytes(), message].concat()
}

fn expect_echo(stream: &mut TcpStream, xid: u32, data: &[u8]) {
    let expected = record(&message(xid, 1, data));
    let mut reply = vec![0; expected.len()];
    stream.read_exact(&mut reply).unwrap();
    assert!(reply == expected);
}

fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

fn request(pool: &Pool, xid: u32, way: u32, data: &[u8]) -> Request {
    let mut head = Vec::new();
    Encoder::new(&mut head).u32(xid).u32(way).u32(data.len() as u32).u32(TRAILER);
    let mut buffer = pool.take_anyway(data.len());
    buffer.copy_from_slice(data);
    Request {
        head,
        data: Some(Data { position: DATA_POSITION, buffer: buffer.into(), range: 0..data.len() }),
        sink: Some(Sink { buffer: pool.take_anyway(data.len()), locate: Echo::payload_position }),
        most_reply_bytes: 16,
    }
}

#[tokio::test]
async fn payloads_of_every_size_come_back_by_every_way() {
    let (echo, _server, address) = start();
    let pool = Pool::new(Budget::new(usize::MAX));
    let connection = Connection::tcp(address, &pool).await.unwrap();
    let bytes: Vec<u8> = (0..MAX_PAYLOAD_BYTES).map(|i| (i % 251) as u8).collect();
    let mut calls = Vec::new();
    for size in
        [0, 1, 2, 3, 4095, 4096, 20_463, 20_465, 65_537, MAX_PAYLOAD_BYTES - 1, MAX_PAYLOAD_BYTES]
    {
        for way in [INLINE, BRIEF, LONG, FROM_FILE] {
            let xid = calls.len() as u32;
            calls.push((xid, size, connection.call(request(&pool, xid, way, &bytes[..size]))));
        }
    }
    for (xid, size, call) in calls {
        let response = call.await.unwrap();
        assert_eq!(response.head, [xid, 1, size as u32, TRAILER].map(u32::to_be_bytes).concat());
        assert!(response.data.unwrap()[..] == bytes[..size]);
    }
    assert_eq!(echo.misaligned.load(SeqCst), 0);
}

#[test]
fn a_file_that_shrinks_under_a_reply_is_sent_as_it_was() {
    let (_, _server, address) = start();
    let mut stream = send(address, &record(&message(1, SHRINKING_FILE, &[7; 500_000])));
    expect_echo(&mut stream, 1, &[7; 500_000]);
}

#[test]
fn bad_records_end_only_their_own_connection() {
    let (_, _server, address) = start();
    let mut bystander = send(address, &[]);
    for bytes in [record(b""), record(b"garbled"), vec![0xff; 4], vec![0x7f; 4]] {
        assert_eq!(send(address, &bytes).read(&mut [0]).unwrap_or(0), 0);
    }
    drop(send(address, &record(&message(1, INLINE, &[1; 100_000]))[..50_000]));
    bystander.write_all(&record(&message(2, INLINE, b"still here"))).unwrap();
    expect_echo(&mut bystander, 2, b"still here");
}

#[test]
fn stalled_and_waiting_clients_do_not_hold_up_others() {
    let (echo, _server, address) = start();
    let gate = echo.gate.write();
    let large = record(&message(1, INLINE, &[1; MAX_PAYLOAD_BYTES]));
    let _mid_record: Vec<_> = (0..100).map(|_| send(address, &large[..1000])).collect();
    let mut waiting = send(address, &record(&message(2, LONG, b"slow")).repeat(500));
    wait_until(|| echo.at_gate.load(SeqCst) > 1);
    expect_echo(&mut send(address, &large), 1, &[1; MAX_PAYLOAD_BYTES]);
    drop(gate);
    (0..500).for_each(|_| expect_echo(&mut waiting, 2, b"slow"));
}

#[test]
fn stopping_answers_the_calls_in_progress() {
    let (echo, server, address) = start();
    let gate = echo.gate.write();
    let mut busy = send(address, &record(&message(1, BRIEF, b"last")));
    let mut idle = send(address, &record(&message(2, INLINE, b"")));
    expect_echo(&mut idle, 2, b"");
    wait_until(|| echo.at_gate.load(SeqCst) == 1);
    let stopping = std::thread::spawn(move || drop(server));
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    drop(gate);
    expect_echo(&mut busy, 1, b"last");
    stopping.join().unwrap();
    assert!(TcpStream::connect(address).is_err());
}

#[test]
fn connections_spread_over_the_loops_and_idle_loops_give_their_memory_back() {
    let (_, server, address) = start();
    let mut streams: Vec<_> =
        (0..16).map(|_| send(address, &record(&message(1, INLINE, b"x")))).collect();
    streams.iter_mut().for_each(|stream| expect_echo(stream, 1, b"x"));
    assert!(server.counters().iter().all(|counters| counters.calls.get() == 8));
    assert!(server.budget().mapped_bytes() > 0);
    wait_until(|| server.budget().mapped_bytes() == 0);
}
