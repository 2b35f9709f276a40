//! Reading, comparing and setting attributes (RFC 8881 §18.1, §18.7, §18.15, §18.24, §18.30).

use wirefs_proto::nfs4::access::*;
use wirefs_proto::nfs4::{AccessResult, Bitmap, Fattr, SetattrArgs, Status, attr, share};
use wirefs_proto::xdr::Encoder;
use wirefs_store::{Access, Kind};
use wirefs_transport::server::Placement;

use crate::nfs4::attributes::{self, Facts};
use crate::nfs4::compound::{Compound, real};
use crate::nfs4::namespace::Node;
use crate::nfs4::stop::{Result, fail};

const XATTR_BITS: u32 = XATTR_READ | XATTR_WRITE | XATTR_LIST;

impl Compound<'_, '_> {
    #[inline]
    pub(super) fn getattr(&mut self, asked: Bitmap) -> Result {
        let (node, minor_version) = (self.node()?, self.header.minor_version);
        let wanted = attributes::readable(asked, minor_version)?;
        let facts = Facts::of(node, wanted, &mut self.caller, self.nfs4)?;
        facts.values(self.nfs4, minor_version).encode_only(wanted, &mut self.reply.encoder());
        Ok(())
    }

    pub(super) fn verify(&mut self, fattr: &Fattr<'_>, expect_same: bool) -> Result {
        let (node, minor_version) = (self.node()?, self.header.minor_version);
        if attributes::readable(fattr.mask, minor_version)? != fattr.mask {
            return fail(Status::AttrNotSupp);
        } else if fattr.mask.has(attr::RDATTR_ERROR) {
            return fail(Status::Inval);
        }
        let facts = Facts::of(node, fattr.mask, &mut self.caller, self.nfs4)?;
        let (values, mut actual) = (facts.values(self.nfs4, minor_version), Vec::new());
        values.encode_values(fattr.mask, &mut Encoder::new(&mut actual));
        match (actual == fattr.values, expect_same) {
            (false, true) => fail(Status::NotSame),
            (true, false) => fail(Status::Same),
            _ => Ok(()),
        }
    }

    pub(super) fn setattr(&mut self, args: &SetattrArgs<'_>) -> Result {
        let file = self.target()?;
        let new = attributes::to_set(&args.attributes, self.header.minor_version)?;
        if args.attributes.mask.has(attr::MODE_UMASK) {
            return fail(Status::Inval);
        }
        if new.size.is_some() {
            self.file_for(share::WRITE, args.stateid)?;
        }
        self.caller.on(&file)?.set_attributes(&file, &new, None)?;
        self.put(&args.attributes.mask);
        Ok(())
    }

    pub(super) fn access(&mut self, asked: u32) -> Result {
        let (kind, Access { read, write, execute }) = match self.node()? {
            Node::Pseudo(_) => {
                (Kind::Directory, Access { read: true, write: false, execute: true })
            }
            Node::Real(file) => (file.kind(), self.caller.on(&file)?.access(&file)?.0),
        };
        let (to_execute, to_write, may_write) = match kind {
            Kind::Directory => (LOOKUP, MODIFY | EXTEND | DELETE, write && execute),
            _ => (EXECUTE, MODIFY | EXTEND, write),
        };
        let xattr_bits = if self.header.minor_version >= 2 { XATTR_BITS } else { 0 };
        let supported = asked & (READ | to_write | to_execute | xattr_bits);
        let when = |allowed: bool, bits: u32| if allowed { bits } else { 0 };
        let allowed = when(read, READ | XATTR_READ | XATTR_LIST)
            | when(may_write, to_write)
            | when(write, XATTR_WRITE)
            | when(execute, to_execute);
        self.put(&AccessResult { supported, allowed: allowed & supported });
        Ok(())
    }

    pub(super) fn readlink(&mut self) -> Result {
        let link = real(self.progress.current, Status::WrongType)?;
        if link.kind() != Kind::Symlink {
            return fail(Status::WrongType);
        }
        let (target, _) = self.caller.on(&link)?.read_link(&link)?;
        let room = self.reply.room(target.len());
        if room.len() < target.len() {
            return fail(Status::RepTooBig);
        }
        room.copy_from_slice(&target);
        self.put(&(target.len() as u32));
        self.note_payload(target.len(), Placement::Direct);
        self.reply.attach_room(target.len(), Placement::Direct);
        Ok(())
    }
}
