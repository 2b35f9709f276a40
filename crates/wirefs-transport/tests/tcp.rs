//! The loops, the workers and both ends of RPC over TCP, under a service that echoes.

mod common;

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use common::*;
use socket2::{Domain, Socket, Type};
use wirefs_sys::buffer::{Budget, MAX_PAYLOAD_BYTES, Pool};
use wirefs_transport::client::Connection;
use wirefs_transport::server::{Server, bind_tcp};

fn start() -> (Arc<Echo>, Server<Echo>, SocketAddr) {
    listening(start_with(2, 512 << 20))
}

fn listening((echo, server): (Arc<Echo>, Server<Echo>)) -> (Arc<Echo>, Server<Echo>, SocketAddr) {
    let listener = bind_tcp("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = listener.local_addr().unwrap();
    server.accept_tcp(listener).unwrap();
    (echo, server, address)
}

fn record(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32 | 1 << 31).to_be_bytes(), message].concat()
}

fn next_message(stream: &mut TcpStream) -> Vec<u8> {
    let mut mark = [0; 4];
    stream.read_exact(&mut mark).unwrap();
    let mut message = vec![0; u32::from_be_bytes(mark) as usize & !(1 << 31)];
    stream.read_exact(&mut message).unwrap();
    message
}

fn expect_echo(stream: &mut TcpStream, xid: u32, data: &[u8]) {
    assert!(next_message(stream) == message(xid, ANSWER, data));
}

fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    send_from(1, address, bytes)
}

fn send_from(host: u8, address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(IpAddr::from([127, 0, 0, host]), 0).into()).unwrap();
    socket.connect(&address.into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.write_all(bytes).unwrap();
    stream
}

/// For more than the server will take at once.
fn send_in_background(address: SocketAddr, bytes: Vec<u8>) -> TcpStream {
    let stream = send(address, &[]);
    let mut writer = stream.try_clone().unwrap();
    std::thread::spawn(move || writer.write_all(&bytes));
    stream
}

/// Returns how many replies came before the one to `xid`. They must all say "later".
fn count_refusals_before(stream: &mut TcpStream, xid: u32, data: &[u8]) -> usize {
    let wanted = message(xid, ANSWER, data);
    let earlier = std::iter::repeat_with(|| next_message(stream)).take_while(|it| *it != wanted);
    earlier.inspect(|reply| assert!(reply[4..] == message(0, ANSWER, LATER)[4..])).count()
}

async fn echo_every_size(
    ways: &[u32],
    (echo, _server, address): &(Arc<Echo>, Server<Echo>, SocketAddr),
) {
    let pool = Pool::new(Budget::new(usize::MAX));
    let connection = Connection::tcp(*address, &pool).await.unwrap();
    for size in
        [0, 1, 2, 3, 4095, 4096, 20_463, 20_465, 65_537, MAX_PAYLOAD_BYTES - 1, MAX_PAYLOAD_BYTES]
    {
        let start = |&way| (way, connection.call(request(&pool, way, way, &pattern(way, size))));
        for (xid, call) in ways.iter().map(start).collect::<Vec<_>>() {
            let response = call.await.unwrap();
            assert_eq!(
                response.head,
                [xid, 1, size as u32, TRAILER].map(u32::to_be_bytes).concat()
            );
            assert!(response.data.unwrap()[..] == pattern(xid, size));
        }
    }
    assert_eq!(echo.misaligned.load(SeqCst), 0);
}

#[tokio::test]
async fn payloads_of_every_size_come_back_by_every_way() {
    let served = start();
    echo_every_size(&[INLINE, BRIEF, LONG, FROM_FILE, AWAITS_DEADLINE], &served).await;
    // Alone, the reply is sent by its worker.
    echo_every_size(&[LONG], &served).await;
}

#[tokio::test]
#[ignore = "needs io_uring, which some systems forbid"]
async fn transfers_complete_on_the_loop_without_a_worker() {
    let served = start();
    echo_every_size(&[THROUGH_RING], &served).await;
    let sum = |of: fn(&_) -> u64| served.1.counters().iter().map(of).sum::<u64>();
    assert_eq!((sum(|it| it.ring_transfers.get()), sum(|it| it.parked_calls.get())), (22, 0));
}

