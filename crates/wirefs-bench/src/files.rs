//! The names and sizes of a stream's files.

use std::path::PathBuf;

use crate::folder::ENDLESS_BYTES;
use crate::scratch::Chosen;
use crate::workload::{Pattern, Workload};

/// The size of a stream's new files together, when the workload gives none.
const DEFAULT_SIZE_BYTES: u64 = 256 << 20;

impl Workload {
    /// As in fio, named files are all in the first folder.
    pub(crate) fn file_name(&self, stream: u64, file: u64) -> PathBuf {
        if let Some(name) = self.filenames.get(file as usize) {
            return self.directories[0].join(name);
        }
        let name = self.name_format.replace("$jobnum", &stream.to_string());
        let name = name.replace("$filenum", &file.to_string()).replace("$jobname", &self.name);
        self.directories[stream as usize % self.directories.len()].join(name)
    }

    /// How much of a file the stream covers, if the workload says.
    pub(crate) fn given_file_bytes(&self, stream: u64, file: u64) -> Option<u64> {
        let Some(range) = self.file_bytes.clone() else {
            return self.size_bytes.map(|size| size / self.file_count());
        };
        // Streams that share their files must agree on the sizes.
        let own = if self.filenames.is_empty() { stream } else { 0 };
        let bytes = fastrand::Rng::with_seed(own << 32 | file).u64(range.clone());
        Some((bytes - bytes % self.least_block_bytes()).max(*range.start()))
    }

    /// The same where it does not, for a stream that starts at `start`.
    pub(crate) fn found_file_bytes(&self, file: &Chosen, start: u64) -> u64 {
        let is_unsized = file.is_scratch && file.bytes == 0 || file.bytes == ENDLESS_BYTES;
        if self.fills_device && (is_unsized || self.pattern == Pattern::Write) {
            ENDLESS_BYTES
        } else if is_unsized {
            (DEFAULT_SIZE_BYTES / self.file_count()).max(self.block_bytes)
        } else {
            let share = u128::from(file.bytes) * u128::from(self.size_percent) / 100;
            (share as u64).min(file.bytes.saturating_sub(start))
        }
    }
}
