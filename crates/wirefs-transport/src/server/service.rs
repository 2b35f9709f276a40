//! What the transport asks of the program that it serves.

use std::time::Instant;

use wirefs_sys::Patience;

use super::mailbox::{BackChannel, Peer};
use super::reply::Reply;
use super::signal::Signal;

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The whole RPC message, from its XID on.
    pub message: &'a [u8],
    pub peer: &'a Peer,
    /// False if there is no room for the call to wait. Where it would suspend, it is to tell the
    /// client to try again later.
    pub may_suspend: bool,
    channel: &'a BackChannel,
}

impl<'a> Call<'a> {
    pub fn new(message: &'a [u8], channel: &'a BackChannel) -> Self {
        Self { message, peer: channel.peer(), may_suspend: true, channel }
    }

    /// The way to call the client, on the connection that this call came by.
    pub fn back_channel(&self) -> BackChannel {
        self.channel.clone()
    }
}

/// What a suspended call waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    /// A worker, within the shares of the export and of the client. Work that belongs to no export
    /// names 0. A `brief` call seldom waits, as in a buffered write, so one worker runs those of a
    /// connection in turn.
    ///
    /// If the call has asked its [`Reply`] for a buffer or a transfer, it waits for that instead,
    /// and runs again on the loop.
    Worker { export: u64, brief: bool },
    /// The signal or the deadline, holding no thread. The call runs again on the loop.
    Signal { signal: Signal, deadline: Instant },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Reply,
    Suspend(Wait),
    /// The call cannot be answered, so the connection ends.
    Close,
}

pub trait Service: Send + Sync + 'static {
    /// What each loop and each worker keeps for itself.
    type Local: 'static;
    /// How far a suspended call has come.
    type Progress: Default + Send + 'static;

    fn local(&self) -> Self::Local;

    /// Where bulk data starts in the call that begins with `prefix`, so that it can start a page.
    fn payload_position(prefix: &[u8]) -> Option<usize>;

    /// Runs `call`, or goes on with it: `reply` and `progress` are as they were when it suspended.
    fn serve(
        &self,
        local: &mut Self::Local,
        call: &Call<'_>,
        reply: &mut Reply,
        progress: &mut Self::Progress,
        patience: Patience,
    ) -> Step;

    /// Whether a suspended call is dropped, instead of run, once its connection has ended.
    fn is_abandoned(_progress: &Self::Progress) -> bool {
        false
    }

    /// Takes an RPC reply from `peer`, on the loop. Nothing has checked that it was asked for.
    fn callback_replied(&self, _peer: &Peer, _rpc_message: &[u8]) {}

    /// Called on the loop. Suspended calls of that connection may still run afterwards.
    fn connection_closed(&self, _peer: &Peer) {}

    /// Lets go of what `local` no longer needs. Each thread calls this about once a second after
    /// it has worked, until it returns false, and at once on [`sweep`](super::Server::sweep).
    fn sweep(&self, _local: &mut Self::Local) -> bool {
        false
    }
}
