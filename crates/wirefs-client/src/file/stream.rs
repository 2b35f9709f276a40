//! Copying adapters from a file to tokio's streams.
//!
//! Each read or write is a task, so that it holds no slot while the stream is left unpolled.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinHandle;

use crate::error::joined;
use crate::{Buffer, Error, File, Result, buffer};

/// The most buffers that a stream has in flight.
const WINDOW: usize = 16;

impl File {
    fn buffer(&self, len: usize) -> Buffer {
        let pool = &self.inner.server.rpc.caller().pool;
        Buffer::new(buffer::take(pool, len), pool.clone())
    }
}

/// Waits for the oldest of `tasks`, and takes it off.
fn poll_oldest<T>(
    tasks: &mut VecDeque<JoinHandle<Result<T>>>,
    cx: &mut Context<'_>,
) -> Poll<Option<Result<T>>> {
    let Some(oldest) = tasks.front_mut() else { return Poll::Ready(None) };
    let outcome = joined(ready!(Pin::new(oldest).poll(cx)));
    tasks.pop_front();
    Poll::Ready(Some(outcome))
}

/// Reads a file in order, up to 16 MiB ahead of its caller. After an error, every call fails.
#[derive(Debug)]
pub struct Reader {
    file: Arc<File>,
    ahead: VecDeque<JoinHandle<Result<Buffer>>>,
    window: usize,
    next_offset: u64,
    current: Buffer,
    consumed: usize,
    end: Option<Result<()>>,
}

impl Reader {
    pub(super) fn new(file: File) -> Self {
        let (current, file, ahead) = (file.buffer(0), Arc::new(file), VecDeque::new());
        Self { file, ahead, window: 1, next_offset: 0, current, consumed: 0, end: None }
    }

    fn poll_next_buffer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let size = self.file.inner.server.negotiated().read_size;
        while self.ahead.len() < self.window {
            let (file, offset) = (self.file.clone(), self.next_offset);
            let read = async move { file.read_at(file.buffer(size), offset).await };
            self.ahead.push_back(tokio::spawn(read));
            self.next_offset += size as u64;
        }
        match ready!(poll_oldest(&mut self.ahead, cx)).expect("the window is never empty") {
            Ok(buffer) => {
                self.end = (buffer.len() < size).then_some(Ok(()));
                (self.current, self.consumed) = (buffer, 0);
                self.window = WINDOW.min(self.window * 2);
            }
            Err(error) => self.end = Some(Err(error)),
        }
        Poll::Ready(())
    }
}

impl AsyncBufRead for Reader {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        if this.consumed == this.current.len() && this.end.is_none() {
            ready!(this.poll_next_buffer(cx));
        }
        this.end.clone().transpose()?;
        Poll::Ready(Ok(&this.current[this.consumed..]))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.consumed = self.current.len().min(self.consumed + count);
    }
}

impl AsyncRead for Reader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        destination: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let available = ready!(self.as_mut().poll_fill_buf(cx))?;
        let count = available.len().min(destination.remaining());
        destination.put_slice(&available[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

/// Writes a file in order, up to 16 MiB behind its caller. After an error, every call fails.
///
/// `flush` hands everything to the server, and `shutdown` also syncs and closes the file. What has
/// not been flushed may be lost when the writer is dropped.
#[derive(Debug)]
pub struct Writer {
    /// `None` from the start of `shutdown`.
    file: Option<Arc<File>>,
    behind: VecDeque<JoinHandle<Result<()>>>,
    offset: u64,
    filling: Option<Buffer>,
    failure: Option<Error>,
}

impl Writer {
    pub(super) fn new(file: File) -> Self {
        let (file, behind) = (Some(Arc::new(file)), VecDeque::new());
        Self { file, behind, offset: 0, filling: None, failure: None }
    }

    fn send(&mut self) {
        if let Some((buffer, file)) = self.filling.take().zip(self.file.clone()) {
            let offset = self.offset;
            self.offset += buffer.len() as u64;
            self.behind.push_back(tokio::spawn(async move { file.write_at(buffer, offset).await }));
        }
    }

    /// Waits until at most `most` tasks are left.
    fn poll_down_to(&mut self, most: usize, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.failure.is_none() && self.behind.len() > most {
            self.failure = ready!(poll_oldest(&mut self.behind, cx)).and_then(Result::err);
        }
        Poll::Ready(self.failure.clone().map_or(Ok(()), |error| Err(error.into())))
    }
}

impl AsyncWrite for Writer {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_down_to(WINDOW - 1, cx))?;
        let closed = || Error::new(io::ErrorKind::BrokenPipe, "the writer has been shut down");
        let file = this.file.as_ref().ok_or_else(closed)?;
        let buffer = this.filling.get_or_insert_with(|| {
            let mut empty = file.buffer(Buffer::MAX_LEN);
            empty.set_len(0);
            empty
        });
        let (start, count) = (buffer.len(), bytes.len().min(Buffer::MAX_LEN - buffer.len()));
        buffer.set_len(start + count);
        buffer[start..].copy_from_slice(&bytes[..count]);
        if buffer.len() == Buffer::MAX_LEN {
            this.send();
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send();
        self.poll_down_to(0, cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        if let Some(file) = self.file.take() {
            self.behind.push_back(tokio::spawn(async move {
                match Arc::try_unwrap(file) {
                    Ok(file) => file.close().await,
                    Err(shared) => shared.sync().await,
                }
            }));
        }
        self.poll_down_to(0, cx)
    }
}
