//! Lets a tokio task sleep on a completion queue or an event channel.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

use crate::{CompletionQueue, EventChannel};

pub struct Watched<T: AsRawFd>(AsyncFd<Arc<T>>);

impl CompletionQueue {
    /// Must be called inside a runtime.
    pub fn watch(self: Arc<Self>) -> io::Result<Watched<Self>> {
        Watched::new(self)
    }
}

impl EventChannel {
    /// Must be called inside a runtime.
    pub fn watch(self: Arc<Self>) -> io::Result<Watched<Self>> {
        Watched::new(self)
    }
}

impl<T: AsRawFd> Watched<T> {
    fn new(source: Arc<T>) -> io::Result<Self> {
        // SAFETY: both kinds of source keep one descriptor open for as long as they live.
        Ok(Self(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?))
    }

    pub fn get(&self) -> &Arc<T> {
        self.0.get_ref()
    }

    pub fn poll_readable(
        &self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<AsyncFdReadyGuard<'_, Arc<T>>>> {
        self.0.poll_read_ready(cx)
    }
}
