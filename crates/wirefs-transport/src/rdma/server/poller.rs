//! One completion queue and one event channel for many connections of a loop.
//!
//! A task sorts what arrives into the connections' trays, so an idle connection costs no polling
//! and no descriptor. A loop has a poller for each device, and another when that one is full.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashMap;
use wirefs_verbs::{
    Completion, CompletionQueue, Device, Domain, Endpoint, Event, EventChannel, QueuePair, Sizes,
    Token, memlock,
};

use crate::rdma::Events;
use crate::rdma::completions::Completions;

/// A new queue has room for this many connections like its first. Drivers pin their queues, so it
/// is fewer under a memlock limit.
const CONNECTIONS_PER_QUEUE: usize = 32;
const CONNECTIONS_PER_QUEUE_WHEN_LIMITED: usize = 4;

thread_local! {
    static POLLERS: RefCell<Vec<Weak<Poller>>> = const { RefCell::new(Vec::new()) };
}

/// What has come for one connection.
#[derive(Default)]
pub(super) struct Tray {
    pub completions: Vec<Completion>,
    pub is_established: bool,
    pub closed: Option<io::Error>,
    pub waker: Option<Waker>,
}

impl Tray {
    fn put(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

struct Poller {
    queue: Arc<CompletionQueue>,
    events: Events,
    domain: Arc<Domain>,
    trays: RefCell<FxHashMap<u32, Tray>>,
    serials: RefCell<FxHashMap<Token, u32>>,
    /// Entries of the queue that no connection has been promised.
    room: Cell<usize>,
    /// Entries of closed connections, which may be in use until the queue is next seen empty.
    returning: Cell<usize>,
    waker: Cell<Option<Waker>>,
}

/// A connection's place at a poller. Drop the queue pair first.
pub(super) struct Seat {
    poller: Rc<Poller>,
    serial: u32,
    token: Token,
    entries: usize,
}

impl Seat {
    /// Gives `request` a queue pair whose completions and events come to the seat.
    pub fn take(
        mut request: Endpoint,
        device: &Arc<Device>,
        sizes: Sizes,
    ) -> io::Result<(QueuePair, Self)> {
        let (token, entries) = (request.token(), sizes.completions());
        let poller = Poller::with_room(device, entries)?;
        request.migrate(poller.events.channel())?;
        // On iWARP a peer learns keys, which must be of no use to others (RFC 8166 §8.1.1).
        let domain =
            if device.limits().is_iwarp { Domain::new(device)? } else { poller.domain.clone() };
        let pair = QueuePair::new(request, &domain, &poller.queue, sizes)?;
        let serial = pair.serial();
        poller.room.set(poller.room.get() - entries);
        poller.trays.borrow_mut().insert(serial, Tray::default());
        poller.serials.borrow_mut().insert(token, serial);
        Ok((pair, Self { poller, serial, token, entries }))
    }

    pub fn with_tray<R>(&self, look: impl FnOnce(&mut Tray) -> R) -> R {
        look(self.poller.trays.borrow_mut().entry(self.serial).or_default())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let poller = &self.poller;
        poller.trays.borrow_mut().remove(&self.serial);
        poller.serials.borrow_mut().remove(&self.token);
        poller.returning.set(poller.returning.get() + self.entries);
        poller.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Poller {
    fn with_room(device: &Arc<Device>, entries: usize) -> io::Result<Rc<Self>> {
        let mut pollers: Vec<_> = POLLERS.with_borrow_mut(|pollers| {
            pollers.retain(|poller| poller.strong_count() > 0);
            pollers.iter().filter_map(Weak::upgrade).collect()
        });
        pollers.retain(|poller| poller.domain.device() == device);
        if let Some(poller) = pollers.iter().find(|poller| poller.room.get() >= entries) {
            return Ok(poller.clone());
        }
        // With one domain for the loop, each of its slabs is registered once.
        let domain = pollers.pop().map_or_else(|| Domain::new(device), |p| Ok(p.domain.clone()))?;
        let connections = match memlock::limit_bytes() {
            None => CONNECTIONS_PER_QUEUE,
            Some(_) => CONNECTIONS_PER_QUEUE_WHEN_LIMITED,
        };
        let capacity = (entries * connections).min(device.limits().completions);
        let poller = Rc::new(Self {
            queue: CompletionQueue::new(device, capacity)?,
            events: Events::new(EventChannel::new()?)?,
            domain,
            trays: RefCell::default(),
            serials: RefCell::default(),
            room: Cell::new(capacity),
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
            tracing::warn!("lost the RDMA device {}: {error}", self.domain.device().name());
            for tray in self.trays.borrow_mut().values_mut() {
                tray.put(|tray| tray.closed = Some(error.kind().into()));
            }
        }
    }

    fn poll(&self, cx: &mut Context<'_>, completions: &mut Completions) -> Poll<io::Result<()>> {
        let mut trays = self.trays.borrow_mut();
        if trays.is_empty() {
            return Poll::Ready(Ok(()));
        }
        while let Poll::Ready((token, event)) = self.events.poll_next(cx)? {
            let tray = self.serials.borrow().get(&token).and_then(|serial| trays.get_mut(serial));
            match (tray, event) {
                (Some(tray), Event::Established(_)) => tray.put(|tray| tray.is_established = true),
                (Some(tray), Event::Closed(error)) => tray.put(|tray| tray.closed = Some(error)),
                _ => {}
            }
        }
        if let Poll::Ready(batch) = completions.poll_batch(cx)? {
            for completion in batch {
                if let Some(tray) = trays.get_mut(&completion.serial()) {
                    tray.put(|tray| tray.completions.push(std::mem::take(completion)));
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
