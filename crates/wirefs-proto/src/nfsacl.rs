//! NFSACL version 3, the side protocol that carries POSIX ACLs beside NFSv3. It has no RFC: Solaris
//! defined it in `nfsacl_prot.x`. A failure is a status of NFSv3, and then `PostOp`.

use crate::nfs3::{Handle, PostOp};
use crate::nfs4::List;

pub const PROGRAM: u32 = 100_227;
pub const VERSION: u32 = 3;
/// In one ACL.
pub const MAX_ENTRIES: usize = 1024;

// The bits of a mask, which says what is wanted or given.
pub const ACCESS: u32 = 1;
pub const ACCESS_COUNT: u32 = 2;
pub const DEFAULT: u32 = 4;
pub const DEFAULT_COUNT: u32 = 8;

/// Marks the tags of a default ACL.
pub const DEFAULT_TAG: u32 = 0x1000;

crate::xdr_enum! {
    pub enum Procedure {
        Null = 0,
        /// `GetArgs`, `GetOk`.
        Get = 1,
        /// `SetArgs`, `PostOp`.
        Set = 2,
    }
}

crate::xdr_struct! {
    pub struct Entry {
        pub tag: u32,
        pub id: u32,
        pub bits: u32,
    }

    /// A list is empty if only its count was wanted.
    pub struct Acls<'a> {
        pub mask: u32,
        pub access_count: u32,
        pub access: List<'a, Entry>,
        pub default_count: u32,
        pub default: List<'a, Entry>,
    }

    pub struct GetArgs<'a> {
        pub file: Handle<'a>,
        pub mask: u32,
    }

    pub struct GetOk<'a> {
        pub attributes: PostOp,
        pub acls: Acls<'a>,
    }

    pub struct SetArgs<'a> {
        pub file: Handle<'a>,
        pub acls: Acls<'a>,
    }
}
