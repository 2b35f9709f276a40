//! Opening a saved report.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use crate::report::{Report, VERSION};
use crate::{Error, Result, verdict};

/// Far above any report or benchmark output, and small enough to refuse a data file quickly.
const INPUT_BYTES_LIMIT: u64 = 64 << 20;

impl Report {
    /// Opens a saved report, and judges its measurements by today's rules.
    pub fn load(path: &Path) -> Result<Self> {
        let unreadable = |cause| Error::Unreadable { path: path.into(), cause };
        let mut report = Self::parse(&read_text(path)?).map_err(unreadable)?;
        report.comparison = None;
        verdict::judge(&mut report);
        Ok(report)
    }

    fn parse(text: &str) -> std::result::Result<Self, String> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
            wirefs: String,
        }
        let not_a_report = |error| format!("not a report saved by `wirefs doctor` ({error})");
        let head: Head = serde_json::from_str(text).map_err(not_a_report)?;
        if head.version > VERSION {
            let Head { version, wirefs } = head;
            return Err(format!("a version {version} report needs wirefs {wirefs:?} or later"));
        }
        serde_json::from_str(text).map_err(not_a_report)
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(INPUT_BYTES_LIMIT + 1).read_to_end(&mut bytes))
        .map_err(Error::io(format!("read {}", path.display())))?;
    if bytes.len() as u64 > INPUT_BYTES_LIMIT {
        let cause = "too large to be a report or a benchmark's output".into();
        return Err(Error::Unreadable { path: path.into(), cause });
    }
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}
