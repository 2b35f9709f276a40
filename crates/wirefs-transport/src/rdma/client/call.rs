//! One call: which of its parts travel in chunks (RFC 8166 §3.5), and the memory lent for them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use wirefs_proto::rdma::{Chunk, InlineSizes, Lists, Segment, encode_header};
use wirefs_proto::xdr::Encoder;
use wirefs_sys::buffer::{Buffer, MAX_BUFFER_BYTES, Pool};
use wirefs_verbs::{Access, Lent};

use crate::client::{Request, Sink, Submission, malformed_reply};
use crate::rdma::link::Link;
use crate::rdma::{interleave, join};

/// A transport header with a one-segment chunk of each kind that a call may offer at once.
const HEADER_ROOM_BYTES: usize = 96;

/// The chunks that a request needs. The RPC message is inline unless `source` is at position 0.
struct Plan {
    source: Option<(u32, Arc<Buffer>, Range<usize>)>,
    uses_sink: bool,
    reply: Option<Buffer>,
}

impl Plan {
    fn new(request: &Request, inline: InlineSizes, pool: &Pool) -> io::Result<Self> {
        let parts = parts(request);
        let call_bytes = parts.iter().map(|part| part.len()).sum::<usize>();
        let can_send = |bytes| HEADER_ROOM_BYTES + bytes <= inline.send_bytes;
        let source = match &request.data {
            _ if can_send(call_bytes) => None,
            Some(data) if can_send(request.head.len()) => {
                Some((data.position as u32, data.buffer.clone(), data.range.clone()))
            }
            _ if call_bytes <= MAX_BUFFER_BYTES => {
                Some((0, Arc::new(join(&parts, pool)), 0..call_bytes))
            }
            _ => return Err(io::Error::new(io::ErrorKind::InvalidInput, "a call is too long")),
        };
        let head_bytes = request.most_reply_bytes.min(MAX_BUFFER_BYTES);
        let sink_bytes = request.sink.as_ref().map_or(0, |sink| sink.buffer.len());
        let can_receive = |bytes| HEADER_ROOM_BYTES + bytes <= inline.receive_bytes;
        let uses_sink = sink_bytes > 0 && !can_receive(head_bytes + sink_bytes.next_multiple_of(4));
        // Credits bound the overdraft.
        let reply = (!can_receive(head_bytes)).then(|| pool.take_anyway(head_bytes));
        Ok(Self { source, uses_sink, reply })
    }
}

fn parts(request: &Request) -> [&[u8]; 4] {
    let (position, data) = request.data.as_ref().map_or((0, &[][..]), |d| (d.position, d.bytes()));
    interleave(&request.head, position, data)
}

/// The caller's sink, taken apart while the server may write to it.
struct LentSink<L: Link> {
    loan: L::Loan,
    locate: fn(&[u8]) -> Option<usize>,
}

/// What a reply said, which is kept until the call's memory has been closed to the server.
pub(super) struct Answer {
    inline: Option<Vec<u8>>,
    long_bytes: Option<u64>,
    written_bytes: u64,
}

impl Answer {
    pub fn new(lists: &Lists<Chunk<'_>>, inline: Option<&[u8]>) -> io::Result<Self> {
        if lists.call.is_some() || lists.data.is_some() {
            return Err(malformed_reply());
        }
        let (long_bytes, written) = (lists.reply.map(Chunk::bytes), lists.write.map(Chunk::bytes));
        Ok(Self { inline: inline.map(Vec::from), long_bytes, written_bytes: written.unwrap_or(0) })
    }
}

pub(super) struct Call<L: Link> {
    source: Option<L::Loan>,
    sink: Option<LentSink<L>>,
    reply: Option<L::Loan>,
    submission: Submission,
}

