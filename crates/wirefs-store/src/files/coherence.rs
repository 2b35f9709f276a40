//! What other servers can do with the files that this one exports.

use std::sync::LazyLock;

use super::export::Export;
use super::handle::Handle;
use super::traits::ProofSource;
use crate::error::Result;

/// Tells this run of this kernel from all others.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| {
        let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        // Without it, no other process counts as being on this kernel.
        id.map_or_else(|_| format!("{:?}", std::time::Instant::now()), |id| id.trim().to_owned())
    });
    &ID
}

#[derive(Clone, Debug, Default)]
pub struct Coherence {
    pub file_system: &'static str,
    /// Equal for two servers only if each sees the other's changes in the folder at once.
    pub domain: String,
}

/// How several servers may serve one file's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Others cannot find the file by its handle, or are not known to have its file system.
    None,
    /// All may read it, but its writes are quicker from one.
    OneWriter,
    Full,
}

impl Export {
    /// Touches no disk.
    pub fn coherence(&self) -> Coherence {
        let Ok(own) = self.own_volume() else { return Coherence::default() };
        let (file_system, inode) = (own.traits.name(), own.root_fileid);
        let domain = if own.traits.is_cluster {
            format!("{file_system} {inode}")
        } else {
            format!("{} {} {inode}", boot_id(), own.mount.device)
        };
        Coherence { file_system, domain }
    }

    /// Touches no disk.
    pub fn sharing(&self, file: &Handle) -> Result<Sharing> {
        let traits = self.own_volume()?.traits;
        Ok(if file.volume() != 0 || traits.proofs == ProofSource::OurTable {
            Sharing::None
        } else if traits.prefers_one_writer() {
            Sharing::OneWriter
        } else {
            Sharing::Full
        })
    }
}
