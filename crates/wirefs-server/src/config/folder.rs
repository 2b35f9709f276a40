//! One exported path, and whether its disk can serve it now.

use std::fmt;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

use super::entries::Entries;
use super::problem::{Origin, Problem, Severity};
use super::text::escaped;
use crate::patient::look_at;

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    /// Where clients see it.
    pub path: PathBuf,
    /// Where it is, which differs under nfs.conf's `rootdir`.
    pub real_path: PathBuf,
    /// In order of precedence. A refused entry stays, so that its clients match no wider one.
    pub entries: Arc<Entries>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Readiness {
    Ready {
        device: u64,
    },
    /// Nothing is mounted on the path that a `mountpoint` option names.
    Unmounted(PathBuf),
    Unusable(String),
    /// Its disk has failed or has not answered, which may pass.
    Unknown(String),
}

impl Folder {
    /// A folder that the user typed must be served; one in a file must not stop the others.
    pub(crate) fn not_served(&self, message: impl fmt::Display) -> Problem {
        let origin = &self.entries[0].origin;
        origin.problem(
            if *origin == Origin::CommandLine { Severity::Fatal } else { Severity::Error },
            message,
        )
    }

    pub(crate) fn not_answering(&self, cause: impl fmt::Display) -> Problem {
        let path = escaped(&self.real_path);
        self.entries[0]
            .origin
            .warning(format!("cannot look at {path} now: {cause}; its clients wait"))
    }

    pub(crate) fn problem(&self, readiness: &Readiness) -> Option<Problem> {
        let path = escaped(&self.real_path);
        Some(match readiness {
            Readiness::Ready { .. } => return None,
            Readiness::Unmounted(mount) => self.entries[0].origin.warning(format!(
                "{path} is not served until a file system is mounted on {}",
                escaped(mount)
            )),
            Readiness::Unusable(cause) => self.not_served(format!("cannot serve {path}: {cause}")),
            Readiness::Unknown(cause) => self.not_answering(cause),
        })
    }

    pub(crate) fn awaits_mounts(&self) -> bool {
        self.entries.iter().any(|entry| entry.options.mountpoint.is_some())
    }

    /// May hang with the disk.
    pub(crate) fn readiness(&self) -> Readiness {
        let named = self.entries.iter().filter_map(|entry| entry.options.mountpoint.as_deref());
        let mut mounts =
            named.map(|path| if path.as_os_str().is_empty() { &self.real_path } else { path });
        if let Some(awaited) = mounts.find(|path| !is_mount_point(path)) {
            return Readiness::Unmounted(awaited.to_owned());
        }
        match self.real_path.metadata() {
            Ok(metadata) if metadata.is_dir() => Readiness::Ready { device: metadata.dev() },
            Ok(_) => {
                Readiness::Unusable("it is not a folder; name the folder that holds it".into())
            }
            Err(error) => match error.kind() {
                ErrorKind::NotFound => Readiness::Unusable(
                    "there is no such folder; create it, or correct the path".into(),
                ),
                ErrorKind::PermissionDenied
                | ErrorKind::NotADirectory
                | ErrorKind::InvalidFilename => Readiness::Unusable(error.to_string()),
                _ => Readiness::Unknown(error.to_string()),
            },
        }
    }
}

pub(crate) const NO_ANSWER: &str = "its file system does not answer";

pub(super) fn readiness_of(folders: &[Folder]) -> Vec<Readiness> {
    let jobs = folders.iter().map(|folder| (folder.real_path.clone(), folder.clone())).collect();
    let answers = look_at(jobs, |_, folder: Folder| folder.readiness()).into_iter();
    answers.map(|answer| answer.unwrap_or_else(|| Readiness::Unknown(NO_ANSWER.into()))).collect()
}

fn is_mount_point(path: &Path) -> bool {
    let Ok(status) = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty()) else {
        // A mount that fails is still one.
        return path.try_exists().is_err_and(|error| error.kind() != ErrorKind::PermissionDenied);
    };
    // A subvolume is no mount, but mountd counts any change of device as one.
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        || device(&path.join("..")).is_some_and(|parent| Some(parent) != device(path))
}
