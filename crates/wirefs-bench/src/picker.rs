//! Where each of a stream's operations goes. The same seed gives the same ones.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;

use fastrand::Rng;

use crate::choices::{BlockSizes, Distribution, FileOrder};
use crate::order::Shuffle;
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    pub direction: Direction,
    /// Among the stream's files.
    pub file: usize,
    pub offset: u64,
    pub bytes: usize,
}

impl Operation {
    pub fn describe(self, file: &Path) -> String {
        let verb = if self.direction == Direction::Read { "read" } else { "write" };
        format!("{verb} {} at byte {}", file.display(), self.offset)
    }

    /// The offset and length of each part, where a part holds at most `most_bytes`.
    pub fn parts(self, most_bytes: usize) -> impl Iterator<Item = (u64, usize)> {
        let part = move |start| (self.offset + start as u64, most_bytes.min(self.bytes - start));
        (0..self.bytes).step_by(most_bytes).map(part)
    }
}

/// The stream's progress through one file. Offsets count from `start`.
struct Cursor {
    start: u64,
    /// Without a last part that is smaller than any block.
    len: u64,
    /// Where a read and a write would start that follow the last.
    next: [u64; 2],
    shuffle: Shuffle,
    /// In the current pass.
    moved: u64,
    /// Up to here the writes leave no gap.
    filled: u64,
    shuffled_writes: u64,
}

pub(crate) struct Picker {
    workload: Workload,
    sizes: [BlockSizes; 2],
    least_bytes: u64,
    random: Rng,
    cursors: Vec<Cursor>,
    /// The files that the current pass has not finished. The first has its turn.
    unfinished: VecDeque<usize>,
    left_of_turn: u64,
    /// Operations that follow the last before a new offset is drawn.
    left_of_run: u64,
}

impl Picker {
    /// Each of the `regions` holds at least one block of each size.
    pub fn new(workload: &Workload, regions: &[Range<u64>], stream: u64) -> Self {
        let mut random = Rng::with_seed(workload.seed ^ stream.rotate_left(32));
        let least_bytes = workload.least_block_bytes();
        let is_backwards = workload.skip_bytes < -(least_bytes as i64);
        let cursor = |region: &Range<u64>| {
            let len = (region.end - region.start) / least_bytes * least_bytes;
            Cursor {
                start: region.start,
                len,
                next: [if is_backwards { len - least_bytes } else { 0 }; 2],
                shuffle: Shuffle::new(len / least_bytes, random.u64(..)),
                moved: 0,
                filled: 0,
                shuffled_writes: 0,
            }
        };
        Self {
            cursors: regions.iter().map(cursor).collect(),
            sizes: workload.sizes(),
            least_bytes,
            random,
            unfinished: VecDeque::new(),
            left_of_turn: workload.file_turn,
            left_of_run: 0,
            workload: workload.clone(),
        }
    }

    pub fn pass_bytes(&self) -> u64 {
        self.cursors.iter().fold(0, |sum, cursor| cursor.len.saturating_add(sum))
    }

    pub fn direction(&mut self) -> Direction {
        let pattern = self.workload.pattern;
        let reads = pattern.reads()
            && (!pattern.writes() || self.random.u64(..100) < self.workload.read_percent);
        if reads { Direction::Read } else { Direction::Write }
    }

    pub fn pick(&mut self, direction: Direction) -> Operation {
        let (file, way) = (self.file(), direction as usize);
        let (least, _) = self.sizes[way].bounds();
        let bytes = self.sizes[way].choose(&mut self.random);
        let drawn = self.draws_offset().then(|| self.draw(file, direction));
        let cursor = &mut self.cursors[file];
        let offset = match drawn.unwrap_or(cursor.next[way]) {
            offset if offset + least <= cursor.len => offset,
            _ if drawn.is_some() => cursor.len.saturating_sub(least) / least * least,
            _ => 0,
        };
        let bytes = bytes.min((cursor.len - offset) / least * least).max(least);
        let next = i128::from(offset + bytes) + i128::from(self.workload.skip_bytes);
        cursor.next[way] = next.rem_euclid(cursor.len.into()) as u64;
        cursor.moved += bytes;
        if direction == Direction::Write && offset <= cursor.filled {
            cursor.filled = cursor.filled.max(offset + bytes);
        }
        Operation { direction, file, offset: cursor.start + offset, bytes: bytes as usize }
    }

