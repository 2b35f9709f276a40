//! The byte-range locks of one file, with POSIX's rules for merging and splitting.
//! It knows no protocol: an owner is anything that can be compared.

/// The bytes from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub first: u64,
    pub last: u64,
}

impl Range {
    pub const ALL: Self = Self { first: 0, last: u64::MAX };

    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    fn touches(self, other: Self) -> bool {
        self.first <= other.last.saturating_add(1) && other.first <= self.last.saturating_add(1)
    }

    /// What is left on each side of `hole`, which overlaps this range.
    fn around(self, hole: Self) -> [Option<Self>; 2] {
        [
            (self.first < hole.first).then(|| Self { first: self.first, last: hole.first - 1 }),
            (hole.last < self.last).then(|| Self { first: hole.last + 1, last: self.last }),
        ]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lock<Owner> {
    pub owner: Owner,
    pub range: Range,
    pub exclusive: bool,
}

#[derive(Debug)]
pub struct LockTable<Owner> {
    locks: Vec<Lock<Owner>>,
}

impl<Owner> Default for LockTable<Owner> {
    fn default() -> Self {
        Self { locks: Vec::new() }
    }
}

impl<Owner: Clone + PartialEq> LockTable<Owner> {
    pub fn locks(&self) -> &[Lock<Owner>] {
        &self.locks
    }

    /// The locks of other owners that stand in the way of `wanted`.
    pub fn conflicts(&self, wanted: &Lock<Owner>) -> impl Iterator<Item = &Lock<Owner>> {
        self.locks.iter().filter(|held| {
            held.range.overlaps(wanted.range)
                && (held.exclusive || wanted.exclusive)
                && held.owner != wanted.owner
        })
    }

    /// Replaces what the owner holds in the range. The caller has found no conflict.
    pub fn insert(&mut self, mut lock: Lock<Owner>) {
        self.remove(&lock.owner, lock.range);
        self.locks.retain(|held| {
            let joins = held.range.touches(lock.range)
                && held.exclusive == lock.exclusive
                && held.owner == lock.owner;
            if joins {
                lock.range.first = lock.range.first.min(held.range.first);
                lock.range.last = lock.range.last.max(held.range.last);
            }
            !joins
        });
        self.locks.push(lock);
    }

    /// Whether removing `range` would cut one of the owner's locks in two.
    pub fn would_split(&self, owner: &Owner, range: Range) -> bool {
        self.locks.iter().any(|held| {
            held.range.first < range.first && range.last < held.range.last && held.owner == *owner
        })
    }

    pub fn holds_exclusively(&self, owner: &Owner, range: Range) -> bool {
        self.locks.iter().any(|it| it.exclusive && it.range.overlaps(range) && it.owner == *owner)
    }

    /// Returns whether the owner held anything there.
    pub fn remove(&mut self, owner: &Owner, range: Range) -> bool {
        let is_cut = |held: &mut Lock<Owner>| held.range.overlaps(range) && held.owner == *owner;
        let cut: Vec<_> = self.locks.extract_if(.., is_cut).collect();
        for lock in &cut {
            let pieces = lock.range.around(range).into_iter().flatten();
            self.locks.extend(pieces.map(|range| Lock { range, ..lock.clone() }));
        }
        !cut.is_empty()
    }
}

/// The parts of `range` that none of `held` covers, in order.
pub fn gaps(mut held: Vec<Range>, range: Range) -> Vec<Range> {
    held.retain(|held| held.overlaps(range));
    held.sort_unstable_by_key(|held| held.first);
    let (mut gaps, mut rest) = (Vec::new(), Some(range));
    for held in held {
        if let Some(open) = rest.filter(|open| open.overlaps(held)) {
            let [before, after] = open.around(held);
            gaps.extend(before);
            rest = after;
        }
    }
    gaps.extend(rest);
    gaps
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BYTES: usize = 24;
    const OWNERS: usize = 3;

    /// For each owner and byte, whether it is held, and then whether exclusively.
    type Model = [[Option<bool>; BYTES]; OWNERS];

    fn bytes_of(range: Range, base: u64) -> std::ops::RangeInclusive<usize> {
        (range.first - base) as usize..=(range.last - base) as usize
    }

    fn assert_same(table: &LockTable<usize>, model: &Model, base: u64) {
        let mut seen = Model::default();
        for lock in table.locks() {
            seen[lock.owner][bytes_of(lock.range, base)].fill(Some(lock.exclusive));
        }
        assert_eq!(&seen, model);
        let runs = model.iter().flat_map(|bytes| bytes.chunk_by(|a, b| a == b));
        assert_eq!(table.locks().len(), runs.filter(|run| run[0].is_some()).count());
        let held = table.locks().iter().map(|lock| lock.range).collect();
        let gaps = gaps(held, Range { first: base, last: base + (BYTES as u64 - 1) });
        let free = (0..BYTES).filter(|&byte| model.iter().all(|bytes| bytes[byte].is_none()));
        assert!(gaps.into_iter().flat_map(|gap| bytes_of(gap, base)).eq(free));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

        #[test]
        fn it_agrees_with_a_map_of_bytes(
            base in prop::sample::select(&[0, u64::MAX - (BYTES as u64 - 1)]),
            steps in prop::collection::vec((0..OWNERS, 0..BYTES, 0..BYTES, any::<Option<bool>>()), 0..60),
        ) {
            let (mut table, mut model) = (LockTable::default(), Model::default());
            for (owner, one_end, other_end, wanted) in steps {
                let (first, last) = (one_end.min(other_end), one_end.max(other_end));
                let range = Range { first: base + first as u64, last: base + last as u64 };
                if let Some(exclusive) = wanted {
                    let others = (0..OWNERS).filter(|&other| other != owner);
                    let mut held = others.flat_map(|other| &model[other][first..=last]).flatten();
                    let blocked = held.any(|&held_exclusively| held_exclusively || exclusive);
                    let lock = Lock { owner, range, exclusive };
                    prop_assert_eq!(table.conflicts(&lock).next().is_some(), blocked);
                    if blocked {
                        continue;
                    }
                    table.insert(lock);
                } else {
                    let (splits, before) = (table.would_split(&owner, range), table.locks().len());
                    table.remove(&owner, range);
                    prop_assert_eq!(table.locks().len() > before, splits);
                }
                model[owner][first..=last].fill(wanted);
                assert_same(&table, &model, base);
            }
        }
    }
}
