//! Getting handles from MOUNT (RFC 1813 Appendix I).

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tokio::sync::Mutex;
use wirefs_proto::mount::{self, DirPath, MountResult, rpcbind};
use wirefs_proto::nfs4::Status;
use wirefs_proto::rpc::AUTH_NONE;
use wirefs_transport::client::Connection;

use super::result;
use crate::error::decode;
use crate::protocol::Handle;
use crate::rpc::{Caller, Endpoint, Procedure};
use crate::{Error, Result};

/// How many mounted folders are remembered. The oldest is mounted again when it is next needed.
const MAX_ROOTS: usize = 1024;

/// A mounted folder, and its path on the server.
#[derive(Clone)]
pub(crate) struct Root {
    pub handle: Handle,
    pub path: PathBuf,
}

/// Where a server's MOUNT is to be looked for.
#[derive(Clone, Copy)]
pub(crate) struct Service {
    pub nfs: SocketAddr,
    pub port: Option<u16>,
}

/// Mounts the export that holds each absolute path, once.
pub(crate) struct Mounts {
    service: Service,
    /// The folder that a URL named, which serves the paths below it.
    first: Option<Root>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    exports: Option<Vec<PathBuf>>,
    roots: Vec<Root>,
}

impl Mounts {
    pub fn new(service: Service, first: Option<Root>) -> Self {
        Self { service, first, known: Mutex::default() }
    }

    /// A mounted folder at or above `path`.
    pub async fn root_of(&self, caller: &Caller, path: &Path) -> Result<Root> {
        if let Some(first) = self.first.as_ref().filter(|first| path.starts_with(&first.path)) {
            return Ok(first.clone());
        }
        let Known { exports, roots } = &mut *self.known.lock().await;
        if exports.is_none() {
            *exports = Some(list_exports(caller, &self.service.connect(caller).await?).await);
        }
        // The innermost, since NFSv3 need not cross from one export into another.
        let holders = exports.iter().flatten().filter(|export| path.starts_with(export));
        let export = holders.max_by_key(|export| export.components().count());
        let serves = |root: &&Root| match export {
            Some(export) => root.path == *export,
            None => path.starts_with(&root.path),
        };
        if let Some(root) = roots.iter().find(serves) {
            return Ok(root.clone());
        }
        // Without a list, the outermost folder that the server gives is the least likely to move.
        let mut folders: Vec<_> = export.map_or(path.ancestors().collect(), |it| vec![&**it]);
        folders.reverse();
        let root = self.service.mount_first(caller, &folders).await?;
        if roots.len() == MAX_ROOTS {
            roots.remove(0);
        }
        roots.push(root.clone());
        Ok(root)
    }
}

/// Empty if the server keeps its list to itself.
async fn list_exports(caller: &Caller, connection: &Connection) -> Vec<PathBuf> {
    let list = async {
        let reply = caller.call_once(connection, procedure(mount::Procedure::Export), &()).await?;
        let (mut decoder, mut exports) = (reply.decoder(), Vec::new());
        while let Some(path) = decode::<Option<&[u8]>>(&mut decoder)? {
            exports.push(PathBuf::from(OsStr::from_bytes(path)));
            while decode::<Option<&[u8]>>(&mut decoder)?.is_some() {}
        }
        Result::Ok(exports)
    };
    list.await.unwrap_or_default()
}

fn procedure(procedure: mount::Procedure) -> Procedure {
    Procedure { program: mount::PROGRAM, version: mount::VERSION, number: procedure as u32 }
}

impl Service {
    async fn connect(self, caller: &Caller) -> Result<Connection> {
        find_service(caller, self.nfs, self.port).await.map_err(|error| {
            error.reworded(|cause| format!("found no MOUNT service, so give mount_port: {cause}"))
        })
    }

    /// Mounts the first of `folders` that the server will give.
    pub async fn mount_first(self, caller: &Caller, folders: &[&Path]) -> Result<Root> {
        let connection = self.connect(caller).await?;
        let mut refusal = Error::from_status(Status::NoEnt);
        for folder in folders {
            let name = DirPath(folder.as_os_str().as_bytes());
            if name.0.len() > mount::MAX_PATH_BYTES {
                continue;
            }
            let reply =
                caller.call_once(&connection, procedure(mount::Procedure::Mount), &name).await?;
            match result::<MountResult>(&reply)? {
                Ok(mounted) => {
                    // The server's list of mounts is only advisory, and a crash would leave us in it.
                    let unmount = procedure(mount::Procedure::Unmount);
                    let _ = caller.call_once(&connection, unmount, &name).await;
                    let own = caller.protection.flavor.number();
                    let usable = |flavor: &u32| [own, AUTH_NONE].contains(flavor);
                    if !mounted.flavors.is_empty() && !mounted.flavors.iter().any(usable) {
                        return Err(Error::from_status(Status::WrongSec));
                    }
                    return Ok(Root { handle: mounted.root.0.into(), path: folder.into() });
                }
                Err(status) => refusal = Error::from_number(status as u32),
            }
        }
        Err(refusal)
    }
}

async fn find_service(caller: &Caller, nfs: SocketAddr, port: Option<u16>) -> Result<Connection> {
    let connect = async |port| Endpoint::tcp(SocketAddr::new(nfs.ip(), port)).connect(caller).await;
    if let Some(port) = port {
        return connect(port).await;
    }
    if let Ok(shared) = connect(nfs.port()).await
        && caller.call_once(&shared, procedure(mount::Procedure::Null), &()).await.is_ok()
    {
        return Ok(shared);
    }
    let port = ask_rpcbind(caller, &connect(rpcbind::PORT).await?, nfs).await?;
    let unlisted = || Error::new(ErrorKind::Unsupported, "rpcbind lists none");
    connect(port.filter(|&port| port != 0).ok_or_else(unlisted)?).await
}

/// Every rpcbind speaks the portmapper's protocol, but that knows only IPv4.
async fn ask_rpcbind(caller: &Caller, to: &Connection, nfs: SocketAddr) -> Result<Option<u16>> {
    let (program, version) = (mount::PROGRAM, mount::VERSION);
    let get = |version| Procedure {
        program: rpcbind::PROGRAM,
        version,
        number: rpcbind::Procedure::Get as u32,
    };
    if nfs.is_ipv4() {
        let wanted = rpcbind::Mapping { program, version, protocol: rpcbind::TCP, port: 0 };
        let reply = caller.call_once(to, get(rpcbind::PORTMAP_VERSION), &wanted).await?;
        Ok(result::<u32>(&reply)?.try_into().ok())
    } else {
        let netid = rpcbind::tcp_netid(nfs);
        let wanted = rpcbind::Binding { program, version, netid, address: b"", owner: b"" };
        let reply = caller.call_once(to, get(rpcbind::VERSION), &wanted).await?;
        Ok(rpcbind::universal_port(result(&reply)?))
    }
}
