//! The bits of ACCESS, which NFSv3 and NFSv4 share (RFC 1813 §3.3.4, RFC 8881 §18.1).

use wirefs_proto::nfs4::access::{DELETE, EXECUTE, EXTEND, LOOKUP, MODIFY, READ};
use wirefs_store::{Access, Kind};

/// The bits that mean something for a file of this kind.
pub(crate) fn supported(kind: Kind) -> u32 {
    allowed(kind, Access { read: true, write: true, execute: true })
}

pub(crate) fn allowed(kind: Kind, Access { read, write, execute }: Access) -> u32 {
    when(read, READ)
        | match kind {
            Kind::Directory => {
                when(execute, LOOKUP) | when(write && execute, MODIFY | EXTEND | DELETE)
            }
            _ => when(execute, EXECUTE) | when(write, MODIFY | EXTEND),
        }
}

pub(crate) fn when(is_allowed: bool, bits: u32) -> u32 {
    if is_allowed { bits } else { 0 }
}
