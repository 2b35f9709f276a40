//! Runs streams side by side: each is set up on its own thread, and all start together.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{RwLock, mpsc};
use std::thread;
use std::time::Instant;

use crate::cancel::Cancel;
use crate::error::{Context, Result};
use crate::folder::{self, Purpose, Task};
use crate::outcome::{Outcome, per_second};
use crate::stream::{Control, Finished, HEARTBEAT};
use crate::target::Target;
use crate::workload::Workload;

/// Holds a thread back until the others are ready too, or have failed.
pub(crate) struct StartLine<'a> {
    not_ready: Option<mpsc::Sender<()>>,
    gate: &'a RwLock<()>,
}

impl StartLine<'_> {
    pub fn wait(&mut self) {
        self.not_ready = None;
        drop(self.gate.read());
    }
}

/// Runs `work` on a thread for each item. A failure sets `halt`; one in set-up does so before any
/// thread passes the start line.
pub(crate) fn together<Item: Send, Output: Send>(
    items: impl IntoIterator<Item = Item>,
    halt: &Cancel,
    work: impl Fn(Item, &mut StartLine) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    let gate = RwLock::new(());
    thread::scope(|scope| {
        let closed = gate.write();
        let (not_ready, all_ready) = mpsc::channel();
        let spawn = |item| {
            let (mut line, work) =
                (StartLine { not_ready: Some(not_ready.clone()), gate: &gate }, &work);
            let run = move || work(item, &mut line).inspect_err(|_| halt.cancel());
            thread::Builder::new().name("load".into()).spawn_scoped(scope, run)
        };
        let threads: std::io::Result<Vec<_>> = items.into_iter().map(spawn).collect();
        let threads = threads.doing(|| "start a thread".into()).inspect_err(|_| halt.cancel())?;
        drop(not_ready);
        // Nothing is ever sent: this returns when the last sender is dropped.
        let _ = all_ready.recv();
        drop(closed);
        let join = |thread: thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

pub(crate) fn run(target: &Target, tasks: &[Task], control: &Control) -> Result<Vec<Finished>> {
    let ended: Vec<_> = tasks.iter().map(|_| AtomicBool::new(false)).collect();
    together(tasks.iter().enumerate(), &control.halt, |(index, task), line| {
        let Workload { block_bytes, verifies, .. } = *task.workload;
        let (folder, _) =
            folder::open(target, Purpose::Load { block_bytes, shares_buffer: !verifies })?;
        let engine = folder.engine(*task)?;
        line.wait();
        let is_awaited = |(other, ended): (&Task, &AtomicBool)| {
            task.workload.waits_for.as_ref() == Some(&other.workload.name) && !ended.load(Relaxed)
        };
        let first_clone = index - task.stream.min(index as u64) as usize;
        while tasks[..first_clone].iter().zip(&ended).any(is_awaited) && !control.is_stopped() {
            thread::sleep(HEARTBEAT);
        }
        let start = Instant::now() + task.workload.start_delay;
        while Instant::now() < start && !control.is_stopped() {
            thread::sleep(HEARTBEAT.min(start - Instant::now()));
        }
        let finished = engine.run(control.clone())?;
        ended[index].store(true, Relaxed);
        if !control.is_stopped() {
            check_rates(task.workload, &finished.outcome)?;
        }
        if task.workload.stops_others {
            control.halt.cancel();
        }
        Ok(finished)
    })
}

fn check_rates(workload: &Workload, outcome: &Outcome) -> Result<()> {
    for (transfers, least) in
        [&outcome.read, &outcome.write].into_iter().zip(workload.least_bytes_per_second)
    {
        let rate = per_second(transfers.bytes, outcome.elapsed) as u64;
        if let Some(least) = least.filter(|least| transfers.operations > 0 && rate < *least) {
            return Err(
                workload.invalid(format!("{rate} bytes a second are below rate_min={least}"))
            );
        }
    }
    Ok(())
}
