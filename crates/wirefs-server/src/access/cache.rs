//! One thread's memory of the decisions made for it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use wirefs_store::ExportId;

use super::directory::now;
use super::{Claim, Grant, Peer, Table};

/// Combinations of client, export and user that one thread remembers. Past this it starts afresh.
const GRANTS_MAX: usize = 16_384;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    address: IpAddr,
    export: ExportId,
    is_secure: bool,
    /// The user, the group and a digest of the other groups.
    user: Option<(u32, u32, u32)>,
}

impl Key {
    #[inline]
    pub fn new(peer: Peer, export: ExportId, claim: Option<Claim<'_>>) -> Self {
        let digest = |groups: &[u32]| groups.iter().fold(0u32, |sum, id| sum.rotate_left(5) ^ id);
        let user = claim.map(|claim| (claim.uid, claim.gid, digest(claim.groups)));
        Self { address: peer.address.ip(), export, is_secure: peer.is_secure(), user }
    }
}

pub(super) struct Decision {
    pub grant: Grant,
    pub claimed_groups: Vec<u32>,
    /// Set if it rests on the name service.
    pub expires: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct AccessCache {
    pub(super) table: Arc<Table>,
    index: FxHashMap<Key, usize>,
    pub(super) decisions: Vec<Decision>,
}

impl AccessCache {
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    #[inline]
    pub(super) fn find(&self, key: &Key, groups: &[u32]) -> Option<usize> {
        let index = *self.index.get(key)?;
        let decision = &self.decisions[index];
        let is_fresh = decision.expires.is_none_or(|expires| expires > now());
        (is_fresh && decision.claimed_groups == groups).then_some(index)
    }

    pub(super) fn insert(&mut self, key: Key, decision: Decision) -> usize {
        if let Some(&index) = self.index.get(&key) {
            self.decisions[index] = decision;
            return index;
        }
        if self.decisions.len() >= GRANTS_MAX {
            self.index.clear();
            self.decisions.clear();
        }
        self.index.insert(key, self.decisions.len());
        self.decisions.push(decision);
        self.decisions.len() - 1
    }
}
