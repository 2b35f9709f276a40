//! Which operation a stream issues next. It is given the time, and does no I/O.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;

use crate::order::Shuffle;
use crate::workload::{Durability, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    pub direction: Direction,
    pub offset: u64,
}

impl Operation {
    pub fn describe(self, file: &Path) -> String {
        let verb = if self.direction == Direction::Read { "read" } else { "write" };
        format!("{verb} {} at byte {}", file.display(), self.offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Transfer(Operation),
    Sync(Durability),
    Wait(Duration),
    Done,
}

pub(crate) struct Plan {
    workload: Workload,
    start_offset: u64,
    blocks: u64,
    random: Rng,
    shuffle: Shuffle,
    /// Chosen, but held back by a rate limit.
    chosen: Option<Direction>,
    /// Operations so far, by direction, the ramp's included.
    issued: [u64; 2],
    /// The time between operations, by direction.
    spacing_seconds: [Option<f64>; 2],
    /// Measured operations still to issue.
    remaining: u64,
    unsynced_writes: u64,
}

impl Plan {
    /// `region` holds at least one block.
    pub fn new(workload: &Workload, region: Range<u64>, stream: u64) -> Self {
        let block = workload.block_bytes;
        let blocks = (region.end - region.start) / block;
        let pass = workload.io_bytes.map_or(blocks, |bytes| bytes.div_ceil(block));
        let pass = if workload.time_based { u64::MAX } else { pass };
        let pass = pass.min(workload.most_operations.unwrap_or(u64::MAX));
        let spacing = |direction: usize| match workload.bytes_per_second[direction] {
            Some(rate) => Some(block as f64 / rate as f64),
            None => workload.operations_per_second[direction].map(|rate| 1.0 / rate as f64),
        };
        let mut random = Rng::with_seed(workload.seed ^ stream.rotate_left(32));
        Self {
            workload: workload.clone(),
            start_offset: region.start,
            blocks,
            shuffle: Shuffle::new(blocks, random.u64(..)),
            random,
            chosen: None,
            issued: [0; 2],
            spacing_seconds: [spacing(0), spacing(1)],
            remaining: pass.saturating_mul(workload.loops),
            unsynced_writes: 0,
        }
    }

    /// `elapsed` counts from the start of the ramp.
    pub fn next(&mut self, elapsed: Duration) -> Next {
        if let Some((every, durability)) = self.workload.sync_every
            && self.unsynced_writes >= every
        {
            self.unsynced_writes = 0;
            return Next::Sync(durability);
        }
        let ramp = self.workload.ramp;
        let left = self.workload.runtime.map(|runtime| (ramp + runtime).saturating_sub(elapsed));
        if self.remaining == 0 || left.is_some_and(|left| left.is_zero()) {
            return Next::Done;
        }
        let direction = self.chosen.take().unwrap_or_else(|| self.choose_direction());
        if let Some(spacing) = self.spacing_seconds[direction as usize] {
            let due = Duration::from_secs_f64(spacing * self.issued[direction as usize] as f64);
            if due > elapsed {
                self.chosen = Some(direction);
                return Next::Wait((due - elapsed).min(left.unwrap_or(Duration::MAX)));
            }
        }
        let block = self.choose_block(direction);
        self.issued[direction as usize] += 1;
        self.remaining -= u64::from(elapsed >= ramp);
        self.unsynced_writes += u64::from(direction == Direction::Write);
        let offset = self.start_offset + block * self.workload.block_bytes;
        Next::Transfer(Operation { direction, offset })
    }

    fn choose_direction(&mut self) -> Direction {
        let pattern = self.workload.pattern;
        let reads = pattern.reads()
            && (!pattern.writes() || self.random.u64(..100) < self.workload.read_percent);
        if reads { Direction::Read } else { Direction::Write }
    }

    fn choose_block(&mut self, direction: Direction) -> u64 {
        match (self.workload.pattern.is_random(), self.workload.repeat_blocks) {
            (false, _) => self.issued[direction as usize] % self.blocks,
            (true, false) => self.shuffle.next(),
            (true, true) => self.random.u64(..self.blocks),
        }
    }

    /// The start of the region, as far as the writes issued so far leave no gap in it.
    pub fn written(&self) -> Range<u64> {
        let (workload, writes) = (&self.workload, self.issued[Direction::Write as usize]);
        let whole_pass = writes >= self.blocks && !workload.repeat_blocks && self.issued[0] == 0;
        let blocks = if !workload.pattern.is_random() || whole_pass { writes } else { 0 };
        self.start_offset..self.start_offset + blocks.min(self.blocks) * workload.block_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pattern;

    /// Runs a plan on a clock where each transfer takes a millisecond.
    fn run(workload: &Workload, region: Range<u64>) -> (Vec<Next>, Duration) {
        let (mut plan, mut clock, mut steps) =
            (Plan::new(workload, region, 0), Duration::ZERO, vec![]);
        loop {
            match plan.next(clock) {
                Next::Done => return (steps, clock),
                Next::Wait(time) => clock += time,
                step => {
                    steps.push(step);
                    clock += Duration::from_millis(1);
                }
            }
        }
    }

    fn write(offset: u64) -> Next {
        Next::Transfer(Operation { direction: Direction::Write, offset })
    }

    #[test]
    fn loops_wrap_within_the_region_and_leave_out_a_part_block() {
        let mut workload = Workload::new(Pattern::Write, 10, 25);
        workload.loops = 2;
        assert_eq!(run(&workload, 100..125).0, [100, 110, 100, 110].map(write));
    }

    #[test]
    fn syncs_follow_every_nth_write() {
        let mut workload = Workload::new(Pattern::Write, 1, 4);
        workload.sync_every = Some((2, Durability::Data));
        let sync = Next::Sync(Durability::Data);
        assert_eq!(run(&workload, 0..4).0, [write(0), write(1), sync, write(2), write(3), sync]);
    }

    #[test]
    fn runtime_is_a_cap_unless_time_based_and_the_ramp_comes_on_top() {
        let mut workload = Workload::new(Pattern::Read, 1, 16);
        workload.operations_per_second = [Some(20); 2];
        workload.runtime = Some(Duration::from_secs(2));
        assert_eq!(run(&workload, 0..16).0.len(), 16);
        workload.time_based = true;
        workload.ramp = Duration::from_secs(1);
        let (steps, time) = run(&workload, 0..16);
        assert_eq!((steps.len(), time), (60, Duration::from_secs(3)));
    }

    #[test]
    fn a_mix_keeps_its_share() {
        let mut workload = Workload::new(Pattern::RandomReadWrite, 1, 10_000);
        workload.read_percent = 70;
        let is_read =
            |step: &&Next| matches!(step, Next::Transfer(op) if op.direction == Direction::Read);
        let reads = run(&workload, 0..10_000).0.iter().filter(is_read).count();
        assert!((6800..7200).contains(&reads), "{reads}");
    }

    #[test]
    fn random_writes_fill_a_file_only_once_the_pass_is_whole() {
        let mut plan = Plan::new(&Workload::new(Pattern::RandomWrite, 2, 8), 0..8, 0);
        let ends = [(); 4].map(|()| (plan.next(Duration::ZERO), plan.written().end).1);
        assert_eq!(ends, [0, 0, 0, 8]);
    }
}
