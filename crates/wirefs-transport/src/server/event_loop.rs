//! One core's loop: what its connections share, and the thread that runs them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::sync::{Notify, mpsc};
use wirefs_sys::buffer::Pool;
use wirefs_sys::costs::Costs;

use super::workers::{Mailbox, Workers};
use super::{LoopCounters, Reply, Service};

pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stopping server waits for calls in progress.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);

pub(super) type Errand<S> = Box<dyn FnOnce(&Rc<EventLoop<S>>) + Send>;

pub(super) enum Order<S: Service> {
    Run(Errand<S>),
    Drain,
}

pub(crate) struct EventLoop<S: Service> {
    pub(super) service: Arc<S>,
    pub(super) local: RefCell<S::Local>,
    pub pool: Pool,
    pub counters: Arc<LoopCounters>,
    pub(super) workers: Arc<Workers<S>>,
    pub(super) spare_replies: RefCell<Vec<Reply>>,
    pub(super) mailboxes: RefCell<FxHashMap<u64, Arc<Mailbox<S>>>>,
    pub(super) is_draining: Cell<bool>,
    pub(super) lane_closed: Notify,
    has_worked: Cell<bool>,
    first_work: Notify,
}

impl<S: Service> EventLoop<S> {
    pub(super) fn new(workers: Arc<Workers<S>>, pool: Pool) -> Rc<Self> {
        Rc::new(Self {
            service: workers.service.clone(),
            local: RefCell::new(workers.service.local()),
            pool,
            counters: workers.counters.clone(),
            workers,
            spare_replies: RefCell::default(),
            mailboxes: RefCell::default(),
            is_draining: Cell::new(false),
            lane_closed: Notify::new(),
            has_worked: Cell::new(false),
            first_work: Notify::new(),
        })
    }

    pub(super) async fn run(self: Rc<Self>, mut orders: mpsc::UnboundedReceiver<Order<S>>) {
        tokio::task::spawn_local(self.clone().sweep_until_idle());
        while let Some(Order::Run(errand)) = orders.recv().await {
            errand(&self);
        }
        self.is_draining.set(true);
        self.mailboxes.borrow().values().for_each(|mailbox| mailbox.wake());
        let all_closed = async {
            while !self.mailboxes.borrow().is_empty() {
                self.lane_closed.notified().await;
            }
        };
        let deadline = std::time::Instant::now() + DRAIN_LIMIT;
        let _ = tokio::time::timeout_at(deadline.into(), all_closed).await;
        self.workers.stop(deadline);
    }

    #[inline]
    pub(super) fn note_work(&self) {
        if !self.has_worked.replace(true) {
            self.first_work.notify_one();
        }
    }

    pub(super) fn publish_costs(&self) {
        let costs = Costs::of_this_thread();
        self.counters.allocations.set(costs.allocations);
        self.counters.shared_locks.set(costs.shared_locks);
    }

    pub(super) fn sweep(&self) -> bool {
        self.service.sweep(&mut self.local.borrow_mut())
    }

    /// Ticks only while there is something to give back, so that an idle server uses no CPU.
    async fn sweep_until_idle(self: Rc<Self>) {
        loop {
            self.first_work.notified().await;
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                let holds_more = self.sweep();
                if !self.has_worked.take() && !holds_more {
                    break;
                }
            }
            self.spare_replies.take();
            self.pool.trim();
            wirefs_sys::costs::release_free_memory();
        }
    }
}
