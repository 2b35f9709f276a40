//! A folder on a server, and what can be done with the names in it.

use std::fmt;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use wirefs_proto::nfs4::Status;

use crate::connect::{self, Server};
use crate::paths::{Located, Namespace};
use crate::protocol::{Handle, Node, Opened, Protocol, TARGET_BYTES};
use crate::rpc::{Call, Procedure};
use crate::{
    Buffer, Changes, Error, File, FileKind, Metadata, Negotiated, OpenOptions, ReadDir, Result,
    Space, Url, buffer,
};

/// A folder on a server, and the connections that lead there. Clones share the connections.
///
/// Paths are relative to the folder, and the empty path is the folder itself. Each component costs
/// a round trip, so work that stays in one subfolder is faster through [`open_dir`](Self::open_dir).
/// The folder confines nothing: `..` and symbolic links may lead out of it.
///
/// When a reply is lost along with the server's memory of the call, the client cannot tell its own
/// change from an equal one by someone else. Making or removing a name then succeeds if the name
/// is as the call would have left it. [`OpenOptions::create_new`] has no such doubt.
#[derive(Clone)]
pub struct Client {
    server: Arc<Server>,
    dir: Handle,
}

impl Client {
    /// Connects to the folder that `url` names. The runtime must have I/O and time enabled.
    pub async fn connect(url: &Url) -> Result<Self> {
        let (server, dir, _) = Box::pin(connect::connect(url, false)).await?;
        Ok(Self { server, dir })
    }

    /// Connects for a `url` that may name a file, or a name that does not exist yet.
    ///
    /// Returns the folder that holds it, and its name. If `url` names a folder, returns that
    /// folder and the empty path.
    pub async fn locate(url: &Url) -> Result<(Self, PathBuf)> {
        let (server, dir, name) = Box::pin(connect::connect(url, true)).await?;
        Ok((Self { server, dir }, name))
    }

    /// Ends the session of this client and all its clones. Close files first.
    ///
    /// Dropping the last of them does the same in the background, if the runtime lives that long.
    /// A server that is never told waits for the client in its next grace period.
    pub async fn disconnect(self) -> Result<()> {
        connect::end(self.protocol()).await
    }

    /// What the client and the server agreed on.
    pub fn negotiated(&self) -> Negotiated {
        self.server.negotiated.clone()
    }

