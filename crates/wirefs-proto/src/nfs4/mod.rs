//! NFSv4.1 (RFC 8881), NFSv4.2 (RFC 7862, 7863, 9754) and extended attributes (RFC 8276).
//!
//! A call is a [`CompoundCall`] and that many [`Operation`]s. A reply is a [`CompoundReply`] and
//! that many [`ResultHead`]s; each successful one is followed by the result that its
//! [`Operation`] names. READ and WRITE data follows its length word and is not part of any type
//! here, so that it can stay out of line.

#[macro_use]
mod forms;

mod attributes;
pub mod callback;
mod codes;
mod compound;
mod data;
mod names;
mod pnfs;
mod session;
mod state;
#[cfg(test)]
mod tests;

pub use attributes::*;
pub use codes::*;
pub use compound::*;
pub use data::*;
pub use forms::List;
pub use names::*;
pub use pnfs::*;
pub use session::*;
pub use state::*;

/// The RPC version of every minor version.
pub const VERSION: u32 = 4;
/// The only RPC procedure besides NULL.
pub const COMPOUND: u32 = 1;

pub const MAX_HANDLE_BYTES: usize = 128;
/// The longest name of a client, an open-owner or a lock-owner.
pub const MAX_OWNER_BYTES: usize = 1024;

pub type Verifier = [u8; 8];
pub type SessionId = [u8; 16];
