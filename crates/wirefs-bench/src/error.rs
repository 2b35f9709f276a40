//! Why a run failed.

use std::io;
use std::path::PathBuf;

/// Why a workload did not run to its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// [`Cancel`](crate::Cancel) was set.
    #[error("interrupted")]
    Cancelled,
    /// The workload, or the job that describes it, cannot be run as written.
    #[error("{0}")]
    Invalid(String),
    /// An option on the command line is wrong.
    #[error("{0}")]
    Usage(String),
    /// The file system has no direct I/O; a buffered run would work.
    #[error("{}: this file system refuses direct I/O; use direct=0", .0.display())]
    DirectUnsupported(PathBuf),
    /// The file system, the server or the kernel failed an operation.
    #[error("cannot {action}")]
    Io {
        /// What was attempted, and on what.
        action: String,
        /// The cause.
        source: io::Error,
    },
}

impl Error {
    /// The message with its cause.
    pub(crate) fn causes(&self) -> String {
        match self {
            Self::Io { source, .. } => format!("{self}: {source}"),
            _ => self.to_string(),
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

pub(crate) trait Context<T> {
    /// Names the attempt: `action` completes the words "cannot ...".
    fn doing(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|source| Error::Io { action: action(), source: source.into() })
    }
}
