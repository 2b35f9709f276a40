//! Bare RDMA. The doctor lends a buffer, and the agent writes into it or reads from it, as an NFS
//! server does for a read or a write. As in perftest, the end that posts is the one that measures.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::buffer::{Buffer, Pool};
use wirefs_verbs::{
    Access, Completion, CompletionQueue, Domain, Done, Endpoint, Event, EventChannel, Lent, Offer,
    Piece, QueuePair, Release, Remote, Role, Sizes,
};

use super::{BLOCK_BYTES, Meter, Order, PATIENCE, Streams, block, garbled, pool, together};
use crate::gate::Gate;
use crate::report::Direction;

/// Operations in flight on each queue pair.
pub const DEPTH: u32 = 4;
const SIZES: Sizes = Sizes {
    least_receives: 1,
    receives: 1,
    receive_bytes: 64,
    sends: 1,
    send_bytes: 64,
    send_queue: 8,
};
const RESOLVE_LIMIT: Duration = Duration::from_secs(2);

/// Bytes a second over `streams` queue pairs to an agent.
pub fn measure(
    agent: SocketAddr,
    direction: Direction,
    streams: u32,
    slice: Duration,
) -> io::Result<f64> {
    let pool = pool();
    let (ready, ends) = (std::sync::Barrier::new(streams as usize), vec![(); streams as usize]);
    together(ends, |()| {
        let connected = connect(agent);
        ready.wait();
        let (mut side, buffer) = (connected?, block(&pool));
        let access = [Access::PeerWrites, Access::PeerReads][direction as usize];
        let permit = side.pair.permit(&buffer, 0..BLOCK_BYTES, access)?;
        // The queue pair keeps the buffer until the agent has lost its way in.
        let (_loan, remote) = side.pair.lend(permit, Lent::Sink(buffer));
        let mut order = Order { direction, slice }.encode();
        Encoder::new(&mut order).u32(remote.key).u64(remote.address);
        side.pair.send(&[&order]);
        let answer = side.receive(slice + PATIENCE);
        Ok(Decoder::new(&answer?).u64().map_err(|_| garbled())? as f64)
    })
}

fn connect(agent: SocketAddr) -> io::Result<Side> {
    let channel = EventChannel::new()?;
    let mut endpoint = Endpoint::new(&channel)?;
    endpoint.resolve_address(agent, RESOLVE_LIMIT)?;
    await_event(&channel)?;
    endpoint.resolve_route(RESOLVE_LIMIT)?;
    await_event(&channel)?;
    let mut side = Side::new(endpoint)?;
    side.pair.connect(&[])?;
    await_event(&channel)?;
    Ok(side)
}

pub struct Listener {
    endpoint: wirefs_verbs::Listener,
    channel: Arc<EventChannel>,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let channel = EventChannel::new()?;
        let endpoint = wirefs_verbs::Listener::bind(&channel, address, None)?;
        Ok(Self { endpoint, channel })
    }

    pub fn port(&self) -> u16 {
        self.endpoint.local_address().port()
    }

    /// Serves the far end until `stop` becomes readable.
    pub fn serve(self, gate: &Gate, stop: &impl AsFd) -> io::Result<()> {
        let (streams, pool) = (Streams::default(), pool());
        loop {
            match self.channel.next()? {
                Some((_, Event::Request(endpoint, _)))
                    if !gate.admits(endpoint.peer_address().ip()) =>
                {
                    endpoint.reject();
                }
                Some((_, Event::Request(endpoint, offer))) => {
                    let pool = pool.clone();
                    streams.spawn(move || answer(endpoint, &offer, &pool));
                }
                Some(_) => {}
                None => {
                    let (channel, stop) = (self.channel.as_fd(), stop.as_fd());
                    let mut watched = [&channel, &stop].map(|fd| PollFd::new(fd, PollFlags::IN));
                    rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
                    if !watched[1].revents().is_empty() {
                        return Ok(());
                    }
                }
            }
        }
    }
}

