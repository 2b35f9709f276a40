//! Runs streams side by side: each is set up on its own thread, and all start together.

use std::sync::{RwLock, mpsc};
use std::thread;
use std::time::Instant;

use crate::cancel::Cancel;
use crate::error::{Context, Result};
use crate::folder::{self, Purpose, Task};
use crate::stream::{Control, Finished, HEARTBEAT};
use crate::target::Target;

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
    together(tasks, &control.halt, |task, line| {
        let (folder, _) =
            folder::open(target, Purpose::Load { block_bytes: task.workload.block_bytes })?;
        let engine = folder.engine(*task)?;
        line.wait();
        let start = Instant::now() + task.workload.start_delay;
        while Instant::now() < start && !control.is_stopped() {
            thread::sleep(HEARTBEAT.min(start - Instant::now()));
        }
        let finished = engine.run(control.clone())?;
        if task.workload.stops_others {
            control.halt.cancel();
        }
        Ok(finished)
    })
}
