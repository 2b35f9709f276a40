//! The wirefs NFS server.

pub mod config;
pub mod nfs4;
pub mod watch;