fn answer(mut endpoint: Endpoint, offer: &Offer, pool: &Pool) -> io::Result<()> {
    let channel = EventChannel::new()?;
    endpoint.migrate(&channel)?;
    let mut side = Side::new(endpoint)?;
    side.pair.accept(offer, &[], None)?;
    await_event(&channel)?;

    let message = side.receive(PATIENCE)?;
    let mut decoder = Decoder::new(&message);
    let order = Order::decode(&mut decoder)?;
    let (Ok(key), Ok(address)) = (decoder.u32(), decoder.u64()) else { return Err(garbled()) };
    let rate = side.transfer(order, Remote { key, address }, pool)?;
    side.pair.send(&[&(rate as u64).to_be_bytes()]);
    side.pair.flush()?;
    // The doctor disconnects once it has the answer.
    let _ = await_event(&channel);
    Ok(())
}

struct Side {
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
}

impl Side {
    fn new(endpoint: Endpoint) -> io::Result<Self> {
        let device = endpoint.device()?;
        let completions = CompletionQueue::new(&device, SIZES.completions())?;
        let pair =
            QueuePair::new(endpoint, &Domain::new(&device, Role::Client)?, &completions, SIZES)?;
        Ok(Self { pair, completions })
    }

    /// Posts what is staged, waits for a completion, and returns the buffers that are free again.
    fn turn(&mut self, limit: Duration) -> io::Result<Vec<Buffer>> {
        self.pair.flush()?;
        let (mut room, mut freed) = (<[Completion; 8]>::default(), Vec::new());
        loop {
            self.completions.arm()?;
            let completions = self.completions.poll(&mut room)?;
            for completion in completions.iter_mut() {
                let keep = |(Done::Read(buffer) | Done::Written(buffer))| freed.push(buffer);
                self.pair.complete(completion, keep)?;
            }
            if !completions.is_empty() {
                return Ok(freed);
            }
            await_readable(&self.completions, limit)?;
            self.completions.acknowledge()?;
        }
    }

    fn receive(&mut self, limit: Duration) -> io::Result<Vec<u8>> {
        loop {
            match self.pair.message() {
                Some(message) => return Ok(message.into()),
                None => self.turn(limit)?,
            };
        }
    }

    /// Keeps the queue pair full for the order's time, and returns bytes a second.
    fn transfer(&mut self, order: Order, remote: Remote, pool: &Pool) -> io::Result<f64> {
        let piece = [Piece { offset: 0, length: BLOCK_BYTES as u32, remote }];
        let access = [Access::WriteFrom, Access::ReadInto][order.direction as usize];
        let mut free: Vec<Buffer> = (0..DEPTH).map(|_| block(pool)).collect();
        let (mut meter, mut in_flight) = (Meter::start(order.slice), 0);
        loop {
            while let Some(buffer) = free.pop() {
                match self.pair.register(&buffer, 0..BLOCK_BYTES, access) {
                    Ok(key) if order.direction == Direction::Read => {
                        self.pair.write(buffer, key, piece, Release::Promptly);
                    }
                    Ok(key) => self.pair.read(buffer, key, piece),
                    // Under a small memlock limit, go on at the depth that fits.
                    Err(wirefs_verbs::Error::Memlock) if in_flight > 0 => continue,
                    Err(error) => return Err(error.into()),
                }
                in_flight += 1;
            }
            free = self.turn(PATIENCE)?;
            in_flight -= free.len();
            if let Some(rate) = meter.add(free.len() * BLOCK_BYTES) {
                return Ok(rate);
            }
        }
    }
}

/// Waits for the next step in the life of a connection.
fn await_event(channel: &Arc<EventChannel>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match channel.next()? {
            Some((_, Event::Closed(error))) => return Err(error),
            Some(_) => return Ok(()),
            None => await_readable(channel, PATIENCE.saturating_sub(start.elapsed()))?,
        }
    }
}

fn await_readable(descriptor: &impl AsFd, limit: Duration) -> io::Result<()> {
    let limit = Timespec::try_from(limit).map_err(io::Error::other)?;
    let mut watched = [PollFd::new(descriptor, PollFlags::IN)];
    match rustix::io::retry_on_intr(|| poll(&mut watched, Some(&limit)))? {
        0 => Err(io::ErrorKind::TimedOut.into()),
        _ => Ok(()),
    }
}
