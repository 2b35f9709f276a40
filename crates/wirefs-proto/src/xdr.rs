//! XDR (RFC 4506): a decoder that borrows and cannot panic, and an encoder that appends.

/// Why bytes could not be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the message ends too early")]
    Truncated,
    #[error("a field is longer than its limit")]
    TooLong,
    #[error("a field has a value that the protocol does not define")]
    BadValue,
}

pub type Result<T> = std::result::Result<T, Error>;

/// The zero bytes that follow `length` bytes of opaque data (RFC 4506 §4.10).
#[inline]
pub const fn padding(length: usize) -> usize {
    length.wrapping_neg() % 4
}

pub trait Encode {
    fn encode(&self, encoder: &mut Encoder<'_>);
}

pub trait Decode<'a>: Sized {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self>;
}

#[derive(Clone, Debug)]
pub struct Decoder<'a> {
    rest: &'a [u8],
    length: usize,
}

impl<'a> Decoder<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, length: bytes.len() }
    }

    /// How many bytes have been decoded.
    #[inline]
    pub fn position(&self) -> usize {
        self.length - self.rest.len()
    }

    /// The bytes not yet decoded.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub fn get<T: Decode<'a>>(&mut self) -> Result<T> {
        T::decode(self)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_be_bytes)
    }

    #[inline]
    pub fn i64(&mut self) -> Result<i64> {
        self.fixed().map(i64::from_be_bytes)
    }

    #[inline]
    pub fn bool(&mut self) -> Result<bool> {
        match self.u32()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Error::BadValue),
        }
    }

    /// Fixed-length opaque data whose length is a multiple of four.
    #[inline]
    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        const { assert!(padding(N) == 0) };
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Error::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    /// The next `length` bytes; their padding is skipped.
    #[inline]
    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        let (bytes, rest) = self.rest.split_at_checked(length).ok_or(Error::Truncated)?;
        self.rest = rest.get(padding(length)..).ok_or(Error::Truncated)?;
        Ok(bytes)
    }

    /// The length of an array or of opaque data, which may not exceed `limit`.
    #[inline]
    pub fn count(&mut self, limit: usize) -> Result<usize> {
        let count = self.u32()? as usize;
        if count > limit { Err(Error::TooLong) } else { Ok(count) }
    }

    /// Variable-length opaque data or a string, of at most `limit` bytes.
    #[inline]
    pub fn opaque(&mut self, limit: usize) -> Result<&'a [u8]> {
        let length = self.count(limit)?;
        self.bytes(length)
    }
}

#[derive(Debug)]
pub struct Encoder<'a> {
    bytes: &'a mut Vec<u8>,
}

impl<'a> Encoder<'a> {
    /// Appends to what `bytes` already holds.
    #[inline]
    pub fn new(bytes: &'a mut Vec<u8>) -> Self {
        Self { bytes }
    }

    /// Where the next byte will go.
    #[inline]
    pub fn position(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn put<T: Encode + ?Sized>(&mut self, value: &T) -> &mut Self {
        value.encode(self);
        self
    }

    #[inline]
    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.fixed(&value.to_be_bytes())
    }

    #[inline]
    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.fixed(&value.to_be_bytes())
    }

    #[inline]
    pub fn i64(&mut self, value: i64) -> &mut Self {
        self.fixed(&value.to_be_bytes())
    }

    #[inline]
    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    /// Fixed-length opaque data whose length is a multiple of four.
    #[inline]
    pub fn fixed<const N: usize>(&mut self, bytes: &[u8; N]) -> &mut Self {
        const { assert!(padding(N) == 0) };
        // Unlike a slice, an array is stored in place, with no call of `memcpy`.
        self.bytes.extend(*bytes);
        self
    }

    /// Fixed-length opaque data, with its padding.
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        if padding(bytes.len()) > 0 {
            self.bytes.extend_from_slice(&[0; 3][..padding(bytes.len())]);
        }
        self
    }

    /// Variable-length opaque data or a string.
    #[inline]
    pub fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32).bytes(bytes)
    }

    /// Leaves room for a word that is known only later, and returns its position for `patch`.
    #[inline]
    pub fn reserve(&mut self) -> usize {
        self.u32(0).position() - 4
    }

    /// Overwrites the word at `position`, which must have been encoded already.
    #[inline]
    pub fn patch(&mut self, position: usize, value: u32) {
        self.bytes[position..position + 4].copy_from_slice(&value.to_be_bytes());
    }

    /// Takes back everything from `position` on.
    #[inline]
    pub fn truncate(&mut self, position: usize) {
        self.bytes.truncate(position);
    }
}

macro_rules! scalars {
    ($($name:ident),*) => {$(
        impl Encode for $name {
            #[inline]
            fn encode(&self, encoder: &mut Encoder<'_>) {
                encoder.$name(*self);
            }
        }

        impl Decode<'_> for $name {
            #[inline]
            fn decode(decoder: &mut Decoder<'_>) -> Result<Self> {
                decoder.$name()
            }
        }
    )*};
}
scalars!(u32, u64, i64, bool);

