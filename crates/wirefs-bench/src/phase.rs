//! Runs streams side by side: each is set up on its own thread, and all start together.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, mpsc};
use std::thread;
use std::time::Instant;

use crate::cancel::Cancel;
use crate::error::{Context, Result};
use crate::flow::Flow;
use crate::folder::{self, Purpose, Task};
use crate::outcome::{Outcome, per_second};
use crate::steady::Window;
use crate::stream::{Control, Finished, HEARTBEAT};
use crate::target::Target;
use crate::workload::{Reach, Workload};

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
    let items = tasks.iter().enumerate().zip(controls(tasks, control));
    together(items, &control.halt, |((index, task), control), line| {
        let (block_bytes, shares_buffer) = (task.workload.block_bytes, !task.workload.is_stamped());
        let (folder, _) = folder::open(target, Purpose::Load { block_bytes, shares_buffer })?;
        let engine = folder.engine(*task)?;
        let starts_at_once =
            task.workload.waits_for.is_none() && task.workload.start_delay.is_zero();
        control.flow.iter().filter(|_| starts_at_once).for_each(Flow::join);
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
        control.flow.iter().filter(|_| !starts_at_once).for_each(Flow::join);
        let finished = engine.run(control.clone())?;
        ended[index].store(true, Relaxed);
        if !control.is_stopped() {
            check_rates(task.workload, &finished.outcome)?;
        }
        match task.workload.stop_reach {
            _ if !task.workload.stops_others => {}
            Reach::Group => control.group_halt.cancel(),
            Reach::Running | Reach::All => control.halt.cancel(),
        }
        Ok(finished)
    })
}

/// For each task, `common` with what it shares with its group and its flow.
fn controls(tasks: &[Task], common: &Control) -> Vec<Control> {
    let mut controls: Vec<Control> = Vec::new();
    let mut flows: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
    for (index, Task { workload, .. }) in tasks.iter().enumerate() {
        let of_group =
            controls.last().filter(|_| tasks[index - 1].workload.group == workload.group);
        let group_halt = of_group.map(|last| last.group_halt.clone()).unwrap_or_default();
        let steady_window = Window::new(workload.steady_state).map(|own| {
            let shared = of_group.filter(|_| workload.group_reporting);
            shared.and_then(|last| last.steady_window.clone()).unwrap_or(Arc::new(Mutex::new(own)))
        });
        controls.push(Control { group_halt, steady_window, ..common.clone() });
        if workload.flow.weight > 0 {
            flows.entry(workload.flow.id).or_default().push(index);
        }
    }
    for members in flows.into_values() {
        let weights: Vec<_> = members.iter().map(|it| tasks[*it].workload.flow.weight).collect();
        for (index, flow) in members.into_iter().zip(Flow::among(&weights)) {
            controls[index].flow = Some(flow);
        }
    }
    controls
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
