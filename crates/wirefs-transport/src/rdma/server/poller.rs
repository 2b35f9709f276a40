//! One completion queue and one event channel for many connections of a loop.
//!
//! A task sorts what arrives into each connection's arrivals, so an idle connection costs no polling
//! and no descriptor. A loop has a poller for each device, and another when that one is full.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashMap;
use wirefs_verbs::{
    Completion, CompletionQueue, Device, Event, EventChannel, QueuePair, SHARED_RECEIVES, Token,
    memlock,
};

use crate::rdma::completions::Completions;
use crate::rdma::{Events, off_the_loop};

/// A new queue has room for this many connections like its first. Drivers pin their queues, so it
/// is fewer under a memlock limit.
const CONNECTIONS_PER_QUEUE: usize = 32;
const CONNECTIONS_PER_QUEUE_WHEN_LIMITED: usize = 4;

thread_local! {
    static POLLERS: RefCell<Vec<Weak<Poller>>> = const { RefCell::new(Vec::new()) };
    /// Held while a poller is being made, so that a storm of connections makes one at a time.
    static CHOOSING: Rc<tokio::sync::Mutex<()>> = Rc::default();
}

/// What has come for one connection.
#[derive(Default)]
pub(super) struct Arrivals {
    pub completions: Vec<Completion>,
    pub is_established: bool,
    pub closed: Option<io::Error>,
    pub waker: Option<Waker>,
}

