//! The files that are open: one shared table, and each thread's view of it.

pub(crate) mod closer;
pub(crate) mod descriptor;
pub(crate) mod file;
pub(crate) mod folder_watch;
pub(crate) mod leases;
pub(crate) mod permit;
pub(crate) mod syncs;
pub(crate) mod table;
pub(crate) mod thread_files;
