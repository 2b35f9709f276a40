//! One file's share reservations (RFC 8881 §9.7).

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::holder::Holder;

/// What an open does, and what it forbids to others. Each is a set of the two bits below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub access: u32,
    pub deny: u32,
}

impl Share {
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;

    pub fn union(self, other: Self) -> Self {
        Self { access: self.access | other.access, deny: self.deny | other.deny }
    }

    pub fn conflicts_with(self, other: Self) -> bool {
        self.access & other.deny != 0 || self.deny & other.access != 0
    }
}

/// How many opens read, write, deny reading and deny writing.
#[derive(Clone, Copy, Default)]
struct Counts([usize; 4]);

impl Counts {
    fn replace(&mut self, old: Share, new: Share) {
        let [old, new] = [old, new].map(|share| (share.access | share.deny << 2) as usize);
        for (bit, count) in self.0.iter_mut().enumerate() {
            *count = *count + (new >> bit & 1) - (old >> bit & 1);
        }
    }

    fn union(self) -> Share {
        let [read, write, deny_read, deny_write] = self.0.map(|count| u32::from(count > 0));
        Share { access: read | write << 1, deny: deny_read | deny_write << 1 }
    }
}

#[derive(Default)]
pub struct Shares {
    all: Counts,
    by_holder: FxHashMap<u64, (Arc<dyn Holder>, Counts)>,
}

impl Shares {
    /// An open begins from the empty share, and ends with it.
    pub fn replace(&mut self, holder: &Arc<dyn Holder>, old: Share, new: Share) {
        self.all.replace(old, new);
        let first = || (holder.clone(), Counts::default());
        let (_, counts) = self.by_holder.entry(holder.id()).or_insert_with(first);
        counts.replace(old, new);
        if counts.union() == Share::default() {
            self.by_holder.remove(&holder.id());
        }
    }

    pub fn union(&self) -> Share {
        self.all.union()
    }

    pub fn access_of(&self, holder: u64) -> u32 {
        self.by_holder.get(&holder).map_or(0, |(_, counts)| counts.union().access)
    }

    /// The holders whose opens conflict with `wanted`. The asker's own opens count too.
    pub fn in_the_way_of(&self, wanted: Share) -> impl Iterator<Item = &Arc<dyn Holder>> {
        let suspects = self.union().conflicts_with(wanted).then(|| self.by_holder.values());
        let conflicts = move |(_, counts): &&(_, Counts)| counts.union().conflicts_with(wanted);
        suspects.into_iter().flatten().filter(conflicts).map(|(holder, _)| holder)
    }
}
