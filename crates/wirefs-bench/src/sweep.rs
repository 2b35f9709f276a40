//! Speed over a grid of file and record sizes, as iozone measures it.

use std::fmt;

use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::fio::Jobs;
use crate::{Bench, Cache, Pattern, Workload, units};

/// In order: the name, the pattern, and whether the file is first dropped from this host's cache.
const TESTS: [(&str, Pattern, bool); 6] = [
    ("write", Pattern::Write, true),
    ("rewrite", Pattern::Write, false),
    ("read", Pattern::Read, true),
    ("reread", Pattern::Read, false),
    ("randread", Pattern::RandomRead, true),
    ("randwrite", Pattern::RandomWrite, true),
];

/// The results of a sweep. It displays as a table.
pub struct Sweep {
    rows: Vec<Row>,
    warnings: Vec<String>,
}

struct Row {
    file_bytes: u64,
    record_bytes: u64,
    cells: Vec<Cell>,
}

struct Cell {
    bytes_per_second: f64,
    operations_per_second: f64,
    cache: Cache,
}

impl Sweep {
    /// Runs each test for each file size and each record size that fits in it, on a new file.
    ///
    /// The one job in `jobs` gives all else. Writes end with a sync. If the bench is cancelled, the
    /// rows that were finished remain.
    pub fn run(bench: &mut Bench, jobs: &Jobs, files: &[u64], records: &[u64]) -> Result<Self> {
        let (target, template) = jobs.template()?;
        let pairs =
            files.iter().flat_map(|&file| records.iter().map(move |&record| (file, record)));
        let pairs: Vec<_> = pairs.filter(|(file, record)| record <= file).collect();
        if pairs.is_empty() {
            return Err(Error::Usage("every record size is larger than every file size".into()));
        }
        if !template.filenames.is_empty() || crate::folder::is_file(target)? {
            return Err(Error::Usage("a sweep makes its own files; give it a folder".into()));
        }
        let mut sweep = Self { rows: Vec::new(), warnings: Vec::new() };
        for (file_bytes, record_bytes) in pairs {
            let cell = |(_, pattern, invalidate)| {
                let outcome = bench.run(
                    target,
                    &Workload {
                        pattern,
                        invalidate,
                        block_bytes: record_bytes,
                        block_sizes: None,
                        file_bytes: None,
                        size_bytes: Some(file_bytes),
                        end_fsync: true,
                        keep_files: false,
                        ..template.clone()
                    },
                )?;
                sweep.warnings.extend(outcome.warnings.iter().cloned());
                Ok(Cell {
                    bytes_per_second: outcome.bytes_per_second(),
                    operations_per_second: outcome.operations_per_second(),
                    cache: outcome.cache,
                })
            };
            match TESTS.into_iter().map(cell).collect() {
                Err(Error::Cancelled) if !sweep.rows.is_empty() => break,
                cells => sweep.rows.push(Row { file_bytes, record_bytes, cells: cells? }),
            }
            bench.remove_files()?;
        }
        sweep.warnings.sort();
        sweep.warnings.dedup();
        Ok(sweep)
    }

    /// The rows, under `sweep`.
    pub fn json(&self) -> Value {
        let row = |row: &Row| {
            let mut object = Map::new();
            object.insert("file_bytes".into(), row.file_bytes.into());
            object.insert("record_bytes".into(), row.record_bytes.into());
            for ((name, ..), cell) in TESTS.iter().zip(&row.cells) {
                let figures = json!({
                    "bw_bytes": cell.bytes_per_second as u64,
                    "iops": cell.operations_per_second,
                    "cache": cell.cache.name(),
                });
                object.insert((*name).into(), figures);
            }
            object
        };
        json!({ "sweep": self.rows.iter().map(row).collect::<Vec<_>>(), "warnings": self.warnings })
    }

    /// What a reader of the figures should know, beyond the marks in the table.
    pub fn cautions(&self) -> Vec<String> {
        self.warnings.clone()
    }
}

/// A cell's mark and its footnote.
fn mark(cache: Cache) -> Option<(char, &'static str)> {
    match cache {
        Cache::Bypassed => None,
        Cache::Hit(_) | Cache::Unsynced | Cache::Memory => {
            Some(('*', "measured this host's memory or cache, not the storage"))
        }
        Cache::ServerMayCache | Cache::Unknown => Some((
            '?',
            "may have measured a cache that cannot be seen from here, such as a server's",
        )),
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "MiB/s\n{:>8} {:>8}", "file", "record")?;
        TESTS.iter().try_for_each(|(name, ..)| write!(out, "{name:>9} "))?;
        let mut footnotes = std::collections::BTreeSet::new();
        for row in &self.rows {
            write!(
                out,
                "\n{:>8} {:>8}",
                units::size(row.file_bytes),
                units::size(row.record_bytes)
            )?;
            for cell in &row.cells {
                let (speed, mark) = (cell.bytes_per_second / f64::from(1 << 20), mark(cell.cache));
                write!(out, "{:>9}{}", units::number(speed), mark.map_or(' ', |mark| mark.0))?;
                footnotes.extend(mark);
            }
        }
        writeln!(out)?;
        footnotes.iter().try_for_each(|(mark, note)| writeln!(out, "{mark} {note}"))
    }
}
