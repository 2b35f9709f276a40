//! Nodes, hosts and referrals, and the round trips that they take.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use wirefs_client::{Client, Host, OpenOptions, Version};

use crate::commands::{fails, names, succeeds, write_all};
use crate::referrer::referring;
use crate::relay::{editing_calls, replace};
use crate::site::{Site, VERSIONS, noise};

#[tokio::test]
async fn a_small_file_takes_one_round_trip() {
    for version in VERSIONS {
        let (site, calls) = (Site::new(), Arc::new(AtomicUsize::new(0)));
        write_all(&site.export, &["a/b/c/small"]);
        fs::write(site.export.join("a/full"), noise(256 << 10)).unwrap();
        let counted = calls.clone();
        let relay = editing_calls(&site, move |_| counted.fetch_add(1, SeqCst) < usize::MAX);
        let url = site.url_at(relay.port, &format!("?version={version}&timeout=3600"));
        let client = Client::connect(&url.parse().unwrap()).await.unwrap();
        let (_, node) = client.read_dir("a/b/c").await.unwrap().next_node().await.unwrap().unwrap();

        calls.store(0, SeqCst);
        let read = node.open_stateless().unwrap().read_at(client.buffer(99).unwrap(), 2).await;
        assert_eq!((&*read.unwrap(), calls.swap(0, SeqCst)), (&b"b/c/small"[..], 1));
        assert_eq!(client.read("a/b/c/small").await.unwrap(), b"a/b/c/small");
        assert!(client.read("a/full").await.unwrap() == noise(256 << 10));
        assert_eq!(calls.load(SeqCst), if version == "3" { 5 + 3 } else { 2 });
    }
}

#[tokio::test]
async fn reading_by_path_takes_every_detour() {
    for options in ["version=4.2", "version=3", "io_size=4096"] {
        let site = Site::new();
        let (deep, bytes) = ("d/".repeat(60) + "file", noise((1 << 20) + 300_000));
        write_all(&site.export, &[&deep, "a/b/c/file"]);
        fs::write(site.export.join("a/large"), &bytes).unwrap();
        symlink("../large", site.export.join("a/b/up"))
            .and(symlink("a/b", site.export.join("in")))
            .unwrap();
        symlink("loop", site.export.join("a/loop")).unwrap();
        let client =
            Client::connect(&site.url(&format!("?{options}")).parse().unwrap()).await.unwrap();
        for path in ["a/large", "a/b/up", "in/up", "in/c/../../large"] {
            assert!(client.read(path).await.unwrap() == bytes, "{options} {path}");
        }
        assert_eq!(client.read(&deep).await.unwrap(), deep.as_bytes());
        for (path, errno) in [("a/b", 21), ("a/b/none", 2), ("a/large/x/y", 20), ("a/loop", 40)] {
            assert_eq!(client.read(path).await.unwrap_err().errno(), errno, "{options} {path}");
        }
    }
}

#[tokio::test]
async fn a_node_stays_the_same_file_when_its_name_changes() {
    for version in VERSIONS {
        let site = Site::new();
        write_all(&site.export, &["folder/old"]);
        let url = site.url(&format!("?version={version}")).parse().unwrap();
        let client = Client::connect(&url).await.unwrap();
        let (node, folder) =
            (client.node("folder/old").await.unwrap(), client.node("folder").await);
        let folder = Client::try_from(folder.unwrap()).unwrap();
        assert_eq!(Client::try_from(node.clone()).unwrap_err().kind(), ErrorKind::NotADirectory);
        folder.rename_into("old", &client, "new").await.unwrap();
        folder.hard_link(&node, "twin").await.unwrap();
        node.open(OpenOptions::new().truncate(true)).await.unwrap().close().await.unwrap();
        assert_eq!(fs::read(site.export.join("folder/twin")).unwrap(), b"");
        assert_eq!(client.metadata("new").await.unwrap().links, 2);
    }
}

#[tokio::test]
async fn a_host_follows_paths_and_not_the_first_folder() {
    for version in VERSIONS {
        let site = Site::new();
        write_all(&site.export, &["out/file"]);
        let host = Host::new(site.url(&format!("?version={version}")).parse().unwrap());
        let path = site.export.join("out/file");
        let client = host.client_for(&path.join("not/yet")).await.unwrap();
        fs::rename(site.export.join("out"), site.export.join("old")).unwrap();
        assert_eq!(client.read(&path).await.unwrap_err().kind(), ErrorKind::NotFound);
        host.disconnect().await.unwrap();
        let client = host.client_for(&site.export).await.unwrap();
        assert_eq!(client.read(site.export.join("old/file")).await.unwrap(), b"out/file");
    }
}

#[tokio::test]
async fn a_path_that_nfs_4_does_not_show_is_tried_with_3() {
    let site = Site::new();
    let hiding =
        editing_calls(&site, |call| replace(call, b"\0\0\0\x06export", b"\0\0\0\x06hidden"));
    let url = site.url_at(hiding.port, "").parse().unwrap();
    assert_eq!(Client::connect(&url).await.unwrap().negotiated().version, Version::V3);
    let client = Host::new(url).client_for(&site.export).await.unwrap();
    assert_eq!(client.negotiated().version, Version::V3);
}

#[test]
fn a_referral_is_followed() {
    let (site, other) = (Site::new(), Site::new());
    write_all(&site.export, &["moved/stub"]);
    write_all(&other.export, &["real"]);
    write_all(&site.local, &["file"]);
    let relay = referring(&site, "moved", other.server().port(), &other.export);
    let url = |rest| site.url_at(relay.port, rest);
    succeeds(&site, &["cp", "file", &url("moved/")]);
    succeeds(&site, &["cp", "file", &url("moved/named")]);
    assert_eq!(succeeds(&site, &["ls", &url("moved")]), b"file\nnamed\nreal\n");
    succeeds(&site, &["mv", &url("moved/real"), &url("")]);
    assert_eq!([names(&site.export), names(&other.export)], [["moved", "real"], ["file", "named"]]);
    assert_eq!(names(&site.export.join("moved")), ["stub"]);
}

#[test]
fn nothing_lands_in_the_stub_of_a_referral_that_leads_nowhere() {
    let site = Site::new();
    write_all(&site.export, &["moved/sub/stub"]);
    write_all(&site.local, &["file"]);
    for (target, cause) in
        [(site.export.join("gone"), "referred to"), (site.export.clone(), "no such")]
    {
        let relay = referring(&site, "moved", site.server().port(), &target);
        fails(&site, &["cp", "file", &site.url_at(relay.port, "moved/sub/new")], 1, cause);
    }
    assert_eq!(names(&site.export.join("moved/sub")), ["stub"]);
}
