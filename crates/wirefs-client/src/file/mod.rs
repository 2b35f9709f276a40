//! An open file.

mod options;
mod stream;
mod transfer;
mod uncommitted;

use std::fmt;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use wirefs_proto::nfs4::Status;

pub use options::OpenOptions;
pub use stream::{Reader, Writer};
use uncommitted::Uncommitted;

use crate::paths::{Located, MAX_LINKS, Namespace};
use crate::protocol::{Extent, Opened, Protocol};
use crate::server::Server;
use crate::v4::pnfs::{Committer, Striping};
use crate::{Buffer, Changes, Error, FileKind, Metadata, Result};

/// An open file. Any number of calls may run on it at once, from any task.
///
/// Calls that overlap in time and in the file land in any order. Dropping the file commits and
/// closes it in the background, where no error can be seen: use [`close`](Self::close).
pub struct File {
    inner: Arc<Inner>,
    is_closed: bool,
}

struct Inner {
    server: Arc<Server>,
    opened: Opened,
    is_writable: bool,
    uncommitted: Uncommitted,
    striping: Option<Striping>,
}

impl File {
    pub(crate) fn new(server: &Arc<Server>, opened: Opened, is_writable: bool) -> Self {
        let (server, uncommitted) = (server.clone(), Uncommitted::new());
        let inner = Arc::new_cyclic(|this: &Weak<Inner>| {
            let striping =
                server.layouts.as_ref().map(|layouts| Striping::new(layouts, this.clone()));
            Inner { server, opened, is_writable, uncommitted, striping }
        });
        Self { inner, is_closed: false }
    }

    pub(crate) async fn open(
        namespace: &Namespace,
        at: Located,
        options: OpenOptions,
    ) -> Result<Self> {
        let (file, len) = open_through_links(namespace, at, options).await?;
        if options.create_new {
            // The server keeps an exclusive create's verifier in attributes (RFC 1813 §3.3.8).
            file.set_metadata(Changes::new().mode(options.mode).touch()).await?;
        } else if options.truncate && len > 0 {
            file.set_len(0).await?;
        }
        Ok(file)
    }

    /// Fills `buffer` from `offset`. It comes back shorter only at the end of the file.
    ///
    /// What comes back may be other memory of the same capacity, so bytes past its length are not
    /// kept.
    pub async fn read_at(&self, buffer: Buffer, offset: u64) -> Result<Buffer> {
        check_range(offset, buffer.len())?;
        let (mut sink, pool) = buffer.into_sink();
        let len = sink.len();
        loop {
            let rewrites = self.inner.rewrites();
            sink = self.inner.fill(sink, offset).await?;
            if self.inner.has_had_every_write_since(rewrites) {
                return Ok(Buffer::new(sink, pool));
            }
            Box::pin(self.sync()).await?;
            sink.set_len(len);
        }
    }

    /// Writes all of `buffer` at `offset`. Other clients can then read it, but it survives a crash
    /// of both ends only after [`sync`](Self::sync).
    ///
    /// The buffer is kept until then. A write that finds too much kept commits that first.
    pub async fn write_at(&self, buffer: Buffer, offset: u64) -> Result<()> {
        let extent = self.extent(buffer, offset)?;
        if self.inner.should_commit() {
            Box::pin(self.inner.make_room()).await?;
        }
        self.inner.write(extent, false).await
    }

    /// Writes all of `buffer` at `offset`, and returns once it and every earlier write is on the
    /// server's disk.
    pub async fn write_stable_at(&self, buffer: Buffer, offset: u64) -> Result<()> {
        self.inner.write(self.extent(buffer, offset)?, true).await?;
        self.sync().await
    }

    /// Returns once every finished write is on the server's disk. After a failure the data is
    /// still kept, and the next call writes it again.
    pub async fn sync(&self) -> Result<()> {
        self.inner.commit().await
    }

    /// The file's attributes.
    pub async fn metadata(&self) -> Result<Metadata> {
        self.settled(|| self.inner.protocol().metadata(&self.inner.opened.handle)).await
    }

    /// Syncs, and then cuts the file off or extends it with zeros.
    pub async fn set_len(&self, len: u64) -> Result<()> {
        self.inner.check_writable()?;
        check_range(len, 0)?;
        self.set_metadata(Changes { len: Some(len), ..Changes::new() }).await
    }

    /// Syncs, and then changes the file's attributes.
    pub async fn set_metadata(&self, changes: Changes) -> Result<()> {
        self.sync().await?;
        self.inner.protocol().set_metadata(&self.inner.opened, changes).await
    }

