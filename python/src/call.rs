//! A call in progress, which a thread can wait for, or an event loop be told of.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use tokio::task::AbortHandle;

use crate::buffer::Loan;
use crate::fault::Result;
use crate::process::{Owned, Process, lock};

/// Makes the call's result a Python object, on the thread that takes it.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[derive(Default)]
struct State {
    is_done: bool,
    outcome: Option<Outcome>,
    listener: Option<(Arc<Rung>, u64)>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    done: Condvar,
}

/// Ends the call even if its task is aborted, or panics.
struct Finisher(Arc<Shared>);

impl Drop for Finisher {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.is_done = true;
        let listener = state.listener.take();
        drop(state);
        self.0.done.notify_all();
        if let Some((bell, token)) = listener {
            bell.ring(token);
        }
    }
}

struct Started {
    shared: Arc<Shared>,
    task: AbortHandle,
    loans: Mutex<Vec<Loan>>,
}

/// It runs from when it is made. Dropping it lets it run on, without the memory that it was lent.
#[pyclass(frozen, module = "wirefs._native")]
pub struct Call(Owned<Started>);

impl Call {
    /// A failure of `work` is raised with `path`.
    pub fn start<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        process: &'static Process,
        path: PathBuf,
        loans: Vec<Loan>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::default());
        let finisher = Finisher(shared.clone());
        let task = process.runtime.spawn(async move {
            let (finisher, result) = (finisher, work.await);
            let outcome: Outcome =
                Box::new(move |py| result.map_err(|it| it.at(&path))?.into_py_any(py));
            lock(&finisher.0.state).outcome = Some(outcome);
        });
        Self(Owned::new(
            process,
            Started { shared, task: task.abort_handle(), loans: loans.into() },
        ))
    }
}

#[pymethods]
impl Call {
    /// Waits without the GIL, and returns whether the call is done.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let Shared { state, done } = &*self.0.get()?.shared;
        let wait = || {
            let limit = Duration::from_secs_f64(seconds);
            let waited = done.wait_timeout_while(lock(state), limit, |state| !state.is_done);
            waited.unwrap_or_else(PoisonError::into_inner).0.is_done
        };
        let is_done = lock(state).is_done;
        Ok(is_done || py.detach(wait))
    }

    /// Rings `bell` with `token` when the call is done.
    fn notify(&self, bell: &Bell, token: u64) -> PyResult<()> {
        let mut state = lock(&self.0.get()?.shared.state);
        match state.is_done {
            true => bell.0.ring(token),
            false => state.listener = Some((bell.0.clone(), token)),
        }
        Ok(())
    }

    /// Takes the result of a call that is done, or raises its error.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let outcome = lock(&self.0.get()?.shared.state).outcome.take();
        self.cancel()?;
        outcome.ok_or_else(|| PyRuntimeError::new_err("the call has no result"))?(py)
    }

    /// Stops the call. On return it no longer touches the memory that it was lent.
    fn cancel(&self) -> PyResult<()> {
        let started = self.0.get()?;
        started.task.abort();
        let loans = std::mem::take(&mut *lock(&started.loans));
        drop(loans);
        Ok(())
    }
}

struct Rung {
    descriptor: OwnedFd,
    tokens: Mutex<Vec<u64>>,
}

impl Rung {
    fn ring(&self, token: u64) {
        let mut tokens = lock(&self.tokens);
        if tokens.is_empty() {
            // It fails only when its count is full, and it is then readable.
            let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
        }
        tokens.push(token);
    }
}

/// A descriptor that becomes readable when calls are done.
#[pyclass(frozen, module = "wirefs._native")]
pub struct Bell(Arc<Rung>);

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Rung { descriptor, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.descriptor.as_raw_fd()
    }

    /// The tokens of the calls that have ended since the last time.
    fn take(&self) -> Vec<u64> {
        let mut tokens = lock(&self.0.tokens);
        let _ = rustix::io::read(&self.0.descriptor, &mut [0; 8]);
        std::mem::take(&mut *tokens)
    }
}
