//! Registration with the local rpcbind (RFC 1833), through which NFSv3 clients find our port.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use wirefs_proto::mount::rpcbind::{
    self, Binding, Procedure, tcp_netid, universal_address, universal_port,
};
use wirefs_proto::rpc::{CallHeader, Credential, NFS_PROGRAM, ReplyHeader};
use wirefs_proto::xdr::{Decode, Decoder, Encoder};
use wirefs_proto::{mount, nfs3};

use crate::config::Versions;

/// Only here does rpcbind know who calls, and so let an ordinary user own an entry.
const SOCKET: &str = "/run/rpcbind.sock";
const TIMEOUT: Duration = Duration::from_secs(2);
const REPLY_BYTES_LIMIT: usize = 1 << 20;
const LAST_FRAGMENT: u32 = 1 << 31;
const DUMP: u32 = 4;

#[derive(Debug, PartialEq)]
struct Entry {
    program: u32,
    version: u32,
    netid: &'static [u8],
    address: String,
}

impl Entry {
    fn binding(&self) -> Binding<'_> {
        let Self { program, version, netid, .. } = *self;
        Binding { program, version, netid, address: self.address.as_bytes(), owner: b"" }
    }
}

/// Our entries in rpcbind, which are removed when this is dropped.
pub(crate) struct Registration(Vec<Entry>);

/// Registers the TCP `listeners` if rpcbind runs and no other NFS server is registered there.
pub(crate) fn register(listeners: &[SocketAddr], versions: Versions) -> Registration {
    let mut registration = Registration(Vec::new());
    match connect() {
        Ok(mut stream) => {
            if let Err(error) =
                claim(&mut stream, entries(listeners, versions), &mut registration.0)
            {
                tracing::info!(
                    "not registered with rpcbind: {error}; NFSv3 mounts need port= and mountport="
                );
            }
        }
        Err(error) => tracing::debug!("no rpcbind at {SOCKET}: {error}"),
    }
    registration
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.0.is_empty()
            && let Err(error) = connect().and_then(|mut stream| release(&mut stream, &self.0))
        {
            tracing::warn!("cannot remove our entries from rpcbind: {error}");
        }
    }
}

fn connect() -> io::Result<UnixStream> {
    let stream = UnixStream::connect(SOCKET)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

/// One entry for each program and address family.
fn entries(listeners: &[SocketAddr], versions: Versions) -> Vec<Entry> {
    let programs = [
        (NFS_PROGRAM, nfs3::VERSION, versions.v3),
        (mount::PROGRAM, mount::VERSION, versions.v3),
        (NFS_PROGRAM, 4, versions.v4_1 || versions.v4_2),
    ];
    let both_families =
        listeners.iter().find(|address| address.is_ipv6() && address.ip().is_unspecified());
    let ipv4 = listeners.iter().copied().find(SocketAddr::is_ipv4);
    let ipv4 = ipv4.or(both_families.map(|address| (Ipv4Addr::UNSPECIFIED, address.port()).into()));
    let addresses = ipv4.into_iter().chain(listeners.iter().copied().find(SocketAddr::is_ipv6));
    let entries = addresses.flat_map(|address| {
        programs.into_iter().filter(|&(.., is_served)| is_served).map(
            move |(program, version, _)| Entry {
                program,
                version,
                netid: tcp_netid(address),
                address: universal_address(address),
            },
        )
    });
    entries.collect()
}

/// Takes all of `wanted` or none, so that NFS and MOUNT never lead to different servers.
fn claim(
    stream: &mut (impl Read + Write),
    wanted: Vec<Entry>,
    held: &mut Vec<Entry>,
) -> io::Result<()> {
    let dump = call(stream, DUMP, None)?;
    let mount::List::<Binding<'_>>(present) = results(&dump)?;
    let is_nfs = |binding: &&Binding<'_>| matches!(binding.program, NFS_PROGRAM | mount::PROGRAM);
    // An entry with our own address was left by a server that was killed: we hold that port now.
    let is_ours = |binding: &Binding<'_>| {
        wanted.iter().any(|entry| entry.address.as_bytes() == binding.address)
    };
    if let Some(other) = present.iter().filter(is_nfs).find(|binding| !is_ours(binding)) {
        let port = universal_port(other.address).unwrap_or(0);
        return Err(io::Error::other(format!("another NFS server is, on port {port}")));
    }
    for entry in wanted {
        let is_present =
            present.iter().any(|found| Binding { owner: b"", ..*found } == entry.binding());
        if !is_present && !results::<bool>(&call(stream, Procedure::Set as u32, Some(&entry))?)? {
            release(stream, &std::mem::take(held))?;
            return Err(io::Error::other(format!("it refused program {}", entry.program)));
        }
        held.push(entry);
    }
    Ok(())
}

/// Removes those of `entries` that still name us: UNSET itself does not look at the address.
fn release(stream: &mut (impl Read + Write), entries: &[Entry]) -> io::Result<()> {
    let dump = call(stream, DUMP, None)?;
    let mount::List::<Binding<'_>>(present) = results(&dump)?;
    for entry in entries {
        if present.iter().any(|found| Binding { owner: b"", ..*found } == entry.binding()) {
            call(stream, Procedure::Unset as u32, Some(entry))?;
        }
    }
    Ok(())
}

fn call(
    stream: &mut (impl Read + Write),
    procedure: u32,
    entry: Option<&Entry>,
) -> io::Result<Vec<u8>> {
    let (program, version) = (rpcbind::PROGRAM, rpcbind::VERSION);
    let mut record = Vec::new();
    let mut encoder = Encoder::new(&mut record);
    let mark_at = encoder.reserve();
    encoder.put(&CallHeader { xid: 1, program, version, procedure, credential: Credential::None });
    if let Some(entry) = entry {
        encoder.put(&entry.binding());
    }
    encoder.patch(mark_at, (encoder.position() - 4) as u32 | LAST_FRAGMENT);
    stream.write_all(&record)?;

    let (mut reply, mut mark) = (Vec::new(), [0; 4]);
    while u32::from_be_bytes(mark) & LAST_FRAGMENT == 0 {
        stream.read_exact(&mut mark)?;
        let (start, length) = (reply.len(), (u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize);
        if length == 0 || start + length > REPLY_BYTES_LIMIT {
            return Err(io::Error::other("its reply is malformed"));
        }
        reply.resize(start + length, 0);
        stream.read_exact(&mut reply[start..])?;
    }
    Ok(reply)
}

fn results<'a, T: Decode<'a>>(reply: &'a [u8]) -> io::Result<T> {
    let mut decoder = Decoder::new(reply);
    decoder.get::<ReplyHeader>().map_err(io::Error::other)?.outcome.map_err(io::Error::other)?;
    decoder.get().map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_for_both_families_is_registered_under_both() {
        let versions = Versions { v3: true, v4_1: false, v4_2: false };
        let found = entries(&["[::]:2049".parse().unwrap()], versions);
        let found: Vec<_> =
            found.iter().map(|entry| (entry.program, entry.netid, &*entry.address)).collect();
        let expected = [
            (NFS_PROGRAM, &b"tcp"[..], "0.0.0.0.8.1"),
            (mount::PROGRAM, b"tcp", "0.0.0.0.8.1"),
            (NFS_PROGRAM, b"tcp6", "::.8.1"),
            (mount::PROGRAM, b"tcp6", "::.8.1"),
        ];
        assert_eq!(found, expected);
    }
}
