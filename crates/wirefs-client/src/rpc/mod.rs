//! Calls that outlive connections: each goes out on any live link, and again if that link is lost.

mod backoff;
mod caller;
mod link;
mod security;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use wirefs_proto::rpc::NFS_PROGRAM;
use wirefs_proto::xdr::Encode;
use wirefs_proto::{nfs3, nfs4};
use wirefs_sys::buffer::Buffer;
use wirefs_sys::sync::LocalMutex;
use wirefs_transport::client::{Connection, Data, Lost, Request, Response, Sink};

pub(crate) use backoff::Backoff;
pub(crate) use caller::{Caller, Procedure, Reply, random};
pub(crate) use link::Endpoint;
use link::Link;

use crate::{Error, Result, buffer};

/// Holds a reply with a handle and attributes, and fits RDMA's smallest inline size.
pub(crate) const SMALL_REPLY_BYTES: usize = 960;
/// How long a resent NFSv3 call first waits. A server drops the copy of a call that it is still
/// running, and the answer to the original goes to the lost connection.
const FIRST_RESEND_WAIT: Duration = Duration::from_secs(3);

/// A link's turn lasts for this much data, so that small calls share their system calls and
/// interrupts, and large ones still spread over every link.
const TURN_BYTES: usize = 256 << 10;
/// What the smallest call counts as. A longer run of them would leave the server's cores idle.
const LEAST_CALL_BYTES: usize = TURN_BYTES / 8;

/// What a call carries besides its arguments. It lasts through every attempt.
pub(crate) struct Call {
    /// Follows the arguments, which end with its length.
    data: Option<(Arc<Buffer>, Range<usize>)>,
    sink: Option<Buffer>,
    sink_bytes: usize,
    reply_bytes: usize,
    /// An earlier attempt may have run.
    pub resent: bool,
}

impl Call {
    pub fn new() -> Self {
        Self {
            data: None,
            sink: None,
            sink_bytes: 0,
            reply_bytes: SMALL_REPLY_BYTES,
            resent: false,
        }
    }

    /// A call whose reply may hold `bytes` more than a small one.
    pub fn expecting(bytes: usize) -> Self {
        Self { reply_bytes: SMALL_REPLY_BYTES + bytes, ..Self::new() }
    }

    pub fn sending(buffer: &Arc<Buffer>, range: Range<usize>) -> Self {
        Self { data: Some((buffer.clone(), range)), ..Self::new() }
    }

    pub fn receiving(sink: Buffer) -> Self {
        Self { sink_bytes: sink.len(), sink: Some(sink), ..Self::new() }
    }

    fn share_of_turn(&self) -> usize {
        let data_bytes = self.data.as_ref().map_or(self.sink_bytes, |(_, range)| range.len());
        data_bytes.clamp(LEAST_CALL_BYTES, TURN_BYTES)
    }

    /// The data of a reply that claims to hold `length` bytes.
    pub fn received(self, length: u32) -> Result<Buffer> {
        self.sink.filter(|sink| sink.len() == length as usize).ok_or_else(Error::malformed)
    }
}

/// The connections to one server.
pub(crate) struct Rpc {
    shared: Arc<Shared>,
    /// In bytes: see [`TURN_BYTES`].
    turn: AtomicUsize,
    usable: AtomicUsize,
    is_expendable: bool,
    _keepers: JoinSet<()>,
}

struct Shared {
    caller: Caller,
    links: Vec<Link>,
    /// A link has come up, or the server has been given up.
    changed: Notify,
    reconnections: AtomicU64,
    /// When the server was last known to answer.
    heard_at: LocalMutex<Instant>,
    /// Why calls fail at once, until a link comes up again.
    given_up: LocalMutex<Option<Error>>,
}

impl Rpc {
    /// Makes `count` connections, in turn to each endpoint. `first` leads to the first one.
    pub async fn connect(
        caller: Caller,
        first: Connection,
        endpoints: &[Endpoint],
        count: usize,
    ) -> Result<Self> {
        let endpoints = || endpoints.iter().cycle().take(count);
        let others = endpoints().skip(1).map(|endpoint| endpoint.connect(&caller));
        let connections = std::iter::once(first).chain(try_join_all(others).await?);
        let shared = Arc::new(Shared {
            links: endpoints().zip(connections).map(|(to, up)| Link::new(*to, up)).collect(),
            caller,
            changed: Notify::new(),
            reconnections: AtomicU64::new(0),
            heard_at: LocalMutex::new(Instant::now()),
            given_up: LocalMutex::new(None),
        });
        let keepers = (0..count).map(|index| link::keep(shared.clone(), index)).collect();
        Ok(Self {
            shared,
            turn: 0.into(),
            usable: 1.into(),
            is_expendable: false,
            _keepers: keepers,
        })
    }

    /// Calls then fail as soon as no connection is up, since another server can take them.
    pub fn expendable(self) -> Self {
        Self { is_expendable: true, ..self }
    }

    /// The first that it connects to.
    pub fn endpoint(&self) -> Endpoint {
        self.shared.links[0].endpoint
    }

    pub fn live_connection(&self) -> Option<Connection> {
        self.links().iter().find_map(Link::live)
    }

    /// Counts as a reconnection, for what may be lost though no connection of ours was.
    pub fn note_possible_restart(&self) {
        self.shared.reconnections.fetch_add(1, Release);
    }

    pub fn caller(&self) -> &Caller {
        &self.shared.caller
    }

