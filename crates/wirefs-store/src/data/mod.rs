//! The calls that move a file's data.

mod direct;
mod io;
mod parallel;
pub(crate) mod ranges;
pub(crate) mod read;
mod read_ahead;
pub(crate) mod write;
