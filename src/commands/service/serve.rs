//! `wirefs serve`

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::value_parser;
use futures_util::future::select_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use wirefs_server::config::{Client, ExportList, Options, Problem, Severity, TlsFiles};
use wirefs_server::{Config, Server};

use super::cluster::ClusterArgs;
use super::state::State;
use super::{counted, systemd};

const SYSTEM_NFS_CONF: &str = "/etc/nfs.conf";
/// ktls-utils has moved it from the first place to the second.
const SYSTEM_TLSHD_CONF: [&str; 2] = ["/etc/tlshd.conf", "/etc/tlshd/config"];
const SYSTEM_ETAB: &str = "/var/lib/nfs/etab";
const MOUNT_COMMANDS_MAX: usize = 10;
/// The kernel's own hard limit, which nobody chose, and the one that systemd gives.
const UNTOUCHED_DESCRIPTOR_LIMIT: u64 = 4096;
const SYSTEMD_DESCRIPTOR_LIMIT: u64 = 524_288;
/// Longer than the loops take to give up on their calls.
const STOP_PATIENCE: Duration = Duration::from_secs(13);

#[derive(clap::Args)]
pub struct Args {
    /// Folders to serve. With none and no --exports: /etc/exports, /etc/exports.d and /etc/nfs.conf
    #[arg(value_name = "DIR")]
    folders: Vec<PathBuf>,

    /// Who may mount each DIR: a network, address, host name, wildcard, @netgroup or '*'
    /// [default: loopback only]
    #[arg(long, value_name = "NETWORK", value_delimiter = ',', requires = "folders")]
    allow: Vec<Client>,

    /// Words of exports(5) for each DIR, on top of rw,sync,root_squash,secure (insecure if not root)
    #[arg(short, long, value_name = "EXPORT_OPTIONS", requires = "folders")]
    options: Vec<String>,

    /// An exports(5) file, or a folder of *.exports files
    #[arg(long, value_name = "FILE")]
    exports: Vec<PathBuf>,

    /// Follow this table of exportfs(8) [default: /var/lib/nfs/etab, if root serves /etc/exports on
    /// the usual port]
    #[arg(long, value_name = "FILE")]
    etab: Option<PathBuf>,

    /// An nfs.conf(5) file. Flags override it
    #[arg(long, value_name = "NFS_CONF")]
    config: Option<PathBuf>,

    /// An address to listen on [default: all]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    listen: Vec<IpAddr>,

    /// The TCP port of NFS and MOUNT [default: 2049]
    #[arg(long)]
    port: Option<u16>,

    /// The RDMA port [default: 20049]
    #[arg(long, value_name = "PORT")]
    rdma_port: Option<u16>,

    /// Serve TCP only
    #[arg(long, conflicts_with = "rdma_port")]
    no_rdma: bool,

    /// The IP traffic class of RDMA connections, which picks RoCE's lossless queue
    #[arg(long, value_name = "N")]
    traffic_class: Option<u8>,

    /// Do not register with rpcbind
    #[arg(long)]
    no_rpcbind: bool,

    #[command(flatten)]
    state: State,

    /// The number of event loops [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// The most memory for buffers, in MiB
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(16..))]
    buffer_memory: Option<u32>,

    /// How long a silent NFSv4 client keeps its locks [default: 90]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    lease_time: Option<u32>,

    /// The longest wait for clients to reclaim their locks after a restart [default: 90]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    grace_time: Option<u32>,

    /// Look up each user's groups on this host, instead of taking the 16 that a call carries
    #[arg(long)]
    manage_gids: bool,

    /// Offer TLS with this certificate chain, in PEM. A reload reads it again
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,

    /// The private key of --tls-certificate
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,

    /// The authorities whose client certificates count for xprtsec=mtls
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_ca: Option<PathBuf>,

    /// Serve Prometheus metrics at http://ADDRESS:PORT/metrics
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics: Option<SocketAddr>,

    /// Print the effective exports and stop. Exits 1 on an error
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    cluster: ClusterArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_check = args.check;
    let (config, problems) = args.into_config()?;
    if is_check {
        return check(&config, problems);
    }
    if let Some(fatal) = problems.iter().find(|problem| problem.severity == Severity::Fatal) {
        anyhow::bail!("{fatal}");
    }
    problems.iter().for_each(Problem::log);
    raise_limits();
    crate::log::stop_waiting();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(config))?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn into_config(self) -> anyhow::Result<(Config, Vec<Problem>)> {
        let mut config = Config::new(self.state.folder()?);
        config.options = self.options.join(",").parse::<Options>().map_err(|cause| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("-o: {cause}\n"))
        })?;
        (config.folders, config.allow) = (self.folders, self.allow);
        config.exports_files = self.exports;

        let system = Path::new(SYSTEM_NFS_CONF);
        let system = (config.uses_system_exports() && system.exists()).then_some(system);
        let nfs_conf = self.config.as_deref().or(system);
        let mut problems = nfs_conf.map(|file| config.read_nfs_conf(file)).unwrap_or_default();

        if let Some((certificate, key)) = self.tls_certificate.zip(self.tls_key) {
            config.tls.insert(TlsFiles { certificate, key, authorities: self.tls_ca }).check()?;
        } else if config.uses_system_exports() {
            for file in SYSTEM_TLSHD_CONF {
                match TlsFiles::of_tlshd(Path::new(file)) {
                    Ok(files) => config.tls = files.or(config.tls),
                    Err(problem) => problems.push(problem),
                }
            }
        }

        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        if !self.listen.is_empty() {
            config.listen = self.listen;
        }
        // A trial on another port must leave the table to the server that it runs beside.
        let is_hosts_own = config.reads_system_exports()
            && self.port.is_none_or(|port| port == config.port)
            && rustix::process::geteuid().is_root()
            && Path::new(SYSTEM_ETAB).parent().is_some_and(Path::is_dir);
        config.etab = self.etab.or(is_hosts_own.then(|| SYSTEM_ETAB.into()));
        config.port = self.port.unwrap_or(config.port);
        config.rdma_port = self.rdma_port.or(config.rdma_port).filter(|_| !self.no_rdma);
        config.traffic_class = self.traffic_class;
        config.rpcbind = !self.no_rpcbind;
        config.threads = self.threads.and_then(|n| NonZeroUsize::new(n.into())).or(config.threads);
        config.buffer_bytes = self.buffer_memory.map(|mebibytes| (mebibytes as usize) << 20);
        config.lease_time = self.lease_time.map_or(config.lease_time, seconds);
        config.grace_time = self.grace_time.map_or(config.grace_time, seconds);
        config.manage_gids |= self.manage_gids;
        config.metrics = self.metrics;
        config.cluster = self.cluster.into_config(self.port.is_some(), self.rdma_port.is_some());
        Ok((config, problems))
    }
}

