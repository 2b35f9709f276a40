//! What a stateid stands for (RFC 8881 §8.2).
//!
//! A ticket changes only under the lock on all state, and only when its stateid does. So threads
//! keep the tickets that they have seen, and READ and WRITE check them without writing anything.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use wirefs_proto::nfs4::{Stateid, Status, share};
use wirefs_store::Handle;

/// The `other` of a stateid.
pub type StateKey = [u8; 12];

#[derive(Debug)]
pub struct Ticket {
    pub key: StateKey,
    pub client: u64,
    pub file: Handle,
    seqid: AtomicU32,
    /// No access means that the state is gone.
    access: AtomicU32,
    /// The open that a lock stateid belongs to.
    open: Option<Arc<Ticket>>,
}

impl Ticket {
    /// It is valid from its first [`advance`](Self::advance) on.
    pub(super) fn for_open(key: StateKey, client: u64, file: Handle) -> Arc<Self> {
        Arc::new(Self { key, client, file, seqid: 0.into(), access: 0.into(), open: None })
    }

    pub(super) fn for_locks(key: StateKey, open: &Arc<Self>) -> Arc<Self> {
        let (client, file, open) = (open.client, open.file, Some(open.clone()));
        Arc::new(Self { key, client, file, seqid: 0.into(), access: share::BOTH.into(), open })
    }

    #[inline]
    pub fn access(&self) -> u32 {
        self.access.load(Acquire) & self.open.as_deref().map_or(share::BOTH, Self::access)
    }

    #[inline]
    pub fn is_live(&self) -> bool {
        self.access() != share::NONE
    }

    /// Whether `client` may present this stateid with `seqid` (§8.2.4).
    #[inline]
    pub fn check(&self, client: u64, seqid: u32) -> Result<(), Status> {
        if client != self.client || !self.is_live() {
            return Err(Status::BadStateid);
        }
        match seqid.wrapping_sub(self.seqid.load(Acquire)).cast_signed() {
            _ if seqid == 0 => Ok(()),
            0 => Ok(()),
            1.. => Err(Status::BadStateid),
            _ => Err(Status::OldStateid),
        }
    }

    /// Moves on by exactly one, and past 0, which means "current" (§8.2.2).
    pub(super) fn advance(&self) -> Stateid {
        let seqid = self.seqid.load(Acquire).checked_add(1).unwrap_or(1);
        self.seqid.store(seqid, Release);
        Stateid { seqid, other: self.key }
    }

    pub(super) fn set_access(&self, access: u32) {
        self.access.store(access, Release);
    }
}
