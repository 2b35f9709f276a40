//! Client records and their sessions (RFC 8881 §2.4, §18.35, §18.36).

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use wirefs_proto::nfs4::{
    BackchannelArgs, CreateSessionArgs, CreateSessionResult, SessionId, Status, Verifier,
    session_flags,
};

use super::back_channel::CallbackPath;
use super::client::{Client, Sender, Standing};
use super::common::Common;
use super::layouts::Layouts;
use super::negotiate::negotiate;
use super::recovery::Recovery;
use super::session::Session;
use crate::cluster::Ticket;
use crate::nfs4::limits::{
    MAX_CLIENTS, MAX_CLIENTS_PER_ADDRESS, MAX_SESSIONS, MAX_SESSIONS_PER_CLIENT,
};

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Record {
    pub client: Arc<Client>,
    pub sessions: Vec<Arc<Session>>,
    pub confirmed: bool,
    /// Its slots may know of a later renewal.
    pub renewed: Instant,
    verifier: Verifier,
    /// CREATE_SESSION's own reply cache (§18.36.4).
    last_creation: Option<CreateSessionResult>,
}

impl Record {
    fn next_sequence_id(&self) -> u32 {
        self.last_creation.map_or(1, |last| last.sequence_id.wrapping_add(1))
    }

    fn is_busy(&self) -> bool {
        !self.sessions.is_empty() || !self.client.holdings().is_empty()
    }
}

pub struct Exchanged {
    pub client: u64,
    pub sequence_id: u32,
    pub confirmed: bool,
}

pub struct Registry {
    pub records: BTreeMap<u64, Record>,
    pub sessions: HashMap<SessionId, Arc<Session>>,
    /// Of all sessions together.
    pub slots: usize,
    pub recovery: Recovery,
    /// Stands for the fencing of what earlier leaders granted, which the grace period outlasts.
    pub(super) earlier_layouts: Ticket,
    /// Removed clients whose state is in force until they are off the stored list, and fenced.
    pub(super) departed: Vec<Arc<Client>>,
    /// Clients by name. A name may have one record of each kind.
    confirmed: HashMap<String, u64>,
    unconfirmed: HashMap<String, u64>,
    clients_by_address: HashMap<IpAddr, usize>,
    /// The clients that have offered each connection for their back channel.
    by_connection: FxHashMap<u64, Vec<u64>>,
    common: Arc<Common>,
    random: RandomState,
    last_id: u64,
    last_warning: Option<Instant>,
}

impl Registry {
    pub fn new(common: Arc<Common>, earlier_clients: Vec<String>, grace_deadline: Instant) -> Self {
        let mut registry = Self {
            records: BTreeMap::new(),
            sessions: HashMap::new(),
            slots: 0,
            last_id: u64::from(common.boot) << 32,
            recovery: Recovery::new(BTreeMap::new(), grace_deadline, common.lease),
            earlier_layouts: 0,
            departed: Vec::new(),
            confirmed: HashMap::new(),
            unconfirmed: HashMap::new(),
            clients_by_address: HashMap::new(),
            by_connection: FxHashMap::default(),
            common,
            random: RandomState::new(),
            last_warning: None,
        };
        registry.await_reclaims(earlier_clients, grace_deadline);
        registry
    }

