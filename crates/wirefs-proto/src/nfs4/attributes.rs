//! Attribute bitmaps and values (RFC 8881 §5).

use std::io::Write;

use super::{Ace, List, Status, Threshold};
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};
use crate::{xdr_enum, xdr_struct};

/// A `bitmap4`: a set of attribute or operation numbers. Numbers past 127, which no minor version
/// defines, decode as 127.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bitmap(pub u128);

impl Bitmap {
    pub const EMPTY: Self = Self(0);

    pub const fn of(numbers: &[u32]) -> Self {
        match numbers {
            [] => Self::EMPTY,
            [first, rest @ ..] => Self::of(rest).with(*first),
        }
    }

    #[inline]
    pub const fn with(self, number: u32) -> Self {
        Self(self.0 | 1 << number)
    }

    #[inline]
    pub const fn has(self, number: u32) -> bool {
        self.0 >> number & 1 == 1
    }

    #[inline]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub const fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[inline]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[inline]
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl Encode for Bitmap {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        let words = (u128::BITS - self.0.leading_zeros()).div_ceil(32);
        encoder.u32(words);
        for word in 0..words {
            encoder.u32((self.0 >> (32 * word)) as u32);
        }
    }
}

impl Decode<'_> for Bitmap {
    #[inline]
    fn decode(decoder: &mut Decoder<'_>) -> xdr::Result<Self> {
        let mut bits = 0;
        for index in 0..decoder.u32()? {
            let word = u128::from(decoder.u32()?);
            bits |= if index < 4 { word << (32 * index) } else { word.min(1) << 127 };
        }
        Ok(Self(bits))
    }
}

xdr_enum! {
    pub enum FileType {
        Regular = 1,
        Directory = 2,
        BlockDevice = 3,
        CharacterDevice = 4,
        Symlink = 5,
        Socket = 6,
        Fifo = 7,
        AttributeDirectory = 8,
        NamedAttribute = 9,
    }

    /// How the change attribute moves (RFC 7862 §12.2.3).
    pub enum ChangeType {
        Monotonic = 0,
        VersionCounter = 1,
        VersionCounterWithoutPnfs = 2,
        TimeMetadata = 3,
        Undefined = 4,
    }
}

xdr_struct! {
    pub struct Time {
        pub seconds: i64,
        pub nanoseconds: u32,
    }

    pub struct Fsid {
        pub major: u64,
        pub minor: u64,
    }

    pub struct Device {
        pub major: u32,
        pub minor: u32,
    }

    /// A `fattr4` whose values are still encoded.
    pub struct Fattr<'a> {
        pub mask: Bitmap,
        pub values: &'a [u8],
    }
}

xdr_union! {
    pub enum SetTime {
        Server = 0,
        Client { time: Time } = 1,
    }
}

/// An owner or a group. With AUTH_SYS it is a number in decimal (RFC 8881 §5.9).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Who<'a> {
    Id(u32),
    Name(&'a [u8]),
}

impl Encode for Who<'_> {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        match *self {
            Self::Name(name) => encoder.opaque(name),
            Self::Id(id) => {
                let mut digits = [0; 10];
                let mut unused = &mut digits[..];
                write!(unused, "{id}").expect("a u32 has at most ten digits");
                let length = 10 - unused.len();
                encoder.opaque(&digits[..length])
            }
        };
    }
}

impl<'a> Decode<'a> for Who<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        let name: &[u8] = decoder.get()?;
        let digits = str::from_utf8(name).ok().filter(|text| !text.starts_with('+'));
        Ok(digits.and_then(|text| text.parse().ok()).map_or(Self::Name(name), Self::Id))
    }
}

macro_rules! attributes {
    ($($constant:ident = $number:literal, $field:ident: $kind:ty;)*) => {
        /// The numbers of the attributes that [`Attributes`] can hold.
        pub mod attr {
            $(pub const $constant: u32 = $number;)*
        }

        /// The values of a `fattr4`.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Attributes<'a> {
            $(pub $field: Option<$kind>),*
        }

        impl<'a> Attributes<'a> {
            /// Every attribute that has a field here.
            pub const KNOWN: Bitmap = Bitmap::of(&[$($number),*]);

            /// The attributes that have a value.
            #[inline]
            pub fn mask(&self) -> Bitmap {
                Bitmap(0 $(| u128::from(self.$field.is_some()) << $number)*)
            }

            /// Encodes the values of those of `wanted` that have one, with no mask or length.
            #[inline]
            pub fn encode_values(&self, wanted: Bitmap, encoder: &mut Encoder<'_>) {
                $(if let Some(value) = &self.$field && wanted.has($number) {
                    encoder.put(value);
                })*
            }

            fn decode_values(mask: Bitmap, decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
                Ok(Self { $($field: mask.has($number).then(|| decoder.get()).transpose()?),* })
            }
        }
    };
}

