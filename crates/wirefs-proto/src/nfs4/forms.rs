//! The XDR forms that only NFSv4 needs: unions and counted arrays.

use std::marker::PhantomData;

use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

/// Declares a discriminated union (RFC 4506 §4.15) whose arms hold their fields in order.
macro_rules! xdr_union {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident $(<$life:lifetime>)? {
            $(
                $(#[$arm_meta:meta])*
                $arm:ident $({ $($field:ident: $kind:ty),* })? = $value:literal
            ),* $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name $(<$life>)? {
            $($(#[$arm_meta])* $arm $({ $($field: $kind),* })?),*
        }

        impl $(<$life>)? $crate::xdr::Encode for $name $(<$life>)? {
            fn encode(&self, encoder: &mut $crate::xdr::Encoder<'_>) {
                match self {
                    $(Self::$arm $({ $($field),* })? => encoder.u32($value)$($(.put($field))*)?),*
                };
            }
        }

        impl<'bytes $(: $life, $life)?> $crate::xdr::Decode<'bytes> for $name $(<$life>)?
        where
            $($life: 'bytes)?
        {
            fn decode(decoder: &mut $crate::xdr::Decoder<'bytes>) -> $crate::xdr::Result<Self> {
                match decoder.u32()? {
                    $($value => Ok(Self::$arm $({ $($field: decoder.get()?),* })?),)*
                    _ => Err($crate::xdr::Error::BadValue),
                }
            }
        }
    )*};
}

/// A counted array (RFC 4506 §4.13) that stays encoded, so that decoding it allocates nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct List<'a, T> {
    count: u32,
    bytes: &'a [u8],
    item: PhantomData<T>,
}

impl<'a, T> List<'a, T> {
    pub const EMPTY: Self = Self::from_encoded(0, &[]);

    /// `bytes` are `count` items, encoded.
    pub const fn from_encoded(count: u32, bytes: &'a [u8]) -> Self {
        Self { count, bytes, item: PhantomData }
    }

    /// Encodes `items` into `storage`, replacing what it held.
    pub fn new(storage: &'a mut Vec<u8>, items: &[T]) -> Self
    where
        T: Encode,
    {
        storage.clear();
        let mut encoder = Encoder::new(storage);
        for item in items {
            encoder.put(item);
        }
        Self::from_encoded(items.len() as u32, storage)
    }

    pub fn len(&self) -> usize {
        self.count as usize
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = T> + use<'a, T>
    where
        T: Decode<'a>,
    {
        let mut decoder = Decoder::new(self.bytes);
        (0..self.count).map_while(move |_| decoder.get().ok())
    }
}

impl<T> Encode for List<'_, T> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.u32(self.count).bytes(self.bytes);
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for List<'a, T> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        let count = decoder.count(decoder.rest().len() / 4)?;
        let start = decoder.rest();
        for _ in 0..count {
            decoder.get::<T>()?;
        }
        Ok(Self::from_encoded(count as u32, &start[..start.len() - decoder.rest().len()]))
    }
}
