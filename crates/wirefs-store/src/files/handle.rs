//! File handles. Version 1 is, in little-endian order:
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | version |
//! | 1 | kind of file in the low half, kind of [`Proof`] in the high half |
//! | 8 | export id |
//! | 4 | volume: 0 for the export's own file system |
//! | 8 | inode number |
//! | up to 34 | the proof |
//! | 8 | SipHash-2-4 of all the above, and of the inode number of the export's root |

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::attributes::Kind;
use crate::error::{Error, Result};
use crate::state::{Key, Purpose};

const VERSION: u8 = 1;
const EXPORT_AT: usize = 2;
const VOLUME_AT: usize = 10;
const FILEID_AT: usize = 14;
const PROOF_AT: usize = 22;
const MAC_BYTES: usize = 8;

/// The longest kernel handle that fits, beside its format byte. Lustre's has 32 bytes.
pub(crate) const MAX_KERNEL_BYTES: usize = Handle::MAX_BYTES - PROOF_AT - 1 - MAC_BYTES;

/// Lasts as long as the state folder, and the export's path or `fsid=`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExportId(pub u64);

impl ExportId {
    pub(crate) fn fsid(self, volume: u32) -> u64 {
        self.0 ^ u64::from(volume)
    }
}

/// Names one file in one export, and cannot be forged. Its first byte is always 1.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle {
    /// Zero past `length`.
    bytes: [u8; Self::MAX_BYTES],
    length: u8,
}

/// What tells a file from a later one with the same inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proof<'a> {
    /// The root of a volume needs none.
    Root,
    /// The kernel's handle: its format and bytes.
    Kernel(u8, &'a [u8]),
    /// A hash of a kernel handle that is too long, or that opens nothing.
    Digest(u64),
    /// Our own count, where the file system offers nothing.
    Generation(u32),
}

impl Handle {
    /// The limit of NFSv3 (RFC 1813 §2.4).
    pub const MAX_BYTES: usize = 64;

    /// Checks the shape only. The MAC is checked when a call first uses the handle.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        // The kernel's comes in whole words, and starts as none of ours of such a length does.
        let is_kernels = matches!(bytes, [1, 0, 0..=7, ..]) && bytes.len().is_multiple_of(4);
        if bytes.len() >= 8 && (is_kernels || bytes[0] == b'C') {
            return Err(Error::ForeignHandle);
        }
        let &[VERSION, kinds, ..] = bytes else { return Err(Error::BadHandle) };
        let proof_bytes = bytes.len().checked_sub(PROOF_AT + MAC_BYTES).ok_or(Error::BadHandle)?;
        let fits = matches!((kinds >> 4, proof_bytes), (0, 0) | (1, 1..) | (2, 8) | (3, 4));
        if !fits || usize::from(kinds & 0xf) >= Kind::ALL.len() || bytes.len() > Self::MAX_BYTES {
            return Err(Error::BadHandle);
        }
        let mut handle = Self::EMPTY;
        handle.append(bytes);
        Ok(handle)
    }

    const EMPTY: Self = Self { bytes: [0; Self::MAX_BYTES], length: 0 };

    #[inline]
    fn append(&mut self, bytes: &[u8]) {
        self.bytes[self.length.into()..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len() as u8;
    }

    #[inline]
    fn field<const BYTES: usize>(&self, at: usize) -> [u8; BYTES] {
        std::array::from_fn(|index| self.bytes[at + index])
    }

    #[inline]
    fn mac_at(&self) -> usize {
        usize::from(self.length) - MAC_BYTES
    }

    #[inline]
    pub(crate) fn mac(&self) -> u64 {
        u64::from_le_bytes(self.field(self.mac_at()))
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }

    #[inline]
    pub fn export(&self) -> ExportId {
        ExportId(u64::from_le_bytes(self.field(EXPORT_AT)))
    }

    /// As in [`Attributes`](crate::Attributes). Trust it once a call has accepted the handle.
    #[inline]
    pub fn kind(&self) -> Kind {
        Kind::ALL[usize::from(self.bytes[1] & 0xf)]
    }

    /// As in [`Attributes`](crate::Attributes). Trust it once a call has accepted the handle.
    #[inline]
    pub fn fileid(&self) -> u64 {
        u64::from_le_bytes(self.field(FILEID_AT))
    }

    /// As in [`Attributes`](crate::Attributes). Trust it once a call has accepted the handle.
    #[inline]
    pub fn fsid(&self) -> u64 {
        self.export().fsid(self.volume())
    }

    #[inline]
    pub(crate) fn volume(&self) -> u32 {
        u32::from_le_bytes(self.field(VOLUME_AT))
    }

    pub(crate) fn proof(&self) -> Proof<'_> {
        match self.bytes[1] >> 4 {
            0 => Proof::Root,
            1 => Proof::Kernel(self.bytes[PROOF_AT], &self.bytes[PROOF_AT + 1..self.mac_at()]),
            2 => Proof::Digest(u64::from_le_bytes(self.field(PROOF_AT))),
            _ => Proof::Generation(u32::from_le_bytes(self.field(PROOF_AT))),
        }
    }
}

