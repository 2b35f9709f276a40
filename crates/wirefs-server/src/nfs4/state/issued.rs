//! What a stateid stands for (RFC 8881 §8.2).
//!
//! It changes only under its client's lock, and only when its stateid does. So threads keep those
//! that they have seen, and READ and WRITE check them without writing anything.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use wirefs_proto::nfs4::{Stateid, Status, share};
use wirefs_store::{FileId, Handle};

/// The `other` of a stateid: the number of the server's run, and a serial number.
pub type StateKey = [u8; 12];

pub fn key_of(boot: u32, serial: u64) -> StateKey {
    let mut key = StateKey::default();
    key[..4].copy_from_slice(&boot.to_be_bytes());
    key[4..].copy_from_slice(&serial.to_be_bytes());
    key
}

pub fn serial_of(key: &StateKey) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|index| key[4 + index]))
}

/// A file as a client names it, and as the table of file state does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub handle: Handle,
    pub id: FileId,
}

#[derive(Debug)]
pub enum StateKind {
    Open,
    Locks { open: Arc<Issued> },
    Delegation,
}

#[derive(Debug)]
pub struct Issued {
    pub key: StateKey,
    pub client: u64,
    pub file: Target,
    pub kind: StateKind,
    seqid: AtomicU32,
    /// No access means that the state is gone.
    access: AtomicU32,
    is_revoked: AtomicBool,
}

impl Issued {
    /// It is valid from its first [`advance`](Self::advance) on.
    pub(super) fn new(key: StateKey, client: u64, file: Target, kind: StateKind) -> Arc<Self> {
        let (seqid, access, is_revoked) = (0.into(), share::BOTH.into(), false.into());
        Arc::new(Self { key, client, file, kind, seqid, access, is_revoked })
    }

    #[inline]
    pub fn access(&self) -> u32 {
        let own = self.access.load(Acquire);
        if let StateKind::Locks { open } = &self.kind { own & open.access() } else { own }
    }

    #[inline]
    pub fn is_live(&self) -> bool {
        self.access() != share::NONE
    }

    /// Whether `client` may present this stateid with `seqid` (§8.2.4).
    #[inline]
    pub fn check(&self, client: u64, seqid: u32) -> Result<(), Status> {
        if client != self.client {
            return Err(Status::BadStateid);
        } else if !self.is_live() {
            let is_revoked = self.is_revoked.load(Acquire);
            return Err(if is_revoked { Status::DelegRevoked } else { Status::BadStateid });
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

    pub(super) fn set_revoked(&self, is_revoked: bool) {
        self.is_revoked.store(is_revoked, Release);
    }
}
