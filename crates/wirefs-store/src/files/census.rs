//! The inode numbers that the last complete search met, so that a tree of removed files costs one
//! search and not one each.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wirefs_sys::sync::SharedRwLock;

use crate::clock::now_ms;

/// 8 MiB. Numbers that share a bit cost a search, and no wrong answer.
const WORDS: usize = 1 << 20;
/// A census lasts this long, or ten times as long as it took.
const MIN_LIFETIME_MS: u64 = 5000;

struct Taken {
    bits: Box<[AtomicU64]>,
    began_ms: u64,
    /// 0 until it is complete.
    expires_ms: u64,
}

impl Taken {
    fn bit(&self, fileid: u64) -> (&AtomicU64, u64) {
        let folded = fileid ^ (fileid >> 26).wrapping_mul(0x9e37_79b9);
        (&self.bits[(folded / 64) as usize % WORDS], 1 << (folded % 64))
    }
}

#[derive(Default)]
pub(super) struct Census(SharedRwLock<Option<Taken>>);

impl Census {
    pub(super) fn begin(&self) {
        let bits = (0..WORDS).map(|_| AtomicU64::new(0)).collect();
        *self.0.write() = Some(Taken { bits, began_ms: now_ms(), expires_ms: 0 });
    }

    /// For each file that the search meets, and each that gets a handle from then on.
    pub(super) fn note(&self, fileid: u64) {
        if let Some(taken) = &*self.0.read() {
            let (word, bit) = taken.bit(fileid);
            word.fetch_or(bit, Relaxed);
        }
    }

    pub(super) fn end(&self, is_complete: bool) {
        let (mut census, now) = (self.0.write(), now_ms());
        match &mut *census {
            Some(taken) if is_complete => {
                taken.expires_ms = now + MIN_LIFETIME_MS.max(10 * (now - taken.began_ms));
            }
            _ => *census = None,
        }
    }

    pub(super) fn rules_out(&self, fileid: u64) -> bool {
        self.0.read().as_ref().is_some_and(|taken| {
            let (word, bit) = taken.bit(fileid);
            now_ms() < taken.expires_ms && word.load(Relaxed) & bit == 0
        })
    }
}
