//! The wirefs NFS server.
//!
//! A part of wirefs with no stable interface: programs run `wirefs serve`.

mod access;
pub mod config;
mod mount;
mod nfs3;
mod nfs4;
mod payload;
mod request;
mod rpcbind;
mod server;
mod service;
pub mod watch;
