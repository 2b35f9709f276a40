//! The calling side of the protocol: offers chunks, counts credits, and matches replies.
//!
//! A call keeps its credit and its memory until the reply comes, whether or not anyone still
//! waits for it (RFC 8166 §4.4.1).

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustc_hash::FxHashMap;
use wirefs_proto::rdma::{Body, Header, InlineSizes, Unusable};
use wirefs_proto::rpc;
use wirefs_sys::buffer::Pool;

use super::call::Call;
use crate::client::{Submission, Submissions, malformed_reply};
use crate::rdma::Pause;
use crate::rdma::link::Link;

pub(in crate::rdma) struct Requester<L: Link> {
    outstanding: FxHashMap<u32, Call<L>>,
    submissions: Submissions,
    /// The next call, which found no room under the memlock limit.
    waiting: Option<Submission>,
    credits: usize,
    inline: InlineSizes,
    pool: Pool,
    header: Vec<u8>,
}

impl<L: Link> Requester<L> {
    pub fn new(submissions: Submissions, inline: InlineSizes, pool: Pool) -> Self {
        // There is one credit until the first reply (RFC 8166 §3.3.3).
        let (outstanding, credits) = (FxHashMap::default(), 1);
        Self { outstanding, submissions, waiting: None, credits, inline, pool, header: Vec::new() }
    }

    pub fn is_busy(&self) -> bool {
        !self.outstanding.is_empty()
    }

    /// Does all that can be done now. The caller flushes the link afterwards.
    pub fn advance(&mut self, cx: &mut Context<'_>, link: &mut L) -> io::Result<Pause> {
        while let Some(message) = link.message() {
            self.take_reply(message, link.sizes().receives)?;
            link.release_message();
        }
        self.submissions.poll_closed(cx)?;
        while self.outstanding.len() < self.credits && link.can_send() {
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

    /// Ends the connection, and every call with it.
    pub fn fail(mut self, link: L, cause: io::Error) {
        // The server must have lost its way into our memory before callers get that back.
        drop(link);
        let calls = self.outstanding.into_values().map(Call::abandon).chain(self.waiting);
        self.submissions.fail(&Arc::new(cause), calls);
    }

    fn take_reply(&mut self, message: &[u8], receives: usize) -> io::Result<()> {
        let header = match Header::decode(message) {
            Ok(header) => header,
            Err(Unusable::Discard) => return Ok(()),
            Err(Unusable::Refuse { .. }) => return Err(malformed_reply()),
        };
        let (lists, inline) = match header.body {
            // No session of ours asks for callbacks.
            Body::Message { inline: Some(rpc), .. } if !rpc::is_reply(rpc) => return Ok(()),
            Body::Message { lists, inline } => (lists, inline),
            Body::Refused(refusal) => {
                let reason = format!("the server refused a call: {refusal}");
                return Err(io::Error::new(io::ErrorKind::InvalidData, reason));
            }
        };
        let Some(call) = self.outstanding.remove(&header.xid) else { return Ok(()) };
        // A grant replaces the last one, and each reply needs a receive of ours.
        self.credits = (header.credits as usize).clamp(1, receives);
        call.finish(&lists, inline)
    }
}
