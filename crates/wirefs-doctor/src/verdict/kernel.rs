//! Settings of either host's kernel that are far from their defaults, and slow every mount.

use super::commands::quote;
use crate::report::{Direction, Finding, Host, Layer, Report, Severity, Transport};
use crate::units::{KIB, MIB, percent, size};

/// Linux lets a socket's buffers grow to 4 and 6 MiB on any host with a GiB of memory.
const SMALL_TCP_BUFFER_BYTES: u64 = 512 * KIB;
/// By default a fifth of the memory may be dirty.
const SMALL_DIRTY_BYTES: u64 = 16 * MIB;
/// A quota is in the way only of a server that keeps less than this of the layer below.
const THROTTLED_SHARE: f64 = 0.5;

/// One finding for the hosts on which `look` gives evidence, and the command that mends it.
fn on_hosts<I: IntoIterator<Item = (String, String)>>(
    report: &Report,
    (id, title): (&str, &str),
    look: impl Fn(&Host) -> I,
) -> Option<Finding> {
    let (mut evidence, mut commands) = (Vec::new(), Vec::new());
    for host in &report.hosts {
        for (sign, command) in look(host) {
            let sign = format!("On {}, {sign}.", host.name);
            evidence.extend((!evidence.contains(&sign)).then_some(sign));
            commands.extend((!commands.contains(&command)).then_some(command));
        }
    }
    let finding = Finding::new(id, Severity::Fault, title).because(evidence);
    (!commands.is_empty())
        .then(|| finding.fixed_by("Run this there, and find what set it otherwise:", commands))
}

pub fn small_tcp_buffers(report: &Report) -> Option<Finding> {
    (report.transport() != Some(Transport::Rdma)).then_some(())?;
    on_hosts(report, ("small-tcp-buffers", "TCP's window cannot grow."), |host| {
        let small = |(name, default): (&str, &str)| {
            let most = host.settings.get(name)?.rsplit(' ').next()?.parse().ok()?;
            (most < SMALL_TCP_BUFFER_BYTES).then(|| {
                (format!("{name} ends at {}", size(most)), format!("sysctl -w {name}='{default}'"))
            })
        };
        let defaults = [
            ("net.ipv4.tcp_rmem", "4096 131072 6291456"),
            ("net.ipv4.tcp_wmem", "4096 16384 4194304"),
        ];
        defaults.into_iter().filter_map(small).collect::<Vec<_>>()
    })
}

pub fn debug_logging(report: &Report) -> Option<Finding> {
    on_hosts(report, ("debug-logging", "The kernel logs every NFS call."), |host| {
        let switched_on = |part| {
            let flags = host.settings.get(&format!("sunrpc.{part}_debug"))?;
            flags
                .contains(|digit| !"0x".contains(digit))
                .then(|| (format!("{part}_debug is {flags}"), format!("rpcdebug -m {part} -c all")))
        };
        ["rpc", "nfs", "nfsd", "nlm"].into_iter().filter_map(switched_on).collect::<Vec<_>>()
    })
}

pub fn small_dirty_limit(report: &Report) -> Option<Finding> {
    let title = "Buffered writes are held back almost at once.";
    on_hosts(report, ("small-dirty-limit", title), |host| {
        let bytes =
            host.number("vm.dirty_bytes").filter(|it| (1..SMALL_DIRTY_BYTES).contains(it))?;
        let command = "sysctl -w vm.dirty_ratio=20 vm.dirty_background_ratio=10";
        Some((format!("vm.dirty_bytes allows {}", size(bytes)), command.into()))
    })
}

pub fn cpu_quota(report: &Report) -> Option<Finding> {
    let server = report.server()?;
    let (quota, group) =
        (server.number("nfsd.cpu_quota_percent")?, server.settings.get("nfsd.cgroup")?);
    let share = |direction| report.best(Layer::Nfs, direction, report.transport())?.1.share;
    let share = Direction::BOTH.into_iter().filter_map(share).reduce(f64::min)?;
    let evidence = [
        format!("Its cgroup /{group} may use {quota}% of one core."),
        format!("It keeps {} of the layer below.", percent(share)),
    ];
    let remedy = "On the server, lift it, and also CPUQuota= or the container's limit behind it:";
    let command = format!("echo max > {}", quote(&format!("/sys/fs/cgroup/{group}/cpu.max")));
    let finding =
        Finding::new("cpu-quota", Severity::Fault, "The NFS server's CPU time is capped.");
    (share < THROTTLED_SHARE).then(|| finding.because(evidence).fixed_by(remedy, vec![command]))
}
