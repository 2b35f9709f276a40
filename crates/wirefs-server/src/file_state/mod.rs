//! Who has each file open, locked or delegated, whatever protocol they came by.
//!
//! The [`FileTable`] is given the time and makes no system call. It is sharded by a file's identity
//! on this host, so one file under two exports has one state. [`Mirrors`] shows its locks to the
//! kernel.

mod file;
mod holder;
mod lock_table;
mod mirror;
mod shards;
mod shares;
mod table;

pub(crate) use file::{Conflict, Delegation, File, Intent, LockWaiter};
pub(crate) use holder::{DelegationKind, Holder, LockOwner, Recall, Tally, Urgency};
pub(crate) use lock_table::{Lock, Range, gaps};
pub(crate) use mirror::{Mirror, Mirrors};
pub(crate) use shares::Share;
pub(crate) use table::FileTable;
