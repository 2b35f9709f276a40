//! This machine's files. Names are resolved against an open folder and never through a symbolic
//! link, so nothing that a server sends can lead outside the destination.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::buffer::spare_capacity;
use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, SeekFrom, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;
use wirefs_client::FileKind;

use crate::info::{Info, Update};

/// How many entries one trip to a blocking thread lists.
pub(crate) const LISTING_BATCH: usize = 256;
/// Linux's longest extended attribute, and its longest list of them.
const XATTR_BYTES: usize = 64 << 10;
/// The one namespace of extended attributes that NFS carries (RFC 8276 §5).
const USER: &[u8] = b"user.";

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

// The widths of the fields differ between processors.
#[allow(clippy::unnecessary_cast)]
pub(crate) fn info_at(folder: impl AsFd, name: &Path, flags: AtFlags) -> io::Result<Info> {
    let stat = rustix::fs::statat(folder, name, flags)?;
    let time = |seconds: i64, nanoseconds: u64| {
        let whole = Duration::from_secs(seconds.unsigned_abs());
        let time =
            if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
        time.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds)))
            .unwrap_or(UNIX_EPOCH)
    };
    Ok(Info {
        kind: match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Dir,
            FileType::Symlink => FileKind::Symlink,
            _ => FileKind::Other,
        },
        len: stat.st_size as u64,
        used_bytes: stat.st_blocks as u64 * 512,
        mode: stat.st_mode & 0o7777,
        links: stat.st_nlink as u32,
        owner: Some((stat.st_uid, stat.st_gid)),
        file_system_id: stat.st_dev as u64,
        file_id: stat.st_ino as u64,
        accessed: time(stat.st_atime as i64, stat.st_atime_nsec as u64),
        modified: time(stat.st_mtime as i64, stat.st_mtime_nsec as u64),
        changed: time(stat.st_ctime as i64, stat.st_ctime_nsec as u64),
    })
}

pub(crate) fn info(file: &File) -> io::Result<Info> {
    info_at(file, Path::new(""), AtFlags::EMPTY_PATH)
}

fn timestamps((accessed, modified): (SystemTime, SystemTime)) -> io::Result<Timestamps> {
    let convert = |time: SystemTime| match time.duration_since(UNIX_EPOCH) {
        Ok(after) => Timespec::try_from(after),
        Err(before) => Timespec::try_from(before.duration()).map(|before| -before),
    };
    Ok(Timestamps {
        last_access: convert(accessed).map_err(io::Error::other)?,
        last_modification: convert(modified).map_err(io::Error::other)?,
    })
}

/// Sets the times and the mode of `update`, either even if the other is refused.
pub(crate) fn set(file: &File, update: Update) -> io::Result<()> {
    let times = update.times.map(timestamps).transpose()?;
    let timed = times.map_or(Ok(()), |times| rustix::fs::futimens(file, &times));
    let chmod = |mode| rustix::fs::fchmod(file, Mode::from_raw_mode(mode));
    Ok(update.mode.map_or(Ok(()), chmod).and(timed)?)
}

/// As [`set`], by name, and for the owner too.
pub(crate) fn set_at(folder: &OwnedFd, name: &Path, update: Update) -> io::Result<()> {
    let itself = AtFlags::SYMLINK_NOFOLLOW;
    if let Some((uid, gid)) = update.owner {
        let (uid, gid) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid));
        rustix::fs::chownat(folder, name, Some(uid), Some(gid), itself)?;
    }
    let times = update.times.map(timestamps).transpose()?;
    let timed = times.map_or(Ok(()), |times| rustix::fs::utimensat(folder, name, &times, itself));
    let chmod = |mode| {
        if name == Path::new(".") {
            return Ok(rustix::fs::chmodat(
                folder,
                name,
                Mode::from_raw_mode(mode),
                AtFlags::empty(),
            )?);
        }
        // chmod follows a link, so it is given the file itself, by its descriptor's name.
        let file = open_at(folder, name, OFlags::PATH | OFlags::NOFOLLOW)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        io::Result::Ok(rustix::fs::chmod(path, Mode::from_raw_mode(mode))?)
    };
    update.mode.map_or(Ok(()), chmod).and(timed.map_err(Into::into))
}

pub(crate) fn xattrs(file: &OwnedFd) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    let (mut names, mut found) = (Vec::with_capacity(XATTR_BYTES), Vec::new());
    rustix::fs::flistxattr(file, spare_capacity(&mut names))?;
    for name in names.split(|&byte| byte == 0).filter(|name| name.starts_with(USER)) {
        let mut value = Vec::with_capacity(XATTR_BYTES);
        match rustix::fs::fgetxattr(file, name, spare_capacity(&mut value)) {
            Err(Errno::NODATA) => {}
            read => {
                found.push((OsStr::from_bytes(&name[USER.len()..]).into(), value[..read?].into()))
            }
        }
    }
    Ok(found)
}

pub(crate) fn set_xattr(file: &OwnedFd, name: &OsStr, value: Option<Vec<u8>>) -> io::Result<()> {
    let name = [USER, name.as_bytes()].concat();
    Ok(match value {
        Some(value) => rustix::fs::fsetxattr(file, name, &value, XattrFlags::empty()),
        None => rustix::fs::fremovexattr(file, name),
    }?)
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
        match info_at(listing.fd()?, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW) {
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
