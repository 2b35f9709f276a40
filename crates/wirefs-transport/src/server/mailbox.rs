//! What other threads and tasks leave for a connection: late replies, and calls to the client.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use wirefs_sys::sync::LocalMutex;

use super::reply::Reply;
use crate::{Transport, TransportSecurity};

/// Callbacks that one connection has yet to send.
const QUEUED_CALLBACKS_LIMIT: usize = 256;
/// What fits in one Send at the least inline threshold, after its header (RFC 8167 §4.2).
const CALLBACK_BYTES_LIMIT: usize = 1024 - 28;

/// The far end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// IPv4 peers appear as IPv4, also on a socket that takes both families.
    pub address: SocketAddr,
    pub transport: Transport,
    pub security: TransportSecurity,
    /// The server's port that it reached.
    pub local_port: u16,
    /// The server's address that it reached, over TCP.
    pub local_address: Option<std::net::IpAddr>,
    /// Never the same for two connections of one server process.
    pub connection: u64,
}

/// A suspended call's tag and its reply. No reply means that the connection must close.
pub(super) type Finished = (usize, Option<Reply>);

/// A transport on which a worker can send a reply itself, which spares the loop a wake-up.
pub(crate) trait Outlet: Send + Sync {
    /// Never waits.
    fn send(&self, reply: Reply) -> Sent;
}

#[expect(clippy::large_enum_variant, reason = "a box would cost a reply an allocation")]
pub(crate) enum Sent {
    Wholly,
    /// The connection's task has to send the rest.
    InPart,
    No(Reply),
}

/// How a suspended call weighs on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Long,
    Brief,
    /// It waits for a signal.
    Passive,
}

/// A connection's suspended calls, by [`Kind`].
#[derive(Default)]
pub(super) struct Backlog {
    calls: [AtomicUsize; 3],
    bytes: [AtomicUsize; 3],
}

impl Backlog {
    #[inline]
    pub fn calls(&self, kind: Kind) -> usize {
        self.calls[kind as usize].load(SeqCst)
    }

    #[inline]
    pub fn bytes(&self, kind: Kind) -> usize {
        self.bytes[kind as usize].load(SeqCst)
    }

    /// Those that will end without any word from a client.
    #[inline]
    pub fn active_calls(&self) -> usize {
        self.calls(Kind::Long) + self.calls(Kind::Brief)
    }

    pub fn add(&self, kind: Kind, bytes: usize) {
        self.calls[kind as usize].fetch_add(1, SeqCst);
        self.bytes[kind as usize].fetch_add(bytes, SeqCst);
    }

    pub fn remove(&self, kind: Kind, bytes: usize) {
        self.bytes[kind as usize].fetch_sub(bytes, SeqCst);
        self.calls[kind as usize].fetch_sub(1, SeqCst);
    }
}

#[derive(Default)]
struct Mail {
    finished: VecDeque<Finished>,
    callbacks: VecDeque<Vec<u8>>,
    task: Option<Waker>,
}

pub(super) struct Mailbox {
    pub peer: Peer,
    pub backlog: Backlog,
    /// How many calls may be suspended at once.
    pub call_limit: usize,
    pub outlet: OnceLock<Weak<dyn Outlet>>,
    pub is_closed: AtomicBool,
    /// Whether the task waits for calls to end, and so must hear also of those that a worker sent.
    pub awaits_backlog: AtomicBool,
    mail: LocalMutex<Mail>,
}

impl Mailbox {
    pub fn put(&self, finished: Finished) {
        self.mail.lock().finished.push_back(finished);
    }

    pub fn has_finished(&self) -> bool {
        !self.mail.lock().finished.is_empty()
    }

    /// Moves finished calls to `empty`, and has `waker` woken for what comes next. Returns whether
    /// callbacks wait.
    pub fn collect(&self, empty: &mut VecDeque<Finished>, waker: &Waker) -> bool {
        let mut mail = self.mail.lock();
        std::mem::swap(&mut mail.finished, empty);
        if !mail.task.as_ref().is_some_and(|known| known.will_wake(waker)) {
            mail.task = Some(waker.clone());
        }
        !mail.callbacks.is_empty()
    }

    pub fn wake(&self) {
        let task = self.mail.lock().task.take();
        task.into_iter().for_each(Waker::wake);
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        let mail = std::mem::take(&mut *self.mail.lock());
        drop(mail);
    }
}

/// The way to call a client on one of its connections (RFC 8881 §2.10.3.1, RFC 8167).
#[derive(Clone)]
pub struct BackChannel(pub(super) Arc<Mailbox>);

impl BackChannel {
    pub(super) fn new(peer: Peer, call_limit: usize) -> Self {
        let (backlog, outlet, is_closed, awaits_backlog, mail) = Default::default();
        let mailbox =
            Mailbox { peer, backlog, call_limit, outlet, is_closed, awaits_backlog, mail };
        Self(Arc::new(mailbox))
    }

    /// One with no connection, for a test to read with [`take_queued`](Self::take_queued).
    pub fn detached(peer: Peer) -> Self {
        Self::new(peer, 0)
    }

    /// Queues an RPC call, from its XID on. Any thread may do this. False if the connection has
    /// ended, 256 calls wait already, or this one is longer than 996 bytes.
    pub fn send(&self, rpc_message: Vec<u8>) -> bool {
        let mut mail = self.0.mail.lock();
        let is_taken = self.is_open()
            && mail.callbacks.len() < QUEUED_CALLBACKS_LIMIT
            && rpc_message.len() <= CALLBACK_BYTES_LIMIT;
        mail.callbacks.extend(is_taken.then_some(rpc_message));
        drop(mail);
        self.0.wake();
        is_taken
    }

    /// Takes out the oldest call that has not been sent.
    pub fn take_queued(&self) -> Option<Vec<u8>> {
        self.0.mail.lock().callbacks.pop_front()
    }

    pub fn is_open(&self) -> bool {
        !self.0.is_closed.load(SeqCst)
    }

    pub fn connection(&self) -> u64 {
        self.0.peer.connection
    }

    pub fn peer(&self) -> &Peer {
        &self.0.peer
    }
}

impl fmt::Debug for BackChannel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("BackChannel").field(self.peer()).finish()
    }
}
