//! The calls that move a file's data.

mod cluster;
mod direct;
mod io;
mod parallel;
pub(crate) mod plan;
pub(crate) mod ranges;
pub(crate) mod read;
mod read_ahead;
mod route;
pub(crate) mod write;
