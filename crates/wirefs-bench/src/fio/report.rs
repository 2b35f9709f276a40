//! The results of jobs, as text and as JSON with fio's keys.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, io};

use serde_json::{Map, Value, json};

use super::job::Job;
use crate::outcome::{Outcome, Transfers, per_second};
use crate::units;

/// fio's default list.
const JSON_PERCENTILES: &[f64] = &[
    1.0, 5.0, 10.0, 20.0, 30.0, 40.0, 50.0, 60.0, 70.0, 80.0, 90.0, 95.0, 99.0, 99.5, 99.9, 99.95,
    99.99,
];
const TEXT_PERCENTILES: &[f64] = &[50.0, 99.0, 99.9];
/// A thread this busy is what limits the figure.
const SATURATED: f64 = 0.95;

/// What [`Jobs::run`](super::Jobs::run) measured. It displays as text.
pub struct Report {
    pub(super) entries: Vec<Entry>,
    pub(super) interrupted: bool,
    warnings: Vec<String>,
}

/// One stream, or with `group_reporting` a group under the name of its first job.
pub(super) struct Entry {
    pub job: Job,
    pub streams: u32,
    pub outcome: Outcome,
}

impl Report {
    pub(super) fn new(warnings: Vec<String>) -> Self {
        Self { entries: Vec::new(), interrupted: false, warnings }
    }

    /// The report with the keys of `fio --output-format=json`, and a few more.
    pub fn json(&self) -> Value {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        json!({
            "wirefs version": env!("CARGO_PKG_VERSION"),
            "timestamp": now.as_secs(),
            "timestamp_ms": now.as_millis() as u64,
            "interrupted": self.interrupted,
            "warnings": self.warnings,
            "jobs": self.entries.iter().map(Entry::json).collect::<Vec<_>>(),
        })
    }

    /// What a reader of the figures should know, each with its job's name.
    pub fn cautions(&self) -> Vec<String> {
        let mut cautions = Vec::new();
        for entry in &self.entries {
            for caution in entry.cautions() {
                let line = format!("job {:?}: {caution}", entry.job.load.name);
                if !cautions.contains(&line) {
                    cautions.push(line);
                }
            }
        }
        cautions
    }
}

impl Entry {
    fn cautions(&self) -> impl Iterator<Item = String> {
        let outcome = &self.outcome;
        let first = match outcome.operations() {
            0 if self.job.load.create_only => None,
            0 => Some("no operation ran".into()),
            _ => outcome.cache.warning(),
        };
        let errors = outcome.errors.map(|(count, first)| {
            format!(
                "{count} operations failed, the first with: {}",
                io::Error::from_raw_os_error(first)
            )
        });
        first.into_iter().chain(errors).chain(outcome.warnings.iter().cloned())
    }

