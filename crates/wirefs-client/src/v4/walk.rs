//! Looking up several names in one COMPOUND, and asking where a referral leads.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use wirefs_proto::nfs4::{Bitmap, Fattr, List, Op, Operation, ReadArgs, ReadResult, Stateid};
use wirefs_proto::xdr::Decoder;
use wirefs_sys::buffer::Buffer;

use super::Nfs4;
use super::attributes::{METADATA, metadata};
use super::compound::Reader;
use crate::error::decode;
use crate::protocol::{Filled, Location, Named, Place};
use crate::rpc::Call;
use crate::{Error, Result};

/// SEQUENCE, PUTFH, GETFH, GETATTR and READ.
const OPERATIONS_AROUND_A_WALK: u32 = 5;
const FS_LOCATIONS: Bitmap = Bitmap::of(&[24]);
const LOCATIONS_BYTES: usize = 16 << 10;
/// How many of a referral's servers are tried.
const MAX_LOCATIONS: usize = 8;

fn walk<'a>(dir: &'a [u8], names: &[&'a [u8]]) -> Vec<Operation<'a>> {
    let mut operations = Vec::with_capacity(names.len() + OPERATIONS_AROUND_A_WALK as usize);
    operations.push(Operation::PutFh(dir));
    operations.extend(names.iter().map(|&name| match name {
        b".." => Operation::LookupParent,
        name => Operation::Lookup(name),
    }));
    operations.extend([Operation::GetFh, Operation::Getattr(METADATA)]);
    operations
}

fn named(reader: &mut Reader<'_>) -> Result<Named> {
    let handle = reader.next::<&[u8]>(Op::GetFh)?.into();
    let metadata = metadata(&reader.next(Op::Getattr)?).ok_or_else(Error::malformed)?;
    Ok(Named { handle, metadata })
}

impl Nfs4 {
    /// The most names in one walk.
    pub fn longest_walk(&self) -> usize {
        self.session.load().max_operations().saturating_sub(OPERATIONS_AROUND_A_WALK).max(1) as _
    }

    pub async fn lookup(self: &Arc<Self>, place: Place<'_>) -> Result<Named> {
        self.walk(place.dir, &[place.name]).await
    }

    /// Fails at a symbolic link that is not the last of `names`.
    pub async fn walk(self: &Arc<Self>, dir: &[u8], names: &[&[u8]]) -> Result<Named> {
        named(&mut self.run(&walk(dir, names)).await?.reader())
    }

    /// The anonymous stateid needs no OPEN, and no CLOSE (RFC 8881 §8.2.3).
    pub async fn walk_and_read(
        self: &Arc<Self>,
        dir: &[u8],
        names: &[&[u8]],
        offset: u64,
        sink: Buffer,
    ) -> Result<(Named, Filled)> {
        let (mut operations, count) = (walk(dir, names), sink.len() as u32);
        operations.push(Operation::Read(ReadArgs { stateid: Stateid::ANONYMOUS, offset, count }));
        let mut call = Call::receiving(sink);
        let results = self.run_with(&operations, &mut call).await?;
        let mut reader = results.reader();
        let named = named(&mut reader)?;
        let ReadResult { eof, length } = reader.next(Op::Read)?;
        Ok((named, Filled { data: call.received(length)?, eof }))
    }

    /// Where the absent file system at `place` is (RFC 8881 §11.16).
    pub async fn locations(self: &Arc<Self>, place: Place<'_>) -> Result<Vec<Location>> {
        let (lookup, ask) = (Operation::Lookup(place.name), Operation::Getattr(FS_LOCATIONS));
        let mut call = Call::expecting(LOCATIONS_BYTES);
        let results = self.run_with(&[Operation::PutFh(place.dir), lookup, ask], &mut call).await?;
        match results.get(Op::Getattr)? {
            Fattr { mask: FS_LOCATIONS, values } => parse_locations(values),
            _ => Ok(Vec::new()),
        }
    }
}

fn parse_locations(values: &[u8]) -> Result<Vec<Location>> {
    let (mut decoder, mut locations) = (Decoder::new(values), Vec::new());
    let _path_here: List<&[u8]> = decode(&mut decoder)?;
    for _ in 0..decode::<u32>(&mut decoder)? {
        let servers: List<&[u8]> = decode(&mut decoder)?;
        let names: List<&[u8]> = decode(&mut decoder)?;
        let mut path = PathBuf::from("/");
        path.extend(names.iter().map(OsStr::from_bytes));
        for server in servers.iter().take(MAX_LOCATIONS - locations.len()) {
            let server = str::from_utf8(server).ok().filter(|it| !it.contains(char::is_control));
            let (host, port) = host_and_port(server.ok_or_else(Error::malformed)?);
            locations.push(Location {
                host: host.trim_matches(['[', ']']).into(),
                port,
                path: path.clone(),
            });
        }
    }
    Ok(locations)
}

/// An address may end in a port, as two more numbers (RFC 5665 §5.2.3.3).
fn host_and_port(server: &str) -> (&str, Option<u16>) {
    let with_port = || {
        let (rest, low) = server.rsplit_once('.')?;
        let (host, high) = rest.rsplit_once('.')?;
        host.parse::<IpAddr>().ok()?;
        Some((host, Some(u16::from_be_bytes([high.parse().ok()?, low.parse().ok()?]))))
    };
    with_port().unwrap_or((server, None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_ends_in_a_port() {
        assert_eq!(host_and_port("192.0.2.1.8.2"), ("192.0.2.1", Some(2050)));
        assert_eq!(host_and_port("2001:db8::1.0.80"), ("2001:db8::1", Some(80)));
        for plain in ["192.0.2.1", "2001:db8::1", "nfs.example.1.2", ""] {
            assert_eq!(host_and_port(plain), (plain, None));
        }
    }
}
