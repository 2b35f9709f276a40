//! A suspended call, which moves between its loop and the workers until it has a reply.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use wirefs_sys::Patience;
use wirefs_sys::buffer::Buffer;

use super::mailbox::{BackChannel, Kind, Mailbox, Sent};
use super::reply::Reply;
use super::service::{Call, Service, Step};

/// A call's place in its connection's backlog.
pub(super) struct Weight {
    channel: BackChannel,
    counted: Option<(Kind, usize)>,
}

impl Weight {
    pub fn new(channel: BackChannel) -> Self {
        Self { channel, counted: None }
    }

    fn set(&mut self, new: Option<(Kind, usize)>) {
        // In this order, the connection never seems idle in between.
        let backlog = &self.channel.0.backlog;
        new.into_iter().for_each(|(kind, bytes)| backlog.add(kind, bytes));
        let old = std::mem::replace(&mut self.counted, new);
        old.into_iter().for_each(|(kind, bytes)| backlog.remove(kind, bytes));
    }
}

impl Drop for Weight {
    fn drop(&mut self) {
        self.set(None);
    }
}

pub(super) struct Job<S: Service> {
    /// Absent while the ring writes from it.
    pub buffer: Option<Buffer>,
    pub message: Range<usize>,
    pub reply: Reply,
    pub progress: S::Progress,
    pub tag: usize,
    pub weight: Weight,
    pub queued_at: Instant,
    /// Whether it may still be told to try later: a call that a worker has run may have had effects.
    pub may_be_shed: bool,
}

impl<S: Service> Job<S> {
    pub fn mailbox(&self) -> &Mailbox {
        &self.weight.channel.0
    }

    pub fn connection(&self) -> BackChannel {
        self.weight.channel.clone()
    }

    /// The memory that it holds or has asked for.
    pub fn bytes(&self) -> usize {
        self.buffer.as_ref().map_or(0, Buffer::capacity) + self.reply.room_bytes()
    }

    pub fn weigh_as(&mut self, kind: Kind) {
        self.weight.set(Some((kind, self.bytes())));
    }

    /// Runs the call again. One that nobody wants any more ends as if it could not be answered.
    pub fn run(
        &mut self,
        service: &S,
        local: &mut S::Local,
        patience: Patience,
        may_suspend: bool,
    ) -> Step {
        let channel = &self.weight.channel;
        // The end of a transfer has to be seen to, whoever waits for it.
        let is_wanted = channel.is_open()
            || self.reply.transferred.is_some()
            || !S::is_abandoned(&self.progress);
        let Some(buffer) = self.buffer.as_ref().filter(|_| is_wanted) else { return Step::Close };
        let mut call = Call::new(&buffer[self.message.clone()], channel);
        call.may_suspend = may_suspend;
        self.reply.begin_run(call.message);
        service.serve(local, &call, &mut self.reply, &mut self.progress, patience)
    }

    /// Leaves the reply, or the want of one, for the connection, which has yet to be woken.
    pub fn finish(self, is_answered: bool) -> BackChannel {
        let Self { reply, tag, weight, .. } = self;
        weight.channel.0.put((tag, is_answered.then_some(reply)));
        weight.channel.clone()
    }

    /// Like [`finish`](Self::finish), but a connection's only call is sent from this thread if its
    /// transport allows. Returns the connection if it has to be woken.
    pub fn finish_from_worker(mut self, is_answered: bool) -> Option<BackChannel> {
        let mailbox = self.mailbox();
        let is_alone = is_answered && mailbox.backlog.active_calls() == 1;
        let Some(outlet) = mailbox.outlet.get().filter(|_| is_alone).and_then(|it| it.upgrade())
        else {
            return Some(self.finish(is_answered));
        };
        // The client's next call may come before this thread runs again, and needs the slot.
        drop(std::mem::take(&mut self.progress));
        match outlet.send(self.reply) {
            Sent::No(reply) => Some(Self { reply, ..self }.finish(true)),
            sent => {
                self.weight.set(None);
                let channel = &self.weight.channel;
                (matches!(sent, Sent::InPart) || channel.0.awaits_backlog.load(SeqCst))
                    .then(|| channel.clone())
            }
        }
    }
}
