//! Client IDs and sessions (RFC 8881 §18.33 to §18.37, §18.46).

use super::{Bitmap, List, SessionId, Time, Verifier};
use crate::rpc::AuthSys;
use crate::{xdr_enum, xdr_struct};

/// Flags of EXCHANGE_ID.
pub mod exchange_flags {
    pub const SUPP_MOVED_REFER: u32 = 0x1;
    pub const SUPP_MOVED_MIGR: u32 = 0x2;
    /// Defined from NFSv4.2 on.
    pub const SUPP_FENCE_OPS: u32 = 0x4;
    pub const BIND_PRINC_STATEID: u32 = 0x100;
    pub const USE_NON_PNFS: u32 = 0x1_0000;
    pub const USE_PNFS_MDS: u32 = 0x2_0000;
    pub const USE_PNFS_DS: u32 = 0x4_0000;
    pub const UPDATE_CONFIRMED: u32 = 0x4000_0000;
    pub const CONFIRMED: u32 = 0x8000_0000;
}

/// Flags of CREATE_SESSION.
pub mod session_flags {
    pub const PERSIST: u32 = 0x1;
    pub const CONN_BACK_CHAN: u32 = 0x2;
    pub const CONN_RDMA: u32 = 0x4;
}

/// Status flags of SEQUENCE.
pub mod sequence_flags {
    pub const CB_PATH_DOWN: u32 = 0x1;
    pub const EXPIRED_ALL_STATE_REVOKED: u32 = 0x8;
    pub const EXPIRED_SOME_STATE_REVOKED: u32 = 0x10;
    pub const ADMIN_STATE_REVOKED: u32 = 0x20;
    pub const RECALLABLE_STATE_REVOKED: u32 = 0x40;
    pub const RESTART_RECLAIM_NEEDED: u32 = 0x100;
    pub const BACKCHANNEL_FAULT: u32 = 0x400;
}

xdr_enum! {
    /// The channels of a connection. Only a client names the last two.
    pub enum Direction { Fore = 1, Back = 2, ForeOrBoth = 3, BackOrBoth = 7 }
}

impl Direction {
    /// How a server says that it bound both channels.
    pub const BOTH: Self = Self::ForeOrBoth;
}

xdr_union! {
    pub enum ProtectionAsked<'a> {
        None = 0,
        MachineCredential { must_enforce: Bitmap, must_allow: Bitmap } = 1,
        Ssv {
            must_enforce: Bitmap,
            must_allow: Bitmap,
            hashes: List<'a, &'a [u8]>,
            ciphers: List<'a, &'a [u8]>,
            window: u32,
            handles: u32
        } = 2,
    }

    pub enum ProtectionGranted {
        None = 0,
        MachineCredential { must_enforce: Bitmap, must_allow: Bitmap } = 1,
    }

    pub enum CallbackSecurity<'a> {
        None = 0,
        Sys { identity: AuthSys<'a> } = 1,
        Gss { service: u32, server_handle: &'a [u8], client_handle: &'a [u8] } = 6,
    }
}

impl CallbackSecurity<'_> {
    /// The list that offers AUTH_NONE alone.
    pub const ONLY_NONE: List<'static, Self> = List::from_encoded(1, &[0; 4]);
}

xdr_struct! {
    pub struct Implementation<'a> {
        pub domain: &'a [u8],
        pub name: &'a [u8],
        pub date: Time,
    }

    pub struct ExchangeIdArgs<'a> {
        pub verifier: Verifier,
        pub owner: &'a [u8],
        pub flags: u32,
        pub protection: ProtectionAsked<'a>,
        pub implementation: Option<Implementation<'a>>,
    }

    pub struct ExchangeIdResult<'a> {
        pub client_id: u64,
        pub sequence_id: u32,
        pub flags: u32,
        pub protection: ProtectionGranted,
        pub server_minor_id: u64,
        pub server_major_id: &'a [u8],
        pub server_scope: &'a [u8],
        pub implementation: Option<Implementation<'a>>,
    }

    pub struct Channel {
        pub header_padding: u32,
        pub max_request_bytes: u32,
        pub max_response_bytes: u32,
        pub max_cached_response_bytes: u32,
        pub max_operations: u32,
        pub max_requests: u32,
        pub rdma_read_depth: Option<u32>,
    }

    pub struct CreateSessionArgs<'a> {
        pub client_id: u64,
        pub sequence_id: u32,
        pub flags: u32,
        pub fore: Channel,
        pub back: Channel,
        pub callback_program: u32,
        pub callback_security: List<'a, CallbackSecurity<'a>>,
    }

    pub struct CreateSessionResult {
        pub session: SessionId,
        pub sequence_id: u32,
        pub flags: u32,
        pub fore: Channel,
        pub back: Channel,
    }

    pub struct BackchannelArgs<'a> {
        pub callback_program: u32,
        pub callback_security: List<'a, CallbackSecurity<'a>>,
    }

    /// The arguments and the result of BIND_CONN_TO_SESSION.
    pub struct Binding {
        pub session: SessionId,
        pub direction: Direction,
        pub rdma_mode: bool,
    }

    pub struct SequenceArgs {
        pub session: SessionId,
        pub sequence_id: u32,
        pub slot: u32,
        pub highest_slot: u32,
        pub cache_this: bool,
    }

    pub struct SequenceResult {
        pub session: SessionId,
        pub sequence_id: u32,
        pub slot: u32,
        pub highest_slot: u32,
        pub target_highest_slot: u32,
        pub status_flags: u32,
    }
}
