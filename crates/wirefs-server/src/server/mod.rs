//! Starts, reloads and stops a server.

mod etab;
mod exports;
mod housekeeping;
mod listen;
mod membership;
mod mount_command;
mod mounts;
mod running;
mod side_services;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use wirefs_store::{SharedState, Store};
use wirefs_transport::server as transport;

use crate::access::{Access, SystemResolver};
use crate::cluster::{View, server_state};
use crate::config::{Config, ExportList, Problem, Severity, Sources};
use crate::nfs4::{self, CLIENT_LIST_FILE, Nfs4, Role};
use crate::service::{Member, NfsService};
use crate::throttle::Throttle;
use crate::watch::Watch;
use etab::Etab;
use exports::Exporter;
pub use exports::Reloaded;
use housekeeping::Housekeeper;
pub(crate) use running::Running;
use side_services::SideServices;

const CLOSING_PATIENCE: Duration = Duration::from_secs(2);
const DRAINING_PATIENCE: Duration = Duration::from_secs(4);

/// Why a server did not start: one line for each cause, with its remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(String);

impl StartError {
    fn of(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }

    fn from_problems(problems: &[Problem], least: Severity) -> Result<(), Self> {
        let grave = problems.iter().filter(|problem| problem.severity >= least);
        let lines: Vec<&str> = grave.map(|problem| problem.message.as_str()).collect();
        if lines.is_empty() { Ok(()) } else { Err(Self(lines.join("\n"))) }
    }
}

/// A running server. Dropping it answers the calls in progress, and then stops it.
pub struct Server {
    side_services: Option<SideServices>,
    loops: Option<transport::Server<NfsService>>,
    housekeeper: Housekeeper,
    running: Arc<Running>,
}

impl Drop for Server {
    fn drop(&mut self) {
        // First nobody new is sent here, and the loops drain last.
        self.side_services = None;
        let membership = self.running.membership.as_ref();
        membership.inspect(|membership| _ = membership.drain(DRAINING_PATIENCE));
        self.running.service.nfs4.recall_before_stopping();
        self.loops = None;
        self.running.service.nlm.withdraw_idle_hosts(Instant::now());
        self.running.service.nfs4.finish();
        membership.inspect(|membership| membership.leave());
    }
}

impl Server {
    /// Returns once clients can connect. Sets the process's umask to 0.
    pub fn start(config: Config) -> Result<Self, StartError> {
        let (ExportList { folders, mut problems }, etab) = read_exports(&config)?;
        let addresses = listen::claim_addresses(&config)?;
        let metrics = config.metrics.map(listen::bind_metrics).transpose()?;

        let tick = Arc::new(Notify::new());
        let service = Arc::new(open_service(&config, &tick)?);
        let is_waiting = etab.is_some() || folders.iter().any(|folder| folder.awaits_mounts());
        let exporter = Exporter::start(service.clone(), folders, etab, &mut problems);
        StartError::from_problems(&problems, Severity::Fatal)?;
        if service.access.current().exports().is_empty() && !is_waiting {
            StartError::from_problems(&problems, Severity::Error)?;
        }
        problems.iter().for_each(Problem::log);

        let defaults = transport::Settings::default();
        let settings = transport::Settings {
            loops: config.threads.unwrap_or(defaults.loops),
            buffer_bytes: config.buffer_bytes.unwrap_or(defaults.buffer_bytes),
            ..defaults
        };
        let loops = transport::Server::start(service.clone(), settings)
            .map_err(|error| StartError(format!("cannot start the event loops: {error}")))?;
        config.tls.iter().try_for_each(|it| it.load_into(loops.tls())).map_err(StartError::of)?;
        let membership = membership::join(&service, &loops, &config, &addresses)?;
        let mut running = Running {
            membership,
            tls: loops.tls().clone(),
            loops: loops.counters().to_vec(),
            budget: loops.budget().clone(),
            // RDMA comes first, so that an open TCP port means that both are ready.
            rdma_port: listen::accept_rdma(&loops, &addresses, &config)?,
            port: 0,
            started: Instant::now(),
            exporter,
            service,
            config,
        };
        running.exporter.publish_etab();
        let control = housekeeping::bind_control(&running.config.state)?;
        running.port = listen::accept_tcp(&loops, &addresses, running.config.port, "--port")?;
        let running = Arc::new(running);
        let housekeeper = Housekeeper::start(running.clone(), tick, control, metrics)
            .map_err(|error| StartError(format!("cannot start a thread: {error}")))?;
        let side_services = SideServices::start(&running, &addresses)
            .map_err(|error| StartError(format!("cannot start a thread: {error}")))?;
        Ok(Self { side_services: Some(side_services), loops: Some(loops), housekeeper, running })
    }

