//! libibverbs and librdmacm for wirefs, loaded at run time.
//!
//! An [`Endpoint`] listens or resolves an address, and reports on its [`EventChannel`]. Once it
//! has a [`Device`], it becomes a [`QueuePair`] in a [`Domain`], whose work ends on a
//! [`CompletionQueue`]. Nothing here blocks: wait for the two descriptors to become readable.
//!
//! A buffer is moved into the operation that uses it, and comes back with its completion. Dropping
//! a queue pair stops the device before it frees anything.

#![allow(unsafe_code)]

mod completion;
mod device;
mod domain;
mod endpoint;
mod events;
mod failure;
mod ffi;
mod listener;
mod mailbox;
pub mod memlock;
mod queue_pair;
mod region;
mod send_queue;
mod shared_receives;
mod slots;
#[cfg(feature = "soft-device")]
pub mod soft;
mod watched;

use std::io;

pub use completion::{Completion, CompletionQueue};
pub use device::{Device, DeviceEvent, Limits, probe};
pub use domain::{Access, Domain, Registration, Role};
pub use endpoint::{Endpoint, Token};
pub use events::{Event, EventChannel, Offer};
pub use failure::Failure;
pub use listener::Listener;
pub use queue_pair::{Done, Lent, Loan, Permit, Piece, QueuePair, Release, Remote, Sizes};
pub use region::registrations_on_this_thread;
pub use shared_receives::SHARED_RECEIVES;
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
    /// Trying again helps soon.
    #[error("the memory is still being registered")]
    Registering,
    #[error("{0}")]
    Completion(Failure),
    #[error("cannot {action}: {source}")]
    Refused { action: &'static str, source: io::Error },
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
            Error::Registering => io::ErrorKind::WouldBlock,
            Error::Completion(failure) if failure.is_flush() => io::ErrorKind::ConnectionReset,
            Error::Completion(_) | Error::Failed(_) => io::ErrorKind::ConnectionAborted,
        };
        Self::new(kind, error)
    }
}

impl Error {
    fn would_block(&self) -> bool {
        matches!(self, Self::Refused { source, .. } if source.kind() == io::ErrorKind::WouldBlock)
    }
}
