//! libibverbs and librdmacm for wirefs, loaded at run time.
//!
//! An [`Endpoint`] listens or resolves an address, and reports on its [`EventChannel`]. Once it
//! has a [`Device`], it becomes a [`QueuePair`] in a [`Domain`], whose work ends on a
//! [`CompletionQueue`]. Nothing here blocks: wait for the two descriptors to become readable.
//!
//! A buffer is moved into the operation that uses it, and comes back with its completion. Dropping
//! a queue pair stops the device before it frees anything. `examples/loopback.rs` shows it all.

#![allow(unsafe_code)]

mod completion;
mod device;
mod domain;
mod endpoint;
mod events;
mod ffi;
mod listener;
mod mailbox;
pub mod memlock;
mod queue_pair;
mod send_queue;
mod watched;

use std::io;

pub use completion::{Completion, CompletionQueue};
pub use device::{Device, Limits, probe};
pub use domain::{Access, Domain, Lent, Loan, Registration};
pub use endpoint::{Endpoint, Token};
pub use events::{Event, EventChannel, Offer};
pub use listener::Listener;
pub use queue_pair::{Done, Piece, QueuePair, Release, Remote, Sizes};
pub use watched::Watched;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}; install rdma-core")]
    NoLibrary(String),
    #[error("this host has no RDMA device")]
    NoDevice,
    /// Trying again helps once other operations have ended.
    #[error("the memlock limit leaves no room to pin more memory; {}", memlock::REMEDY)]
    Memlock,
    #[error("cannot {action}: {source}")]
    Refused { action: &'static str, source: io::Error },
    /// An operation ended in an error, and the queue pair is of no further use.
    #[error("{0}")]
    Failed(&'static str),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::NoLibrary(_) | Error::NoDevice => io::ErrorKind::Unsupported,
            Error::Memlock => io::ErrorKind::OutOfMemory,
            Error::Refused { source, .. } => source.kind(),
            Error::Failed(_) => io::ErrorKind::ConnectionAborted,
        };
        Self::new(kind, error)
    }
}

impl Error {
    fn would_block(&self) -> bool {
        matches!(self, Self::Refused { source, .. } if source.kind() == io::ErrorKind::WouldBlock)
    }
}
