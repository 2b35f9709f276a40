//! fio's JSON, and that of `wirefs bench`, which has the same keys.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Import, Parsed};
use crate::report::{Direction, Layer, Rung};
use crate::units::KIB;

type Options = BTreeMap<String, Value>;

#[derive(Deserialize)]
struct Output {
    #[serde(default, rename = "global options")]
    options: Options,
    #[serde(alias = "client_stats")]
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
struct Job {
    jobname: String,
    #[serde(default)]
    groupid: u64,
    #[serde(default)]
    error: i64,
    #[serde(default, rename = "job options")]
    options: Options,
    read: Transfers,
    write: Transfers,
}

#[derive(Deserialize)]
struct Transfers {
    /// Absent before fio 3.
    bw_bytes: Option<f64>,
    /// KiB a second.
    #[serde(default)]
    bw: f64,
}

pub(super) fn parse(text: &str) -> Parsed {
    // fio prints its warnings, and with `normal,json` its plain report, around the JSON.
    let key = text.find("\"fio version\"").unwrap_or(0);
    let start =
        if text.trim_start().starts_with('{') { 0 } else { text[..key].rfind('{').unwrap_or(0) };
    let output = Output::deserialize(&mut serde_json::Deserializer::from_str(&text[start..]))
        .map_err(|error| format!("fio's JSON is damaged: {error}"))?;

    // The clones that `numjobs` makes run together, and are listed one by one.
    let mut import = Import::default();
    for clones in output.jobs.chunk_by(|a, b| (a.groupid, &a.jobname) == (b.groupid, &b.jobname)) {
        let job = &clones[0];
        if clones.iter().any(|job| job.error != 0) {
            import.notes.push(format!("job {:?} ended with an error.", job.jobname));
        }
        let mut rung = Rung::new(Layer::Mount, format!("fio {}", job.jobname), None);
        for direction in Direction::BOTH {
            let transfers = clones.iter().map(|job| [&job.read, &job.write][direction as usize]);
            let rate: f64 = transfers.map(|t| t.bw_bytes.unwrap_or(t.bw * KIB as f64)).sum();
            if rate > 0.0 {
                rung.add_sample(direction, rate).cached = may_be_cached(&output, job, direction);
            }
        }
        import.rungs.extend((rung.read.is_some() || rung.write.is_some()).then_some(rung));
    }
    Ok(import)
}

fn may_be_cached(output: &Output, job: &Job, direction: Direction) -> bool {
    let setting = |name: &str| {
        let value = job.options.get(name).or(output.options.get(name))?;
        Some(!matches!(value.to_string().trim_matches('"'), "0" | "none" | "false"))
    };
    let syncs = ["end_fsync", "fsync_on_close", "fsync", "fdatasync", "sync"];
    let is_synced = direction == Direction::Write && syncs.iter().any(|s| setting(s) == Some(true));
    !(setting("direct") == Some(true) || setting("buffered") == Some(false) || is_synced)
}
