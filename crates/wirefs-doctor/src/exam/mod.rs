//! One run of the doctor: finds the target and its agents, and spends the time on samples.

mod counters;
mod everyday;
mod existing;
mod experiments;
mod fleet;
mod ladder;
mod meeting;
mod prefetch;
mod probe;
mod steadiness;
mod subject;
mod watch;

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_bench::{Bench, Cancel, Target};

use crate::agent::{AGENT_PORT, Peer, Request, address_toward, resolve};
use crate::host::System;
use crate::report::{Host, Report};
use crate::scratch::LEAST_BYTES;
use crate::units::MIB;
use crate::verdict::{self, commands, suspects};
use crate::wire::SLICE_LIMIT;
use crate::{Error, Result};
pub use fleet::Fleet;
use subject::Subject;
pub use watch::watch;

/// The most samples of one figure, and the most pairs of one experiment.
const ROUNDS_LIMIT: usize = 5;
const LEAST_SLICE: Duration = Duration::from_millis(20);
/// No sample starts after twice the time asked for, and this.
const OVERRUN_GRACE: Duration = Duration::from_secs(30);

/// What to examine, and within what bounds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// A folder on any mount, or an `nfs://` URL.
    pub target: Option<Target>,
    /// Agents, as `HOST` or `HOST:PORT`. With none, one is looked for at an NFS target's server.
    pub peers: Vec<String>,
    /// About how long to take.
    pub time: Duration,
    /// The most that one scratch file holds.
    pub file_bytes: u64,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            target: None,
            peers: Vec::new(),
            time: Duration::from_secs(60),
            file_bytes: 512 * MIB,
        }
    }
}

/// Told of each sample before it is taken: the share of the time that has gone, and what it is.
pub type Progress<'a> = &'a dyn Fn(f64, &str);

struct Exam<'a> {
    report: Report,
    system: System,
    subject: Option<Subject>,
    peers: Vec<Peer>,
    bench: Bench,
    /// How long one sample takes.
    slice: Duration,
    start: Instant,
    plan: &'a Plan,
    cancel: &'a Cancel,
    progress: Progress<'a>,
}

/// Measures and judges. However it ends, the scratch files are removed.
///
/// It blocks, and must not be called from asynchronous code.
pub fn examine(plan: &Plan, cancel: &Cancel, progress: Progress<'_>) -> Result<Report> {
    let system = System::this();
    let subject = plan.target.as_ref().map(|target| Subject::find(target, &system)).transpose()?;
    let mut report = Report::new();
    report.target = plan.target.as_ref().map(Target::to_string);
    report.mount = subject.as_ref().and_then(Subject::mount).cloned();
    let (peers, bench, start) = (Vec::new(), Bench::new(cancel.clone()), Instant::now());
    let slice = LEAST_SLICE;
    let mut exam =
        Exam { report, system, subject, peers, bench, slice, start, plan, cancel, progress };

    exam.find_agents()?;
    let measured = exam.measure();
    for peer in &exam.peers {
        // An agent that does not hear this removes its file when it has been idle for a while.
        let _ = peer.ask::<()>(&Request::Finish);
    }
    let Exam { mut report, bench, .. } = exam;
    if let Err(error) = bench.close().map_err(Error::from) {
        tracing::warn!("{error}");
        report.note(format!("The doctor {error}."), Vec::new());
    }
    measured?;
    verdict::judge(&mut report);
    Ok(report)
}

