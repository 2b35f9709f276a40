//! POSIX ACLs (acl(5)), and the form in which the kernel keeps them as extended attributes.

use std::ffi::CStr;

pub(crate) const ACCESS_ACL: &CStr = c"system.posix_acl_access";
pub(crate) const DEFAULT_ACL: &CStr = c"system.posix_acl_default";
const HEADER: [u8; 4] = 2_u32.to_le_bytes();

/// Whom an entry is for. They sort as the kernel wants them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AclTag {
    Owner,
    User(u32),
    OwningGroup,
    Group(u32),
    Mask,
    Other,
}

impl AclTag {
    /// From the kernel's number for it, which NFSACL uses too.
    pub fn from_code(code: u32, id: u32) -> Option<Self> {
        let all = [
            Self::Owner,
            Self::User(id),
            Self::OwningGroup,
            Self::Group(id),
            Self::Mask,
            Self::Other,
        ];
        all.into_iter().find(|tag| tag.code() == code)
    }

    pub fn code(self) -> u32 {
        match self {
            Self::Owner => 0x01,
            Self::User(_) => 0x02,
            Self::OwningGroup => 0x04,
            Self::Group(_) => 0x08,
            Self::Mask => 0x10,
            Self::Other => 0x20,
        }
    }

    /// The user or group that it names.
    pub fn id(self) -> Option<u32> {
        match self {
            Self::User(id) | Self::Group(id) => Some(id),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AclEntry {
    pub tag: AclTag,
    /// As in one digit of a mode.
    pub bits: u32,
}

impl AclEntry {
    /// The ACL that says what a mode does.
    pub fn of_mode(mode: u32) -> Vec<Self> {
        let classes = [(AclTag::Owner, 6), (AclTag::OwningGroup, 3), (AclTag::Other, 0)];
        classes.map(|(tag, shift)| Self { tag, bits: mode >> shift & 7 }).to_vec()
    }
}

/// An empty value has no entries.
pub(crate) fn entries(value: &[u8]) -> impl Iterator<Item = AclEntry> {
    let rows = value.get(HEADER.len()..).unwrap_or_default().as_chunks().0.iter();
    rows.filter_map(|&[t0, t1, bits, _, i0, i1, i2, i3]| {
        let (code, id) = (u16::from_le_bytes([t0, t1]), u32::from_le_bytes([i0, i1, i2, i3]));
        Some(AclEntry { tag: AclTag::from_code(code.into(), id)?, bits: bits.into() })
    })
}

/// The entries may come in any order. The kernel checks that they make an ACL.
pub(crate) fn value(entries: &[AclEntry]) -> Vec<u8> {
    let (mut sorted, mut value) = (entries.to_vec(), HEADER.to_vec());
    sorted.sort_unstable();
    for AclEntry { tag, bits } in sorted {
        value.extend([tag.code() as u16, bits as u16].map(u16::to_le_bytes).as_flattened());
        value.extend(tag.id().unwrap_or(u32::MAX).to_le_bytes());
    }
    value
}
