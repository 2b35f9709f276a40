//! One data server: reaching it, its session, and leaving it alone once it has failed.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::future::{BoxFuture, FutureExt, Shared};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout_at};
use wirefs_proto::nfs4::{DataAddress, Operation, exchange_flags};
use wirefs_sys::sync::LocalMutex;
use wirefs_transport::client::Connection;

use crate::reach::prefer;
use crate::rpc::{Call, Endpoint, Rpc};
use crate::url::MAX_CONNECTIONS;
use crate::v4::compound::{Results, needs_new_session};
use crate::v4::session::{Introduction, Session};
use crate::{Error, Result, Transport};

/// How long a data server that has failed is left alone.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// A silent data server is given up after five twelfths of this. By then it must have fenced
/// itself, or a WRITE that it still holds could land on top of later ones.
const LEAST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long further rails may take once one has answered.
const RAIL_GRACE: Duration = Duration::from_millis(500);

/// The client as its metadata server knows it. Data servers must be told the same (§13.1).
pub(super) struct Identity {
    pub rpc: Arc<Rpc>,
    pub session: Arc<Session>,
    pub owner: Vec<u8>,
    /// The transport that the URL insists on.
    pub transport: Option<Transport>,
    pub connections: usize,
    /// For each server and client ID, the sequence id of the next CREATE_SESSION. Two lists of
    /// addresses may lead to one server, which would take a repeated id for a retry.
    pub next_session: tokio::sync::Mutex<HashMap<(Vec<u8>, u64), u32>>,
}

/// A session with a data server. It is never recovered, since what it has not committed is in doubt.
pub(super) struct DataSession {
    rpc: Arc<Rpc>,
    pub session: Arc<Session>,
    /// The metadata server is its own data server, and this is its session.
    is_borrowed: bool,
}

pub(super) struct DataServer {
    identity: Arc<Identity>,
    pub addresses: Vec<DataAddress>,
    session: ArcSwapOption<DataSession>,
    /// Calls wait for the first attempt to connect, and for no later one.
    attempt: LocalMutex<Attempt>,
}

enum Attempt {
    NotYet,
    First(Shared<BoxFuture<'static, ()>>),
    Later,
    Failed(Instant),
}

impl DataServer {
    pub fn new(identity: Arc<Identity>, addresses: Vec<DataAddress>) -> Self {
        let attempt = LocalMutex::new(Attempt::NotYet);
        Self { identity, addresses, session: ArcSwapOption::empty(), attempt }
    }

    /// `None` while it cannot be used.
    pub async fn session(self: &Arc<Self>) -> Option<Arc<DataSession>> {
        if let Some(session) = self.session.load_full() {
            return Some(session);
        }
        if let Some(first) = self.start_attempt() {
            first.await;
        }
        self.session.load_full()
    }

    fn start_attempt(self: &Arc<Self>) -> Option<Shared<BoxFuture<'static, ()>>> {
        let mut attempt = self.attempt.lock();
        match *attempt {
            Attempt::NotYet => {
                let task = tokio::spawn(self.clone().connect());
                *attempt = Attempt::First(task.map(drop).boxed().shared());
            }
            Attempt::Failed(at) if at.elapsed() >= RETRY_PAUSE => {
                tokio::spawn(self.clone().connect());
                *attempt = Attempt::Later;
            }
            _ => {}
        }
        if let Attempt::First(first) = &*attempt { Some(first.clone()) } else { None }
    }

    async fn connect(self: Arc<Self>) {
        match self.identity.connect(&self.addresses).await {
            Ok(session) => self.session.store(Some(Arc::new(session))),
            Err(error) => {
                tracing::debug!("cannot use a data server: {error}");
                *self.attempt.lock() = Attempt::Failed(Instant::now());
            }
        }
    }

