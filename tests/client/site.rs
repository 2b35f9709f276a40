//! A server on a loopback port, its export, and a local folder beside it.

use std::fs;
use std::path::PathBuf;

use wirefs_server::{Config, Server};

pub const VERSIONS: [&str; 3] = ["4.2", "4.1", "3"];

pub struct Site {
    server: Option<Server>,
    config: Config,
    pub export: PathBuf,
    pub local: PathBuf,
    _folder: tempfile::TempDir,
}

impl Site {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(configure: impl FnOnce(&mut Config)) -> Self {
        // What is synced here is checked by reading, so memory does as well as a disk.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self::within(folder, configure)
    }

    pub fn on_disk() -> Self {
        Self::within(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), |_| {})
    }

    fn within(folder: tempfile::TempDir, configure: impl FnOnce(&mut Config)) -> Self {
        let top = folder.path().canonicalize().unwrap();
        let (export, local) = (top.join("export"), top.join("local"));
        fs::create_dir(&export).and_then(|()| fs::create_dir(&local)).unwrap();
        let mut config = Config::new(top.join("state"));
        config.folders.push(export.clone());
        config.options = "rw,insecure,no_root_squash".parse().unwrap();
        (config.listen, config.port, config.rdma_port) = (vec![[127, 0, 0, 1].into()], 0, None);
        configure(&mut config);
        let server = Some(Server::start(config.clone()).unwrap());
        Self { server, config, export, local, _folder: folder }
    }

    pub fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    /// Stops the server, runs `meanwhile`, and starts it on a new port.
    pub fn restart(&mut self, meanwhile: impl FnOnce()) {
        self.server = None;
        meanwhile();
        self.server = Some(Server::start(self.config.clone()).unwrap());
    }

    pub fn evict_clients(&self) {
        let control = wirefs_server::watch::Control::connect(&self.config.state);
        control.unwrap().evict("127.0.0.1").unwrap();
    }

    /// `rest` is a path in the export, and any options.
    pub fn url(&self, rest: &str) -> String {
        self.url_at(self.server().port(), rest)
    }

    /// MOUNT's port is named, so that no failure sends a test to this machine's rpcbind.
    pub fn url_at(&self, port: u16, rest: &str) -> String {
        let joint = if rest.contains('?') { '&' } else { '?' };
        format!("nfs://127.0.0.1:{port}{}/{rest}{joint}mount_port={port}", self.export.display())
    }
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
