//! How a call, or setting up, fails.

use std::fmt::Display;
use std::path::Path;

use rustix::io::Errno;
use wirefs_sys::Patience;

use crate::attributes::Kind;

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
    /// The file may well exist, but cannot be reached now: the client should wait and ask again.
    #[error("not available now")]
    Unavailable,
    /// The file's ctime is not the one that the caller expects (RFC 1813 §3.3.2).
    #[error("the file has changed")]
    NotSync,
    /// A handle of the kernel's server or of NFS-Ganesha, which a client has kept.
    #[error("a file handle of another server")]
    ForeignHandle,
    /// Not shaped like a handle of ours.
    #[error("not a wirefs file handle")]
    BadHandle,
    /// From the file system, or from a check of ours. Ours are `ROFS` (not writable), `INVAL` (an
    /// empty name), `ILSEQ` (`.`, `..`, or a name with `/` or NUL), `NAMETOOLONG`, `XDEV`, `FBIG`
    /// and `NOLCK` (too many locked files).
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

/// The result of a step that never gives up, and so may follow a side effect.
pub(crate) type OsResult<T> = Result<T, Errno>;

/// Gives up if the call is on an event loop and its next step `would_wait`.
#[inline]
pub(crate) fn leave_loop_if(patience: Patience, would_wait: bool) -> Result<()> {
    if would_wait && patience == Patience::Inline { Err(Error::WouldBlock) } else { Ok(()) }
}

/// A state folder or an export that cannot be used, said in one line.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct SetupError {
    message: String,
    is_lasting: bool,
}

impl SetupError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_lasting: true }
    }

    /// False if descriptors or memory were short, or a disk failed to answer.
    pub fn is_lasting(&self) -> bool {
        self.is_lasting
    }

    pub(crate) fn state(folder: &Path, cause: impl Display) -> Self {
        Self::new(format!(
            "cannot use the state folder {}: {cause}; choose another with --state",
            folder.display()
        ))
    }

    pub(crate) fn export(folder: &Path, cause: &std::io::Error) -> Self {
        let is_lasting = matches!(
            Errno::from_io_error(cause),
            Some(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP | Errno::NAMETOOLONG)
        );
        let remedy = if is_lasting {
            "; name a folder that exists and that this user can reach"
        } else {
            ""
        };
        Self { message: format!("cannot export {}: {cause}{remedy}", folder.display()), is_lasting }
    }
}
