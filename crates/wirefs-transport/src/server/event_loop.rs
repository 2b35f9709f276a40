//! One core's loop: what its connections share, and where their suspended calls wait.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_local;
use tokio::time::{sleep, sleep_until, timeout_at};
use wirefs_sys::Patience;
use wirefs_sys::buffer::{Buffer, Pool};
use wirefs_sys::costs::Costs;

use super::buffers::Buffers;
use super::counters::LoopCounters;
use super::disk::Disk;
use super::job::Job;
use super::mailbox::{BackChannel, Kind};
use super::pipes::Pipes;
use super::reply::{Need, Reply};
use super::service::{Service, Step, Wait};
use super::signal::Signal;
use super::workers::{Returned, SWEEP_INTERVAL, Workers};

/// How long a stopping server waits for calls in progress.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How often those who are held up look whether a stalled export is the cause.
pub(super) const STALL_CHECK: Duration = Duration::from_millis(100);
/// Completed transfers that are answered before the loop's other tasks get a turn.
const COMPLETIONS_PER_TURN: usize = 32;

pub(super) type Task<S> = Box<dyn FnOnce(&Rc<EventLoop<S>>) + Send>;

pub(super) enum Order<S: Service> {
    Run(Task<S>),
    Drain,
}

pub(crate) struct EventLoop<S: Service> {
    pub(super) service: Arc<S>,
    pub(super) local: RefCell<S::Local>,
    pub buffers: Buffers,
    pub counters: Arc<LoopCounters>,
    pub(super) workers: Arc<Workers<S>>,
    /// Absent where io_uring is forbidden or unwanted.
    pub(super) disk: Option<RefCell<Disk<S>>>,
    disk_task: Cell<Option<Waker>>,
    pub(super) pipes: Arc<Pipes>,
    pub(super) spare_replies: RefCell<Vec<Reply>>,
    pub(super) connections: RefCell<FxHashMap<u64, BackChannel>>,
    pub(super) connection_closed: Notify,
    /// What the calls that wait for signals hold.
    passive_bytes: Cell<usize>,
    /// Whether calls have been queued for workers since the last flush.
    needs_workers: Cell<bool>,
    draining: Signal,
    has_worked: Cell<bool>,
    first_work: Notify,
}

impl<S: Service> EventLoop<S> {
    /// Serves until told to drain, or until nobody can give it orders.
    pub(super) async fn run(
        service: Arc<S>,
        counters: Arc<LoopCounters>,
        pool: Pool,
        wants_ring: bool,
        mut orders: mpsc::UnboundedReceiver<Order<S>>,
    ) {
        let (returns, returned) = mpsc::unbounded_channel();
        let explain = |error: &_| tracing::debug!("workers will read and write: io_uring: {error}");
        let disk = wants_ring.then(|| Disk::new().inspect_err(explain).ok()).flatten();
        let this = Rc::new(Self {
            local: RefCell::new(service.local()),
            workers: Workers::new(service.clone(), counters.clone(), returns),
            service,
            buffers: Buffers::new(pool),
            counters,
            disk: disk.map(RefCell::new),
            disk_task: Cell::default(),
            pipes: Arc::default(),
            spare_replies: RefCell::default(),
            connections: RefCell::default(),
            connection_closed: Notify::new(),
            passive_bytes: Cell::new(0),
            needs_workers: Cell::new(false),
            draining: Signal::default(),
            has_worked: Cell::new(false),
            first_work: Notify::new(),
        });
        spawn_local(this.clone().sweep_until_idle());
        spawn_local(this.clone().take_returned(returned));
        spawn_local(this.clone().grant_buffers());
        let home = this.clone();
        spawn_local(poll_fn(move |cx| home.poll_disk(cx)));
        while let Some(Order::Run(task)) = orders.recv().await {
            task(&this);
        }
        this.drain().await;
    }

    async fn drain(&self) {
        self.draining.raise();
        self.connections.borrow().values().for_each(|connection| connection.0.wake());
        let all_ended = async {
            while !self.connections.borrow().is_empty() {
                self.connection_closed.notified().await;
            }
            while self.disk.as_ref().is_some_and(|disk| !disk.borrow().is_idle()) {
                sleep(STALL_CHECK).await;
            }
        };
        let deadline = Instant::now() + DRAIN_LIMIT;
        let _ = timeout_at(deadline.into(), all_ended).await;
        self.workers.stop(deadline);
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.draining.is_raised()
    }

    /// Sends `job` to where it waits. Returns its export if that now holds more than its share of
    /// buffers. Call [`flush`](Self::flush) afterwards.
    pub(super) fn suspend(self: &Rc<Self>, mut job: Job<S>, wait: Wait) -> Option<u64> {
        let (export, is_brief) = match wait {
            Wait::Worker { export, brief } => (export, brief),
            Wait::Signal { signal, deadline } => {
                self.await_signal(job, signal, deadline);
                return None;
            }
        };
        if let Some(Need::Room(bytes)) = job.reply.need {
            self.await_room(job, bytes);
            return None;
        }
        if let Some(disk) = &self.disk {
            job = disk.borrow_mut().stage(job, export)?;
        }
        self.counters.parked_calls.add(1);
        self.needs_workers.set(true);
        (self.workers.submit(job, export, is_brief) > self.export_share_bytes()).then_some(export)
    }

    /// What the calls that are queued for one export may hold.
    pub(super) fn export_share_bytes(&self) -> usize {
        self.buffers.pool.budget().limit_bytes() / 2
    }

