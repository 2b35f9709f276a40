//! Stopping a run early.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use tokio::signal::unix::{SignalKind, signal};

/// Supervisors signal a process and then its group, which must count as one request.
const REPEAT_GRACE: Duration = Duration::from_secs(1);

/// Stops a run from any thread. Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// A flag that is set by every signal that would end the process, so that scratch files can be
    /// removed first.
    ///
    /// A later signal ends the process at once, which is the way out of a hung mount.
    pub fn on_signals() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        wirefs_sys::signals::survive_file_size_limit();
        let mut signals = {
            let _context = runtime.enter();
            let numbers = wirefs_sys::signals::ending().into_iter();
            numbers.map(|it| signal(SignalKind::from_raw(it))).collect::<io::Result<Vec<_>>>()?
        };
        let cancel = Self::default();
        let flag = cancel.clone();
        thread::Builder::new().name("signals".into()).spawn(move || {
            let mut wait = || {
                let arrivals = signals.iter_mut().map(|signal| Box::pin(signal.recv()));
                runtime.block_on(futures_util::future::select_all(arrivals));
            };
            wait();
            flag.cancel();
            let first = Instant::now();
            wait();
            while first.elapsed() < REPEAT_GRACE {
                wait();
            }
            process::exit(1);
        })?;
        Ok(cancel)
    }

    /// Asks the run to stop. Operations in flight finish first.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) was called, or a signal came.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
