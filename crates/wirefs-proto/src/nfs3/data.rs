//! READ, WRITE and COMMIT.

use std::ops::Range;

use super::{Handle, Outcome, PostOp, Verifier, Wcc};
use crate::xdr::Decoder;

pub type ReadResult = Outcome<ReadOk, PostOp>;
pub type WriteResult = Outcome<WriteOk, Wcc>;
pub type CommitResult = Outcome<CommitOk, Wcc>;

crate::xdr_enum! {
    pub enum Stability {
        Unstable = 0,
        DataSync = 1,
        FileSync = 2,
    }
}

crate::xdr_struct! {
    pub struct ReadArgs<'a> {
        pub file: Handle<'a>,
        pub offset: u64,
        pub count: u32,
    }

    pub struct ReadOk {
        pub attributes: PostOp,
        pub count: u32,
        pub eof: bool,
        /// The length of the data that follows.
        pub length: u32,
    }

    pub struct WriteArgs<'a> {
        pub file: Handle<'a>,
        pub offset: u64,
        pub count: u32,
        pub stability: Stability,
        /// The length of the data that follows.
        pub length: u32,
    }

    pub struct WriteOk {
        pub wcc: Wcc,
        pub count: u32,
        pub committed: Stability,
        pub verifier: Verifier,
    }

    pub struct CommitArgs<'a> {
        pub file: Handle<'a>,
        pub offset: u64,
        /// Zero means to the end of the file.
        pub count: u32,
    }

    pub struct CommitOk {
        pub wcc: Wcc,
        pub verifier: Verifier,
    }
}

/// Where the data lies in WRITE's arguments, given as much of their start as has arrived.
#[inline]
pub fn write_data(arguments: &[u8]) -> Option<Range<usize>> {
    let mut decoder = Decoder::new(arguments);
    let length = decoder.get::<WriteArgs<'_>>().ok()?.length;
    data_after(&decoder, length)
}

/// Where the data lies in READ's results, given as much of their start as has arrived.
#[inline]
pub fn read_data(results: &[u8]) -> Option<Range<usize>> {
    let mut decoder = Decoder::new(results);
    let length = decoder.get::<ReadResult>().ok()?.ok()?.length;
    data_after(&decoder, length)
}

#[inline]
fn data_after(decoder: &Decoder<'_>, length: u32) -> Option<Range<usize>> {
    Some(decoder.position()..decoder.position().checked_add(length as usize)?)
}
