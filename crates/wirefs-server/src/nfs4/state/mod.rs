//! Everything that the server remembers of its NFSv4 clients.
//!
//! [`State`] is given the time, and touches no disk and no socket. Only the making and ending of
//! clients and sessions takes the lock on the [`registry`]. An OPEN or a LOCK takes its client's
//! and its file's, and READ and WRITE take none: see [`session`] and [`issued`].

pub mod account;
pub mod back_channel;
pub mod callbacks;
pub mod client;
pub mod common;
pub mod holdings;
pub mod issued;
pub mod layouts;
mod leases;
mod negotiate;
mod recovery;
pub mod registry;
pub mod session;
#[cfg(test)]
mod simulation;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use wirefs_proto::nfs4::Status;
use wirefs_sys::sync::SharedMutex;

use crate::cluster::View;
use crate::file_state::FileTable;
use account::Account;
use callbacks::Replied;
use client::Client;
use common::Common;
use holdings::Released;
use leases::Clock;
pub use leases::Ticked;
use registry::Registry;

/// What must be stored, and what may happen once it is.
pub struct Unsettled {
    pub list: Option<Vec<String>>,
    departed: Vec<Arc<Client>>,
    ends_grace: bool,
}

impl Unsettled {
    /// Whether anyone gets what a client on the old list could have reclaimed.
    pub fn frees_state(&self) -> bool {
        self.ends_grace || !self.departed.is_empty()
    }
}

pub struct State {
    pub files: Arc<FileTable>,
    pub common: Arc<Common>,
    /// A copy of what `recovery` knows, so that I/O need not take the registry's lock.
    in_grace: AtomicBool,
    /// Boxed, so that nothing that every call reads lies beside a lock.
    registry: Box<SharedMutex<Registry>>,
    clock: Box<SharedMutex<Clock>>,
}

impl State {
    pub fn new(
        files: Arc<FileTable>,
        common: Common,
        earlier_clients: Vec<String>,
        grace_deadline: Instant,
    ) -> Self {
        let (common, in_grace) = (Arc::new(common), (!earlier_clients.is_empty()).into());
        let registry = Registry::new(common.clone(), earlier_clients, grace_deadline);
        Self {
            files,
            common,
            in_grace,
            registry: SharedMutex::new(registry).into(),
            clock: Box::default(),
        }
    }

    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    pub fn account<'a>(&'a self, client: &'a Arc<Client>, now: Instant) -> Account<'a> {
        Account::new(client, &self.files, now)
    }

    #[inline]
    pub fn in_grace(&self) -> bool {
        self.in_grace.load(Acquire)
    }

    /// Whether the client may be given an open or a lock (RFC 8881 §18.51.3).
    pub fn admit(&self, client: &Client, reclaim: bool) -> Result<(), Status> {
        if !reclaim && !self.in_grace() && client.reclaim_complete.load(Acquire) {
            return Ok(());
        }
        self.registry().admit(client, reclaim)
    }

    pub fn take_unsettled(&self) -> Unsettled {
        let mut registry = self.registry();
        let (cluster, ticket) = (self.common.cluster.as_ref(), registry.earlier_layouts);
        Unsettled {
            list: registry.recovery.take_unsaved(),
            departed: registry.departed.extract_if(.., |client| client.fence()).collect(),
            ends_grace: registry.recovery.is_complete()
                && cluster.is_none_or(|view| view.is_enforced(ticket)),
        }
    }

    /// For a member that has become the leader, and has no clients yet.
    pub fn begin_term(&self, earlier_clients: Vec<String>, grace_deadline: Instant) {
        let mut registry = self.registry();
        self.in_grace.store(!earlier_clients.is_empty(), Release);
        registry.await_reclaims(earlier_clients, grace_deadline);
        registry.earlier_layouts =
            self.common.cluster.as_ref().map_or(0, |it| it.request_fence(None));
        drop(registry);
        self.common.wake();
    }

    /// For a member that leads no more. The next leader fences its layouts.
    pub fn end_term(&self, now: Instant) -> Vec<Released> {
        let mut registry = self.registry();
        registry.clients().iter().for_each(|client| registry.remove_client(client.id));
        registry.await_reclaims(Vec::new(), now);
        self.in_grace.store(false, Release);
        let departed = std::mem::take(&mut registry.departed);
        drop(registry);
        departed.iter().flat_map(|client| self.account(client, now).close_all()).collect()
    }

    /// Recalls the layouts of old stripings. A client that cannot be called finds out from the
    /// data servers.
    pub fn follow_stripings(&self, view: &View, now: Instant) {
        let clients = self.registry().clients();
        for client in clients {
            let callbacks = client.holdings().layouts.follow(view, now);
            client
                .with_callbacks(|calls| callbacks.into_iter().for_each(|it| calls.offer(it, now)));
        }
    }

    /// Call once the list is stored: lets others have what departed clients held.
    pub fn settle(&self, unsettled: Unsettled, now: Instant) -> Vec<Released> {
        if unsettled.ends_grace {
            self.registry().recovery.end_grace();
            if self.in_grace.swap(false, Release) {
                tracing::info!("the grace period is over");
            }
        }
        unsettled.departed.iter().flat_map(|client| self.account(client, now).close_all()).collect()
    }

    pub fn callback_replied(&self, connection: u64, reply: &[u8], now: Instant) {
        let clients = self.registry().clients_called_on(connection);
        for client in clients {
            match client.with_callbacks(|calls| calls.replied(connection, reply, now)) {
                Replied::ToAnother => continue,
                Replied::Heard => {}
                Replied::HasNoLayout(key) => client.holdings().layouts.forget(&key),
            }
            break;
        }
    }

    pub fn connection_closed(&self, connection: u64, now: Instant) {
        let clients = self.registry().forget_connection(connection);
        for client in clients {
            client.with_callbacks(|callbacks| callbacks.connection_closed(connection, now));
        }
    }
}
