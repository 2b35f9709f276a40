//! NLM version 4, the locks of NFSv3 (RFC 1813 Appendix II), and [`nsm`], which tells of restarts.
//! X/Open's XNFS, chapters 9 to 11 and 14, defines both.

use crate::nfs3::Handle;
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

pub const PROGRAM: u32 = 100_021;
pub const VERSION: u32 = 4;
const MAX_NAME_BYTES: usize = 1024;

crate::xdr_enum! {
    /// Each variant gives its arguments, then its result. The asynchronous ones are left out.
    pub enum Procedure {
        Null = 0,
        /// `TestArgs`, `Answer` and, if that is `Denied`, `Holder`.
        Test = 1,
        /// `LockArgs`, `Answer`.
        Lock = 2,
        /// `CancelArgs`, `Answer`.
        Cancel = 3,
        /// `UnlockArgs`, `Answer`.
        Unlock = 4,
        /// The server's call to a client that was `Blocked`. `TestArgs`, `Answer`.
        Granted = 5,
        /// `ShareArgs`, `Answer` and a sequence number.
        Share = 20,
        /// The same.
        Unshare = 21,
        /// Like `Lock`, from a host that runs no NSM.
        UnmonitoredLock = 22,
        /// Such a host has restarted. `nsm::Change`, nothing.
        FreeAll = 23,
    }

    pub enum Status {
        Granted = 0,
        Denied = 1,
        NoLocks = 2,
        Blocked = 3,
        GracePeriod = 4,
        Deadlock = 5,
        ReadOnly = 6,
        StaleHandle = 7,
        TooBig = 8,
        Failed = 9,
    }
}

/// A host's name, an owner or a cookie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Name<'a>(pub &'a [u8]);

impl Encode for Name<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.opaque(self.0);
    }
}

impl<'a> Decode<'a> for Name<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        decoder.opaque(MAX_NAME_BYTES).map(Self)
    }
}

crate::xdr_struct! {
    pub struct Lock<'a> {
        pub caller: Name<'a>,
        pub file: Handle<'a>,
        pub owner: Name<'a>,
        /// The process, within its host.
        pub svid: u32,
        pub offset: u64,
        /// 0 runs to the end of any file.
        pub length: u64,
    }

    pub struct TestArgs<'a> {
        pub cookie: Name<'a>,
        pub exclusive: bool,
        pub lock: Lock<'a>,
    }

    pub struct LockArgs<'a> {
        pub cookie: Name<'a>,
        pub block: bool,
        pub exclusive: bool,
        pub lock: Lock<'a>,
        pub reclaim: bool,
        /// The caller's NSM state, which moves at each of its restarts.
        pub state: u32,
    }

    pub struct CancelArgs<'a> {
        pub cookie: Name<'a>,
        pub block: bool,
        pub exclusive: bool,
        pub lock: Lock<'a>,
    }

    pub struct UnlockArgs<'a> {
        pub cookie: Name<'a>,
        pub lock: Lock<'a>,
    }

    /// `deny` and `access` have the bits 1 for reading and 2 for writing.
    pub struct ShareArgs<'a> {
        pub cookie: Name<'a>,
        pub caller: Name<'a>,
        pub file: Handle<'a>,
        pub owner: Name<'a>,
        pub deny: u32,
        pub access: u32,
        pub reclaim: bool,
    }

    pub struct Answer<'a> {
        pub cookie: Name<'a>,
        pub status: Status,
    }

    pub struct Holder<'a> {
        pub exclusive: bool,
        pub svid: u32,
        pub owner: Name<'a>,
        pub offset: u64,
        pub length: u64,
    }
}

pub mod nsm {
    //! The Network Status Monitor, which rpc.statd serves.

    use super::Name;

    pub const PROGRAM: u32 = 100_024;
    pub const VERSION: u32 = 1;
    /// `Monitor`. The result begins with 0 for success.
    pub const MONITOR: u32 = 2;
    /// `Subscription`.
    pub const UNMONITOR: u32 = 3;
    /// `Change`, nothing.
    pub const NOTIFY: u32 = 6;

    crate::xdr_struct! {
        /// Asks for a call, with a `Notice`, when `host` restarts.
        pub struct Subscription<'a> {
            pub host: Name<'a>,
            pub subscriber: Name<'a>,
            pub program: u32,
            pub version: u32,
            pub procedure: u32,
        }

        pub struct Monitor<'a> {
            pub subscription: Subscription<'a>,
            pub token: [u8; 16],
        }

        pub struct Change<'a> {
            pub host: Name<'a>,
            pub state: u32,
        }

        pub struct Notice<'a> {
            pub change: Change<'a>,
            pub token: [u8; 16],
        }
    }
}