    /// The TCP port of NFS and MOUNT.
    pub fn port(&self) -> u16 {
        self.running.port
    }

    /// The RDMA port, if the server listens on one.
    pub fn rdma_port(&self) -> Option<u16> {
        self.running.rdma_port
    }

    /// Where Prometheus metrics are served.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.housekeeper.metrics_address
    }

    /// A shell command that mounts each export, over the fastest transport that is on offer.
    pub fn mount_commands(&self) -> Vec<String> {
        mount_command::for_each_export(&self.running)
    }

    /// Reads the exports again, and logs what is wrong with them.
    pub fn reload(&self) -> Reloaded {
        self.running.reload()
    }

    /// The same on a thread of its own, for a caller that has to stay awake.
    pub fn reload_in_background(&self) {
        let running = self.running.clone();
        let thread = std::thread::Builder::new().name("wirefs-reload".into());
        if let Err(error) = thread.spawn(move || running.reload()) {
            tracing::error!("did not reload the exports: cannot start a thread: {error}");
        }
    }

    /// Stops as dropping it does. False if an export hangs, and so still has files open.
    pub fn stop(self) -> bool {
        let store = self.running.service.store.clone();
        drop(self);
        let is_closed = store.close_files(CLOSING_PATIENCE);
        if !is_closed {
            // Dropping it would wait again.
            std::mem::forget(store);
        }
        is_closed
    }

    /// Ends the process at once, although an export may hang.
    pub fn exit(status: i32) -> ! {
        let descriptors = mounts::descriptors();
        let others: Vec<_> =
            descriptors.iter().filter(|(_, is_fuse)| !is_fuse).map(|it| it.0).collect();
        if others.len() < descriptors.len() {
            wirefs_sys::files::exit_leaving_descriptors(status, &others);
        }
        std::process::exit(status)
    }

    /// For the simulation: ends the leases and the grace period that are over at `now`.
    #[doc(hidden)]
    pub fn tick_at(&self, now: Instant) {
        self.running.service.tick(now);
    }
}

/// With an etab, a server may start empty and be given its exports by exportfs.
fn read_exports(config: &Config) -> Result<(ExportList, Option<Etab>), StartError> {
    let (etab, sources) = match (&config.etab, Sources::read(config)) {
        (Some(path), sources) => {
            let (etab, sources) = Etab::open(path, &config.state, sources);
            (Some(etab), sources)
        }
        (None, sources) => (None, sources),
    };
    let list = ExportList::of(sources, config, &[]);
    StartError::from_problems(&list.problems, Severity::Fatal)?;
    if list.folders.is_empty() && etab.is_none() {
        StartError::from_problems(&list.problems, Severity::Error)?;
        return Err(StartError::of(
            "nothing is exported: name a folder, or add a line to the exports file",
        ));
    }
    Ok((list, etab))
}

fn open_service(config: &Config, tick: &Arc<Notify>) -> Result<NfsService, StartError> {
    let folder = config.cluster.as_ref().map(|cluster| server_state(&cluster.folder));
    let shared = folder.as_deref().map(|folder| SharedState { folder, files: &[CLIENT_LIST_FILE] });
    let store = Store::open_sharing(&config.state, shared).map_err(StartError::of)?;
    let access = Arc::new(Access::new(config, Arc::new(SystemResolver)));
    let watch = Arc::new(Watch::new(config.metrics.is_some()));
    let settings = nfs4::Settings {
        lease: config.lease_time,
        grace: config.grace_time,
        v4_1: config.versions.v4_1,
        v4_2: config.versions.v4_2,
    };
    let tick = tick.clone();
    let wake = Arc::new(move || tick.notify_one());
    let open = |role| Nfs4::open(&store, settings, role, wake.clone()).map_err(StartError::of);
    let (nfs4, member) = if config.cluster.is_some() {
        let view = Arc::new(View::new());
        let data_server = open(Role::Data(view.clone()))?;
        let nfs4 = open(Role::Metadata(view.clone()))?;
        (nfs4, Some(Member { view, data_server, data_ports: OnceLock::new() }))
    } else {
        (open(Role::Alone)?, None)
    };
    let throttle = Throttle::open(store.state_folder()).map_err(StartError::of)?;
    Ok(NfsService::new(access, watch, store, config, nfs4, member, throttle))
}