    /// Counts up before any reply from a restarted server can arrive.
    pub fn reconnections(&self) -> u64 {
        self.shared.reconnections.load(Acquire)
    }

    /// Sends one call, under one XID, until it is answered or the server is given up.
    pub async fn call(
        &self,
        procedure: Procedure,
        arguments: &(impl Encode + Sync),
        call: &mut Call,
    ) -> Result<Reply> {
        let xid = self.caller().next_xid();
        let mut losses: Option<Losses> = None;
        loop {
            let (link, connection) = match self.live_link(call.share_of_turn()) {
                Some(live) => live,
                None => Box::pin(self.await_link()).await?,
            };
            let head = self.caller().encode(xid, procedure, arguments);
            let answer = connection.call(self.request(head, procedure, call));
            let outcome = match &mut losses {
                Some(losses) if procedure.version == nfs3::VERSION => {
                    Box::pin(losses.await_resent(answer, &connection)).await
                }
                _ => answer.await,
            };
            match outcome {
                Ok(Response { head, data }) => {
                    link.heard.store(true, Relaxed);
                    call.sink = data;
                    return Reply::new(head);
                }
                Err(Lost { cause, sink }) => {
                    (call.sink, call.resent) = (sink, true);
                    link.lost.notify_one();
                    let losses = losses.get_or_insert_with(Losses::new);
                    if losses.since.elapsed() > self.caller().timeout * 2 {
                        return Err(Error::from_io(&cause).reworded(|cause| {
                            format!("every connection that carried the call was lost: {cause}")
                        }));
                    }
                }
            }
        }
    }

    /// Sends a call once to each address, to check that they all lead to one server.
    pub async fn call_every_address(
        &self,
        procedure: Procedure,
        arguments: &(impl Encode + Sync),
    ) -> Result<Vec<Reply>> {
        let (links, mut replies) = (&self.shared.links, Vec::new());
        let repeats = |link: &Link| link.endpoint.address == links[0].endpoint.address;
        for link in links.iter().take(1).chain(links[1..].iter().take_while(|link| !repeats(link)))
        {
            let connection = link.connection.load_full();
            replies.push(self.caller().call_once(&connection, procedure, arguments).await?);
        }
        Ok(replies)
    }

    fn request(&self, head: Vec<u8>, procedure: Procedure, call: &mut Call) -> Request {
        let data = call.data.clone();
        let data = data.map(|(buffer, range)| Data { position: head.len(), buffer, range });
        let sink = (call.sink_bytes > 0).then(|| {
            let fresh = || buffer::take(&self.caller().pool, call.sink_bytes);
            let mut buffer = call.sink.take().unwrap_or_else(fresh);
            buffer.set_len(call.sink_bytes);
            let is_v3 = procedure.version == nfs3::VERSION;
            Sink { buffer, locate: if is_v3 { locate_v3 } else { locate_v4 } }
        });
        Request { head, data, sink, most_reply_bytes: call.reply_bytes }
    }

    /// Lets calls use every link, once all are known to lead to one server.
    pub fn use_every_link(&self) {
        self.usable.store(self.shared.links.len(), Relaxed);
    }

    fn links(&self) -> &[Link] {
        &self.shared.links[..self.usable.load(Relaxed)]
    }

    fn live_link(&self, share_of_turn: usize) -> Option<(&Link, Connection)> {
        let links = self.links();
        // A link that is down gives up the rest of its turn.
        let shares = std::iter::once(share_of_turn).chain(std::iter::repeat(TURN_BYTES));
        shares.take(links.len() + 1).find_map(|share| {
            let link = &links[self.turn.fetch_add(share, Relaxed) / TURN_BYTES % links.len()];
            Some((link, link.live()?))
        })
    }

    async fn await_link(&self) -> Result<(&Link, Connection)> {
        let shared = &*self.shared;
        loop {
            let changed = shared.changed.notified();
            if let Some(live) = self.links().iter().find_map(|link| Some((link, link.live()?))) {
                return Ok(live);
            }
            if let Some(error) = shared.given_up.lock().clone() {
                return Err(error);
            }
            if self.is_expendable {
                let message = format!("lost every connection to {}", self.endpoint().address);
                return Err(Error::new(std::io::ErrorKind::NotConnected, message));
            }
            changed.await;
        }
    }
}

/// The history of a call that has lost a connection.
struct Losses {
    since: Instant,
    wait: Duration,
}

impl Losses {
    fn new() -> Self {
        Self { since: Instant::now(), wait: FIRST_RESEND_WAIT }
    }

    async fn await_resent<T>(&mut self, answer: impl Future<Output = T>, on: &Connection) -> T {
        let mut answer = std::pin::pin!(answer);
        if let Ok(outcome) = timeout(self.wait, &mut answer).await {
            return outcome;
        }
        self.wait *= 2;
        // An XID may be in flight only once on a connection.
        on.close();
        answer.await
    }
}

impl Procedure {
    pub const fn nfs(version: u32, number: u32) -> Self {
        Self { program: NFS_PROGRAM, version, number }
    }

    /// Any NFS server answers this, if only to say that it lacks the version.
    pub const PING: Self = Self::nfs(nfs4::VERSION, 0);
}

fn locate_v3(reply: &[u8]) -> Option<usize> {
    let start = caller::results_start(reply).ok()?;
    Some(start + nfs3::read_data(&reply[start..])?.start)
}

fn locate_v4(reply: &[u8]) -> Option<usize> {
    let start = caller::results_start(reply).ok()?;
    Some(start + nfs4::read_data(&reply[start..])?.start)
}
