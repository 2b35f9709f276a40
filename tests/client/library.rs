//! The library's API in every version, checked against what lands on the disk.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use wirefs_client::{Changes, Client, FileKind, OpenOptions, Result, Transport, Version};

use crate::site::{Site, VERSIONS, noise};

async fn in_every_version(test: impl AsyncFn(&Client, &Path)) {
    for version in VERSIONS {
        println!("version {version}");
        let site = Site::new();
        let url = site.url(&format!("?version={version}&nconnect=2")).parse().unwrap();
        let client = Client::connect(&url).await.unwrap();
        test(&client, &site.export).await;
        client.disconnect().await.unwrap();
    }
}

fn kind<T: std::fmt::Debug>(outcome: Result<T>) -> ErrorKind {
    outcome.unwrap_err().kind()
}

#[tokio::test]
async fn the_newest_common_version_is_chosen() {
    for (v4_2, v4_1, best) in
        [(true, true, Version::V4_2), (false, true, Version::V4_1), (false, false, Version::V3)]
    {
        let site = Site::with(|config| (config.versions.v4_2, config.versions.v4_1) = (v4_2, v4_1));
        let agreed = Client::connect(&site.url("").parse().unwrap()).await.unwrap().negotiated();
        assert_eq!((agreed.version, agreed.transport), (best, Transport::Tcp));
        assert_eq!((agreed.read_size, agreed.write_size), (1 << 20, 1 << 20));
    }
}

#[tokio::test]
async fn streams_carry_a_file_both_ways() {
    in_every_version(async |client, export| {
        let (bytes, mut found) = (noise((3 << 20) + 5), Vec::new());
        let mut writer = client.create("file").await.unwrap().into_writer();
        writer.write_all(&bytes[..7]).await.and(writer.flush().await).unwrap();
        assert_eq!(fs::read(export.join("file")).unwrap(), bytes[..7]);
        writer.write_all(&bytes[7..]).await.and(writer.shutdown().await).unwrap();
        assert!(fs::read(export.join("file")).unwrap() == bytes);
        client.open("file").await.unwrap().into_reader().read_to_end(&mut found).await.unwrap();
        assert!(found == bytes);
    })
    .await;
}

#[tokio::test]
async fn opening_follows_its_options() {
    in_every_version(async |client, export| {
        let new = OpenOptions::new().create_new(true).mode(0o640);
        client.open_with("file", new).await.unwrap().close().await.unwrap();
        let made = fs::metadata(export.join("file")).unwrap();
        assert_eq!(made.mode() & 0o7777, 0o640);
        let age = SystemTime::now().duration_since(made.modified().unwrap()).unwrap();
        assert!(age < Duration::from_secs(3600));
        assert_eq!(kind(client.open_with("file", new).await), ErrorKind::AlreadyExists);
        assert_eq!(kind(client.open("missing").await), ErrorKind::NotFound);

        fs::write(export.join("file"), "kept").unwrap();
        let file = client.open_with("file", OpenOptions::new().create(true)).await.unwrap();
        assert_eq!(*file.read_at(client.buffer(9).unwrap(), 1).await.unwrap(), *b"ept");
        let read_only = client.open("file").await.unwrap();
        let refused = read_only.write_at(client.buffer(1).unwrap(), 0).await;
        assert_eq!(kind(refused), ErrorKind::PermissionDenied);
        assert_eq!(client.create("file").await.unwrap().metadata().await.unwrap().len, 0);
    })
    .await;
}

#[tokio::test]
async fn paths_resolve_as_on_a_local_disk() {
    in_every_version(async |client, export| {
        fs::create_dir_all(export.join("a/b")).and(fs::write(export.join("a/file"), "12")).unwrap();
        symlink("../file", export.join("a/b/up")).unwrap();
        symlink(export.join("a/b"), export.join("absolute")).unwrap();
        symlink("loop", export.join("loop")).unwrap();
        assert_eq!(client.open("absolute/up").await.unwrap().metadata().await.unwrap().len, 2);
        assert_eq!(client.metadata("./a/b/../file").await.unwrap().len, 2);
        assert_eq!(client.symlink_metadata("absolute/up").await.unwrap().kind, FileKind::Symlink);
        assert_eq!(kind(client.open("loop").await), ErrorKind::InvalidInput);
        assert_eq!(kind(client.metadata("loop").await), ErrorKind::InvalidInput);
        assert_eq!(kind(client.open("a").await), ErrorKind::IsADirectory);
        assert_eq!(kind(client.metadata("a/file/below").await), ErrorKind::NotADirectory);
        assert_eq!(kind(client.remove_file("a/b").await), ErrorKind::IsADirectory);
        assert_eq!(kind(client.remove_dir("a/file").await), ErrorKind::NotADirectory);
        assert_eq!(kind(client.remove_dir("a").await), ErrorKind::DirectoryNotEmpty);
    })
    .await;
}

#[tokio::test]
async fn attributes_and_space_match_the_disk() {
    in_every_version(async |client, export| {
        fs::write(export.join("file"), "abc").unwrap();
        let time = SystemTime::UNIX_EPOCH + Duration::new(1_234_567_890, 987_654_321);
        client.set_metadata("file", Changes::new().mode(0o604).modified(time)).await.unwrap();
        let (found, local) = (client.metadata("file").await.unwrap(), export.join("file"));
        let local = fs::metadata(local).unwrap();
        assert_eq!((found.mode, found.modified, local.modified().unwrap()), (0o604, time, time));
        assert_eq!((found.uid, found.gid, found.len), (local.uid(), local.gid(), 3));
        let disk = rustix::fs::statvfs(export).unwrap();
        assert_eq!(client.space().await.unwrap().total_bytes, disk.f_blocks * disk.f_frsize);
    })
    .await;
}

#[tokio::test]
async fn a_listing_spans_many_replies() {
    in_every_version(async |client, export| {
        let names: Vec<_> = (0..1000).map(|number| format!("{number:0100}")).collect();
        names.iter().for_each(|name| fs::write(export.join(name), "").unwrap());
        let (mut listing, mut found) = (client.read_dir("").await.unwrap(), Vec::new());
        while let Some(entry) = listing.next_entry().await.unwrap() {
            found.push(entry.name.into_string().unwrap());
        }
        found.sort();
        assert_eq!(found, names);
    })
    .await;
}

#[tokio::test]
async fn dropped_reads_leak_no_slot_and_touch_no_later_buffer() {
    in_every_version(async |client, export| {
        fs::write(export.join("file"), [[1; 4096], [2; 4096]].concat()).unwrap();
        let file = client.open("file").await.unwrap();
        for _ in 0..300 {
            drop(file.read_at(client.buffer(4096).unwrap(), 0).now_or_never());
            let read = file.read_at(client.buffer(4096).unwrap(), 4096).await.unwrap();
            assert!(*read == [2; 4096]);
        }
        client.ping().await.unwrap();
    })
    .await;
}
