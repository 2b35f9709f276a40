//! How busy a host's cores, disks, network and kernel NFS threads are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{System, text};
use crate::report::{Activity, Cpu, Segments};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// A watch that nobody ends stops sampling after this long.
const WATCH_LIMIT: Duration = Duration::from_secs(120);

/// Ticks of one core.
#[derive(Clone, Copy, Debug)]
pub(super) struct CoreTime {
    busy: u64,
    all: u64,
}

/// Counters that only grow, by name.
type Totals = BTreeMap<String, u64>;

pub struct Watch {
    stop: mpsc::Sender<()>,
    sampler: JoinHandle<Activity>,
}

impl Watch {
    pub fn finish(self) -> Activity {
        drop(self.stop);
        self.sampler.join().unwrap_or_default()
    }
}

impl System {
    /// Starts to watch the cores, and `threads`, which come from [`Self::nfsd_threads`].
    pub fn watch(&self, threads: Vec<PathBuf>) -> Watch {
        let (system, before, start) = (self.clone(), self.core_times(), Instant::now());
        let (disks, traffic, segments) =
            (self.disk_millis(), self.traffic_bytes(), self.segments());
        let (stop, stopped) = mpsc::channel();
        let sampler = std::thread::spawn(move || {
            let (mut samples, mut busy) = (0, 0);
            while !threads.is_empty()
                && stopped.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout)
                && start.elapsed() < WATCH_LIMIT
            {
                samples += 1;
                busy += u32::from(threads.iter().all(|stat| is_busy(stat)));
            }
            let _ = stopped.recv_timeout(WATCH_LIMIT.saturating_sub(start.elapsed()));
            let threads_busy = (samples > 0).then(|| f64::from(busy) / f64::from(samples));
            let fastest = |before: Totals, after: Totals| {
                let growth =
                    after.iter().filter_map(|(name, total)| total.checked_sub(*before.get(name)?));
                Some(growth.max()? as f64 / start.elapsed().as_secs_f64())
            };
            Activity {
                cpu: cpu(&before, &system.core_times()),
                threads_busy,
                disk_busy: fastest(disks, system.disk_millis())
                    .map(|millis| (millis / 1e3).min(1.0)),
                network_bytes_per_second: fastest(traffic, system.traffic_bytes()),
                segments: system.segments().zip(segments).map(|(now, then)| now.since(then)),
            }
        });
        Watch { stop, sampler }
    }

    /// The `stat` file of each thread of the kernel's NFS server.
    pub fn nfsd_threads(&self) -> Vec<PathBuf> {
        self.processes()
            .filter(|folder| text(folder.join("comm")).as_deref() == Some("nfsd"))
            .map(|folder| folder.join("stat"))
            .collect()
    }

    /// How long each block device has had work: field 10 of the kernel's iostats.rst.
    fn disk_millis(&self) -> Totals {
        let table = text(self.0.join("proc/diskstats")).unwrap_or_default();
        let busy = |line: &str| {
            let mut words = line.split_whitespace().skip(2);
            Some((words.next()?.into(), words.nth(9)?.parse().ok()?))
        };
        table.lines().filter_map(busy).collect()
    }

    /// What each interface has received, and what it has sent.
    fn traffic_bytes(&self) -> Totals {
        let table = text(self.0.join("proc/net/dev")).unwrap_or_default();
        let interfaces = table.lines().filter_map(|line| line.split_once(':'));
        let both = |(name, counts): (&str, &str)| {
            [0, 8].map(|column| {
                Some((
                    format!("{name} {column}"),
                    counts.split_whitespace().nth(column)?.parse().ok()?,
                ))
            })
        };
        interfaces.flat_map(both).flatten().collect()
    }

    pub fn segments(&self) -> Option<Segments> {
        let [snmp, netstat] = ["snmp", "netstat"].map(|it| text(self.0.join("proc/net").join(it)));
        let (snmp, netstat) = (snmp?, netstat.unwrap_or_default());
        let counter = |table: &str, group: &str, name: &str| -> Option<u64> {
            let mut lines =
                table.lines().filter(|line| line.starts_with(group)).map(str::split_whitespace);
            lines.next()?.zip(lines.next()?).find(|(it, _)| *it == name)?.1.parse().ok()
        };
        // A long queue makes TCP send again what was never lost, and the receiver says so (RFC 2883).
        let needless = counter(&netstat, "TcpExt:", "TCPDSACKRecv").unwrap_or(0);
        Some(Segments {
            sent: counter(&snmp, "Tcp:", "OutSegs")?,
            resent: counter(&snmp, "Tcp:", "RetransSegs")?.saturating_sub(needless),
        })
    }

    pub(super) fn core_times(&self) -> Vec<CoreTime> {
        let stat = text(self.0.join("proc/stat")).unwrap_or_default();
        let cores =
            stat.lines().filter(|line| line.starts_with("cpu") && !line.starts_with("cpu "));
        let time = |line: &str| {
            // user, nice, system, idle, iowait, irq, softirq, steal (proc_stat(5))
            let words = line.split_whitespace().skip(1).take(8);
            let ticks: Vec<u64> = words.filter_map(|word| word.parse().ok()).collect();
            let all = ticks.iter().sum();
            Some(CoreTime { busy: all - ticks.get(3)? - ticks.get(4)?, all })
        };
        cores.filter_map(time).collect()
    }
}

/// Running, or waiting for a disk. An idle thread is in state I, or S on older kernels.
pub(super) fn is_busy(stat: &Path) -> bool {
    let stat = text(stat).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['R', 'D']))
}

pub(super) fn cpu(before: &[CoreTime], after: &[CoreTime]) -> Option<Cpu> {
    let pairs = before.iter().zip(after).filter(|(before, after)| after.all > before.all);
    let shares: Vec<f64> = pairs
        .map(|(old, new)| new.busy.saturating_sub(old.busy) as f64 / (new.all - old.all) as f64)
        .collect();
    let busiest = shares.iter().copied().reduce(f64::max)?;
    Some(Cpu { busiest, mean: shares.iter().sum::<f64>() / shares.len() as f64 })
}
