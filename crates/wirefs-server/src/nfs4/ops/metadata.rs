//! Reading, comparing and setting attributes (RFC 8881 §18.1, §18.7, §18.15, §18.24, §18.30).

use wirefs_proto::nfs4::access::{XATTR_LIST, XATTR_READ, XATTR_WRITE};
use wirefs_proto::nfs4::{AccessResult, Bitmap, Fattr, SetattrArgs, Status, attr, share};
use wirefs_proto::xdr::Encoder;
use wirefs_store::{Access, Kind};
use wirefs_transport::server::Placement;

use crate::access_bits::{self, when};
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
        let (kind, may) = match self.node()? {
            Node::Pseudo(_) => {
                (Kind::Directory, Access { read: true, write: false, execute: true })
            }
            Node::Real(file) => (file.kind(), self.caller.on(&file)?.access(&file)?.0),
        };
        let xattr_bits = when(self.header.minor_version >= 2, XATTR_BITS);
        let supported = asked & (access_bits::supported(kind) | xattr_bits);
        let allowed = access_bits::allowed(kind, may)
            | when(may.read, XATTR_READ | XATTR_LIST)
            | when(may.write, XATTR_WRITE);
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
