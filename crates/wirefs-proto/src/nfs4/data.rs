//! File data (RFC 8881 §18.3, §18.22, §18.32, RFC 7862 §15).

use super::{List, Stateid, Verifier};
use crate::{xdr_enum, xdr_struct};

xdr_enum! {
    pub enum Stability { Unstable = 0, DataSync = 1, FileSync = 2 }

    pub enum Content { Data = 0, Hole = 1 }
}

xdr_union! {
    /// One part of a READ_PLUS result.
    pub enum Segment {
        /// `length` bytes of data follow, with their padding.
        Data { offset: u64, length: u32 } = 0,
        Hole { offset: u64, length: u64 } = 1,
    }

    /// Another server to copy from.
    pub enum Location<'a> {
        Name { name: &'a [u8] } = 1,
        Url { url: &'a [u8] } = 2,
        Address { network: &'a [u8], address: &'a [u8] } = 3,
    }
}

xdr_struct! {
    /// The arguments of READ and READ_PLUS.
    pub struct ReadArgs {
        pub stateid: Stateid,
        pub offset: u64,
        pub count: u32,
    }

    /// `length` bytes of data follow, with their padding.
    pub struct ReadResult {
        pub eof: bool,
        pub length: u32,
    }

    /// That many [`Segment`]s follow.
    pub struct ReadPlusResult {
        pub eof: bool,
        pub segments: u32,
    }

    /// `length` bytes of data follow, with their padding.
    pub struct WriteArgs {
        pub stateid: Stateid,
        pub offset: u64,
        pub stability: Stability,
        pub length: u32,
    }

    pub struct WriteResult {
        pub count: u32,
        pub stability: Stability,
        pub verifier: Verifier,
    }

    pub struct CommitArgs {
        pub offset: u64,
        /// 0 runs to the end of the file.
        pub count: u32,
    }

    /// The arguments of ALLOCATE and DEALLOCATE.
    pub struct SpaceArgs {
        pub stateid: Stateid,
        pub offset: u64,
        pub length: u64,
    }

    pub struct SeekArgs {
        pub stateid: Stateid,
        pub offset: u64,
        pub what: Content,
    }

    pub struct SeekResult {
        pub eof: bool,
        pub offset: u64,
    }

    /// The arguments of CLONE: a range of the saved handle's file, and its place in the current.
    pub struct Transfer {
        pub source: Stateid,
        pub target: Stateid,
        pub source_offset: u64,
        pub target_offset: u64,
        /// 0 runs to the end of the source.
        pub count: u64,
    }

    pub struct CopyArgs<'a> {
        pub transfer: Transfer,
        pub consecutive: bool,
        pub synchronous: bool,
        pub source_servers: List<'a, Location<'a>>,
    }

    pub struct CopyResult {
        /// Names a copy that goes on in the background.
        pub callback: Option<Stateid>,
        pub count: u64,
        pub stability: Stability,
        pub verifier: Verifier,
        pub consecutive: bool,
        pub synchronous: bool,
    }
}
