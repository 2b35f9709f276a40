//! Counts the entries of a device's send queue, and keeps the excess until there is room.
//!
//! A completion costs a wake-up, so most work asks for none and is retired by the next that does.

use std::collections::VecDeque;

/// Sequence numbers wrap at this, which leaves a bit to tell receives by.
pub const SEQUENCES: u32 = 1 << 31;

pub struct SendQueue<T> {
    depth: usize,
    /// Work in order, and whether it is signalled. The device has the first `posted`.
    work: VecDeque<(T, bool)>,
    posted: usize,
    first_sequence: u32,
    /// How much work at the end has nothing signalled after it.
    unsignalled: usize,
}

impl<T> SendQueue<T> {
    pub fn new(depth: usize) -> Self {
        Self { depth, work: VecDeque::new(), posted: 0, first_sequence: 0, unsignalled: 0 }
    }

    /// Returns whether the work is signalled. Enough is that a full queue always drains.
    pub fn push(&mut self, work: T, wants_signal: bool) -> bool {
        let is_signalled = wants_signal || self.unsignalled + 1 >= self.depth.div_ceil(2);
        self.unsignalled = if is_signalled { 0 } else { self.unsignalled + 1 };
        self.work.push_back((work, is_signalled));
        is_signalled
    }

    /// The next work that the device has room for, its number, and whether it is signalled.
    pub fn next_to_post(&mut self) -> Option<(&T, u32, bool)> {
        let (work, is_signalled) =
            self.work.get(self.posted).filter(|_| self.posted < self.depth)?;
        let sequence = (self.first_sequence + self.posted as u32) % SEQUENCES;
        self.posted += 1;
        Some((work, sequence, *is_signalled))
    }

    /// Removes the posted work up to and including `sequence`, if that is still here.
    pub fn retire(&mut self, sequence: u32) -> impl Iterator<Item = T> {
        let index = (sequence.wrapping_sub(self.first_sequence) % SEQUENCES) as usize;
        let count = if index < self.posted { index + 1 } else { 0 };
        self.posted -= count;
        self.first_sequence = (self.first_sequence + count as u32) % SEQUENCES;
        self.work.drain(..count).map(|(work, _)| work)
    }

    pub fn is_empty(&self) -> bool {
        self.work.is_empty()
    }

    /// Whether some work will stay here until more is pushed.
    pub fn has_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
