//! Where a load goes.

use std::convert::Infallible;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A folder, in which workloads make their own files, or one existing file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A path on this host, on any file system or mount.
    Local(PathBuf),
    /// An `nfs://` URL, loaded through the wirefs client.
    Remote(String),
}

impl From<PathBuf> for Target {
    fn from(path: PathBuf) -> Self {
        match path.to_str() {
            Some(text) if text.contains("://") => Self::Remote(text.to_owned()),
            _ => Self::Local(path),
        }
    }
}

impl From<&Path> for Target {
    fn from(path: &Path) -> Self {
        path.to_owned().into()
    }
}

impl FromStr for Target {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Path::new(text).into())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(formatter),
            Self::Remote(url) => url.fmt(formatter),
        }
    }
}
