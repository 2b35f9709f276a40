//! One thread's memory of the decisions made for it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use wirefs_store::ExportId;

use super::caller::{Claim, Grant, Peer, Protection};
use super::directory::now;
use super::table::Table;

/// Combinations of client, export and user that one thread remembers. Past this it starts afresh.
const GRANTS_MAX: usize = 16_384;
/// The same for pairs of a client and an export that it can see.
const VISIBLE_MAX: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    address: IpAddr,
    export: ExportId,
    is_secure: bool,
    protection: Protection,
    /// The user, the group and a digest of the other groups.
    user: Option<(u32, u32, u32)>,
}

impl Key {
    #[inline]
    pub fn new(
        peer: Peer,
        export: ExportId,
        claim: Option<Claim<'_>>,
        protection: Protection,
    ) -> Self {
        let digest = |groups: &[u32]| groups.iter().fold(0u32, |sum, id| sum.rotate_left(5) ^ id);
        let user = claim.map(|claim| (claim.uid, claim.gid, digest(claim.groups)));
        Self { address: peer.address.ip(), export, is_secure: peer.is_secure(), protection, user }
    }
}

pub(super) struct Decision {
    pub grant: Grant,
    pub claimed_groups: Vec<u32>,
    /// Set if it rests on the name service.
    pub expires: Option<Duration>,
}

/// The exports that admit one client.
pub(crate) struct Visible {
    pub table: Arc<Table>,
    /// In `table.exports()`, and so sorted by path.
    pub positions: Vec<usize>,
    /// False while a disk or the name service may yet add to them.
    pub is_complete: bool,
    pub(super) expires: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct AccessCache {
    visible: FxHashMap<IpAddr, Arc<Visible>>,
    visible_count: usize,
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

    pub(super) fn visible_to(&self, client: IpAddr) -> Option<Arc<Visible>> {
        self.visible.get(&client).filter(|it| it.expires.is_none_or(|at| at > now())).cloned()
    }

    pub(super) fn keep_visible(&mut self, client: IpAddr, visible: Visible) -> Arc<Visible> {
        if self.visible_count > VISIBLE_MAX || self.visible.len() > GRANTS_MAX {
            (self.visible, self.visible_count) = Default::default();
        }
        self.visible_count += visible.positions.len();
        self.visible.entry(client).insert_entry(Arc::new(visible)).get().clone()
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
