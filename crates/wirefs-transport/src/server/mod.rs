//! The serving side: an event loop per core, each with its own connections, buffers and workers.
//!
//! A [`Service`] is synchronous. It gets each call on the loop first, where it may not wait, and
//! parks what would; a worker then runs it again.

mod counters;
mod event_loop;
mod lane;
mod listen;
mod numa;
mod reply;
mod workers;

use std::net::SocketAddr;

use wirefs_sys::Patience;

use crate::Transport;
pub use counters::{Counter, LoopCounters};
pub(crate) use lane::{Lane, Message, Served};
pub(crate) use listen::Loops;
pub use listen::{Server, Settings, bind_tcp};
pub(crate) use numa::Arrival;
pub(crate) use reply::{Attachment, Payload};
pub use reply::{Placement, Reply};

/// The far end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// IPv4 peers appear as IPv4, also on a socket that takes both families.
    pub address: SocketAddr,
    pub transport: Transport,
    /// Never the same for two connections of one server process.
    pub connection: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The whole RPC message, from its XID on.
    pub message: &'a [u8],
    pub peer: &'a Peer,
}

/// What a parked call expects to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Usually nothing, as in a buffered write. One worker runs a connection's brief calls in turn.
    Brief,
    /// A disk or a directory service. The call gets a worker to itself.
    Long,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Reply,
    /// Go on in a worker. A worker that parks a call again hands it to another worker.
    Park(Wait),
    /// The call cannot be answered, so the connection ends.
    Close,
}

pub trait Service: Send + Sync + 'static {
    /// What each loop and each worker keeps for itself.
    type Local: 'static;
    /// How far a parked call has come.
    type Progress: Default + Send + 'static;

    fn local(&self) -> Self::Local;

    /// Where bulk data starts in the call that begins with `prefix`, so that it can start a page.
    fn payload_position(prefix: &[u8]) -> Option<usize>;

    /// Runs `call`, or goes on with it: `reply` and `progress` are as they were when it parked.
    fn serve(
        &self,
        local: &mut Self::Local,
        call: &Call<'_>,
        reply: &mut Reply,
        progress: &mut Self::Progress,
        patience: Patience,
    ) -> Step;

    /// Whether a parked call is dropped, instead of run, once its connection has ended.
    fn is_abandoned(_progress: &Self::Progress) -> bool {
        false
    }

    /// Lets go of what `local` no longer needs. Each thread calls this about once a second after
    /// it has worked, until it returns false, and at once on [`Server::sweep`].
    fn sweep(&self, _local: &mut Self::Local) -> bool {
        false
    }
}
