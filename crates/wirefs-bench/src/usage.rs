//! What a stream's threads have used, from proc(5).

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::thread::{Pid, gettid};

use crate::outcome::Cpu;

/// A stream's own thread, and the helpers whose names end in its id.
///
/// The kernel names io_uring workers `iou-wrk-<id>`, and our helpers follow suit.
#[derive(Clone, Copy)]
pub(crate) struct Crew {
    leader: Pid,
    has_helpers: bool,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    user_ticks: u64,
    system_ticks: u64,
    fetched_bytes: u64,
}

/// The counts of each thread of a crew at one moment.
#[derive(Default)]
pub(crate) struct Usage(HashMap<PathBuf, Counts>);

impl Crew {
    pub fn of_this_thread(has_helpers: bool) -> Self {
        Self { leader: gettid(), has_helpers }
    }

    /// The name for a thread that works for the calling one.
    pub fn helper_name() -> String {
        format!("load-{}", gettid().as_raw_nonzero())
    }

    pub fn usage(self) -> Usage {
        let (tasks, id) = (Path::new("/proc/self/task"), self.leader.as_raw_nonzero());
        let mut members = vec![tasks.join(id.to_string())];
        if self.has_helpers {
            let suffix = format!("-{id}\n");
            let all = fs::read_dir(tasks).into_iter().flatten().flatten().map(|task| task.path());
            members.extend(all.filter(|task| read(task, "comm").ends_with(&suffix)));
        }
        Usage(members.into_iter().map(|task| (task.clone(), counts(&task))).collect())
    }
}

/// Empty for a thread that has just ended.
fn read(task: &Path, name: &str) -> String {
    fs::read_to_string(task.join(name)).unwrap_or_default()
}

fn counts(task: &Path) -> Counts {
    let number = |text: Option<&str>| text.and_then(|text| text.parse().ok()).unwrap_or(0);
    let (stat, io) = (read(task, "stat"), read(task, "io"));
    // utime and stime are the 12th and 13th fields after the name, which may hold anything.
    let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11);
    Counts {
        user_ticks: number(fields.next()),
        system_ticks: number(fields.next()),
        fetched_bytes: number(io.lines().find_map(|line| line.strip_prefix("read_bytes: "))),
    }
}

impl Usage {
    /// The processor time, and the bytes fetched from storage, in the `elapsed` since `earlier`.
    pub fn since(&self, earlier: &Self, elapsed: Duration) -> (Cpu, u64) {
        let tick = 1.0 / rustix::param::clock_ticks_per_second() as f64;
        let time = |now: u64, then| Duration::from_secs_f64(now.saturating_sub(then) as f64 * tick);
        let (mut cpu, mut fetched_bytes) = (Cpu::default(), 0);
        for (task, now) in &self.0 {
            let then = earlier.0.get(task).copied().unwrap_or_default();
            let user = time(now.user_ticks, then.user_ticks);
            let system = time(now.system_ticks, then.system_ticks);
            let share = (user + system).as_secs_f64() / elapsed.as_secs_f64().max(tick);
            cpu.user += user;
            cpu.system += system;
            cpu.busiest_thread = cpu.busiest_thread.max(share.min(1.0));
            fetched_bytes += now.fetched_bytes.saturating_sub(then.fetched_bytes);
        }
        (cpu, fetched_bytes)
    }
}
