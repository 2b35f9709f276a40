//! The store's calls. Each is passed on to the module of its topic.

use std::io;

use rustix::fs::FallocateFlags;

use std::sync::Arc;

use crate::acl::AclEntry;
use crate::attributes::{Attributes, Change, FileId, NewAttributes, Stability, Time};
use crate::calls::acls::{self, Acls};
use crate::calls::create::{self, CreateMode, Created, Linked, Special};
use crate::calls::inspect::{self, Space};
use crate::calls::lease;
use crate::calls::list::{self, Entry, Listed};
use crate::calls::locks::LockKind;
use crate::calls::locks::{self, LockFile};
use crate::calls::lookup::{self, Found};
use crate::calls::modify;
use crate::calls::remove::{self, Renamed};
use crate::calls::xattrs::{self, XattrMode};
use crate::context::Context;
use crate::data::plan::{Asker, Plan, Started};
use crate::data::ranges::{self, Seek, Sought, Span};
use crate::data::read::{self, Read, Resident};
use crate::data::write::{self, Committed, Written};
use crate::error::Result;
use crate::files::handle::Handle;
use crate::files::volume::Limits;
use crate::open::leases::{Lease, LeaseKind, OwnChange};
use crate::open::table::Hold;
use crate::rights::Access;
use crate::state::Purpose;
use crate::steps::opening;

