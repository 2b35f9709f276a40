//! The wirefs doctor: says where a file system loses speed.
//!
//! [`examine`] measures each layer, with an [`Agent`] at the far end, and returns a [`Report`].
//! The verdict is a pure function of a report's measurements, so a saved one can be judged again.
//!
//! Modules import downwards only, in the order that `tests/layers.rs` lists.
//!
//! A part of wirefs with no stable interface: programs read the JSON of `wirefs doctor`.

mod agent;
mod compare;
mod exam;
mod gate;
mod host;
mod import;
mod render;
mod report;
mod saved;
mod scratch;
mod units;
mod verdict;
mod wire;

use std::io;
use std::path::PathBuf;

pub use agent::{AGENT_PORT, Agent, AgentSettings, self_test};
pub use exam::{Fleet, Plan, Progress, examine, watch};
pub use report::Report;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("interrupted")]
    Cancelled,
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    /// A saved report or an import is not what it should be.
    #[error("{}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("this file system refuses direct I/O")]
    NoDirectIo,
    /// A measurement could not be made.
    #[error("{0}")]
    Failed(String),
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { action: action.into(), cause }
    }
}

impl From<wirefs_bench::Error> for Error {
    fn from(error: wirefs_bench::Error) -> Self {
        match error {
            wirefs_bench::Error::Cancelled => Self::Cancelled,
            wirefs_bench::Error::Io { action, source } => Self::Io { action, cause: source },
            wirefs_bench::Error::DirectUnsupported(_) => Self::NoDirectIo,
            other => Self::Failed(other.to_string()),
        }
    }
}
