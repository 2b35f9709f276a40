//! Turns a byte stream into records. Small records are read many at a time into a staging buffer;
//! the payload of a large one is read straight into the buffer that its owner names.

use std::io::{self, IoSliceMut};
use std::ops::Range;

use wirefs_sys::buffer::{Buffer, Pool};

use super::{LAST_FRAGMENT, MARK_BYTES};
use crate::MAX_MESSAGE_BYTES;

const STAGING_BYTES: usize = 136 << 10;
/// Up to this size, sharing a system call with other records is worth a copy.
const SMALL_RECORD_BYTES: usize = 20 << 10;
/// How much of a large record is staged so that its payload can be found.
const PREFIX_BYTES: usize = 384;
/// How far a read goes past a large record: enough for the prefix of the next.
const LOOKAHEAD_BYTES: usize = 512;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record is longer than {MAX_MESSAGE_BYTES} bytes")]
pub struct Oversized;

/// Sends the bytes at positions `range` of a record to `buffer[offset..]`, which must hold them.
pub struct Target {
    pub range: Range<usize>,
    pub buffer: Buffer,
    pub offset: usize,
}

pub enum Event<'a> {
    NeedBytes,
    Whole(&'a [u8]),
    /// A large or fragmented record begins. This repeats until [`Inbox::place`] is called.
    Begun {
        prefix: &'a [u8],
        most_bytes: usize,
    },
    /// That record has ended after `length` bytes; `rest` holds those outside the target's range.
    Placed {
        target: Option<Target>,
        rest: Vec<u8>,
        length: usize,
    },
}

struct Placing {
    target: Option<Target>,
    rest: Vec<u8>,
    position: usize,
    fragment_end: usize,
    is_last_fragment: bool,
}

impl Placing {
    /// The part of the target that the next bytes of this fragment fill; empty if there is none.
    fn window(&mut self) -> &mut [u8] {
        match &mut self.target {
            Some(Target { range, buffer, offset }) if range.contains(&self.position) => {
                let length = range.end.min(self.fragment_end) - self.position;
                &mut buffer[*offset + self.position - range.start..][..length]
            }
            _ => &mut [],
        }
    }

    /// Takes what it can of `bytes` in one piece, and returns how much that was.
    fn absorb(&mut self, bytes: &[u8]) -> usize {
        let window = self.window();
        let mut count = window.len().min(bytes.len());
        window[..count].copy_from_slice(&bytes[..count]);
        if count == 0 {
            let target_start = self.target.as_ref().map(|target| target.range.start);
            let stop = target_start.filter(|&start| start > self.position).unwrap_or(usize::MAX);
            count = bytes.len().min(stop.min(self.fragment_end) - self.position);
            self.rest.extend_from_slice(&bytes[..count]);
        }
        self.position += count;
        count
    }
}

pub struct Inbox {
    pool: Pool,
    staging: Option<Buffer>,
    staged: Range<usize>,
    placing: Option<Placing>,
    /// Large records come in runs, and whatever is staged of one has to be copied.
    expects_large: bool,
}

fn fragment_mark(bytes: &[u8]) -> Option<(usize, bool)> {
    let mark = u32::from_be_bytes(*bytes.first_chunk()?);
    Some(((mark & !LAST_FRAGMENT) as usize, mark & LAST_FRAGMENT != 0))
}

impl Inbox {
    pub fn new(pool: Pool) -> Self {
        Self { pool, staging: None, staged: 0..0, placing: None, expects_large: false }
    }

    pub(super) fn is_placing(&self) -> bool {
        self.placing.is_some()
    }

    /// Whether bytes have arrived that no event has yet handed over.
    pub fn holds_bytes(&self) -> bool {
        self.placing.is_some() || !self.staged.is_empty()
    }

    /// Gives the staging buffer back if it is empty, so that an idle connection holds none.
    pub fn rest(&mut self) {
        if self.staged.is_empty() {
            self.staging = None;
        }
    }

