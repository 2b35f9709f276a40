//! What a mode and a POSIX ACL allow, worked out as the kernel does (acl(5)), so that a thread need
//! not become the caller to find out.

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

// The tags in `system.posix_acl_access`.
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const ACL_HEADER_BYTES: usize = 4;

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
        for &[t0, t1, bits, _, i0, i1, i2, i3] in
            acl.get(ACL_HEADER_BYTES..).unwrap_or_default().as_chunks().0
        {
            let (bits, id) = (u32::from(bits), u32::from_le_bytes([i0, i1, i2, i3]));
            match u16::from_le_bytes([t0, t1]) {
                USER if id == who.uid() => return Access::from_bits(bits & mask),
                OWNING_GROUP if is_member(self.gid) => *by_group.get_or_insert(0) |= bits,
                GROUP if is_member(id) => *by_group.get_or_insert(0) |= bits,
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

    fn acl(entries: &[(u16, u16, u32)]) -> Vec<u8> {
        let mut bytes = 2_u32.to_le_bytes().to_vec();
        for (tag, bits, id) in entries {
            bytes.extend([tag.to_le_bytes(), bits.to_le_bytes()].as_flattened());
            bytes.extend(id.to_le_bytes());
        }
        bytes
    }

    #[test]
    fn the_first_class_that_matches_decides_under_the_mask() {
        let file = Ownership { uid: 1, gid: 10, mode: 0o465 };
        let acl = acl(&[(USER, 7, 2), (USER, 0, 3), (OWNING_GROUP, 4, 0), (GROUP, 3, 11)]);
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
