//! Polls a completion queue while it is busy, and sleeps on it when it is idle.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use wirefs_verbs::{Completion, CompletionQueue, Watched};

/// How long an empty queue is polled before sleeping: about what a sleep and a wake-up cost.
const SPIN: Duration = Duration::from_micros(30);
const BATCH: usize = 64;

pub(super) struct Completions {
    queue: Watched<CompletionQueue>,
    room: Box<[Completion; BATCH]>,
    empty_since: Option<Instant>,
}

impl Completions {
    pub fn new(queue: Arc<CompletionQueue>) -> io::Result<Self> {
        let room = Box::new(std::array::from_fn(|_| Completion::default()));
        let queue = queue.watch()?;
        Ok(Self { queue, room, empty_since: None })
    }

    /// At least one completion. `Pending` means that the queue was seen to be empty.
    pub fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<&mut [Completion]>> {
        let mut count = self.take()?;
        if count == 0 && self.empty_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
            // The loop's other tasks run between two looks.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        while count == 0 {
            self.queue.get().arm()?;
            count = self.take()?;
            if count == 0 {
                ready!(self.queue.poll_readable(cx))?.clear_ready();
                self.queue.get().acknowledge()?;
                count = self.take()?;
            }
        }
        self.empty_since = None;
        Poll::Ready(Ok(&mut self.room[..count]))
    }

    fn take(&mut self) -> io::Result<usize> {
        Ok(self.queue.get().poll(&mut *self.room)?.len())
    }
}
