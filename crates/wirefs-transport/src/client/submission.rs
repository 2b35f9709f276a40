//! The queue between callers and a connection's driver, and the ways in which a call ends.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};

use tokio::sync::oneshot;
use wirefs_proto::rpc;
use wirefs_sys::buffer::Buffer;
use wirefs_sys::sync::LocalMutex;

use super::message::{CallbackHandler, Lost, Request, Response};

pub(super) fn closed() -> Arc<io::Error> {
    Arc::new(io::Error::new(io::ErrorKind::ConnectionAborted, "the connection was closed"))
}

/// A call that a driver has to answer or fail.
pub(crate) struct Submission {
    pub xid: u32,
    pub request: Request,
    caller: oneshot::Sender<Result<Response, Lost>>,
}

impl Submission {
    /// Answers with a reply whose `placed_bytes` of data are in `sink` and not in `head`.
    pub fn answer(self, head: Vec<u8>, mut sink: Option<Buffer>, placed_bytes: usize) {
        if let Some(buffer) = &mut sink {
            buffer.set_len(placed_bytes);
        }
        // The call's data is let go first, so that the woken caller finds it unshared.
        drop(self.request);
        let _ = self.caller.send(Ok(Response { head, data: sink }));
    }

    /// Answers with a reply that still holds its data, which is copied to the sink.
    pub fn answer_inline(mut self, reply: &[u8]) -> io::Result<()> {
        let Response { head, data } = Response::copied_from(reply, self.request.sink.take())?;
        let placed_bytes = data.as_ref().map_or(0, |data| data.len());
        self.answer(head, data, placed_bytes);
        Ok(())
    }

    pub fn fail(mut self, cause: &Arc<io::Error>) {
        let sink = self.request.sink.take().map(|sink| sink.buffer);
        drop(self.request);
        let _ = self.caller.send(Err(Lost { cause: cause.clone(), sink }));
    }
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: LocalMutex<Waiting>,
    has_ended: AtomicBool,
    pub callback_handler: LocalMutex<Option<CallbackHandler>>,
}

#[derive(Default)]
struct Waiting {
    submissions: VecDeque<Submission>,
    driver: Option<Waker>,
    ended: Option<Arc<io::Error>>,
}

impl Queue {
    pub fn submit(&self, request: Request) -> oneshot::Receiver<Result<Response, Lost>> {
        let (caller, answer) = oneshot::channel();
        let submission = Submission { xid: rpc::xid(&request.head).unwrap_or(0), request, caller };
        let mut waiting = self.waiting.lock();
        match &waiting.ended {
            Some(cause) => submission.fail(cause),
            None => waiting.submissions.push_back(submission),
        }
        let driver = waiting.driver.take();
        drop(waiting);
        driver.into_iter().for_each(Waker::wake);
        answer
    }

    pub fn close(&self) {
        self.end(&closed());
    }

    pub fn is_closed(&self) -> bool {
        self.has_ended.load(Acquire)
    }

    pub fn end(&self, cause: &Arc<io::Error>) {
        let mut waiting = self.waiting.lock();
        waiting.ended.get_or_insert_with(|| cause.clone());
        self.has_ended.store(true, Release);
        let (unsent, driver) = (std::mem::take(&mut waiting.submissions), waiting.driver.take());
        drop(waiting);
        unsent.into_iter().for_each(|submission| submission.fail(cause));
        driver.into_iter().for_each(Waker::wake);
    }
}

/// The driver's end of the queue. Dropping it closes the connection.
pub(crate) struct Submissions {
    queue: Arc<Queue>,
    taken: VecDeque<Submission>,
}

impl Submissions {
    pub(super) fn new(queue: Arc<Queue>) -> Self {
        Self { queue, taken: VecDeque::new() }
    }

    /// The next call, or an error once the connection's owner has closed it.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Submission>> {
        if self.taken.is_empty() {
            self.poll_closed(cx)?;
            std::mem::swap(&mut self.taken, &mut self.queue.waiting.lock().submissions);
        }
        self.taken.pop_front().map_or(Poll::Pending, |submission| Poll::Ready(Ok(submission)))
    }

    /// Fails once the owner has closed the connection; until then, any change wakes the task.
    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let mut waiting = self.queue.waiting.lock();
        if let Some(cause) = &waiting.ended {
            return Err(io::Error::new(cause.kind(), cause.clone()));
        }
        waiting.driver = Some(cx.waker().clone());
        Ok(())
    }

    /// The reply to a call from the server.
    pub fn answer_callback(&self, call: &[u8]) -> Option<Vec<u8>> {
        let handler = self.queue.callback_handler.lock().clone()?;
        handler(call)
    }

    /// Ends the connection, failing `outstanding` and every call that is queued or still to come.
    pub fn fail(&mut self, cause: &Arc<io::Error>, outstanding: impl Iterator<Item = Submission>) {
        self.queue.end(cause);
        outstanding.chain(self.taken.drain(..)).for_each(|submission| submission.fail(cause));
    }
}

impl Drop for Submissions {
    fn drop(&mut self) {
        self.queue.close();
        // The handler may hold a handle on the connection.
        let _handler = self.queue.callback_handler.lock().take();
    }
}
