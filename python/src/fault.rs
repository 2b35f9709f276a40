//! Errors on their way to becoming an `OSError`.

use std::path::Path;

use pyo3::PyErr;
use pyo3::exceptions::PyOSError;
use rustix::io::Errno;

#[derive(Clone)]
pub struct Fault {
    errno: i32,
    message: String,
}

pub type Result<T> = std::result::Result<T, Fault>;

impl Fault {
    pub fn abandoned() -> Self {
        Self { errno: Errno::CANCELED.raw_os_error(), message: "the call was abandoned".into() }
    }

    /// Python picks the subclass by the number.
    pub fn at(self, path: &Path) -> PyErr {
        PyOSError::new_err((self.errno, self.message, path.as_os_str().to_owned()))
    }
}

impl From<wirefs_client::Error> for Fault {
    fn from(error: wirefs_client::Error) -> Self {
        Self { errno: error.errno(), message: error.to_string() }
    }
}

impl From<tokio::task::JoinError> for Fault {
    fn from(error: tokio::task::JoinError) -> Self {
        Self { errno: Errno::IO.raw_os_error(), message: error.to_string() }
    }
}
