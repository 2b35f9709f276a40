//! Expires leases, follows mounts and exportfs, and answers watchers, off the loops. It sleeps when idle.

use std::fs::File;
use std::io::{self, PipeReader};
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::retry_on_intr;
use tokio::sync::{Notify, oneshot};

use super::{Running, StartError};
use crate::config::escaped;
use crate::watch::{ControlSocket, serve_metrics};

/// A host that starts containers changes its mounts all the time.
const MOUNT_CHECK_GAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// A folder can also become ready with no mount: it is made, or its disk answers again.
const RETRY_GAP: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
/// How long a reload that is under way may delay a stop.
const CHORE_PATIENCE: Duration = Duration::from_secs(1);

pub(super) fn bind_control(state: &Path) -> Result<ControlSocket, StartError> {
    ControlSocket::bind(state).map_err(|error| {
        let state = escaped(state);
        StartError(format!("cannot make a socket in {state}: {error}; pick another --state"))
    })
}

pub(super) struct Housekeeper {
    pub metrics_address: Option<SocketAddr>,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Housekeeper {
    pub fn start(
        running: Arc<Running>,
        tick: Arc<Notify>,
        control: ControlSocket,
        metrics: Option<TcpListener>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("wirefs-chore")
            .build()?;
        let metrics_address = metrics.as_ref().map(TcpListener::local_addr).transpose()?;
        let (stop, stopped) = oneshot::channel();
        let (followed, (pipe, stop_follower)) = (running.clone(), io::pipe()?);
        let (changed, stopped_too) = (running.clone(), pipe.try_clone()?);
        let etab_follower = runtime.spawn_blocking(move || follow_etab(&changed, &stopped_too));
        let follower = runtime.spawn_blocking(move || follow_mounts(&followed, &pipe));
        let thread = std::thread::Builder::new().name("wirefs-keeper".into()).spawn(move || {
            runtime.spawn(keep_leases(running.clone(), tick));
            runtime.spawn(report("follow mounts", async { follower.await? }));
            runtime.spawn(report("follow exportfs", async { etab_follower.await? }));
            if let Some(listener) = metrics {
                runtime.spawn(report("serve metrics", serve_metrics(listener, running.clone())));
            }
            runtime.spawn(report("answer on the control socket", control.serve(running)));
            _ = runtime.block_on(stopped);
            drop(stop_follower);
            runtime.shutdown_timeout(CHORE_PATIENCE);
        })?;
        Ok(Self { metrics_address, thread: Some((stop, thread)) })
    }
}

impl Drop for Housekeeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

async fn report(job: &str, work: impl Future<Output = io::Result<()>>) {
    if let Err(error) = work.await {
        tracing::warn!("cannot {job}: {error}");
    }
}

/// Runs on this thread, since a lease that expires late only keeps its locks a little longer.
async fn keep_leases(running: Arc<Running>, wake: Arc<Notify>) {
    loop {
        match running.service.tick(Instant::now()) {
            Some(next) => _ = tokio::time::timeout_at(next.into(), wake.notified()).await,
            None => wake.notified().await,
        }
    }
}

/// The kernel marks `mountinfo` with a priority event at every mount and unmount (proc(5)).
/// Looking at an export may hang with its disk, so this has a thread of its own.
fn follow_mounts(running: &Running, stopped: &PipeReader) -> io::Result<()> {
    let mounts = File::open(super::mounts::MOUNTINFO)?;
    let mut events = [PollFd::new(stopped, PollFlags::IN), PollFd::new(&mounts, PollFlags::PRI)];
    let mut has_changed = true;
    while events[0].revents().is_empty() {
        if has_changed || running.service.access.current().has_pending() {
            running.exporter.follow_mounts();
        }
        retry_on_intr(|| poll(&mut events[..1], Some(&MOUNT_CHECK_GAP)))?;
        has_changed = retry_on_intr(|| poll(&mut events, Some(&RETRY_GAP)))? > 0;
    }
    Ok(())
}

/// exportfs renames a new table into place.
fn follow_etab(running: &Running, stopped: &PipeReader) -> io::Result<()> {
    let Some(folder) = running.config.etab.as_deref().and_then(Path::parent) else { return Ok(()) };
    let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&changes, Path::new(".").join(folder), WatchFlags::MOVED_TO)?;
    let mut events = [PollFd::new(stopped, PollFlags::IN), PollFd::new(&changes, PollFlags::IN)];
    while events[0].revents().is_empty() {
        while rustix::io::read(&changes, &mut [0; 4096]).is_ok() {}
        running.exporter.follow_etab(&running.config);
        retry_on_intr(|| poll(&mut events, None))?;
    }
    Ok(())
}
