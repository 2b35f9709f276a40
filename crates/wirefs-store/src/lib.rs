//! Local files for the wirefs server: handles, credentials and the data path. Knows no NFS.
//!
//! Open a [`Store`], add [`Export`]s, give each thread a [`Cache`], and make calls on a
//! [`Context`]. Every call is synchronous. With [`Patience::Inline`] it either finishes without
//! waiting for a disk, or fails with [`Error::WouldBlock`] before it has changed anything.
//!
//! Each layer uses only those below it:
//!
//! | Modules | Job |
//! |---|---|
//! | `api` | The list of calls |
//! | `calls`, `data` | One function for each call, on names and attributes or on data |
//! | `steps` | What calls share: opening, rights, and the part that changes something |
//! | `store`, `context` | What all threads share, and what one call is given |
//! | `open`, `listings`, `exclusive` | What is kept between calls |
//! | `files`, `streams` | Exports, volumes and handles; patterns of reading and writing |
//! | The rest | Values, credentials, clocks and the state folder |
//!
//! A part of wirefs with no stable interface: programs use `wirefs-client`.

mod acl;
mod alarm;
mod api;
mod attributes;
mod calls;
mod changes;
mod clock;
mod context;
mod data;
mod entries;
mod error;
mod exclusive;
mod files;
mod identity;
mod listings;
mod open;
mod rights;
mod state;
mod status;
mod steps;
mod store;
mod streams;

pub use rustix::io::Errno;
pub use wirefs_sys::Patience;

pub use acl::{AclEntry, AclTag};
pub use attributes::{Attributes, Change, FileId, Kind, NewAttributes, SetTime, Stability, Time};
pub use calls::acls::Acls;
pub use calls::create::{CreateMode, Created, Linked, Special};
pub use calls::inspect::Space;
pub use calls::list::{Entry, Listed};
pub use calls::locks::{Conflict, LockFile, LockKind};
pub use calls::lookup::Found;
pub use calls::remove::Renamed;
pub use calls::xattrs::XattrMode;
pub use context::{Context, Options};
pub use data::plan::{Asker, Plan, Started};
pub use data::ranges::{Seek, Sought, Span};
pub use data::read::{Read, Resident};
pub use data::write::{Committed, Written};
pub use error::{Error, Result, SetupError};
pub use files::coherence::{Coherence, Sharing, boot_id};
pub use files::export::Export;
pub use files::handle::{ExportId, Handle};
pub use files::volume::Limits;
pub use identity::Identity;
pub use open::leases::{Disturbance, Lease, LeaseKind, OwnChange};
pub use open::table::Hold;
pub use rights::Access;
pub use state::SharedState;
pub use store::{Cache, Store};
