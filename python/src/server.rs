//! A server, and the calls that take its absolute paths.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use wirefs_client::{Buffer, Changes, Client, FileKind, OpenOptions, Url};

use crate::batch::{self, SMALL_FILE_BYTES};
use crate::buffer::Loan;
use crate::call::Call;
use crate::fault::Result;
use crate::file::File;
use crate::info::Info;
use crate::process::Process;
use crate::reading::{Ahead, Source};
use crate::writing::Behind;

/// It holds only a URL, so it is as good in a forked child.
#[pyclass(frozen, module = "wirefs._native")]
pub struct Server(Url);

#[derive(IntoPyObject)]
enum Contents {
    Whole(Vec<u8>),
    Open(File),
}

/// As in `open`: `w`, `x`, `a` or `r`.
fn options(how: char, permissions: u32) -> OpenOptions {
    let options = OpenOptions::new().write(true).mode(permissions);
    options.create(matches!(how, 'w' | 'a')).create_new(how == 'x').truncate(how == 'w')
}

impl Server {
    fn call<T, F>(
        &self,
        py: Python<'_>,
        (path, loan): (PathBuf, Option<Loan>),
        work: impl FnOnce(Client, PathBuf) -> F + Send + 'static,
    ) -> PyResult<Call>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let (process, shown) = (Process::current(py)?, path.clone());
        let host = process.host(&self.0);
        let work = async move { Box::pin(work(host.client_for(&path).await?, path)).await };
        Ok(Call::start(process, shown, loan.into_iter().collect(), work))
    }
}

