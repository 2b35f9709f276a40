//! The files that `bench` and `doctor` read: job files, other tools' output and saved reports.

#![no_main]

use std::sync::LazyLock;

use tempfile::NamedTempFile;
use wirefs_bench::Target;
use wirefs_bench::fio::Jobs;
use wirefs_doctor::Report;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = FILE.path();
    std::fs::write(path, bytes).unwrap();
    let _ = Jobs::read(path.parent().map(Target::from).as_ref(), Some(path), &[], true);
    let mut imported = Report::new();
    if imported.import(path).is_ok() {
        imported.to_json();
    }
    if let Ok(saved) = Report::load(path) {
        saved.to_json();
    }
});
