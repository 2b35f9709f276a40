//! When a stream issues its next operation, and when it ends. It is given the time, and does no I/O.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::picker::{Direction, Operation, Picker};
use crate::workload::{Durability, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Transfer(Operation),
    /// Of the file with this index.
    Sync(Durability, usize),
    Wait(Duration),
    Done,
}

/// What a run of a plan has left to read back.
#[derive(Clone, Debug)]
pub(crate) struct Writes {
    /// Its reads included.
    operations: u64,
    /// For each file, where the first write that failed was to go.
    intact_ends: Vec<u64>,
}

pub(crate) struct Plan {
    workload: Workload,
    picker: Picker,
    /// Apart from the picker's, so that timing changes no choice.
    arrivals: Rng,
    /// Chosen, but held back by a rate limit.
    chosen: Option<Direction>,
    /// The ramp's included.
    issued: u64,
    intact_ends: Vec<u64>,
    /// When the next read and the next write may start.
    due_seconds: [f64; 2],
    /// What is still to be issued in the measured time.
    remaining_bytes: u64,
    remaining_operations: u64,
    unsynced_writes: u64,
    last_written: usize,
    is_due_to_think: bool,
    /// It reads what a run of the workload wrote.
    reads_back: bool,
}

impl Plan {
    /// Each of the `regions` holds at least one block.
    pub fn new(workload: &Workload, regions: &[Range<u64>], stream: u64) -> Self {
        let (picker, least) =
            (Picker::new(workload, regions, stream), workload.least_block_bytes());
        let whole_blocks = |bytes: u64| bytes.div_ceil(least).saturating_mul(least);
        let pass = workload.io_bytes.map_or(picker.pass_bytes(), whole_blocks);
        let pass = if workload.time_based { u64::MAX } else { pass };
        let loops = if workload.create_only { 0 } else { workload.loops };
        Self {
            workload: workload.clone(),
            picker,
            arrivals: Rng::with_seed(!stream),
            chosen: None,
            issued: 0,
            intact_ends: vec![u64::MAX; regions.len()],
            due_seconds: [0.0; 2],
            remaining_bytes: pass.saturating_mul(loops),
            remaining_operations: workload
                .most_operations
                .unwrap_or(u64::MAX)
                .saturating_mul(loops),
            unsynced_writes: 0,
            last_written: 0,
            is_due_to_think: false,
            reads_back: false,
        }
    }

    /// Reads what a run of this plan wrote.
    pub fn reading_back(self, writes: &Writes) -> Self {
        let Writes { operations, intact_ends } = writes.clone();
        Self { reads_back: true, remaining_operations: operations, intact_ends, ..self }
    }

    /// Notes that `operation` moved only `bytes`.
    pub fn fell_short(&mut self, operation: Operation, bytes: usize) {
        if operation.direction == Direction::Write {
            let end = &mut self.intact_ends[operation.file];
            *end = (operation.offset + bytes as u64).min(*end);
        }
    }

    /// `elapsed` counts from the start of the ramp.
    pub fn next(&mut self, elapsed: Duration) -> Next {
        if self.reads_back {
            return self.next_written().map_or(Next::Done, Next::Transfer);
        }
        if let Some(durability) = self.due_sync() {
            self.unsynced_writes = 0;
            return Next::Sync(durability, self.last_written);
        }
        if self.is_done(elapsed) {
            return Next::Done;
        }
        if std::mem::take(&mut self.is_due_to_think) {
            let until = (elapsed + self.workload.think_time).as_secs_f64();
            self.due_seconds = self.due_seconds.map(|due| due.max(until));
        }
        let direction = self.chosen.take().unwrap_or_else(|| self.picker.direction());
        if let due @ 1e-9.. = self.due_seconds[direction as usize]
            && let due = Duration::try_from_secs_f64(due).unwrap_or(Duration::MAX)
            && due > elapsed
        {
            self.chosen = Some(direction);
            return Next::Wait((due - elapsed).min(self.time_left(elapsed)));
        }
        let operation = self.picker.pick(direction);
        self.count(operation, elapsed >= self.workload.ramp);
        Next::Transfer(operation)
    }

    pub fn is_done(&self, elapsed: Duration) -> bool {
        let is_spent = self.remaining_bytes.min(self.remaining_operations) == 0;
        (is_spent || self.time_left(elapsed).is_zero())
            && !self.reads_back
            && self.due_sync().is_none()
    }

