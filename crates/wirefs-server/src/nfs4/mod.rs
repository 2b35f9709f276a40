//! NFSv4.1 and NFSv4.2.
//!
//! [`run`] takes a [`compound`] through its operations, which are in [`ops`]. They reach files
//! through [`caller`] and [`namespace`], and clients, opens, locks and delegations through
//! [`state`]. [`service`] does the disk work that the state calls for. In a cluster
//! there are two services: a metadata server, which leads for a [`term`], and a data server.

mod acl;
mod attributes;
mod caller;
mod client_list;
mod compound;
mod data_handle;
mod grace;
mod limits;
mod local;
mod namespace;
mod ops;
mod report;
mod run;
mod service;
mod state;
mod stop;
mod term;
#[cfg(test)]
mod tests;

pub(crate) use client_list::CLIENT_LIST_FILE;
pub(crate) use compound::Progress;
pub(crate) use grace::NLM_PREFIX;
pub(crate) use limits::{MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_LOCKS_PER_FILE};
pub(crate) use local::Local;
pub(crate) use report::{ClientReport, LockReport};
pub(crate) use run::serve;
pub(crate) use service::{Nfs4, Role, Settings};
