//! Client records, their sessions and their leases (RFC 8881 §2.4, §8.3, §18.35, §18.36).

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use wirefs_proto::nfs4::{
    CreateSessionArgs, CreateSessionResult, SessionId, Status, Verifier, session_flags,
};

use super::session::Session;
use super::{State, channel};
use crate::nfs4::limits::{
    MAX_CLIENTS, MAX_CLIENTS_PER_ADDRESS, MAX_SESSIONS, MAX_SESSIONS_PER_CLIENT,
};

/// Who sent an operation, and when.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    /// `None` with AUTH_NONE.
    pub uid: Option<u32>,
    pub address: SocketAddr,
    pub minor_version: u32,
    pub now: Instant,
}

pub struct Client {
    /// The owner that it gave, with `\xNN` for each byte that is not printable ASCII.
    pub name: String,
    pub creator: Sender,
    pub sessions: Vec<Arc<Session>>,
    pub confirmed: bool,
    pub reclaim_complete: bool,
    /// Whether the stored client list is known to name it.
    pub enrolled: bool,
    /// Its slots may know of a later renewal.
    pub renewed: Instant,
    verifier: Verifier,
    /// CREATE_SESSION's own reply cache (§18.36.4).
    last_creation: Option<CreateSessionResult>,
}

impl Client {
    fn next_sequence_id(&self) -> u32 {
        self.last_creation.map_or(1, |last| last.sequence_id.wrapping_add(1))
    }

    /// Catches up with what the slots know.
    pub fn note_renewals(&mut self, now: Instant) {
        let renewals = self.sessions.iter().filter_map(|session| session.renewed(now));
        self.renewed = renewals.fold(self.renewed, Instant::max);
    }
}

pub struct Exchanged {
    pub client: u64,
    pub sequence_id: u32,
    pub confirmed: bool,
}

impl State {
    /// The cases of §18.35.4.
    pub fn exchange_id(
        &mut self,
        owner: &[u8],
        verifier: Verifier,
        update: bool,
        sender: Sender,
    ) -> Result<Exchanged, Status> {
        let name = owner.escape_ascii().to_string();
        if let Some(&id) = self.confirmed.get(&name) {
            let client = &self.clients[&id];
            let busy = !client.sessions.is_empty() || self.opens.count_of(id) > 0;
            match (client.creator.uid == sender.uid, client.verifier == verifier) {
                (true, true) => {
                    let sequence_id = client.next_sequence_id();
                    return Ok(Exchanged { client: id, sequence_id, confirmed: true });
                }
                (false, _) if update => return Err(Status::Perm),
                (true, false) if update => return Err(Status::NotSame),
                (false, _) if busy => return Err(Status::ClidInUse),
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
        let neighbours = self.clients_by_address.get(&by.address.ip()).copied().unwrap_or(0);
        if self.clients.len() >= MAX_CLIENTS || neighbours >= MAX_CLIENTS_PER_ADDRESS {
            self.warn_of_limit("clients", by);
            return Err(Status::Delay);
        }
        self.clients_by_address.insert(by.address.ip(), neighbours + 1);
        let id = self.ids.next_client();
        self.unconfirmed.insert(name.clone(), id);
        let client = Client {
            name,
            creator: by,
            sessions: Vec::new(),
            confirmed: false,
            reclaim_complete: false,
            enrolled: false,
            renewed: by.now,
            verifier,
            last_creation: None,
        };
        self.clients.insert(id, client);
        Ok(id)
    }

    pub fn create_session(
        &mut self,
        args: &CreateSessionArgs<'_>,
        sender: Sender,
    ) -> Result<CreateSessionResult, Status> {
        let (id, sequence_id) = (args.client_id, args.sequence_id);
        let client = self.clients.get(&id).ok_or(Status::StaleClientid)?;
        if let Some(last) = client.last_creation.filter(|last| last.sequence_id == sequence_id) {
            return Ok(last);
        } else if sequence_id != client.next_sequence_id() {
            return Err(Status::SeqMisordered);
        } else if !client.confirmed && client.creator.uid != sender.uid {
            return Err(Status::ClidInUse);
        }
        let (fore, back) = channel::negotiate(args.fore, args.back, self.slots)?;
        if client.sessions.len() >= MAX_SESSIONS_PER_CLIENT || self.sessions.len() >= MAX_SESSIONS {
            self.warn_of_limit("sessions", sender);
            return Err(Status::NoSpc);
        }
        self.confirm(id);
        let session = Arc::new(Session::new(self.ids.next_session(), id, fore));
        // The reply cache does not outlive the server, so PERSIST is refused.
        let flags = args.flags & session_flags::CONN_BACK_CHAN;
        let result = CreateSessionResult { session: session.id, sequence_id, flags, fore, back };
        let client = self.clients.get_mut(&id).ok_or(Status::StaleClientid)?;
        (client.last_creation, client.renewed) = (Some(result), sender.now);
        client.sessions.push(session.clone());
        self.slots += fore.max_requests as usize;
        self.sessions.insert(session.id, session);
        Ok(result)
    }

    fn confirm(&mut self, id: u64) {
        let Some(client) = self.clients.get_mut(&id).filter(|client| !client.confirmed) else {
            return;
        };
        client.confirmed = true;
        let (name, address) = (client.name.clone(), client.creator.address.ip());
        self.unconfirmed.remove(&name);
        if let Some(&earlier) = self.confirmed.get(&name) {
            let earlier_address = self.clients[&earlier].creator.address.ip();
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

    pub fn destroy_session(&mut self, id: &SessionId, now: Instant) -> Result<(), Status> {
        let session = self.drop_session(id).ok_or(Status::BadSession)?;
        if let Some(client) = self.clients.get_mut(&session.client) {
            client.note_renewals(now);
            client.sessions.retain(|other| other.id != *id);
        }
        Ok(())
    }

    fn drop_session(&mut self, id: &SessionId) -> Option<Arc<Session>> {
        let session = self.sessions.remove(id)?;
        session.destroy();
        self.slots -= session.fore.max_requests as usize;
        Some(session)
    }

    pub fn destroy_client(&mut self, id: u64) -> Result<(), Status> {
        let client = self.clients.get(&id).ok_or(Status::StaleClientid)?;
        if !client.sessions.is_empty() || self.opens.count_of(id) > 0 {
            return Err(Status::ClientidBusy);
        }
        self.remove_client(id);
        Ok(())
    }

    /// Its opens and locks stay in force until the stored list no longer names it.
    pub(super) fn remove_client(&mut self, id: u64) {
        let Some(client) = self.clients.remove(&id) else { return };
        for session in &client.sessions {
            self.drop_session(&session.id);
        }
        let address = client.creator.address.ip();
        if let Some(count @ 2..) = self.clients_by_address.remove(&address) {
            self.clients_by_address.insert(address, count - 1);
        }
        if client.confirmed {
            self.confirmed.remove(&client.name);
            self.recovery.forget(&client.name);
            self.departed.push(id);
        } else {
            self.unconfirmed.remove(&client.name);
        }
    }
}
