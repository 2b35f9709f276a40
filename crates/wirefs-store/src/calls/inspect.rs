//! Calls that only look at a file or its file system.

use std::os::fd::AsFd;

use rustix::fs;
use wirefs_sys::files::may_access;

use crate::files::name::MAX_NAME_BYTES;
use crate::files::traits::Medium;
use crate::open::descriptor::path_through_proc;
use crate::open::node::Direction;
use crate::{Attributes, Context, Errno, Handle, Kind, Result};

/// What the caller may do with a file. For a folder, `execute` is to search it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

/// `free` counts what is reserved for root, and `available` does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub available_bytes: u64,
    pub total_files: u64,
    pub free_files: u64,
    pub available_files: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_name_bytes: u32,
    pub max_links: u32,
    /// The kernel's limit. A file system with a lower one fails the write with `FBIG`.
    pub max_file_bytes: u64,
    pub block_bytes: u32,
    /// Whether the file system keeps `user.` attributes.
    pub xattrs: bool,
}

impl Context<'_> {
    pub fn attributes(&self, file: &Handle) -> Result<Attributes> {
        let node = self.node(file)?;
        self.describe_through(&node, &node)
    }

    /// What the file's mode and ACL allow the caller, with no favour to its owner.
    pub fn access(&self, file: &Handle) -> Result<(Access, Attributes)> {
        let node = self.node(file)?;
        let attributes = self.describe(&node)?;
        let _acting = self.act_as_caller()?;
        let may = |access| match may_access(node.as_fd(), access) {
            Err(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::TXTBSY) => Ok(false),
            verdict => verdict.map(|()| true),
        };
        // A device, socket or FIFO is written on the client, so a read-only export allows that.
        let is_stored = matches!(file.kind(), Kind::Regular | Kind::Directory | Kind::Symlink);
        let access = Access {
            read: may(fs::Access::READ_OK)?,
            write: (self.options.writable || !is_stored) && may(fs::Access::WRITE_OK)?,
            execute: may(fs::Access::EXEC_OK)?,
        };
        Ok((access, attributes))
    }

    /// Whether the caller may open a regular file that it did not just create. The owner gets no
    /// favour, and permission to execute is enough to read.
    pub fn check_open(&self, file: &Handle, read: bool, write: bool) -> Result<()> {
        let node = self.regular(file)?;
        self.describe(&node)?;
        if write {
            self.check_writable()?;
            self.check_true_permission(&node, Direction::Write)?;
        }
        if read {
            self.check_true_permission(&node, Direction::Read)?;
        }
        Ok(())
    }

    /// Fails with `INVAL` unless the file is a symbolic link.
    pub fn read_link(&self, link: &Handle) -> Result<(Vec<u8>, Attributes)> {
        let node = self.node(link)?;
        if link.kind() != Kind::Symlink {
            return Err(Errno::INVAL.into());
        }
        self.leave_loop_if(node.medium() != Medium::Memory)?;
        let target = fs::readlinkat(&node, c"", Vec::new())?;
        Ok((target.into_bytes(), self.describe(&node)?))
    }

    pub fn space(&self, file: &Handle) -> Result<Space> {
        let node = self.node(file)?;
        self.leave_loop_if(node.medium() != Medium::Memory)?;
        let status = fs::fstatvfs(&node)?;
        let bytes = |blocks: u64| blocks.saturating_mul(status.f_frsize);
        Ok(Space {
            total_bytes: bytes(status.f_blocks),
            free_bytes: bytes(status.f_bfree),
            available_bytes: bytes(status.f_bavail),
            total_files: status.f_files,
            free_files: status.f_ffree,
            available_files: status.f_favail,
        })
    }

    pub fn limits(&self, file: &Handle) -> Result<Limits> {
        let node = self.node(file)?;
        let volume = &node.volume;
        if let Some(limits) = volume.limits.get() {
            return Ok(*limits);
        }
        self.leave_loop_if(node.medium() != Medium::Memory)?;
        let status = fs::fstatvfs(&volume.root)?;
        let trial = fs::getxattr(path_through_proc(&volume.root), c"user.wirefs", &mut [0_u8; 0]);
        let max_name_bytes = match status.f_namemax as usize {
            0 => MAX_NAME_BYTES,
            stated => stated.min(MAX_NAME_BYTES),
        };
        Ok(*volume.limits.get_or_init(|| Limits {
            max_name_bytes: max_name_bytes as u32,
            max_links: volume.traits.max_links,
            max_file_bytes: i64::MAX as u64,
            block_bytes: status.f_bsize as u32,
            xattrs: trial != Err(Errno::OPNOTSUPP),
        }))
    }
}
