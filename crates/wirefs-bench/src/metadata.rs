//! Rates of creating, examining and deleting empty files, as bonnie++ measures them.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, io};

use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::fio::Jobs;
use crate::folder::{self, Folder, Purpose};
use crate::order::Shuffle;
use crate::outcome::{Transfers, per_second};
use crate::stream::Control;
use crate::{Bench, Target, phase, units};

const MAX_FILES: u64 = 100_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Create,
    Stat,
    Delete,
}

const ACTIONS: [(&str, Action); 3] =
    [("create", Action::Create), ("stat", Action::Stat), ("delete", Action::Delete)];

/// The results of a metadata run. It displays as a table.
pub struct MetadataRates {
    rows: Vec<Row>,
    is_local: bool,
}

struct Row {
    order: &'static str,
    action: &'static str,
    calls: Transfers,
    elapsed: Duration,
}

/// One stream's folder, and which of its files exist.
struct Shelf {
    path: PathBuf,
    present: Vec<AtomicBool>,
}

impl MetadataRates {
    /// Each stream of the one job in `jobs` takes `files` files through their life in a new folder
    /// of its own: first in the order of their names, and then at random.
    pub fn run(bench: &mut Bench, jobs: &Jobs, files: u64) -> Result<Self> {
        let (target, template) = jobs.template()?;
        if !(1..=MAX_FILES).contains(&files.saturating_mul(template.streams.into())) {
            return Err(Error::Usage(format!("files times numjobs must be from 1 to {MAX_FILES}")));
        }
        let (folder, None) = folder::open(target, Purpose::Housekeeping)? else {
            return Err(Error::Usage(format!("{target} is a file; metadata rates need a folder")));
        };
        let (mut shelves, mut rows) = (Vec::new(), Vec::new());
        let mut measure = || {
            for _ in 0..template.streams {
                shelves.push(Shelf::create(&*folder, &template.directories[0], files)?);
            }
            for (order, is_random) in [("sequential", false), ("random", true)] {
                for (name, action) in ACTIONS {
                    let (calls, elapsed) =
                        pass(target, &shelves, action, is_random, &bench.control())?;
                    bench.check_cancelled()?;
                    rows.push(Row { order, action: name, calls, elapsed });
                }
            }
            Ok(())
        };
        let measured: Result<()> = measure();
        let removed: Vec<_> = shelves.iter().map(|shelf| shelf.remove(&*folder)).collect();
        removed.into_iter().collect::<Result<()>>().and(measured)?;
        Ok(Self { rows, is_local: matches!(target, Target::Local(_)) })
    }

    /// The rates, under `metadata`, by order and action.
    pub fn json(&self) -> Value {
        let mut orders = json!(Map::new());
        for row in &self.rows {
            let latency = |share| row.calls.latency(share).as_nanos() as u64;
            orders[row.order][row.action] = json!({
                "total_ios": row.calls.operations,
                "iops": per_second(row.calls.operations, row.elapsed),
                "lat_ns": { "percentile": { "50.000000": latency(50.0), "99.000000": latency(99.0) } },
            });
        }
        json!({ "metadata": orders, "warnings": self.cautions() })
    }

    /// What a reader of the figures should know.
    pub fn cautions(&self) -> Vec<String> {
        let caution = "stat may be answered from this host's cache, and nothing was synced: a local \
                       file system makes names durable later, an NFS server before it replies";
        self.is_local.then(|| caution.into()).into_iter().collect()
    }
}

/// One action on every file of every shelf: the calls, and the time that the slowest stream took.
fn pass(
    target: &Target,
    shelves: &[Shelf],
    action: Action,
    is_random: bool,
    control: &Control,
) -> Result<(Transfers, Duration)> {
    let streams = phase::together(shelves, &control.halt, |shelf, line| {
        let (folder, _) = folder::open(target, Purpose::Housekeeping)?;
        let count = shelf.present.len() as u64;
        let (mut calls, mut shuffle) = (Transfers::default(), Shuffle::new(count, action as u64));
        line.wait();
        let started = Instant::now();
        for turn in (0..count).take_while(|_| !control.is_stopped()) {
            let index = if is_random { shuffle.next() } else { turn };
            let issued = Instant::now();
            shelf.act(&*folder, action, index as usize)?;
            calls.record(0, issued.elapsed());
        }
        Ok((calls, started.elapsed()))
    })?;
    let mut all = Transfers::default();
    streams.iter().for_each(|(calls, _)| all.add(calls));
    Ok((all, streams.iter().map(|&(_, elapsed)| elapsed).max().unwrap_or_default()))
}

impl Shelf {
    fn create(folder: &dyn Folder, parent: &Path, files: u64) -> Result<Self> {
        loop {
            let path = parent.join(format!("wirefs-bench.{:08x}", fastrand::u32(..)));
            match folder.create_folder(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => {
                    folder.named("create", &path, result)?;
                    return Ok(Self { path, present: (0..files).map(|_| false.into()).collect() });
                }
            }
        }
    }

    fn act(&self, folder: &dyn Folder, action: Action, index: usize) -> Result<()> {
        let name = self.path.join(format!("{index:010}"));
        match action {
            Action::Create => folder.named("create", &name, folder.create(&name)),
            Action::Stat => folder.named("look up", &name, folder.entry(&name).map(drop)),
            Action::Delete => folder.named("remove", &name, folder.remove(&name)),
        }?;
        self.present[index].store(action != Action::Delete, Relaxed);
        Ok(())
    }

    /// Removes our files by name, so that anything that others put in the folder stays.
    fn remove(&self, folder: &dyn Folder) -> Result<()> {
        let mut present =
            (0..self.present.len()).filter(|&index| self.present[index].load(Relaxed));
        present.try_for_each(|index| self.act(folder, Action::Delete, index))?;
        folder.named("remove", &self.path, folder.remove_folder(&self.path))
    }
}

impl fmt::Display for MetadataRates {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:<18}{:>12}{:>12}{:>12}", "", "files/s", "p50", "p99")?;
        for Row { order, action, calls, elapsed } in &self.rows {
            let rate = units::number(per_second(calls.operations, *elapsed));
            let [median, tail] = [50.0, 99.0].map(|share| units::time(calls.latency(share)));
            writeln!(out, "{order:<11}{action:<7}{rate:>12}{median:>12}{tail:>12}")?;
        }
        Ok(())
    }
}