    /// The next range at or after `offset` that is not a hole, or `None` if there is none. Where
    /// the server cannot tell, it is all the rest of the file.
    pub async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        if let Protocol::V4(nfs) = self.inner.protocol() {
            match self.settled(|| nfs.next_data(&self.inner.opened, offset)).await {
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                found => return found,
            }
        }
        Ok(Some(offset..self.metadata().await?.len).filter(|rest| !rest.is_empty()))
    }

    /// An address of each pNFS data server that the file is read from. There are none unless the
    /// server grants a layout for it.
    pub async fn data_servers(&self) -> Vec<std::net::SocketAddr> {
        let Some(striping) = &self.inner.striping else { return Vec::new() };
        striping.data_servers(&self.inner.opened).await.unwrap_or_default()
    }

    /// Syncs and closes the file.
    pub async fn close(mut self) -> Result<()> {
        let outcome = self.inner.close().await;
        self.is_closed = true;
        outcome
    }

    /// Reads the file from its start as a stream.
    pub fn into_reader(self) -> Reader {
        Reader::new(self)
    }

    /// Writes the file from its start as a stream.
    pub fn into_writer(self) -> Writer {
        Writer::new(self)
    }

    fn extent(&self, buffer: Buffer, offset: u64) -> Result<Extent> {
        self.inner.check_writable()?;
        check_range(offset, buffer.len())?;
        Ok(Extent { offset, buffer: buffer.shared().clone(), range: 0..buffer.len() })
    }

    /// Asks until the answer is sure to reflect every finished write.
    async fn settled<T, F: Future<Output = Result<T>>>(&self, ask: impl Fn() -> F) -> Result<T> {
        self.inner.publish().await?;
        loop {
            let rewrites = self.inner.rewrites();
            let answer = ask().await?;
            if self.inner.has_had_every_write_since(rewrites) {
                return Ok(answer);
            }
            self.sync().await?;
        }
    }
}

/// Servers take an offset for a signed number.
pub(crate) fn check_range(offset: u64, len: usize) -> Result<()> {
    let fits = offset.checked_add(len as u64).is_some_and(|end| i64::try_from(end).is_ok());
    if fits { Ok(()) } else { Err(Error::from_status(Status::Fbig)) }
}

async fn open_through_links(
    namespace: &Namespace,
    mut at: Located,
    options: OpenOptions,
) -> Result<(File, u64)> {
    use Status::{Exist, Inval, IsDir, Symlink, WrongType};
    for _ in 0..MAX_LINKS {
        let error = match at.protocol().open(at.place(), options).await {
            Ok((opened, len)) => {
                return Ok((File::new(&at.dir.server, opened, options.writes()), len));
            }
            Err(error) => error,
        };
        // Servers differ in how they refuse to open what is not a regular file.
        if !matches!(error.status(), Some(Exist | Inval | IsDir | Symlink | WrongType)) {
            return Err(error);
        }
        let found = at.lookup().await.map_err(|_| error.clone())?;
        match found.metadata.kind {
            _ if options.create_new => return Err(Error::from_status(Exist)),
            FileKind::Symlink => at = namespace.follow(&at, &found.object).await?,
            FileKind::Dir => return Err(Error::from_status(IsDir)),
            FileKind::Other => return Err(Error::invalid("not a regular file")),
            FileKind::File => return Err(error),
        }
    }
    Err(Error::too_many_links())
}

impl Inner {
    fn protocol(&self) -> &Protocol {
        &self.server.protocol
    }

    fn check_writable(&self) -> Result<()> {
        if self.is_writable { Ok(()) } else { Err(Error::from_status(Status::OpenMode)) }
    }

    async fn close(&self) -> Result<()> {
        let committed = self.commit().await;
        if let Some(striping) = &self.striping {
            striping.close().await;
        }
        let closed = match (self.protocol(), &self.opened.state) {
            (Protocol::V4(nfs), Some(state)) => nfs.close(state).await,
            _ => Ok(()),
        };
        committed.and(closed)
    }
}

impl Committer for Inner {
    fn commit_now(self: Arc<Self>) -> BoxFuture<'static, ()> {
        // After a failure the data is still kept, and the file's own next commit reports it.
        Box::pin(async move { drop(self.publish().await) })
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let Inner { is_writable, opened, striping, .. } = &*self.inner;
        // A reader that the server knows nothing of has nothing to close.
        let is_known = *is_writable
            || opened.state.is_some()
            || striping.as_ref().is_some_and(Striping::has_joined);
        if is_known
            && !self.is_closed
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let inner = self.inner.clone();
            runtime.spawn(async move {
                if let Err(error) = inner.close().await {
                    tracing::debug!("could not close a dropped file: {error}");
                }
            });
        }
    }
}

impl fmt::Debug for File {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("File")
            .field("is_writable", &self.inner.is_writable)
            .finish_non_exhaustive()
    }
}