    /// Gives `session` up if it is lost. An error about the file or its layout does not count.
    pub async fn run(
        &self,
        session: &Arc<DataSession>,
        operations: &[Operation<'_>],
        call: &mut Call,
    ) -> Result<Results> {
        let outcome = session.session.run(&session.rpc, operations, call).await;
        if let Err(error) = &outcome
            && error.status().is_none_or(needs_new_session)
        {
            // Reads must not trust what it had yet to commit.
            self.identity.rpc.note_possible_restart();
            let current = self.session.compare_and_swap(session, None);
            if current.as_ref().is_some_and(|current| Arc::ptr_eq(current, session)) {
                tracing::debug!("giving up a data server for now: {error}");
                *self.attempt.lock() = Attempt::Failed(Instant::now());
            }
        }
        outcome
    }

    /// Each data server has a lease of its own, as long as the metadata server's (§13.1.1).
    pub async fn renew(&self) {
        if let Some(session) = self.session.load_full() {
            let _ = self.run(&session, &[], &mut Call::new()).await;
        }
    }

    pub async fn end(&self) {
        if let Some(ended) = self.session.swap(None).filter(|it| !it.is_borrowed) {
            let _ = ended.rpc.caller().promptly(ended.session.destroy(&ended.rpc)).await;
        }
    }
}

impl Identity {
    async fn connect(&self, addresses: &[DataAddress]) -> Result<DataSession> {
        let (rails, first) = match self.transport {
            Some(transport) => self.reach(addresses, transport).await?,
            None => {
                let over = |transport| self.reach(addresses, transport);
                prefer(over(Transport::Rdma), over(Transport::Tcp)).await?
            }
        };
        let (mut caller, count) = (self.rpc.caller().clone(), self.connections.max(rails.len()));
        caller.timeout = caller.timeout.max(LEAST_TIMEOUT);
        let rpc = Arc::new(Rpc::connect(caller.clone(), first, &rails, count).await?.expendable());
        let session = caller.promptly(self.open_session(rpc)).await?;
        // A device may list the addresses of replicas, which share no session (§13.5).
        if rails.len() == 1 || session.session.is_one_server(&session.rpc, &self.owner).await? {
            session.rpc.use_every_link();
        }
        let Endpoint { address, transport, .. } = rails[0];
        tracing::debug!("reached the data server {address} over {transport}");
        Ok(session)
    }

    /// The addresses that answer over `transport`, and a connection to the first.
    async fn reach(
        &self,
        addresses: &[DataAddress],
        transport: Transport,
    ) -> Result<(Vec<Endpoint>, Connection)> {
        let fitting = addresses.iter().filter(|it| it.is_rdma == (transport == Transport::Rdma));
        let greet = |it: &DataAddress| {
            let endpoint = Endpoint { address: it.socket, transport, ..self.rpc.endpoint() };
            async move { Ok((endpoint, endpoint.connect(self.rpc.caller()).await?)) }
        };
        let mut tries: FuturesUnordered<_> = fitting.take(MAX_CONNECTIONS).map(greet).collect();
        let mut failure = Error::new(ErrorKind::Unsupported, format!("no address for {transport}"));
        let (endpoint, connection) = loop {
            match tries.next().await {
                Some(Ok(reached)) => break reached,
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            }
        };
        let (mut rails, deadline) = (vec![endpoint], Instant::now() + RAIL_GRACE);
        while let Ok(Some(rail)) = timeout_at(deadline, tries.next()).await {
            rails.extend(rail.map(|(endpoint, _)| endpoint));
        }
        Ok((rails, connection))
    }

    async fn open_session(&self, rpc: Arc<Rpc>) -> Result<DataSession> {
        let known = &self.session.introduction;
        let mut next_session = self.next_session.lock().await;
        let role = exchange_flags::USE_PNFS_DS;
        let mut met =
            Introduction::make(&rpc, known.minor_version, &self.owner, known.verifier, role)
                .await?;
        if met.flags & role == 0 {
            return Err(Error::new(ErrorKind::Unsupported, "it says that it is no data server"));
        }
        if (met.client_id, &met.major_id) == (known.client_id, &known.major_id) {
            // Only an equal minor id lets this connection carry that session (§2.10.5).
            let rpc = if met.minor_id == known.minor_id { rpc } else { self.rpc.clone() };
            return Ok(DataSession { rpc, session: self.session.clone(), is_borrowed: true });
        }
        let key = (met.major_id.clone(), met.client_id);
        if let Some(next) = next_session.get(&key).filter(|_| met.is_confirmed()) {
            met.sequence_id = *next;
        }
        let next = met.sequence_id.wrapping_add(1);
        let session = Session::open(&rpc, met).await?;
        next_session.insert(key, next);
        drop(next_session);
        session.finish_reclaims(&rpc).await?;
        Ok(DataSession { rpc, session: Arc::new(session), is_borrowed: false })
    }
}
