//! What a server sends on a session's back channel (RFC 8881 §19, §20).
//!
//! A call is a [`CallbackCall`] and that many [`CallbackOperation`]s. Its reply is a
//! [`CompoundReply`](super::CompoundReply) and that many [`CallbackResultHead`]s.

use super::{Bitmap, Fsid, IoMode, List, Notice, SessionId, StateOwner, Stateid, Status};
use crate::xdr_struct;

/// The RPC version of the callback program. The client chooses the program's number.
pub const VERSION: u32 = 1;
pub const COMPOUND: u32 = 1;

xdr_struct! {
    pub struct CallbackCall<'a> {
        pub tag: &'a [u8],
        pub minor_version: u32,
        /// Left over from NFSv4.0.
        pub ident: u32,
        pub operations: u32,
    }

    pub struct CallbackResultHead {
        pub op: u32,
        pub status: Status,
    }

    /// The calls of one session whose replies a callback may have overtaken (§2.10.6.3).
    pub struct ReferringCalls<'a> {
        pub session: SessionId,
        pub calls: List<'a, ReferringCall>,
    }

    pub struct ReferringCall {
        pub sequence_id: u32,
        pub slot: u32,
    }

    pub struct CallbackSequenceResult {
        pub session: SessionId,
        pub sequence_id: u32,
        pub slot: u32,
        pub highest_slot: u32,
        pub target_highest_slot: u32,
    }
}

xdr_union! {
    /// Which layouts a server wants back.
    pub enum Recalled<'a> {
        File { handle: &'a [u8], offset: u64, length: u64, stateid: Stateid } = 1,
        FileSystem { fsid: Fsid } = 2,
        All = 3,
    }

    pub enum CallbackOperation<'a> {
        /// Its result is a [`Fattr`](super::Fattr).
        Getattr { handle: &'a [u8], wanted: Bitmap } = 3,
        Recall { stateid: Stateid, truncate: bool, handle: &'a [u8] } = 4,
        LayoutRecall { layout_type: u32, mode: IoMode, changed: bool, recalled: Recalled<'a> } = 5,
        /// Its result is a [`CallbackSequenceResult`].
        Sequence {
            session: SessionId,
            sequence_id: u32,
            slot: u32,
            highest_slot: u32,
            cache_this: bool,
            referring: List<'a, ReferringCalls<'a>>
        } = 11,
        NotifyLock { handle: &'a [u8], owner: StateOwner<'a> } = 13,
        NotifyDevice { notices: List<'a, Notice<'a>> } = 14,
    }
}