impl Arrivals {
    fn put(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

struct Poller {
    queue: Arc<CompletionQueue>,
    events: Events,
    device: Arc<Device>,
    connections: RefCell<FxHashMap<u32, Arrivals>>,
    serials: RefCell<FxHashMap<Token, u32>>,
    /// The same by their numbers, for shared receives.
    numbered: RefCell<FxHashMap<u32, u32>>,
    subscriptions: Cell<usize>,
    /// Entries of the queue that no connection has been promised.
    room: Cell<usize>,
    /// Entries of closed connections, which may be in use until the queue is next seen empty.
    returning: Cell<usize>,
    waker: Cell<Option<Waker>>,
}

/// A connection's place at a poller. Drop the queue pair first.
pub(super) struct Subscription {
    poller: Rc<Poller>,
    /// Of the queue pair, once there is one.
    serial: u32,
    token: Token,
    entries: usize,
}

impl Subscription {
    /// Reserves `entries` of a completion queue, for the endpoint that has `token`.
    pub async fn new(device: &Arc<Device>, token: Token, entries: usize) -> io::Result<Self> {
        let choosing = CHOOSING.with(Rc::clone);
        let _alone = choosing.lock().await;
        let poller = Poller::with_room(device, entries).await?;
        poller.room.set(poller.room.get() - entries);
        poller.subscriptions.set(poller.subscriptions.get() + 1);
        Ok(Self { poller, serial: 0, token, entries })
    }

    pub fn queue(&self) -> &Arc<CompletionQueue> {
        &self.poller.queue
    }

    pub fn channel(&self) -> &Arc<EventChannel> {
        self.poller.events.channel()
    }

    /// Collects from now on what comes for `pair`, which has not been accepted yet.
    pub fn follow(&mut self, pair: &QueuePair) {
        self.serial = pair.serial();
        self.poller.connections.borrow_mut().insert(self.serial, Arrivals::default());
        self.poller.serials.borrow_mut().insert(self.token, self.serial);
        self.poller.numbered.borrow_mut().insert(pair.number(), self.serial);
    }

    pub fn with_arrivals<R>(&self, look: impl FnOnce(&mut Arrivals) -> R) -> R {
        look(self.poller.connections.borrow_mut().entry(self.serial).or_default())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let poller = &self.poller;
        poller.connections.borrow_mut().remove(&self.serial);
        // The token may be another endpoint's by now.
        let mut serials = poller.serials.borrow_mut();
        if serials.get(&self.token) == Some(&self.serial) {
            serials.remove(&self.token);
        }
        poller.numbered.borrow_mut().retain(|_, serial| *serial != self.serial);
        poller.subscriptions.set(poller.subscriptions.get() - 1);
        poller.returning.set(poller.returning.get() + self.entries);
        poller.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Poller {
    async fn with_room(device: &Arc<Device>, entries: usize) -> io::Result<Rc<Self>> {
        let mut pollers: Vec<_> = POLLERS.with_borrow_mut(|pollers| {
            pollers.retain(|poller| poller.strong_count() > 0);
            pollers.iter().filter_map(Weak::upgrade).collect()
        });
        pollers.retain(|poller| poller.device == *device);
        if let Some(poller) = pollers.iter().find(|poller| poller.room.get() >= entries) {
            return Ok(poller.clone());
        }
        // A peer that ignores its credits can complete a whole shared queue, of either size.
        let (connections, spare) = match memlock::limit_bytes() {
            None => (CONNECTIONS_PER_QUEUE, 2 * SHARED_RECEIVES),
            Some(_) => (CONNECTIONS_PER_QUEUE_WHEN_LIMITED, 0),
        };
        let capacity = (entries * connections + spare).min(device.limits().completions);
        let own = device.clone();
        let make = move || Ok((CompletionQueue::new(&own, capacity)?, EventChannel::new()?));
        let (queue, channel) = off_the_loop(make).await?;
        let poller = Rc::new(Self {
            queue,
            events: Events::new(channel)?,
            device: device.clone(),
            numbered: RefCell::default(),
            subscriptions: Cell::new(0),
            connections: RefCell::default(),
            serials: RefCell::default(),
            room: Cell::new(capacity.saturating_sub(spare).max(entries)),
            returning: Cell::new(0),
            waker: Cell::new(None),
        });
        tokio::task::spawn_local(poller.clone().run(Completions::new(poller.queue.clone())?));
        POLLERS.with_borrow_mut(|pollers| pollers.push(Rc::downgrade(&poller)));
        Ok(poller)
    }

    /// Ends with the last connection.
    async fn run(self: Rc<Self>, mut completions: Completions) {
        let ended = std::future::poll_fn(|cx| self.poll(cx, &mut completions)).await;
        self.room.set(0);
        if let Err(error) = ended {
            tracing::warn!("lost the RDMA device {}: {error}", self.device.name());
            for arrivals in self.connections.borrow_mut().values_mut() {
                arrivals.put(|arrivals| arrivals.closed = Some(error.kind().into()));
            }
        }
        let queue = self.queue.clone();
        drop((self, completions));
        tokio::task::spawn_blocking(|| drop(queue));
    }

    fn poll(&self, cx: &mut Context<'_>, completions: &mut Completions) -> Poll<io::Result<()>> {
        let mut connections = self.connections.borrow_mut();
        if self.subscriptions.get() == 0 {
            return Poll::Ready(Ok(()));
        }
        while let Poll::Ready((token, event)) = self.events.poll_next(cx)? {
            let arrivals =
                self.serials.borrow().get(&token).and_then(|serial| connections.get_mut(serial));
            match (arrivals, event) {
                (Some(arrivals), Event::Established(_)) => {
                    arrivals.put(|arrivals| arrivals.is_established = true)
                }
                (Some(arrivals), Event::Closed(error)) => {
                    arrivals.put(|arrivals| arrivals.closed = Some(error))
                }
                _ => {}
            }
        }
        if let Poll::Ready(batch) = completions.poll_batch(cx)? {
            for completion in batch {
                let shared =
                    completion.shared_by().and_then(|it| self.numbered.borrow().get(&it).copied());
                if let Some(arrivals) = connections.get_mut(&shared.unwrap_or(completion.serial()))
                {
                    arrivals.put(|arrivals| arrivals.completions.push(std::mem::take(completion)));
                }
            }
            // Back of the queue, behind the connections that were just woken.
            cx.waker().wake_by_ref();
        } else {
            self.room.set(self.room.get() + self.returning.take());
            self.waker.set(Some(cx.waker().clone()));
        }
        Poll::Pending
    }
}