// In the order of their numbers, which is their order on the wire.
attributes! {
    SUPPORTED_ATTRS = 0, supported_attrs: Bitmap;
    TYPE = 1, file_type: FileType;
    FH_EXPIRE_TYPE = 2, fh_expire_type: u32;
    CHANGE = 3, change: u64;
    SIZE = 4, size: u64;
    LINK_SUPPORT = 5, link_support: bool;
    SYMLINK_SUPPORT = 6, symlink_support: bool;
    NAMED_ATTR = 7, named_attr: bool;
    FSID = 8, fsid: Fsid;
    UNIQUE_HANDLES = 9, unique_handles: bool;
    LEASE_TIME = 10, lease_time: u32;
    RDATTR_ERROR = 11, rdattr_error: Status;
    ACL = 12, acl: List<'a, Ace<'a>>;
    ACLSUPPORT = 13, aclsupport: u32;
    CANSETTIME = 15, cansettime: bool;
    CASE_INSENSITIVE = 16, case_insensitive: bool;
    CASE_PRESERVING = 17, case_preserving: bool;
    CHOWN_RESTRICTED = 18, chown_restricted: bool;
    FILEHANDLE = 19, filehandle: &'a [u8];
    FILEID = 20, fileid: u64;
    FILES_AVAIL = 21, files_avail: u64;
    FILES_FREE = 22, files_free: u64;
    FILES_TOTAL = 23, files_total: u64;
    HOMOGENEOUS = 26, homogeneous: bool;
    MAXFILESIZE = 27, maxfilesize: u64;
    MAXLINK = 28, maxlink: u32;
    MAXNAME = 29, maxname: u32;
    MAXREAD = 30, maxread: u64;
    MAXWRITE = 31, maxwrite: u64;
    MODE = 33, mode: u32;
    NO_TRUNC = 34, no_trunc: bool;
    NUMLINKS = 35, numlinks: u32;
    OWNER = 36, owner: Who<'a>;
    OWNER_GROUP = 37, owner_group: Who<'a>;
    RAWDEV = 41, rawdev: Device;
    SPACE_AVAIL = 42, space_avail: u64;
    SPACE_FREE = 43, space_free: u64;
    SPACE_TOTAL = 44, space_total: u64;
    SPACE_USED = 45, space_used: u64;
    TIME_ACCESS = 47, time_access: Time;
    TIME_ACCESS_SET = 48, time_access_set: SetTime;
    TIME_CREATE = 50, time_create: Time;
    TIME_DELTA = 51, time_delta: Time;
    TIME_METADATA = 52, time_metadata: Time;
    TIME_MODIFY = 53, time_modify: Time;
    TIME_MODIFY_SET = 54, time_modify_set: SetTime;
    MOUNTED_ON_FILEID = 55, mounted_on_fileid: u64;
    FS_LAYOUT_TYPES = 62, fs_layout_types: List<'a, u32>;
    MDSTHRESHOLD = 68, mdsthreshold: List<'a, Threshold<'a>>;
    SUPPATTR_EXCLCREAT = 75, suppattr_exclcreat: Bitmap;
    CLONE_BLKSIZE = 77, clone_blksize: u32;
    CHANGE_ATTR_TYPE = 79, change_attr_type: ChangeType;
    MODE_UMASK = 81, mode_umask: ModeUmask;
    XATTR_SUPPORT = 82, xattr_support: bool;
    TIME_DELEG_ACCESS = 84, time_deleg_access: Time;
    TIME_DELEG_MODIFY = 85, time_deleg_modify: Time;
    OPEN_ARGUMENTS = 86, open_arguments: OpenArguments;
}

xdr_struct! {
    /// The values that a server takes for each argument of OPEN (RFC 9754 §3).
    pub struct OpenArguments {
        pub access: Bitmap,
        pub deny: Bitmap,
        pub wishes: Bitmap,
        pub claims: Bitmap,
        pub create_modes: Bitmap,
    }

    /// A new file's mode and its creator's umask, which an inherited ACL overrides (RFC 8275).
    pub struct ModeUmask {
        pub mode: u32,
        pub umask: u32,
    }
}

impl Attributes<'_> {
    /// Encodes a `fattr4` of those of `wanted` that have a value.
    #[inline]
    pub fn encode_only(&self, wanted: Bitmap, encoder: &mut Encoder<'_>) {
        let length_at = encoder.put(&self.mask().intersection(wanted)).reserve();
        self.encode_values(wanted, encoder);
        encoder.patch(length_at, (encoder.position() - length_at - 4) as u32);
    }
}

impl Encode for Attributes<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        self.encode_only(Self::KNOWN, encoder);
    }
}

impl<'a> Decode<'a> for Attributes<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        decoder.get::<Fattr>()?.parse()
    }
}

impl<'a> Fattr<'a> {
    pub const EMPTY: Self = Self { mask: Bitmap::EMPTY, values: &[] };

    /// Encodes `attributes` into `storage`, replacing what it held.
    pub fn new(storage: &'a mut Vec<u8>, attributes: &Attributes<'_>) -> Self {
        storage.clear();
        attributes.encode_values(Attributes::KNOWN, &mut Encoder::new(storage));
        Self { mask: attributes.mask(), values: storage }
    }

    /// Fails on an attribute outside [`Attributes::KNOWN`], since its length is unknown too.
    pub fn parse(&self) -> xdr::Result<Attributes<'a>> {
        if !self.mask.without(Attributes::KNOWN).is_empty() {
            return Err(xdr::Error::BadValue);
        }
        let mut decoder = Decoder::new(self.values);
        let attributes = Attributes::decode_values(self.mask, &mut decoder)?;
        if decoder.rest().is_empty() { Ok(attributes) } else { Err(xdr::Error::TooLong) }
    }
}
