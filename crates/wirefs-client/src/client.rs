//! A folder on a server, and what can be done with the names in it.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use wirefs_proto::nfs4::Status;

use crate::connect::{self, Goal};
use crate::file::check_range;
use crate::paths::{Located, Namespace};
use crate::protocol::{Protocol, TARGET_BYTES};
use crate::rpc::{Call, Procedure};
use crate::server::{Object, Top};
use crate::{
    Buffer, Changes, Error, File, FileKind, Metadata, Negotiated, Node, OpenOptions, ReadDir,
    Result, Space, Url, Version, buffer,
};

/// What [`Client::read`] asks for before it knows a file's length.
const SMALL_FILE_BYTES: usize = 256 << 10;

/// A folder on a server, and the connections that lead there. Clones share the connections.
///
/// Paths are relative to the folder, and the empty path is the folder itself. An absolute path is
/// the server's. With NFSv3 each component costs a round trip, so work that stays in one subfolder
/// is faster through [`open_dir`](Self::open_dir). The folder confines nothing: `..`, symbolic links
/// and NFSv4's referrals may lead out of it, the last to other servers.
///
/// When a reply is lost along with the server's memory of the call, the client cannot tell its own
/// change from an equal one by someone else. Making or removing a name then succeeds if the name
/// is as the call would have left it. [`OpenOptions::create_new`] has no such doubt.
#[derive(Clone)]
pub struct Client {
    namespace: Namespace,
    dir: Object,
}

impl Client {
    /// Connects to the folder that `url` names. The runtime must have I/O and time enabled.
    pub async fn connect(url: &Url) -> Result<Self> {
        Ok(Self::reach(url, Goal::default()).await?.0)
    }

    /// Connects for a `url` that may name a file, or a name that does not exist yet.
    ///
    /// Returns the folder that holds it, and its name. If `url` names a folder, returns that
    /// folder and the empty path.
    pub async fn locate(url: &Url) -> Result<(Self, PathBuf)> {
        Self::reach(url, Goal { or_parent: true, is_shared: false }).await
    }

    pub(crate) async fn reach(url: &Url, goal: Goal) -> Result<(Self, PathBuf)> {
        let ((server, dir), name) = Box::pin(connect::connect(url, goal, 0)).await?;
        Ok((Self { namespace: Namespace(server), dir }, name))
    }

    pub(crate) fn version(&self) -> Version {
        self.namespace.0.negotiated().version
    }

    /// Whether this client's version of NFS has the start of the absolute `path`.
    pub(crate) async fn shows_top_of(&self, path: &Path) -> bool {
        match self.namespace.0.top {
            Top::Root(_) => {
                self.symlink_node(path.iter().take(2).collect::<PathBuf>()).await.is_ok()
            }
            Top::Exports(_) => self.namespace.0.start_of(path).await.is_ok(),
        }
    }

    /// Ends the session of this client and all its clones. Close files first.
    ///
    /// Dropping the last of them does the same in the background, if the runtime lives that long.
    /// A server that is never told waits for the client in its next grace period.
    pub async fn disconnect(self) -> Result<()> {
        self.namespace.0.end().await
    }

    /// What the client and the server agreed on.
    pub fn negotiated(&self) -> Negotiated {
        self.dir.server.negotiated().clone()
    }

