//! Attributes (RFC 1813 §2.6), and GETATTR, SETATTR and ACCESS.

use super::{Handle, Outcome};
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

/// `post_op_attr`.
pub type PostOp = Option<Attributes>;

pub type GetattrResult = Outcome<Attributes, ()>;
pub type SetattrResult = Outcome<Wcc, Wcc>;
pub type AccessResult = Outcome<AccessOk, PostOp>;

pub const ACCESS_READ: u32 = 0x01;
pub const ACCESS_MODIFY: u32 = 0x04;

crate::xdr_enum! {
    pub enum FileType {
        Regular = 1,
        Directory = 2,
        Block = 3,
        Character = 4,
        Symlink = 5,
        Socket = 6,
        Fifo = 7,
    }
}

crate::xdr_struct! {
    #[derive(Default)]
    pub struct Time {
        pub seconds: u32,
        pub nanoseconds: u32,
    }

    #[derive(Default)]
    pub struct Device {
        pub major: u32,
        pub minor: u32,
    }

    /// `fattr3`.
    pub struct Attributes {
        pub kind: FileType,
        pub mode: u32,
        pub links: u32,
        pub uid: u32,
        pub gid: u32,
        pub size: u64,
        pub used: u64,
        pub device: Device,
        pub fsid: u64,
        pub file_id: u64,
        pub atime: Time,
        pub mtime: Time,
        pub ctime: Time,
    }

    /// `wcc_attr`.
    pub struct Before {
        pub size: u64,
        pub mtime: Time,
        pub ctime: Time,
    }

    /// `wcc_data`: an object on both sides of a change.
    #[derive(Default)]
    pub struct Wcc {
        pub before: Option<Before>,
        pub after: PostOp,
    }

    /// `sattr3`.
    #[derive(Default)]
    pub struct SetAttributes {
        pub mode: Option<u32>,
        pub uid: Option<u32>,
        pub gid: Option<u32>,
        pub size: Option<u64>,
        pub atime: SetTime,
        pub mtime: SetTime,
    }

    pub struct SetattrArgs<'a> {
        pub object: Handle<'a>,
        pub attributes: SetAttributes,
        /// The change is made only if the object's ctime is still this.
        pub guard: Option<Time>,
    }

    pub struct AccessArgs<'a> {
        pub object: Handle<'a>,
        pub access: u32,
    }

    pub struct AccessOk {
        pub attributes: PostOp,
        pub access: u32,
    }
}

impl Attributes {
    pub const ENCODED_BYTES: usize = 84;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SetTime {
    #[default]
    Keep,
    Server,
    Client(Time),
}

impl Encode for SetTime {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        match self {
            Self::Keep => encoder.u32(0),
            Self::Server => encoder.u32(1),
            Self::Client(time) => encoder.u32(2).put(time),
        };
    }
}

impl Decode<'_> for SetTime {
    fn decode(decoder: &mut Decoder<'_>) -> xdr::Result<Self> {
        match decoder.u32()? {
            0 => Ok(Self::Keep),
            1 => Ok(Self::Server),
            2 => decoder.get().map(Self::Client),
            _ => Err(xdr::Error::BadValue),
        }
    }
}
