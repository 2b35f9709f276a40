//! The attributes of a file on either side of a copy, and changes to them.

use std::time::{SystemTime, UNIX_EPOCH};

use wirefs_client::{Changes, FileKind, Metadata};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Info {
    pub kind: FileKind,
    pub len: u64,
    pub used_bytes: u64,
    pub mode: u32,
    pub links: u32,
    /// The user and the group, unless a server gave names for them.
    pub owner: Option<(u32, u32)>,
    pub file_system_id: u64,
    pub file_id: u64,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub changed: SystemTime,
}

impl From<&Metadata> for Info {
    fn from(metadata: &Metadata) -> Self {
        Self {
            kind: metadata.kind,
            len: metadata.len,
            used_bytes: metadata.used_bytes,
            mode: metadata.mode,
            links: metadata.links,
            owner: (!metadata.has_named_owner).then_some((metadata.uid, metadata.gid)),
            file_system_id: metadata.file_system_id,
            file_id: metadata.file_id,
            accessed: metadata.accessed,
            modified: metadata.modified,
            changed: metadata.changed,
        }
    }
}

/// The steps, in nanoseconds, in which file systems keep times.
const TIME_STEPS: [u32; 5] = [1, 100, 1_000, 1_000_000, 1_000_000_000];

impl Info {
    pub fn is_dir(&self) -> bool {
        self.kind == FileKind::Dir
    }

    pub fn is_sparse(&self) -> bool {
        self.used_bytes < self.len
    }

    /// Tells it from the other files of its side.
    pub fn id(&self) -> (u64, u64) {
        (self.file_system_id, self.file_id)
    }

    /// Whether `copy` has this one's time of last change, as nearly as its file system can.
    pub fn has_time_of(&self, copy: &Self) -> bool {
        let since_epoch = |info: &Self| info.modified.duration_since(UNIX_EPOCH);
        let (Ok(wanted), Ok(found)) = (since_epoch(self), since_epoch(copy)) else {
            return self.modified == copy.modified;
        };
        let is_cut_to = |step: &u32| found.subsec_nanos() == wanted.subsec_nanos() / step * step;
        wanted.as_secs() == found.as_secs() && TIME_STEPS.iter().any(is_cut_to)
    }

    /// Whether the contents may have changed since `before`. Gaining or losing a name moves the
    /// ctime, and no byte.
    pub fn has_changed_since(&self, before: &Self) -> bool {
        (self.len, self.modified) != (before.len, before.modified)
            || self.changed != before.changed && self.links == before.links
    }
}

/// Attributes to set. The others stay.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Update {
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
    /// Of the last read, and of the last change.
    pub times: Option<(SystemTime, SystemTime)>,
}

impl Update {
    pub fn mode(mode: u32) -> Self {
        Self { mode: Some(mode), ..Self::default() }
    }

    pub fn times_of(info: &Info) -> Self {
        Self { times: Some((info.accessed, info.modified)), ..Self::default() }
    }

    /// Applies it through a server. Where the server refuses the mode, the times are still set.
    pub async fn send<F>(self, set: impl Fn(Changes) -> F) -> wirefs_client::Result<()>
    where
        F: Future<Output = wirefs_client::Result<()>>,
    {
        let outcome = set(self.changes()).await;
        if outcome.is_err() && self.mode.is_some() && self.times.is_some() {
            let _ = set(Self { mode: None, ..self }.changes()).await;
        }
        outcome
    }

    fn changes(self) -> Changes {
        let changes = self.mode.map_or(Changes::new(), |mode| Changes::new().mode(mode));
        let changes = self.owner.map_or(changes, |(uid, gid)| changes.uid(uid).gid(gid));
        self.times.map_or(changes, |(read, changed)| changes.accessed(read).modified(changed))
    }
}
