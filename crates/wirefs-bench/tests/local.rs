//! Workloads on a local folder: what they move, and which files they leave alone.

use std::fs;
use std::path::Path;
use std::time::Duration;

use wirefs_bench::{Bench, Cancel, Error, Pattern, Target, Workload};

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn bench() -> (tempfile::TempDir, Target, Bench) {
    let folder = tempfile::tempdir().unwrap();
    let target = Target::from(folder.path());
    (folder, target, Bench::new(Cancel::default()))
}

#[test]
fn every_pattern_moves_its_size_at_any_depth_and_block_size() {
    use Pattern::*;
    let (folder, target, mut bench) = bench();
    for pattern in [Read, Write, ReadWrite, RandomRead, RandomWrite, RandomReadWrite] {
        for (depth, block) in [(1, 4000), (4, 4096), (1, (1 << 20) + 5), (2, (1 << 20) + 5)] {
            let mut workload = Workload::new(pattern, block, 3 * block + 1);
            (workload.depth, workload.streams) = (depth, 2);
            let outcome = bench.run(&target, &workload).unwrap();
            assert_eq!((outcome.operations(), outcome.bytes()), (6, 6 * block), "{workload:?}");
            assert!(outcome.latency(50.0) > Duration::ZERO);
        }
    }
    assert_eq!(names(folder.path()), ["wirefs-bench.0.0", "wirefs-bench.1.0"]);
    bench.close().unwrap();
    assert_eq!(names(folder.path()), [""; 0]);
}

#[test]
fn a_file_that_happens_to_have_the_usual_name_is_left_alone() {
    let (folder, target, mut bench) = bench();
    let theirs = folder.path().join("wirefs-bench.0.0");
    fs::write(&theirs, "precious").unwrap();
    for pattern in [Pattern::Write, Pattern::Read] {
        assert_eq!(bench.run(&target, &Workload::new(pattern, 512, 4096)).unwrap().bytes(), 4096);
    }
    drop(bench);
    assert_eq!(names(folder.path()), ["wirefs-bench.0.0"]);
    assert_eq!(fs::read(theirs).unwrap(), b"precious");
}

#[test]
fn a_named_file_is_changed_only_by_a_write_and_never_removed() {
    let (folder, target, mut bench) = bench();
    let theirs = folder.path().join("data");
    fs::write(&theirs, "precious").unwrap();
    let mut workload = Workload::new(Pattern::Read, 4, 4096);
    workload.filenames = vec!["data".into()];
    let error = bench.run(&target, &workload).unwrap_err().to_string();
    assert!(error.contains("holds 8 bytes, but 4096 are needed"), "{error}");
    workload.size_bytes = None;
    assert_eq!(bench.run(&target, &workload).unwrap().read.bytes, 8);
    assert_eq!(fs::read(&theirs).unwrap(), b"precious");

    bench.run(&Target::from(&*theirs), &Workload::new(Pattern::Write, 4, 4)).unwrap();
    bench.close().unwrap();
    let after = fs::read(theirs).unwrap();
    assert!(!after.starts_with(b"prec") && after.ends_with(b"ious"), "{after:?}");
}

#[test]
fn a_file_put_in_place_of_ours_is_not_removed() {
    let (folder, target, mut bench) = bench();
    bench.run(&target, &Workload::new(Pattern::Write, 512, 512)).unwrap();
    fs::write(folder.path().join("new"), "theirs").unwrap();
    fs::rename(folder.path().join("new"), folder.path().join("wirefs-bench.0.0")).unwrap();
    bench.close().unwrap();
    assert_eq!(names(folder.path()), ["wirefs-bench.0.0"]);
}

#[test]
fn a_read_after_an_unfinished_write_finds_data_not_holes() {
    let (folder, target, mut bench) = bench();
    let mut workload = Workload::new(Pattern::RandomWrite, 4096, 1 << 20);
    workload.runtime = Some(Duration::from_nanos(1));
    bench.run(&target, &workload).unwrap();
    bench.run(&target, &Workload::new(Pattern::Read, 4096, 1 << 20)).unwrap();
    let data = fs::read(folder.path().join("wirefs-bench.0.0")).unwrap();
    assert_eq!(data.len(), 1 << 20);
    assert!(data.chunks(4096).all(|block| block != [0; 4096]));
}

#[test]
fn rereading_a_small_file_is_not_passed_off_as_the_storage() {
    let (_folder, target, mut bench) = bench();
    let mut workload = Workload::new(Pattern::Read, 4096, 1 << 16);
    bench.run(&target, &workload).unwrap();
    workload.invalidate = false;
    assert!(bench.run(&target, &workload).unwrap().cache.warning().is_some());
    workload.pattern = Pattern::Write;
    assert!(bench.run(&target, &workload).unwrap().cache.warning().is_some());
}

#[test]
fn cancelling_ends_a_long_run() {
    let (folder, cancel) = (tempfile::tempdir().unwrap(), Cancel::default());
    let mut workload = Workload::new(Pattern::Write, 4096, 1 << 16);
    (workload.time_based, workload.runtime) = (true, Some(Duration::from_secs(3600)));
    std::thread::scope(|scope| {
        let run = scope.spawn(|| Bench::new(cancel.clone()).run(&folder.path().into(), &workload));
        while names(folder.path()).is_empty() {
            std::thread::yield_now();
        }
        cancel.cancel();
        assert!(matches!(run.join().unwrap(), Err(Error::Cancelled)));
    });
    assert_eq!(names(folder.path()), [""; 0]);
}
