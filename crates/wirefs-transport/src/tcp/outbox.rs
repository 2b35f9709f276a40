//! Writes queued messages as records, many to a system call, without copying their payloads.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use wirefs_proto::xdr::padding;

use super::{LAST_FRAGMENT, Stream};
use crate::server::Pipe;

const SLICES_PER_SEND: usize = 128;

#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Bytes(&'a [u8]),
    Pages(&'a Pipe),
}

impl Part<'_> {
    fn len(&self) -> usize {
        match *self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Pages(pipe) => pipe.length,
        }
    }
}

pub(super) trait Outgoing {
    fn head(&self) -> &[u8];
    /// The payload, and its position in the head.
    fn payload(&self) -> Option<(usize, Part<'_>)>;
}

struct Record<M> {
    mark: [u8; 4],
    length: usize,
    message: M,
}

impl<M: Outgoing> Record<M> {
    #[inline]
    fn parts(&self) -> [Part<'_>; 5] {
        let head = self.message.head();
        let (position, payload) = self.message.payload().unwrap_or((head.len(), Part::Bytes(&[])));
        let (before, after) = head.split_at(position);
        let zeros = &[0; 3][..padding(payload.len())];
        [
            Part::Bytes(&self.mark),
            Part::Bytes(before),
            payload,
            Part::Bytes(zeros),
            Part::Bytes(after),
        ]
    }
}

pub(super) struct Outbox<M> {
    records: VecDeque<Record<M>>,
    /// How much of the first record has gone.
    sent_bytes: usize,
    queued_bytes: usize,
}

impl<M: Outgoing> Outbox<M> {
    pub fn new() -> Self {
        Self { records: VecDeque::new(), sent_bytes: 0, queued_bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.queued_bytes - self.sent_bytes
    }

    pub fn push(&mut self, message: M) {
        let payload_bytes = message.payload().map_or(0, |(_, payload)| payload.len());
        let body_bytes = message.head().len() + payload_bytes + padding(payload_bytes);
        let mark = (body_bytes as u32 | LAST_FRAGMENT).to_be_bytes();
        let length = mark.len() + body_bytes;
        self.queued_bytes += length;
        self.records.push_back(Record { mark, length, message });
    }

    /// Sends until nothing is queued, handing each message that has gone to `sent`.
    pub fn poll_flush(
        &mut self,
        stream: &Stream,
        cx: &mut Context<'_>,
        mut sent: impl FnMut(M),
    ) -> Poll<io::Result<()>> {
        while !self.records.is_empty() {
            ready!(stream.socket.poll_write_ready(cx))?;
            match stream.socket.try_io(Interest::WRITABLE, || self.send_once(stream, &mut sent)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Sends what one system call takes, whether or not the socket is known to have room.
    pub fn send_once(&mut self, stream: &Stream, mut sent: impl FnMut(M)) -> io::Result<()> {
        self.sent_bytes += self.send(stream)?;
        while self.records.front().is_some_and(|record| record.length <= self.sent_bytes)
            && let Some(record) = self.records.pop_front()
        {
            self.sent_bytes -= record.length;
            self.queued_bytes -= record.length;
            sent(record.message);
        }
        Ok(())
    }

    /// Makes one system call: for the next pages of a file, or for all the bytes before them.
    fn send(&self, stream: &Stream) -> io::Result<usize> {
        let mut slices = [IoSlice::new(&[]); SLICES_PER_SEND];
        let (mut count, mut skip, mut has_more) = (0, self.sent_bytes, false);
        'records: for record in &self.records {
            for part in &record.parts() {
                match *part {
                    _ if skip >= part.len() => skip -= part.len(),
                    Part::Bytes(bytes) if count < SLICES_PER_SEND => {
                        slices[count] = IoSlice::new(&bytes[std::mem::take(&mut skip)..]);
                        count += 1;
                    }
                    Part::Pages(pipe) if count == 0 => {
                        return Ok(pipe.send(&stream.socket, self.records.len() > 1)?);
                    }
                    _ => {
                        has_more = true;
                        break 'records;
                    }
                }
            }
        }
        stream.send(&slices[..count], has_more)
    }
}