    fn file(&mut self) -> usize {
        let (order, cursors) = (self.workload.file_order, &mut self.cursors);
        if cursors.len() == 1 {
            return 0;
        }
        let is_finished =
            self.unfinished.front().is_none_or(|&at| cursors[at].moved >= cursors[at].len);
        if is_finished || self.left_of_turn == 0 && order != FileOrder::Sequential {
            let last = self.unfinished.pop_front();
            self.unfinished.extend(last.filter(|_| !is_finished));
            if self.unfinished.is_empty() {
                self.unfinished.extend(0..cursors.len());
                cursors.iter_mut().for_each(|cursor| cursor.moved = 0);
            }
            if order == FileOrder::Random {
                self.unfinished.swap(0, self.random.usize(..self.unfinished.len()));
            }
            self.left_of_turn = self.workload.file_turn;
        }
        self.left_of_turn = self.left_of_turn.saturating_sub(1);
        self.unfinished[0]
    }

    fn draws_offset(&mut self) -> bool {
        let Workload { pattern, random_percent, run_length, .. } = self.workload;
        let is_new_run = self.left_of_run == 0;
        self.left_of_run = if is_new_run { run_length } else { self.left_of_run } - 1;
        pattern.is_random()
            && is_new_run
            && (random_percent == 100 || self.random.u64(..100) < random_percent)
    }

    fn draw(&mut self, file: usize, direction: Direction) -> u64 {
        let Workload { distribution, repeat_blocks, align_bytes, .. } = &self.workload;
        let (cursor, least) = (&mut self.cursors[file], self.least_bytes);
        let align = align_bytes[direction as usize];
        if *distribution != Distribution::Uniform || *repeat_blocks || align.is_some() {
            let align = align.unwrap_or(least);
            return align * distribution.choose((cursor.len - least) / align + 1, &mut self.random);
        }
        if !self.workload.pattern.reads() {
            cursor.shuffled_writes += 1;
            if cursor.shuffled_writes * least == cursor.len {
                cursor.filled = cursor.len;
            }
        }
        cursor.shuffle.next() * least
    }

    /// The start of each region, as far as the writes picked so far leave no gap in it.
    pub fn written(&self) -> Vec<Range<u64>> {
        self.cursors.iter().map(|cursor| cursor.start..cursor.start + cursor.filled).collect()
    }

    pub fn has_written_all(&self) -> bool {
        self.cursors.iter().all(|cursor| cursor.filled == cursor.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pattern;

    fn picks(workload: &Workload, lens: &[u64], count: usize) -> Vec<(usize, u64, usize)> {
        let regions: Vec<_> = lens.iter().map(|len| 0..*len).collect();
        let mut picker = Picker::new(workload, &regions, 0);
        let pick = |_| picker.pick(Direction::Write);
        (0..count).map(pick).map(|it| (it.file, it.offset, it.bytes)).collect()
    }

    #[test]
    fn files_take_turns_until_each_is_finished() {
        let mut workload = Workload::new(Pattern::Write, 1, 0);
        let files = |workload: &Workload| {
            picks(workload, &[3, 1, 2], 7).iter().map(|it| it.0).collect::<Vec<_>>()
        };
        assert_eq!(files(&workload), [0, 1, 2, 0, 2, 0, 0]);
        workload.file_turn = 2;
        assert_eq!(files(&workload), [0, 0, 1, 2, 2, 0, 0]);
        workload.file_order = FileOrder::Sequential;
        assert_eq!(files(&workload), [0, 0, 0, 1, 2, 2, 0]);
    }

    #[test]
    fn a_skip_leaves_holes_or_goes_backwards() {
        let mut workload = Workload::new(Pattern::Write, 4, 0);
        for (skip_bytes, offsets) in [(4, [0, 8, 0]), (-8, [12, 8, 4])] {
            workload.skip_bytes = skip_bytes;
            assert_eq!(picks(&workload, &[16], 3), offsets.map(|offset| (0, offset, 4)));
        }
    }

    #[test]
    fn blocks_of_any_size_stay_inside_the_file() {
        for pattern in [Pattern::Write, Pattern::RandomWrite] {
            let mut workload = Workload::new(pattern, 12, 0);
            workload.block_sizes = Some([(); 2].map(|()| BlockSizes::Range { least: 4, most: 12 }));
            let all = picks(&workload, &[43], 200);
            assert!(
                all.iter()
                    .all(|(_, offset, bytes)| offset % 4 == 0 && offset + *bytes as u64 <= 40)
            );
            assert!([4, 8, 12].iter().all(|size| all.iter().any(|it| it.2 == *size)));
        }
    }
}