impl Hash for Handle {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        // The MAC is already a hash of the rest.
        state.write_u64(self.mac());
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

/// Makes and recognises one export's handles.
pub(crate) struct Signer {
    pub(crate) key: Key,
    pub(crate) export: ExportId,
    /// Part of the MAC, so that handles die when an export's id passes to another folder.
    pub(crate) root_fileid: u64,
}

impl Signer {
    pub(crate) fn make(&self, volume: u32, fileid: u64, kind: Kind, proof: Proof<'_>) -> Handle {
        let mut handle = Handle::EMPTY;
        handle.append(&[VERSION, kind as u8]);
        handle.append(&self.export.0.to_le_bytes());
        handle.append(&volume.to_le_bytes());
        handle.append(&fileid.to_le_bytes());
        let proof_kind = match proof {
            Proof::Root => 0,
            Proof::Kernel(format, bytes) => {
                handle.append(&[format]);
                handle.append(bytes);
                1
            }
            Proof::Digest(digest) => {
                handle.append(&digest.to_le_bytes());
                2
            }
            Proof::Generation(generation) => {
                handle.append(&generation.to_le_bytes());
                3
            }
        };
        handle.bytes[1] |= proof_kind << 4;
        let mac = self.mac(handle.as_bytes());
        handle.append(&mac.to_le_bytes());
        handle
    }

    pub(crate) fn has_signed(&self, handle: &Handle) -> bool {
        self.mac(&handle.bytes[..handle.mac_at()]) == handle.mac()
    }

    /// Whether it was signed when the root of a whole file system was exported here. Those have few
    /// inode numbers: tmpfs and CephFS 1, ext4 2, F2FS 3, ZFS 4 or 34, btrfs 256, and XFS the rest.
    pub(crate) fn was_signed_for_a_mount(&self, handle: &Handle) -> bool {
        let mut roots = [1, 2, 3, 4, 34, 64, 96, 128, 256, 512, 1024, 2048].into_iter();
        roots.any(|root_fileid| Self { root_fileid, ..*self }.has_signed(handle))
    }

    fn mac(&self, bytes: &[u8]) -> u64 {
        self.key.hash(Purpose::Handle, self.root_fileid, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clients keep handles for ever, so these must never change.
    #[test]
    fn handles_of_version_1_keep_their_bytes_and_their_meaning() {
        let signer =
            Signer { key: Key(*b"0123456789abcdef"), export: ExportId(0xe1), root_fileid: 2 };
        for (kind, proof, stored) in [
            (
                Kind::Directory,
                Proof::Root,
                "0101e100000000000000050000004d0000000000000020e44fcc44369ab2",
            ),
            (
                Kind::Regular,
                Proof::Kernel(1, b"12345678"),
                "0110e100000000000000050000004d00000000000000013132333435363738f523fa9d4cc0fa10",
            ),
            (
                Kind::Symlink,
                Proof::Digest(0xd1),
                "0122e100000000000000050000004d00000000000000d100000000000000ca0c19214f5504b5",
            ),
            (
                Kind::Fifo,
                Proof::Generation(9),
                "0136e100000000000000050000004d000000000000000900000009b0b91abf31c3ba",
            ),
        ] {
            let made = signer.make(5, 77, kind, proof);
            assert_eq!(format!("{made:?}"), stored);
            let read = Handle::from_bytes(made.as_bytes()).unwrap();
            assert!(signer.has_signed(&read));
            assert_eq!((read.volume(), read.fileid(), read.fsid()), (5, 77, 0xe4));
            assert_eq!((read.export(), read.kind(), read.proof()), (signer.export, kind, proof));
        }
    }
}