impl Context<'_> {
    /// Checks that this store made the handle for this export. Makes no system call, so a removed
    /// file shows only at the next call.
    pub fn check(&self, file: &Handle) -> Result<()> {
        opening::check(self, file)
    }

    pub fn attributes(&self, file: &Handle) -> Result<Attributes> {
        inspect::attributes(self, file)
    }

    /// What the file's mode and ACL allow the caller, with no favour to its owner.
    pub fn access(&self, file: &Handle) -> Result<(Access, Attributes)> {
        inspect::access(self, file)
    }

    /// Whether the caller may open a regular file that it did not just create. The owner gets no
    /// favour, and permission to execute is enough to read.
    pub fn check_open(&self, file: &Handle, read: bool, write: bool) -> Result<()> {
        inspect::check_open(self, file, read, write)
    }

    /// Says that a client has the file open: if it is removed meanwhile, it is still served. Costs
    /// no descriptor. The file is closed within moments of its last hold.
    pub fn hold(&self, file: &Handle) -> Hold {
        self.store().open.hold(file)
    }

    /// Call before dropping a [`Hold`]. Closes a program that was written, so that it can be run as
    /// soon as the client has its answer.
    pub fn prepare_close(&self, file: &Handle) -> Result<()> {
        inspect::prepare_close(self, file)
    }

    /// Fails with `INVAL` unless the file is a symbolic link.
    pub fn read_link(&self, link: &Handle) -> Result<(Vec<u8>, Attributes)> {
        inspect::read_link(self, link)
    }

    pub fn space(&self, file: &Handle) -> Result<Space> {
        inspect::space(self, file)
    }

    pub fn limits(&self, file: &Handle) -> Result<Limits> {
        inspect::limits(self, file)
    }

    /// With a `guard` other than the file's ctime, fails with [`NotSync`](crate::Error::NotSync).
    pub fn set_attributes(
        &self,
        file: &Handle,
        new: &NewAttributes,
        guard: Option<Time>,
    ) -> Result<Change> {
        modify::set_attributes(self, file, new, guard)
    }

    pub fn acls(&self, file: &Handle) -> Result<(Acls, Attributes)> {
        acls::acls(self, file)
    }

    /// Leaves alone one that is `None`, and removes one that is empty.
    pub fn set_acls(
        &self,
        file: &Handle,
        access: Option<&[AclEntry]>,
        default: Option<&[AclEntry]>,
    ) -> Result<Change> {
        acls::set_acls(self, file, access, default)
    }

    /// Refuses `.` and `..`.
    ///
    /// A mount point that is itself exported gives the root of that export. Any other is entered
    /// with [`Options::crossmnt`](crate::Options), and else shows the folder that the mount covers.
    pub fn lookup(&self, folder: &Handle, name: &[u8]) -> Result<Found> {
        lookup::lookup(self, folder, name)
    }

    /// Which file a name stands for, without opening it or checking the caller's rights.
    pub fn file_id_of(&self, folder: &Handle, name: &[u8]) -> Result<FileId> {
        lookup::file_id_of(self, folder, name)
    }

    /// Makes no system call for a file on the export's own file system, and checks no signature.
    #[inline]
    pub fn file_id(&self, file: &Handle) -> Result<FileId> {
        inspect::file_id(self, file)
    }

    /// A folder's path from the export's root. Stale if it has been moved out.
    pub fn path_within_export(&self, folder: &Handle) -> Result<std::path::PathBuf> {
        crate::files::nested::path_within_export(&self.resolver(), opening::folder(self, folder)?)
    }

    /// `None` at the export's root. Stale for a folder that was moved out of the export.
    pub fn parent(&self, folder: &Handle) -> Result<Option<Found>> {
        lookup::parent(self, folder)
    }

    /// Lists from a cookie on; 0, 1 and 2 all start. There is no `.` or `..`.
    ///
    /// `each` returns false if the entry did not fit. [`WouldBlock`](crate::Error::WouldBlock) comes
    /// before the first entry or not at all.
    pub fn list(
        &self,
        folder: &Handle,
        cookie: u64,
        details: bool,
        each: &mut dyn FnMut(&Entry<'_>) -> bool,
    ) -> Result<Listed> {
        list::list(self, folder, cookie, details, each)
    }

    /// Makes a regular file.
    pub fn create(
        &self,
        folder: &Handle,
        name: &[u8],
        mode: CreateMode,
        new: &NewAttributes,
    ) -> Result<Created> {
        create::create(self, folder, name, mode, new)
    }

    /// Makes a folder, a symbolic link or a special file.
    pub fn make(
        &self,
        folder: &Handle,
        name: &[u8],
        what: Special<'_>,
        new: &NewAttributes,
    ) -> Result<Created> {
        create::make(self, folder, name, what, new)
    }

    /// Gives a file one more name.
    pub fn link(&self, file: &Handle, folder: &Handle, name: &[u8]) -> Result<Linked> {
        create::link(self, file, folder, name)
    }

    /// `directory` says whether the name must be a folder, must not be one, or may be either.
    pub fn remove(&self, folder: &Handle, name: &[u8], directory: Option<bool>) -> Result<Change> {
        remove::remove(self, folder, name, directory)
    }

    pub fn rename(
        &self,
        from: &Handle,
        from_name: &[u8],
        to: &Handle,
        to_name: &[u8],
    ) -> Result<Renamed> {
        remove::rename(self, (from, from_name), (to, to_name))
    }

    /// Fills `buffer`, unless the file ends first.
    #[inline]
    pub fn read(
        &self,
        file: &Handle,
        offset: u64,
        buffer: &mut [u8],
        attributes: bool,
    ) -> Result<Read> {
        let asker = Asker { wants_attributes: attributes, ..Asker::default() };
        match self.start_read(file, offset, buffer, asker)? {
            Started::Done(read) => Ok(read),
            Started::Planned(_) => Err(crate::Error::WouldBlock),
        }
    }

    /// Like [`read`](Self::read), but on a loop a miss may come back as a plan to fill `buffer`.
    #[inline]
    pub fn start_read(
        &self,
        file: &Handle,
        offset: u64,
        buffer: &mut [u8],
        asker: Asker,
    ) -> Result<Started<Read>> {
        read::start(self, file, offset, buffer, asker)
    }

    /// Takes a plan's result. `None` if the read has to be made again, on a worker.
    pub fn finish_read(
        &self,
        plan: &Plan,
        result: io::Result<usize>,
        asker: Asker,
    ) -> Result<Option<Read>> {
        read::finish(self, plan, result, asker)
    }

    /// The same bytes as [`read`](Self::read), left in the page cache for `splice`. `None` if
    /// there are none, or if some may not be in memory.
    #[inline]
    pub fn resident(&self, file: &Handle, offset: u64, length: usize) -> Result<Option<Resident>> {
        read::resident(self, file, offset, length)
    }

    /// Writes all of `data`, or as much as went in before an error.
    #[inline]
    pub fn write(
        &self,
        file: &Handle,
        offset: u64,
        data: &[u8],
        stability: Stability,
        attributes: bool,
    ) -> Result<Written> {
        write::write(self, file, offset, data, stability, attributes)
    }

    /// Like [`write`](Self::write), but on a loop it may come back as a plan to write `data`.
    #[inline]
    pub fn start_write(
        &self,
        file: &Handle,
        offset: u64,
        data: &[u8],
        stability: Stability,
        asker: Asker,
    ) -> Result<Started<Written>> {
        write::start(self, file, offset, data, stability, asker)
    }

    /// Takes a plan's result. `None` if the write has to be made again, on a worker.
    pub fn finish_write(
        &self,
        plan: &Plan,
        result: io::Result<usize>,
        asker: Asker,
    ) -> Result<Option<Written>> {
        write::finish(self, plan, result, asker)
    }

    /// Makes the whole file stable.
    pub fn commit(&self, file: &Handle) -> Result<Committed> {
        write::commit(self, file)
    }

    /// Fails with `NXIO` from the end of the file on. With no more data, gives the end.
    pub fn seek(&self, file: &Handle, offset: u64, what: Seek) -> Result<Sought> {
        ranges::seek(self, file, offset, what)
    }

    /// Reserves space, and grows the file to cover it.
    pub fn allocate(&self, file: &Handle, offset: u64, length: u64) -> Result<()> {
        ranges::change_space(self, file, FallocateFlags::empty(), offset, length)
    }

    /// Makes a hole, and keeps the file's size.
    pub fn deallocate(&self, file: &Handle, offset: u64, length: u64) -> Result<()> {
        let how = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        ranges::change_space(self, file, how, offset, length)
    }

    /// Copies up to 64 MiB, as an unstable write.
    pub fn copy(&self, source: &Handle, target: &Handle, span: Span) -> Result<Written> {
        ranges::copy(self, source, target, span)
    }

    /// Makes the target share the source's blocks, where the file system can.
    pub fn clone_range(&self, source: &Handle, target: &Handle, span: Span) -> Result<()> {
        ranges::clone_range(self, source, target, span)
    }

    /// Has others' use of a file reported, for a caller that has a [`Hold`] on it. `None` if that
    /// cannot be done, or if the file is no longer under the name that it was `found_as`.
    pub fn lease(
        &self,
        file: &Handle,
        kind: LeaseKind,
        found_as: Option<(&Handle, &[u8])>,
    ) -> Result<Option<Arc<Lease>>> {
        lease::lease(self, file, kind, found_as)
    }

    /// Proves that a server with this store's key has allowed `terms` on `file`.
    #[inline]
    pub fn sign(&self, file: &Handle, terms: &[u8]) -> u64 {
        self.store().catalog.state.key.hash(Purpose::Grant, file.mac(), terms)
    }

    /// Moves the file's change attribute on, for a write that another server has made.
    pub fn note_written_elsewhere(&self, file: FileId) {
        self.store().changes.note_local(file);
    }

    /// `None` unless the file has a write lease.
    pub fn own_change(&self, file: FileId) -> Option<OwnChange> {
        self.store().leases.own_change(file)
    }

    /// For a caller that has not opened the file. As with the kernel's server, whoever may read or
    /// write it may take any lock, but an exclusive one needs an export that is writable.
    pub fn check_lock(&self, file: &Handle, kind: LockKind) -> Result<()> {
        locks::check_lock(self, file, kind)
    }

    /// Opens a descriptor to hold locks of this kind on. The caller has already checked the right to open the
    /// file. Fails with `NOLCK` once such descriptors fill a quarter of `RLIMIT_NOFILE`.
    pub fn lock_file(&self, file: &Handle, kind: LockKind) -> Result<LockFile> {
        locks::lock_file(self, file, kind)
    }

    /// Fails with `NODATA` if there is none of that name.
    pub fn xattr(&self, file: &Handle, name: &[u8]) -> Result<Vec<u8>> {
        xattrs::xattr(self, file, name)
    }

    pub fn xattr_names(&self, file: &Handle) -> Result<Vec<Vec<u8>>> {
        xattrs::xattr_names(self, file)
    }

    pub fn set_xattr(
        &self,
        file: &Handle,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<Change> {
        xattrs::set_xattr(self, file, name, value, mode)
    }

    pub fn remove_xattr(&self, file: &Handle, name: &[u8]) -> Result<Change> {
        xattrs::remove_xattr(self, file, name)
    }
}
