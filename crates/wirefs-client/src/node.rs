//! A file that has been found, and what can be done with it by its handle.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;

use wirefs_proto::nfs4::Status;

use crate::paths::{Found, Namespace};
use crate::protocol::{Opened, Protocol};
use crate::server::Object;
use crate::{Changes, Error, File, FileKind, Metadata, OpenOptions, Result, v4};

/// A file, folder or link, held by its handle. Using it costs no look-up, and it stays the same
/// file when its name changes. Once the file is removed, calls fail with `StaleNetworkFileHandle`.
///
/// It comes from [`Client::node`](crate::Client::node),
/// [`Client::read_at`](crate::Client::read_at) or [`ReadDir::next_node`](crate::ReadDir::next_node).
/// A folder turns into a [`Client`](crate::Client) with `try_into`.
#[derive(Clone)]
pub struct Node {
    pub(crate) namespace: Namespace,
    pub(crate) found: Found,
}

impl Node {
    /// Its attributes when it was found.
    pub fn metadata(&self) -> &Metadata {
        &self.found.metadata
    }

    /// Changes its attributes.
    pub async fn set_metadata(&self, changes: Changes) -> Result<()> {
        self.object().protocol().set_metadata(&self.unopened(), changes).await
    }

    /// Opens the file. It exists, so only `write` and `truncate` count among the `options`.
    pub async fn open(&self, options: OpenOptions) -> Result<File> {
        self.check_regular()?;
        let Object { server, handle } = self.object();
        let opened = server.protocol.open_handle(handle, options).await?;
        let file = File::new(server, opened, options.writes());
        if options.truncate {
            file.set_len(0).await?;
        }
        Ok(file)
    }

    /// The file for reading, with no round trip to open or to close it. The server is not told, so
    /// it checks permission at each read, and does not keep a removed file for this reader.
    pub fn open_stateless(&self) -> Result<File> {
        self.check_regular()?;
        Ok(File::new(&self.object().server, self.unopened(), false))
    }

    /// The target of a symbolic link.
    pub async fn read_link(&self) -> Result<PathBuf> {
        if self.metadata().kind != FileKind::Symlink {
            return Err(Error::new(ErrorKind::InvalidInput, "not a symbolic link"));
        }
        self.object().read_link().await
    }

    /// The names and values of its extended attributes. NFS carries those of Linux's `user.`
    /// namespace, without that prefix, and only in version 4.2 (RFC 8276).
    pub async fn xattrs(&self) -> Result<Vec<(OsString, Vec<u8>)>> {
        let xattrs = self.with_xattrs()?.xattrs(&self.object().handle).await?;
        Ok(xattrs.into_iter().map(|(name, value)| (OsString::from_vec(name), value)).collect())
    }

    /// Sets an extended attribute, or with `None` removes it.
    pub async fn set_xattr(&self, name: &OsStr, value: Option<&[u8]>) -> Result<()> {
        self.with_xattrs()?.set_xattr(&self.object().handle, name.as_bytes(), value).await
    }

    pub(crate) fn object(&self) -> &Object {
        &self.found.object
    }

    fn unopened(&self) -> Opened {
        Opened { handle: self.object().handle.clone(), state: None }
    }

    fn with_xattrs(&self) -> Result<&Arc<v4::Nfs4>> {
        match self.object().protocol() {
            Protocol::V4(nfs) if nfs.minor_version >= 2 => Ok(nfs),
            _ => Err(Error::new(ErrorKind::Unsupported, "extended attributes need NFS 4.2")),
        }
    }

    fn check_regular(&self) -> Result<()> {
        match self.metadata().kind {
            FileKind::File => Ok(()),
            FileKind::Dir => Err(Error::from_status(Status::IsDir)),
            _ => Err(Error::invalid("not a regular file")),
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Node").field(self.metadata()).finish()
    }
}
