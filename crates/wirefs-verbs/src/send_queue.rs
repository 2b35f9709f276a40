//! Counts the entries of a device's send queue, and keeps the excess until there is room.
//!
//! A completion costs a wake-up, so most work asks for none and is retired by the next that does.
//! An RDMA Read is the exception: on soft-iWARP, later Sends and Writes complete ahead of it, so
//! only the completion of a Read proves a Read.

use std::collections::VecDeque;

/// Sequence numbers wrap at this, which leaves a bit to tell receives by.
pub const SEQUENCES: u32 = 1 << 31;

struct Entry<T> {
    work: T,
    is_read: bool,
    is_signalled: bool,
}

pub struct SendQueue<T> {
    depth: usize,
    /// Work in order. The device has the first `posted`.
    entries: VecDeque<Entry<T>>,
    posted: usize,
    first_sequence: u32,
    /// How many of the first entries lie before a completion.
    completed: usize,
    /// How much work at the end has nothing signalled after it.
    unsignalled: usize,
    /// The Reads that the peer answers at once. One more would block the queue, and the replies in
    /// it, so the rest are held back here.
    read_depth: usize,
    held_reads: VecDeque<(T, bool)>,
    reads: usize,
    unsignalled_reads: usize,
}

impl<T> SendQueue<T> {
    pub fn new(depth: usize) -> Self {
        Self {
            depth,
            entries: VecDeque::new(),
            posted: 0,
            first_sequence: 0,
            completed: 0,
            unsignalled: 0,
            read_depth: 1,
            held_reads: VecDeque::new(),
            reads: 0,
            unsignalled_reads: 0,
        }
    }

    pub fn set_read_depth(&mut self, read_depth: usize) {
        self.read_depth = read_depth.clamp(1, self.depth);
    }

    /// Returns whether the work is signalled. Enough is that a full queue always drains.
    pub fn push(&mut self, work: T, wants_signal: bool) -> bool {
        self.append(work, false, wants_signal)
    }

    /// Reads keep their order, but other work may overtake them. The last of each operation has to
    /// want a signal.
    pub fn push_read(&mut self, work: T, wants_signal: bool) {
        self.held_reads.push_back((work, wants_signal));
    }

    fn append(&mut self, work: T, is_read: bool, wants_signal: bool) -> bool {
        let is_signalled = wants_signal || self.unsignalled + 1 >= self.depth.div_ceil(2);
        self.unsignalled = if is_signalled { 0 } else { self.unsignalled + 1 };
        self.entries.push_back(Entry { work, is_read, is_signalled });
        is_signalled
    }

    fn release_reads(&mut self) {
        while self.reads < self.read_depth
            && let Some((work, wants_signal)) = self.held_reads.pop_front()
        {
            (self.reads, self.unsignalled_reads) = (self.reads + 1, self.unsignalled_reads + 1);
            // A Read must not depend on the completion of one that is not yet posted.
            let is_needed = self.reads == self.read_depth
                || self.entries.len() + 1 >= self.depth
                || self.unsignalled_reads >= self.read_depth.div_ceil(2);
            if self.append(work, true, wants_signal || is_needed) {
                self.unsignalled_reads = 0;
            }
        }
    }

    /// The next work that the device has room for, its number, and whether it is signalled.
    pub fn next_to_post(&mut self) -> Option<(&T, u32, bool)> {
        self.release_reads();
        let entry = self.entries.get(self.posted).filter(|_| self.posted < self.depth)?;
        let sequence = (self.first_sequence + self.posted as u32) % SEQUENCES;
        self.posted += 1;
        Some((&entry.work, sequence, entry.is_signalled))
    }

    /// Takes the completion of `sequence`, and removes the work that is now known to have ended.
    pub fn retire(&mut self, sequence: u32) -> impl Iterator<Item = T> {
        let index = (sequence.wrapping_sub(self.first_sequence) % SEQUENCES) as usize;
        let mut proven = 0;
        if let Some(entry) = self.entries.get(index).filter(|_| index < self.posted) {
            self.completed = self.completed.max(index + 1);
            proven = if entry.is_read { index + 1 } else { 0 };
        }
        let unproven = self.entries.range(proven..self.completed);
        let count = proven + unproven.take_while(|entry| !entry.is_read).count();
        self.reads -= self.entries.range(..count).filter(|entry| entry.is_read).count();
        (self.posted, self.completed) = (self.posted - count, self.completed - count);
        self.first_sequence = (self.first_sequence + count as u32) % SEQUENCES;
        self.entries.drain(..count).map(|entry| entry.work)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.held_reads.is_empty()
    }

    /// Whether some work will stay here until more is pushed.
    pub fn has_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post_all(queue: &mut SendQueue<u32>) -> Vec<(u32, u32, bool)> {
        std::iter::from_fn(|| queue.next_to_post().map(|(work, at, signal)| (*work, at, signal)))
            .collect()
    }

    #[test]
    fn a_send_that_completes_ahead_of_a_read_does_not_prove_it() {
        let mut queue = SendQueue::new(16);
        queue.push(0, false);
        queue.push_read(1, true);
        post_all(&mut queue);
        queue.push(2, true);
        post_all(&mut queue);
        assert!(queue.retire(2).eq([0]));
        assert!(queue.retire(1).eq([1, 2]));
    }

    #[test]
    fn reads_past_the_agreed_depth_wait_and_let_sends_by() {
        let mut queue = SendQueue::new(64);
        queue.set_read_depth(4);
        (0..9).for_each(|piece| queue.push_read(piece, piece == 8));
        let first = post_all(&mut queue);
        assert_eq!(first, [(0, 0, false), (1, 1, true), (2, 2, false), (3, 3, true)]);
        queue.push(100, false);
        assert_eq!(post_all(&mut queue), [(100, 4, false)]);
        assert!(queue.retire(1).eq([0, 1]));
        assert_eq!(post_all(&mut queue), [(4, 5, false), (5, 6, true)]);
    }

    /// A device that, like a real one, frees entries only at a signalled completion.
    #[test]
    fn no_depth_overflows_or_stalls_and_work_retires_in_order() {
        for (depth, burst, period) in
            (1..=9).flat_map(|depth| (1..=40).map(move |burst| (depth, burst, burst % 7 + 1)))
        {
            let mut queue = SendQueue::new(depth);
            queue.first_sequence = SEQUENCES - 50;
            let (mut device, mut retired) = (VecDeque::new(), Vec::new());
            for round in 0..10 {
                for number in round * burst..(round + 1) * burst {
                    queue.push(number, period < 6 && number % period == 0);
                }
                loop {
                    while let Some((_, sequence, is_signalled)) = queue.next_to_post() {
                        device.push_back((sequence, is_signalled));
                    }
                    assert!(device.len() <= depth);
                    let Some(done) = device.iter().position(|&(_, signalled)| signalled) else {
                        break;
                    };
                    let (sequence, _) = device.drain(..=done).next_back().unwrap();
                    retired.extend(queue.retire(sequence));
                    assert_eq!(queue.retire(sequence).count(), 0);
                }
                assert_eq!(retired.len() + device.len(), (round + 1) * burst, "work is stuck");
                assert_eq!(queue.has_unsignalled(), !device.is_empty());
            }
            assert!(retired.iter().copied().eq(0..retired.len()));
        }
    }
}
