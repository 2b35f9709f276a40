//! Warnings that peers can cause, at a bounded rate.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

use wirefs_sys::sync::SharedMutex;

/// At most this many lines on one topic are logged in each interval.
const LINES_PER_INTERVAL: u64 = 5;
const INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Warnings {
    topic: &'static str,
    /// When the interval began, and how many lines have been due in it.
    recent: SharedMutex<Option<(Instant, u64)>>,
}

impl Warnings {
    pub const fn on(topic: &'static str) -> Self {
        Self { topic, recent: SharedMutex::new(None) }
    }

    pub fn warn(&self, line: Arguments<'_>) {
        let (mut recent, topic) = (self.recent.lock(), self.topic);
        let ended = recent.take_if(|(began, _)| began.elapsed() >= INTERVAL);
        let (_, due) = recent.get_or_insert_with(|| (Instant::now(), 0));
        *due += 1;
        match ended.map_or(0, |(_, due)| due.saturating_sub(LINES_PER_INTERVAL)) {
            _ if *due > LINES_PER_INTERVAL => {}
            0 => tracing::warn!("{line}"),
            left_out => {
                tracing::warn!("{line} ({left_out} earlier lines on {topic} were left out)")
            }
        }
    }
}
