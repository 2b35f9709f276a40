//! A folder on either side of a copy.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{AtFlags, Mode, OFlags};
use wirefs_client::{Changes, Client, FileKind, Metadata, OpenOptions, ReadDir};

use crate::file::{File, Opened};
use crate::local::{self, blocking};
use crate::location::{At, Failure, Result};

/// A folder's mode while it is being filled.
const PRIVATE_FOLDER: u32 = 0o700;
const PRIVATE_FILE: u32 = 0o600;

/// The attributes of a file on either side.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Info {
    pub kind: FileKind,
    pub len: u64,
    pub used_bytes: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub file_id: u64,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub changed: SystemTime,
}

impl From<Metadata> for Info {
    fn from(metadata: Metadata) -> Self {
        let Metadata { kind, len, used_bytes, mode, uid, gid, file_id, .. } = metadata;
        let Metadata { accessed, modified, changed, .. } = metadata;
        Self { kind, len, used_bytes, mode, uid, gid, file_id, accessed, modified, changed }
    }
}

impl Info {
    pub fn times(&self) -> Changes {
        Changes::new().accessed(self.accessed).modified(self.modified)
    }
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
                *slot = Some(listing);
                Ok(entries)
            }
            Self::Remote(listing) => {
                let entry = listing.next_entry().await?;
                Ok(entry.map(|entry| (entry.name, entry.metadata.into())).into_iter().collect())
            }
        }
    }
}

impl Entry {
    /// Its neighbour of another name.
    pub fn sibling(&self, name: impl Into<PathBuf>) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// The entry `name` in this folder, which must have been entered.
    pub fn child(&self, name: &OsStr) -> Self {
        Self { folder: self.folder.clone(), name: name.into(), shown: self.shown.join(name) }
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

    /// Of the entry itself, not of what it may point to.
    pub async fn info(&self) -> Result<Info> {
        let remote = async |client: Client, name| Ok(client.symlink_metadata(name).await?.into());
        self.step(|folder, name| local::info_at(folder, name), remote).await
    }

    /// The folder as its own `.`. A symbolic link is refused.
    pub async fn enter(&self) -> Result<Self> {
        if self.info().await?.kind != FileKind::Dir {
            return Err(Failure::new(&self.shown, ErrorKind::NotADirectory, "not a folder"));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW;
        let folder = self.step(
            move |folder, name| local::open_at(folder, name, flags).map(Arc::new).map(Side::Local),
            async |client, name| client.open_dir(name).await.map(Side::Remote),
        );
        Ok(Self { folder: folder.await?, name: ".".into(), shown: self.shown.clone() })
    }

    /// Makes the folder unless it exists, and enters it. Also returns whether it is new.
    pub async fn make_and_enter(&self) -> Result<(Self, bool)> {
        if self.name == Path::new(".") {
            return Ok((self.clone(), false));
        }
        let made = self.step(
            |folder, name| rustix::fs::mkdirat(folder, name, Mode::from_raw_mode(PRIVATE_FOLDER)),
            async |client, name| client.create_dir(name, PRIVATE_FOLDER).await.map(drop),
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

    /// Lets the owner fill this entered folder, which an earlier copy may have left read-only.
    pub async fn make_writable(&self) -> Result<()> {
        let mode = self.info().await?.mode;
        if mode & PRIVATE_FOLDER == PRIVATE_FOLDER {
            return Ok(());
        }
        let mode = mode | PRIVATE_FOLDER;
        self.step(
            move |folder, name| {
                rustix::fs::chmodat(folder, name, Mode::from_raw_mode(mode), AtFlags::empty())
            },
            async |client, name| client.set_metadata(name, Changes::new().mode(mode)).await,
        )
        .await
    }

    /// Gives this entered folder the mode and times of `info`, and makes its names durable.
    pub async fn finish_folder(&self, info: Info) -> Result<()> {
        self.step(
            move |folder, _| local::finish(&local::reopen(folder)?, &info),
            async |client, name| client.set_metadata(name, info.times().mode(info.mode)).await,
        )
        .await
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

    /// Lists this entered folder.
    pub async fn list(&self) -> Result<Listing> {
        let local = |folder: &OwnedFd, _: &Path| {
            io::Result::Ok(Listing::Local(Some(rustix::fs::Dir::new(local::reopen(folder)?)?)))
        };
        self.step(local, async |client, name| client.read_dir(name).await.map(Listing::Remote))
            .await
    }

    pub async fn open(&self) -> Result<File> {
        // A FIFO that has taken the file's place must not make the copy wait.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        self.open_with(flags, OpenOptions::new()).await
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
            async |client, name| client.open_with(name, options).await.map(Opened::Remote),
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

    /// Makes a symbolic link with the times of `info`.
    pub async fn symlink(&self, target: PathBuf, info: Info) -> Result<()> {
        let local_target = target.clone();
        let local = move |folder: &OwnedFd, name: &Path| {
            rustix::fs::symlinkat(local_target, folder, name)?;
            let times = local::timestamps(&info)?;
            io::Result::Ok(rustix::fs::utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
        };
        let remote = async |client: Client, name: PathBuf| {
            client.symlink(target, &name).await?;
            match client.set_metadata(name, info.times()).await {
                // Not every server can set the times of a link.
                Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
                Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
                outcome => outcome,
            }
        };
        self.step(local, remote).await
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
}
