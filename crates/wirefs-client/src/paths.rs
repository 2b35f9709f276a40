//! From paths to handles. NFS leaves this, and symbolic links, to the client.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use wirefs_proto::nfs4::Status;

use crate::protocol::{Handle, Node, Place, Protocol};
use crate::{Error, FileKind, Result};

/// As many symbolic links as Linux follows in one path.
pub(crate) const MAX_LINKS: usize = 40;

/// The highest folder that the client can reach, and its path on the server.
pub(crate) struct Root {
    pub handle: Handle,
    pub path: PathBuf,
}

pub(crate) struct Namespace {
    pub protocol: Protocol,
    pub root: Root,
}

/// A name and the folder that holds it.
pub(crate) struct Located {
    dir: Handle,
    name: Vec<u8>,
}

impl Located {
    pub fn place(&self) -> Place<'_> {
        Place { dir: &self.dir, name: &self.name }
    }
}

pub(crate) fn too_many_links() -> Error {
    Error::invalid("too many levels of symbolic links")
}

impl Namespace {
    /// What `path` names, starting at `dir`. `follow` concerns only its last component.
    pub async fn find(&self, dir: &Handle, path: &Path, follow: bool) -> Result<Node> {
        let (mut dir, mut pending, mut links) = (dir.clone(), Vec::new(), 0);
        self.push(path, &mut dir, &mut pending)?;
        while let Some(name) = pending.pop() {
            let node = self.protocol.lookup(Place { dir: &dir, name: &name }).await?;
            match node.metadata.kind {
                FileKind::Symlink if follow || !pending.is_empty() => {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(too_many_links());
                    }
                    self.push(&self.read_link(&node).await?, &mut dir, &mut pending)?;
                }
                _ if pending.is_empty() => return Ok(node),
                FileKind::Dir => dir = node.handle,
                _ => return Err(Error::from_status(Status::NotDir)),
            }
        }
        Ok(Node { metadata: self.protocol.metadata(&dir).await?, handle: dir })
    }

    /// Puts the names of `path` on the stack `pending`. An absolute path moves `dir` to the root.
    fn push(&self, mut path: &Path, dir: &mut Handle, pending: &mut Vec<Vec<u8>>) -> Result<()> {
        if path.has_root() {
            let outside = |_| Error::invalid("the path leads outside the mounted folder");
            path = path.strip_prefix(&self.root.path).map_err(outside)?;
            *dir = self.root.handle.clone();
        }
        let names = path.components().rev().filter(|component| *component != Component::CurDir);
        pending.extend(names.map(|name| name.as_os_str().as_bytes().to_vec()));
        Ok(())
    }

    pub async fn find_dir(&self, dir: &Handle, path: &Path) -> Result<Handle> {
        if path.as_os_str().is_empty() {
            return Ok(dir.clone());
        }
        let node = self.find(dir, path, true).await?;
        match node.metadata.kind {
            FileKind::Dir => Ok(node.handle),
            _ => Err(Error::from_status(Status::NotDir)),
        }
    }

    /// Finds the folder of `path`, whose last component need not exist.
    pub async fn locate(&self, dir: &Handle, path: &Path) -> Result<Located> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Error::invalid("the path does not end in a name"));
        };
        Ok(Located { dir: self.find_dir(dir, parent).await?, name: name.as_bytes().to_vec() })
    }

    /// Where the symbolic link `link`, which is at `at`, points.
    pub async fn follow(&self, at: &Located, link: &Node) -> Result<Located> {
        self.locate(&at.dir, &self.read_link(link).await?).await
    }

    pub async fn read_link(&self, link: &Node) -> Result<PathBuf> {
        Ok(OsStr::from_bytes(&self.protocol.read_link(&link.handle).await?).into())
    }
}
