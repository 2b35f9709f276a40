//! A scratch folder, and a server process on loopback that serves parts of it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Holds the folders `a` and `b`, which anyone may change, each with a `file` and a folder `sub`.
pub struct Site(TempDir);

impl Site {
    pub fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        for folder in ["a", "a/sub", "b", "b/sub"] {
            fs::create_dir(site.path(folder)).unwrap();
            fs::set_permissions(site.path(folder), Permissions::from_mode(0o777)).unwrap();
        }
        site.write("a/file", "in a", 0o666);
        site.write("b/file", "in b", 0o666);
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    pub fn write(&self, name: &str, text: &str, mode: u32) {
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    /// Writes the file `exports`, with `~/` standing for the site.
    pub fn export(&self, lines: &str) {
        self.write("exports", &lines.replace("~/", self.path("").to_str().unwrap()), 0o644);
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_wirefs"));
        command.current_dir(self.path("")).args(words.split(' ')).args(["--state", "state"]);
        command.env_remove("NOTIFY_SOCKET");
        command
    }

    /// The exit status, the output and the log of a command that ends by itself.
    pub fn run(&self, words: &str) -> (i32, String, String) {
        let Output { status, stdout, stderr } = self.command(words).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (status.code().unwrap(), text(stdout), text(stderr))
    }

    /// A command of the client, which has no state folder.
    pub fn client(&self, words: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_wirefs"));
        command.current_dir(self.path("")).args(words);
        command
    }

    pub fn url(&self, port: u16, name: &str, options: &str) -> String {
        format!("nfs://localhost:{port}{}?{options}", self.path(name).display())
    }

    pub fn serve_command(&self, words: &str) -> Command {
        self.command(&format!("serve {words} --listen 127.0.0.1 --port 0 --no-rdma"))
    }

    pub fn serve(&self, words: &str) -> Server {
        self.start(&mut self.serve_command(words))
    }

    pub fn serve_exports(&self, lines: &str) -> Server {
        self.export(lines);
        self.serve("--exports exports")
    }

    pub fn start(&self, command: &mut Command) -> Server {
        let log = File::create(self.path("log")).unwrap();
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut server = Server { process, log: self.path("log"), port: 0 };
        server.port = server.await_log("listening on TCP port ").parse().unwrap();
        server
    }
}

/// The output of a command, or its log if it fails.
pub fn outcome(command: &mut Command) -> Result<Vec<u8>, String> {
    let Output { status, stdout, stderr } = command.output().unwrap();
    status.success().then_some(stdout).ok_or_else(|| String::from_utf8(stderr).unwrap())
}

#[track_caller]
pub fn expect_failure(outcome: Result<Vec<u8>, String>, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|log| log.contains(cause)), "not {cause:?}: {outcome:?}");
}

/// No two blocks of it are alike, and it ends in padding.
pub fn large_contents() -> Vec<u8> {
    (0..800_000_u32).flat_map(u32::to_be_bytes).chain(*b"end").collect()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct Server {
    pub process: Child,
    pub port: u16,
    pub log: PathBuf,
}

impl Server {
    /// Waits for `text` in the log, and returns the rest of its line.
    #[track_caller]
    pub fn await_log(&self, text: &str) -> String {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let log = fs::read_to_string(&self.log).unwrap();
            if let Some((line, _)) =
                log.split_once(text).and_then(|(_, rest)| rest.split_once('\n'))
            {
                return line.to_owned();
            }
            assert!(Instant::now() < deadline, "{text:?} is not in the log:\n{log}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