    /// Starts the workers and the transfers that calls have been suspended for.
    pub(super) fn flush(&self) {
        if self.needs_workers.take() {
            self.workers.flush();
        }
        if let Some(disk) = &self.disk
            && !disk.borrow_mut().submit()
        {
            self.disk_task.take().into_iter().for_each(Waker::wake);
        }
        let costs = Costs::of_this_thread();
        self.counters.allocations.set(costs.allocations);
        self.counters.shared_locks.set(costs.shared_locks);
    }

    /// Runs a suspended call again.
    fn resume(self: &Rc<Self>, mut job: Job<S>) {
        match self.run_inline(&mut job, true) {
            Step::Suspend(wait) => drop(self.suspend(job, wait)),
            step => job.finish(step == Step::Reply).0.wake(),
        }
    }

    fn run_inline(&self, job: &mut Job<S>, may_suspend: bool) -> Step {
        self.note_work();
        job.run(&self.service, &mut self.local.borrow_mut(), Patience::Inline, may_suspend)
    }

    /// Tells clients to try later what is queued for a stalled export: the calls of one connection
    /// that they have filled, or all of them when buffers are short.
    pub(super) fn shed_stalled(&self, connection: Option<u64>) {
        for (claim, mut job) in self.workers.withdraw_stalled(connection) {
            job.may_be_shed = false;
            match self.run_inline(&mut job, false) {
                // Its protocol has no way to say so.
                Step::Suspend(_) => drop(self.workers.submit(job, claim.export, false)),
                step => {
                    self.counters.shed_calls.add(1);
                    job.finish(step == Step::Reply).0.wake();
                }
            }
        }
        self.workers.flush();
    }

    /// Such calls get only half of a connection's calls and a quarter of the buffers, so that what
    /// they wait for can always be read.
    fn await_signal(self: &Rc<Self>, mut job: Job<S>, signal: Signal, deadline: Instant) {
        job.reply.room = None;
        let (mailbox, bytes) = (job.mailbox(), job.bytes());
        let has_room = mailbox.backlog.calls(Kind::Passive) < mailbox.call_limit / 2
            && self.passive_bytes.get() < self.export_share_bytes() / 2;
        if !has_room || self.is_draining() {
            let step = self.run_inline(&mut job, false);
            self.counters.shed_calls.add(1);
            return job.finish(step == Step::Reply).0.wake();
        }
        job.weigh_as(Kind::Passive);
        self.passive_bytes.set(self.passive_bytes.get() + bytes);
        let this = self.clone();
        spawn_local(async move {
            tokio::select! {
                () = signal.raised() => {}
                () = this.draining.raised() => {}
                () = sleep_until(deadline.into()) => {}
            }
            this.passive_bytes.set(this.passive_bytes.get() - bytes);
            job.weigh_as(Kind::Long);
            this.resume(job);
            this.flush();
        });
    }

    fn await_room(self: &Rc<Self>, mut job: Job<S>, bytes: usize) {
        job.weigh_as(Kind::Long);
        // Calls that waited while they held granted buffers could all be waiting for each other.
        let may_wait = !job.buffer.as_ref().is_some_and(Buffer::is_granted);
        let granted = may_wait.then(|| self.buffers.wait_for(&job.reply.pool, bytes));
        let this = self.clone();
        spawn_local(async move {
            job.reply.room = match granted {
                Some(granted) => granted.await.ok(),
                None => Some(job.reply.pool.take_anyway(bytes)),
            };
            this.resume(job);
            this.flush();
        });
    }

    async fn grant_buffers(self: Rc<Self>) {
        let mut checks = tokio::time::interval(STALL_CHECK);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = self.buffers.wanted() => {}
                () = poll_fn(|cx| self.buffers.poll_grant(cx)), if self.buffers.are_short() => {}
                _ = checks.tick(), if self.buffers.are_short() => self.shed_stalled(None),
            }
        }
    }

    async fn take_returned(self: Rc<Self>, mut returned: mpsc::UnboundedReceiver<Returned<S>>) {
        while let Some((job, wait)) = returned.recv().await {
            self.suspend(job, wait);
            self.flush();
        }
    }

    fn poll_disk(self: &Rc<Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(disk) = &self.disk else { return Poll::Ready(()) };
        self.disk_task.set(Some(cx.waker().clone()));
        for turn in 0.. {
            if turn == COMPLETIONS_PER_TURN {
                cx.waker().wake_by_ref();
                break;
            }
            let Poll::Ready(job) = disk.borrow_mut().poll_complete(cx) else { break };
            self.counters.ring_transfers.add(1);
            self.counters.worker_ns.add_time(job.queued_at.elapsed());
            self.resume(job);
        }
        self.flush();
        Poll::Pending
    }

    #[inline]
    pub(super) fn note_work(&self) {
        if !self.has_worked.replace(true) {
            self.first_work.notify_one();
        }
    }

    pub(super) fn sweep(&self) -> bool {
        self.service.sweep(&mut self.local.borrow_mut())
    }

    /// Ticks only while there is something to give back, so that an idle server uses no CPU.
    async fn sweep_until_idle(self: Rc<Self>) {
        loop {
            self.first_work.notified().await;
            loop {
                sleep(SWEEP_INTERVAL).await;
                self.buffers.forget_idle_shares();
                let holds_more = self.sweep() | (self.counters.workers.get() > 0);
                if !self.has_worked.take() && !holds_more {
                    break;
                }
            }
            self.spare_replies.take();
            self.pipes.close_empty();
            self.buffers.pool.trim_in_background();
            wirefs_sys::costs::release_free_memory();
        }
    }
}
