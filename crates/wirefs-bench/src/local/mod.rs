//! A target on this host: any file system, mount or device.

mod calls;
mod engine;
mod ring;

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::folder::{ENDLESS_BYTES, Engine, Entry, Folder, Kind, Task};

struct LocalFolder(PathBuf);

pub(crate) fn open(target: &Path) -> Result<(Box<dyn Folder>, Option<PathBuf>)> {
    let path = target.canonicalize().doing(|| format!("open {}", target.display()))?;
    Ok(match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if !path.is_dir() => {
            (Box::new(LocalFolder(parent.to_owned())), Some(name.into()))
        }
        _ => (Box::new(LocalFolder(path)), None),
    })
}

impl Folder for LocalFolder {
    fn full_name(&self, name: &Path) -> PathBuf {
        self.0.join(name)
    }

    fn entry(&self, name: &Path) -> io::Result<Entry> {
        let path = self.0.join(name);
        let metadata = fs::metadata(&path)?;
        let (kind, bytes) = match metadata.file_type() {
            kind if kind.is_file() => (Kind::Data, metadata.len()),
            kind if kind.is_dir() => (Kind::Folder, 0),
            kind if kind.is_block_device() => {
                (Kind::Data, File::open(path)?.seek(SeekFrom::End(0))?)
            }
            kind if kind.is_char_device() => (Kind::Data, ENDLESS_BYTES),
            _ => (Kind::Other, 0),
        };
        Ok(Entry { kind, bytes, file_id: metadata.ino() })
    }

    fn create(&self, name: &Path) -> io::Result<()> {
        File::create_new(self.0.join(name)).map(drop)
    }

    fn set_len(&self, name: &Path, bytes: u64) -> io::Result<()> {
        File::options().write(true).open(self.0.join(name))?.set_len(bytes)
    }

    fn remove(&self, name: &Path) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn create_folder(&self, name: &Path) -> io::Result<()> {
        fs::create_dir(self.0.join(name))
    }

    fn remove_folder(&self, name: &Path) -> io::Result<()> {
        fs::remove_dir(self.0.join(name))
    }

    fn engine<'a>(&'a self, task: Task<'a>) -> Result<Box<dyn Engine + 'a>> {
        Ok(Box::new(engine::LocalEngine::open(&self.0, task)?))
    }
}
