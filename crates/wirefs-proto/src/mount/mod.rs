//! MOUNT version 3 (RFC 1813 Appendix I), and the [`rpcbind`] calls that find it.

pub mod rpcbind;

use crate::nfs3::Handle;
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

pub const PROGRAM: u32 = 100_005;
pub const VERSION: u32 = 3;
pub const MAX_PATH_BYTES: usize = 1024;
const MAX_FLAVORS: usize = 64;

crate::xdr_enum! {
    /// Each variant gives its arguments, then its result.
    pub enum Procedure {
        /// Nothing, and nothing.
        Null = 0,
        /// `DirPath`, `MountResult`.
        Mount = 1,
        /// Nothing, `List<Mounted>`.
        Dump = 2,
        /// `DirPath`, nothing.
        Unmount = 3,
        /// Nothing, and nothing.
        UnmountAll = 4,
        /// Nothing, `List<Export>`.
        Export = 5,
    }

    /// RFC 1813 §5.1.5.
    pub enum Status {
        Ok = 0,
        Perm = 1,
        NoEnt = 2,
        Io = 5,
        Access = 13,
        NotDir = 20,
        Inval = 22,
        NameTooLong = 63,
        NotSupp = 10004,
        ServerFault = 10006,
    }
}

crate::xdr_struct! {
    pub struct Mounted<'a> {
        pub host: &'a [u8],
        pub path: DirPath<'a>,
    }
}

/// A path on the server, of at most [`MAX_PATH_BYTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirPath<'a>(pub &'a [u8]);

impl Encode for DirPath<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.opaque(self.0);
    }
}

impl<'a> Decode<'a> for DirPath<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        decoder.opaque(MAX_PATH_BYTES).map(Self)
    }
}

/// The error is never [`Status::Ok`].
pub type MountResult<'a> = Result<MountOk<'a>, Status>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountOk<'a> {
    pub root: Handle<'a>,
    pub flavors: Vec<u32>,
}

impl Encode for MountResult<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        match self {
            Ok(MountOk { root, flavors }) => {
                encoder.put(&Status::Ok).put(root).u32(flavors.len() as u32);
                flavors.iter().for_each(|flavor| flavor.encode(encoder));
            }
            Err(status) => status.encode(encoder),
        }
    }
}

impl<'a> Decode<'a> for MountResult<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        let status = decoder.get()?;
        if status != Status::Ok {
            return Ok(Err(status));
        }
        let root = decoder.get()?;
        let flavors = (0..decoder.count(MAX_FLAVORS)?).map(|_| decoder.u32());
        Ok(Ok(MountOk { root, flavors: flavors.collect::<xdr::Result<_>>()? }))
    }
}

/// A linked list (RFC 4506 §4.19), as long as the message that holds it allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T>(pub Vec<T>);

impl<T: Encode> Encode for List<T> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        for item in &self.0 {
            encoder.bool(true).put(item);
        }
        encoder.bool(false);
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for List<T> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        std::iter::from_fn(|| decoder.get().transpose()).collect::<xdr::Result<_>>().map(Self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export<'a> {
    pub path: DirPath<'a>,
    /// The clients that may mount it.
    pub groups: List<&'a [u8]>,
}

impl Encode for Export<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.put(&self.path).put(&self.groups);
    }
}

impl<'a> Decode<'a> for Export<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        Ok(Self { path: decoder.get()?, groups: decoder.get()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nfs3::tests::{encoded, survives, words};

    crate::nfs3::tests::codec_properties! {
        DirPath, MountResult, List<Mounted>, List<Export>, rpcbind::Mapping, rpcbind::Binding
    }

    #[test]
    fn an_export_list_nests_its_groups() {
        let exports = List(vec![Export { path: DirPath(b"/srv"), groups: List(vec![b"*"]) }]);
        assert_eq!(encoded(&exports), words(&[1, 4, 0x2f73_7276, 1, 1, 0x2a00_0000, 0, 0]));
    }

    #[test]
    fn a_mount_gives_a_handle_and_flavors() {
        let mounted: MountResult = Ok(MountOk { root: Handle(&[0, 0, 0, 9]), flavors: vec![1] });
        assert_eq!(encoded(&mounted), words(&[0, 4, 9, 1, 1]));
    }
}
