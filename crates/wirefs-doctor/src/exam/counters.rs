//! Reads the kernels' counters under chosen loads. On a noisy machine they say more than speeds.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::net::sockopt::{ip_mtu, ipv6_mtu};

use super::Exam;
use super::probe::{Probe, Way};
use crate::Result;
use crate::agent::Request;
use crate::host::MountStats;
use crate::report::{Activity, Direction, Layer, Rung, Shape, Transport, mount_variant};
use crate::scratch::Load;
use crate::units::KIB;

/// Small enough that no link fills, and deep enough to use up a default session's slots.
pub const SMALL_READS: Shape = Shape { block_bytes: 64 * KIB, streams: 1, depth: 64 };
/// Long enough for a hundred of the kernel's ticks.
const IDLE_WATCH: Duration = Duration::from_secs(1);
const HANDSHAKES: usize = 10;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(2);

impl Exam<'_> {
    pub(super) fn count(&mut self) -> Result<()> {
        if !self.has_time(true) {
            return Ok(());
        }
        if let Some(way) = self.users_way() {
            let watched = self.watch_hosts(way);
            self.excuse("how busy the hosts are", watched)?;
        }
        if self.mount_stats().is_some() && self.files(&Way::Mount).is_ok() {
            let counted = self.count_calls();
            self.excuse("the mount's calls", counted)?;
        }
        Ok(())
    }

    /// Whatever keeps the hosts busy now is not the doctor.
    pub(super) fn watch_idle_hosts(&mut self) -> Result<()> {
        self.announce("how busy the hosts are already")?;
        let pause = |exam: &mut Self| {
            std::thread::sleep(IDLE_WATCH.min(exam.plan.time / 10));
            Ok(())
        };
        let watched = self.watching(pause);
        if let Some((client, server)) = self.excuse("how busy the hosts are", watched)? {
            (self.report.counters.idle_client, self.report.counters.idle_server) =
                (Some(client), server);
        }
        Ok(())
    }

    /// What this host, and the first agent's, did `during` something.
    fn watching(
        &mut self,
        during: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<(Activity, Option<Activity>)> {
        self.peers.first().map(|server| server.ask::<()>(&Request::Watch)).transpose()?;
        let watch = self.system.watch(Vec::new());
        let outcome = during(self);
        let client = watch.finish();
        let server = self.peers.first().map(|server| server.ask(&Request::Activity));
        outcome.and(server.transpose()).map(|server| (client, server))
    }

    /// A TCP port of the server.
    pub(super) fn far_end(&self) -> Option<SocketAddr> {
        let agent = self.peers.first().map(|peer| peer.address);
        agent.or_else(|| self.subject.as_ref()?.nfs_address())
    }

    pub(super) fn measure_path(&mut self) {
        let Some(address) = self.far_end() else { return };
        self.report.counters.round_trip_seconds = round_trip(address).map(|it| it.as_secs_f64());
        self.report.counters.path_mtu = path_mtu(address);
    }

    pub(super) fn mount_stats(&self) -> Option<MountStats> {
        self.system.mount_stats(&self.subject.as_ref()?.place.as_ref()?.point)
    }

    /// The mount if it takes direct I/O, or our own client where there is no mount.
    pub(super) fn users_way(&self) -> Option<Way> {
        let works = |rung: &&Rung| rung.read.is_some();
        let mut rungs = self.report.rungs.iter().filter(works);
        if self.report.mount.is_some() {
            let direct = mount_variant(true, 1);
            return rungs.any(|rung| rung.variant == direct).then_some(Way::Mount);
        }
        let (rung, _) = self.report.best(Layer::Nfs, Direction::Read, None)?;
        Some(Way::Client(rung.transport.unwrap_or(Transport::Tcp)))
    }

    fn watch_hosts(&mut self, way: Way) -> Result<()> {
        let load = Load::direct(Direction::Read, self.shape(1));
        let read = |exam: &mut Self| {
            exam.sample("cores and threads", &Probe::Files { way, load, cold: true }).map(drop)
        };
        let (client, server) = self.watching(read)?;
        let server = server.unwrap_or_default();
        let counters = &mut self.report.counters;
        (counters.client_cpu, counters.server_cpu) = (client.cpu, server.cpu);
        (counters.server_threads_busy, counters.server_segments) =
            (server.threads_busy, server.segments);
        Ok(())
    }

    fn count_calls(&mut self) -> Result<()> {
        // Little's law: the mean number of calls in a stage is the time spent there over the time.
        let call_bytes = self.report.mount.as_ref().and_then(|mount| mount.number("rsize"));
        let block_bytes = SMALL_READS.block_bytes.min(call_bytes.unwrap_or(u64::MAX)).max(4 * KIB);
        let load = Load::direct(Direction::Read, Shape { block_bytes, ..SMALL_READS });
        let (stats, bytes_per_second, _) = self.under("calls in flight", load)?;
        let seconds = (stats.of("READ").count * block_bytes) as f64 / bytes_per_second;
        let mean =
            |millis: u64| Some(millis as f64 / 1e3 / seconds).filter(|mean| mean.is_finite());
        self.report.counters.calls_in_flight = mean(stats.of("READ").round_trip_millis);
        self.report.counters.calls_waiting = mean(stats.of("READ").queued_millis);
        if !self.can_write() {
            return Ok(());
        }

        let shape = Shape { depth: 1, ..self.shape(1) };
        let load = Load { direct: false, ..Load::direct(Direction::Write, shape) };
        let (stats, _, seconds) = self.under("commits", load)?;
        let share = stats.of("COMMIT").round_trip_millis as f64 / 1e3 / seconds;
        self.report.counters.commit_share = Some(share.min(1.0));
        Ok(())
    }

    /// What the mount counted under `load`, the load's rate, and the seconds that it all took.
    fn under(&mut self, what: &str, load: Load) -> Result<(MountStats, f64, f64)> {
        let files = self.files(&Way::Mount)?;
        files.warm(&mut self.bench)?;
        self.announce(what)?;
        let (before, start) = (self.mount_stats().unwrap_or_default(), Instant::now());
        let sample = files.sample(&mut self.bench, load, self.slice, None)?;
        let stats = self.mount_stats().unwrap_or_default() - before;
        Ok((stats, sample.bytes_per_second, start.elapsed().as_secs_f64()))
    }
}

/// The quickest of several TCP handshakes, which the far kernel answers however busy it is.
pub fn round_trip(address: SocketAddr) -> Option<Duration> {
    let handshake = |_| {
        let start = Instant::now();
        TcpStream::connect_timeout(&address, HANDSHAKE_LIMIT).ok().map(|_| start.elapsed())
    };
    (0..HANDSHAKES).map_while(handshake).min()
}

/// What the routes allow, which can be less than either end's port does.
fn path_mtu(address: SocketAddr) -> Option<u32> {
    let stream = TcpStream::connect_timeout(&address, HANDSHAKE_LIMIT).ok()?;
    if address.is_ipv6() { ipv6_mtu(stream) } else { ip_mtu(stream) }.ok()
}
