//! A file's attributes, as the dictionary that fsspec expects.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use pyo3::prelude::*;
use wirefs_client::{Client, FileKind, Metadata};

/// The keys are those of fsspec's local file system.
#[derive(IntoPyObject)]
pub struct Info {
    name: OsString,
    size: u64,
    #[pyo3(item("type"))]
    kind: &'static str,
    islink: bool,
    mode: u32,
    uid: u32,
    gid: u32,
    mtime: f64,
    /// The last change of its attributes, since NFS need not know when it was made.
    created: f64,
    dev: u64,
    ino: u64,
    nlink: u32,
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH)
        .map_or_else(|it| -it.duration().as_secs_f64(), |it| it.as_secs_f64())
}

impl Info {
    pub fn new(path: PathBuf, metadata: &Metadata) -> Self {
        let (kind, type_bits) = match metadata.kind {
            FileKind::File => ("file", 0o100_000),
            FileKind::Dir => ("directory", 0o040_000),
            FileKind::Symlink => ("link", 0o120_000),
            _ => ("other", 0),
        };
        Self {
            name: path.into(),
            size: metadata.len,
            kind,
            islink: metadata.kind == FileKind::Symlink,
            mode: type_bits | metadata.mode,
            uid: metadata.uid,
            gid: metadata.gid,
            mtime: seconds(metadata.modified),
            created: seconds(metadata.changed),
            dev: metadata.file_system_id,
            ino: metadata.file_id,
            nlink: metadata.links,
        }
    }

    /// For a link, at `name` from `client`, what it points to. One that leads nowhere stays a link.
    pub async fn followed(self, client: &Client, name: &Path) -> wirefs_client::Result<Self> {
        if !self.islink {
            return Ok(self);
        }
        match client.metadata(name).await {
            Ok(target) => Ok(Self { islink: true, ..Self::new(self.name.into(), &target) }),
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => Err(error),
            Err(_) => Ok(self),
        }
    }
}