impl<L: Link> Call<L> {
    /// Takes the submission out of `next` and sends it, unless memory cannot be registered now.
    pub fn send(
        next: &mut Option<Submission>,
        link: &mut L,
        inline: InlineSizes,
        pool: &Pool,
        header: &mut Vec<u8>,
    ) -> io::Result<Option<Self>> {
        let Some(Submission { request, .. }) = next else { return Ok(None) };
        let Plan { source, uses_sink, reply } = Plan::new(request, inline, pool)?;
        let readable = |(_, buffer, range): &(u32, Arc<Buffer>, Range<usize>)| {
            link.permit(buffer, range.clone(), Access::PeerReads)
        };
        let source_key = source.as_ref().map(readable).transpose()?;
        let mut writable =
            |buffer: &Buffer| link.permit(buffer, 0..buffer.len(), Access::PeerWrites);
        let sink = request.sink.as_mut().filter(|_| uses_sink);
        let keys = (
            source_key,
            sink.map(|sink| with_padding(&mut sink.buffer, &mut writable)).transpose()?,
            reply.as_ref().map(writable).transpose()?,
        );
        if matches!(keys, (Some(None), ..) | (_, Some(None), _) | (.., Some(None))) {
            return Ok(None);
        }
        let Some(submission) = next.take() else { return Ok(None) };

        let mut call = Self { source: None, sink: None, reply: None, submission };
        let mut lend = |key, memory, range: Range<usize>| {
            let (loan, remote) = link.lend(key, memory);
            (
                loan,
                [Segment {
                    handle: remote.key,
                    length: range.len() as u32,
                    offset: remote.address,
                }],
            )
        };
        let (mut read, mut write, mut long) = (None, None, None);
        if let Some((key, (position, buffer, range))) = keys.0.flatten().zip(source) {
            let (loan, segments) = lend(key, Lent::Source(buffer), range);
            (call.source, read) = (Some(loan), Some((position, segments)));
        }
        if let Some(key) = keys.1.flatten()
            && let Some(Sink { buffer, locate }) = call.submission.request.sink.take()
        {
            let length = buffer.len();
            let (loan, segments) = lend(key, Lent::Sink(buffer), 0..length.next_multiple_of(4));
            (call.sink, write) = (Some(LentSink { loan, locate }), Some(segments));
        }
        if let Some((key, buffer)) = keys.2.flatten().zip(reply) {
            let range = 0..buffer.len();
            let (loan, segments) = lend(key, Lent::Sink(buffer), range);
            (call.reply, long) = (Some(loan), Some(segments));
        }
        let read = read.as_ref().map(|(position, segments)| (*position, &segments[..]));
        let lists = Lists {
            call: read.filter(|&(position, _)| position == 0).map(|(_, segments)| segments),
            data: read.filter(|&(position, _)| position > 0),
            write: write.as_ref().map(|segments| &segments[..]),
            reply: long.as_ref().map(|segments| &segments[..]),
        };
        call.transmit(link, &lists, header);
        Ok(Some(call))
    }

    fn transmit(&self, link: &mut L, lists: &Lists<&[Segment]>, header: &mut Vec<u8>) {
        let (request, credits) = (&self.submission.request, link.sizes().receives as u32);
        header.clear();
        encode_header(&mut Encoder::new(header), self.xid(), credits, lists, lists.call.is_none());
        let [a, b, c, d] = match (lists.call, lists.data) {
            (Some(_), _) => Default::default(),
            (None, Some(_)) => [&request.head[..], &[], &[], &[]],
            (None, None) => parts(request),
        };
        link.send(&[header, a, b, c, d]);
    }

    pub fn xid(&self) -> u32 {
        self.submission.xid
    }

    pub fn has_loans(&self) -> bool {
        self.loans().next().is_some()
    }

    fn loans(&self) -> impl Iterator<Item = &L::Loan> {
        self.source.iter().chain(self.sink.iter().map(|sink| &sink.loan)).chain(&self.reply)
    }

    /// Starts to close the call's memory to the server. Returns whether that has been done.
    pub fn revoke(&self, link: &mut L) -> bool {
        self.loans().filter(|loan| !link.revoke(loan)).count() == 0
    }

    /// Answers the caller of a call that has lent nothing.
    pub fn finish_inline(self, lists: &Lists<Chunk<'_>>, inline: Option<&[u8]>) -> io::Result<()> {
        let is_plain = Answer::new(lists, None)?.written_bytes == 0;
        self.submission.answer_inline(inline.filter(|_| is_plain).ok_or_else(malformed_reply)?)
    }

    /// Answers the caller, once the call has been revoked.
    pub fn finish(mut self, link: &mut L, answer: Answer) -> io::Result<()> {
        let (long, had_write_chunk) =
            (self.reply.take().map(|loan| link.take_back(loan)), self.sink.is_some());
        let mut submission = self.abandon(link);
        let placed = || long.as_ref()?.buffer().get(..answer.long_bytes?.try_into().ok()?);
        let reply = answer.inline.as_deref().or_else(placed).ok_or_else(malformed_reply)?;
        let written = answer.written_bytes;
        if written > 0 && !had_write_chunk {
            return Err(malformed_reply());
        }
        let Some(sink) = submission.request.sink.take_if(|_| written > 0) else {
            return submission.answer_inline(reply);
        };
        // The chunk's length may count padding, so the length word decides.
        let length = sink.data_range(reply)?.map_or(0, |range| range.len());
        if length as u64 > written {
            return Err(malformed_reply());
        }
        submission.answer(reply.to_vec(), Some(sink.buffer), length);
        Ok(())
    }

    /// Takes back what was lent, once it has been revoked or the link is shut.
    pub fn abandon(mut self, link: &mut L) -> Submission {
        self.source.into_iter().chain(self.reply).for_each(|loan| drop(link.take_back(loan)));
        if let Some(LentSink { loan, locate }) = self.sink
            && let Lent::Sink(buffer) = link.take_back(loan)
        {
            self.submission.request.sink = Some(Sink { buffer, locate });
        }
        self.submission
    }
}

/// Some servers write the data's padding too (RFC 8166 §3.4.6.2), for which every buffer has room.
fn with_padding<R>(buffer: &mut Buffer, look: impl FnOnce(&Buffer) -> R) -> R {
    let length = buffer.len();
    buffer.set_len(length.next_multiple_of(4));
    let seen = look(buffer);
    buffer.set_len(length);
    seen
}
