//! A `wirefs serve` process on a loopback port, with an empty export.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

pub struct Served {
    process: Child,
    pub port: u16,
    pub export: PathBuf,
    _folder: tempfile::TempDir,
}

impl Served {
    pub fn start(options: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let export = folder.path().canonicalize().unwrap().join("export");
        fs::create_dir(&export).unwrap();
        let mut process = Command::new(env!("CARGO_BIN_EXE_wirefs"))
            .args(["serve", "--listen=127.0.0.1", "--port=0", "--no-rdma", "--state"])
            .args([&folder.path().join("state"), &export])
            .args(["-o", &format!("{options},insecure,no_root_squash")])
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let port = log.find_map(|line| {
            let digits = line.split_once("TCP port ")?.1;
            digits.split(|next: char| !next.is_ascii_digit()).next()?.parse().ok()
        });
        std::thread::spawn(move || log.for_each(drop));
        Self { process, port: port.expect("the server names its port"), export, _folder: folder }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
