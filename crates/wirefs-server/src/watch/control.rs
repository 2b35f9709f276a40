//! The socket in the state folder, over which the server's owner watches and steers it.
//!
//! A request is one line of JSON, and so is its answer: `{"Ok": ...}` or `{"Err": "why"}`.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use wirefs_sys::sync::SharedMutex;

use super::activity::Sampler;
use super::{Activity, ClientStatus, ClusterStatus, Limit, Status, answer_each, status};
use crate::cluster::Membership;
use crate::config::escaped;
use crate::server::{Reloaded, Running};

const SOCKET_NAME: &str = "control";
const REQUEST_BYTES_MAX: u64 = 4096;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(60);
const DRAIN_TIME_MAX: Duration = Duration::from_secs(50);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
enum Request {
    Status,
    Reload,
    Evict { client: String },
    Activity,
    Cluster,
    Drain,
    Limit { limit: Limit },
}

/// A socket's path holds only 108 bytes, so it is reached through its open folder.
fn socket_in(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET_NAME}", folder.as_raw_fd()).into()
}

/// The server's end.
pub(crate) struct ControlSocket {
    listener: UnixListener,
    folder: File,
}

impl ControlSocket {
    /// The caller holds the state folder's lock, so a socket that is there already is a dead one.
    pub fn bind(state: &Path) -> io::Result<Self> {
        let folder = File::open(state)?;
        let path = socket_in(&folder);
        _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, folder })
    }

    pub async fn serve(self, running: Arc<Running>) -> io::Result<()> {
        let listener = tokio::net::UnixListener::from_std(self.listener.try_clone()?)?;
        let shared = Arc::new(Shared { running, sampler: SharedMutex::default() });
        answer_each(|| listener.accept(), |(stream, _)| converse(stream, shared.clone())).await;
        Ok(())
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        _ = std::fs::remove_file(socket_in(&self.folder));
    }
}

type SharedSampler = Arc<SharedMutex<Sampler>>;

struct Shared {
    running: Arc<Running>,
    /// Alive while a connection that has asked for activity is.
    sampler: SharedMutex<Weak<SharedMutex<Sampler>>>,
}

impl Shared {
    fn sampler(&self) -> SharedSampler {
        let mut known = self.sampler.lock();
        let new = || Arc::new(SharedMutex::new(Sampler::new(self.running.clone())));
        let sampler = known.upgrade().unwrap_or_else(new);
        *known = Arc::downgrade(&sampler);
        sampler
    }

    fn membership(&self) -> Result<&Membership, &'static str> {
        self.running.membership.as_ref().ok_or("this server was started without --cluster")
    }

    fn answer(&self, line: &[u8], sampler: &mut Option<SharedSampler>) -> Result<Value, String> {
        let request = serde_json::from_slice(line);
        Ok(
            match request.map_err(|error| format!("the server cannot read the request: {error}"))? {
                Request::Status => json!(Status::of(&self.running)),
                Request::Reload => json!(self.running.reload()),
                Request::Evict { client } => json!(status::evict(&self.running, &client)),
                Request::Cluster => json!(ClusterStatus::of(&self.membership()?.view)),
                Request::Drain => json!(self.membership()?.drain(DRAIN_TIME_MAX)?),
                Request::Limit { limit } => {
                    let throttle = &self.running.service.throttle;
                    throttle
                        .set(limit)
                        .map_err(|error| format!("cannot store the limit: {error}"))?;
                    json!(throttle.limits())
                }
                Request::Activity => {
                    json!(sampler.get_or_insert_with(|| self.sampler()).lock().sample())
                }
            },
        )
    }
}

async fn converse(mut stream: tokio::net::UnixStream, shared: Arc<Shared>) -> io::Result<()> {
    // The socket's mode says the same, but not from the moment at which it was made.
    let caller = stream.peer_cred()?.uid();
    if caller != 0 && caller != rustix::process::geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let (reader, mut writer) = stream.split();
    let mut reader = tokio::io::BufReader::new(reader);
    let mut sampler = None;
    loop {
        let mut line = Vec::new();
        (&mut reader).take(REQUEST_BYTES_MAX).read_until(b'\n', &mut line).await?;
        if !line.ends_with(b"\n") {
            return Ok(());
        }
        let shared = shared.clone();
        let answer = move || (shared.answer(&line, &mut sampler), sampler);
        let answered;
        (answered, sampler) = tokio::task::spawn_blocking(answer).await?;
        writer.write_all(format!("{}\n", json!(answered)).as_bytes()).await?;
    }
}

/// Why a request did not reach the server, or what it said against it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ControlError(String);

/// A connection to the server that uses a state folder.
pub struct Control(BufReader<UnixStream>);

impl Control {
    /// Only root and the user who runs the server may connect.
    pub fn connect(state: &Path) -> Result<Self, ControlError> {
        let connect = |folder| {
            let stream = UnixStream::connect(socket_in(&folder))?;
            stream.set_read_timeout(Some(ANSWER_TIME_MAX))?;
            Ok(Self(BufReader::new(stream)))
        };
        File::open(state).and_then(connect).map_err(|error| {
            let state = escaped(state);
            ControlError(match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => format!(
                    "no server is running with its state in {state}; \
                     start one, or name its folder with --state"
                ),
                ErrorKind::PermissionDenied => {
                    format!("{state} is another user's: run this as the server's owner")
                }
                _ => format!("cannot reach the server through {state}: {error}"),
            })
        })
    }

    /// The exports, the clients and their locks.
    pub fn status(&mut self) -> Result<Status, ControlError> {
        self.ask(&Request::Status)
    }

    /// Makes the server read its exports again.
    pub fn reload(&mut self) -> Result<Reloaded, ControlError> {
        self.ask(&Request::Reload)
    }

    /// Frees the opens and locks of the clients with this ID, address or host name, and lists them.
    pub fn evict(&mut self, client: &str) -> Result<Vec<ClientStatus>, ControlError> {
        self.ask(&Request::Evict { client: client.to_owned() })
    }

    /// Sets a limit, or lifts it if it has no rate, and lists all.
    pub fn limit(&mut self, limit: Limit) -> Result<Vec<Limit>, ControlError> {
        self.ask(&Request::Limit { limit })
    }

    /// What happened since the last sample. The first request starts the counting.
    pub fn activity(&mut self) -> Result<Activity, ControlError> {
        self.ask(&Request::Activity)
    }

    /// The cluster's members. Unlike a status, it costs little however many clients there are.
    pub fn cluster(&mut self) -> Result<ClusterStatus, ControlError> {
        self.ask(&Request::Cluster)
    }

    /// Returns once other members have taken over all of this one's work.
    pub fn drain(&mut self) -> Result<(), ControlError> {
        self.ask(&Request::Drain)
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, ControlError> {
        let mut exchange = || -> io::Result<Result<T, String>> {
            self.0.get_mut().write_all(format!("{}\n", json!(request)).as_bytes())?;
            let mut line = String::new();
            if self.0.read_line(&mut line)? == 0 {
                return Err(io::Error::other("it closed the connection"));
            }
            Ok(serde_json::from_str(&line)?)
        };
        let answer = exchange().map_err(|error| format!("the server did not answer: {error}"));
        answer.and_then(|answer| answer).map_err(ControlError)
    }
}
