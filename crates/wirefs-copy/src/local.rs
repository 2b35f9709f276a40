//! This machine's files. Names are resolved against an open folder and never through a symbolic
//! link, so nothing that a server sends can lead outside the destination.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{Dir, Mode, OFlags, SeekFrom, Timespec, Timestamps};
use rustix::io::Errno;
use wirefs_client::FileKind;

use crate::folder::Info;

/// How many entries one trip to a blocking thread lists.
const LISTING_BATCH: usize = 256;

pub(crate) async fn blocking<T: Send + 'static, E: Into<io::Error>>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(|| work().map_err(Into::into)).await?
}

pub(crate) fn open_at(folder: impl AsFd, name: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(folder, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?)
}

/// The folder itself, opened so that it can be listed, changed and synced.
pub(crate) fn reopen(folder: &OwnedFd) -> io::Result<File> {
    open_at(folder, Path::new("."), OFlags::RDONLY | OFlags::DIRECTORY).map(File::from)
}

pub(crate) fn info_at(folder: impl AsFd, name: &Path) -> io::Result<Info> {
    info(&File::from(open_at(folder, name, OFlags::PATH | OFlags::NOFOLLOW)?).metadata()?)
}

pub(crate) fn info(metadata: &fs::Metadata) -> io::Result<Info> {
    let changed = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    Ok(Info {
        kind: match metadata.file_type() {
            kind if kind.is_file() => FileKind::File,
            kind if kind.is_dir() => FileKind::Dir,
            kind if kind.is_symlink() => FileKind::Symlink,
            _ => FileKind::Other,
        },
        len: metadata.len(),
        used_bytes: metadata.blocks() * 512,
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        file_id: metadata.ino(),
        accessed: metadata.accessed()?,
        modified: metadata.modified()?,
        changed: UNIX_EPOCH + changed,
    })
}

pub(crate) fn timestamps(info: &Info) -> io::Result<Timestamps> {
    let convert = |time: SystemTime| match time.duration_since(UNIX_EPOCH) {
        Ok(after) => Timespec::try_from(after),
        Err(before) => Timespec::try_from(before.duration()).map(|before| -before),
    };
    Ok(Timestamps {
        last_access: convert(info.accessed).map_err(io::Error::other)?,
        last_modification: convert(info.modified).map_err(io::Error::other)?,
    })
}

/// Gives `file` the mode and times of `info`, and syncs it.
pub(crate) fn finish(file: &File, info: &Info) -> io::Result<()> {
    rustix::fs::fchmod(file, Mode::from_raw_mode(info.mode))?;
    rustix::fs::futimens(file, &timestamps(info)?)?;
    file.sync_all()
}

/// The next few entries. None are left when the result is empty.
pub(crate) fn list(listing: &mut Dir) -> io::Result<Vec<(OsString, Info)>> {
    let mut entries = Vec::new();
    while entries.len() < LISTING_BATCH
        && let Some(entry) = listing.read().transpose()?
    {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        match info_at(listing.fd()?, name.as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            info => entries.push((name.into(), info?)),
        }
    }
    Ok(entries)
}

/// Fills `bytes` through `read`, which is told how much is filled. Short only at the end.
pub(crate) fn fill(
    bytes: &mut [u8],
    mut read: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut filled = 0;
    while filled < bytes.len() {
        match read(&mut bytes[filled..], filled as u64) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            count => filled += count?,
        }
    }
    Ok(filled)
}

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    fill(bytes, |rest, filled| file.read_at(rest, offset + filled))
}

pub(crate) fn next_data(file: &File, offset: u64) -> io::Result<Option<Range<u64>>> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Ok(start) => Ok(Some(start..rustix::fs::seek(file, SeekFrom::Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        Err(Errno::INVAL) => Ok(Some(offset..u64::MAX)),
        Err(error) => Err(error.into()),
    }
}
