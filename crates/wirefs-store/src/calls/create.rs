//! Adding names to a folder.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::inspect::check_open;
use super::lookup::{Found, in_folder, look_in};
use super::modify::{apply, check_values, set_attributes, timestamps};
use crate::acl::DEFAULT_ACL;
use crate::attributes::{Attributes, Change, Kind, NewAttributes, SET_ID, SetTime};
use crate::clock::file_time;
use crate::context::Context;
use crate::error::{Error, OsResult, Result};
use crate::exclusive::as_times;
use crate::files::handle::Handle;
use crate::files::identify::{Reached, identify_new, record_new_name};
use crate::files::name::Name;
use crate::files::proc::path_through_proc;
use crate::open::file::OpenFile;
use crate::status::{stat_at, stat_with_mount};
use crate::steps::mutation::{Mutation, Needs, folder_to_change, make_stable, mutate};
use crate::steps::{opening, permission};

/// How often a name is tried that exists when we create it and is gone when we look.
const MAX_CREATE_TRIES: usize = 16;

/// What to do about a name that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CreateMode {
    /// A regular file is left as it is, except that a size of 0 truncates it.
    Unchecked,
    /// Fail.
    Guarded,
    /// Fail, unless this is a retry with the same verifier (RFC 8881 §18.16.3).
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
    /// Whether atime and mtime hold an exclusive create's verifier until the client sets them.
    pub verifier_in_times: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Linked {
    pub attributes: Attributes,
    pub folder: Change,
}

/// A name about to be added.
struct Addition<'a> {
    cx: &'a Context<'a>,
    folder: &'a OpenFile,
    name: Name,
    new: NewAttributes,
    verifier: Option<[u8; 8]>,
}

pub(crate) fn create(
    cx: &Context<'_>,
    folder: &Handle,
    name: &[u8],
    mode: CreateMode,
    new: &NewAttributes,
) -> Result<Created> {
    let folder = match folder_to_change(cx, folder) {
        Err(Error::Os(Errno::ROFS)) => opening::folder(cx, folder)?,
        folder => folder?,
    };
    let mut addition = Addition::new(cx, &folder, name, new)?;
    if let CreateMode::Exclusive(verifier) = mode {
        addition.verifier = Some(verifier);
        (addition.new.accessed, addition.new.modified) = (None, None);
    }
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
    for _ in 0..MAX_CREATE_TRIES {
        let made = permission::check_writable(cx).and_then(|()| {
            addition.run(0o600, |mode| fs::openat(&folder, addition.name.text(), flags, mode))
        });
        let Err(refusal @ Error::Os(Errno::EXIST | Errno::ROFS)) = made else { return made };
        match look_in(cx, &folder, &addition.name) {
            Ok(found) => return addition.meet_existing(found, mode),
            // Removed in between.
            Err(Error::Os(Errno::NOENT)) if refusal == Error::Os(Errno::EXIST) => {}
            Err(Error::Os(Errno::NOENT)) => return Err(refusal),
            Err(error) => return Err(error),
        }
    }
    Err(Error::Unavailable)
}

pub(crate) fn make(
    cx: &Context<'_>,
    folder: &Handle,
    name: &[u8],
    what: Special<'_>,
    new: &NewAttributes,
) -> Result<Created> {
    let folder = folder_to_change(cx, folder)?;
    let addition = Addition::new(cx, &folder, name, &NewAttributes { size: None, ..*new })?;
    let name = addition.name.text();
    addition.run(if what == Special::Directory { 0o700 } else { 0o600 }, |mode| {
        let make_node = |kind, major: u32, minor: u32| {
            // The kernel's device numbers have 12 and 20 bits, and it would cut longer ones.
            if major >> 12 != 0 || minor >> 20 != 0 {
                return Err(Errno::INVAL);
            }
            fs::mknodat(&folder, name, kind, mode, fs::makedev(major, minor))
        };
        match what {
            Special::Directory => fs::mkdirat(&folder, name, mode),
            Special::Symlink([]) => Err(Errno::INVAL),
            Special::Symlink(target) => fs::symlinkat(target, &folder, name),
            Special::Block(major, minor) => make_node(FileType::BlockDevice, major, minor),
            Special::Character(major, minor) => make_node(FileType::CharacterDevice, major, minor),
            Special::Socket => make_node(FileType::Socket, 0, 0),
            Special::Fifo => make_node(FileType::Fifo, 0, 0),
        }?;
        addition.name.open_in(&folder)
    })
}