    /// A buffer of `len` bytes, up to [`Buffer::MAX_LEN`]. It holds zeros, or what an earlier
    /// buffer of this client held.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        if len > Buffer::MAX_LEN {
            return Err(Error::invalid("a buffer holds at most 1 MiB"));
        }
        let pool = &self.server.rpc.caller().pool;
        Ok(Buffer::new(buffer::take(pool, len), pool.clone()))
    }

    /// Makes one round trip that asks the server for no work.
    pub async fn ping(&self) -> Result<()> {
        let version = if let Protocol::V3(_) = self.protocol() { 3 } else { 4 };
        self.server.rpc.call(Procedure::nfs(version, 0), &(), &mut Call::new()).await.map(drop)
    }

    /// The folder at `path`, on the same connections.
    pub async fn open_dir(&self, path: impl AsRef<Path>) -> Result<Self> {
        let dir = self.namespace().find_dir(&self.dir, path.as_ref()).await?;
        Ok(Self { server: self.server.clone(), dir })
    }

    /// Opens a file for reading.
    pub async fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_with(path, OpenOptions::new()).await
    }

    /// Opens a file for reading and writing. It is created, or emptied if it exists.
    pub async fn create(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_with(path, OpenOptions::new().create(true).truncate(true)).await
    }

    /// Opens a file as `options` say.
    pub async fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> Result<File> {
        if path.as_ref().file_name().is_none() {
            return Err(Error::from_status(Status::IsDir));
        }
        File::open(&self.server, self.place_of(path.as_ref()).await?, options).await
    }

    /// The attributes of `path`, or of what it points to if it is a symbolic link.
    pub async fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.find(path.as_ref(), true).await?.metadata)
    }

    /// The attributes of `path` itself.
    pub async fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.find(path.as_ref(), false).await?.metadata)
    }

    /// Changes the attributes of `path` itself, even if it is a symbolic link.
    pub async fn set_metadata(&self, path: impl AsRef<Path>, changes: Changes) -> Result<()> {
        let handle = self.find(path.as_ref(), false).await?.handle;
        self.protocol().set_metadata(&Opened { handle, state: None }, changes).await
    }

    /// Starts to list a folder.
    pub async fn read_dir(&self, path: impl AsRef<Path>) -> Result<ReadDir> {
        let Self { server, dir } = self.open_dir(path).await?;
        Ok(ReadDir::new(server, dir))
    }

    /// Makes a folder, and returns it. No umask is applied to `mode`.
    pub async fn create_dir(&self, path: impl AsRef<Path>, mode: u32) -> Result<Self> {
        let at = self.place_of(path.as_ref()).await?;
        let dir = match self.protocol().create_dir(at.place(), mode).await {
            Err(error) if error.may_be_echo(Status::Exist) => {
                let found = self.protocol().lookup(at.place()).await?;
                (found.metadata.kind == FileKind::Dir).then_some(found.handle).ok_or(error)?
            }
            made => made?,
        };
        Ok(Self { server: self.server.clone(), dir })
    }

    /// Removes anything but a folder.
    pub async fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove(path.as_ref(), FileKind::File).await
    }

    /// Removes an empty folder.
    pub async fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove(path.as_ref(), FileKind::Dir).await
    }

    /// Gives `from` the name `to` in one step, replacing any file of that name.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (self.place_of(from.as_ref()).await?, self.place_of(to.as_ref()).await?);
        // Only this can show, after a lost reply, that it was our file that reached `to`.
        let moved = self.protocol().lookup(from.place()).await?.metadata.file_id;
        match self.protocol().rename(from.place(), to.place()).await {
            Err(error) if error.may_be_echo(Status::NoEnt) => {
                let found = self.protocol().lookup(to.place()).await?.metadata.file_id;
                if found == moved { Ok(()) } else { Err(error) }
            }
            outcome => outcome,
        }
    }

    /// Makes a symbolic link at `path` that points to `target`.
    pub async fn symlink(&self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        let (target, path) = (target.as_ref().as_os_str(), path.as_ref());
        if target.len() > TARGET_BYTES {
            return Err(Error::from_status(Status::NameTooLong));
        }
        let at = self.place_of(path).await?;
        match self.protocol().symlink(at.place(), target.as_bytes()).await {
            Err(error) if error.may_be_echo(Status::Exist) => match self.read_link(path).await {
                Ok(found) if found.as_os_str() == target => Ok(()),
                _ => Err(error),
            },
            outcome => outcome,
        }
    }

    /// The target of a symbolic link.
    pub async fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let link = self.find(path.as_ref(), false).await?;
        if link.metadata.kind != FileKind::Symlink {
            return Err(Error::new(ErrorKind::InvalidInput, "not a symbolic link"));
        }
        self.namespace().read_link(&link).await
    }

    /// The size of the file system that holds this folder.
    pub async fn space(&self) -> Result<Space> {
        self.protocol().space(&self.dir).await
    }

    async fn remove(&self, path: &Path, kind: FileKind) -> Result<()> {
        match self.protocol().remove(self.place_of(path).await?.place(), kind).await {
            Err(error) if error.may_be_echo(Status::NoEnt) => Ok(()),
            outcome => outcome,
        }
    }

    async fn find(&self, path: &Path, follow: bool) -> Result<Node> {
        self.namespace().find(&self.dir, path, follow).await
    }

    async fn place_of(&self, path: &Path) -> Result<Located> {
        self.namespace().locate(&self.dir, path).await
    }

    fn namespace(&self) -> &Namespace {
        &self.server.namespace
    }

    fn protocol(&self) -> &Protocol {
        &self.server.namespace.protocol
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Client").field(&self.server.negotiated).finish()
    }
}
