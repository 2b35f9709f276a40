//! Wakes the store's own thread, at no more cost than a load when it is due to wake anyway.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::thread::Thread;
use std::time::{Duration, Instant};

const SOON: Duration = Duration::from_millis(500);
const AT_ONCE: Duration = Duration::from_millis(10);
/// While the alarm keeps being set, it goes off only this often, and so for many files together.
const GATHERING: Duration = Duration::from_millis(100);

const SET_SOON: u8 = 1;
const SET_AT_ONCE: u8 = 2;

#[derive(Default)]
pub(crate) struct Alarm {
    set: AtomicU8,
    sleeper: OnceLock<Thread>,
}

/// What the sleeper keeps from one sleep to the next.
#[derive(Default)]
pub(crate) struct Schedule {
    due: Option<Instant>,
    gathers_until: Option<Instant>,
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

    /// Sleeps until the alarm goes off, and says whether that was for [`soon`](Self::soon).
    pub(crate) fn sleep(&self, Schedule { due, gathers_until }: &mut Schedule) -> bool {
        loop {
            let (set, now) = (self.set.load(SeqCst), Instant::now());
            if set & SET_SOON != 0 && *due.get_or_insert(now + SOON) <= now {
                *due = None;
                self.set.fetch_and(!SET_SOON, SeqCst);
                return true;
            }
            if set & SET_AT_ONCE != 0 {
                let rest = gathers_until.map(|until| until.saturating_duration_since(now));
                std::thread::sleep(rest.unwrap_or_default().max(AT_ONCE));
                *gathers_until = Some(Instant::now() + GATHERING);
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