impl<'a> Addition<'a> {
    fn new(
        cx: &'a Context<'a>,
        folder: &'a OpenFile,
        name: &[u8],
        new: &NewAttributes,
    ) -> Result<Self> {
        let name = Name::new(name)?;
        check_values(new)?;
        opening::make_room(cx, &folder.handle)?;
        let mut new = *new;
        // As with the kernel's server, only root chooses who owns a new file.
        if cx.store().user.effective(cx.identity).uid() != 0 {
            (new.uid, new.gid) = (None, None);
        }
        Ok(Self { cx, folder, name, new, verifier: None })
    }

    /// `make` is given the mode. It opens a regular file for reading and writing, and any other as `O_PATH`.
    fn run(
        &self,
        default_mode: u32,
        make: impl FnOnce(Mode) -> OsResult<OwnedFd>,
    ) -> Result<Created> {
        let needs =
            Needs { is_set_id: self.new.mode.unwrap_or(0) & SET_ID != 0, ..Needs::default() };
        mutate(self.cx, self.folder, needs, |mutation| {
            let mode = self.initial_mode(default_mode);
            let locked = mutation.lock_folder(self.folder)?;
            let made = mutation.as_caller(|| {
                let made = make(mode)?;
                if let Some(verifier) = self.verifier {
                    let atime = self.cx.store().create_verifiers.atime(verifier, file_time());
                    // Whether the file system kept it shows in the status.
                    let _ = fs::futimens(&made, &timestamps([Some(SetTime::To(atime)), None]));
                }
                Ok(made)
            })?;
            self.finish(mutation, made, locked.changed(1)?)
        })
    }

    fn initial_mode(&self, default: u32) -> Mode {
        let (mut mode, masked) =
            (self.new.mode.unwrap_or(default) & 0o7777, self.new.umask & 0o777);
        let has_default_acl = || match self.folder.opened_at_all() {
            Some(folder) => fs::fgetxattr(folder, DEFAULT_ACL, &mut [0_u8; 0]).is_ok(),
            None => {
                fs::getxattr(path_through_proc(self.folder), DEFAULT_ACL, &mut [0_u8; 0]).is_ok()
            }
        };
        if mode & masked != 0 && !has_default_acl() {
            mode &= !masked;
        }
        Mode::from_raw_mode(mode)
    }

    fn finish(&self, mutation: &Mutation<'_>, made: OwnedFd, folder: Change) -> OsResult<Created> {
        let (cx, new, store) = (self.cx, self.new, self.cx.store());
        let (volume, status) = (Arc::clone(&self.folder.volume), stat_with_mount(&made)?);
        if !volume.mount.holds(&status) {
            return Err(Errno::STALE);
        }
        let reached = Reached {
            at: (made.as_fd(), c""),
            ..in_folder(self.folder, self.name.text(), &status)
        };
        let handle = identify_new(&cx.resolver(), reached)?;
        let is_open = handle.kind() == Kind::Regular;
        let file = store.open.keep(cx.export, (handle, volume), (made, is_open))?;
        mutation.note_change(&file);

        let mut attributes = opening::attributes_of(cx, &file.volume, &status);
        let changes_owner = new.uid.is_some() || new.gid.is_some();
        let mut rest = NewAttributes {
            // A change of owner clears the set-ID bits that the file was made with.
            mode: Some(attributes.mode).filter(|mode| changes_owner && mode & SET_ID != 0),
            umask: 0,
            size: new.size.filter(|size| *size != 0),
            ..new
        };
        self.verifier.inspect(|verifier| store.create_verifiers.remember(&handle, *verifier));
        let unkept =
            self.verifier.filter(|it| !store.create_verifiers.is_in_atime(*it, &attributes));
        if let Some(verifier) = unkept {
            [rest.accessed, rest.modified] = as_times(verifier).map(|time| Some(SetTime::To(time)));
        }
        let untouched = rest == NewAttributes::default();
        if !untouched {
            apply(mutation, &store.catalog.proc, &file, &attributes, &rest)?;
            mutation.note_change(&file);
            attributes = mutation.describe(&file)?;
        }
        self.sync(mutation, &file, untouched)?;
        Ok(Created {
            handle,
            attributes,
            folder,
            created: true,
            verifier_in_times: unkept.is_some(),
        })
    }

