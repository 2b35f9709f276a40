//! Getting a first handle from MOUNT (RFC 1813 Appendix I).

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use wirefs_proto::mount::{self, DirPath, MountResult, rpcbind};
use wirefs_proto::nfs4::Status;
use wirefs_proto::rpc::{AUTH_NONE, AUTH_SYS};
use wirefs_transport::client::Connection;

use super::result;
use crate::paths::Root;
use crate::rpc::{Caller, Endpoint, Procedure};
use crate::{Error, Result};

fn procedure(procedure: mount::Procedure) -> Procedure {
    Procedure { program: mount::PROGRAM, version: mount::VERSION, number: procedure as u32 }
}

/// Mounts `path`, or else the nearest folder above it that the server will give.
pub(crate) async fn mount(
    caller: &Caller,
    nfs: SocketAddr,
    mount_port: Option<u16>,
    path: &Path,
) -> Result<Root> {
    let connection = find_service(caller, nfs, mount_port).await.map_err(|error| {
        error.reworded(|cause| format!("found no MOUNT service, so give mount_port: {cause}"))
    })?;
    let mut refusal = Error::from_status(Status::NoEnt);
    for folder in path.ancestors() {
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
                let usable = |flavor: &u32| [AUTH_SYS, AUTH_NONE].contains(flavor);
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
