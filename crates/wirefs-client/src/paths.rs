//! From paths to handles. NFS leaves this, symbolic links and referrals to the client.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use wirefs_proto::nfs4::Status;
use wirefs_sys::buffer::Buffer;

use crate::protocol::{Filled, Named, Place, Protocol};
use crate::server::{Object, Server};
use crate::{Error, FileKind, Metadata, Result};

/// As many symbolic links as Linux follows in one path.
pub(crate) const MAX_LINKS: usize = 40;
const MAX_V3_NAME_BYTES: usize = 255;

/// The paths of the server that a URL named. They may lead to other servers.
#[derive(Clone)]
pub(crate) struct Namespace(pub Arc<Server>);

#[derive(Clone)]
pub(crate) struct Found {
    pub object: Object,
    pub metadata: Metadata,
}

/// A name and the folder that holds it.
pub(crate) struct Located {
    pub dir: Object,
    name: Vec<u8>,
}

impl Located {
    pub fn place(&self) -> Place<'_> {
        Place { dir: &self.dir.handle, name: &self.name }
    }

    pub fn protocol(&self) -> &Protocol {
        &self.dir.server.protocol
    }

    pub async fn lookup(&self) -> Result<Found> {
        self.dir.lookup(&self.name).await
    }
}

impl Object {
    pub fn protocol(&self) -> &Protocol {
        &self.server.protocol
    }

    /// `named`, which is on the same server.
    pub fn beside(&self, Named { handle, metadata }: Named) -> Found {
        Found { object: Self { server: self.server.clone(), handle }, metadata }
    }

    pub async fn examine(self) -> Result<Found> {
        Ok(Found { metadata: self.protocol().metadata(&self.handle).await?, object: self })
    }

    /// Over NFSv3, the kernel's server takes a call with a longer name for garbage.
    fn check_length(&self, name: &[u8]) -> Result<()> {
        match self.protocol() {
            Protocol::V3(_) if name.len() > MAX_V3_NAME_BYTES => {
                Err(Error::from_status(Status::NameTooLong))
            }
            _ => Ok(()),
        }
    }

    /// One name in this folder. A referral is followed.
    pub async fn lookup(&self, name: &[u8]) -> Result<Found> {
        self.check_length(name)?;
        let place = Place { dir: &self.handle, name };
        match (self.protocol().lookup(place).await, self.protocol()) {
            (Err(error), Protocol::V4(nfs)) if error.status() == Some(Status::Moved) => {
                let follow = async { self.server.follow(nfs.locations(place).await).await };
                Box::pin(follow).await?.examine().await
            }
            (named, _) => Ok(self.beside(named?)),
        }
    }

    pub async fn read_link(&self) -> Result<PathBuf> {
        Ok(OsStr::from_bytes(&self.protocol().read_link(&self.handle).await?).into())
    }
}

fn names_of(path: &Path) -> impl DoubleEndedIterator<Item = &[u8]> {
    let names = path.components().filter(|component| *component != Component::CurDir);
    names.map(|name| name.as_os_str().as_bytes())
}

/// Whether looking up one name at a time could get further than several at once did: past a
/// symbolic link, say, or a referral.
fn may_be_detour(error: &Error) -> bool {
    use Status::{Access, Delay, Grace, NoEnt};
    error.status().is_some_and(|status| !matches!(status, NoEnt | Access | Delay | Grace))
}

