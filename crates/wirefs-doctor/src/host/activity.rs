//! How busy a host's cores and its kernel NFS threads are while a load runs.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{System, names, text};
use crate::report::Cpu;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// A watch that nobody ends stops sampling after this long.
const WATCH_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub cpu: Option<Cpu>,
    /// The share of samples in which no nfsd thread was idle.
    pub threads_busy: Option<f64>,
}

/// Ticks of one core.
#[derive(Clone, Copy, Debug)]
pub(super) struct CoreTime {
    busy: u64,
    all: u64,
}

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
            Activity { cpu: cpu(&before, &system.core_times()), threads_busy }
        });
        Watch { stop, sampler }
    }

    /// The `stat` file of each thread of the kernel's NFS server.
    pub fn nfsd_threads(&self) -> Vec<PathBuf> {
        let processes = names(self.0.join("proc")).into_iter();
        let processes = processes.filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()));
        processes
            .map(|pid| self.0.join("proc").join(pid))
            .filter(|folder| text(folder.join("comm")).as_deref() == Some("nfsd"))
            .map(|folder| folder.join("stat"))
            .collect()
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
