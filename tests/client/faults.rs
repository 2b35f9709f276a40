//! Servers that fail, go silent or send what they should not.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;

use wirefs_client::Client;
use wirefs_proto::rpc::{CallHeader, Credential};
use wirefs_proto::xdr::Decoder;

use crate::commands::{fails, names, succeeds};
use crate::relay::{Kind, editing, editing_calls, replace, set_status, word_from_end};
use crate::site::{Site, VERSIONS, noise};

/// Makes the server seem to hold writes in memory, whatever its file system.
fn unsettle(message: &mut [u8], call: Kind) {
    if let Kind::Write { is_stable: false, .. } = call {
        *word_from_end(message, 12) = [0; 4];
    }
}

#[test]
fn a_listed_name_cannot_leave_the_destination() {
    for version in VERSIONS {
        let site = Site::new();
        fs::write(site.export.join("harmless"), "").unwrap();
        let relay = editing(&site, |message, _| replace(message, b"harmless", b"../\x1b[31m"));
        let url = site.url_at(relay.port, &format!("?version={version}"));
        fails(&site, &["cp", "-r", &url, "copy"], 1, r#"impossible name "../\x1b[31m""#);
        assert_eq!(names(&site.local), ["copy"]);
    }
}

#[test]
fn verify_finds_a_changed_byte_before_the_copy_is_named() {
    let site = Site::new();
    fs::write(site.local.join("file"), "true bytes").unwrap();
    let relay = editing(&site, |message, _| replace(message, b"true bytes", b"true lies!"));
    fails(&site, &["cp", "--verify", "file", &site.url_at(relay.port, "")], 1, "at byte 5");
    assert_eq!(names(&site.export), [""; 0]);
}

#[test]
fn a_disk_that_fills_at_commit_leaves_the_old_file() {
    for version in VERSIONS {
        let site = Site::new();
        fs::write(site.local.join("file"), noise(2 << 20)).unwrap();
        fs::write(site.export.join("file"), "old").unwrap();
        let relay = editing(&site, |message, call| {
            unsettle(message, call);
            if call == Kind::Commit {
                set_status(message, wirefs_proto::nfs3::Status::NoSpc as u32);
            }
            true
        });
        let url = site.url_at(relay.port, &format!("?version={version}"));
        fails(&site, &["cp", "file", &url], 1, "no space left");
        assert_eq!(names(&site.export), ["file"]);
        assert_eq!(succeeds(&site, &["cat", &site.url("file")]), b"old");
    }
}

#[tokio::test]
async fn a_failed_commit_is_not_forgotten() {
    let (site, mut commits) = (Site::new(), 0);
    let relay = editing(&site, move |message, call| {
        unsettle(message, call);
        commits += usize::from(call == Kind::Commit);
        if call == Kind::Commit && commits == 1 {
            set_status(message, wirefs_proto::nfs3::Status::Io as u32);
        }
        true
    });
    let client = Client::connect(&site.url_at(relay.port, "").parse().unwrap()).await.unwrap();
    let (file, mut buffer) = (client.create("file").await.unwrap(), client.buffer(4).unwrap());
    buffer.copy_from_slice(b"data");
    file.write_at(buffer, 0).await.unwrap();
    assert!(file.sync().await.unwrap_err().to_string().contains("input/output error"));
    fs::write(site.export.join("file"), "lost").unwrap();
    file.sync().await.unwrap();
    assert_eq!(fs::read(site.export.join("file")).unwrap(), b"data");
}

#[tokio::test]
async fn uncommitted_data_stays_within_its_allowance() {
    let (site, mut held) = (Site::new(), 0);
    let (report, most) = std::sync::mpsc::channel();
    let relay = editing(&site, move |message, call| {
        unsettle(message, call);
        held = if call == Kind::Commit {
            0
        } else {
            held + usize::from(matches!(call, Kind::Write { .. }))
        };
        report.send(held).is_ok()
    });
    let url = site.url_at(relay.port, "?uncommitted=65536").parse().unwrap();
    let client = Client::connect(&url).await.unwrap();
    let file = client.create("file").await.unwrap();
    for block in 0..100 {
        file.write_at(client.buffer(4096).unwrap(), block * 4096).await.unwrap();
    }
    assert_eq!(most.try_iter().max(), Some(4));
}

#[tokio::test]
async fn a_lost_server_is_given_up_and_found_again() {
    let site = Site::new();
    let relay = editing(&site, |_, _| true);
    let url = site.url_at(relay.port, "?timeout=2").parse().unwrap();
    let client = Client::connect(&url).await.unwrap();
    relay.meddler().reply = Box::new(|_, _| false);
    let error = client.metadata("").await.unwrap_err();
    assert!(error.to_string().contains("has not answered for 2 s"), "{error}");
    relay.meddler().reply = Box::new(|_, _| true);
    while let Err(error) = client.metadata("").await {
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

#[tokio::test]
async fn a_connection_that_goes_silent_is_replaced() {
    let site = Site::new();
    let relay = editing(&site, |_, _| true);
    let url = site.url_at(relay.port, "?timeout=6").parse().unwrap();
    let (client, mut replies) = (Client::connect(&url).await.unwrap(), 0);
    // Under another XID the client takes no notice of them: the call's reply, and then a ping's.
    relay.meddler().reply = Box::new(move |message, _| {
        replies += 1;
        message[0] ^= if replies <= 2 { 0x80 } else { 0 };
        true
    });
    client.metadata("").await.unwrap();
}

#[test]
fn a_busy_server_is_waited_for() {
    let (site, mut refusals) = (Site::new(), 0..5);
    fs::write(site.export.join("file"), "data").unwrap();
    let later = wirefs_proto::nfs3::Status::Jukebox as u32;
    let relay = editing(&site, move |message, call| {
        call != Kind::Read || refusals.next().is_none() || set_status(message, later)
    });
    assert_eq!(succeeds(&site, &["cat", &site.url_at(relay.port, "file?version=3")]), b"data");
}

#[test]
fn calls_carry_the_user_that_the_url_names() {
    let (site, (report, users)) = (Site::new(), std::sync::mpsc::channel());
    let relay = editing_calls(&site, move |message| {
        let header = CallHeader::decode(&mut Decoder::new(message)).unwrap();
        matches!(header.credential, Credential::Sys(user) if report.send((user.uid, user.gid)).is_ok())
    });
    succeeds(&site, &["ls", &site.url_at(relay.port, "?uid=12&gid=34")]);
    assert!(users.recv() == Ok((12, 34)) && users.try_iter().all(|user| user == (12, 34)));
}

#[test]
fn every_rail_must_answer_and_be_the_same_server() {
    let site = Site::new();
    let url = |version| site.url(&format!("?version={version}&rail=127.0.0.2"));
    fails(&site, &["ls", &url("4.2")], 1, "cannot reach 127.0.0.2");
    let port = site.server().port();
    let _stranger =
        Site::with(|config| (config.listen, config.port) = (vec![[127, 0, 0, 2].into()], port));
    for version in VERSIONS {
        fails(&site, &["ls", &url(version)], 1, "do not all lead to the same server");
    }
}

#[test]
fn a_silent_or_closed_port_is_named() {
    let site = Site::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = site.url_at(silent.local_addr().unwrap().port(), "?timeout=0.2");
    fails(&site, &["ls", &url], 1, "no answer within 0.2 s");

    // Bound and not listening, so that nothing else can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    fails(&site, &["ls", &site.url_at(closed.local_addr().unwrap().port(), "")], 1, "refused");
}

#[tokio::test]
async fn garbled_replies_never_panic() {
    for version in ["4.2", "3"] {
        let site = Site::new();
        fs::write(site.export.join("file"), noise(100)).unwrap();
        let relay = editing(&site, |_, _| true);
        let url = site.url_at(relay.port, &format!("?version={version}")).parse().unwrap();
        let client = Client::connect(&url).await.unwrap();
        let (mut dice, mut errors) = (fastrand::Rng::with_seed(1), 0);
        relay.meddler().reply = Box::new(move |message, _| {
            let word = dice.usize(1..message.len() / 4) * 4;
            match dice.usize(..8) {
                0 => message.truncate(word.max(8)),
                1 if word > 4 => message[word..][..4].fill(0xff),
                _ => {}
            }
            true
        });
        for _ in 0..200 {
            let work = async {
                client.read_dir("").await?.next_entry().await?;
                client.open("file").await?.read_at(client.buffer(50)?, 0).await
            };
            errors += usize::from(work.await.is_err());
        }
        assert!((1..200).contains(&errors), "{errors}");
    }
}
