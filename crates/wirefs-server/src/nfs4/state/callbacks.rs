//! What the server has to tell one client, until the client has heard it (RFC 8881 §20).

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use wirefs_proto::nfs4::callback::{CallbackOperation, Recalled};
use wirefs_proto::nfs4::sequence_flags::{BACKCHANNEL_FAULT, CB_PATH_DOWN};
use wirefs_proto::nfs4::{
    Attributes, BackchannelArgs, Bitmap, DeviceId, FILES_LAYOUT, IoMode, List, Notice, SessionId,
    StateOwner, Stateid, Status, Time, WHOLE_FILE, attr, device_notice,
};
use wirefs_proto::xdr::Encoder;
use wirefs_store::Handle;
use wirefs_transport::server::Signal;

use super::back_channel::{BackChannel, CallbackPath, Outcome};
use super::common::Common;
use super::issued::{StateKey, key_of};
use crate::file_state::{Recall, Urgency};
use crate::nfs4::limits::MAX_QUEUED_CALLBACKS;

/// A recall can overtake the OPEN that granted its delegation, so the first retries are quick.
const FIRST_RETRY: Duration = Duration::from_millis(5);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// What the holder of a write delegation knows of its file (§10.4.3).
#[derive(Clone, Copy, Debug)]
pub struct HolderAttributes {
    pub change: u64,
    pub size: u64,
    pub accessed: Option<Time>,
    pub modified: Option<Time>,
}

/// A CB_GETATTR. Its signal is raised when the answer is in, or will not come.
pub struct AttributeQuery {
    pub handle: Handle,
    pub asks_times: bool,
    pub signal: Signal,
    pub answer: OnceLock<Option<HolderAttributes>>,
}

impl AttributeQuery {
    fn finish(&self, answer: Option<Attributes<'_>>) {
        self.answer.get_or_init(|| {
            let Attributes { change, size, time_deleg_access, time_deleg_modify, .. } = answer?;
            let (accessed, modified) = (time_deleg_access, time_deleg_modify);
            Some(HolderAttributes { change: change?, size: size?, accessed, modified })
        });
        self.signal.raise();
    }
}

#[derive(Clone)]
pub enum Callback {
    Recall { serial: u64, handle: Handle },
    Getattr(Arc<AttributeQuery>),
    NotifyLock { handle: Handle, owner: Arc<[u8]> },
    LayoutRecall { stateid: Stateid, handle: Handle },
    DeviceDeleted(DeviceId),
}

/// What a reply on a client's connection turned out to be.
pub enum Replied {
    ToAnother,
    Heard,
    /// It stands for the return of a recalled layout (§20.3.4).
    HasNoLayout(StateKey),
}

struct Queued {
    callback: Callback,
    next_wait: Duration,
}

pub struct Callbacks {
    client: u64,
    common: Arc<Common>,
    channels: Vec<BackChannel<Queued>>,
    ready: VecDeque<Queued>,
    /// By when each is tried again, and a number that keeps equal times apart.
    delayed: BTreeMap<(Instant, u32), Queued>,
    /// The delegations that have been recalled, and when each is revoked if it is contested.
    recalled: BTreeMap<u64, Option<Instant>>,
    revocations: BTreeSet<(Instant, u64)>,
    is_broken: bool,
}

impl Callbacks {
    pub fn new(client: u64, common: Arc<Common>) -> Self {
        Self {
            client,
            common,
            channels: Vec::new(),
            ready: VecDeque::new(),
            delayed: BTreeMap::new(),
            recalled: BTreeMap::new(),
            revocations: BTreeSet::new(),
            is_broken: false,
        }
    }

    pub fn can_call(&self) -> bool {
        !self.is_broken && self.channels.iter().any(BackChannel::is_usable)
    }

