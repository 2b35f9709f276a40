//! The ways in which a workload varies its block sizes, its offsets and its files.

use std::f64::consts::TAU;

use fastrand::Rng;

/// A prime above any number of blocks, so that multiplying by it permutes them.
const SCATTER: u128 = (1 << 64) - 59;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum BlockSizes {
    /// Each multiple of `least` up to `most` is as likely as the others.
    Range { least: u64, most: u64 },
    /// Sizes with their weights, which are above zero.
    Split(Vec<(u64, f64)>),
}

impl BlockSizes {
    pub fn fixed(bytes: u64) -> Self {
        Self::Range { least: bytes, most: bytes }
    }

    /// The least and the most.
    pub fn bounds(&self) -> (u64, u64) {
        match self {
            Self::Range { least, most } => (*least, *most),
            Self::Split(all) => all.iter().fold((u64::MAX, 0), |(least, most), (bytes, _)| {
                (least.min(*bytes), most.max(*bytes))
            }),
        }
    }

    pub fn choose(&self, random: &mut Rng) -> u64 {
        match self {
            Self::Range { least, most } if least == most => *least,
            Self::Range { least, most } => least * random.u64(1..=most / least),
            Self::Split(all) => *weighted(all, random),
        }
    }
}

fn weighted<'a, T>(all: &'a [(T, f64)], random: &mut Rng) -> &'a T {
    let mut left = random.f64() * all.iter().map(|(_, weight)| weight).sum::<f64>();
    let is_reached = |(_, weight): &&(T, f64)| {
        left -= weight;
        left < 0.0
    };
    &all.iter().find(is_reached).unwrap_or(&all[all.len() - 1]).0
}

/// Which blocks random operations favour.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Distribution {
    Uniform,
    Zipf {
        theta: f64,
    },
    Pareto {
        power: f64,
    },
    /// Around the middle. The deviation is a share of the file.
    Normal {
        deviation: f64,
    },
    /// Each zone's start and end as shares of the file, with its weight.
    Zoned(Vec<((f64, f64), f64)>),
}

impl Distribution {
    pub fn choose(&self, count: u64, random: &mut Rng) -> u64 {
        let (blocks, last) = (count as f64, count - 1);
        // The favourites lie all over the file, and not together at its start.
        let scattered =
            |rank: f64| (u128::from((rank as u64).min(last)) * SCATTER % u128::from(count)) as u64;
        match self {
            Self::Uniform => random.u64(..count),
            Self::Zipf { theta } => {
                let (low, high) = (0.5f64.powf(1.0 - theta), (blocks + 0.5).powf(1.0 - theta));
                scattered((low + random.f64() * (high - low)).powf(1.0 / (1.0 - theta)) - 0.5)
            }
            Self::Pareto { power } => {
                scattered(blocks * random.f64().powf(power.ln() / (1.0 - power).ln()))
            }
            Self::Normal { deviation } => loop {
                let normal = (-2.0 * random.f64().ln()).sqrt() * (TAU * random.f64()).cos();
                if let share @ 0.0..1.0 = 0.5 + normal * deviation {
                    break ((share * blocks) as u64).min(last);
                }
            },
            Self::Zoned(zones) => {
                let (start, end) = weighted(zones, random);
                (((start + random.f64() * (end - start)) * blocks) as u64).min(last)
            }
        }
    }
}

/// Which of a stream's files comes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileOrder {
    RoundRobin,
    Random,
    /// Each is finished before the next.
    Sequential,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of 100 blocks comes in 10,000 draws.
    fn counts(distribution: &Distribution) -> Vec<u32> {
        let (mut counts, mut random) = (vec![0; 100], Rng::with_seed(1));
        (0..10_000).for_each(|_| counts[distribution.choose(100, &mut random) as usize] += 1);
        counts
    }

    fn top(distribution: &Distribution, blocks: usize) -> u32 {
        let mut counts = counts(distribution);
        counts.sort_unstable();
        counts.iter().rev().take(blocks).sum()
    }

    #[test]
    fn each_distribution_has_its_textbook_skew() {
        // The first of 100 ranks has 1 / (1 + 2^-1.2 + ... + 100^-1.2) = 0.28 of the draws.
        assert!((2600..3200).contains(&top(&Distribution::Zipf { theta: 1.2 }, 1)));
        assert!((7800..8200).contains(&top(&Distribution::Pareto { power: 0.2 }, 20)));
        let middle: u32 = counts(&Distribution::Normal { deviation: 0.1 })[40..60].iter().sum();
        assert!((6600..7000).contains(&middle));
        let zones = Distribution::Zoned(vec![((0.0, 0.1), 60.0), ((0.1, 1.0), 40.0)]);
        assert!((5800..6200).contains(&counts(&zones)[..10].iter().sum::<u32>()));
    }
}
