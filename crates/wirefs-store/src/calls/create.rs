//! Adding names to a folder.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::path::DecInt;

use super::modify::check_values;
use crate::attributes::{SET_ID, stat, stat_at};
use crate::files::identify::Sighting;
use crate::files::name::Name;
use crate::open::descriptor::path_through_proc;
use crate::open::node::Node;
use crate::{
    Attributes, Change, Context, Errno, Error, Found, Handle, Kind, NewAttributes, Result, SetTime,
    Stability, Time,
};

/// How often a name is tried that exists when we create it and is gone when we look.
const MAX_CREATE_TRIES: usize = 16;

/// What to do about a name that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CreateMode {
    /// A regular file is left as it is, except that a size of 0 truncates it.
    Unchecked,
    /// Fail.
    Guarded,
    /// Fail, unless this is a retry with the same verifier. That lives in the file's atime and
    /// mtime until the client sets them (RFC 8881 §18.16.3).
    Exclusive([u8; 8]),
}

/// Anything but a regular file. Devices have a major and a minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special<'a> {
    Directory,
    Symlink(&'a [u8]),
    Block(u32, u32),
    Character(u32, u32),
    Socket,
    Fifo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Created {
    pub handle: Handle,
    pub attributes: Attributes,
    /// Its change counter moves if and only if `created`.
    pub folder: Change,
    pub created: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Linked {
    pub attributes: Attributes,
    pub folder: Change,
}

/// A name about to be added.
struct Addition<'a> {
    folder: &'a Node,
    before: Attributes,
    name: Name,
    new: NewAttributes,
}

impl Context<'_> {
    /// Makes a regular file.
    pub fn create(
        &self,
        folder: &Handle,
        name: &[u8],
        mode: CreateMode,
        new: &NewAttributes,
    ) -> Result<Created> {
        let folder = match self.folder_to_change(folder) {
            Err(Error::Os(Errno::ROFS)) => self.folder(folder)?,
            folder => folder?,
        };
        let mut addition = self.prepare(&folder, name, new)?;
        if let CreateMode::Exclusive(verifier) = mode {
            let [accessed, modified] = times_for(verifier).map(|time| Some(SetTime::To(time)));
            addition.new = NewAttributes { accessed, modified, ..addition.new };
        }
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let permissions = initial_mode(&addition, 0o600);
        for _ in 0..MAX_CREATE_TRIES {
            let made = self.check_writable().and_then(|()| {
                let _acting = self.act_as_caller()?;
                Ok(fs::openat(&folder, addition.name.text(), flags, permissions)?)
            });
            let refusal = match made {
                Ok(file) => return self.finish_addition(&addition, file, true),
                Err(error @ Error::Os(Errno::EXIST | Errno::ROFS)) => error,
                Err(error) => return Err(error),
            };
            match self.look_in(&folder, &addition.name) {
                Ok(found) => return self.meet_existing(&addition, found, mode),
                // Removed in between.
                Err(Error::Os(Errno::NOENT)) if refusal == Error::Os(Errno::EXIST) => {}
                Err(Error::Os(Errno::NOENT)) => return Err(refusal),
                Err(error) => return Err(error),
            }
        }
        Err(Errno::EXIST.into())
    }

    fn meet_existing(
        &self,
        addition: &Addition<'_>,
        found: Found,
        mode: CreateMode,
    ) -> Result<Created> {
        let Found { handle, mut attributes } = found;
        let before = addition.before;
        match mode {
            CreateMode::Unchecked if attributes.kind != Kind::Regular => {
                Err(Error::NotRegular(attributes.kind))
            }
            CreateMode::Unchecked => {
                if addition.new.size == Some(0) {
                    self.check_open(&handle, false, true)?;
                    let empty = NewAttributes { size: Some(0), ..NewAttributes::default() };
                    attributes = self.set_attributes(&handle, &empty, None)?.after;
                }
                let folder = Change { before, after: before };
                Ok(Created { handle, attributes, folder, created: false })
            }
            CreateMode::Exclusive(verifier)
                if (attributes.kind, attributes.size) == (Kind::Regular, 0)
                    && [attributes.accessed, attributes.modified] == times_for(verifier) =>
            {
                // The first try may have ended before its sync.
                self.check_writable()?;
                let node = self.node(&handle)?;
                self.sync(&node, Stability::File)?;
                let folder = self.finish_change(addition.folder, before)?;
                Ok(Created { handle, attributes, folder, created: true })
            }
            _ => Err(Errno::EXIST.into()),
        }
    }

    /// Makes a folder, a symbolic link or a special file.
    pub fn make(
        &self,
        folder: &Handle,
        name: &[u8],
        what: Special<'_>,
        new: &NewAttributes,
    ) -> Result<Created> {
        let folder = self.folder_to_change(folder)?;
        let addition = self.prepare(&folder, name, &NewAttributes { size: None, ..*new })?;
        let name = addition.name.text();
        let mode = initial_mode(&addition, if what == Special::Directory { 0o700 } else { 0o600 });
        let make_node = |kind, major: u32, minor: u32| {
            // The kernel's device numbers have 12 and 20 bits, and it would cut longer ones.
            if major >> 12 != 0 || minor >> 20 != 0 {
                return Err(Errno::INVAL);
            }
            fs::mknodat(&folder, name, kind, mode, fs::makedev(major, minor))
        };
        let acting = self.act_as_caller()?;
        match what {
            Special::Directory => fs::mkdirat(&folder, name, mode),
            Special::Symlink([]) => Err(Errno::INVAL),
            Special::Symlink(target) => fs::symlinkat(target, &folder, name),
            Special::Block(major, minor) => make_node(FileType::BlockDevice, major, minor),
            Special::Character(major, minor) => make_node(FileType::CharacterDevice, major, minor),
            Special::Socket => make_node(FileType::Socket, 0, 0),
            Special::Fifo => make_node(FileType::Fifo, 0, 0),
        }?;
        let file = addition.name.open_in(&folder)?;
        drop(acting);
        self.finish_addition(&addition, file, false)
    }

    fn prepare<'n>(
        &self,
        folder: &'n Node,
        name: &[u8],
        new: &NewAttributes,
    ) -> Result<Addition<'n>> {
        let name = Name::new(name)?;
        check_values(new)?;
        self.leave_loop_to_keep_set_id(new.mode.unwrap_or(0))?;
        self.make_room()?;
        let mut new = *new;
        // As with the kernel's server, only root chooses who owns a new file.
        if self.store().user.uid_for(self.identity) != 0 {
            (new.uid, new.gid) = (None, None);
        }
        Ok(Addition { folder, before: self.describe(folder)?, name, new })
    }

    fn finish_addition(
        &self,
        addition: &Addition<'_>,
        file: OwnedFd,
        writable: bool,
    ) -> Result<Created> {
        // The name exists now, so the call must not be given up and made again.
        let this = Context { patience: crate::Patience::MayWait, ..*self };
        let Addition { folder, before, ref name, new } = *addition;
        this.note_change(folder);
        let (volume, status) = (Arc::clone(&folder.volume), stat(&file)?);
        if !volume.place.holds(&status) {
            return Err(Error::Stale);
        }
        let (at, entry) = ((file.as_fd(), c""), Some((before.fileid, name.text().to_bytes())));
        let handle = this.identify_new(Sighting { volume: &volume, status: &status, at, entry })?;
        let node = Node::new(this.store(), handle, volume, file);
        let node = this.keep(if writable { node.writing_through_anchor() } else { node })?;
        this.note_change(&node);

        let mut attributes = this.attributes_of(&node.volume, &status);
        let changes_owner = new.uid.is_some() || new.gid.is_some();
        let rest = NewAttributes {
            // A change of owner clears the set-ID bits that the file was made with.
            mode: Some(attributes.mode).filter(|mode| changes_owner && mode & SET_ID != 0),
            umask: 0,
            size: new.size.filter(|size| *size != 0),
            ..new
        };
        let untouched = rest == NewAttributes::default();
        if !untouched {
            this.apply(&node, &attributes, &rest)?;
            this.note_change(&node);
            attributes = this.describe(&node)?;
        }
        let can_be_synced = matches!(handle.kind(), Kind::Regular | Kind::Directory);
        if can_be_synced || !untouched {
            this.sync(&node, Stability::File)?;
        }
        if !(writable && node.volume.traits.syncs_name_with_file) {
            this.sync(folder, Stability::File)?;
        }
        let folder = Change { before, after: this.describe(folder)? };
        Ok(Created { handle, attributes, folder, created: true })
    }

    /// Gives a file one more name.
    pub fn link(&self, file: &Handle, folder: &Handle, name: &[u8]) -> Result<Linked> {
        if file.fsid() != folder.fsid() {
            return Err(Errno::XDEV.into());
        }
        let node = self.node(file)?;
        let folder = self.folder_to_change(folder)?;
        if file.kind() == Kind::Directory {
            return Err(Error::NotRegular(Kind::Directory));
        }
        let name = Name::new(name)?;
        self.describe(&node)?;
        let before = self.describe(&folder)?;
        {
            let _acting = self.act_as_caller()?;
            let (from, number) = (self.store().descriptors.folder(), DecInt::from_fd(&node));
            fs::linkat(from, number, &folder, name.text(), AtFlags::SYMLINK_FOLLOW)?;
        }
        self.note_change(&node);
        if !node.volume.traits.opens_by_handle {
            // FUSE may cache the link count under each name. And of the two names, the old one is
            // the more likely to go.
            let status = stat_at(&node, c"", AtFlags::STATX_FORCE_SYNC)?;
            self.record_new_name(Sighting::in_folder(&folder, name.text(), &status));
        }
        // The link count reaches the disk with the name.
        let folder = self.finish_change(&folder, before)?;
        Ok(Linked { attributes: self.describe(&node)?, folder })
    }
}

/// Without the top bits, which some file systems would not keep.
fn times_for(verifier: [u8; 8]) -> [Time; 2] {
    let both = u64::from_be_bytes(verifier);
    [both >> 32, both].map(|half| Time { seconds: (half & 0x7fff_ffff) as i64, nanoseconds: 0 })
}

fn initial_mode(addition: &Addition<'_>, default: u32) -> Mode {
    let NewAttributes { mode, umask, .. } = addition.new;
    let (mut mode, masked) = (mode.unwrap_or(default) & 0o7777, umask & 0o777);
    let has_default_acl = || {
        let folder = path_through_proc(addition.folder);
        fs::getxattr(folder, c"system.posix_acl_default", &mut [0_u8; 0]).is_ok()
    };
    if mode & masked != 0 && !has_default_acl() {
        mode &= !masked;
    }
    Mode::from_raw_mode(mode)
}