    fn due_sync(&self) -> Option<Durability> {
        let (every, durability) = self.workload.sync_every?;
        (self.unsynced_writes >= every).then_some(durability)
    }

    fn time_left(&self, elapsed: Duration) -> Duration {
        let Workload { ramp, runtime, .. } = self.workload;
        runtime.map_or(Duration::MAX, |runtime| (ramp + runtime).saturating_sub(elapsed))
    }

    fn count(&mut self, Operation { direction, file, bytes, .. }: Operation, is_measured: bool) {
        let (workload, way) = (&self.workload, direction as usize);
        self.issued += 1;
        if is_measured {
            self.remaining_bytes = self.remaining_bytes.saturating_sub(bytes as u64);
            self.remaining_operations -= 1;
        }
        if direction == Direction::Write {
            (self.unsynced_writes, self.last_written) = (self.unsynced_writes + 1, file);
        }
        self.is_due_to_think =
            !workload.think_time.is_zero() && self.issued.is_multiple_of(workload.think_blocks);
        let spacing = match workload.bytes_per_second[way] {
            Some(rate) => Some(bytes as f64 / rate as f64),
            None => workload.operations_per_second[way].map(|rate| 1.0 / rate as f64),
        };
        if let Some(spacing) = spacing {
            let factor = if workload.is_poisson { -(1.0 - self.arrivals.f64()).ln() } else { 1.0 };
            self.due_seconds[way] += spacing * factor;
        }
    }

    fn next_written(&mut self) -> Option<Operation> {
        // Later passes wrote the same again.
        while self.remaining_operations > 0 && !self.picker.has_written_all() {
            self.remaining_operations -= 1;
            let direction = self.picker.direction();
            let operation = self.picker.pick(direction);
            let end = operation.offset + operation.bytes as u64;
            if direction == Direction::Write && end <= self.intact_ends[operation.file] {
                return Some(Operation { direction: Direction::Read, ..operation });
            }
        }
        None
    }

    pub fn writes(&self) -> Writes {
        Writes { operations: self.issued, intact_ends: self.intact_ends.clone() }
    }

    /// As [`Picker::written`], up to the first write that failed.
    pub fn written(&self) -> Vec<Range<u64>> {
        let ranges = self.picker.written().into_iter().zip(&self.intact_ends);
        ranges.map(|(range, intact_end)| range.start..range.end.min(*intact_end)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pattern;

    /// Runs a plan on a clock where each transfer takes a millisecond.
    fn run(workload: &Workload, region: Range<u64>) -> (Vec<Next>, Duration) {
        let (mut plan, mut clock, mut steps) =
            (Plan::new(workload, &[region], 0), Duration::ZERO, vec![]);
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

    fn write(offset: u64, bytes: usize) -> Next {
        Next::Transfer(Operation { direction: Direction::Write, file: 0, offset, bytes })
    }

    #[test]
    fn loops_wrap_within_the_region_and_leave_out_a_part_block() {
        let mut workload = Workload::new(Pattern::Write, 10, 25);
        workload.loops = 2;
        assert_eq!(
            run(&workload, 100..125).0,
            [100, 110, 100, 110].map(|offset| write(offset, 10))
        );
    }

    #[test]
    fn syncs_follow_every_nth_write() {
        let mut workload = Workload::new(Pattern::Write, 1, 4);
        workload.sync_every = Some((2, Durability::Data));
        let sync = Next::Sync(Durability::Data, 0);
        let write = |offset| write(offset, 1);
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
        let mut plan = Plan::new(&Workload::new(Pattern::RandomWrite, 2, 8), &[0..8, 0..2], 0);
        let ends = [(); 5].map(|()| (plan.next(Duration::ZERO), plan.written()[0].end).1);
        assert!(ends[3] < 8 && ends[4] == 8, "{ends:?}");
    }

    #[test]
    fn thinking_and_poisson_arrivals_keep_their_mean_pace() {
        let mut workload = Workload::new(Pattern::Read, 1, 1000);
        (workload.think_time, workload.think_blocks) = (Duration::from_millis(10), 100);
        assert_eq!(run(&workload, 0..1000).1, Duration::from_millis(1090));
        (workload.think_time, workload.is_poisson) = (Duration::ZERO, true);
        workload.operations_per_second = [Some(10); 2];
        assert!((90..110).contains(&run(&workload, 0..1000).1.as_secs()));
    }
}
