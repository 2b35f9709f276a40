//! The client under pNFS files layouts, among them kinds that our own server never gives.

use std::fs;
use std::time::Duration;

use wirefs_client::{Client, File};
use wirefs_proto::nfs4::{Op, Status, layout_util};

use crate::commands::succeeds;
use crate::site::{Site, noise};
use crate::striper::{Cluster, Fault, MDS, Script, UNIT};

const MIB: usize = 1 << 20;
/// Past what a small file holds, and off every border.
const START: usize = MIB + 100;

async fn connect(site: &Site, cluster: &Cluster) -> Client {
    Client::connect(&site.url_at(cluster.metadata_server.port, "").parse().unwrap()).await.unwrap()
}

async fn write(client: &Client, file: &File, offset: usize, data: &[u8]) {
    let mut buffer = client.buffer(data.len()).unwrap();
    buffer.copy_from_slice(data);
    file.write_at(buffer, offset as u64).await.unwrap();
}

async fn read(client: &Client, file: &File, offset: usize, len: usize) -> Vec<u8> {
    file.read_at(client.buffer(len).unwrap(), offset as u64).await.unwrap().to_vec()
}

async fn until(cluster: &Cluster, holds: impl Fn(&Script) -> bool) {
    let wait = async {
        while !holds(&cluster.script()) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

fn stored(site: &Site) -> Vec<u8> {
    fs::read(site.export.join("file")).unwrap().split_off(START)
}

#[test]
fn cp_stripes_large_files_and_asks_nothing_about_small_ones() {
    let (site, data) = (Site::new(), noise(6 * MIB + 5));
    let cluster = Cluster::start(&site);
    let url = |rest| site.url_at(cluster.metadata_server.port, rest);
    fs::write(site.local.join("small"), &data[..MIB]).unwrap();
    fs::write(site.local.join("large"), &data).unwrap();
    succeeds(&site, &["cp", "small", &url("")]);
    succeeds(&site, &["cp", "large", &url("?pnfs=false")]);
    assert_eq!(cluster.script().count(MDS, Op::LayoutGet), 0);

    succeeds(&site, &["cp", "large", &url("striped")]);
    succeeds(&site, &["cp", &url("striped"), "back"]);
    assert!(fs::read(site.export.join("striped")).unwrap() == data);
    assert!(fs::read(site.local.join("back")).unwrap() == data);
    let script = cluster.script();
    for (who, op, offset) in script.seen.iter().filter(|seen| seen.0 != MDS) {
        let is_data = matches!(op, Op::Read | Op::Write);
        assert!(!is_data || *who == (*offset as usize / UNIT + 1) % 3, "{who} {op:?} {offset}");
    }
    for who in 0..3 {
        assert!(script.count(who, Op::Read).min(script.count(who, Op::Write)) >= 25);
        assert_eq!([Op::Commit, Op::DestroyClientid].map(|op| script.count(who, op)), [1, 2]);
    }
    assert!(script.seen.contains(&(MDS, Op::LayoutCommit, data.len() as u64 - 1)));
    assert_eq!([Op::LayoutGet, Op::LayoutReturn].map(|op| script.count(MDS, op)), [2, 2]);
}

#[tokio::test]
async fn dense_stripes_land_in_their_own_files_and_a_hole_is_not_the_end() {
    let (site, data) = (Site::new(), noise(MIB));
    let cluster = Cluster::start(&site);
    let client = connect(&site, &cluster).await;
    for name in ["0", "1", "2"] {
        client.create(name).await.unwrap().close().await.unwrap();
        let mut script = cluster.script();
        let handle = script.last_handle.clone();
        script.handles.push(handle);
    }
    cluster.script().util = layout_util::DENSE;
    let file = client.create("file").await.unwrap();
    file.set_len(4 * MIB as u64).await.unwrap();
    write(&client, &file, 18 * UNIT, &data).await;
    for (unit, wanted) in (18..).zip(data.chunks(UNIT)) {
        let part = fs::read(site.export.join(((unit + 1) % 3).to_string())).unwrap();
        assert!(part[unit / 3 * UNIT..][..UNIT] == *wanted, "unit {unit}");
    }
    assert!(read(&client, &file, 18 * UNIT + 9, MIB).await == [&data[9..], &[0; 9]].concat());
    assert_eq!(read(&client, &file, 4 * MIB - 5, 100).await, [0; 5]);
}

#[tokio::test]
async fn short_segments_thresholds_and_commits_through_the_metadata_server_are_heeded() {
    let (site, data) = (Site::new(), noise(MIB));
    let cluster = Cluster::start(&site);
    cluster.script().util = layout_util::COMMIT_THROUGH_MDS;
    cluster.script().segment_bytes = Some(MIB as u64);
    cluster.script().threshold_bytes = 3 * MIB as u64;
    let client = connect(&site, &cluster).await;
    let file = client.create("file").await.unwrap();
    write(&client, &file, START, &data).await;
    assert_eq!(cluster.script().count(MDS, Op::LayoutGet), 0);
    write(&client, &file, START + 2 * MIB, &data).await;
    file.close().await.unwrap();
    assert!(stored(&site) == [&data[..], &[0; MIB], &data].concat());
    let script = cluster.script();
    assert_eq!(
        [Op::Write, Op::Commit, Op::LayoutGet, Op::LayoutCommit].map(|op| script.count(MDS, op)),
        [1, 1, 2, 2]
    );
    assert!((0..3).all(|who| script.count(who, Op::Commit) == 0));
}

#[tokio::test]
async fn what_a_data_server_loses_or_refuses_goes_to_the_metadata_server() {
    for fault in [Fault::Forgets, Fault::Dies, Fault::Fences] {
        let (site, data) = (Site::new(), noise(MIB));
        let cluster = Cluster::start(&site);
        cluster.script().fault = Some((1, fault));
        let client = connect(&site, &cluster).await;
        let file = client.create("file").await.unwrap();
        write(&client, &file, START, &data).await;
        file.sync().await.unwrap();
        assert!(stored(&site) == data, "{fault:?}");
        assert!(read(&client, &file, START, MIB).await == data, "{fault:?}");

        cluster.script().fault = None;
        let before = cluster.script().count(1, Op::Read);
        for _ in 0..600 {
            if cluster.script().count(1, Op::Read) == before {
                assert!(read(&client, &file, START, MIB).await == data);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        assert!(cluster.script().count(1, Op::Read) > before, "{fault:?}: it is not used again");
    }
}

#[tokio::test]
async fn a_read_never_misses_a_write_that_a_lost_data_server_had() {
    let (site, data) = (Site::new(), noise(MIB));
    let mut cluster = Cluster::start(&site);
    cluster.script().fault = Some((1, Fault::Dies));
    let client = connect(&site, &cluster).await;
    let file = client.create("file").await.unwrap();
    write(&client, &file, START, &data).await;
    cluster.data_servers.remove(1);
    assert!(read(&client, &file, START, MIB).await == data);
}

#[tokio::test]
async fn a_refused_layout_or_layout_commit_loses_nothing() {
    use Status::{BadLayout, LayoutTryLater, LayoutUnavailable, NoEnt};
    for (refusal, writes_again) in [
        ((Op::LayoutGet, LayoutUnavailable), false),
        ((Op::LayoutGet, LayoutTryLater), false),
        ((Op::GetDeviceInfo, NoEnt), false),
        ((Op::LayoutCommit, BadLayout), true),
    ] {
        let (site, data) = (Site::new(), noise(MIB));
        let cluster = Cluster::start(&site);
        cluster.script().refusal = Some(refusal);
        let client = connect(&site, &cluster).await;
        let file = client.create("file").await.unwrap();
        write(&client, &file, START, &data).await;
        file.close().await.unwrap();
        let script = cluster.script();
        assert!(stored(&site) == data && script.count(MDS, Op::Write) > 0, "{refusal:?}");
        assert_eq!(script.count(0, Op::Write) > 0, writes_again, "{refusal:?}");
    }
}

#[tokio::test]
async fn a_recalled_layout_is_committed_and_returned_by_an_idle_file() {
    let (site, data) = (Site::new(), noise(MIB));
    let cluster = Cluster::start(&site);
    let client = connect(&site, &cluster).await;
    let file = client.create("file").await.unwrap();
    write(&client, &file, START, &data).await;
    cluster.script().seen.clear();
    cluster.script().wants_to_recall = true;
    client.ping().await.unwrap();
    until(&cluster, |script| {
        script.count(MDS, Op::LayoutReturn) == 1 && script.recall_status.is_some()
    })
    .await;
    let calls: Vec<_> =
        cluster.script().seen.iter().map(|seen| seen.1).filter(|op| *op != Op::Sequence).collect();
    assert_eq!(calls, [Op::Commit, Op::Commit, Op::Commit, Op::LayoutCommit, Op::LayoutReturn]);
    assert_eq!(cluster.script().recall_status, Some(Status::Ok));
    while cluster.script().count(MDS, Op::LayoutGet) == 0 {
        write(&client, &file, START, &data).await;
    }
}

#[tokio::test]
async fn a_reader_that_opened_nothing_is_striped_and_leaves_nothing_open() {
    let (site, data) = (Site::new(), noise(3 * MIB));
    fs::write(site.export.join("file"), &data).unwrap();
    let cluster = Cluster::start(&site);
    let client = connect(&site, &cluster).await;
    assert!(client.read("file").await.unwrap() == data);
    until(&cluster, |script| script.count(MDS, Op::Close) == 1).await;
    assert!(cluster.script().count(2, Op::Read) > 10);
}