impl Encode for () {
    fn encode(&self, _: &mut Encoder<'_>) {}
}

impl Decode<'_> for () {
    fn decode(_: &mut Decoder<'_>) -> Result<Self> {
        Ok(())
    }
}

impl<const N: usize> Encode for [u8; N] {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.fixed(self);
    }
}

impl<const N: usize> Decode<'_> for [u8; N] {
    #[inline]
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self> {
        decoder.fixed()
    }
}

/// Variable-length opaque data, limited only by the message that holds it.
impl Encode for &[u8] {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.opaque(self);
    }
}

impl<'a> Decode<'a> for &'a [u8] {
    #[inline]
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self> {
        decoder.opaque(usize::MAX)
    }
}

/// Optional data (RFC 4506 §4.19).
impl<T: Encode> Encode for Option<T> {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.bool(self.is_some());
        if let Some(value) = self {
            value.encode(encoder);
        }
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    #[inline]
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self> {
        decoder.bool()?.then(|| decoder.get()).transpose()
    }
}

/// Declares a struct whose XDR form is its fields in order (RFC 4506 §4.14).
/// It may borrow from the message through one lifetime.
#[macro_export]
macro_rules! xdr_struct {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident $(<$life:lifetime>)? {
            $($(#[$field_meta:meta])* pub $field:ident: $kind:ty),* $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name $(<$life>)? {
            $($(#[$field_meta])* pub $field: $kind),*
        }

        impl $(<$life>)? $crate::xdr::Encode for $name $(<$life>)? {
            #[inline]
            fn encode(&self, encoder: &mut $crate::xdr::Encoder<'_>) {
                $(encoder.put(&self.$field);)*
            }
        }

        $crate::xdr_struct!(@decode $name $($life)? { $($field)* });
    )*};
    (@decode $name:ident $life:lifetime { $($field:ident)* }) => {
        impl<$life> $crate::xdr::Decode<$life> for $name<$life> {
            #[inline]
            fn decode(decoder: &mut $crate::xdr::Decoder<$life>) -> $crate::xdr::Result<Self> {
                Ok(Self { $($field: decoder.get()?),* })
            }
        }
    };
    (@decode $name:ident { $($field:ident)* }) => {
        impl $crate::xdr::Decode<'_> for $name {
            #[inline]
            fn decode(decoder: &mut $crate::xdr::Decoder<'_>) -> $crate::xdr::Result<Self> {
                Ok(Self { $($field: decoder.get()?),* })
            }
        }
    };
}

/// Declares an XDR enumeration (RFC 4506 §4.3), with `from_wire` to look a number up.
#[macro_export]
macro_rules! xdr_enum {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $value:literal),* $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        pub enum $name {
            $($(#[$variant_meta])* $variant = $value),*
        }

        impl $name {
            #[inline]
            pub const fn from_wire(value: u32) -> Option<Self> {
                match value {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl $crate::xdr::Encode for $name {
            #[inline]
            fn encode(&self, encoder: &mut $crate::xdr::Encoder<'_>) {
                encoder.u32(*self as u32);
            }
        }

        impl $crate::xdr::Decode<'_> for $name {
            #[inline]
            fn decode(decoder: &mut $crate::xdr::Decoder<'_>) -> $crate::xdr::Result<Self> {
                Self::from_wire(decoder.u32()?).ok_or($crate::xdr::Error::BadValue)
            }
        }
    )*};
}

#[cfg(test)]
mod tests {
    use super::*;

    xdr_enum! {
        pub enum Kind { Text = 0, Data = 1, Exec = 2 }
    }

    xdr_struct! {
        pub struct File<'a> {
            pub name: &'a [u8],
            pub kind: Kind,
            pub size: Option<u64>,
        }
    }

    const FILE: File<'_> = File { name: b"hello", kind: Kind::Exec, size: Some(258) };
    const WIRE: &[u8] = b"\0\0\0\x05hello\0\0\0\0\0\0\x02\0\0\0\x01\0\0\0\0\0\0\x01\x02";

    #[test]
    fn fields_are_big_endian_and_padded() {
        let mut bytes = Vec::new();
        Encoder::new(&mut bytes).put(&FILE);
        assert_eq!(bytes, WIRE);
        assert_eq!(Decoder::new(WIRE).get(), Ok(FILE));
    }

    #[test]
    fn every_truncation_is_an_error() {
        for length in 0..WIRE.len() {
            assert_eq!(Decoder::new(&WIRE[..length]).get::<File>(), Err(Error::Truncated));
        }
    }

    #[test]
    fn limits_and_undefined_values_are_errors() {
        assert_eq!(Decoder::new(WIRE).opaque(4), Err(Error::TooLong));
        assert_eq!(Decoder::new(WIRE).bool(), Err(Error::BadValue));
        assert_eq!(Decoder::new(WIRE).get::<Kind>(), Err(Error::BadValue));
        assert_eq!(Decoder::new(&[0xff; 8]).get::<&[u8]>(), Err(Error::Truncated));
    }
}
