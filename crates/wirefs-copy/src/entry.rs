//! A name in a folder, on either side of a copy.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, Mode, OFlags};
use wirefs_client::{Client, OpenOptions, ReadDir};

use crate::failure::{At, Failure, Result};
use crate::file::{File, Opened};
use crate::info::{Info, Update};
use crate::local::{self, blocking};

/// A file's mode while it is being filled.
pub(crate) const PRIVATE_FILE: u32 = 0o600;
/// Each level holds two descriptors, and a server can make up a tree without end.
pub(crate) const MAX_DEPTH: usize = 256;

pub(crate) fn too_deep(path: &Path) -> Failure {
    Failure::new(path, ErrorKind::Other, &format!("folders nest more than {MAX_DEPTH} deep"))
}

#[derive(Clone)]
pub(crate) enum Side {
    Local(Arc<OwnedFd>),
    Remote(Client),
}

/// A name in a folder. The name `.` is the folder itself.
#[derive(Clone)]
pub(crate) struct Entry {
    pub folder: Side,
    pub name: PathBuf,
    /// What stands for it in messages.
    pub shown: PathBuf,
    /// If it is a symbolic link, it stands for what that points to.
    pub follows: bool,
}

pub(crate) enum Listing {
    Local(Option<rustix::fs::Dir>),
    Remote(ReadDir),
}

impl Listing {
    /// The next few entries. None are left when the result is empty.
    pub async fn next(&mut self) -> io::Result<Vec<(OsString, Info)>> {
        match self {
            Self::Local(slot) => {
                let Some(mut listing) = slot.take() else { return Ok(Vec::new()) };
                let list = move || local::list(&mut listing).map(|entries| (listing, entries));
                let (listing, entries) = blocking(list).await?;
                *slot = Some(listing).filter(|_| entries.len() == local::LISTING_BATCH);
                Ok(entries)
            }
            Self::Remote(listing) => {
                let entry = listing.next_entry().await?;
                Ok(entry
                    .map(|entry| (entry.name, Info::from(&entry.metadata)))
                    .into_iter()
                    .collect())
            }
        }
    }
}

impl Entry {
    /// Its neighbour of another name, under which it is shown all the same.
    pub fn sibling(&self, name: impl Into<PathBuf>) -> Self {
        Self { name: name.into(), follows: false, ..self.clone() }
    }

    /// The entry `name` in this folder, which must have been entered.
    pub fn child(&self, name: &OsStr) -> Self {
        let (folder, shown) = (self.folder.clone(), self.shown.join(name));
        Self { folder, name: name.into(), shown, follows: false }
    }

