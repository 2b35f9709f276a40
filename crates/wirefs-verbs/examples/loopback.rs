//! Connects to itself at an address of a local RDMA device, and checks Send, Write and Read with
//! queues far smaller than the work: `loopback 198.51.100.10`.

use std::error::Error;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wirefs_sys::buffer::{Budget, Buffer, Pool};
use wirefs_verbs::{
    Access, Completion, CompletionQueue, Domain, Done, Endpoint, Event, EventChannel, Lent, Piece,
    QueuePair, Release, Remote, Sizes,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SIZES: Sizes =
    Sizes { receives: 2, receive_bytes: 1024, sends: 1, send_bytes: 1024, send_queue: 3 };
const PATIENCE: Duration = Duration::from_secs(40);
const BYTES: usize = 1 << 20;
const TRAFFIC_CLASS: u8 = 104;

fn sleep_on(descriptor: &impl AsFd) -> Result<()> {
    let limit = Timespec::try_from(PATIENCE)?;
    let ready = poll(&mut [PollFd::new(descriptor, PollFlags::IN)], Some(&limit))?;
    if ready == 0 { Err("nothing happened".into()) } else { Ok(()) }
}

fn next_event(channel: &Arc<EventChannel>) -> Result<Event> {
    loop {
        match channel.next()? {
            Some((_, Event::Closed(error))) => return Err(error.into()),
            Some((_, event)) => return Ok(event),
            None => sleep_on(channel)?,
        }
    }
}

struct Side {
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
    done: Vec<Done>,
}

impl Side {
    fn new(endpoint: Endpoint) -> Result<Self> {
        let device = endpoint.device()?;
        let completions = CompletionQueue::new(&device, SIZES.completions())?;
        let pair = QueuePair::new(endpoint, &Domain::new(&device)?, &completions, SIZES)?;
        Ok(Self { pair, completions, done: Vec::new() })
    }

    fn run_until(&mut self, reached: impl Fn(&Self) -> bool) -> Result<()> {
        let mut room: [Completion; 8] = Default::default();
        while self.pair.flush().map(|()| !reached(self))? {
            self.completions.arm()?;
            let completions = self.completions.poll(&mut room)?;
            if completions.is_empty() {
                sleep_on(&self.completions)?;
                self.completions.acknowledge()?;
            }
            for completion in completions {
                self.pair.complete(completion, |done| self.done.push(done))?;
            }
        }
        Ok(())
    }
}

/// Returns the client and the server.
fn connect(address: SocketAddr) -> Result<(Side, Side)> {
    let (active, passive) = (EventChannel::new()?, EventChannel::new()?);
    let (mut caller, mut listener) = (Endpoint::new(&active)?, Endpoint::new(&passive)?);
    listener.listen(address)?;
    caller.resolve_address(listener.local_address(), PATIENCE)?;
    next_event(&active)?;
    caller.resolve_route(PATIENCE)?;
    next_event(&active)?;
    let mut client = Side::new(caller)?;
    client.pair.connect(b"hello")?;
    let Event::Request(callee, offer) = next_event(&passive)? else {
        return Err("no request".into());
    };
    assert!(offer.private_data.starts_with(b"hello"));
    let mut server = Side::new(callee)?;
    server.pair.accept(&offer, b"welcome", Some(TRAFFIC_CLASS))?;
    next_event(&active)?;
    next_event(&passive)?;
    Ok((client, server))
}

fn pieces(start: Remote) -> impl Iterator<Item = Piece> {
    (0..BYTES).step_by(BYTES / 16).map(move |offset| {
        let remote = Remote { address: start.address + offset as u64, ..start };
        Piece { offset, length: BYTES as u32 / 16, remote }
    })
}

fn main() -> Result<()> {
    let address = std::env::args().nth(1).ok_or("usage: loopback ADDRESS")?.parse()?;
    let (mut client, mut server) = connect(SocketAddr::new(address, 0))?;
    assert_eq!(server.pair.traffic_class()?, TRAFFIC_CLASS);
    let pool = Pool::new(Budget::new(usize::MAX));
    let register = |side: &Side, buffer: &Buffer, access| {
        side.pair.domain().register(buffer, 0..BYTES, access)
    };

    let (mut source, sink) = (pool.take_anyway(BYTES), pool.take_anyway(BYTES));
    source.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
    let source = Arc::new(source);
    let readable = register(&client, &source, Access::PeerReads)?;
    let readable = readable.lend(Lent::Source(source.clone()), 0);
    let writable = register(&client, &sink, Access::PeerWrites)?.lend(Lent::Sink(sink), 0);

    let buffer = pool.take_anyway(BYTES);
    let registration = register(&server, &buffer, Access::ReadInto)?;
    server.pair.read(buffer, registration, pieces(readable.remote()));
    server.run_until(|side| !side.done.is_empty())?;
    let Some(Done::Read(buffer)) = server.done.pop() else { return Err("no Read ended".into()) };

    let registration = register(&server, &buffer, Access::WriteFrom)?;
    server.pair.write(buffer, registration, pieces(writable.remote()), Release::Lazily);
    server.pair.send(&[b"all ", b"there"]);
    server.run_until(|side| side.pair.can_send())?;
    client.run_until(|side| side.pair.message().is_some())?;
    assert_eq!(client.pair.message(), Some(&b"all there"[..]));
    assert!(**writable.end().buffer() == **source);

    server.pair.ping();
    server.pair.send(&[b"still there"]);
    server.run_until(|side| side.pair.can_send())?;
    drop(client);
    server.pair.ping();
    let Err(error) = server.run_until(|_| false) else { unreachable!() };
    assert!(matches!(error.downcast_ref(), Some(wirefs_verbs::Error::Failed(_))), "{error}");
    println!("Send, Write and Read work, and a dead peer gives \"{error}\"");
    Ok(())
}
