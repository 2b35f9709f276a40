//! An open file on either side of a copy.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::Advice;
use wirefs_client::Buffer;

use crate::folder::Info;
use crate::local::{self, blocking};
use crate::location::{At, Result};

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
            Opened::Local(file) => self.locally(file, |file| local::info(&file.metadata()?)).await,
            Opened::Remote(file) => file.metadata().await.map(Info::from).at(&self.shown),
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

    /// Gives it the mode and times of `info`, and syncs it.
    pub async fn finish(&self, info: Info) -> Result<()> {
        match &self.opened {
            Opened::Local(file) => self.locally(file, move |file| local::finish(file, &info)).await,
            Opened::Remote(file) => {
                file.set_metadata(info.times().mode(info.mode)).await.at(&self.shown)
            }
        }
    }

    /// Gives it `mode`, leaves its times, and syncs it.
    pub async fn finish_stream(&self, mode: u32) -> Result<()> {
        match &self.opened {
            Opened::Local(_) => self.finish(Info { mode, ..self.info().await? }).await,
            Opened::Remote(file) => {
                file.set_metadata(wirefs_client::Changes::new().mode(mode)).await.at(&self.shown)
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