    /// What SEQUENCE reports, so that the client mends its back channel (§18.46.3).
    pub fn status_flags(&self) -> u32 {
        let is_down = self.channels.iter().any(|channel| channel.was_bound)
            && self.channels.iter().all(|channel| channel.connection().is_none());
        u32::from(is_down) * CB_PATH_DOWN + u32::from(self.is_broken) * BACKCHANNEL_FAULT
    }

    pub fn add_channel(&mut self, session: SessionId, minor_version: u32, slots: u32) {
        self.channels.push(BackChannel::new(session, minor_version, slots));
        self.is_broken = false;
    }

    pub fn remove_channel(&mut self, session: &SessionId, now: Instant) {
        self.bind(session, None, now);
        self.channels.retain(|channel| channel.session != *session);
    }

    pub fn configure(&mut self, session: &SessionId, args: &BackchannelArgs<'_>) {
        let named = self.channels.iter_mut().filter(|channel| channel.session == *session);
        named.for_each(|channel| channel.configure(args));
    }

    pub fn bind(&mut self, session: &SessionId, path: Option<Arc<dyn CallbackPath>>, now: Instant) {
        if let Some(channel) = self.channels.iter_mut().find(|it| it.session == *session) {
            self.ready.extend(channel.set_path(path));
            self.send_due(now);
        }
    }

    pub fn connection_closed(&mut self, connection: u64, now: Instant) {
        for channel in self.channels.iter_mut().filter(|it| it.connection() == Some(connection)) {
            self.ready.extend(channel.set_path(None));
        }
        self.send_due(now);
    }

    pub fn recall(&mut self, Recall { serial, handle, urgency }: Recall, now: Instant) {
        if !self.recalled.contains_key(&serial) {
            self.ready.push_back(Queued::new(Callback::Recall { serial, handle }));
        }
        let revoke_at = self.recalled.entry(serial).or_default();
        if urgency == Urgency::Contested && revoke_at.is_none() {
            // A little early, so that whoever waits has its answer within the lease.
            let deadline = now + self.common.lease - self.common.lease / 32;
            *revoke_at = Some(deadline);
            self.revocations.insert((deadline, serial));
        }
        self.send_due(now);
    }

    pub fn forget_recall(&mut self, serial: u64) {
        if let Some(Some(deadline)) = self.recalled.remove(&serial) {
            self.revocations.remove(&(deadline, serial));
        }
    }

    pub fn is_contested(&self) -> bool {
        !self.revocations.is_empty()
    }

    /// The contested delegations whose time is up.
    pub fn take_overdue(&mut self, now: Instant) -> Vec<u64> {
        let overdue = self.revocations.iter().take_while(|(deadline, _)| *deadline <= now);
        let overdue: Vec<u64> = overdue.map(|&(_, serial)| serial).collect();
        overdue.iter().for_each(|&serial| self.forget_recall(serial));
        overdue
    }

    /// Sends something that the client can do without.
    pub fn offer(&mut self, callback: Callback, now: Instant) {
        let is_possible = self.channels.iter().any(|channel| channel.was_bound);
        if is_possible && self.ready.len() + self.delayed.len() < MAX_QUEUED_CALLBACKS {
            self.ready.push_back(Queued::new(callback));
            self.send_due(now);
        } else if let Callback::Getattr(query) = callback {
            query.finish(None);
        }
    }

    pub fn replied(&mut self, connection: u64, reply: &[u8], now: Instant) -> Replied {
        let mut on_it = self.channels.iter_mut().filter(|it| it.connection() == Some(connection));
        let Some((queued, outcome)) = on_it.find_map(|channel| channel.finish(reply)) else {
            return Replied::ToAnother;
        };
        let mut replied = Replied::Heard;
        self.is_broken = matches!(outcome, Outcome::Broken);
        match (&queued.callback, outcome) {
            (Callback::Getattr(query), Outcome::Ran(Status::Ok, mut results)) => {
                query.finish(results.get().ok());
            }
            (Callback::Getattr(query), _) => query.finish(None),
            (Callback::LayoutRecall { stateid, .. }, Outcome::Ran(Status::NoMatchingLayout, _)) => {
                replied = Replied::HasNoLayout(stateid.other);
            }
            (_, Outcome::Ran(Status::Ok, _))
            | (Callback::NotifyLock { .. } | Callback::DeviceDeleted(_), Outcome::Ran(..)) => {}
            _ => self.delay(queued, now),
        }
        self.send_due(now);
        replied
    }

