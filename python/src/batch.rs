//! Reading many files or ranges in one call, each small one in one round trip.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::sync::OnceCell;
use wirefs_client::{Buffer, Client, Host};

use crate::buffer::Span;
use crate::fault::Result;
use crate::file::File;
use crate::process::Process;
use crate::reading::{Ahead, Source};

/// What is asked for before a file's length is known.
pub const SMALL_FILE_BYTES: usize = 256 << 10;
const FILES_IN_FLIGHT: usize = 64;

/// One of a batch's results. A failure becomes an exception that is returned, and not raised.
pub struct Item<T>(Result<T>, PathBuf);

impl<'py, T: IntoPyObject<'py>> IntoPyObject<'py> for Item<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Ok(value) => value.into_bound_py_any(py),
            Err(fault) => fault.at(&self.1).into_value(py).into_bound_py_any(py),
        }
    }
}

/// Runs `work` on each path, from a client on which the path that it is given is short. A folder
/// that several share is looked up once, and nothing is remembered from one batch to the next.
pub async fn for_each<A: Send, T: Send, F: Future<Output = Result<T>> + Send>(
    host: Arc<Host>,
    items: Vec<(PathBuf, A)>,
    work: impl Fn(Client, PathBuf, PathBuf, A) -> F + Send + Sync,
) -> Result<Vec<Item<T>>> {
    let mut folders = HashMap::<PathBuf, (usize, OnceCell<Result<Client>>)>::new();
    for parent in items.iter().filter_map(|(path, _)| path.parent()).filter(|_| items.len() > 1) {
        match folders.get_mut(parent) {
            Some((count, _)) => *count += 1,
            None => _ = folders.insert(parent.into(), (1, OnceCell::new())),
        }
    }
    let (host, folders, work) = (&*host, &folders, &work);
    let each = |(index, (path, argument)): (usize, (PathBuf, A))| async move {
        let (parent, name) = (path.parent().unwrap_or(&path), path.file_name());
        let start = match (folders.get(parent), name) {
            (Some((2.., folder)), Some(name)) => {
                let open = || Box::pin(open_folder(host, &path, parent));
                folder.get_or_init(open).await.clone().map(|folder| (folder, name.into()))
            }
            _ => Box::pin(host.client_for(&path))
                .await
                .map(|it| (it, path.clone()))
                .map_err(Into::into),
        };
        let result = match start {
            Ok((client, rest)) => work(client, rest, path.clone(), argument).await,
            Err(fault) => Err(fault),
        };
        (index, Item(result, path))
    };
    let all = stream::iter(items.into_iter().enumerate()).map(each);
    let mut results: Vec<_> = all.buffer_unordered(FILES_IN_FLIGHT).collect().await;
    results.sort_unstable_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, item)| item).collect())
}

async fn open_folder(host: &Host, file: &Path, folder: &Path) -> Result<Client> {
    Ok(host.client_for(file).await?.open_dir(folder).await?)
}

#[derive(IntoPyObject)]
pub enum Fetched {
    Whole(Vec<u8>),
    /// A file to read the range from, which has the start of it at hand; its offset; its length.
    Large(File, u64, u64),
}

/// The range is a slice: a negative end counts from the end of the file.
pub async fn fetch(
    process: &'static Process,
    (client, rest, path): (Client, PathBuf, PathBuf),
    (start, end): (Option<i64>, Option<i64>),
) -> Result<Fetched> {
    let is_from_end = start.into_iter().chain(end).any(i64::is_negative);
    let len = if is_from_end { Box::pin(client.metadata(&rest)).await?.len } else { 0 };
    let offset = |at: i64| u64::try_from(at).unwrap_or(len.saturating_add_signed(at));
    let (start, end) = (start.map_or(0, offset), end.map(offset));
    let first = |end: u64| end.saturating_sub(start).min(Buffer::MAX_LEN as u64) as usize;
    let asked = end.map_or(SMALL_FILE_BYTES, first);
    let (node, data) = client.read_at(&rest, client.buffer(asked)?, start).await?;
    let end = node.metadata().len.min(end.unwrap_or(u64::MAX));
    if data.len() < asked || start + asked as u64 >= end {
        return Ok(Fetched::Whole(data.to_vec()));
    }
    let source = Source { process, client, file: Arc::new(node.open_stateless()?) };
    let file = File::new(source, Some(Ahead::new(data, start, end)), path);
    Ok(Fetched::Large(file, start, end - start))
}

/// Returns how many bytes of `span` were filled.
pub async fn fill(
    process: &'static Process,
    (client, rest): (Client, PathBuf),
    (offset, span): (u64, Span),
) -> Result<usize> {
    let asked = span.len().min(Buffer::MAX_LEN);
    let (node, data) = client.read_at(&rest, client.buffer(asked)?, offset).await?;
    span.fill(0, &data)?;
    let end = node.metadata().len.saturating_sub(offset).min(span.len() as u64) as usize;
    if data.len() < asked || asked >= end {
        return Ok(data.len());
    }
    drop(data);
    let source = Source { process, client, file: Arc::new(node.open_stateless()?) };
    Box::pin(source.fill(&span, offset, asked, end)).await
}
