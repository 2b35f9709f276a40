//! A seeded shuffle that needs no memory.

use fastrand::Rng;

/// Every number below `count` once, in a random order; then again in another, without end.
#[derive(Clone, Debug)]
pub(crate) struct Shuffle {
    count: u64,
    mask: u64,
    position: u64,
    keys: [u64; 3],
    random: Rng,
}

impl Shuffle {
    pub fn new(count: u64, seed: u64) -> Self {
        let mask = count.next_power_of_two() - 1;
        Self { count, mask, position: 0, keys: [0; 3], random: Rng::with_seed(seed) }
    }

    pub fn next(&mut self) -> u64 {
        let shift = self.mask.count_ones() / 2 + 1;
        loop {
            if self.position == 0 {
                self.keys = std::array::from_fn(|_| self.random.u64(..));
            }
            // Adding, multiplying by an odd number and xor-shifting each permute 0..=mask.
            let value = self.keys.iter().fold(self.position, |value, key| {
                let value = value.wrapping_add(key >> 32).wrapping_mul(key | 1) & self.mask;
                value ^ (value >> shift)
            });
            self.position = (self.position + 1) & self.mask;
            if value < self.count {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pass_visits_every_block_once() {
        for count in (1..130).chain([1000, 4096, 4097]) {
            let mut shuffle = Shuffle::new(count, count);
            for _ in 0..3 {
                let mut pass: Vec<_> = (0..count).map(|_| shuffle.next()).collect();
                pass.sort_unstable();
                assert!(pass.into_iter().eq(0..count), "{count} blocks");
            }
        }
    }

    #[test]
    fn neighbours_are_too_rare_to_start_read_ahead() {
        for seed in 0..20 {
            let mut shuffle = Shuffle::new(65_536, seed);
            let pass: Vec<_> = (0..65_536).map(|_| shuffle.next()).collect();
            let near = pass.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) <= 8).count();
            assert!(near < 100, "seed {seed}: {near}");
        }
    }
}
