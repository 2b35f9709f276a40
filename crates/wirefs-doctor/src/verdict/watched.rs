//! Where the time of a watched mount's calls went.

use super::usage::{SLOW_SYNC_SECONDS, slow_sync_finding};
use crate::report::{Calls, Finding, Report, Severity, Watched};
use crate::units::{KIB, millis, pace, percent, rate, size};

/// A kind of call is to blame from this share of the time of all calls.
const MOST: f64 = 0.5;
/// Fewer calls than this say nothing.
const LEAST_CALLS: u64 = 20;
const SMALL_CALL_BYTES: u64 = 32 * KIB;

fn moves_data(name: &str) -> bool {
    matches!(name, "READ" | "WRITE")
}

pub fn summary(watched: &Watched) -> Vec<String> {
    let (all, seconds) = (watched.sum(|_| true), watched.seconds);
    if all.count < LEAST_CALLS {
        return vec![format!(
            "The mount made {} calls in {seconds:.0} s, so no job was waiting for it.",
            all.count
        )];
    }
    let largest = watched.by_time().into_iter().take(3).filter(|(.., share)| *share >= 0.05);
    let largest: Vec<_> =
        largest.map(|(name, _, share)| format!("{} to {name}", percent(share))).collect();
    let (in_flight, moved) =
        (all.seconds() / seconds, rate(watched.sum(moves_data).bytes as f64 / seconds));
    let mut summary = vec![format!(
        "In {seconds:.0} s the mount made calls at {}, and moved {moved}.",
        pace(all.count as f64 / seconds)
    )];
    summary.extend((!largest.is_empty()).then(|| {
        format!("Of their time, {}.", largest.join(", ").replacen(" to ", " went to ", 1))
    }));
    summary.push(match in_flight {
        ..MOST => format!(
            "Calls were under way for at most {} of the time: the job spends the rest elsewhere.",
            percent(in_flight)
        ),
        _ => format!("On average {in_flight:.1} were under way."),
    });
    summary
}

pub fn findings(report: &Report) -> Vec<Finding> {
    let Some(watched) = &report.watched else { return Vec::new() };
    let all = watched.sum(|_| true);
    // A job that seldom waits for the mount gains little from any change to it.
    if all.count < LEAST_CALLS || all.seconds() < watched.seconds * MOST / 2.0 {
        return Vec::new();
    }
    let most = |calls: Calls| Some(calls).filter(|calls| calls.seconds() >= all.seconds() * MOST);
    let took = |what: &str, calls: Calls| {
        let (share, each) =
            (percent(calls.seconds() / all.seconds()), millis(calls.mean_seconds()));
        [format!(
            "{what} took {share} of the time of all calls: {} of them, at {each} each.",
            calls.count
        )]
    };
    let data = most(watched.sum(moves_data));
    let syncs = most(watched.sum(|name| name == "COMMIT"))
        .filter(|it| it.mean_seconds() >= SLOW_SYNC_SECONDS);
    let names = most(watched.sum(|name| !moves_data(name) && name != "COMMIT")).map(|calls| {
        Finding::new("metadata-bound", Severity::Limit, "The job's time goes to names and attributes, not to data.")
            .because(took("Calls that move no data", calls))
            .fixed_by("A faster link will not help. Use fewer and larger files, or work on more of them at once.", Vec::new())
    });
    let small = data.filter(|calls| calls.bytes / calls.count.max(1) < SMALL_CALL_BYTES).map(|calls| {
        let title = format!("The job moves only {} in each call.", size(calls.bytes / calls.count.max(1)));
        Finding::new("small-calls", Severity::Limit, title)
            .because(took("READ and WRITE", calls))
            .fixed_by("Read and write in larger pieces, sync less often, or keep more calls in flight.", Vec::new())
    });
    let queued = (all.queued_millis > all.round_trip_millis).then(|| {
        let share = percent(all.queued_millis as f64 / 1e3 / all.seconds());
        Finding::new("client-queue", Severity::Advice, "Calls wait in the client for longer than for the server.")
            .because([format!("They spent {share} of their time waiting to be sent.")])
            .fixed_by("The link, the connection or the slot table is full. Without --watch, the doctor says which.", Vec::new())
    });
    let syncs = syncs.map(|calls| slow_sync_finding().because(took("COMMIT", calls)));
    [names, small, syncs, queued].into_iter().flatten().collect()
}
