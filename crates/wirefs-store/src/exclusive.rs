//! Where an exclusive create keeps its verifier (RFC 8881 §18.16.3).
//!
//! A digest goes into the nanoseconds of the new file's atime, which is stable with the file and
//! leaves no wrong time for the client to mend. Memory has the whole verifier of recent files, so the
//! digest's 30 bits decide only after a restart. Where times are coarse, the verifier takes the
//! place of atime and mtime until the client sets them.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use wirefs_sys::sync::SharedMutex;

use crate::attributes::{Attributes, Kind, Time};
use crate::files::handle::Handle;
use crate::state::{Key, Purpose};

const SLOTS: usize = 16_384;

type CreateVerifier = [u8; 8];

pub(crate) struct CreateVerifiers {
    key: Key,
    /// By a hash of the file's handle, which comes first.
    recent: Box<[SharedMutex<(u64, CreateVerifier)>]>,
}

impl CreateVerifiers {
    pub(crate) fn new(key: Key) -> Self {
        Self { key, recent: (0..SLOTS).map(|_| SharedMutex::default()).collect() }
    }

    /// Never 0, which is what a coarse file system makes of it.
    fn digest(&self, verifier: CreateVerifier) -> u32 {
        1 + (self.key.hash(Purpose::CreateVerifier, 0, &verifier) % 999_999_999) as u32
    }

    /// Less than a second before `now`.
    pub(crate) fn atime(&self, verifier: CreateVerifier, now: Time) -> Time {
        let nanoseconds = self.digest(verifier);
        Time { seconds: now.seconds - i64::from(nanoseconds > now.nanoseconds), nanoseconds }
    }

    pub(crate) fn is_in_atime(&self, verifier: CreateVerifier, file: &Attributes) -> bool {
        file.accessed.nanoseconds == self.digest(verifier)
    }

    fn slot(&self, file: &Handle) -> (&SharedMutex<(u64, CreateVerifier)>, u64) {
        let hash = FxBuildHasher.hash_one(file);
        (&self.recent[hash as usize % SLOTS], hash)
    }

    pub(crate) fn remember(&self, file: &Handle, verifier: CreateVerifier) {
        let (slot, hash) = self.slot(file);
        *slot.lock() = (hash, verifier);
    }

    /// Whether a file that exists was made by an earlier try of the same call.
    pub(crate) fn made(
        &self,
        verifier: CreateVerifier,
        handle: &Handle,
        file: &Attributes,
    ) -> bool {
        let (slot, hash) = self.slot(handle);
        let (known, its_verifier) = *slot.lock();
        (file.kind, file.size) == (Kind::Regular, 0)
            && (known != hash || its_verifier == verifier)
            && (self.is_in_atime(verifier, file)
                || [file.accessed, file.modified] == as_times(verifier))
    }
}

/// Without the top bits, which some file systems would not keep.
pub(crate) fn as_times(verifier: CreateVerifier) -> [Time; 2] {
    let both = u64::from_be_bytes(verifier);
    [both >> 32, both].map(|half| Time { seconds: (half & 0x7fff_ffff) as i64, nanoseconds: 0 })
}
