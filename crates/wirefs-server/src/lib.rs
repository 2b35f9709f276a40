//! The wirefs NFS server.
//!
//! A part of wirefs with no stable interface: programs run `wirefs serve`.
//!
//! ```
//! use wirefs_server::{Config, Server};
//!
//! let (state, folder) = (tempfile::tempdir()?, tempfile::tempdir()?);
//! let mut config = Config::new(state.path());
//! config.folders.push(folder.path().into());
//! config.options = "rw,insecure".parse()?;
//! (config.listen, config.port, config.rdma_port) = (vec![[127, 0, 0, 1].into()], 0, None);
//!
//! let server = Server::start(config)?;
//! std::net::TcpStream::connect(("127.0.0.1", server.port()))?;
//! drop(server);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod access;
mod access_bits;
mod chores;
mod cluster;
pub mod config;
mod durable;
mod file_state;
mod kerberos;
mod mount;
mod nfs3;
mod nfs4;
mod nlm;
mod patient;
mod payload;
mod recalls;
mod request;
mod rpc_call;
mod rpcbind;
mod server;
mod service;
mod status;
mod throttle;
pub mod watch;

pub use config::Config;
pub use server::{Reloaded, Server, StartError};
