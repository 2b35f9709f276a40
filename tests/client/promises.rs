//! The smaller things that docs/client.md says.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::mpsc;
use std::time::{Duration, UNIX_EPOCH};

use tokio::io::AsyncReadExt;
use wirefs_client::{Changes, Client};
use wirefs_sys::costs::{Costs, CountingAllocator};

use crate::commands::{fails, names, start, succeeds, write_all};
use crate::relay::{Kind, editing, editing_calls, kind_of, set_status};
use crate::site::{Site, noise};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn only_root_gets_a_reserved_port() {
    let site = Site::with(|config| config.options = "rw,secure".parse().unwrap());
    match rustix::process::geteuid().is_root() {
        true => drop(succeeds(&site, &["ls", &site.url("")])),
        false => fails(&site, &["ls", &site.url("")], 1, "`insecure`"),
    }
}

#[test]
fn one_file_spreads_over_every_connection_in_calls_of_the_size_asked() {
    let (site, (report, calls)) = (Site::new(), mpsc::channel());
    fs::write(site.local.join("file"), noise(2 << 20)).unwrap();
    // The relay has a thread for each connection.
    let relay = editing_calls(&site, move |message| match kind_of(message) {
        Kind::Write { .. } => report.send((std::thread::current().id(), message.len())).is_ok(),
        _ => true,
    });
    let cores = std::thread::available_parallelism().unwrap().get();
    for (options, connections) in [("", cores.min(4)), ("&nconnect=3", 3)] {
        succeeds(
            &site,
            &["cp", "file", &site.url_at(relay.port, &format!("?io_size=65536{options}"))],
        );
        let (threads, lengths): (HashSet<_>, Vec<_>) = calls.try_iter().unzip();
        assert_eq!((threads.len(), lengths.len()), (connections, 32));
        assert!(lengths.iter().all(|length| (65536..66536).contains(length)));
    }
}

#[test]
fn a_link_that_an_argument_names_is_followed_unless_a_remote_file_replaces_it() {
    let site = Site::new();
    write_all(&site.local, &["new", "old"]);
    write_all(&site.export, &["old", "folder/other"]);
    symlink("old", site.export.join("to-file")).unwrap();
    symlink("folder", site.export.join("to-folder")).unwrap();
    symlink("old", site.local.join("to-file")).unwrap();
    succeeds(&site, &["cp", "new", &site.url("to-file")]);
    succeeds(&site, &["cp", "to-file", &site.url("to-folder")]);
    succeeds(&site, &["cp", &site.url("to-file"), "to-file"]);
    let text = |path| fs::read_to_string(path).unwrap();
    let remote = ["to-file", "old", "folder/to-file"].map(|name| text(site.export.join(name)));
    assert_eq!(remote, ["new", "old", "old"]);
    assert_eq!(text(site.local.join("old")), "new");
}

#[test]
fn folders_nest_256_deep() {
    let site = Site::new();
    fs::create_dir_all(site.local.join("d/".repeat(256))).unwrap();
    succeeds(&site, &["cp", "-r", "d", &site.url("")]);
    succeeds(&site, &["sync", &site.url("d"), "back"]);
    succeeds(&site, &["rm", "-r", &site.url("d")]);
    fs::create_dir(site.local.join("d/".repeat(257))).unwrap();
    fails(&site, &["cp", "-r", "d", &site.url("")], 1, "more than 256 deep");
    fails(&site, &["sync", "d", &site.url("d")], 1, "more than 256 deep");
}

#[test]
fn a_full_destination_ends_the_copy_with_one_message() {
    let (site, (report, writes)) = (Site::new(), mpsc::channel());
    let files: Vec<_> = (0..500).map(|number| format!("tree/{number}")).collect();
    write_all(&site.local, &files.iter().map(String::as_str).collect::<Vec<_>>());
    let full = wirefs_proto::nfs3::Status::NoSpc as u32;
    let relay = editing(&site, move |message, call| {
        !matches!(call, Kind::Write { .. }) || set_status(message, full) && report.send(()).is_ok()
    });
    let copy = start(&site, &["cp", "-r", "tree", &site.url_at(relay.port, "")]);
    let output = copy.wait_with_output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    assert!(writes.try_iter().count() <= 64 && names(&site.export.join("tree")).is_empty());
}

#[tokio::test]
async fn only_version_3_cannot_hold_a_time_before_1970() {
    let site = Site::new();
    write_all(&site.export, &["file"]);
    for (version, seconds) in [("4.2", -5), ("3", 0)] {
        let url = site.url(&format!("?version={version}")).parse().unwrap();
        let changes = Changes::new().modified(UNIX_EPOCH - Duration::from_secs(5));
        Client::connect(&url).await.unwrap().set_metadata("file", changes).await.unwrap();
        assert_eq!(fs::metadata(site.export.join("file")).unwrap().mtime(), seconds);
    }
}

#[tokio::test]
async fn a_reader_stays_at_most_16_mib_ahead_and_nothing_else_is_cached() {
    let (site, (report, reads)) = (Site::new(), mpsc::channel());
    fs::File::create(site.export.join("file")).unwrap().set_len(64 << 20).unwrap();
    let relay =
        editing_calls(&site, move |it| kind_of(it) != Kind::Read || report.send(()).is_ok());
    let client = Client::connect(&site.url_at(relay.port, "").parse().unwrap()).await.unwrap();
    let mut reader = client.open("file").await.unwrap().into_reader();
    reader.read_exact(&mut vec![0; 8 << 20]).await.unwrap();
    // The one connection keeps calls in order.
    tokio::task::yield_now().await;
    client.ping().await.unwrap();
    assert!((8 + 2..=8 + 16).contains(&reads.try_iter().count()));
    for text in ["one", "two"] {
        fs::write(site.export.join("small"), text).unwrap();
        assert_eq!(client.read("small").await.unwrap(), text.as_bytes());
    }
}

/// The call's head, the way back to its caller, the reply's head, and the buffer's count of clones.
#[tokio::test]
async fn a_read_makes_four_small_allocations() {
    let site = Site::new();
    fs::write(site.export.join("file"), noise(4096)).unwrap();
    let client = Client::connect(&site.url("").parse().unwrap()).await.unwrap();
    let (file, mut buffer) = (client.open("file").await.unwrap(), client.buffer(4096).unwrap());
    let mut fewest = u64::MAX;
    for _ in 0..100 {
        let before = Costs::of_this_thread().allocations;
        buffer = file.read_at(buffer, 0).await.unwrap();
        fewest = fewest.min(Costs::of_this_thread().allocations - before);
    }
    assert!((1..=4).contains(&fewest), "{fewest}");
}
