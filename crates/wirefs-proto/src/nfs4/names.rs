//! Directories, permissions and extended attributes (RFC 8881 §18, RFC 8276 §8).

use super::{Bitmap, Device, Fattr, List, Stateid, Verifier};
use crate::{xdr_enum, xdr_struct};

/// Bits of ACCESS.
pub mod access {
    pub const READ: u32 = 0x1;
    pub const LOOKUP: u32 = 0x2;
    pub const MODIFY: u32 = 0x4;
    pub const EXTEND: u32 = 0x8;
    pub const DELETE: u32 = 0x10;
    pub const EXECUTE: u32 = 0x20;
    pub const XATTR_READ: u32 = 0x40;
    pub const XATTR_WRITE: u32 = 0x80;
    pub const XATTR_LIST: u32 = 0x100;
}

xdr_enum! {
    pub enum SecinfoStyle { Current = 0, Parent = 1 }

    pub enum SetXattrMode { Either = 0, Create = 1, Replace = 2 }
}

xdr_union! {
    /// What CREATE is to make. Servers refuse `Regular` and the last two.
    pub enum NewObject<'a> {
        Regular = 1,
        Directory = 2,
        BlockDevice { device: Device } = 3,
        CharacterDevice { device: Device } = 4,
        Symlink { target: &'a [u8] } = 5,
        Socket = 6,
        Fifo = 7,
        AttributeDirectory = 8,
        NamedAttribute = 9,
    }
}

xdr_struct! {
    /// The change attribute on both sides of an operation.
    pub struct ChangeInfo {
        pub atomic: bool,
        pub before: u64,
        pub after: u64,
    }

    pub struct AccessResult {
        pub supported: u32,
        pub allowed: u32,
    }

    pub struct SetattrArgs<'a> {
        pub stateid: Stateid,
        pub attributes: Fattr<'a>,
    }

    pub struct CreateArgs<'a> {
        pub object: NewObject<'a>,
        pub name: &'a [u8],
        pub attributes: Fattr<'a>,
    }

    pub struct CreateResult {
        pub directory: ChangeInfo,
        pub attributes_set: Bitmap,
    }

    pub struct RenameArgs<'a> {
        /// In the directory of the saved handle.
        pub from: &'a [u8],
        pub to: &'a [u8],
    }

    pub struct RenameResult {
        pub source: ChangeInfo,
        pub target: ChangeInfo,
    }

    pub struct ReaddirArgs {
        pub cookie: u64,
        pub verifier: Verifier,
        pub max_name_bytes: u32,
        pub max_bytes: u32,
        pub attributes: Bitmap,
    }

    pub struct Entry<'a> {
        pub cookie: u64,
        pub name: &'a [u8],
        pub attributes: Fattr<'a>,
    }

    pub struct SetXattrArgs<'a> {
        pub mode: SetXattrMode,
        pub name: &'a [u8],
        pub value: &'a [u8],
    }

    pub struct ListXattrsArgs {
        pub cookie: u64,
        pub max_bytes: u32,
    }

    pub struct ListXattrsResult<'a> {
        pub cookie: u64,
        pub names: List<'a, &'a [u8]>,
        pub eof: bool,
    }
}
