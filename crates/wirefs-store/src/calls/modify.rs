//! Setting attributes.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Release;

use rustix::fs::{self, AtFlags, Gid, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid};
use rustix::path::DecInt;

use super::write::check_range;
use crate::context::MAX_INLINE_BYTES;
use crate::files::traits::Medium;
use crate::open::node::{Direction, Node};
use crate::{
    Attributes, Change, Context, Errno, Error, Handle, Kind, NewAttributes, Result, SetTime, Time,
};

impl Context<'_> {
    /// With a `guard` other than the file's ctime, fails with `CANCELED` (RFC 1813 §3.3.2).
    pub fn set_attributes(
        &self,
        file: &Handle,
        new: &NewAttributes,
        guard: Option<Time>,
    ) -> Result<Change> {
        let node = self.node(file)?;
        self.check_writable()?;
        self.leave_loop_if(node.medium() != Medium::Memory)?;
        let before = self.describe(&node)?;
        if guard.is_some_and(|changed| changed != before.changed) {
            return Err(Errno::CANCELED.into());
        }
        check_values(new)?;
        self.leave_loop_to_keep_set_id(before.mode | new.mode.unwrap_or(0))?;
        if *new == NewAttributes::default() {
            return Ok(Change { before, after: before });
        }
        match self.apply(&node, &before, new) {
            Ok(()) => self.finish_change(&node, before),
            Err(Error::WouldBlock) => Err(Error::WouldBlock),
            Err(error) => {
                // The steps before the one that failed stay done.
                if self.describe(&node).is_ok_and(|after| after != before) {
                    self.note_change(&node);
                }
                Err(error)
            }
        }
    }

    /// Each step disturbs what the later ones set: a new size moves mtime, and a new size or owner
    /// clears set-ID bits.
    pub(super) fn apply(&self, node: &Node, now: &Attributes, new: &NewAttributes) -> Result<()> {
        if let Some(size) = new.size {
            self.set_size(node, now, size)?;
        }
        if new.uid.is_some() || new.gid.is_some() || new.mode.is_some() {
            let outcome = self.set_owner_and_mode(node, new);
            node.permissions.fetch_add(1, Release);
            outcome?;
        }
        let modified = new.modified.filter(|time| *time != SetTime::Now || new.size.is_none());
        if new.accessed.is_some() || modified.is_some() {
            self.set_times(node, new.accessed, modified)?;
        }
        Ok(())
    }

    fn set_size(&self, node: &Node, now: &Attributes, size: u64) -> Result<()> {
        if now.kind != Kind::Regular {
            return Err(Error::NotRegular(now.kind));
        }
        self.leave_loop_if(size < now.size && now.used > MAX_INLINE_BYTES)?;
        self.check_io_permission(node, Direction::Write)?;
        let file = self.data(node, Direction::Write)?;
        let _acting = self.act_as_caller()?;
        Ok(fs::ftruncate(file, size)?)
    }

    fn set_owner_and_mode(&self, node: &Node, new: &NewAttributes) -> Result<()> {
        let _alone = node.mode.lock();
        let _acting = self.act_as_caller()?;
        if new.uid.is_some() || new.gid.is_some() {
            let (uid, gid) = (new.uid.map(Uid::from_raw), new.gid.map(Gid::from_raw));
            fs::chownat(node, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        // A symbolic link has no mode of its own.
        if let Some(mode) = new.mode.filter(|_| node.handle.kind() != Kind::Symlink) {
            self.store().descriptors.set_mode(node, mode)?;
        }
        Ok(())
    }

    fn set_times(
        &self,
        node: &Node,
        accessed: Option<SetTime>,
        modified: Option<SetTime>,
    ) -> Result<()> {
        let set = |accessed, modified| {
            let times = Timestamps {
                last_access: timespec(accessed),
                last_modification: timespec(modified),
            };
            let folder = self.store().descriptors.folder();
            fs::utimensat(folder, DecInt::from_fd(node), &times, AtFlags::empty())
        };
        let touches_mtime_alone = (accessed, modified) == (None, Some(SetTime::Now));
        // libfuse 2 silently drops a change of one time alone.
        let (accessed, modified) = if node.medium() == Medium::Remote {
            let now = self.describe(node)?;
            (
                accessed.or(Some(SetTime::To(now.accessed))),
                modified.or(Some(SetTime::To(now.modified))),
            )
        } else {
            (accessed, modified)
        };
        let acting = self.act_as_caller()?;
        match set(accessed, modified) {
            // Only the owner may do this, yet it is how a client truncates a file that is already
            // empty. Permission to write is enough for the kernel's server.
            Err(Errno::PERM) if touches_mtime_alone => {
                wirefs_sys::files::may_access(node.as_fd(), fs::Access::WRITE_OK)?;
                drop(acting);
                Ok(set(accessed, modified).or_else(|_| set(modified, modified))?)
            }
            outcome => Ok(outcome?),
        }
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

fn timespec(time: Option<SetTime>) -> Timespec {
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(SetTime::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(SetTime::To(time)) => {
            Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.into() }
        }
    }
}
