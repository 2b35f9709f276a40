//! Counting, and the text that Prometheus reads.

use std::path::Path;
use std::time::{Duration, Instant};

use super::metrics::Page;
use super::*;
use crate::access::Peer;

fn read(export: ExportSlot, file: u64) -> Record {
    let peer = Peer { address: ([192, 0, 2, 1], 700).into(), rdma: true };
    Record { export, peer, operation: Operation::Read, bytes: 4096, failed: false, uid: 7, file }
}

fn page(watch: &Watch) -> String {
    let mut page = Page::default();
    page.calls(watch);
    page.encode().unwrap()
}

#[test]
fn counts_outlive_their_thread_and_a_path_stays_text() {
    let watch = Watch::new(true);
    let record = read(watch.export_slot(Path::new("/x\"}\n")), 1);
    let (mut living, mut ended) = (watch.meter(), watch.meter());
    living.record(&record, Instant::now() - Duration::from_secs(5));
    ended.record(&Record { failed: true, ..record }, None);
    drop(ended);

    let labels = r#"{export="/x\\042}\\012",operation="read",transport="rdma""#;
    for (name, rest) in [
        ("operations_total", "} 2"),
        ("errors_total", "} 1"),
        ("bytes_total", "} 8192"),
        ("operation_duration_seconds_bucket", r#",le="4.194304"} 0"#),
        ("operation_duration_seconds_bucket", r#",le="+Inf"} 1"#),
    ] {
        let (page, line) = (page(&watch), format!("wirefs_{name}{labels}{rest}\n"));
        assert!(page.contains(&line), "{line} is not in {page}");
    }
}

#[test]
fn labels_are_bounded() {
    let watch = Watch::new(false);
    let mut meter = watch.meter();
    for number in 0..1000 {
        meter.record(&read(watch.export_slot(Path::new(&format!("/{number}"))), 1), None);
    }
    let totals = watch.totals();
    assert_eq!(totals.len(), 257);
    assert_eq!(totals.values().map(|series| series.calls).sum::<u64>(), 1000);
}

#[test]
fn files_are_tallied_only_for_a_viewer_and_a_busy_one_survives_a_crowd() {
    let watch = Watch::new(false);
    let (mut meter, slot) = (watch.meter(), watch.export_slot(Path::new("/x")));
    meter.record(&read(slot, 1), None);
    assert!(meter.start().is_none() && watch.take_tallies().files.is_empty());

    let _viewer = watch.view();
    for file in 2..20_000 {
        meter.record(&read(slot, file), meter.start());
        meter.record(&read(slot, 1), meter.start());
    }
    let files = watch.take_tallies().files;
    assert!(files.len() <= 4096);
    assert_eq!(files[&(slot, 1)].calls, 19_998);
}

#[test]
fn only_the_host_in_a_client_name_names_it_for_eviction() {
    for name in ["Linux NFSv4.2 node7", "Linux NFSv4.1 8f3a/node7", "wirefs node7 3402 d53af277"] {
        assert_eq!(status::host_name(name), Some("node7"));
    }
    assert_eq!(status::host_name("something else node7"), None);
}
