//! Copies, lists, makes and removes files on NFS servers, for `wirefs cp` and its kin.
//!
//! A part of wirefs with no stable interface: programs use `wirefs-client`.

#![forbid(unsafe_code)]

mod contents;
mod copy;
mod file;
mod folder;
mod job;
mod local;
mod location;
mod manage;
mod tree;

pub use copy::{check_usage, copy};
pub use job::{Job, Options, Progress};
pub use location::{Failure, Location, printable};
pub use manage::{Listed, list, make_folder, remove};
