//! One client, as its own calls and the table of file state reach it: without the registry's lock.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use wirefs_proto::nfs4::sequence_flags::RECALLABLE_STATE_REVOKED;
use wirefs_store::Handle;
use wirefs_sys::sync::SharedMutex;

use super::callbacks::{Callback, Callbacks};
use super::common::Common;
use super::holdings::Holdings;
use crate::file_state::{Holder, Recall, Urgency};

/// Who sent an operation, and when.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    /// `None` with AUTH_NONE.
    pub uid: Option<u32>,
    pub address: SocketAddr,
    pub minor_version: u32,
    pub now: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Present,
    /// Its lease has run out. It keeps its state until another needs it (RFC 8881 §8.4.3).
    Absent,
    /// It is back, and its locks are being taken in the kernel again.
    Returning,
    Expired,
}

pub struct Client {
    pub id: u64,
    /// The owner that it gave, with `\xNN` for each byte that is not printable ASCII.
    pub name: String,
    pub creator: Sender,
    pub reclaim_complete: AtomicBool,
    /// Held by the call that brings it back from [`Standing::Absent`].
    pub returning: SharedMutex<()>,
    standing: AtomicU8,
    callback_flags: AtomicU32,
    has_revoked_state: AtomicBool,
    /// Taken after the registry, and before any file's state.
    holdings: SharedMutex<Holdings>,
    /// Taken last.
    callbacks: SharedMutex<Callbacks>,
    pub(super) common: Arc<Common>,
}

impl Client {
    pub fn new(id: u64, name: String, creator: Sender, common: Arc<Common>) -> Arc<Self> {
        Arc::new(Self {
            id,
            name,
            creator,
            reclaim_complete: false.into(),
            returning: SharedMutex::default(),
            standing: (Standing::Present as u8).into(),
            callback_flags: 0.into(),
            has_revoked_state: false.into(),
            holdings: SharedMutex::default(),
            callbacks: SharedMutex::new(Callbacks::new(id, common.clone())),
            common,
        })
    }

    #[inline]
    pub fn standing(&self) -> Standing {
        use Standing::*;
        [Present, Absent, Returning, Expired][usize::from(self.standing.load(Acquire) & 3)]
    }

    /// False, and changes nothing, unless it stood at `from`.
    pub fn change_standing(&self, from: Standing, to: Standing) -> bool {
        self.standing.compare_exchange(from as u8, to as u8, AcqRel, Acquire).is_ok()
    }

    pub(super) fn set_expired(&self) {
        self.standing.store(Standing::Expired as u8, Release);
    }

    #[inline]
    pub fn status_flags(&self) -> u32 {
        let revoked = u32::from(self.has_revoked_state.load(Acquire)) * RECALLABLE_STATE_REVOKED;
        self.callback_flags.load(Acquire) | revoked
    }

    pub(super) fn set_has_revoked_state(&self, has_any: bool) {
        self.has_revoked_state.store(has_any, Release);
    }

    pub fn holdings(&self) -> MutexGuard<'_, Holdings> {
        self.holdings.lock()
    }

    pub fn with_callbacks<T>(&self, step: impl FnOnce(&mut Callbacks) -> T) -> T {
        let mut callbacks = self.callbacks.lock();
        let result = step(&mut callbacks);
        self.callback_flags.store(callbacks.status_flags(), Release);
        result
    }

    /// Takes its layouts away. True once no data server honours them.
    pub fn fence(&self) -> bool {
        self.common.cluster.as_ref().is_none_or(|view| self.holdings().layouts.fence(view))
    }

    pub fn can_be_called(&self) -> bool {
        self.callbacks.lock().can_call()
    }
}

impl Holder for Client {
    fn id(&self) -> u64 {
        self.id
    }

    fn is_absent(&self) -> bool {
        matches!(self.standing(), Standing::Absent | Standing::Expired)
    }

    fn expire(&self, now: Instant) {
        if self.change_standing(Standing::Absent, Standing::Expired) {
            self.common.remind(self.id, now);
        }
    }

    fn recall(&self, recall: Recall, now: Instant) {
        self.with_callbacks(|callbacks| callbacks.recall(recall, now));
        if recall.urgency == Urgency::Contested {
            self.expire(now);
        }
    }

    fn notify_lock(&self, handle: Handle, owner: Arc<[u8]>, now: Instant) {
        self.with_callbacks(|it| it.offer(Callback::NotifyLock { handle, owner }, now));
    }
}