fn check(config: &Config, mut problems: Vec<Problem>) -> anyhow::Result<ExitCode> {
    let exports = ExportList::load(config);
    let listing = exports.to_string();
    std::io::stdout().write_all(listing.as_bytes())?;
    if listing.is_empty() && exports.problems().is_empty() && config.etab.is_none() {
        tracing::warn!("nothing is exported, so the server would not start");
    }
    problems.extend_from_slice(exports.problems());
    problems.iter().for_each(Problem::log);
    if problems.iter().all(|problem| problem.severity < Severity::Fatal) {
        config.notes().iter().for_each(|note| tracing::info!("{note}"));
    }
    let is_sound = problems.iter().all(|problem| problem.severity == Severity::Warning);
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The server fits itself to whatever limits are left.
fn raise_limits() {
    let raise = |resource, most| setrlimit(resource, Rlimit { current: most, maximum: most });
    if getrlimit(Resource::Nofile).maximum == Some(UNTOUCHED_DESCRIPTOR_LIMIT) {
        _ = raise(Resource::Nofile, Some(SYSTEMD_DESCRIPTOR_LIMIT));
    }
    for resource in [Resource::Nofile, Resource::Memlock] {
        _ = raise(resource, getrlimit(resource).maximum);
    }
}

/// Ends at the next signal that would have ended the process, but for SIGHUP.
fn stop_signals() -> std::io::Result<impl AsyncFnMut()> {
    let numbers = wirefs_sys::signals::ending().into_iter().map(SignalKind::from_raw);
    let mut signals = numbers
        .filter(|it| *it != SignalKind::hangup())
        .map(signal)
        .collect::<Result<Vec<_>, _>>()?;
    Ok(async move || _ = select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await)
}

async fn serve(config: Config) -> anyhow::Result<()> {
    // A signal that comes as soon as the port is open must find these in place.
    let (mut hangup, mut stop) = (signal(SignalKind::hangup())?, stop_signals()?);

    let is_loopback_only = config.allow.is_empty() && !config.folders.is_empty();
    let is_rdma_off = config.rdma_port.is_none() && config.uses_system_exports();
    let server = Server::start(config)?;
    announce(&server);
    if is_loopback_only {
        tracing::info!("only this host may mount; --allow NETWORK admits others");
    }
    if is_rdma_off {
        tracing::info!("RDMA is off; `rdma = y` under [nfsd] in {SYSTEM_NFS_CONF} turns it on");
    }
    systemd::notify("READY=1");
    tokio::spawn(systemd::feed_watchdog());
    loop {
        tokio::select! {
            _ = hangup.recv() => server.reload_in_background(),
            () = stop() => break,
        }
    }
    systemd::notify("STOPPING=1");
    tracing::info!("stopping, once the calls in progress are answered");
    let mut interrupt = signal(SignalKind::interrupt())?;
    let stopped =
        tokio::time::timeout(STOP_PATIENCE, tokio::task::spawn_blocking(|| server.stop()));
    let status = tokio::select! {
        stopped = stopped => match stopped {
            Ok(Ok(true)) => return Ok(()),
            _ => 0,
        },
        _ = interrupt.recv() => 1,
    };
    tracing::warn!(
        "stopping without waiting for every export; clients send again what was not committed"
    );
    crate::log::flush();
    Server::exit(status)
}

fn announce(server: &Server) {
    let rdma = server.rdma_port().map(|port| format!("RDMA port {port} and ")).unwrap_or_default();
    tracing::info!("listening on {rdma}TCP port {}", server.port());
    if let Some(address) = server.metrics_address() {
        tracing::info!("metrics are at http://{address}/metrics");
    }
    let commands = server.mount_commands();
    for command in commands.iter().take(MOUNT_COMMANDS_MAX) {
        crate::log::print(command);
    }
    if let Some(more @ 1..) = commands.len().checked_sub(MOUNT_COMMANDS_MAX) {
        tracing::info!("`wirefs status` lists {}", counted(more, "more export"));
    }
}