    pub fn next_event(&mut self) -> Result<Event<'_>, Oversized> {
        if self.placing.is_some() {
            return self.continue_placing();
        }
        let staged = self.staging.as_ref().map_or(&[][..], |bytes| &bytes[self.staged.clone()]);
        let Some((length, is_last)) = fragment_mark(staged) else { return Ok(Event::NeedBytes) };
        let body = &staged[MARK_BYTES..];
        if length > MAX_MESSAGE_BYTES {
            return Err(Oversized);
        }
        self.expects_large = !is_last || length > SMALL_RECORD_BYTES;
        if self.expects_large && body.len() >= length.min(PREFIX_BYTES) {
            let most_bytes = if is_last { length } else { MAX_MESSAGE_BYTES };
            return Ok(Event::Begun { prefix: &body[..length.min(body.len())], most_bytes });
        }
        let Some(record) = body.get(..length) else { return Ok(Event::NeedBytes) };
        self.staged.start += MARK_BYTES + length;
        Ok(Event::Whole(record))
    }

    /// Answers [`Event::Begun`].
    pub fn place(&mut self, target: Option<Target>) {
        let rest = Vec::new();
        self.placing =
            Some(Placing { target, rest, position: 0, fragment_end: 0, is_last_fragment: false });
    }

    fn continue_placing(&mut self) -> Result<Event<'_>, Oversized> {
        while let Some(placing) = &mut self.placing {
            let staged = self.staging.as_ref().map_or(&[][..], |bytes| &bytes[self.staged.clone()]);
            if placing.position < placing.fragment_end {
                if staged.is_empty() {
                    break;
                }
                self.staged.start += placing.absorb(staged);
            } else if placing.is_last_fragment {
                let (target, rest) = (placing.target.take(), std::mem::take(&mut placing.rest));
                let length = placing.position;
                self.placing = None;
                return Ok(Event::Placed { target, rest, length });
            } else {
                let Some((length, is_last)) = fragment_mark(staged) else { break };
                self.staged.start += MARK_BYTES;
                placing.fragment_end += length;
                placing.is_last_fragment = is_last;
                if placing.fragment_end > MAX_MESSAGE_BYTES {
                    return Err(Oversized);
                }
            }
        }
        Ok(Event::NeedBytes)
    }

    /// Answers [`Event::NeedBytes`] with one call of `read`, and returns its count.
    pub fn receive(
        &mut self,
        read: impl FnOnce(&mut [IoSliceMut<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        // One staging buffer for each connection, whose number is limited.
        let staging = self.staging.get_or_insert_with(|| self.pool.take_anyway(STAGING_BYTES));
        if self.staged.start > 0 {
            staging.copy_within(self.staged.clone(), 0);
            self.staged = 0..self.staged.len();
        }
        let room = &mut staging[self.staged.end..];
        let wanted = if self.expects_large { LOOKAHEAD_BYTES } else { room.len() };
        let Some(placing) = &mut self.placing else {
            let count = read(&mut [IoSliceMut::new(&mut room[..wanted])])?;
            self.staged.end += count;
            return Ok(count);
        };
        let unplaced =
            if placing.target.is_none() { placing.fragment_end - placing.position } else { 0 };
        let wanted = room.len().min(unplaced + wanted);
        let window = placing.window();
        let window_bytes = window.len();
        let count = read(&mut [IoSliceMut::new(window), IoSliceMut::new(&mut room[..wanted])])?;
        placing.position += count.min(window_bytes);
        self.staged.end += count.saturating_sub(window_bytes);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use wirefs_sys::buffer::Budget;

    use super::*;

    fn marked(record: &[u8], fragment_bytes: usize) -> Vec<u8> {
        let mut stream = Vec::new();
        let mut rest = record;
        loop {
            let fragment;
            (fragment, rest) = rest.split_at(fragment_bytes.min(rest.len()));
            let last = if rest.is_empty() { LAST_FRAGMENT } else { 0 };
            stream.extend((fragment.len() as u32 | last).to_be_bytes());
            stream.extend(fragment);
            if rest.is_empty() {
                return stream;
            }
        }
    }

    /// Reads `stream` at most `step` bytes at a time, placing `range` of each large record.
    fn records(
        mut stream: &[u8],
        step: u64,
        range: Range<usize>,
    ) -> Result<Vec<Vec<u8>>, Oversized> {
        let pool = Pool::new(Budget::new(usize::MAX));
        let (mut inbox, mut records) = (Inbox::new(pool.clone()), Vec::new());
        loop {
            match inbox.next_event()? {
                Event::NeedBytes if stream.is_empty() => return Ok(records),
                Event::NeedBytes => {
                    let mut next = &stream[..stream.len().min(step as usize)];
                    stream = &stream[inbox.receive(|parts| next.read_vectored(parts)).unwrap()..];
                }
                Event::Whole(record) => records.push(record.to_vec()),
                Event::Begun { .. } => {
                    let buffer = pool.take_anyway(range.len() + 3);
                    let target = Target { range: range.clone(), buffer, offset: 3 };
                    inbox.place((!range.is_empty()).then_some(target));
                }
                Event::Placed { target, mut rest, length } => {
                    if let Some(target) = target {
                        let (at, placed) = (range.start.min(length), length - rest.len());
                        rest.splice(at..at, target.buffer[3..][..placed].iter().copied());
                    }
                    records.push(rest);
                }
            }
        }
    }

    #[test]
    fn a_record_past_the_limit_is_refused_however_it_is_cut() {
        for fragment_bytes in [usize::MAX, 65536] {
            let longest = marked(&vec![0; MAX_MESSAGE_BYTES], fragment_bytes);
            assert_eq!(records(&longest, 9000, 0..0).unwrap().len(), 1);
            let too_long = marked(&vec![0; MAX_MESSAGE_BYTES + 1], fragment_bytes);
            assert_eq!(records(&too_long, 9000, 0..0), Err(Oversized));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn records_arrive_whole_however_the_stream_is_cut(
            shapes in vec((prop_oneof![0..600usize, 0..60_000usize], prop_oneof![1..900usize, Just(usize::MAX)]), 1..6),
            step in prop_oneof![3..700u64, 700..200_000u64],
            (start, length) in (0..700usize, prop_oneof![Just(0), 0..60_000usize]),
        ) {
            let sent: Vec<Vec<u8>> =
                shapes.iter().map(|&(size, _)| (0..size).map(|i| (i % 251) as u8).collect()).collect();
            let stream: Vec<u8> =
                sent.iter().zip(&shapes).flat_map(|(record, &(_, cut))| marked(record, cut)).collect();
            prop_assert!(records(&stream, step, start..start + length) == Ok(sent));
        }
    }
}
