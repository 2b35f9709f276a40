//! The serving side: an event loop per core, each with its own connections, buffers and workers.
//!
//! A [`Service`] is synchronous. It gets each call on the loop first, where it may not wait. A call
//! that would is suspended, and runs again when what it waits for has come, or on a worker.

mod admission;
mod buffers;
mod counters;
mod disk;
mod dispatch;
mod event_loop;
mod job;
mod mailbox;
mod numa;
mod pipes;
mod reply;
mod service;
mod shares;
mod signal;
mod start;
mod workers;

pub(crate) use admission::{Admission, Arrival};
pub use counters::{Counter, LoopCounters};
pub(crate) use dispatch::{Dispatcher, Message, Served};
pub(crate) use event_loop::EventLoop;
pub use mailbox::{BackChannel, Peer};
pub(crate) use mailbox::{Outlet, Sent};
pub(crate) use pipes::Pipe;
pub(crate) use reply::{Attachment, Payload};
pub use reply::{Pages, Placement, Reply};
pub use service::{Call, Service, Step, Wait};
pub use signal::Signal;
pub(crate) use start::Loops;
pub use start::{Server, Settings};

pub use crate::tcp::bind_tcp;
