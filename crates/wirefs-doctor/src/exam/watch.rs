//! `--watch`: what a mount does for its own users. It adds no load, and sends nothing.

use std::path::Path;
use std::time::{Duration, Instant};

use wirefs_bench::Cancel;

use super::Progress;
use crate::agent::address_toward;
use crate::host::System;
use crate::report::{Report, Watched};
use crate::{Error, Result, verdict};

const TICK: Duration = Duration::from_millis(100);

/// Reads the counters of the NFS mount that holds `folder`, for `time` or until it is cancelled.
pub fn watch(
    folder: &Path,
    time: Duration,
    cancel: &Cancel,
    progress: Progress<'_>,
) -> Result<Report> {
    let (system, shown) = (System::this(), folder.display());
    let place =
        system.place(&folder.canonicalize().map_err(Error::io(format!("examine {shown}")))?);
    let no_counters =
        || Error::Failed(format!("{shown} is not on an NFS mount, so it has no counters to watch"));
    let place = place.ok_or_else(no_counters)?;
    let before = system.mount_stats(&place.point).ok_or_else(no_counters)?;
    let local =
        place.mount.options.get("addr").and_then(|server| address_toward(server.parse().ok()?));
    let (mut host, segments, start) = (system.host(local), system.segments(), Instant::now());
    while start.elapsed() < time && !cancel.is_cancelled() {
        progress(start.elapsed().div_duration_f64(time), "watching; Ctrl-C reports what was seen");
        std::thread::sleep(TICK);
    }
    let stats = system.mount_stats(&place.point).ok_or_else(no_counters)? - before;
    host.keep_growth(&system.host(None));

    let mut report = Report::new();
    report.counters.retransmissions = Some(stats.retransmissions());
    report.counters.client_segments =
        system.segments().zip(segments).map(|(now, then)| now.since(then));
    report.watched = Some(Watched { seconds: start.elapsed().as_secs_f64(), calls: stats.calls });
    (report.target, report.mount, report.hosts) =
        (Some(shown.to_string()), Some(place.mount), vec![host]);
    verdict::judge(&mut report);
    Ok(report)
}
