//! One client's RDMA connection: feeds its responder from the device, and watches the peer.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};
use wirefs_sys::buffer::Pool;
use wirefs_verbs::{QueuePair, registrations_on_this_thread};

use super::poller::Subscription;
use super::responder::Responder;
use super::setup::{Accepted, are_receives_scarce};
use crate::rdma::sizing::CALLBACK_CREDITS;
use crate::rdma::{MEMORY_RETRY, Pause, off_the_loop, wake_for_memory};
use crate::server::{Admission, Dispatcher, EventLoop, Service};

/// A connection that has been quiet for this long gives back the buffers that it still holds.
/// It is shorter than the loop's own wait before it unmaps them.
const SETTLE: Duration = Duration::from_millis(400);
/// Not every fabric notices a dead peer, so a quiet one is pinged this often. It is also how long
/// a peer has to finish connecting, or to acknowledge work: it may have asked for endless retries.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Far longer than a device takes to flush a queue pair.
const LINGER: Duration = Duration::from_millis(500);

struct Connection<S: Service> {
    pair: QueuePair,
    subscription: Subscription,
    responder: Responder<S>,
    /// On iWARP, the buffers that this peer alone can reach.
    own_pool: Option<Pool>,
    retry: Pin<Box<Sleep>>,
    tick: Pin<Box<Sleep>>,
    /// Whether a call has come since the last tick, and ever.
    is_active: bool,
    has_called: bool,
    is_established: bool,
    is_settling: bool,
    /// The last tick at which the device owed us nothing, unless it has completed work since.
    silent_since: Option<Instant>,
}

/// Serves the connection until it ends.
pub(super) async fn serve<S: Service>(
    Accepted { mut pair, subscription, credits, invalidates }: Accepted,
    event_loop: &Rc<EventLoop<S>>,
    admission: Admission,
) -> io::Result<()> {
    let most_credits = pair.sizes().receives - CALLBACK_CREDITS;
    let dispatcher = Dispatcher::new(event_loop, admission, most_credits);
    let is_iwarp = pair.domain().device().limits().is_iwarp;
    let own_pool = is_iwarp.then(|| dispatcher.pool().with_own_slabs());
    let fetch_pool = own_pool.as_ref().unwrap_or(dispatcher.pool()).clone();
    let mut connection = Connection {
        responder: Responder::new(dispatcher, fetch_pool, &mut pair, credits, invalidates),
        pair,
        subscription,
        own_pool,
        retry: Box::pin(sleep(MEMORY_RETRY)),
        tick: Box::pin(sleep(KEEPALIVE)),
        is_active: false,
        has_called: false,
        is_established: false,
        is_settling: false,
        silent_since: None,
    };
    let ended = std::future::poll_fn(|cx| {
        let polled = connection.poll(cx);
        event_loop.counters.registrations.set(registrations_on_this_thread());
        polled
    })
    .await;
    let Connection { mut pair, subscription, responder, own_pool, .. } = connection;
    drop(responder);
    if pair.shares_receives() {
        linger(&mut pair, &subscription).await;
    }
    let _ = off_the_loop(move || {
        drop((pair, own_pool));
        Ok(())
    })
    .await;
    drop(subscription);
    ended
}

/// Takes in the last completions of a queue pair, so that its shared receives are posted again.
async fn linger(pair: &mut QueuePair, subscription: &Subscription) {
    pair.disconnect();
    let deadline = Instant::now() + LINGER;
    let take_all = std::future::poll_fn(|cx| {
        subscription.with_arrivals(|arrivals| {
            arrivals.waker = Some(cx.waker().clone());
            arrivals.completions.drain(..).for_each(|mut it| _ = pair.complete(&mut it, drop));
        });
        let _ = pair.flush();
        Poll::<()>::Pending
    });
    let _ = tokio::time::timeout_at(deadline, take_all).await;
}

impl<S: Service> Connection<S> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.take_completions(cx)?;
        if self.pair.message().is_some() {
            self.note_call();
        }
        if self.responder.advance(cx, &mut self.pair)? == Pause::Memory {
            wake_for_memory(&mut self.retry, cx);
        }
        while self.tick.as_mut().poll(cx).is_ready() {
            self.on_tick()?;
        }
        if self.responder.has_drained() {
            // Destroying the queue pair would discard replies that are still on their way.
            if self.pair.is_idle() {
                return Poll::Ready(Ok(()));
            } else if self.pair.has_lazy_work() {
                self.pair.ping();
            }
        }
        self.pair.flush()?;
        Poll::Pending
    }

    fn take_completions(&mut self, cx: &Context<'_>) -> io::Result<()> {
        self.subscription.with_arrivals(|arrivals| {
            self.is_established |= arrivals.is_established;
            arrivals.waker = Some(cx.waker().clone());
            let mut outcome = Ok(());
            for mut completion in arrivals.completions.drain(..) {
                self.silent_since = None;
                let done = |done| self.responder.take_done(done);
                outcome = outcome.and(self.pair.complete(&mut completion, done));
            }
            // A failed completion says more than the end of the connection that follows it.
            outcome?;
            arrivals.closed.take().map_or(Ok(()), Err)
        })
    }

    fn note_call(&mut self) {
        (self.is_active, self.has_called) = (true, true);
        if !std::mem::replace(&mut self.is_established, true) {
            self.pair.confirm_established();
        }
        if !std::mem::replace(&mut self.is_settling, true) {
            self.tick.as_mut().reset(Instant::now() + SETTLE);
        }
    }

    fn on_tick(&mut self) -> io::Result<()> {
        if !self.is_established {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "it did not finish connecting"));
        }
        let now = Instant::now();
        self.silent_since.take_if(|_| self.pair.is_idle());
        if now - *self.silent_since.get_or_insert(now) >= KEEPALIVE {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "it acknowledges nothing"));
        }
        let was_settling = self.is_settling;
        self.is_settling = std::mem::take(&mut self.is_active) || self.responder.is_busy();
        // Lazy work is released even while calls trickle in, since it holds whole slabs.
        let wants_ping = if was_settling { self.pair.has_lazy_work() } else { self.pair.is_idle() };
        // On iWARP the side that connects must be the first to send.
        if wants_ping && (self.has_called || self.own_pool.is_none()) {
            self.pair.ping();
        }
        self.responder.review_credits(are_receives_scarce());
        if !self.is_settling {
            self.pair.trim();
            self.own_pool.iter().for_each(Pool::trim_in_background);
        }
        let wait = if self.is_settling { SETTLE } else { KEEPALIVE };
        self.tick.as_mut().reset(now + wait);
        Ok(())
    }
}
