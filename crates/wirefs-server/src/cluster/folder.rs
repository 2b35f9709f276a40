//! The cluster's folder.
//!
//! | Path | Holds |
//! |---|---|
//! | `server/` | The state folder of the one server that clients see, with the key of its handles |
//! | `members/ID/` | `lock`, `heartbeat` and `offer` |
//! | `terms/N/` | `lock`, `roster`, the list of clients, and `begun` once that list is in force |
//! | `drafts/` | Folders that are being made |
//!
//! A member writes only into folders that it has made, and holds their locks while it lives. So
//! one that wakes from a pause can spoil nothing.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::FlockType;
use serde::Serialize;
use serde::de::DeserializeOwned;
use wirefs_sys::files::{RangeLock, find_conflicting_lock, set_lock};

use super::offer::Offer;
use super::records::{Heartbeat, MemberId, Roster};

/// GPFS keeps `flock` to one host, and makes only byte-range locks known to all.
const LOCK: RangeLock = RangeLock { kind: FlockType::WriteLock, offset: 0, length: 0 };

pub fn server_state(cluster: &Path) -> PathBuf {
    cluster.join("server")
}

pub struct ClusterFolder {
    root: PathBuf,
    member: MemberId,
}

/// A member's or a term's folder.
pub struct Subfolder(pub PathBuf);

/// One that this member has made.
pub struct Owned {
    pub folder: Subfolder,
    _lock: File,
}

impl ClusterFolder {
    pub fn open(root: &Path, member: MemberId) -> io::Result<Self> {
        for part in ["members", "terms", "drafts"] {
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(part))?;
        }
        Ok(Self { root: root.canonicalize()?, member })
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    pub fn member(&self, id: MemberId) -> Subfolder {
        Subfolder(self.root.join(format!("members/{id}")))
    }

    pub fn term(&self, term: u32) -> Subfolder {
        Subfolder(self.root.join(format!("terms/{term}")))
    }

    pub fn members(&self) -> io::Result<Vec<MemberId>> {
        numbers_in(&self.root.join("members"))
    }

    /// The latest comes last.
    pub fn terms(&self) -> io::Result<Vec<u32>> {
        numbers_in(&self.root.join("terms"))
    }

    /// Makes `wanted` in one step, locked and filled. `None` if another member has made it.
    pub fn claim(
        &self,
        wanted: Subfolder,
        fill: impl FnOnce(&Subfolder) -> io::Result<()>,
    ) -> io::Result<Option<Owned>> {
        let draft = Subfolder(self.root.join(format!("drafts/{}", self.member)));
        draft.remove()?;
        DirBuilder::new().mode(0o700).create(&draft.0)?;
        let lock = create(&draft.0.join("lock"))?;
        set_lock(lock.as_fd(), LOCK).map_err(|errno| {
            io::Error::other(format!("it takes no locks ({errno}); Lustre needs `-o flock`"))
        })?;
        fill(&draft)?;
        match fs::rename(&draft.0, &wanted.0) {
            Ok(()) => Ok(Some(Owned { folder: wanted, _lock: lock })),
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists
                ) =>
            {
                draft.remove().map(|()| None)
            }
            Err(error) => Err(error),
        }
    }
}

impl Subfolder {
    /// Whether its maker still holds it.
    pub fn is_locked(&self) -> io::Result<bool> {
        let Some(lock) = present(File::open(self.0.join("lock")))? else { return Ok(false) };
        Ok(find_conflicting_lock(lock.as_fd(), LOCK)?.is_some())
    }

    pub fn remove(&self) -> io::Result<()> {
        present(fs::remove_dir_all(&self.0)).map(drop)
    }

    pub fn heartbeat(&self) -> io::Result<Heartbeat> {
        self.read("heartbeat")
    }

    pub fn offer(&self) -> io::Result<Offer> {
        self.read("offer")
    }

    pub fn roster(&self) -> io::Result<Roster> {
        self.read("roster")
    }

    pub fn set_heartbeat(&self, heartbeat: &Heartbeat) -> io::Result<()> {
        self.write("heartbeat", heartbeat)
    }

    pub fn set_offer(&self, offer: &Offer) -> io::Result<()> {
        self.write("offer", offer)
    }

    pub fn set_roster(&self, roster: &Roster) -> io::Result<()> {
        self.write("roster", roster)
    }

    pub fn has_begun(&self) -> io::Result<bool> {
        fs::exists(self.0.join("begun"))
    }

    /// Unlike the rest, this must outlast a power cut.
    pub fn set_begun(&self) -> io::Result<()> {
        create(&self.0.join("begun"))?.sync_all()?;
        self.0.ancestors().take(3).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    /// Nothing here is synced, so what a crash has left unreadable is as if it were empty.
    fn read<T: DeserializeOwned + Default>(&self, name: &str) -> io::Result<T> {
        let stored = present(fs::read(self.0.join(name)))?.unwrap_or_default();
        Ok(serde_json::from_slice(&stored).unwrap_or_default())
    }

    fn write(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.0.join("new");
        create(&draft)?.write_all(&serde_json::to_vec(value)?)?;
        fs::rename(draft, self.0.join(name))
    }
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn numbers_in<T: std::str::FromStr + Ord>(folder: &Path) -> io::Result<Vec<T>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(folder)? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