    /// The limits that an application using the client library has, and this run had not.
    fn lifted(&self) -> impl Iterator<Item = &'static str> {
        let sessions = self.outcome.connection.is_some() && self.streams > 1;
        let commits = "commits wait for the job's syncs; with uncommitted=134217728 in the URL \
                       they come as in an application";
        let own = "each stream has a session of its own, as separate processes do";
        self.outcome.defers_commits.then_some(commits).into_iter().chain(sessions.then_some(own))
    }

    fn cpu_percent(&self, time: Duration) -> f64 {
        100.0 * per_second(time.as_nanos() as u64, self.outcome.stream_time) / 1e9
    }

    fn json(&self) -> Value {
        let outcome = &self.outcome;
        let options: Map<_, _> =
            self.job.written.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
        let (errors, first_error) = outcome.errors.unwrap_or_default();
        json!({
            "jobname": self.job.load.name,
            "groupid": self.job.load.group,
            "error": 0,
            "total_err": errors,
            "first_error": first_error,
            "latency_depth": outcome.latency_depth.unwrap_or(self.job.load.depth),
            "steadystate": outcome.is_steady.map(|is_steady| json!({"attained": u8::from(is_steady)})),
            "elapsed": outcome.elapsed.as_secs_f64().ceil() as u64,
            "job options": options,
            "read": self.direction_json(&outcome.read),
            "write": self.direction_json(&outcome.write),
            "trim": self.direction_json(&Transfers::default()),
            "sync": {
                "total_ios": outcome.sync.operations,
                "lat_ns": self.latency_json(&outcome.sync),
            },
            "job_runtime": outcome.stream_time.as_millis() as u64,
            "usr_cpu": self.cpu_percent(outcome.cpu.user),
            "sys_cpu": self.cpu_percent(outcome.cpu.system),
            "cpu_ns_per_op": outcome.cpu_per_operation().map(|time| time.as_nanos() as u64),
            "verified_bytes": outcome.verified_bytes,
            "engine": outcome.engine,
            "connection": outcome.connection,
            "lifted": self.lifted().collect::<Vec<_>>(),
            "cache": outcome.cache.name(),
            "warnings": self.cautions().collect::<Vec<_>>(),
        })
    }

    fn direction_json(&self, transfers: &Transfers) -> Value {
        let elapsed = if transfers.operations > 0 { self.outcome.elapsed } else { Duration::ZERO };
        let bytes_per_second = per_second(transfers.bytes, elapsed) as u64;
        let latency = self.latency_json(transfers);
        json!({
            "io_bytes": transfers.bytes,
            "io_kbytes": transfers.bytes / 1024,
            "bw_bytes": bytes_per_second,
            "bw": bytes_per_second / 1024,
            "iops": per_second(transfers.operations, elapsed),
            "runtime": elapsed.as_millis() as u64,
            "total_ios": transfers.operations,
            "clat_ns": latency,
            "lat_ns": latency,
        })
    }

    fn latency_json(&self, transfers: &Transfers) -> Value {
        let histogram = &transfers.latency_ns;
        let percentile =
            |&share: &f64| (format!("{share:.6}"), json!(histogram.value_at_percentile(share)));
        let shares = self.job.percentiles.as_deref().unwrap_or(JSON_PERCENTILES);
        json!({
            "min": histogram.min(),
            "max": histogram.max(),
            "mean": histogram.mean(),
            "stddev": histogram.stdev(),
            "N": transfers.operations,
            "percentile": shares.iter().map(percentile).collect::<Map<_, _>>(),
        })
    }

    fn latency_text(&self, transfers: &Transfers) -> String {
        let shares = self.job.percentiles.as_deref().unwrap_or(TEXT_PERCENTILES);
        let percentiles: String = shares
            .iter()
            .map(|&share| format!("p{share} {}, ", units::time(transfers.latency(share))))
            .collect();
        format!("latency {percentiles}max {}", units::time(transfers.latency(100.0)))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (load, outcome) = (&self.job.load, &self.outcome);
        let caching = if load.direct { "direct" } else { "buffered" };
        let how = outcome.connection.clone().unwrap_or(format!("{}, {caching}", outcome.engine));
        let streams =
            if self.streams > 1 { format!(", {} streams", self.streams) } else { "".into() };
        let (pattern, mut block) = (load.pattern.name(), units::size(load.block_bytes));
        if load.least_block_bytes() < load.block_bytes {
            block = format!("{} to {block}", units::size(load.least_block_bytes()));
        }
        let (name, depth) = (load.name.escape_debug(), load.depth);
        writeln!(out, "{name}: {pattern} {block}, depth {depth}{streams}, {how}")?;
        for (label, transfers) in [("read", &outcome.read), ("write", &outcome.write)] {
            if transfers.operations > 0 {
                writeln!(
                    out,
                    "  {label:<6} {}, {} IOPS, {} in {}\n         {}",
                    units::speed(per_second(transfers.bytes, outcome.elapsed)),
                    units::number(per_second(transfers.operations, outcome.elapsed)),
                    units::size(transfers.bytes),
                    units::time(outcome.elapsed),
                    self.latency_text(transfers),
                )?;
            }
        }
        if let syncs @ 1.. = outcome.sync.operations {
            writeln!(out, "  sync   {syncs}, {}", self.latency_text(&outcome.sync))?;
        }
        if let bytes @ 1.. = outcome.verified_bytes {
            writeln!(out, "  verify {} as written", units::size(bytes))?;
        }
        if let Some(depth) = outcome.latency_depth {
            writeln!(
                out,
                "  depth  {depth}, for a latency of {}",
                units::time(load.latency_target.latency)
            )?;
        }
        if let Some(is_steady) = outcome.is_steady {
            writeln!(out, "  steady state was {}reached", if is_steady { "" } else { "not " })?;
        }
        for limit in self.lifted() {
            writeln!(out, "  lifted {limit}")?;
        }
        let Some(cost) = outcome.cpu_per_operation() else {
            return writeln!(out, "  cpu    too little to measure");
        };
        writeln!(
            out,
            "  cpu    {} per operation; user {:.0}%, system {:.0}%{}",
            units::time(cost),
            self.cpu_percent(outcome.cpu.user),
            self.cpu_percent(outcome.cpu.system),
            if outcome.cpu.busiest_thread >= SATURATED { "; a core was saturated" } else { "" },
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entries.iter().try_for_each(|entry| entry.fmt(out))
    }
}
