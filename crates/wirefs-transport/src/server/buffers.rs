//! One loop's buffers: each client's share of them, and the queue of those who wait for one.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::task::{Context, Poll};

use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};
use wirefs_sys::buffer::{Buffer, Pool};

struct Waiter {
    share: Pool,
    bytes: usize,
    grant: oneshot::Sender<Buffer>,
}

pub(crate) struct Buffers {
    pub pool: Pool,
    shares: RefCell<FxHashMap<IpAddr, Pool>>,
    /// Bounded by the connections and their suspended calls.
    waiters: RefCell<VecDeque<Waiter>>,
    has_waiter: Notify,
}

impl Buffers {
    pub(super) fn new(pool: Pool) -> Self {
        let (shares, waiters, has_waiter) = Default::default();
        Self { pool, shares, waiters, has_waiter }
    }

    pub(super) fn share_of(&self, client: IpAddr) -> Pool {
        self.shares.borrow_mut().entry(client).or_insert_with(|| self.pool.new_share()).clone()
    }

    pub(super) fn forget_idle_shares(&self) {
        self.shares.borrow_mut().retain(|_, share| share.is_in_use());
    }

    /// Whether anyone waits.
    pub fn are_short(&self) -> bool {
        !self.waiters.borrow().is_empty()
    }

    /// Queues for a buffer that `share` has just refused. Dropping the result leaves the queue.
    pub fn wait_for(&self, share: &Pool, bytes: usize) -> oneshot::Receiver<Buffer> {
        let (grant, granted) = oneshot::channel();
        self.waiters.borrow_mut().push_back(Waiter { share: share.clone(), bytes, grant });
        self.has_waiter.notify_one();
        granted
    }

    /// Ends when someone joins the queue.
    pub(super) async fn wanted(&self) {
        self.has_waiter.notified().await;
    }

    /// Serves the queue in order, passing over clients that have had their share. It is ready once
    /// nobody waits.
    pub(super) fn poll_grant(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.pool.budget().wake_on_release(cx.waker());
        let mut waiters = self.waiters.borrow_mut();
        for _ in 0..waiters.len() {
            let Some(waiter) = waiters.pop_front().filter(|it| !it.grant.is_closed()) else {
                continue;
            };
            match waiter.share.take_in_turn(waiter.bytes) {
                Some(buffer) => drop(waiter.grant.send(buffer)),
                None => waiters.push_back(waiter),
            }
        }
        if waiters.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }
}