#[test]
fn a_call_gets_past_stalled_ones_on_its_own_connection() {
    for (way, count, data) in [(LONG, 500, vec![1]), (BRIEF, 64, vec![1; MAX_PAYLOAD_BYTES])] {
        let (echo, _server, address) = start();
        let gate = echo.gate.write();
        let stalled = record(&message(1, way, &data)).repeat(count);
        let others = [INLINE, HEALTHY].map(|way| record(&message(2, way, b"renewal"))).concat();
        let mut stream = send_in_background(address, [stalled, others].concat());
        (0..2).for_each(|_| expect_echo(&mut stream, 2, b"renewal"));
        drop(gate);
        (0..count).for_each(|_| expect_echo(&mut stream, 1, &data));
    }
}

#[test]
fn past_the_limits_stalled_calls_are_told_to_try_later() {
    for (way, count, data) in [(LONG, 1500, vec![1]), (BRIEF, 40, vec![1; MAX_PAYLOAD_BYTES])] {
        let (echo, _server, address) = listening(start_with(1, 32 << 20));
        let gate = echo.gate.write();
        let stalled = record(&message(1, way, &data)).repeat(count);
        let last = record(&message(2, HEALTHY, b"renewal"));
        let mut stream = send_in_background(address, [stalled, last].concat());
        assert!(count_refusals_before(&mut stream, 2, b"renewal") > 0);
        drop(gate);
    }
}

#[test]
fn calls_that_await_a_signal_never_keep_out_the_one_that_raises_it() {
    let (_, server, address) = start();
    let waiting = record(&message(1, AWAITS_SIGNAL, b"held")).repeat(2000);
    let mut stream =
        send_in_background(address, [waiting, record(&message(2, RAISES_SIGNAL, b""))].concat());
    let refused = |it: &Vec<u8>| *it == message(1, ANSWER, LATER);
    let replies: Vec<_> = (0..2001).map(|_| next_message(&mut stream)).collect();
    assert_eq!(replies.iter().filter(|it| **it == message(1, ANSWER, b"held")).count(), 512);
    assert_eq!(replies.into_iter().filter(refused).count(), 2000 - 512);
    assert!(server.counters().iter().all(|counters| counters.parked_calls.get() == 0));
    // A signal that was raised before the call came to wait counts too.
    expect_echo(&mut send(address, &record(&message(3, AWAITS_SIGNAL, b"late"))), 3, b"late");
}

#[test]
fn a_callback_goes_out_and_its_reply_comes_back() {
    let (echo, _server, address) = start();
    let mut stream = send(address, &record(&message(1, INLINE, b"")));
    expect_echo(&mut stream, 1, b"");
    let channel = echo.back_channel.lock().unwrap().take().unwrap();
    assert!(!channel.send(vec![0; 1000]));
    assert!(channel.send(message(7, INLINE, b"recall")));
    assert_eq!(next_message(&mut stream), message(7, INLINE, b"recall"));
    stream.write_all(&record(&message(7, ANSWER, b"done"))).unwrap();
    drop(stream);
    wait_until(|| *echo.closed.lock().unwrap() == [channel.connection()]);
    assert_eq!(*echo.callback_replies.lock().unwrap(), [message(7, ANSWER, b"done")]);
    assert!(!channel.is_open() && !channel.send(message(8, INLINE, b"")));
}

#[test]
fn a_greedy_client_leaves_buffers_for_others_and_is_not_cut_off_while_it_moves() {
    let (_, _server, address) = listening(start_with(1, 16 << 20));
    let large = record(&message(1, INLINE, &[1; MAX_PAYLOAD_BYTES]));
    let mut greedy: Vec<_> = (0..24).map(|_| send(address, &large[..1000])).collect();
    expect_echo(&mut send_from(2, address, &large), 1, &[1; MAX_PAYLOAD_BYTES]);
    // This lasts longer than a silent connection is given while others wait for buffers.
    for step in large[1000..1700].chunks(10) {
        greedy.iter_mut().for_each(|stream| stream.write_all(step).unwrap());
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    std::thread::scope(|scope| {
        for stream in &mut greedy {
            scope.spawn(|| {
                stream.write_all(&large[1700..]).unwrap();
                expect_echo(stream, 1, &[1; MAX_PAYLOAD_BYTES]);
            });
        }
    });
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

#[tokio::test]
async fn our_client_answers_callbacks() {
    let ((echo, _server, address), pool) = (start(), Pool::new(Budget::new(usize::MAX)));
    expect_callbacks_answered(&echo, &Connection::tcp(address, &pool).await.unwrap(), &pool).await;
}
