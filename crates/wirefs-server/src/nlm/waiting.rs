//! A blocked lock: it is taken for its owner once it is free, and the owner is told by GRANTED.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use wirefs_proto::nlm::{self, Answer, Procedure, Status, TestArgs};
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_store::{Context, FileId, Handle, Identity, Options};
use wirefs_sys::Patience;

use super::holdings::{Agent, Obstacle, Visit, Waiter};
use super::hosts::Host;
use super::outgoing::{Failure, Route};
use super::service::{Nlm, warn_of_locks};
use crate::chores::Disk;
use crate::rpc_call::results;

/// A local program does not say when it lets go.
const POLL: Duration = Duration::from_millis(100);
const CALLBACK_GAP: Duration = Duration::from_secs(5);
/// Linux asks again every 30 s, so a client that cannot be called still gets its lock.
const UNTOLD_LIMIT: Duration = Duration::from_secs(40);
/// Where a client on this host has its lockd, since version 4 leads to us.
const OLDER_VERSION: u32 = 3;

/// What it takes to lock a file as the caller, long after the call.
pub struct Blocked {
    pub nlm: Arc<Nlm>,
    pub host: Arc<Host>,
    pub file: (FileId, Handle),
    pub agent: Arc<Agent>,
    pub identity: Identity,
    pub options: Options,
    /// The arguments of GRANTED.
    pub callback: Vec<u8>,
}

enum Attempt {
    Granted,
    /// The agent is woken when it is worth another.
    Queued,
    Unwatched,
    Over,
}

pub fn callback_for(arguments: &TestArgs<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).put(arguments);
    bytes
}

impl Blocked {
    pub async fn run(self: Arc<Self>) {
        loop {
            match self.off_this_thread(Self::attempt).await {
                Some(Attempt::Granted) => return self.announce().await,
                Some(Attempt::Queued) => self.agent.wake.notified().await,
                Some(Attempt::Unwatched) => _ = timeout(POLL, self.agent.wake.notified()).await,
                Some(Attempt::Over) | None => return,
            }
        }
    }

    /// A disk's chores run in order, so waiters that are woken together are served in order.
    async fn off_this_thread<T: Send + 'static>(
        self: &Arc<Self>,
        step: fn(&Self, &mut Visit<'_, '_>) -> T,
    ) -> Option<T> {
        let (blocked, (done, outcome)) = (self.clone(), oneshot::channel());
        self.nlm.nfs4.chores.add(Disk::Device(self.file.0.device), move || {
            let Self { nlm, host, file, .. } = &*blocked;
            _ = done.send(nlm.visit(host, *file, |visit| step(&blocked, visit)));
        });
        outcome.await.ok()
    }

    fn is_ours(&self, waiter: &Waiter) -> bool {
        Arc::ptr_eq(&waiter.agent, &self.agent)
    }

    fn attempt(&self, visit: &mut Visit<'_, '_>) -> Attempt {
        let Some(index) = visit.holdings.waiters.iter().position(|it| self.is_ours(it)) else {
            return Attempt::Over;
        };
        let Waiter { wanted, nsm_state, .. } = &visit.holdings.waiters[index];
        let (wanted, nsm_state) = (wanted.clone(), *nsm_state);
        let (exports, cache) = (self.nlm.access.current(), &self.nlm.store.cache());
        let outcome = exports.get(self.file.1.export()).map(|exported| {
            let (export, identity, options) = (&*exported.export, &self.identity, self.options);
            let files = Context { cache, export, identity, options, patience: Patience::MayWait };
            visit.lock(&files, &wanted, nsm_state, Some(&self.agent))
        });
        match outcome {
            Some(Ok(Ok(gained))) => {
                visit.holdings.waiters[index].gained = Some(gained);
                Attempt::Granted
            }
            Some(Ok(Err(Obstacle::Lock(held)))) if held.owner.is_some() => Attempt::Queued,
            Some(Ok(Err(_))) => Attempt::Unwatched,
            // The client hears of the error when it next asks.
            Some(Err(_)) | None => {
                visit.dismiss(|it| self.is_ours(it));
                Attempt::Over
            }
        }
    }

    async fn announce(self: Arc<Self>) {
        let (began, address) = (Instant::now(), self.host.key.address);
        let is_wanted = loop {
            let error = match self.call_back().await {
                Ok(is_wanted) => break is_wanted,
                // Its program may be using the lock now. If not, it will ask again or cancel.
                Err(Failure::Unanswered(_)) => return,
                Err(Failure::NotSent(error)) => error,
            };
            if !std::mem::replace(&mut self.host.state.lock().was_unreachable, true) {
                tracing::warn!(
                    "cannot tell {address} that it has a lock: {error}; its programs wait up to \
                     30 s longer unless its rpcbind and lockd can be reached over TCP"
                );
            }
            sleep(CALLBACK_GAP).await;
            if began.elapsed() > UNTOLD_LIMIT {
                break false;
            }
        };
        if is_wanted {
            self.off_this_thread(|it, visit| drop(visit.dismiss(|waiter| it.is_ours(waiter))))
                .await;
        } else if let Some(Err(error)) =
            self.off_this_thread(|it, visit| visit.cancel(|waiter| it.is_ours(waiter))).await
        {
            warn_of_locks(&self.host, error);
        }
    }

    /// Returns whether the client still wanted the lock.
    async fn call_back(&self) -> Result<bool, Failure> {
        let (outgoing, _permit) = (&self.nlm.outgoing, self.host.calls.acquire().await);
        let route = Route { from: self.host.key.server, to: self.host.key.address };
        let arguments: TestArgs<'_> = Decoder::new(&self.callback)
            .get()
            .map_err(|error| Failure::NotSent(std::io::Error::other(error)))?;
        let procedure = [nlm::PROGRAM, nlm::VERSION, Procedure::Granted as u32];
        let mut refusal = std::io::ErrorKind::Unsupported.into();
        for version in [nlm::VERSION, OLDER_VERSION] {
            let port = outgoing.port_of(route, nlm::PROGRAM, version).await;
            // A late call could be taken for the grant of the owner's next request.
            if self.agent.is_dismissed.load(Acquire) {
                return Ok(false);
            }
            let port = port.map_err(Failure::NotSent)?;
            match results::<Answer<'_>>(&outgoing.call(route, port, procedure, &arguments).await?) {
                Ok(answer) => return Ok(answer.status == Status::Granted),
                Err(error) => refusal = error,
            }
        }
        Err(Failure::NotSent(refusal))
    }
}
