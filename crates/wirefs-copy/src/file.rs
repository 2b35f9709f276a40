//! An open file on either side of a copy.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::Advice;
use wirefs_client::Buffer;

use crate::failure::{At, Result};
use crate::info::{Info, Update};
use crate::local::{self, blocking};

pub(crate) enum Opened {
    Local(Arc<fs::File>),
    Remote(wirefs_client::File),
}

pub(crate) struct File {
    pub opened: Opened,
    /// What stands for it in messages.
    pub shown: PathBuf,
}

impl File {
    async fn locally<T: Send + 'static>(
        &self,
        file: &Arc<fs::File>,
        work: impl FnOnce(&fs::File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = file.clone();
        blocking(move || work(&file)).await.at(&self.shown)
    }

    pub async fn info(&self) -> Result<Info> {
        match &self.opened {
            Opened::Local(file) => self.locally(file, local::info).await,
            Opened::Remote(file) => file.metadata().await.map(|it| Info::from(&it)).at(&self.shown),
        }
    }

    pub async fn read_at(&self, mut buffer: Buffer, offset: u64) -> Result<Buffer> {
        match &self.opened {
            Opened::Local(file) => {
                let read = move |file: &fs::File| {
                    let len = local::read_at(file, &mut buffer, offset)?;
                    buffer.set_len(len);
                    Ok(buffer)
                };
                self.locally(file, read).await
            }
            Opened::Remote(file) => file.read_at(buffer, offset).await.at(&self.shown),
        }
    }

    /// A write that `is_all` of the file is made stable at once, which saves a round trip.
    pub async fn write_at(&self, buffer: Buffer, offset: u64, is_all: bool) -> Result<()> {
        match &self.opened {
            Opened::Local(file) => {
                self.locally(file, move |file| file.write_all_at(&buffer, offset)).await
            }
            Opened::Remote(file) if is_all => {
                file.write_stable_at(buffer, offset).await.at(&self.shown)
            }
            Opened::Remote(file) => file.write_at(buffer, offset).await.at(&self.shown),
        }
    }

    pub async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        match &self.opened {
            Opened::Local(file) => self.locally(file, move |it| local::next_data(it, offset)).await,
            Opened::Remote(file) => file.next_data(offset).await.at(&self.shown),
        }
    }

    pub async fn set_len(&self, len: u64) -> Result<()> {
        match &self.opened {
            Opened::Local(file) => self.locally(file, move |file| file.set_len(len)).await,
            Opened::Remote(file) => file.set_len(len).await.at(&self.shown),
        }
    }

    /// Syncs, so that what is read back is what was stored and not this machine's cache of it.
    pub async fn settle(&self) -> Result<()> {
        let settle = |file: &fs::File| {
            file.sync_data()?;
            Ok(rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?)
        };
        match &self.opened {
            Opened::Local(file) => self.locally(file, settle).await,
            Opened::Remote(file) => file.sync().await.at(&self.shown),
        }
    }

    /// Makes a server put the data on its disk, so that an error in that is not taken for an
    /// error in what follows.
    pub async fn commit(&self) -> Result<()> {
        match &self.opened {
            Opened::Local(_) => Ok(()),
            Opened::Remote(file) => file.sync().await.at(&self.shown),
        }
    }

    pub async fn sync(&self) -> Result<()> {
        match &self.opened {
            Opened::Local(file) => self.locally(file, fs::File::sync_all).await,
            Opened::Remote(_) => self.commit().await,
        }
    }

    pub async fn set(&self, update: Update) -> Result<()> {
        match &self.opened {
            Opened::Local(file) => self.locally(file, move |file| local::set(file, update)).await,
            Opened::Remote(file) => {
                update.send(|changes| file.set_metadata(changes)).await.at(&self.shown)
            }
        }
    }

    /// Every task that shared it must have ended.
    pub async fn close(self: Arc<Self>) -> Result<()> {
        match Arc::into_inner(self) {
            Some(Self { opened: Opened::Remote(file), shown }) => file.close().await.at(&shown),
            _ => Ok(()),
        }
    }
}
