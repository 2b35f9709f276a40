//! Which file is which: from a file to its handle, and from a handle back to the file.

pub(crate) mod catalog;
mod census;
pub(crate) mod coherence;
pub(crate) mod export;
pub(crate) mod handle;
pub(crate) mod identify;
pub(crate) mod name;
pub(crate) mod names;
pub(crate) mod nested;
pub(crate) mod proc;
pub(crate) mod reopen;
pub(crate) mod route;
mod search;
pub(crate) mod traits;
pub(crate) mod volume;
