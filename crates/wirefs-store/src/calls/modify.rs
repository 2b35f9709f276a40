//! Setting attributes.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Release;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid};
use rustix::io::Errno;
use rustix::path::DecInt;
use wirefs_sys::files::may_access;

use crate::attributes::{Attributes, Change, Kind, NewAttributes, SET_ID, SetTime, Time};
use crate::context::Context;
use crate::data::write::check_range;
use crate::error::{Error, OsResult, Result};
use crate::files::handle::Handle;
use crate::files::proc::ProcFds;
use crate::files::traits::Medium;
use crate::open::file::{Direction, OpenFile};
use crate::steps::mutation::{MAX_INLINE_BYTES, Mutation, Needs, mutate};
use crate::steps::{opening, permission};

pub(crate) fn set_attributes(
    cx: &Context<'_>,
    file: &Handle,
    new: &NewAttributes,
    guard: Option<Time>,
) -> Result<Change> {
    let file = opening::file(cx, file)?;
    permission::check_writable(cx)?;
    cx.leave_loop_if(file.medium() != Medium::Memory)?;
    let before = opening::describe(cx, &file)?;
    if guard.is_some_and(|changed| changed != before.changed) {
        return Err(Error::NotSync);
    }
    check_values(new)?;
    if *new == NewAttributes::default() {
        return Ok(Change::none(before));
    }
    if new.size.is_some() {
        if before.kind != Kind::Regular {
            return Err(Error::NotRegular(before.kind));
        }
        permission::permit(cx, &file, Direction::Write)?;
        opening::data(cx, &file, Direction::Write)?;
    }
    let needs = Needs {
        is_data: false,
        is_set_id: (before.mode | new.mode.unwrap_or(0)) & SET_ID != 0,
        is_long: new.size.is_some_and(|size| size < before.size && before.used > MAX_INLINE_BYTES),
    };
    mutate(cx, &file, needs, |mutation| {
        apply(mutation, &cx.store().catalog.proc, &file, &before, new).inspect_err(|_| {
            // The steps before the one that failed stay done.
            if mutation.describe(&file).is_ok_and(|after| after != before) {
                mutation.note_change(&file);
            }
        })?;
        mutation.finish(&file, before)
    })
}

/// Each step disturbs what the later ones set: a new size moves mtime, and a new size or owner
/// clears set-ID bits. For a new size, the file must be open for writing.
pub(super) fn apply(
    mutation: &Mutation<'_>,
    proc: &ProcFds,
    file: &OpenFile,
    now: &Attributes,
    new: &NewAttributes,
) -> OsResult<()> {
    let modified = new.modified.filter(|time| *time != SetTime::Now || new.size.is_none());
    let mut times = [new.accessed, modified];
    let sets_times = times != [None, None];
    let touches_mtime_alone = times == [None, Some(SetTime::Now)];
    // libfuse 2 silently drops a change of one time alone.
    if file.medium() == Medium::Remote && !file.volume.traits.is_cluster {
        let kept_mtime = if new.size.is_some() { SetTime::Now } else { SetTime::To(now.modified) };
        times = [times[0].or(Some(SetTime::To(now.accessed))), times[1].or(Some(kept_mtime))];
    }
    let is_left_to_server = mutation.as_caller(|| {
        if let Some(size) = new.size {
            fs::ftruncate(file.opened(Direction::Write).ok_or(Errno::BADF)?, size)?;
        }
        if new.uid.is_some() || new.gid.is_some() || new.mode.is_some() {
            let outcome = set_owner_and_mode(proc, file, new);
            file.rights.version.fetch_add(1, Release);
            outcome?;
        }
        match sets_times.then(|| set_times(proc, file, times)) {
            // Only the owner may do this, yet it is how a client truncates a file that is already
            // empty. Permission to write is enough for the kernel's server.
            Some(Err(Errno::PERM)) if touches_mtime_alone => {
                may_access(file.as_fd(), fs::Access::WRITE_OK).map(|()| true)
            }
            outcome => outcome.transpose().map(|_| false),
        }
    })?;
    if is_left_to_server {
        set_times(proc, file, times).or_else(|_| set_times(proc, file, [times[1]; 2]))?;
    }
    Ok(())
}

fn set_owner_and_mode(proc: &ProcFds, file: &OpenFile, new: &NewAttributes) -> OsResult<()> {
    let _alone = file.rights.changing.lock();
    if new.uid.is_some() || new.gid.is_some() {
        let (uid, gid) = (new.uid.map(Uid::from_raw), new.gid.map(Gid::from_raw));
        fs::chownat(file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
    }
    // A symbolic link has no mode of its own.
    match (new.mode.filter(|_| file.handle.kind() != Kind::Symlink), file.opened_at_all()) {
        (Some(mode), Some(opened)) => fs::fchmod(opened, Mode::from_raw_mode(mode & 0o7777)),
        (Some(mode), None) => proc.set_mode(file, mode),
        (None, _) => Ok(()),
    }
}

fn set_times(proc: &ProcFds, file: &OpenFile, times: [Option<SetTime>; 2]) -> OsResult<()> {
    let times = timestamps(times);
    match file.opened_at_all() {
        Some(opened) => fs::futimens(opened, &times),
        None => fs::utimensat(proc, DecInt::from_fd(file), &times, AtFlags::empty()),
    }
}

/// Refuses values that the kernel would read as "now" or "no change".
pub(super) fn check_values(new: &NewAttributes) -> Result<()> {
    let is_bad =
        |time| matches!(time, Some(SetTime::To(Time { nanoseconds: 1_000_000_000.., .. })));
    if is_bad(new.accessed) || is_bad(new.modified) || [new.uid, new.gid].contains(&Some(u32::MAX))
    {
        return Err(Errno::INVAL.into());
    }
    check_range(new.size.unwrap_or(0), 0)
}

/// From an atime and an mtime.
pub(super) fn timestamps(times: [Option<SetTime>; 2]) -> Timestamps {
    let [last_access, last_modification] = times.map(|time| match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(SetTime::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(SetTime::To(time)) => {
            Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.into() }
        }
    });
    Timestamps { last_access, last_modification }
}