    /// One sync does for both the file and its name, where the file system promises that.
    fn sync(&self, mutation: &Mutation<'_>, file: &OpenFile, untouched: bool) -> OsResult<()> {
        let (traits, kind) = (&file.volume.traits, file.handle.kind());
        let name_covers_file = untouched
            && kind != Kind::Regular
            && (kind != Kind::Directory || traits.has_ordered_journal);
        if !name_covers_file {
            mutation.sync(file)?;
        }
        if name_covers_file || !traits.syncs_name_with_file {
            mutation.sync(self.folder)?;
        }
        Ok(())
    }

    fn meet_existing(&self, found: Found, mode: CreateMode) -> Result<Created> {
        let (cx, Found { handle, mut attributes }) = (self.cx, found);
        let (before, verifiers) =
            (opening::describe(cx, self.folder)?, &cx.store().create_verifiers);
        match mode {
            CreateMode::Unchecked if attributes.kind != Kind::Regular => {
                Err(Error::NotRegular(attributes.kind))
            }
            CreateMode::Unchecked => {
                if self.new.size == Some(0) {
                    check_open(cx, &handle, false, true)?;
                    let empty = NewAttributes { size: Some(0), ..NewAttributes::default() };
                    attributes = set_attributes(cx, &handle, &empty, None)?.after;
                }
                let folder = Change::none(before);
                Ok(Created { handle, attributes, folder, created: false, verifier_in_times: false })
            }
            CreateMode::Exclusive(verifier) if verifiers.made(verifier, &handle, &attributes) => {
                // The first try may have ended before its sync.
                permission::check_writable(cx)?;
                let file = opening::file(cx, &handle)?;
                let folder = make_stable(cx, &file, |mutation| {
                    mutation.sync(&file)?;
                    mutation.finish(self.folder, before)
                })?;
                let verifier_in_times = !verifiers.is_in_atime(verifier, &attributes);
                Ok(Created { handle, attributes, folder, created: true, verifier_in_times })
            }
            _ => Err(Errno::EXIST.into()),
        }
    }
}

pub(crate) fn link(
    cx: &Context<'_>,
    handle: &Handle,
    folder: &Handle,
    name: &[u8],
) -> Result<Linked> {
    if handle.fsid() != folder.fsid() {
        return Err(Errno::XDEV.into());
    }
    let file = opening::file(cx, handle)?;
    let folder = folder_to_change(cx, folder)?;
    if handle.kind() == Kind::Directory {
        return Err(Error::NotRegular(Kind::Directory));
    }
    let (name, resolver) = (Name::new(name)?, cx.resolver());
    opening::status(cx, &file, &file)?;
    mutate(cx, &file, Needs::default(), |mutation| {
        let locked = mutation.lock_folder(&folder)?;
        let (proc, number) = (&resolver.catalog.proc, DecInt::from_fd(&file));
        mutation.as_caller(|| {
            fs::linkat(proc, number, &folder, name.text(), AtFlags::SYMLINK_FOLLOW)
        })?;
        mutation.note_change(&file);
        let change = locked.changed(1)?;
        if resolver.records_names(&file.volume) {
            // FUSE may cache the link count under each name. And of the two names, the old one is
            // the more likely to go.
            let status = stat_at(&file, c"", AtFlags::STATX_FORCE_SYNC)?;
            record_new_name(&resolver, in_folder(&folder, name.text(), &status));
        }
        // The link count reaches the disk with the name.
        mutation.sync(&folder)?;
        Ok(Linked { attributes: mutation.describe(&file)?, folder: change })
    })
}
