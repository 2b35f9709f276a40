//! Logs who was refused and why, at a bounded rate.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use wirefs_store::ExportId;
use wirefs_sys::sync::SharedMutex;

use super::directory::now;

const WINDOW: Duration = Duration::from_secs(60);
pub(super) const LINES_PER_WINDOW: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reason {
    NotExported,
    NotAllowed,
    InsecurePort,
    ReadOnly,
    WrongSecurity,
    BadTicket,
    ExpiredTicket,
    Replayed,
    Altered,
}

impl Reason {
    const LABELS: [&str; 9] = [
        "not_exported",
        "not_allowed",
        "insecure_port",
        "read_only",
        "wrong_security",
        "bad_ticket",
        "expired_ticket",
        "replayed",
        "altered",
    ];
}

#[derive(Default)]
struct Window {
    ends: Duration,
    logged: HashSet<(IpAddr, Option<ExportId>, Reason)>,
    is_overflowing: bool,
}

#[derive(Default)]
pub(super) struct Refusals {
    window: SharedMutex<Window>,
    counts: [AtomicU64; Reason::LABELS.len()],
}

impl Refusals {
    /// Counts a refusal, and logs it unless the same was logged within the last minute.
    pub fn note(
        &self,
        client: IpAddr,
        export: Option<ExportId>,
        reason: Reason,
        explain: impl FnOnce() -> String,
    ) {
        self.counts[reason as usize].fetch_add(1, Relaxed);
        let (mut window, now) = (self.window.lock(), now());
        if now >= window.ends {
            *window = Window { ends: now + WINDOW, ..Window::default() };
        }
        if window.logged.len() < LINES_PER_WINDOW {
            if window.logged.insert((client, export, reason)) {
                drop(window);
                let why = explain();
                tracing::warn!("refused {client}: {why}");
            }
        } else if !std::mem::replace(&mut window.is_overflowing, true) {
            drop(window);
            tracing::warn!("many refusals: the rest of this minute's are counted, but not logged");
        }
    }

    pub fn counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Reason::LABELS.into_iter().zip(self.counts.iter().map(|count| count.load(Relaxed)))
    }
}
