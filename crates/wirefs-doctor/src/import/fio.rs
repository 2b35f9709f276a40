//! fio's JSON, and that of `wirefs bench`, which has the same keys.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Import, Parsed};
use crate::report::{Direction, Layer, Rung, Shape};
use crate::units::KIB;

/// Keys that every report has.
pub const MARKS: [&str; 2] = ["\"fio version\"", "\"wirefs version\""];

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
    read: Option<Transfers>,
    write: Option<Transfers>,
    /// With `unified_rw_reporting`.
    mixed: Option<Transfers>,
}

#[derive(Clone, Copy, Deserialize)]
struct Transfers {
    /// Absent before fio 3.
    bw_bytes: Option<f64>,
    /// KiB a second.
    #[serde(default)]
    bw: f64,
    iops: Option<f64>,
}

impl Transfers {
    fn rate(self) -> f64 {
        self.bw_bytes.unwrap_or(self.bw * KIB as f64)
    }
}

impl Output {
    fn option(&self, job: &Job, name: &str) -> Option<String> {
        let value = job.options.get(name).or(self.options.get(name))?;
        Some(value.to_string().trim_matches('"').into())
    }

    /// A unified figure has a direction only if the job has just one.
    fn transfers(&self, job: &Job, direction: Direction) -> Option<Transfers> {
        let pattern =
            self.option(job, "rw").or(self.option(job, "readwrite")).unwrap_or("read".into());
        let word = pattern.split(':').next()?.trim_start_matches("rand");
        [job.read, job.write][direction as usize]
            .or(job.mixed.filter(|_| word == ["read", "write"][direction as usize]))
    }

    fn shape(&self, clones: &[Job], direction: Direction) -> Option<Shape> {
        let job = &clones[0];
        let number = |name| wirefs_bench::fio::parse_size(&self.option(job, name)?).ok();
        let mean = || {
            self.transfers(job, direction)
                .and_then(|it| Some((it.rate() / it.iops?).round() as u64))
        };
        let block_bytes = number("bs").or(number("blocksize")).or_else(mean)?;
        let streams = (clones.len() as u32).max(number("numjobs").unwrap_or(1) as u32);
        Some(Shape { block_bytes, streams, depth: number("iodepth").unwrap_or(1) as u32 })
    }
}

/// fio prints its warnings, and with `normal,json` its plain report, around the JSON. With
/// `--status-interval` it prints many reports, of which the last is the result.
fn last_report(text: &str) -> Result<Output, String> {
    let (mut rest, mut last) = (text, None);
    while let Some(mark) = MARKS.iter().filter_map(|mark| rest.find(mark)).min() {
        let is_bare = rest.trim_start().starts_with('{');
        let start = if is_bare { 0 } else { rest[..mark].rfind('{').unwrap_or(0) };
        let mut reports = serde_json::Deserializer::from_str(&rest[start..]).into_iter();
        last = reports
            .next()
            .transpose()
            .map_err(|error| format!("fio's JSON is damaged: {error}"))?;
        rest = &rest[start + reports.byte_offset()..];
    }
    last.ok_or("fio's JSON is damaged: its keys are misspelled".into())
}

pub(super) fn parse(text: &str) -> Parsed {
    let output = last_report(text)?;
    // The clones that `numjobs` makes run together, and are listed one by one.
    let mut import = Import::default();
    for clones in output.jobs.chunk_by(|a, b| (a.groupid, &a.jobname) == (b.groupid, &b.jobname)) {
        let job = &clones[0];
        if clones.iter().any(|job| job.error != 0) {
            import.notes.push(format!("job {:?} ended with an error.", job.jobname));
        }
        let mut rung = Rung::new(Layer::Mount, format!("fio {}", job.jobname), None);
        for direction in Direction::BOTH {
            let transfers = clones.iter().filter_map(|job| output.transfers(job, direction));
            if let rate @ 1e-9.. = transfers.map(Transfers::rate).sum::<f64>() {
                let figure = rung.add_sample(direction, rate);
                (figure.cached, figure.shape) =
                    (may_be_cached(&output, job, direction), output.shape(clones, direction));
            }
        }
        if job.mixed.is_some()
            && Direction::BOTH.iter().all(|it| output.transfers(job, *it).is_none())
        {
            return Err(format!(
                "job {:?} adds its reads to its writes; run fio without unified_rw_reporting",
                job.jobname
            ));
        }
        import.rungs.extend((rung.read.is_some() || rung.write.is_some()).then_some(rung));
    }
    Ok(import)
}

fn may_be_cached(output: &Output, job: &Job, direction: Direction) -> bool {
    let setting = |name| Some(!matches!(&*output.option(job, name)?, "0" | "none" | "false"));
    let syncs = ["end_fsync", "fsync_on_close", "fsync", "fdatasync", "sync"];
    let is_synced =
        direction == Direction::Write && syncs.into_iter().any(|s| setting(s) == Some(true));
    !(setting("direct") == Some(true) || setting("buffered") == Some(false) || is_synced)
}
