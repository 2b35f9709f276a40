//! How a call, or setting up, fails.

use std::fmt::Display;
use std::path::Path;

use rustix::io::Errno;

use crate::Kind;

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Only with [`Patience::Inline`](crate::Patience), before any side effect: call again on a
    /// worker.
    #[error("the call would wait")]
    WouldBlock,
    /// The file or its export is gone, or the handle was made with another state folder.
    #[error("stale file handle")]
    Stale,
    /// Not shaped like a handle of ours.
    #[error("not a wirefs file handle")]
    BadHandle,
    /// From the file system, or from a check of ours. Ours are `ROFS` (not writable), `INVAL` (an
    /// empty name), `ILSEQ` (`.`, `..`, or a name with `/` or NUL), `NAMETOOLONG`, `XDEV`, `FBIG`,
    /// `NOLCK` (too many locked files) and `CANCELED` (a guard that does not match).
    #[error(transparent)]
    Os(Errno),
    /// The call needs a folder, and the handle names a file of this kind.
    #[error("not a folder")]
    NotDirectory(Kind),
    /// The call needs a regular file, and the handle names a file of this kind.
    #[error("not a regular file")]
    NotRegular(Kind),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        if errno == Errno::STALE { Self::Stale } else { Self::Os(errno) }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A state folder or an export that cannot be used, said in one line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(String);

impl SetupError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn state(folder: &Path, cause: impl Display) -> Self {
        Self(format!(
            "cannot use the state folder {}: {cause}; choose another with --state",
            folder.display()
        ))
    }

    pub(crate) fn export(folder: &Path, cause: impl Display) -> Self {
        Self(format!(
            "cannot export {}: {cause}; name a folder that exists and that this user can reach",
            folder.display()
        ))
    }
}
