//! Registration with the local rpcbind (RFC 1833), through which NFSv3 clients find our port.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use wirefs_proto::mount::rpcbind::{
    self, Binding, Procedure, tcp_netid, udp_netid, universal_address, universal_port,
};
use wirefs_proto::nlm::{self, nsm};
use wirefs_proto::rpc::NFS_PROGRAM;
use wirefs_proto::{mount, nfs3, nfsacl};

use crate::config::Versions;
use crate::nlm::{NOTICE_VERSION, Sockets};
use crate::rpc_call::{LAST_FRAGMENT, record, results};

/// Only here does rpcbind know who calls, and so let an ordinary user own an entry.
const SOCKET: &str = "/run/rpcbind.sock";
const TIMEOUT: Duration = Duration::from_secs(2);
/// How often the entries are checked.
const CHECK_GAP: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
const REPLY_BYTES_LIMIT: usize = 1 << 20;
const DUMP: u32 = 4;
const WITHOUT_RPCBIND: &str =
    "NFSv3 mounts need port=, mountport= and nolock, since a program that takes a lock would hang";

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

/// Keeps the TCP `listeners` and the `notices` registered, unless another NFS server is.
pub(crate) fn register(
    listeners: &[SocketAddr],
    notices: &Sockets,
    versions: Versions,
) -> Registration {
    Registration::start(SOCKET.into(), entries(listeners, notices, versions))
}

pub(crate) fn note_unregistered(cause: impl std::fmt::Display) {
    tracing::info!("not registered with rpcbind: {cause}; {WITHOUT_RPCBIND}");
}

