//! Opens and byte-range locks (RFC 8881 §8, §9, §18.10 to §18.18).

use super::{Bitmap, ChangeInfo, Fattr, Verifier};
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};
use crate::{xdr_enum, xdr_struct};

/// Bits of an OPEN's `access` and `deny`.
pub mod share {
    pub const NONE: u32 = 0;
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const BOTH: u32 = 3;
    /// The part of `access` that says which delegation the client wishes for.
    pub const WANT_MASK: u32 = 0xff00;
    pub const WANT_READ_DELEGATION: u32 = 0x100;
    pub const WANT_WRITE_DELEGATION: u32 = 0x200;
    pub const WANT_ANY_DELEGATION: u32 = 0x300;
    pub const WANT_NO_DELEGATION: u32 = 0x400;
    pub const WANT_CANCEL: u32 = 0x500;
    pub const WANT_SIGNAL_WHEN_AVAILABLE: u32 = 0x1_0000;
    pub const WANT_PUSH_WHEN_UNCONTENDED: u32 = 0x2_0000;
    /// The client would keep the file's times while it has a delegation (RFC 9754 §5).
    pub const WANT_DELEGATED_TIMES: u32 = 0x10_0000;
    /// With a delegation, the client needs no open stateid (RFC 9754 §4).
    pub const WANT_OPEN_XOR_DELEGATION: u32 = 0x20_0000;
}

/// The kinds of delegation, as a reclaim names them.
pub mod delegation_type {
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const READ_WITH_TIMES: u32 = 4;
    pub const WRITE_WITH_TIMES: u32 = 5;
}

/// In an OPEN's result flags: locks behave as POSIX says.
pub const OPEN_LOCKTYPE_POSIX: u32 = 0x4;
/// The delegation stands for the open, which needs no CLOSE (RFC 9754 §4).
pub const OPEN_NO_OPEN_STATEID: u32 = 0x10;
/// The server may say when a lock that it denied is free (RFC 8881 §20.11).
pub const OPEN_MAY_NOTIFY_LOCK: u32 = 0x20;

xdr_enum! {
    pub enum LockType { Read = 1, Write = 2, ReadWaiting = 3, WriteWaiting = 4 }
}

xdr_union! {
    pub enum CreateHow<'a> {
        Unchecked { attributes: Fattr<'a> } = 0,
        Guarded { attributes: Fattr<'a> } = 1,
        Exclusive { verifier: Verifier } = 2,
        ExclusiveWithAttributes { verifier: Verifier, attributes: Fattr<'a> } = 3,
    }

    pub enum Claim<'a> {
        Name { name: &'a [u8] } = 0,
        Previous { delegation_type: u32 } = 1,
        DelegatedName { delegation: Stateid, name: &'a [u8] } = 2,
        PreviouslyDelegatedName { name: &'a [u8] } = 3,
        Handle = 4,
        DelegatedHandle { delegation: Stateid } = 5,
        PreviouslyDelegatedHandle = 6,
    }

    pub enum Delegation<'a> {
        None = 0,
        Read { stateid: Stateid, recall: bool, permissions: Ace<'a> } = 1,
        Write { stateid: Stateid, recall: bool, limit_by: u32, limit: u64, permissions: Ace<'a> } = 2,
        Refused { why: WhyNoDelegation } = 3,
        ReadWithTimes { stateid: Stateid, recall: bool, permissions: Ace<'a> } = 4,
        WriteWithTimes {
            stateid: Stateid,
            recall: bool,
            limit_by: u32,
            limit: u64,
            permissions: Ace<'a>
        } = 5,
    }

    pub enum WhyNoDelegation {
        NotWanted = 0,
        Contention { will_push: bool } = 1,
        Resource { will_signal: bool } = 2,
        FileType = 3,
        WriteFileType = 4,
        Upgrade = 5,
        Downgrade = 6,
        Cancelled = 7,
        IsDirectory = 8,
    }

    pub enum Locker<'a> {
        Existing { stateid: Stateid, seqid: u32 } = 0,
        New { open_seqid: u32, open: Stateid, seqid: u32, owner: StateOwner<'a> } = 1,
    }
}

/// An open-owner or a lock-owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateOwner<'a> {
    /// A server ignores this in a call: the session names the client.
    pub client_id: u64,
    pub name: &'a [u8],
}

impl Encode for StateOwner<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.u64(self.client_id).opaque(self.name);
    }
}

impl<'a> Decode<'a> for StateOwner<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        Ok(Self { client_id: decoder.u64()?, name: decoder.opaque(super::MAX_OWNER_BYTES)? })
    }
}

// Each `seqid` outside a stateid is left over from NFSv4.0, and is ignored.
xdr_struct! {
    pub struct Stateid {
        /// In a call, 0 means the current one.
        pub seqid: u32,
        pub other: [u8; 12],
    }

    pub struct Ace<'a> {
        pub kind: u32,
        pub flags: u32,
        pub mask: u32,
        pub who: super::Who<'a>,
    }

    pub struct OpenArgs<'a> {
        pub seqid: u32,
        pub access: u32,
        pub deny: u32,
        pub owner: StateOwner<'a>,
        pub create: Option<CreateHow<'a>>,
        pub claim: Claim<'a>,
    }

    pub struct OpenResult<'a> {
        pub stateid: Stateid,
        pub directory: ChangeInfo,
        pub flags: u32,
        pub attributes_set: Bitmap,
        pub delegation: Delegation<'a>,
    }

    pub struct DowngradeArgs {
        pub stateid: Stateid,
        pub seqid: u32,
        pub access: u32,
        pub deny: u32,
    }

    pub struct CloseArgs {
        pub seqid: u32,
        pub stateid: Stateid,
    }

    pub struct LockArgs<'a> {
        pub lock_type: LockType,
        pub reclaim: bool,
        pub offset: u64,
        /// `u64::MAX` runs to the end of any file.
        pub length: u64,
        pub locker: Locker<'a>,
    }

    pub struct LockTestArgs<'a> {
        pub lock_type: LockType,
        pub offset: u64,
        pub length: u64,
        pub owner: StateOwner<'a>,
    }

    pub struct UnlockArgs {
        pub lock_type: LockType,
        pub seqid: u32,
        pub stateid: Stateid,
        pub offset: u64,
        pub length: u64,
    }

    /// Follows the status `Denied` of LOCK and LOCKT.
    pub struct LockDenied<'a> {
        pub offset: u64,
        pub length: u64,
        pub lock_type: LockType,
        pub owner: StateOwner<'a>,
    }
}

/// The special stateids (RFC 8881 §8.2.3).
impl Stateid {
    pub const ANONYMOUS: Self = Self { seqid: 0, other: [0; 12] };
    pub const READ_BYPASS: Self = Self { seqid: u32::MAX, other: [0xff; 12] };
    /// The one that an earlier operation of the same COMPOUND returned.
    pub const CURRENT: Self = Self { seqid: 1, other: [0; 12] };
    pub const INVALID: Self = Self { seqid: u32::MAX, other: [0; 12] };
}