    pub(super) fn await_reclaims(&mut self, earlier_clients: Vec<String>, grace_deadline: Instant) {
        let awaited = earlier_clients.into_iter().map(|name| (name, self.new_id())).collect();
        self.recovery = Recovery::new(awaited, grace_deadline, self.common.lease);
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    pub fn knows(&self, name: &str) -> bool {
        self.confirmed.contains_key(name)
    }

    pub fn clients(&self) -> Vec<Arc<Client>> {
        self.records.values().map(|record| record.client.clone()).collect()
    }

    pub fn client(&self, id: u64) -> Option<Arc<Client>> {
        self.records.get(&id).map(|record| record.client.clone())
    }

    /// The cases of §18.35.4.
    pub fn exchange_id(
        &mut self,
        owner: &[u8],
        verifier: Verifier,
        update: bool,
        sender: Sender,
    ) -> Result<Exchanged, Status> {
        let name = owner.escape_ascii().to_string();
        self.confirmed.get(&name).copied().into_iter().for_each(|id| self.remove_if_expired(id));
        if let Some(&id) = self.confirmed.get(&name) {
            let record = &self.records[&id];
            let is_in_use = record.is_busy() && record.client.standing() != Standing::Absent;
            match (record.client.creator.uid == sender.uid, record.verifier == verifier) {
                (true, true) => {
                    let sequence_id = record.next_sequence_id();
                    return Ok(Exchanged { client: id, sequence_id, confirmed: true });
                }
                (false, _) if update => return Err(Status::Perm),
                (true, false) if update => return Err(Status::NotSame),
                (false, _) if is_in_use => return Err(Status::ClidInUse),
                (false, _) => self.remove_client(id),
                // It has restarted. The old record lasts until the new one is confirmed.
                (true, false) => {}
            }
        } else if update {
            return Err(Status::NoEnt);
        }
        if let Some(&id) = self.unconfirmed.get(&name) {
            self.remove_client(id);
        }
        let client = self.add_client(name, verifier, sender)?;
        Ok(Exchanged { client, sequence_id: 1, confirmed: false })
    }

    fn add_client(&mut self, name: String, verifier: Verifier, by: Sender) -> Result<u64, Status> {
        let address = by.address.ip();
        let is_crowded = self.clients_by_address.get(&address) >= Some(&MAX_CLIENTS_PER_ADDRESS);
        if (is_crowded || self.records.len() >= MAX_CLIENTS)
            && !self
                .remove_one_absent(|client| !is_crowded || client.creator.address.ip() == address)
        {
            self.warn_of_limit("clients", by);
            return Err(Status::Delay);
        }
        *self.clients_by_address.entry(address).or_default() += 1;
        let id = self.new_id();
        self.unconfirmed.insert(name.clone(), id);
        let client = Client::new(id, name, by, self.common.clone());
        let (sessions, renewed) = (Vec::new(), by.now);
        let record =
            Record { client, sessions, confirmed: false, renewed, verifier, last_creation: None };
        self.records.insert(id, record);
        self.common.remind(id, by.now + self.common.lease);
        Ok(id)
    }

    /// Makes room under a limit. False if no client that is `chosen` is absent.
    pub fn remove_one_absent(&mut self, chosen: impl Fn(&Client) -> bool) -> bool {
        let expires = |it: &Client| it.change_standing(Standing::Absent, Standing::Expired);
        let mut clients = self.records.values().map(|record| &record.client);
        let absent = clients.find(|client| chosen(client) && expires(client)).map(|it| it.id);
        absent.map(|id| self.remove_client(id)).is_some()
    }

    pub fn create_session(
        &mut self,
        args: &CreateSessionArgs<'_>,
        path: Arc<dyn CallbackPath>,
        sender: Sender,
    ) -> Result<CreateSessionResult, Status> {
        let (id, sequence_id) = (args.client_id, args.sequence_id);
        self.remove_if_expired(id);
        let record = self.records.get(&id).ok_or(Status::StaleClientid)?;
        let client = record.client.clone();
        if let Some(last) = record.last_creation.filter(|last| last.sequence_id == sequence_id) {
            return Ok(last);
        } else if sequence_id != record.next_sequence_id() {
            return Err(Status::SeqMisordered);
        } else if !record.confirmed && client.creator.uid != sender.uid {
            return Err(Status::ClidInUse);
        }
        let is_linux = client.name.starts_with("Linux NFSv4.");
        let (fore, back) = negotiate(args.fore, args.back, self.slots, is_linux)?;
        if record.sessions.len() >= MAX_SESSIONS_PER_CLIENT
            || self.sessions.len() >= MAX_SESSIONS && !self.remove_one_absent(|it| it.id != id)
        {
            self.warn_of_limit("sessions", sender);
            return Err(Status::NoSpc);
        }
        self.confirm(id);
        let session = Arc::new(Session::new(self.new_session_id(), client.clone(), fore));
        // The reply cache does not outlive the server, so PERSIST is refused.
        let flags = args.flags & session_flags::CONN_BACK_CHAN;
        let result = CreateSessionResult { session: session.id, sequence_id, flags, fore, back };
        let record = self.records.get_mut(&id).ok_or(Status::StaleClientid)?;
        (record.last_creation, record.renewed) = (Some(result), sender.now);
        record.sessions.push(session.clone());
        self.slots += fore.max_requests as usize;
        self.sessions.insert(session.id, session);
        let CreateSessionArgs { callback_program, callback_security, .. } = *args;
        client.with_callbacks(|callbacks| {
            let slots = if back.max_operations >= 2 { back.max_requests } else { 0 };
            callbacks.add_channel(result.session, sender.minor_version, slots);
            let security = BackchannelArgs { callback_program, callback_security };
            callbacks.configure(&result.session, &security);
        });
        if flags != 0 {
            self.bind_back_channel(&result.session, path, sender.now)?;
        }
        Ok(result)
    }

    /// Cannot be guessed, since a session id is all that a request needs to act as its client.
    fn new_session_id(&mut self) -> SessionId {
        let unique = self.new_id();
        (u128::from(unique) << 64 | u128::from(self.random.hash_one(unique))).to_be_bytes()
    }

    fn confirm(&mut self, id: u64) {
        let Some(record) = self.records.get_mut(&id).filter(|record| !record.confirmed) else {
            return;
        };
        record.confirmed = true;
        let (name, address) = (record.client.name.clone(), record.client.creator.address.ip());
        self.unconfirmed.remove(&name);
        if let Some(&earlier) = self.confirmed.get(&name) {
            let earlier_address = self.records[&earlier].client.creator.address.ip();
            if earlier_address != address {
                tracing::warn!(
                    "client \"{name}\" at {address} replaces its namesake at {earlier_address}; \
                     if they are two hosts, give each its own host name or nfs4_unique_id"
                );
            }
            self.remove_client(earlier);
        }
        self.confirmed.insert(name, id);
    }

    pub fn session(&self, id: &SessionId) -> Result<&Arc<Session>, Status> {
        self.sessions.get(id).ok_or(Status::BadSession)
    }

    pub fn bind_back_channel(
        &mut self,
        session: &SessionId,
        path: Arc<dyn CallbackPath>,
        now: Instant,
    ) -> Result<(), Status> {
        let (client, connection) = (self.session(session)?.client.clone(), path.connection());
        let known = self.by_connection.entry(connection).or_default();
        known.retain(|id| *id != client.id && self.records.contains_key(id));
        known.push(client.id);
        client.with_callbacks(|callbacks| callbacks.bind(session, Some(path), now));
        Ok(())
    }

    pub fn clients_called_on(&self, connection: u64) -> Vec<Arc<Client>> {
        let ids = self.by_connection.get(&connection).into_iter().flatten();
        ids.filter_map(|&id| self.client(id)).collect()
    }

    pub fn forget_connection(&mut self, connection: u64) -> Vec<Arc<Client>> {
        let clients = self.clients_called_on(connection);
        self.by_connection.remove(&connection);
        clients
    }

    pub fn destroy_session(&mut self, id: &SessionId, now: Instant) -> Result<(), Status> {
        let session = self.drop_session(id, now).ok_or(Status::BadSession)?;
        if let Some(record) = self.records.get_mut(&session.client.id) {
            record.renewed = session.renewed(now).into_iter().fold(record.renewed, Instant::max);
            record.sessions.retain(|other| other.id != *id);
        }
        Ok(())
    }

    fn drop_session(&mut self, id: &SessionId, now: Instant) -> Option<Arc<Session>> {
        let session = self.sessions.remove(id)?;
        session.destroy();
        session.client.with_callbacks(|callbacks| callbacks.remove_channel(id, now));
        self.slots -= session.fore.max_requests as usize;
        Some(session)
    }

    pub fn destroy_client(&mut self, id: u64) -> Result<(), Status> {
        let record = self.records.get(&id).ok_or(Status::StaleClientid)?;
        if record.is_busy() {
            return Err(Status::ClientidBusy);
        }
        // It has finished with them, so it need not be fenced.
        record.client.holdings().layouts = Layouts::default();
        self.remove_client(id);
        Ok(())
    }

    fn remove_if_expired(&mut self, id: u64) {
        if self.client(id).is_some_and(|client| client.standing() == Standing::Expired) {
            self.remove_client(id);
        }
    }

    pub(super) fn remove_client(&mut self, id: u64) {
        let Some(Record { client, sessions, confirmed, renewed, .. }) = self.records.remove(&id)
        else {
            return;
        };
        client.set_expired();
        for session in &sessions {
            self.drop_session(&session.id, renewed);
        }
        self.common.forget_timer(id);
        let address = client.creator.address.ip();
        if let Some(count @ 2..) = self.clients_by_address.remove(&address) {
            self.clients_by_address.insert(address, count - 1);
        }
        if confirmed {
            self.confirmed.remove(&client.name);
            self.recovery.forget(&client.name);
            self.departed.push(client);
        } else {
            self.unconfirmed.remove(&client.name);
        }
    }

    /// Removes a client, or stops waiting for one of the last run. False if there is none.
    pub fn evict(&mut self, id: u64) -> bool {
        let awaited = self.recovery.awaited().iter().find(|(_, awaited)| **awaited == id);
        if let Some(name) = awaited.map(|(name, _)| name.clone()) {
            self.recovery.forget(&name);
            return true;
        }
        let known = self.records.contains_key(&id);
        self.remove_client(id);
        known
    }

    /// Whether the client may be given an open or a lock.
    pub fn admit(&mut self, client: &Client, reclaim: bool) -> Result<(), Status> {
        self.records.get(&client.id).ok_or(Status::DeadSession)?;
        self.recovery.admit(&client.name, client.reclaim_complete.load(Acquire), reclaim)
    }

    pub fn enrol(&mut self, client: &Client) -> Result<(), Status> {
        self.records.get(&client.id).ok_or(Status::DeadSession)?;
        self.recovery.enrol(&client.name);
        Ok(())
    }

    pub fn complete_reclaim(&mut self, client: &Client) -> Result<(), Status> {
        self.records.get(&client.id).ok_or(Status::DeadSession)?;
        if client.reclaim_complete.swap(true, AcqRel) {
            return Err(Status::CompleteAlready);
        }
        self.recovery.complete(&client.name, !client.holdings().is_empty());
        Ok(())
    }

    pub fn warn_of_limit(&mut self, what: &str, Sender { address, now, .. }: Sender) {
        if self.last_warning.is_none_or(|last| now >= last + WARNING_INTERVAL) {
            self.last_warning = Some(now);
            tracing::warn!("refused {}: the limit on {what} is reached", address.ip());
        }
    }
}
