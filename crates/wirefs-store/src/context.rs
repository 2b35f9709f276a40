//! What every call is given, and the steps that all calls share.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::Statx;
use wirefs_sys::files::keeps_credentials;

use crate::attributes::{SET_ID, stat};
use crate::files::traits::Medium;
use crate::files::volume::Volume;
use crate::identity::Acting;
use crate::open::cache::NodeRef;
use crate::open::node::Node;
use crate::store::Shared;
use crate::{
    Attributes, Cache, Change, Errno, Error, Export, Handle, Identity, Kind, Patience, Result,
    Stability, Time,
};

/// The most memory that a call on an event loop may fill or free in a file.
pub(crate) const MAX_INLINE_BYTES: u64 = 4 << 20;

/// The export options that the store enforces. They differ from client to client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// If false, every change fails with `ROFS`.
    pub writable: bool,
    /// If false (`async`), nothing is synced, and writes are reported as stable as was asked.
    pub sync: bool,
    /// Whether file systems mounted below the export are served too.
    pub crossmnt: bool,
}

/// Who calls, on which export and thread.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub cache: &'a Cache,
    pub export: &'a Export,
    pub identity: &'a Identity,
    pub options: Options,
    pub patience: Patience,
}

impl<'a> Context<'a> {
    /// Checks that this store made the handle for this export. Makes no system call, so a removed
    /// file shows only at the next call.
    pub fn check(&self, file: &Handle) -> Result<()> {
        self.check_export(file)?;
        if self.cache.knows(file) { Ok(()) } else { self.check_seal(file) }
    }

    pub(crate) fn store(&self) -> &'a Shared {
        self.cache.store()
    }

    #[inline]
    pub(crate) fn check_export(&self, file: &Handle) -> Result<()> {
        if file.export() != self.export.id() || self.export.is_removed() {
            return Err(Error::Stale);
        }
        Ok(())
    }

    fn check_seal(&self, file: &Handle) -> Result<()> {
        if self.export.seal.is_on(file) { Ok(()) } else { Err(Error::Stale) }
    }

    #[inline]
    pub(crate) fn check_crossing(&self, volume: &Volume) -> Result<()> {
        if volume.needs_crossmnt && !self.options.crossmnt { Err(Error::Stale) } else { Ok(()) }
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.options.writable { Ok(()) } else { Err(Errno::ROFS.into()) }
    }

    /// Gives up if the call is on an event loop and its next step `would_wait`.
    #[inline]
    pub(crate) fn leave_loop_if(&self, would_wait: bool) -> Result<()> {
        if would_wait && self.patience == Patience::Inline {
            Err(Error::WouldBlock)
        } else {
            Ok(())
        }
    }

    /// Root's changes leave set-ID bits alone, which takes a power that an RDMA loop lacks.
    #[inline]
    pub(crate) fn leave_loop_to_keep_set_id(&self, mode: u32) -> Result<()> {
        self.leave_loop_if(mode & SET_ID != 0 && self.identity.uid() == 0 && keeps_credentials())
    }

    pub(crate) fn act_as_caller(&self) -> Result<Acting> {
        self.store().user.act_as(self.identity)
    }

    /// The open file that a handle names.
    pub(crate) fn node(&self, file: &Handle) -> Result<NodeRef> {
        self.check_export(file)?;
        let node = match self.cache.node(file) {
            Some(node) => node,
            None => NodeRef::Shared(self.shared_node(file)?),
        };
        self.check_crossing(&node.volume)?;
        Ok(node)
    }

    fn shared_node(&self, file: &Handle) -> Result<Arc<Node>> {
        if let Some(node) = self.store().nodes.get(file) {
            return Ok(node);
        }
        self.check_seal(file)?;
        self.make_room()?;
        let volume = self.volume(file.volume())?;
        self.check_crossing(&volume)?;
        let opened = self.reopen(&volume, file)?;
        self.keep(Node::new(self.store(), *file, volume, opened))
    }

    pub(crate) fn folder(&self, folder: &Handle) -> Result<NodeRef> {
        let node = self.node(folder)?;
        match folder.kind() {
            Kind::Directory => Ok(node),
            other => Err(Error::NotDirectory(other)),
        }
    }

    /// A folder whose names the call will change.
    pub(crate) fn folder_to_change(&self, folder: &Handle) -> Result<NodeRef> {
        let node = self.folder(folder)?;
        self.check_writable()?;
        self.leave_loop_if(!self.store().names_are_in_memory(&node.volume))?;
        Ok(node)
    }

    pub(crate) fn regular(&self, file: &Handle) -> Result<NodeRef> {
        let node = self.node(file)?;
        match file.kind() {
            Kind::Regular => Ok(node),
            other => Err(Error::NotRegular(other)),
        }
    }

    /// The present attributes of a file that still exists.
    pub(crate) fn describe(&self, node: &Node) -> Result<Attributes> {
        self.describe_through(node, node)
    }

    /// The same, through a descriptor that other threads may not share.
    pub(crate) fn describe_through(&self, node: &Node, file: impl AsFd) -> Result<Attributes> {
        self.leave_loop_if(node.medium() == Medium::Remote)?;
        let status = match stat(file) {
            // FUSE file systems that work by path say this of a removed file.
            Err(Error::Os(Errno::NOENT)) => return Err(Error::Stale),
            status => status?,
        };
        if node.volume.has_removed(&status) && !self.store().nodes.keeps_removed(node) {
            return Err(Error::Stale);
        }
        Ok(self.attributes_of(&node.volume, &status))
    }

    pub(crate) fn attributes_of(&self, volume: &Volume, status: &Statx) -> Attributes {
        let inode = (volume.place.device, status.stx_ino);
        let change = self.store().changes.counter(inode, Time::of(status.stx_ctime));
        Attributes::new(status, volume.fsid, change)
    }

    #[inline]
    pub(crate) fn note_change(&self, node: &Node) {
        self.store().changes.note((node.volume.place.device, node.handle.fileid()));
    }

    /// Ends a call that changed a file's metadata or a folder's names.
    pub(crate) fn finish_change(&self, node: &Node, before: Attributes) -> Result<Change> {
        self.note_change(node);
        self.sync(node, Stability::File)?;
        Ok(Change { before, after: self.describe(node)? })
    }
}