#[pymethods]
impl Server {
    #[new]
    fn new(url: &str) -> PyResult<Self> {
        url.parse().map(Self).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn negotiated(&self, py: Python<'_>, path: PathBuf) -> PyResult<Call> {
        self.call(py, (path, None), async |client, _| {
            let agreed = client.negotiated();
            Ok((agreed.version.to_string(), agreed.transport.to_string(), agreed.connections))
        })
    }

    fn disconnect(&self, py: Python<'_>) -> PyResult<Call> {
        let process = Process::current(py)?;
        let host = process.host(&self.0);
        Ok(Call::start(
            process,
            "/".into(),
            Vec::new(),
            async move { Ok(host.disconnect().await?) },
        ))
    }

    fn info(&self, py: Python<'_>, path: PathBuf) -> PyResult<Call> {
        self.call(py, (path, None), async |client, path| {
            let info = Info::new(path.clone(), &client.symlink_metadata(&path).await?);
            Ok(info.followed(&client, &path).await?)
        })
    }

    /// The entries of a folder, or the one entry of anything else.
    fn list(&self, py: Python<'_>, path: PathBuf) -> PyResult<Call> {
        self.call(py, (path, None), async |client, path| {
            let node = client.node(&path).await?;
            if node.metadata().kind != FileKind::Dir {
                return Ok(vec![Info::new(path, node.metadata())]);
            }
            let folder = Client::try_from(node)?;
            let (mut listing, mut entries) = (folder.read_dir("").await?, Vec::new());
            while let Some(entry) = listing.next_entry().await? {
                let info = Info::new(path.join(&entry.name), &entry.metadata);
                entries.push(info.followed(&folder, entry.name.as_ref()).await?);
            }
            Ok(entries)
        })
    }

    fn make_folder(&self, py: Python<'_>, path: PathBuf, mode: u32) -> PyResult<Call> {
        self.call(py, (path, None), async move |client, path| {
            Ok(client.create_dir(path, mode).await.map(drop)?)
        })
    }

    fn remove_file(&self, py: Python<'_>, path: PathBuf) -> PyResult<Call> {
        self.call(py, (path, None), async |client, path| Ok(client.remove_file(path).await?))
    }

    fn remove_folder(&self, py: Python<'_>, path: PathBuf) -> PyResult<Call> {
        self.call(py, (path, None), async |client, path| Ok(client.remove_dir(path).await?))
    }

    fn rename(&self, py: Python<'_>, path: PathBuf, to: PathBuf) -> PyResult<Call> {
        let host = Process::current(py)?.host(&self.0);
        self.call(py, (path, None), async move |client, path| {
            Ok(client.rename_into(path, &host.client_for(&to).await?, &to).await?)
        })
    }

    fn symlink(&self, py: Python<'_>, path: PathBuf, target: PathBuf) -> PyResult<Call> {
        self.call(py, (path, None), async |client, path| Ok(client.symlink(target, path).await?))
    }

    /// Sets the mode, or without one sets the times to now.
    fn change(&self, py: Python<'_>, path: PathBuf, mode: Option<u32>) -> PyResult<Call> {
        let touched = Changes::new().accessed(SystemTime::now()).modified(SystemTime::now());
        let changes = mode.map_or(touched, |mode| Changes::new().mode(mode));
        self.call(py, (path, None), async move |client, path| {
            Ok(client.node(path).await?.set_metadata(changes).await?)
        })
    }

    fn fetch(
        &self,
        py: Python<'_>,
        ranges: Vec<(PathBuf, Option<i64>, Option<i64>)>,
    ) -> PyResult<Call> {
        let process = Process::current(py)?;
        let items = ranges.into_iter().map(|(path, start, end)| (path, (start, end))).collect();
        let fetch =
            move |client, rest, path, range| batch::fetch(process, (client, rest, path), range);
        let work = batch::for_each(process.host(&self.0), items, fetch);
        Ok(Call::start(process, "/".into(), Vec::new(), work))
    }

    fn fill(
        &self,
        py: Python<'_>,
        ranges: Vec<(PathBuf, u64, Bound<'_, PyAny>)>,
    ) -> PyResult<Call> {
        let (process, mut loans, mut items) = (Process::current(py)?, Vec::new(), Vec::new());
        for (path, offset, buffer) in ranges {
            let loan = Loan::to_fill(&buffer)?;
            items.push((path, (offset, loan.span.clone())));
            loans.push(loan);
        }
        let fill = move |client, rest, _, range| batch::fill(process, (client, rest), range);
        Ok(Call::start(
            process,
            "/".into(),
            loans,
            batch::for_each(process.host(&self.0), items, fill),
        ))
    }

    /// A small file comes whole, in one round trip. A larger one is opened, so that the server
    /// keeps it if it is removed or replaced.
    fn open_to_read(&self, py: Python<'_>, path: PathBuf) -> PyResult<Call> {
        let process = Process::current(py)?;
        self.call(py, (path, None), async move |client, path| {
            let (node, data) = client.read_at(&path, client.buffer(SMALL_FILE_BYTES)?, 0).await?;
            let (info, len) = (Info::new(path.clone(), node.metadata()), node.metadata().len);
            if data.len() < SMALL_FILE_BYTES || len <= data.len() as u64 {
                return Ok((Contents::Whole(data.to_vec()), info));
            }
            let file = Arc::new(node.open(OpenOptions::new()).await?);
            let file =
                File::new(Source { process, client, file }, Some(Ahead::new(data, 0, len)), path);
            Ok((Contents::Open(file), info))
        })
    }

    /// Gives the file and its length.
    fn open_to_write(&self, py: Python<'_>, path: PathBuf, how: char, mode: u32) -> PyResult<Call> {
        let process = Process::current(py)?;
        self.call(py, (path, None), async move |client, path| {
            let file = Arc::new(client.open_with(&path, options(how, mode)).await?);
            let len = if matches!(how, 'w' | 'x') { 0 } else { file.metadata().await?.len };
            Ok((File::new(Source { process, client, file }, None, path), len))
        })
    }

    /// Makes a whole file, and commits it.
    fn store(
        &self,
        path: PathBuf,
        buffer: &Bound<'_, PyAny>,
        how: char,
        mode: u32,
    ) -> PyResult<Call> {
        let (process, loan) = (Process::current(buffer.py())?, Loan::to_read(buffer)?);
        let span = loan.span.clone();
        self.call(buffer.py(), (path, Some(loan)), async move |client, path| {
            let file = Arc::new(client.open_with(&path, options(how, mode)).await?);
            if span.len() <= Buffer::MAX_LEN {
                let mut buffer = client.buffer(span.len())?;
                span.copy_to(0, &mut buffer)?;
                file.write_stable_at(buffer, 0).await?;
            } else {
                let mut behind = Behind::default();
                behind.write(&Source { process, client, file: file.clone() }, &span, 0).await?;
                behind.settle(0).await?;
            }
            match Arc::try_unwrap(file) {
                Ok(file) => Ok(file.close().await?),
                Err(shared) => Ok(shared.sync().await?),
            }
        })
    }
}