    fn delay(&mut self, Queued { callback, next_wait }: Queued, now: Instant) {
        // A client that misses a notice asks again by itself, but a recall must arrive.
        if next_wait < LAST_RETRY || matches!(callback, Callback::Recall { .. }) {
            let queued = Queued { callback, next_wait: (2 * next_wait).min(LAST_RETRY) };
            self.delayed.insert((now + next_wait, self.common.new_xid()), queued);
        }
    }

    /// Fills the free slots, and plans when to come back.
    pub fn send_due(&mut self, now: Instant) {
        while let Some(due) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            self.ready.push_back(due.remove());
        }
        while let Some(index) = self.channels.iter().position(BackChannel::has_free_slot)
            && let Some(queued) = self.ready.pop_front()
        {
            let (callback, mut storage) = (queued.callback.clone(), Vec::new());
            let Some(operation) = self.operation_for(&callback, &mut storage) else { continue };
            if let Err(queued) =
                self.channels[index].send(self.common.new_xid(), &operation, queued)
            {
                self.delay(queued, now);
                break;
            }
        }
        let retry = self.delayed.first_key_value().map(|(&(time, _), _)| time);
        let revocation = self.revocations.first().map(|&(time, _)| time);
        if let Some(next) = retry.into_iter().chain(revocation).min() {
            self.common.remind(self.client, next);
        }
    }

    /// `None` for the recall of a delegation that is back already.
    fn operation_for<'a>(
        &self,
        callback: &'a Callback,
        storage: &'a mut Vec<u8>,
    ) -> Option<CallbackOperation<'a>> {
        Some(match callback {
            Callback::Recall { serial, handle } => {
                self.recalled.get(serial)?;
                let stateid = Stateid { seqid: 1, other: key_of(self.common.boot, *serial) };
                CallbackOperation::Recall { stateid, truncate: false, handle: handle.as_bytes() }
            }
            Callback::Getattr(query) => {
                let times = Bitmap::of(&[attr::TIME_DELEG_ACCESS, attr::TIME_DELEG_MODIFY]);
                let always = Bitmap::of(&[attr::CHANGE, attr::SIZE]);
                let wanted = if query.asks_times { always.union(times) } else { always };
                CallbackOperation::Getattr { handle: query.handle.as_bytes(), wanted }
            }
            Callback::NotifyLock { handle, owner } => {
                let owner = StateOwner { client_id: self.client, name: owner };
                CallbackOperation::NotifyLock { handle: handle.as_bytes(), owner }
            }
            Callback::LayoutRecall { stateid, handle } => {
                let (handle, stateid) = (handle.as_bytes(), *stateid);
                let recalled = Recalled::File { handle, offset: 0, length: WHOLE_FILE, stateid };
                let (layout_type, mode) = (FILES_LAYOUT, IoMode::Any);
                // The data servers that remain still take the writes that are due to them.
                CallbackOperation::LayoutRecall { layout_type, mode, changed: false, recalled }
            }
            Callback::DeviceDeleted(device) => {
                let values = [&FILES_LAYOUT.to_be_bytes()[..], device].concat();
                let notice =
                    Notice { kinds: Bitmap::of(&[device_notice::DELETE]), values: &values };
                Encoder::new(storage).put(&notice);
                CallbackOperation::NotifyDevice { notices: List::from_encoded(1, storage) }
            }
        })
    }
}

impl Queued {
    fn new(callback: Callback) -> Self {
        Self { callback, next_wait: FIRST_RETRY }
    }
}
