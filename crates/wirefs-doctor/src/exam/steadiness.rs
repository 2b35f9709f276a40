//! Whether the network and the storage keep answering while the doctor gives them nothing to do.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use wirefs_bench::Cancel;

use super::Exam;
use super::everyday::local_file;
use crate::Result;
use crate::report::Steadiness;
use crate::scratch::unique_name;

/// The watch takes this part of the run.
const PARTS_OF_RUN: u32 = 8;
const PAUSE: Duration = Duration::from_millis(50);
/// A handshake counts as lost after this long, or after four round trips.
const LEAST_HANDSHAKE_WAIT: Duration = Duration::from_millis(250);

impl Exam<'_> {
    pub(super) fn watch_steadiness(&mut self) -> Result<()> {
        self.announce("whether the target keeps answering")?;
        let (length, cancel) = (self.plan.time / PARTS_OF_RUN, self.cancel);
        let round_trip = self.report.counters.round_trip_seconds.unwrap_or(0.0);
        let wait = Duration::from_secs_f64(4.0 * round_trip).max(LEAST_HANDSHAKE_WAIT);
        let (address, folder) =
            (self.far_end(), self.subject.as_ref().and_then(|it| it.folder.as_deref()));
        let (silence, changes) = std::thread::scope(|scope| {
            let network = scope.spawn(|| longest_silence(address?, wait, length, cancel));
            let changes = folder.map(|it| time_changes(it, length, cancel)).unwrap_or_default();
            (network.join().ok().flatten(), changes)
        });
        self.report.counters.steadiness = Some(Steadiness {
            longest_silence_seconds: silence.map(|time| time.as_secs_f64()),
            quickest_change_seconds: changes.iter().min().map(Duration::as_secs_f64),
            slowest_change_seconds: changes.iter().max().map(Duration::as_secs_f64),
        });
        Ok(())
    }
}

/// `None` if no handshake was answered at all, as behind a firewall.
fn longest_silence(
    address: SocketAddr,
    wait: Duration,
    length: Duration,
    cancel: &Cancel,
) -> Option<Duration> {
    let end = Instant::now() + length;
    let (mut silence, mut longest, mut has_answered) = (Duration::ZERO, Duration::ZERO, false);
    while Instant::now() < end && !cancel.is_cancelled() {
        if TcpStream::connect_timeout(&address, wait)
            .is_err_and(|it| it.kind() == ErrorKind::TimedOut)
        {
            silence += wait;
            longest = longest.max(silence);
        } else {
            (silence, has_answered) = (Duration::ZERO, true);
            std::thread::sleep(PAUSE);
        }
    }
    has_answered.then_some(longest)
}

/// Makes and removes small files. The first may wake a disk or end a grace period, so the watch
/// starts after it.
fn time_changes(folder: &Path, length: Duration, cancel: &Cancel) -> Vec<Duration> {
    let change = || {
        let start = Instant::now();
        local_file(&folder.join(unique_name())).ok()?;
        let took = start.elapsed();
        std::thread::sleep(PAUSE);
        Some(took)
    };
    let Some(end) = change().map(|_| Instant::now() + length) else { return Vec::new() };
    let goes_on = || Instant::now() < end && !cancel.is_cancelled();
    std::iter::from_fn(|| goes_on().then(change)?).collect()
}