impl Registration {
    fn start(socket: PathBuf, wanted: Vec<Entry>) -> Self {
        let mut registrar = Registrar { socket, wanted, trouble: None };
        registrar.check();
        let thread = io::pipe().and_then(|(stopped, stop)| {
            let mounts = File::open("/proc/self/mountinfo")?;
            let thread = std::thread::Builder::new().name("wirefs-rpcbind".into());
            Ok((stop, thread.spawn(move || registrar.follow(&stopped, &mounts))?))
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
    /// What the log was last told.
    trouble: Option<String>,
}

impl Registrar {
    fn check(&mut self) {
        let claimed = match connect(&self.socket) {
            Ok(mut stream) => claim(&mut stream, &self.wanted).map_err(|error| error.to_string()),
            Err(_) => Err("it does not run".to_owned()),
        };
        let trouble = claimed.err();
        if self.wanted.iter().any(|it| it.program == mount::PROGRAM) && trouble != self.trouble {
            trouble
                .as_ref()
                .map_or_else(|| tracing::info!("registered with rpcbind"), note_unregistered);
        }
        self.trouble = trouble;
    }

    /// rpcbind may restart, and an NFSv3 mount on this host takes NLM's entries.
    fn follow(mut self, stopped: &PipeReader, mounts: &File) {
        let mut events = [PollFd::new(stopped, PollFlags::IN), PollFd::new(mounts, PollFlags::PRI)];
        while retry_on_intr(|| poll(&mut events, Some(&CHECK_GAP))).is_ok()
            && events[0].revents().is_empty()
        {
            self.check();
        }
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        if let Ok(mut stream) = connect(&self.socket)
            && let Err(error) = release(&mut stream, &self.wanted)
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

/// One entry for each program and address family. NFS and MOUNT come first.
fn entries(listeners: &[SocketAddr], notices: &Sockets, versions: Versions) -> Vec<Entry> {
    let both_families =
        listeners.iter().find(|address| address.is_ipv6() && address.ip().is_unspecified());
    let ipv4 = listeners.iter().copied().find(SocketAddr::is_ipv4);
    let ipv4 = ipv4.or(both_families.map(|address| (Ipv4Addr::UNSPECIFIED, address.port()).into()));
    let addresses = ipv4.into_iter().chain(listeners.iter().copied().find(SocketAddr::is_ipv6));
    let entry = |program, version, netid, address| Entry {
        program,
        version,
        netid,
        address: universal_address(address),
    };
    let programs = [
        (NFS_PROGRAM, nfs3::VERSION, versions.v3),
        (mount::PROGRAM, mount::VERSION, versions.v3),
        (NFS_PROGRAM, 4, versions.v4_1 || versions.v4_2),
        (nfsacl::PROGRAM, nfsacl::VERSION, versions.v3),
        (nlm::PROGRAM, nlm::VERSION, versions.v3),
    ];
    let mut entries = Vec::new();
    for (program, version, _) in programs.into_iter().filter(|&(.., is_served)| is_served) {
        entries.extend(addresses.clone().map(|it| entry(program, version, tcp_netid(it), it)));
    }
    if let Some(own) = notices.from_statd.as_ref().and_then(|it| it.local_addr().ok()) {
        entries.extend(addresses.map(|it| entry(nsm::PROGRAM, nsm::VERSION, udp_netid(it), it)));
        entries.push(entry(nlm::PROGRAM, NOTICE_VERSION, udp_netid(own), own));
    }
    entries
}

/// Takes nothing while another NFS server is registered, so that NFS, MOUNT and NLM never lead to
/// different ones.
fn claim(stream: &mut (impl Read + Write), wanted: &[Entry]) -> io::Result<()> {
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
    let has_statd = present.iter().any(|it| it.program == nsm::PROGRAM && !is_ours(it));
    for entry in wanted.iter().filter(|it| it.program != nsm::PROGRAM || !has_statd) {
        let rival = present.iter().find(|found| {
            Binding { address: entry.address.as_bytes(), owner: b"", ..**found } == entry.binding()
        });
        if let Some(rival) = rival {
            if rival.address == entry.address.as_bytes() {
                continue;
            }
            let is_removed = results::<bool>(&call(stream, Procedure::Unset as u32, Some(entry))?)?;
            if is_removed && entry.netid == b"tcp" && entry.program == nlm::PROGRAM {
                tracing::warn!(
                    "took NLM back from the lockd of an NFSv3 mount on this host; if that mounts \
                     another server, its programs wait up to 30 s longer for a contended lock"
                );
            }
        }
        if !results::<bool>(&call(stream, Procedure::Set as u32, Some(entry))?)? {
            return Err(io::Error::other(format!("it refused program {}", entry.program)));
        }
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
    let procedure = [rpcbind::PROGRAM, rpcbind::VERSION, procedure];
    stream.write_all(
        &entry.map_or_else(|| record(procedure, &()), |it| record(procedure, &it.binding())),
    )?;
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

#[cfg(test)]
mod tests {
    use wirefs_proto::rpc::CallHeader;
    use wirefs_proto::xdr::Decoder;

    use super::*;

    /// Plays an rpcbind that knows nobody, and stops once it has been told of all four programs.
    fn run_rpcbind(socket: &std::os::unix::net::UnixListener) {
        let (mut stream, _) = socket.accept().unwrap();
        for procedure in [DUMP].into_iter().chain([Procedure::Set as u32; 4]) {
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
            entries(&["127.0.0.1:2049".parse().unwrap()], &Sockets::default(), versions),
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
        drop(socket);
    }

    #[test]
    fn a_socket_for_both_families_is_registered_under_both() {
        let versions = Versions { v3: true, v4_1: false, v4_2: false };
        let found = entries(&["[::]:2049".parse().unwrap()], &Sockets::default(), versions);
        let found: Vec<_> =
            found.iter().map(|entry| (entry.program, entry.netid, &*entry.address)).collect();
        let expected = [
            (NFS_PROGRAM, &b"tcp"[..], "0.0.0.0.8.1"),
            (NFS_PROGRAM, b"tcp6", "::.8.1"),
            (mount::PROGRAM, b"tcp", "0.0.0.0.8.1"),
            (mount::PROGRAM, b"tcp6", "::.8.1"),
        ];
        assert_eq!(found[..4], expected);
    }
}
