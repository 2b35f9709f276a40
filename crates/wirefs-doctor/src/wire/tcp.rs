//! Bare TCP. As in iperf3, the end that receives is the one that measures.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_linger;
use wirefs_proto::xdr::Decoder;
use wirefs_sys::buffer::Pool;

use super::{Meter, Order, PATIENCE, Streams, block, pool, together};
use crate::gate::Gate;
use crate::report::Direction;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Bytes a second over `streams` connections to an agent.
pub fn measure(
    agent: SocketAddr,
    direction: Direction,
    streams: u32,
    slice: Duration,
) -> io::Result<f64> {
    let pool = pool();
    let connect = |_| Ok((TcpStream::connect_timeout(&agent, PATIENCE)?, block(&pool)));
    let ends = (0..streams).map(connect).collect::<io::Result<_>>()?;
    together(ends, |(mut stream, mut buffer)| {
        prepare(&stream, slice)?;
        // A reset drops what is still queued, which would slow the next measurement.
        set_socket_linger(&stream, Some(Duration::ZERO))?;
        stream.write_all(&Order { direction, slice }.encode())?;
        if direction == Direction::Read {
            return receive(&stream, &mut buffer, slice);
        }
        std::thread::scope(|scope| {
            scope.spawn(|| send(&stream, &buffer, slice));
            let mut rate = [0; 8];
            let answered = (&stream).read_exact(&mut rate);
            let _ = stream.shutdown(Shutdown::Both);
            answered.map(|()| u64::from_be_bytes(rate) as f64)
        })
    })
}

/// The same load through sockets that touch no network: what this host's cores can move.
pub fn measure_within_host(streams: u32, slice: Duration) -> io::Result<f64> {
    let pool = pool();
    let pair = |_| Ok((UnixStream::pair()?, block(&pool), block(&pool)));
    let ends = (0..streams).map(pair).collect::<io::Result<_>>()?;
    together(ends, |((near, far), mut sink, source)| {
        std::thread::scope(|scope| {
            scope.spawn(move || send(far, &source, slice));
            receive(near, &mut sink, slice)
        })
    })
}

/// Serves the far end until the listener is shut down.
pub fn serve(listener: &TcpListener, gate: &Arc<Gate>) {
    let (streams, pool) = (Streams::default(), pool());
    loop {
        match listener.accept() {
            Ok((stream, peer)) if gate.admits(peer.ip()) => {
                let pool = pool.clone();
                streams.spawn(move || answer(&stream, &pool));
            }
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => std::thread::sleep(ACCEPT_RETRY),
        }
    }
}

fn answer(mut stream: &TcpStream, pool: &Pool) -> io::Result<()> {
    prepare(stream, Duration::ZERO)?;
    let mut order = [0; Order::BYTES];
    stream.read_exact(&mut order)?;
    let Order { direction, slice } = Order::decode(&mut Decoder::new(&order))?;
    let mut buffer = block(pool);
    if direction == Direction::Read {
        return send(stream, &buffer, slice);
    }
    let rate = receive(stream, &mut buffer, slice)?;
    stream.write_all(&(rate as u64).to_be_bytes())?;
    // Closing with data unread would reset the connection, and could lose the answer.
    let answered = Instant::now();
    while answered.elapsed() < PATIENCE && stream.read(&mut buffer)? > 0 {}
    Ok(())
}

fn prepare(stream: &TcpStream, slice: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE + slice))?;
    stream.set_write_timeout(Some(PATIENCE))
}

/// Sends until the receiver has had enough.
fn send(mut stream: impl Write, buffer: &[u8], slice: Duration) -> io::Result<()> {
    let start = Instant::now();
    while start.elapsed() < slice + PATIENCE && stream.write(buffer)? > 0 {}
    Ok(())
}

fn receive(mut stream: impl Read, buffer: &mut [u8], slice: Duration) -> io::Result<f64> {
    let mut meter = Meter::start(slice);
    loop {
        match stream.read(buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => {
                if let Some(rate) = meter.add(bytes) {
                    return Ok(rate);
                }
            }
        }
    }
}
