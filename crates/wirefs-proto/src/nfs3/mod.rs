//! NFS version 3 (RFC 1813). Each [`Procedure`] names its arguments and its result.
//!
//! Bulk data and directory entries are not fields. [`WriteArgs`] and [`ReadOk`] end at the data's
//! length word, and [`ReaddirOk`] ends where its [`Listed`] items begin.

mod attributes;
mod codes;
mod data;
mod file_system;
mod names;
#[cfg(test)]
pub(crate) mod tests;

pub use attributes::*;
pub use codes::*;
pub use data::*;
pub use file_system::*;
pub use names::*;

use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

pub const VERSION: u32 = 3;
pub const MAX_HANDLE_BYTES: usize = 64;

/// A cookie, create or write verifier.
pub type Verifier = [u8; 8];

/// A file handle, of at most [`MAX_HANDLE_BYTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle<'a>(pub &'a [u8]);

impl Encode for Handle<'_> {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.opaque(self.0);
    }
}

impl<'a> Decode<'a> for Handle<'a> {
    #[inline]
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        decoder.opaque(MAX_HANDLE_BYTES).map(Self)
    }
}

/// A procedure's result: `T`, or a status with the details `F`.
pub type Outcome<T, F> = Result<T, Failure<F>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure<F> {
    /// Never [`Status::Ok`].
    pub status: Status,
    pub details: F,
}

/// A failure that reports no attributes, which RFC 1813 always allows.
impl<F: Default> From<Status> for Failure<F> {
    fn from(status: Status) -> Self {
        Self { status, details: F::default() }
    }
}

impl<T: Encode, F: Encode> Encode for Outcome<T, F> {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        match self {
            Ok(success) => encoder.put(&Status::Ok).put(success),
            Err(failure) => encoder.put(&failure.status).put(&failure.details),
        };
    }
}

impl<'a, T: Decode<'a>, F: Decode<'a>> Decode<'a> for Outcome<T, F> {
    #[inline]
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        Ok(match decoder.get()? {
            Status::Ok => Ok(decoder.get()?),
            status => Err(Failure { status, details: decoder.get()? }),
        })
    }
}
