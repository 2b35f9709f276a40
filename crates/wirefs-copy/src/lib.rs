//! Copies, syncs, moves, lists and removes files on NFS servers, for `wirefs cp` and its kin.
//!
//! A part of wirefs with no stable interface: programs use `wirefs-client`.

#![forbid(unsafe_code)]

mod attributes;
mod contents;
mod copy;
mod ends;
mod entry;
mod failure;
mod file;
mod glob;
mod info;
mod job;
mod list;
mod local;
mod location;
mod manage;
mod moving;
mod servers;
mod sync;
mod temporary;
mod tree;

pub use copy::{check_usage, copy};
pub use failure::{Failure, printable};
pub use glob::expand;
pub use job::{Job, Keep, Options, Progress};
pub use list::{Folder, Listed, Usage, look_at};
pub use location::Location;
pub use manage::{make_folder, remove};
pub use moving::move_to;
pub use sync::{Action, Compare, Filter, Plan, sync};
