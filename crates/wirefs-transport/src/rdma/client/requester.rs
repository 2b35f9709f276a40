//! The calling side of the protocol: offers chunks, counts credits, and matches replies.
//!
//! A call keeps its credit and its memory until the reply comes, whether or not anyone still
//! waits for it (RFC 8166 §4.4.1).

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustc_hash::FxHashMap;
use wirefs_proto::rdma::{Body, Header, InlineSizes, Lists, Unusable, encode_header};
use wirefs_proto::rpc;
use wirefs_proto::xdr::Encoder;
use wirefs_sys::buffer::Pool;

use super::call::{Answer, Call};
use crate::client::{Submission, Submissions, malformed_reply};
use crate::rdma::Pause;
use crate::rdma::link::Link;
use crate::rdma::sizing::CLIENT_CALLBACK_CREDITS;

pub(in crate::rdma) struct Requester<L: Link> {
    outstanding: FxHashMap<u32, Call<L>>,
    /// Calls whose memory is being closed to the server. No more are sent while many wait here.
    answered: VecDeque<(Call<L>, Answer)>,
    submissions: Submissions,
    /// The next call, which found no room under the memlock limit.
    waiting: Option<Submission>,
    /// The replies to callbacks, until the link can send them.
    callback_replies: VecDeque<Vec<u8>>,
    credits: usize,
    receives: usize,
    inline: InlineSizes,
    pool: Pool,
    header: Vec<u8>,
}

impl<L: Link> Requester<L> {
    pub fn new(submissions: Submissions, link: &mut L, inline: InlineSizes, pool: Pool) -> Self {
        let receives = (link.set_receives(usize::MAX) - CLIENT_CALLBACK_CREDITS).max(1);
        // There is one credit until the first reply (RFC 8166 §3.3.3).
        let (outstanding, credits) = (FxHashMap::default(), 1);
        let (answered, waiting, callback_replies, header) = Default::default();
        Self {
            outstanding,
            answered,
            submissions,
            waiting,
            callback_replies,
            credits,
            receives,
            inline,
            pool,
            header,
        }
    }

    pub fn is_busy(&self) -> bool {
        !(self.outstanding.is_empty() && self.answered.is_empty())
    }

    /// Does all that can be done now. The caller flushes the link afterwards.
    pub fn advance(&mut self, cx: &mut Context<'_>, link: &mut L) -> io::Result<Pause> {
        while let Some(message) = link.message() {
            self.take_reply(message)?;
            link.release_message();
        }
        self.send_callback_replies(link);
        let is_revoked = |(call, _): &(Call<L>, Answer), link: &mut L| call.revoke(link);
        self.answered.iter().for_each(|answered| _ = is_revoked(answered, link));
        while self.answered.front().is_some_and(|answered| is_revoked(answered, link))
            && let Some((call, answer)) = self.answered.pop_front()
        {
            call.finish(link, answer)?;
        }
        self.submissions.poll_closed(cx)?;
        while self.outstanding.len() < self.credits
            && self.answered.len() < self.receives
            && link.can_send()
        {
            let next = self.waiting.take().map(Ok).map(Poll::Ready);
            let Poll::Ready(submission) = next.unwrap_or_else(|| self.submissions.poll_next(cx))?
            else {
                break;
            };
            // Replacing the earlier call would free memory that the server may be using.
            if self.outstanding.contains_key(&self.waiting.insert(submission).xid) {
                break;
            }
            let Some(call) =
                Call::send(&mut self.waiting, link, self.inline, &self.pool, &mut self.header)?
            else {
                return Ok(Pause::Memory);
            };
            self.outstanding.insert(call.xid(), call);
        }
        Ok(Pause::Event)
    }

    /// Each goes inline, with no chunks (RFC 8167 §5.3).
    fn send_callback_replies(&mut self, link: &mut L) {
        while link.can_send()
            && let Some(reply) = self.callback_replies.pop_front()
        {
            let (xid, credits) = (rpc::xid(&reply).unwrap_or(0), CLIENT_CALLBACK_CREDITS as u32);
            self.header.clear();
            encode_header(
                &mut Encoder::new(&mut self.header),
                xid,
                credits,
                &Lists::default(),
                true,
            );
            if self.header.len() + reply.len() <= self.inline.send_bytes {
                link.send(&[&self.header, &reply]);
            }
        }
    }

    /// Ends the connection, and every call with it.
    pub fn fail(mut self, mut link: L, cause: io::Error) {
        // The server must have lost its way into our memory before callers get that back.
        link.shut();
        for (call, answer) in self.answered {
            let _ = call.finish(&mut link, answer);
        }
        let calls = self.outstanding.into_values().map(|call| call.abandon(&mut link));
        self.submissions.fail(&Arc::new(cause), calls.chain(self.waiting));
    }

    fn take_reply(&mut self, message: &[u8]) -> io::Result<()> {
        let header = match Header::decode(message) {
            Ok(header) => header,
            Err(Unusable::Discard) => return Ok(()),
            Err(Unusable::Refuse { .. }) => return Err(malformed_reply()),
        };
        let (lists, inline) = match header.body {
            Body::Message { inline: Some(rpc), .. } if !rpc::is_reply(rpc) => {
                if self.callback_replies.len() < self.receives {
                    self.callback_replies.extend(self.submissions.answer_callback(rpc));
                }
                return Ok(());
            }
            Body::Message { lists, inline } => (lists, inline),
            Body::Refused(refusal) => {
                let reason = format!("the server refused a call: {refusal}");
                return Err(io::Error::new(io::ErrorKind::InvalidData, reason));
            }
        };
        let Some(call) = self.outstanding.remove(&header.xid) else { return Ok(()) };
        // A grant replaces the last one, and each reply needs a receive of ours.
        self.credits = (header.credits as usize).clamp(1, self.receives);
        if !call.has_loans() {
            return call.finish_inline(&lists, inline);
        }
        self.answered.push_back((call, Answer::new(&lists, inline)?));
        Ok(())
    }
}
