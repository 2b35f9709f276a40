//! An open file.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use tokio::sync::Mutex;

use crate::buffer::Loan;
use crate::call::Call;
use crate::fault::{Fault, Result};
use crate::process::Owned;
use crate::reading::{Ahead, Source};
use crate::writing::Behind;

pub struct Stream {
    /// `None` once it is closed.
    source: Option<Source>,
    /// A file that can be written reads nothing ahead.
    ahead: Option<Ahead>,
    behind: Behind,
}

impl Stream {
    fn source(&self) -> Result<Source> {
        self.source.clone().ok_or_else(Fault::abandoned)
    }
}

/// Its calls run one at a time.
#[pyclass(frozen, module = "wirefs._native")]
pub struct File {
    stream: Owned<Arc<Mutex<Stream>>>,
    path: PathBuf,
}

impl File {
    pub fn new(source: Source, ahead: Option<Ahead>, path: PathBuf) -> Self {
        let process = source.process;
        let stream = Stream { source: Some(source), ahead, behind: Behind::default() };
        Self { stream: Owned::new(process, Arc::new(Mutex::new(stream))), path }
    }

    fn call<T, F>(
        &self,
        loan: Option<Loan>,
        work: impl FnOnce(tokio::sync::OwnedMutexGuard<Stream>) -> F + Send + 'static,
    ) -> PyResult<Call>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let stream = self.stream.get()?.clone();
        let work = async move { work(stream.lock_owned().await).await };
        Ok(Call::start(self.stream.process, self.path.clone(), loan.into_iter().collect(), work))
    }
}

#[pymethods]
impl File {
    fn read_into(&self, buffer: &Bound<'_, PyAny>, offset: u64) -> PyResult<Call> {
        let loan = Loan::to_fill(buffer)?;
        let span = loan.span.clone();
        self.call(Some(loan), move |mut stream| async move {
            let source = stream.source()?;
            stream.behind.settle(0).await?;
            match &mut stream.ahead {
                Some(ahead) => ahead.read(&source, &span, offset).await,
                None => source.fill(&span, offset, 0, span.len()).await,
            }
        })
    }

    fn write(&self, buffer: &Bound<'_, PyAny>, offset: u64) -> PyResult<Call> {
        let loan = Loan::to_read(buffer)?;
        let span = loan.span.clone();
        self.call(Some(loan), move |mut stream| async move {
            let source = stream.source()?;
            stream.behind.write(&source, &span, offset).await.map(|()| span.len())
        })
    }

    /// Waits for the writes in flight, and with `commit` for the server's disk.
    fn flush(&self, commit: bool) -> PyResult<Call> {
        self.call(None, move |mut stream| async move {
            let source = stream.source()?;
            stream.behind.settle(0).await?;
            if commit { Ok(source.file.sync().await?) } else { Ok(()) }
        })
    }

    fn truncate(&self, len: u64) -> PyResult<Call> {
        self.call(None, move |mut stream| async move {
            let source = stream.source()?;
            stream.behind.settle(0).await?;
            Ok(source.file.set_len(len).await?)
        })
    }

    fn close(&self) -> PyResult<Call> {
        self.call(None, |mut stream| async move {
            let written = stream.behind.settle(0).await;
            let closed = match stream.source.take().map(|source| Arc::try_unwrap(source.file)) {
                Some(Ok(file)) => file.close().await,
                Some(Err(shared)) => shared.sync().await,
                None => Ok(()),
            };
            written.and(closed.map_err(Fault::from))
        })
    }
}
