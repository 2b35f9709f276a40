//! The COMPOUND procedure (RFC 8881 §16.2).

use super::*;
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};
use crate::xdr_struct;

xdr_struct! {
    pub struct CompoundCall<'a> {
        pub tag: &'a [u8],
        pub minor_version: u32,
        pub operations: u32,
    }

    pub struct CompoundReply<'a> {
        /// That of the last result.
        pub status: Status,
        pub tag: &'a [u8],
        pub results: u32,
    }

    /// Opens the result of each operation.
    pub struct ResultHead {
        pub op: Op,
        pub status: Status,
    }
}

macro_rules! operations {
    ($($(#[$meta:meta])* $name:ident $(($binding:ident: $kind:ty))?,)*) => {
        /// An operation and its arguments. Each says what follows its successful [`ResultHead`],
        /// if anything does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Operation<'a> {
            $($(#[$meta])* $name $(($kind))?,)*
            /// One that wirefs neither sends nor serves. Its arguments are left undecoded, so
            /// nothing after it can be decoded.
            Other(Op),
        }

        impl<'a> Operation<'a> {
            #[inline]
            pub fn op(&self) -> Op {
                match self {
                    $(Self::$name { .. } => Op::$name,)*
                    Self::Other(op) => *op,
                }
            }

            /// Decodes what follows the number of `op`.
            #[inline]
            pub fn decode_arguments(op: Op, decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
                Ok(match op {
                    $(Op::$name => Self::$name $((decoder.get::<$kind>()?))?,)*
                    _ => Self::Other(op),
                })
            }
        }

        impl Encode for Operation<'_> {
            #[inline]
            fn encode(&self, encoder: &mut Encoder<'_>) {
                encoder.put(&self.op());
                match self {
                    $(Self::$name $(($binding))? => { $(encoder.put($binding);)? })*
                    Self::Other(_) => {}
                }
            }
        }
    };
}

operations! {
    /// [`AccessResult`].
    Access(bits: u32),
    Allocate(args: SpaceArgs),
    BackchannelCtl(args: BackchannelArgs<'a>),
    /// [`Binding`].
    BindConnToSession(args: Binding),
    Clone(args: Transfer),
    /// [`Stateid`].
    Close(args: CloseArgs),
    /// [`Verifier`].
    Commit(args: CommitArgs),
    /// [`CopyResult`].
    Copy(args: CopyArgs<'a>),
    /// [`CreateResult`].
    Create(args: CreateArgs<'a>),
    /// [`CreateSessionResult`].
    CreateSession(args: CreateSessionArgs<'a>),
    Deallocate(args: SpaceArgs),
    DelegReturn(stateid: Stateid),
    DestroyClientid(client_id: u64),
    DestroySession(session: SessionId),
    /// [`ExchangeIdResult`].
    ExchangeId(args: ExchangeIdArgs<'a>),
    FreeStateid(stateid: Stateid),
    /// [`Attributes`].
    Getattr(wanted: Bitmap),
    /// [`DeviceInfoResult`]. After `TooSmall`, the size that is needed.
    GetDeviceInfo(args: DeviceInfoArgs),
    /// The handle.
    GetFh,
    /// The value.
    GetXattr(name: &'a [u8]),
    /// The file's size as an `Option<u64>`, if it has changed.
    LayoutCommit(args: LayoutCommitArgs<'a>),
    /// [`LayoutGetResult`]. After `LayoutTryLater`, whether the server will signal.
    LayoutGet(args: LayoutGetArgs),
    /// An `Option<`[`Stateid`]`>`, for what is left of the layout.
    LayoutReturn(args: LayoutReturnArgs<'a>),
    /// [`ChangeInfo`].
    Link(name: &'a [u8]),
    /// [`ListXattrsResult`].
    ListXattrs(args: ListXattrsArgs),
    /// [`Stateid`].
    Lock(args: LockArgs<'a>),
    LockTest(args: LockTestArgs<'a>),
    Lookup(name: &'a [u8]),
    LookupParent,
    Nverify(attributes: Fattr<'a>),
    /// [`OpenResult`].
    Open(args: OpenArgs<'a>),
    /// [`Stateid`].
    OpenDowngrade(args: DowngradeArgs),
    PutFh(handle: &'a [u8]),
    PutPubFh,
    PutRootFh,
    /// [`ReadResult`].
    Read(args: ReadArgs),
    /// A [`Verifier`], then `Option<`[`Entry`]`>` until one is `None`, then whether that is all.
    Readdir(args: ReaddirArgs),
    /// The target.
    Readlink,
    /// [`ReadPlusResult`].
    ReadPlus(args: ReadArgs),
    ReclaimComplete(one_file_system: bool),
    /// [`ChangeInfo`].
    Remove(name: &'a [u8]),
    /// [`ChangeInfo`].
    RemoveXattr(name: &'a [u8]),
    /// [`RenameResult`].
    Rename(args: RenameArgs<'a>),
    RestoreFh,
    SaveFh,
    /// A counted array of security flavors.
    Secinfo(name: &'a [u8]),
    /// A counted array of security flavors.
    SecinfoNoName(style: SecinfoStyle),
    /// [`SeekResult`].
    Seek(args: SeekArgs),
    /// [`SequenceResult`].
    Sequence(args: SequenceArgs),
    /// The [`Bitmap`] of what was set, which follows a failure too.
    Setattr(args: SetattrArgs<'a>),
    /// [`ChangeInfo`].
    SetXattr(args: SetXattrArgs<'a>),
    /// A [`List`] of [`Status`].
    TestStateid(stateids: List<'a, Stateid>),
    /// [`Stateid`].
    Unlock(args: UnlockArgs),
    Verify(attributes: Fattr<'a>),
    /// [`WriteResult`].
    Write(args: WriteArgs),
}

impl<'a> Decode<'a> for Operation<'a> {
    #[inline]
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        Self::decode_arguments(Op::from_wire(decoder.u32()?).unwrap_or(Op::Illegal), decoder)
    }
}

/// Where the data of the first WRITE lies in a COMPOUND's arguments, of which `prefix` is the
/// start. The range excludes padding and may end past `prefix`. `None` if `prefix` shows no WRITE.
#[inline]
pub fn write_data(prefix: &[u8]) -> Option<std::ops::Range<usize>> {
    let mut decoder = Decoder::new(prefix);
    for _ in 0..decoder.get::<CompoundCall>().ok()?.operations {
        match decoder.get().ok()? {
            Operation::Write(args) => return following(&decoder, args.length),
            Operation::Other(_) => break,
            _ => {}
        }
    }
    None
}

/// Where the data of a READ lies in a COMPOUND's results, of which `prefix` is the start. The
/// range excludes padding and may end past `prefix`. `None` unless `prefix` shows a successful
/// READ after nothing but SEQUENCE, GETATTR, GETFH and operations that set the current handle.
#[inline]
pub fn read_data(prefix: &[u8]) -> Option<std::ops::Range<usize>> {
    let mut decoder = Decoder::new(prefix);
    for _ in 0..decoder.get::<CompoundReply>().ok()?.results {
        let ResultHead { op, status: Status::Ok } = decoder.get().ok()? else { break };
        match op {
            Op::Read => {
                let result: ReadResult = decoder.get().ok()?;
                return following(&decoder, result.length);
            }
            Op::Sequence => decoder.get::<SequenceResult>().map(drop).ok()?,
            Op::Getattr => decoder.get::<Fattr>().map(drop).ok()?,
            Op::Open => decoder.get::<OpenResult>().map(drop).ok()?,
            Op::GetFh => decoder.get::<&[u8]>().map(drop).ok()?,
            Op::PutFh | Op::PutRootFh | Op::Lookup => {}
            _ => break,
        }
    }
    None
}

#[inline]
fn following(decoder: &Decoder<'_>, length: u32) -> Option<std::ops::Range<usize>> {
    Some(decoder.position()..decoder.position().checked_add(length as usize)?)
}
