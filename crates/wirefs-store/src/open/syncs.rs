//! Making files stable, and owning up when that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rustix::io::Errno;
use wirefs_sys::sync::SharedMutex;

use crate::attributes::Stability;

/// The write verifier (RFC 8881 §18.32.3). When it moves, clients send their uncommitted data
/// again.
pub(crate) struct Verifier(AtomicU64);

impl Verifier {
    pub(crate) fn new(random: [u8; 8]) -> Self {
        Self(AtomicU64::new(u64::from_be_bytes(random)))
    }

    #[inline]
    pub(crate) fn get(&self) -> [u8; 8] {
        self.0.load(SeqCst).to_be_bytes()
    }

    pub(crate) fn change(&self) {
        self.0.fetch_add(1, SeqCst);
    }
}

/// One file's syncs. They run one at a time, since the kernel reports a write-back error to only
/// one caller per descriptor, and callers that wait behind a sync share the next.
pub(crate) struct Syncs {
    verifier: Arc<Verifier>,
    /// Whether data was written since the last sync began.
    dirty: AtomicBool,
    started: AtomicU64,
    failures: AtomicU64,
    finished: SharedMutex<Finished>,
}

struct Finished {
    /// The numbers of the last sync that covered data, and of the last that covered everything.
    data: u64,
    file: u64,
    last_error: Errno,
}

/// Taken before a change. The change is stable only if no sync has failed since, because that
/// failure may have been its own.
#[derive(Clone, Copy)]
pub(crate) struct Mark(u64);

impl Syncs {
    pub(crate) fn new(verifier: Arc<Verifier>) -> Self {
        Self {
            verifier,
            dirty: AtomicBool::new(false),
            started: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            finished: SharedMutex::new(Finished { data: 0, file: 0, last_error: Errno::IO }),
        }
    }

    #[inline]
    pub(crate) fn mark(&self) -> Mark {
        Mark(self.failures.load(SeqCst))
    }

    #[inline]
    pub(crate) fn set_dirty(&self) {
        if !self.dirty.load(SeqCst) {
            self.dirty.store(true, SeqCst);
        }
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.dirty.load(SeqCst)
    }

    pub(crate) fn has_run(&self) -> bool {
        self.started.load(SeqCst) > 0
    }

    /// Returns once a sync that began after this call did has ended.
    pub(super) fn run(
        &self,
        stability: Stability,
        since: Mark,
        sync: impl FnOnce() -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let too_early = self.started.load(SeqCst);
        let mut finished = self.finished.lock();
        let covered = if stability == Stability::File { finished.file } else { finished.data };
        if covered <= too_early {
            let number = self.started.fetch_add(1, SeqCst) + 1;
            self.dirty.store(false, SeqCst);
            if let Err(errno) = sync() {
                self.verifier.change();
                self.failures.fetch_add(1, SeqCst);
                finished.last_error = errno;
            } else {
                finished.data = number;
                if stability == Stability::File {
                    finished.file = number;
                }
            }
        }
        if self.failures.load(SeqCst) == since.0 { Ok(()) } else { Err(finished.last_error) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::thread;
    use std::time::Duration;

    use super::*;

    fn syncs() -> Syncs {
        Syncs::new(Arc::new(Verifier::new([0; 8])))
    }

    #[test]
    fn callers_that_wait_behind_a_sync_share_the_next() {
        let (syncs, count) = (&syncs(), &AtomicU64::new(0));
        let (began, has_begun) = channel();
        let sync = || {
            count.fetch_add(1, SeqCst);
            began.send(()).unwrap();
            thread::sleep(Duration::from_millis(200));
            Ok(())
        };
        thread::scope(|scope| {
            scope.spawn(|| syncs.run(Stability::File, syncs.mark(), sync).unwrap());
            has_begun.recv().unwrap();
            for _ in 0..16 {
                scope.spawn(|| syncs.run(Stability::File, syncs.mark(), sync).unwrap());
            }
        });
        // The first began too early to cover the others.
        assert!((2..8).contains(&count.load(SeqCst)), "{count:?}");
    }

    #[test]
    fn a_failure_moves_the_verifier_and_fails_every_change_made_before_it() {
        let syncs = syncs();
        let (verifier, before_writing) = (syncs.verifier.get(), syncs.mark());
        let failed = syncs.run(Stability::File, syncs.mark(), || Err(Errno::NOSPC));
        assert_eq!(failed, Err(Errno::NOSPC));
        assert_ne!(syncs.verifier.get(), verifier);
        assert_eq!(syncs.run(Stability::Data, before_writing, || Ok(())), Err(Errno::NOSPC));
        assert_eq!(syncs.run(Stability::Data, syncs.mark(), || Ok(())), Ok(()));
    }
}