impl Namespace {
    /// What `path` names, starting at `dir`. `follow` concerns only its last component.
    pub async fn find(&self, dir: &Object, path: &Path, follow: bool) -> Result<Found> {
        // The names still to look up, with the next one last.
        let (mut dir, mut pending) = (dir.clone(), Vec::new());
        let (mut links, mut stride) = (0, usize::MAX);
        self.push(path, &mut dir, &mut pending).await?;
        while let Some(name) = pending.last() {
            let plain = pending.iter().rev().take_while(|name| *name != b"..");
            let names: Vec<_> = plain.take(stride).map(Vec::as_slice).collect();
            let (count, found) = match dir.protocol() {
                Protocol::V4(nfs) if names.len() > 1 => {
                    let names = &names[..names.len().min(nfs.longest_walk())];
                    (names.len(), nfs.walk(&dir.handle, names).await.map(|it| dir.beside(it)))
                }
                _ => (1, dir.lookup(name).await),
            };
            let found = match found {
                Err(error) if stride > 1 && names.len() > 1 && may_be_detour(&error) => {
                    stride = 1;
                    continue;
                }
                found => found?,
            };
            let is_last = pending.len() == count;
            let is_link = found.metadata.kind == FileKind::Symlink && (follow || !is_last);
            if is_link && count > 1 {
                // Its target starts at the folder that holds it.
                stride = count - 1;
                continue;
            }
            pending.truncate(pending.len() - count);
            match found.metadata.kind {
                _ if is_link && links == MAX_LINKS => return Err(Error::too_many_links()),
                _ if is_link => {
                    (links, stride) = (links + 1, usize::MAX);
                    self.push(&found.object.read_link().await?, &mut dir, &mut pending).await?;
                }
                _ if is_last => return Ok(found),
                FileKind::Dir => dir = found.object,
                _ => return Err(Error::from_status(Status::NotDir)),
            }
        }
        dir.examine().await
    }

    /// Puts the names of `path` on the stack `pending`. An absolute path moves `dir` to its root.
    async fn push(&self, path: &Path, dir: &mut Object, pending: &mut Vec<Vec<u8>>) -> Result<()> {
        let rest;
        (*dir, rest) = self.start(dir, path).await?;
        pending.extend(names_of(&rest).rev().map(<[u8]>::to_vec));
        Ok(())
    }

    async fn start(&self, dir: &Object, path: &Path) -> Result<(Object, PathBuf)> {
        if path.has_root() { self.0.start_of(path).await } else { Ok((dir.clone(), path.into())) }
    }

    pub async fn find_dir(&self, dir: &Object, path: &Path) -> Result<Object> {
        if path.as_os_str().is_empty() {
            return Ok(dir.clone());
        }
        let found = self.find(dir, path, true).await?;
        match found.metadata.kind {
            FileKind::Dir => Ok(found.object),
            _ => Err(Error::from_status(Status::NotDir)),
        }
    }

    /// Finds the folder of `path`, whose last component need not exist.
    pub async fn locate(&self, dir: &Object, path: &Path) -> Result<Located> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Error::invalid("the path does not end in a name"));
        };
        let dir = self.find_dir(dir, parent).await?;
        dir.check_length(name.as_bytes())?;
        Ok(Located { dir, name: name.as_bytes().to_vec() })
    }

    /// Where the symbolic link `link`, which is at `at`, points.
    pub async fn follow(&self, at: &Located, link: &Object) -> Result<Located> {
        self.locate(&at.dir, &link.read_link().await?).await
    }

    /// Finds a file and reads from it in one round trip. `None` where that cannot be done.
    pub async fn find_and_read(
        &self,
        dir: &Object,
        path: &Path,
        offset: u64,
        sink: Buffer,
    ) -> Result<Option<(Found, Filled)>> {
        let (dir, rest) = self.start(dir, path).await?;
        let Protocol::V4(nfs) = dir.protocol() else { return Ok(None) };
        let names: Vec<_> = names_of(&rest).collect();
        let fits = (1..=dir.server.negotiated().read_size).contains(&sink.len());
        if !fits || names.len() > nfs.longest_walk() || names.contains(&&b".."[..]) {
            return Ok(None);
        }
        match nfs.walk_and_read(&dir.handle, &names, offset, sink).await {
            Ok((named, filled)) => Ok(Some((dir.beside(named), filled))),
            Err(error) if may_be_detour(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
