//! Registration with the local rpcbind (RFC 1833), through which NFSv3 clients find our port.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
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
/// How often an rpcbind that is not running is looked for.
const RETRY_GAP: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
const REPLY_BYTES_LIMIT: usize = 1 << 20;
const LAST_FRAGMENT: u32 = 1 << 31;
const DUMP: u32 = 4;

#[derive(Clone, Debug, PartialEq)]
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

/// Keeps our entries in rpcbind, and removes them when it is dropped.
pub(crate) struct Registration(Option<(PipeWriter, JoinHandle<()>)>);

/// Registers the TCP `listeners` whenever rpcbind starts, unless another NFS server is registered.
pub(crate) fn register(listeners: &[SocketAddr], versions: Versions) -> Registration {
    Registration::start(SOCKET.into(), entries(listeners, versions))
}

impl Registration {
    fn start(socket: PathBuf, wanted: Vec<Entry>) -> Self {
        let mut registrar = Registrar { socket, wanted, held: Vec::new(), stream: None };
        registrar.register();
        let thread = io::pipe().and_then(|(stopped, stop)| {
            let thread = std::thread::Builder::new().name("wirefs-rpcbind".into());
            Ok((stop, thread.spawn(move || registrar.follow(&stopped))?))
        });
        Self(thread.inspect_err(|error| tracing::warn!("cannot follow rpcbind: {error}")).ok())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

struct Registrar {
    socket: PathBuf,
    wanted: Vec<Entry>,
    held: Vec<Entry>,
    /// Kept open, since its end is the sign that rpcbind has stopped.
    stream: Option<UnixStream>,
}

impl Registrar {
    fn register(&mut self) {
        let Ok(mut stream) = connect(&self.socket) else { return };
        self.held.clear();
        let claimed = claim(&mut stream, self.wanted.clone(), &mut self.held);
        if let Err(error) = &claimed {
            tracing::info!(
                "not registered with rpcbind: {error}; NFSv3 mounts need port= and mountport="
            );
        }
        // A refusal stands until rpcbind restarts. A connection that failed is tried again.
        self.stream =
            claimed.err().is_none_or(|it| it.kind() == io::ErrorKind::Other).then_some(stream);
    }

    fn follow(mut self, stopped: &PipeReader) {
        loop {
            let mut events = vec![PollFd::new(stopped, PollFlags::IN)];
            events.extend(self.stream.iter().map(|stream| PollFd::new(stream, PollFlags::IN)));
            let timeout = self.stream.is_none().then_some(&RETRY_GAP);
            if retry_on_intr(|| poll(&mut events, timeout)).is_err()
                || !events[0].revents().is_empty()
            {
                return;
            }
            if self.stream.take().is_none() {
                self.register();
            }
        }
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        if !self.held.is_empty()
            && let Err(error) =
                connect(&self.socket).and_then(|mut it| release(&mut it, &self.held))
        {
            tracing::warn!("cannot remove our entries from rpcbind: {error}");
        }
    }
}

fn connect(socket: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(socket)?;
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

    /// Plays an rpcbind that knows nobody, and stops once it has been told of both programs.
    fn run_rpcbind(socket: &std::os::unix::net::UnixListener) {
        let (mut stream, _) = socket.accept().unwrap();
        for procedure in [DUMP, Procedure::Set as u32, Procedure::Set as u32] {
            let mut mark = [0; 4];
            stream.read_exact(&mut mark).unwrap();
            let mut call = vec![0; (u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize];
            stream.read_exact(&mut call).unwrap();
            assert_eq!(CallHeader::decode(&mut Decoder::new(&call)).unwrap().procedure, procedure);
            let reply = [LAST_FRAGMENT | 28, 1, 1, 0, 0, 0, 0, u32::from(procedure != DUMP)];
            stream.write_all(reply.map(u32::to_be_bytes).as_flattened()).unwrap();
        }
    }

    #[test]
    fn an_rpcbind_that_starts_late_or_again_is_told_of_us() {
        let scratch = tempfile::tempdir().unwrap();
        let (path, versions) =
            (scratch.path().join("socket"), Versions { v3: true, v4_1: false, v4_2: false });
        let _registration = Registration::start(
            path.clone(),
            entries(&["127.0.0.1:2049".parse().unwrap()], versions),
        );
        let socket = std::os::unix::net::UnixListener::bind(path).unwrap();
        rustix::net::sockopt::set_socket_timeout(
            &socket,
            rustix::net::sockopt::Timeout::Recv,
            Some(Duration::from_secs(60)),
        )
        .unwrap();
        run_rpcbind(&socket);
        run_rpcbind(&socket);
    }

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
