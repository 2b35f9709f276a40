//! The client on a cluster of `wirefs serve` processes, whose members come and go.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::Value;
use wirefs_client::Client;

use crate::site::noise;

const MIB: usize = 1 << 20;

struct Member {
    process: Child,
    state: PathBuf,
}

impl Member {
    fn start(top: &Path, name: &str, port: u16) -> Self {
        let (state, log) = (top.join(name), File::create(top.join(format!("{name}.log"))).unwrap());
        let mut command = Command::new(env!("CARGO_BIN_EXE_wirefs"));
        command.current_dir(top).args([
            "serve",
            "export",
            "--cluster=cluster",
            "--listen=127.0.0.1",
        ]);
        command.args([
            "--no-rdma",
            "--no-rpcbind",
            "-o",
            "insecure,no_root_squash",
            &format!("--port={port}"),
        ]);
        command.arg("--state").arg(&state).stdout(log.try_clone().unwrap()).stderr(log);
        Self { process: command.spawn().unwrap(), state }
    }

    fn ask(&self, words: &[&str]) -> Vec<u8> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_wirefs"));
        command.args(words).arg("--state").arg(&self.state).output().unwrap().stdout
    }

    /// How many members are serving, and have been written to at least so much.
    fn count_serving(&self, written_bytes: usize) -> usize {
        let status: Value =
            serde_json::from_slice(&self.ask(&["status", "--json"])).unwrap_or_default();
        let members = status["cluster"]["members"].as_array().into_iter().flatten();
        members
            .filter(|it| {
                it["standing"] == "serving"
                    && it["written_bytes"].as_u64() >= Some(written_bytes as u64)
            })
            .count()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Overwrites a file without syncing, and reads it back.
struct Writer {
    client: Client,
    file: wirefs_client::File,
    data: Vec<u8>,
}

impl Writer {
    async fn until(&mut self, what: &str, holds: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            self.data.rotate_left(1);
            for (part, offset) in self.data.chunks(MIB).zip((0..).step_by(MIB)) {
                let mut buffer = self.client.buffer(MIB).unwrap();
                buffer.copy_from_slice(part);
                self.file.write_at(buffer, offset).await.unwrap();
            }
            let is_over = holds();
            for (part, offset) in self.data.chunks(MIB).zip((0..).step_by(MIB)) {
                let found = self.file.read_at(self.client.buffer(MIB).unwrap(), offset).await;
                assert!(*found.unwrap() == *part, "{what}: at {offset}");
            }
            if is_over {
                return;
            }
            assert!(Instant::now() < deadline, "never happened: {what}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_file_follows_members_that_join_and_die_and_a_new_leader() {
    let folder = tempfile::tempdir().unwrap();
    let top = folder.path().canonicalize().unwrap();
    fs::create_dir(top.join("export")).unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let leader = Member::start(&top, "leader", port);
    let mut polls = (0..1000).inspect(|_| std::thread::sleep(Duration::from_millis(50)));
    assert!(polls.any(|_| leader.count_serving(0) == 1));
    let second = Member::start(&top, "second", 0);

    let url = format!("nfs://127.0.0.1:{port}{}/export?version=4.2", top.display());
    let client = Client::connect(&url.parse().unwrap()).await.unwrap();
    let file = client.create("file").await.unwrap();
    let mut writer = Writer { client, file, data: noise(6 * MIB) };
    writer.until("two are written to", || leader.count_serving(MIB) == 2).await;
    // Only a recall makes an open file use it.
    let third = Member::start(&top, "third", 0);
    writer.until("three are written to", || leader.count_serving(MIB) == 3).await;
    assert_eq!(writer.file.data_servers().await.len(), 3);
    drop(second);
    writer.until("the dead one is dropped", || leader.count_serving(0) == 2).await;

    // Its successor takes its port, as it would take its address.
    drop((third, leader));
    let successor = Member::start(&top, "successor", port);
    writer.until("the file is back", || true).await;
    let _other = Member::start(&top, "other", 0);
    writer.until("both new ones are written to", || successor.count_serving(MIB) == 2).await;
    writer.file.close().await.unwrap();
    assert!(fs::read(top.join("export/file")).unwrap() == writer.data);
}
