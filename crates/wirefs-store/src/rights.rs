//! What a mode and a POSIX ACL allow, worked out as the kernel does (acl(5)), so that a thread need
//! not become the caller to find out.

use crate::acl::{self, AclEntry, AclTag};
use crate::identity::Identity;

/// What the caller may do with a file. For a folder, `execute` is to search it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Access {
    fn from_bits(bits: u32) -> Self {
        Self { read: bits & 4 != 0, write: bits & 2 != 0, execute: bits & 1 != 0 }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Ownership {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mode: u32,
}

impl Ownership {
    /// The owner goes by the mode alone, and so does everyone when the ACL's mask is empty.
    pub(crate) fn acl_matters_to(self, who: &Identity) -> bool {
        who.uid() != self.uid && self.mode & 0o070 != 0
    }

    /// `acl` is the attribute's value, or empty. The mode's group bits are its mask.
    pub(crate) fn allows(self, who: &Identity, acl: &[u8]) -> Access {
        let is_member = |gid| who.gid() == gid || who.groups().contains(&gid);
        let (mask, others) = (self.mode >> 3, self.mode);
        if who.uid() == self.uid {
            return Access::from_bits(self.mode >> 6);
        }
        if acl.is_empty() || !self.acl_matters_to(who) {
            return Access::from_bits(if is_member(self.gid) { mask } else { others });
        }
        let mut by_group = None;
        for AclEntry { tag, bits } in acl::entries(acl) {
            match tag {
                AclTag::User(id) if id == who.uid() => return Access::from_bits(bits & mask),
                AclTag::OwningGroup if is_member(self.gid) => *by_group.get_or_insert(0) |= bits,
                AclTag::Group(id) if is_member(id) => *by_group.get_or_insert(0) |= bits,
                _ => {}
            }
        }
        Access::from_bits(by_group.map_or(others, |bits| bits & mask))
    }

    /// With `CAP_DAC_OVERRIDE`. A file must be executable by somebody.
    pub(crate) fn allows_superuser(self, is_folder: bool) -> Access {
        Access { read: true, write: true, execute: is_folder || self.mode & 0o111 != 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_class_that_matches_decides_under_the_mask() {
        let file = Ownership { uid: 1, gid: 10, mode: 0o465 };
        use AclTag::{Group, OwningGroup, User};
        let entries = [(User(2), 7), (User(3), 0), (OwningGroup, 4), (Group(11), 3)];
        let acl = acl::value(&entries.map(|(tag, bits)| AclEntry { tag, bits }));
        for (uid, groups, plain, with_acl) in [
            (1, &[10][..], 4, 4),
            (2, &[], 5, 6),
            (3, &[10], 6, 0),
            (4, &[10], 6, 4),
            (4, &[10, 11], 6, 6),
            (4, &[11], 5, 2),
            (4, &[], 5, 5),
        ] {
            let who = Identity::new(uid, 99, groups);
            assert_eq!(file.allows(&who, &[]), Access::from_bits(plain), "{who:?}");
            assert_eq!(file.allows(&who, &acl), Access::from_bits(with_acl), "{who:?}");
        }
    }
}
