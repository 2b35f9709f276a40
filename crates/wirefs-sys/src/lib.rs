//! Aligned buffer pools, counted locks and system calls.
//!
//! A part of wirefs with no stable interface: programs use `wirefs-client`.

// This crate and `wirefs-verbs` hold all of the project's unsafe code.
#![allow(unsafe_code)]

pub mod accounts;
pub mod buffer;
pub mod costs;
pub mod files;
pub mod gss;
pub mod ring;
pub mod signals;
pub mod sync;

/// Whether the calling thread may wait for a disk or a directory service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// On an event loop: finish at once, or give up before any side effect.
    Inline,
    /// On a worker.
    MayWait,
}