impl Exam<'_> {
    fn find_agents(&mut self) -> Result<()> {
        let server = self.subject.as_ref().and_then(|subject| subject.server);
        let named = self.plan.peers.iter().map(|peer| resolve(peer));
        let mut addresses = named.collect::<Result<Vec<_>>>()?;
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
        let runtime = Arc::new(runtime.map_err(Error::io("start the doctor's threads"))?);
        if let Some(subject) = self.subject.as_ref().filter(|_| addresses.is_empty()) {
            // Whatever is in its way shows again on the `nfs` rung.
            let others = runtime.block_on(subject.data_servers()).unwrap_or_default();
            addresses.extend(
                server
                    .into_iter()
                    .chain(others)
                    .map(|host| vec![SocketAddr::new(host, AGENT_PORT)]),
            );
        }
        for candidates in addresses {
            self.announce(&format!("looking for the agent at {}", candidates[0]))?;
            let connect = |address: &SocketAddr| Peer::connect(*address, runtime.clone());
            let others = |first| candidates[1..].iter().find_map(|a| connect(a).ok()).ok_or(first);
            match connect(&candidates[0]).or_else(others) {
                Ok(peer) => self.peers.push(peer),
                Err(error) => self.miss_agent(candidates[0], &error)?,
            }
        }
        let far_end = server.or(self.peers.first().map(|peer| peer.address.ip()));
        self.report.hosts.push(self.system.host(far_end.and_then(address_toward)));
        self.report.hosts.extend(self.peers.iter().map(|peer| peer.description.host.clone()));
        Ok(())
    }

    /// With a target there is still much to measure. Without one, there is nothing.
    fn miss_agent(&mut self, address: SocketAddr, error: &Error) -> Result<()> {
        let scratch = self.subject.as_ref().and_then(Subject::folder_at_server);
        let command = agent_command(address, address_toward(address.ip()), scratch.as_deref());
        let text = format!("no agent answers at {address}: {error}");
        if self.subject.is_none() {
            return Err(Error::Failed(format!("{text}; run there: {command}")));
        }
        let lost = "The wire, rpc and disk rungs and the server's settings are missing";
        self.report.note(format!("{lost}, since {text}. Run this there:"), vec![command]);
        Ok(())
    }

    fn measure(&mut self) -> Result<()> {
        self.slice = (self.plan.time / self.expected_samples()).clamp(LEAST_SLICE, SLICE_LIMIT);
        let (slice, most_bytes) = (self.slice, self.plan.file_bytes.max(LEAST_BYTES));
        if self.subject.is_some() || !self.peers.is_empty() {
            self.watch_idle_hosts()?;
            self.measure_path();
            self.watch_steadiness()?;
        }
        // After each outage TCP waits longer, so a load could take any time.
        if suspects::outage_seconds(&self.report).is_some() {
            self.report.note("Nothing was loaded, since the network drops out.", Vec::new());
            return Ok(());
        }
        self.announce("sizing the scratch files")?;
        if let Some(subject) = &mut self.subject {
            let files = subject.prepare(&mut self.bench, most_bytes, slice)?;
            if let Some(refusal) = &subject.refusal {
                let reads = match files.as_ref().and_then(|files| files.existing.as_ref()) {
                    Some(file) => format!("Reads are of {}, which may be cached.", file.display()),
                    None => "Nor were its reads, for want of a readable file of 1 MiB.".into(),
                };
                let text =
                    format!("The target's writes were not measured: the doctor {refusal}. {reads}");
                self.report.note(text, Vec::new());
            }
            let evictor = files.and_then(|files| self.find_evictor(&files));
            self.subject.iter_mut().for_each(|subject| subject.evictor = evictor.clone());
        }
        let (stats, segments) = (self.mount_stats(), self.system.segments());
        let mut steps = self.plan_ladder()?;
        self.climb(&mut steps, true)?;
        self.count()?;
        let mut small_steps = self.plan_everyday();
        self.work(&mut small_steps, true)?;
        let mut trials = self.plan_experiments();
        for round in 0..ROUNDS_LIMIT {
            // An experiment means nothing until it has two pairs, however late it is.
            self.try_out(&mut trials, round < 2)?;
            if round > 0 {
                self.climb(&mut steps, false)?;
                self.work(&mut small_steps, false)?;
            }
        }
        if !self.has_time(true) {
            let text = "The target was too slow for one sample of everything. Raise --time.";
            self.report.note(text, Vec::new());
        }
        self.report.experiments.retain(|experiment| !experiment.after.samples.is_empty());
        self.report.rungs.retain(|rung| rung.read.is_some() || rung.write.is_some());
        self.report.counters.retransmissions =
            stats.zip(self.mount_stats()).map(|(before, after)| (after - before).retransmissions());
        let has_far_end = self.report.counters.round_trip_seconds.is_some();
        let sent = self.system.segments().zip(segments).filter(|_| has_far_end);
        self.report.counters.client_segments = sent.map(|(now, then)| now.since(then));
        self.report.everyday.retain(|rung| !rung.samples.is_empty());
        self.count_port_errors();
        Ok(())
    }

    /// Roughly, for three rounds, and with room for setting each sample up.
    fn expected_samples(&self) -> u32 {
        let transports = |peer: &Peer| 1 + u32::from(peer.description.wire_rdma_port.is_some());
        let network: u32 = self.peers.iter().map(|peer| 24 * transports(peer) + 8).sum();
        network + if self.subject.is_some() { 85 } else { 1 }
    }

    /// Turns the counters of each port into their growth during the run.
    fn count_port_errors(&mut self) {
        let far = self.peers.iter().map(|peer| peer.describe().map(|described| described.host));
        let hosts: Vec<Result<Host>> =
            [Ok(self.system.host(None))].into_iter().chain(far).collect();
        let pairs = self.report.hosts.iter_mut().zip(hosts);
        let was_loaded = |host: &Host| host.ports.iter().any(|port| port.in_use.is_some());
        for (before, after) in pairs.filter(|(before, _)| was_loaded(before)) {
            before.keep_growth(&after.unwrap_or_default());
        }
    }

    fn can_write(&self) -> bool {
        self.subject.as_ref().is_some_and(|subject| subject.refusal.is_none())
    }

    /// Whether one more sample may be taken. One that is `required` may be late, within a limit.
    fn has_time(&self, required: bool) -> bool {
        let overrun = if required { self.plan.time + OVERRUN_GRACE } else { Duration::ZERO };
        self.start.elapsed() + self.slice <= self.plan.time + overrun
    }

    fn announce(&self, what: &str) -> Result<()> {
        if self.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        tracing::debug!("{:.1?}: {what}", self.start.elapsed());
        (self.progress)(self.start.elapsed().div_duration_f64(self.plan.time).min(1.0), what);
        Ok(())
    }

    /// What fails is left out and explained. Only an interruption ends the run.
    fn excuse<T>(&mut self, what: &str, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(Error::Cancelled) => Err(Error::Cancelled),
            Err(error) => {
                self.report.note(format!("Could not measure {what}: {error}."), Vec::new());
                Ok(None)
            }
        }
    }
}

/// The command that starts the agent which is missing at `address`.
fn agent_command(address: SocketAddr, client: Option<IpAddr>, scratch: Option<&Path>) -> String {
    let allow = client.map_or("CLIENT_ADDRESS".into(), |client| client.to_string());
    let scratch =
        scratch.map_or("EXPORTED_FOLDER".into(), |path| commands::quote(&path.to_string_lossy()));
    let port = Some(address.port()).filter(|port| *port != AGENT_PORT);
    let port = port.map_or(String::new(), |port| format!(" --port {port}"));
    format!("wirefs agent --allow {allow} --scratch {scratch}{port}")
}
