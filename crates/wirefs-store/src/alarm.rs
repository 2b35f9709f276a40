//! Wakes the store's own thread, at no more cost than a load when it is due to wake anyway.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::thread::Thread;
use std::time::{Duration, Instant};

const SOON: Duration = Duration::from_millis(500);
/// Long enough to gather the files that a busy client closes.
const AT_ONCE: Duration = Duration::from_millis(10);

const SET_SOON: u8 = 1;
const SET_AT_ONCE: u8 = 2;

#[derive(Default)]
pub(crate) struct Alarm {
    set: AtomicU8,
    sleeper: OnceLock<Thread>,
}

impl Alarm {
    pub(crate) fn wakes(&self, sleeper: Thread) {
        self.sleeper.get_or_init(|| sleeper);
    }

    pub(crate) fn soon(&self) {
        self.set(SET_SOON);
    }

    pub(crate) fn at_once(&self) {
        self.set(SET_AT_ONCE);
    }

    fn set(&self, bit: u8) {
        if self.set.load(SeqCst) & bit == 0 && self.set.fetch_or(bit, SeqCst) & bit == 0 {
            self.sleeper.get().inspect(|sleeper| sleeper.unpark());
        }
    }

    /// Sleeps until the alarm goes off, and says whether that was for [`soon`](Self::soon), which
    /// the sleeper keeps `due`.
    pub(crate) fn sleep(&self, due: &mut Option<Instant>) -> bool {
        loop {
            let (set, now) = (self.set.load(SeqCst), Instant::now());
            if set & SET_SOON != 0 && *due.get_or_insert(now + SOON) <= now {
                *due = None;
                self.set.fetch_and(!SET_SOON, SeqCst);
                return true;
            }
            if set & SET_AT_ONCE != 0 {
                std::thread::sleep(AT_ONCE);
                self.set.fetch_and(!SET_AT_ONCE, SeqCst);
                return false;
            }
            match *due {
                Some(due) => std::thread::park_timeout(due - now),
                None => std::thread::park(),
            }
        }
    }
}
