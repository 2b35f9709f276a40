//! The procedures that look up, make, remove and list names.

use super::{Device, FileType, Handle, Outcome, PostOp, SetAttributes, Verifier, Wcc};
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

/// A failure carries the directory's attributes.
pub type LookupResult<'a> = Outcome<LookupOk<'a>, PostOp>;
pub type ReadlinkResult<'a> = Outcome<ReadlinkOk<'a>, PostOp>;
pub type CreateResult<'a> = Outcome<CreateOk<'a>, Wcc>;
pub type RemoveResult = Outcome<Wcc, Wcc>;
pub type RenameResult = Outcome<RenameWcc, RenameWcc>;
pub type LinkResult = Outcome<LinkWcc, LinkWcc>;
pub type ReaddirResult = Outcome<ReaddirOk, PostOp>;

crate::xdr_struct! {
    /// `diropargs3`: a name in a directory.
    pub struct Place<'a> {
        pub directory: Handle<'a>,
        pub name: &'a [u8],
    }

    pub struct LookupOk<'a> {
        pub object: Handle<'a>,
        pub attributes: PostOp,
        pub directory: PostOp,
    }

    pub struct ReadlinkOk<'a> {
        pub attributes: PostOp,
        pub target: &'a [u8],
    }

    pub struct CreateArgs<'a> {
        pub place: Place<'a>,
        pub how: CreateHow,
    }

    pub struct MkdirArgs<'a> {
        pub place: Place<'a>,
        pub attributes: SetAttributes,
    }

    pub struct SymlinkArgs<'a> {
        pub place: Place<'a>,
        pub attributes: SetAttributes,
        pub target: &'a [u8],
    }

    pub struct MknodArgs<'a> {
        pub place: Place<'a>,
        pub node: Node,
    }

    pub struct CreateOk<'a> {
        pub object: Option<Handle<'a>>,
        pub attributes: PostOp,
        pub directory: Wcc,
    }

    pub struct RenameArgs<'a> {
        pub from: Place<'a>,
        pub to: Place<'a>,
    }

    #[derive(Default)]
    pub struct RenameWcc {
        pub from: Wcc,
        pub to: Wcc,
    }

    pub struct LinkArgs<'a> {
        pub file: Handle<'a>,
        pub place: Place<'a>,
    }

    #[derive(Default)]
    pub struct LinkWcc {
        pub file: PostOp,
        pub directory: Wcc,
    }

    pub struct ReaddirArgs<'a> {
        pub directory: Handle<'a>,
        pub cookie: u64,
        pub verifier: Verifier,
        pub count: u32,
    }

    pub struct ReaddirPlusArgs<'a> {
        pub directory: Handle<'a>,
        pub cookie: u64,
        pub verifier: Verifier,
        pub directory_count: u32,
        pub max_count: u32,
    }

    pub struct ReaddirOk {
        pub attributes: PostOp,
        pub verifier: Verifier,
    }

    pub struct Entry<'a> {
        pub file_id: u64,
        pub name: &'a [u8],
        pub cookie: u64,
    }

    pub struct EntryPlus<'a> {
        pub entry: Entry<'a>,
        pub attributes: PostOp,
        pub handle: Option<Handle<'a>>,
    }
}

/// One step through a listing: an entry, or the end of this reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listed<E> {
    Entry(E),
    End { eof: bool },
}

/// The encoded size of [`Listed::End`].
pub const LISTING_END_BYTES: usize = 8;

impl<E: Encode> Encode for Listed<E> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        match self {
            Self::Entry(entry) => encoder.bool(true).put(entry),
            Self::End { eof } => encoder.bool(false).bool(*eof),
        };
    }
}

impl<'a, E: Decode<'a>> Decode<'a> for Listed<E> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        Ok(match decoder.get()? {
            Some(entry) => Self::Entry(entry),
            None => Self::End { eof: decoder.bool()? },
        })
    }
}

/// RFC 1813 §3.3.8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CreateHow {
    Unchecked(SetAttributes),
    Guarded(SetAttributes),
    Exclusive(Verifier),
}

impl Encode for CreateHow {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        match self {
            Self::Unchecked(attributes) => encoder.u32(0).put(attributes),
            Self::Guarded(attributes) => encoder.u32(1).put(attributes),
            Self::Exclusive(verifier) => encoder.u32(2).put(verifier),
        };
    }
}

impl Decode<'_> for CreateHow {
    fn decode(decoder: &mut Decoder<'_>) -> xdr::Result<Self> {
        match decoder.u32()? {
            0 => decoder.get().map(Self::Unchecked),
            1 => decoder.get().map(Self::Guarded),
            2 => decoder.get().map(Self::Exclusive),
            _ => Err(xdr::Error::BadValue),
        }
    }
}

/// `mknoddata3` (RFC 1813 §3.3.11). The wire holds only the fields that `kind` calls for, and the
/// others decode as their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub kind: FileType,
    pub attributes: SetAttributes,
    pub device: Device,
}

impl Encode for Node {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.put(&self.kind);
        match self.kind {
            FileType::Block | FileType::Character => {
                encoder.put(&self.attributes).put(&self.device)
            }
            FileType::Socket | FileType::Fifo => encoder.put(&self.attributes),
            FileType::Regular | FileType::Directory | FileType::Symlink => encoder,
        };
    }
}

impl Decode<'_> for Node {
    fn decode(decoder: &mut Decoder<'_>) -> xdr::Result<Self> {
        let kind = decoder.get()?;
        let (attributes, device) = match kind {
            FileType::Block | FileType::Character => (decoder.get()?, decoder.get()?),
            FileType::Socket | FileType::Fifo => (decoder.get()?, Device::default()),
            FileType::Regular | FileType::Directory | FileType::Symlink => Default::default(),
        };
        Ok(Self { kind, attributes, device })
    }
}