    /// A buffer of `len` bytes, up to [`Buffer::MAX_LEN`]. It holds zeros, or what an earlier
    /// buffer of this client held.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        if len > Buffer::MAX_LEN {
            return Err(Error::invalid("a buffer holds at most 1 MiB"));
        }
        let pool = &self.dir.server.rpc.caller().pool;
        Ok(Buffer::new(buffer::take(pool, len), pool.clone()))
    }

    /// Makes one round trip that asks the server for no work.
    pub async fn ping(&self) -> Result<()> {
        let version = if let Protocol::V3(_) = self.dir.protocol() { 3 } else { 4 };
        self.dir.server.rpc.call(Procedure::nfs(version, 0), &(), &mut Call::new()).await.map(drop)
    }

    /// The folder at `path`, on the same connections.
    pub async fn open_dir(&self, path: impl AsRef<Path>) -> Result<Self> {
        let dir = self.namespace.find_dir(&self.dir, path.as_ref()).await?;
        Ok(Self { namespace: self.namespace.clone(), dir })
    }

    /// The file at `path`, or what it points to if it is a symbolic link.
    pub async fn node(&self, path: impl AsRef<Path>) -> Result<Node> {
        self.find(path.as_ref(), true).await
    }

    /// The file at `path` itself.
    pub async fn symlink_node(&self, path: impl AsRef<Path>) -> Result<Node> {
        self.find(path.as_ref(), false).await
    }

    /// Finds the file at `path`, and fills `buffer` from `offset` as [`File::read_at`] does.
    ///
    /// With NFSv4 that is one round trip in all, unless the path holds a link, a `..` or a
    /// referral, or more names than the server takes at once.
    pub async fn read_at(
        &self,
        path: impl AsRef<Path>,
        buffer: Buffer,
        offset: u64,
    ) -> Result<(Node, Buffer)> {
        let (path, len) = (path.as_ref(), buffer.len());
        check_range(offset, len)?;
        let (sink, pool) = buffer.into_sink();
        let node = match self.namespace.find_and_read(&self.dir, path, offset, sink).await? {
            Some((found, filled)) => {
                let node = Node { namespace: self.namespace.clone(), found };
                if filled.eof || filled.data.len() == len {
                    return Ok((node, Buffer::new(filled.data, pool)));
                }
                node
            }
            None => Box::pin(self.node(path)).await?,
        };
        let buffer = Box::pin(node.open_stateless()?.read_at(self.buffer(len)?, offset)).await?;
        Ok((node, buffer))
    }

    /// All of a file. Up to 256 KiB, that is one [`read_at`](Self::read_at).
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let (node, mut part) = self.read_at(path, self.buffer(SMALL_FILE_BYTES)?, 0).await?;
        let (mut bytes, mut asked) = (part.to_vec(), SMALL_FILE_BYTES);
        let file = node.open_stateless()?;
        while part.len() == asked && (bytes.len() as u64) < node.metadata().len {
            asked = Buffer::MAX_LEN;
            part = file.read_at(self.buffer(asked)?, bytes.len() as u64).await?;
            bytes.extend_from_slice(&part);
        }
        Ok(bytes)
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
        File::open(&self.namespace, self.place_of(path.as_ref()).await?, options).await
    }

    /// The attributes of `path`, or of what it points to if it is a symbolic link.
    pub async fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.find(path.as_ref(), true).await?.found.metadata)
    }

    /// The attributes of `path` itself.
    pub async fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.find(path.as_ref(), false).await?.found.metadata)
    }

    /// Changes the attributes of `path` itself, even if it is a symbolic link.
    pub async fn set_metadata(&self, path: impl AsRef<Path>, changes: Changes) -> Result<()> {
        self.symlink_node(path).await?.set_metadata(changes).await
    }

    /// Starts to list a folder.
    pub async fn read_dir(&self, path: impl AsRef<Path>) -> Result<ReadDir> {
        let Self { namespace, dir } = self.open_dir(path).await?;
        Ok(ReadDir::new(namespace, dir))
    }

    /// Makes a folder, and returns it. No umask is applied to `mode`.
    pub async fn create_dir(&self, path: impl AsRef<Path>, mode: u32) -> Result<Self> {
        let at = self.place_of(path.as_ref()).await?;
        let handle = match at.protocol().create_dir(at.place(), mode).await {
            Err(error) if error.may_be_echo(Status::Exist) => {
                let found = at.protocol().lookup(at.place()).await?;
                (found.metadata.kind == FileKind::Dir).then_some(found.handle).ok_or(error)?
            }
            made => made?,
        };
        Ok(Self { namespace: self.namespace.clone(), dir: Object { handle, ..at.dir } })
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
        self.rename_into(from, self, to).await
    }

    /// As [`rename`](Self::rename), where `to` starts at `folder`. Fails with `CrossesDevices`
    /// unless both names are in one file system, and in one session.
    pub async fn rename_into(
        &self,
        from: impl AsRef<Path>,
        folder: &Self,
        to: impl AsRef<Path>,
    ) -> Result<()> {
        let (from, to) = (self.place_of(from.as_ref()).await?, folder.place_of(to.as_ref()).await?);
        check_same_server(&from.dir, &to.dir)?;
        // Only this can show, after a lost reply, that it was our file that reached `to`.
        let moved = from.protocol().lookup(from.place()).await?.metadata.file_id;
        match from.protocol().rename(from.place(), to.place()).await {
            Err(error) if error.may_be_echo(Status::NoEnt) => {
                let found = to.protocol().lookup(to.place()).await?.metadata.file_id;
                if found == moved { Ok(()) } else { Err(error) }
            }
            outcome => outcome,
        }
    }

    /// Gives `file` the further name `path`.
    pub async fn hard_link(&self, file: &Node, path: impl AsRef<Path>) -> Result<()> {
        let at = self.place_of(path.as_ref()).await?;
        check_same_server(file.object(), &at.dir)?;
        match at.protocol().link(&file.object().handle, at.place()).await {
            Err(error) if error.may_be_echo(Status::Exist) => {
                let found = at.lookup().await?.metadata.file_id;
                if found == file.metadata().file_id { Ok(()) } else { Err(error) }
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
        match at.protocol().symlink(at.place(), target.as_bytes()).await {
            Err(error) if error.may_be_echo(Status::Exist) => match self.read_link(path).await {
                Ok(found) if found.as_os_str() == target => Ok(()),
                _ => Err(error),
            },
            outcome => outcome,
        }
    }

    /// The target of a symbolic link.
    pub async fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.symlink_node(path).await?.read_link().await
    }

    /// The size of the file system that holds this folder.
    pub async fn space(&self) -> Result<Space> {
        self.dir.protocol().space(&self.dir.handle).await
    }

    async fn remove(&self, path: &Path, kind: FileKind) -> Result<()> {
        let at = self.place_of(path).await?;
        match at.protocol().remove(at.place(), kind).await {
            Err(error) if error.may_be_echo(Status::NoEnt) => Ok(()),
            outcome => outcome,
        }
    }

    async fn find(&self, path: &Path, follow: bool) -> Result<Node> {
        let found = self.namespace.find(&self.dir, path, follow).await?;
        Ok(Node { namespace: self.namespace.clone(), found })
    }

    async fn place_of(&self, path: &Path) -> Result<Located> {
        self.namespace.locate(&self.dir, path).await
    }
}

fn check_same_server(first: &Object, second: &Object) -> Result<()> {
    let is_same = Arc::ptr_eq(&first.server, &second.server);
    if is_same { Ok(()) } else { Err(Error::from_status(Status::Xdev)) }
}

impl TryFrom<Node> for Client {
    type Error = Error;

    /// Costs no round trip. Fails unless the node is a folder.
    fn try_from(Node { namespace, found }: Node) -> Result<Self> {
        match found.metadata.kind {
            FileKind::Dir => Ok(Self { namespace, dir: found.object }),
            _ => Err(Error::from_status(Status::NotDir)),
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Client").field(self.dir.server.negotiated()).finish()
    }
}
