//! Local files for the wirefs server: handles, credentials and the data path. Knows no NFS.
//!
//! Open a [`Store`], add [`Export`]s, give each thread a [`Cache`], and make calls on a
//! [`Context`]. Every call is synchronous. With [`Patience::Inline`] it either finishes without
//! waiting for a disk, or fails with [`Error::WouldBlock`] before it has changed anything.
//!
//! A part of wirefs with no stable interface: programs use `wirefs-client`.

mod attributes;
mod calls;
mod changes;
mod context;
mod error;
mod files;
mod identity;
mod open;
mod state;
mod store;

pub use rustix::io::Errno;
pub use wirefs_sys::Patience;

pub use attributes::{Attributes, Change, Kind, NewAttributes, SetTime, Time};
pub use calls::create::{CreateMode, Created, Linked, Special};
pub use calls::inspect::{Access, Limits, Space};
pub use calls::list::{Entry, Listed};
pub use calls::locks::{Conflict, LockFile, LockKind};
pub use calls::lookup::Found;
pub use calls::ranges::{Seek, Sought, Span};
pub use calls::read::{Read, Resident};
pub use calls::remove::Renamed;
pub use calls::write::{Committed, Stability, Written};
pub use calls::xattrs::XattrMode;
pub use context::{Context, Options};
pub use error::{Error, Result, SetupError};
pub use files::export::{Export, ExportId};
pub use files::handle::Handle;
pub use identity::Identity;
pub use open::cache::Cache;
pub use open::nodes::Hold;
pub use store::Store;
