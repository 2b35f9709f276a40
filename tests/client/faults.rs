//! Servers that fail, go silent or send what they should not.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;

use wirefs_client::Client;
use wirefs_proto::rpc::ReplyHeader;

use crate::commands::{fails, names, succeeds};
use crate::relay::{Kind, Meddler, Relay, word_from_end};
use crate::site::{Site, VERSIONS, noise};

type Edit = Box<dyn FnMut(&mut Vec<u8>, Kind) -> bool + Send>;

struct Replies(u16, Edit);

impl Meddler for Replies {
    fn server_port(&self) -> u16 {
        self.0
    }

    fn call(&mut self, _: &mut Vec<u8>) -> bool {
        true
    }

    fn reply(&mut self, message: &mut Vec<u8>, call: Kind) -> bool {
        self.1(message, call)
    }
}

fn editing(
    site: &Site,
    edit: impl FnMut(&mut Vec<u8>, Kind) -> bool + Send + 'static,
) -> Relay<Replies> {
    Relay::start(Replies(site.server().port(), Box::new(edit)))
}

fn replace(message: &mut [u8], old: &[u8], new: &[u8]) -> bool {
    if let Some(at) = message.windows(old.len()).position(|window| window == old) {
        message[at..][..new.len()].copy_from_slice(new);
    }
    true
}

/// Makes the server seem to hold writes in memory, whatever its file system.
fn unsettle(message: &mut [u8], call: Kind) {
    if let Kind::Write { is_stable: false, .. } = call {
        *word_from_end(message, 12) = [0; 4];
    }
}

fn set_status(message: &mut [u8], status: u32) {
    message[ReplyHeader::SUCCESS_BYTES..][..4].copy_from_slice(&status.to_be_bytes());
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
        held = if call == Kind::Commit { 0 } else { held + usize::from(call != Kind::Other) };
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
    relay.meddler().1 = Box::new(|_, _| false);
    let error = client.metadata("").await.unwrap_err();
    assert!(error.to_string().contains("has not answered for 2 s"), "{error}");
    relay.meddler().1 = Box::new(|_, _| true);
    while let Err(error) = client.metadata("").await {
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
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
        relay.meddler().1 = Box::new(move |message, _| {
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