    /// Does one step, in the way that this side calls for.
    async fn step<T: Send + 'static, E: Into<io::Error>, F>(
        &self,
        local: impl FnOnce(&OwnedFd, &Path) -> Result<T, E> + Send + 'static,
        remote: impl FnOnce(Client, PathBuf) -> F,
    ) -> Result<T>
    where
        F: Future<Output = wirefs_client::Result<T>>,
    {
        match (self.folder.clone(), self.name.clone()) {
            (Side::Local(folder), name) => blocking(move || local(&folder, &name)).await,
            (Side::Remote(client), name) => remote(client, name).await.map_err(Into::into),
        }
        .at(&self.shown)
    }

    fn flags(&self, flags: OFlags) -> OFlags {
        if self.follows { flags } else { flags | OFlags::NOFOLLOW }
    }

    async fn node(&self, client: Client) -> wirefs_client::Result<wirefs_client::Node> {
        if self.follows {
            client.node(&self.name).await
        } else {
            client.symlink_node(&self.name).await
        }
    }

    pub async fn info(&self) -> Result<Info> {
        let flags = if self.follows { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW };
        let remote = async |client, _| Ok(self.node(client).await?.metadata().into());
        self.step(move |folder, name| local::info_at(folder, name, flags), remote).await
    }

    pub async fn info_if_any(&self) -> Result<Option<Info>> {
        match self.info().await {
            Err(failure) if failure.kind() == ErrorKind::NotFound => Ok(None),
            info => info.map(Some),
        }
    }

    /// Whether it is the same file as `other`, which may be on another side. Two sides show no
    /// common device number, so an equal inode number and ctime must do.
    pub async fn is_same_as(&self, other: &Self) -> Result<bool> {
        let (before, found) = (other.info().await?, self.info().await?);
        Ok(before.file_id == found.file_id
            && (before.changed..=other.info().await?.changed).contains(&found.changed))
    }

    /// The folder as its own `.`.
    pub async fn enter(&self) -> Result<Self> {
        let flags = self.flags(OFlags::PATH | OFlags::DIRECTORY);
        let local = move |folder: &OwnedFd, name: &Path| match local::open_at(folder, name, flags) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                Err(io::Error::new(error.kind(), "not a folder"))
            }
            opened => opened.map(Arc::new).map(Side::Local),
        };
        let remote = async |client, _| self.node(client).await?.try_into().map(Side::Remote);
        let folder = self.step(local, remote).await?;
        Ok(Self { folder, name: ".".into(), shown: self.shown.clone(), follows: false })
    }

    /// Enters each folder of `path` in turn, from this entered one.
    pub async fn descend(&self, path: &Path) -> Result<Self> {
        let mut folder = self.clone();
        for name in path {
            folder = folder.child(name).enter().await?;
        }
        Ok(folder)
    }

    /// Makes the folder unless it exists, and enters it. Also returns whether it is new.
    pub async fn make_and_enter(&self, mode: u32) -> Result<(Self, bool)> {
        if self.name == Path::new(".") {
            return Ok((self.clone(), false));
        }
        let made = self.step(
            move |folder, name| rustix::fs::mkdirat(folder, name, Mode::from_raw_mode(mode)),
            async |client, name| client.create_dir(name, mode).await.map(drop),
        );
        match made.await {
            Ok(()) => Ok((self.enter().await?, true)),
            Err(failure) if failure.kind() == ErrorKind::AlreadyExists => {
                Ok((self.enter().await?, false))
            }
            // The parent of an export is read-only, and some servers say so first.
            Err(failure) => Ok((self.enter().await.or(Err(failure))?, false)),
        }
    }

    /// Adds `bits` to its mode, which is `mode`. A file of someone else's may be usable as it is,
    /// so a refusal is left for the next step to meet.
    pub async fn allow(&self, bits: u32, mode: u32) {
        if mode & bits != bits {
            let _ = self.set(Update::mode(mode | bits)).await;
        }
    }

    pub async fn set(&self, update: Update) -> Result<()> {
        let remote = async |client: Client, name| {
            let node = client.symlink_node(name).await?;
            update.send(|changes| node.set_metadata(changes)).await
        };
        self.step(move |folder, name| local::set_at(folder, name, update), remote).await
    }

    /// Those of the `user.` namespace, without that prefix. A side that cannot have any has none.
    pub async fn xattrs(&self) -> Result<BTreeMap<OsString, Vec<u8>>> {
        let flags = self.flags(OFlags::RDONLY | OFlags::NONBLOCK);
        let xattrs = self.step(
            move |folder, name| local::xattrs(&local::open_at(folder, name, flags)?),
            async |client, _| self.node(client).await?.xattrs().await,
        );
        match xattrs.await {
            Err(failure) if failure.kind() == ErrorKind::Unsupported => Ok(BTreeMap::new()),
            xattrs => Ok(xattrs?.into_iter().collect()),
        }
    }

    pub async fn set_xattr(&self, key: OsString, value: Option<Vec<u8>>) -> Result<()> {
        let flags = self.flags(OFlags::RDONLY | OFlags::NONBLOCK);
        let (local_key, local_value) = (key.clone(), value.clone());
        let local = move |folder: &OwnedFd, name: &Path| {
            local::set_xattr(&local::open_at(folder, name, flags)?, &local_key, local_value)
        };
        let remote =
            async |client, _| self.node(client).await?.set_xattr(&key, value.as_deref()).await;
        self.step(local, remote).await
    }

    /// Makes the names in its folder durable. A server has done so before each reply.
    pub async fn sync_folder(&self) -> Result<()> {
        let sync = |folder: &OwnedFd, _: &Path| match local::reopen(folder) {
            // A folder that can be written and not read cannot be synced.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            folder => folder?.sync_all(),
        };
        self.step(sync, async |_, _| Ok(())).await
    }

    /// Lists the folder that holds it, or that it is if it has been entered.
    pub async fn list(&self) -> Result<Listing> {
        let local = |folder: &OwnedFd, _: &Path| {
            io::Result::Ok(Listing::Local(Some(rustix::fs::Dir::new(local::reopen(folder)?)?)))
        };
        self.step(local, async |client, _| client.read_dir("").await.map(Listing::Remote)).await
    }

    pub async fn open(&self) -> Result<File> {
        // A FIFO that has taken the file's place must not make the copy wait.
        self.open_with(self.flags(OFlags::RDONLY | OFlags::NONBLOCK), OpenOptions::new()).await
    }

    pub async fn open_to_continue(&self) -> Result<File> {
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        self.open_with(flags, OpenOptions::new().write(true)).await
    }

    /// The name must be one that nobody else would pick.
    pub async fn create(&self) -> Result<File> {
        let options = OpenOptions::new().create(true).mode(PRIVATE_FILE);
        self.open_with(OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, options).await
    }

    async fn open_with(&self, flags: OFlags, options: OpenOptions) -> Result<File> {
        let opened = self.step(
            move |folder, name| {
                local::open_at(folder, name, flags).map(|file| Opened::Local(Arc::new(file.into())))
            },
            async |client, name| match flags.contains(OFlags::NOFOLLOW) {
                true => client.symlink_node(name).await?.open(options).await.map(Opened::Remote),
                false => client.open_with(name, options).await.map(Opened::Remote),
            },
        );
        Ok(File { opened: opened.await?, shown: self.shown.clone() })
    }

    pub async fn read_link(&self) -> Result<PathBuf> {
        let local = |folder: &OwnedFd, name: &Path| {
            let target = rustix::fs::readlinkat(folder, name, Vec::new());
            target.map(|target| OsString::from_vec(target.into_bytes()).into())
        };
        self.step(local, async |client, name| client.read_link(name).await).await
    }

    pub async fn symlink(&self, target: PathBuf) -> Result<()> {
        let local_target = target.clone();
        self.step(
            move |folder, name| rustix::fs::symlinkat(local_target, folder, name),
            async |client, name| client.symlink(target, name).await,
        )
        .await
    }

    /// Makes it a further name of `file`, which is on the same side.
    pub async fn hard_link(&self, file: &Self) -> Result<()> {
        match (self.folder.clone(), file.folder.clone()) {
            (Side::Local(to), Side::Local(from)) => {
                let (old, new) = (file.name.clone(), self.name.clone());
                blocking(move || rustix::fs::linkat(from, old, to, new, AtFlags::empty())).await
            }
            (Side::Remote(to), Side::Remote(from)) => {
                let node = file.node(from).await.at(&file.shown)?;
                to.hard_link(&node, &self.name).await.map_err(Into::into)
            }
            _ => Err(ErrorKind::CrossesDevices.into()),
        }
        .at(&self.shown)
    }

    pub async fn rename_to(&self, to: &Path) -> Result<()> {
        let local_to = to.to_owned();
        self.step(
            move |folder, name| rustix::fs::renameat(folder, name, folder, local_to),
            async |client, name| client.rename(name, to).await,
        )
        .await
    }

    pub async fn remove_file(&self) -> Result<()> {
        self.step(
            |folder, name| rustix::fs::unlinkat(folder, name, AtFlags::empty()),
            async |client, name| client.remove_file(name).await,
        )
        .await
    }

    pub async fn remove_dir(&self) -> Result<()> {
        self.step(
            |folder, name| rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR),
            async |client, name| client.remove_dir(name).await,
        )
        .await
    }
}
