//! What belongs to one process. A forked child has none of its parent's threads, and shares its
//! sockets, so it touches nothing that it inherits and starts afresh.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use wirefs_client::{Host, Url};

/// The most threads, and by default the most connections to a server.
const MOST_THREADS: usize = 4;
/// How many parts of large reads are in flight at once. Each holds up to 1 MiB.
const READS_IN_FLIGHT: usize = 16;
/// How long an ending process waits to end its sessions.
const FAREWELL_LIMIT: Duration = Duration::from_secs(2);

pub struct Process {
    id: u32,
    pub runtime: Runtime,
    pub reads: Semaphore,
    hosts: Mutex<Vec<(Url, Arc<Host>)>>,
}

/// Locked only under the GIL, which `os.fork` holds too, so no child finds it locked.
static CURRENT: Mutex<Option<&'static Process>> = Mutex::new(None);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS)
}

impl Process {
    pub fn current(_: Python<'_>) -> PyResult<&'static Self> {
        let mut current = lock(&CURRENT);
        if let Some(process) = current.filter(|process| process.is_current()) {
            return Ok(process);
        }
        let mut builder = Builder::new_multi_thread();
        let runtime =
            builder.worker_threads(threads()).thread_name("wirefs").enable_all().build()?;
        let (id, reads) = (std::process::id(), Semaphore::new(READS_IN_FLIGHT));
        Ok(current.insert(Box::leak(Box::new(Self {
            id,
            runtime,
            reads,
            hosts: Mutex::default(),
        }))))
    }

    fn is_current(&self) -> bool {
        self.id == std::process::id()
    }

    /// Everything with the same options shares one session.
    pub fn host(&self, url: &Url) -> Arc<Host> {
        let mut hosts = lock(&self.hosts);
        if let Some((_, host)) = hosts.iter().find(|(known, _)| known == url) {
            return host.clone();
        }
        let mut complete = url.clone();
        complete.nconnect.get_or_insert(threads());
        let host = Arc::new(Host::new(complete));
        hosts.push((url.clone(), host.clone()));
        host
    }
}

/// Ends every session of this process, so that no server waits for it after a restart.
#[pyfunction]
pub fn disconnect_all() {
    let Some(process) = lock(&CURRENT).filter(|process| process.is_current()) else { return };
    let hosts = lock(&process.hosts).clone();
    let farewells = futures_util::future::join_all(hosts.iter().map(|(_, host)| host.disconnect()));
    let _ =
        process.runtime.block_on(async { tokio::time::timeout(FAREWELL_LIMIT, farewells).await });
}

/// Later than `atexit`, since the interpreter still closes files after that.
#[allow(unsafe_code)]
pub fn disconnect_at_exit() {
    extern "C" fn at_exit() {
        disconnect_all();
    }
    // SAFETY: the function uses nothing of Python, and an extension is never unloaded.
    unsafe { pyo3::ffi::Py_AtExit(Some(at_exit)) };
}

/// A value that only the process that made it may use or drop.
pub struct Owned<T> {
    pub process: &'static Process,
    value: Option<T>,
}

impl<T> Owned<T> {
    pub fn new(process: &'static Process, value: T) -> Self {
        Self { process, value: Some(value) }
    }

    pub fn get(&self) -> PyResult<&T> {
        let inherited =
            || pyo3::exceptions::PyRuntimeError::new_err("it belongs to the parent process");
        self.value.as_ref().filter(|_| self.process.is_current()).ok_or_else(inherited)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // A file that is dropped closes itself on the runtime.
            let _context = self.process.runtime.enter();
            self.value = None;
        } else {
            std::mem::forget(self.value.take());
        }
    }
}
