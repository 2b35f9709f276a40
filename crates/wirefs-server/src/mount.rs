//! The MOUNT program (RFC 1813 Appendix I), which gives NFSv3 clients their first handle.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use wirefs_proto::mount::{
    DirPath, Export, List, MountOk, MountResult, Mounted, Procedure, Status,
};
use wirefs_proto::nfs3;
use wirefs_proto::rpc::Refusal;
use wirefs_proto::xdr::Decoder;
use wirefs_store::{Context, Errno, Error, Handle, Identity, Kind};
use wirefs_sys::Patience;
use wirefs_sys::sync::SharedMutex;
use wirefs_transport::MAX_PAYLOAD_BYTES;
use wirefs_transport::server::Reply;

use crate::request::{Request, Unanswered};
use crate::watch::Operation;

/// Mounts that `showmount -a` can list. The list is advisory, so a further mount still succeeds.
const LISTED_MOUNTS_LIMIT: usize = 8192;

#[derive(Default)]
pub(crate) struct Mount {
    mounted: SharedMutex<BTreeSet<(IpAddr, Vec<u8>)>>,
}

impl Mount {
    pub fn serve(&self, request: &mut Request<'_>, reply: &mut Reply) -> Result<(), Unanswered> {
        request.record.operation = Operation::Mount;
        let path = Decoder::new(request.arguments).get().map(|DirPath(path)| path);
        if request.patience == Patience::Inline {
            // A path in an export that hangs must wait in that export's share of the workers.
            let table = request.access.table(request.grants);
            let named = Path::new(OsStr::from_bytes(path.unwrap_or_default()));
            request.export = named.ancestors().find_map(|it| table.at(it)).map_or(0, |it| it.id.0);
            return Err(Unanswered::Park { brief: false });
        }
        let client = request.peer.address.ip();
        match Procedure::from_wire(request.header.procedure) {
            None => return Err(Unanswered::Refused(Refusal::Procedure)),
            Some(Procedure::Null) => {}
            Some(Procedure::Mount) => self.mount(request, path?, reply),
            Some(Procedure::Dump) => self.dump(reply),
            Some(Procedure::Unmount) => drop(self.mounted.lock().remove(&(client, path?.to_vec()))),
            Some(Procedure::UnmountAll) => self.mounted.lock().retain(|(host, _)| *host != client),
            Some(Procedure::Export) => list_exports(request, reply),
        }
        if reply.wire_bytes() > MAX_PAYLOAD_BYTES {
            return Err(Unanswered::Refused(Refusal::System));
        }
        Ok(())
    }

    fn mount(&self, request: &mut Request<'_>, path: &[u8], reply: &mut Reply) {
        // Clients mount with AUTH_SYS and in the clear, to learn what the export asks for.
        request.protection.is_waived = true;
        let root = resolve(request, path).and_then(|root| {
            let flavors = request.flavors_of(root.export()).or(Err(Status::Access))?;
            Ok((root, flavors.iter().map(|flavor| flavor.number()).collect::<Vec<_>>()))
        });
        request.record.failed = root.is_err();
        let result: MountResult<'_> = match &root {
            Ok((root, flavors)) => {
                Ok(MountOk { root: nfs3::Handle(root.as_bytes()), flavors: flavors.clone() })
            }
            Err(status) => Err(*status),
        };
        reply.encoder().put(&result);
        let mut mounted = self.mounted.lock();
        if root.is_ok() && mounted.len() < LISTED_MOUNTS_LIMIT {
            mounted.insert((request.peer.address.ip(), path.to_vec()));
        }
    }

    fn dump(&self, reply: &mut Reply) {
        let mounted = self.mounted.lock();
        let hosts: Vec<_> = mounted.iter().map(|(host, _)| host.to_string()).collect();
        let entries = hosts.iter().zip(mounted.iter());
        let entries =
            entries.map(|(host, (_, path))| Mounted { host: host.as_bytes(), path: DirPath(path) });
        reply.encoder().put(&List(entries.collect()));
    }
}

fn resolve(request: &mut Request<'_>, path: &[u8]) -> Result<Handle, Status> {
    let (access, peer, patience) = (request.access, request.peer, request.patience);
    let mut path = Path::new("/").join(OsStr::from_bytes(path));
    // Like the kernel's mountd, follow links in the path, but not for a host that may mount nothing.
    if access.visible(request.grants, peer, patience).is_ok_and(|seen| !seen.positions.is_empty())
        && let Ok(real) = path.canonicalize()
    {
        path = real;
    }
    let found = access.find(request.grants, peer, path.as_os_str().as_bytes(), patience);
    let (export, rest) = found.or(Err(Status::Access))?;
    let mut handle = request.enter(export).or(Err(Status::Access))?.export.root();
    for name in rest.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
        let store = request.enter(handle.export()).or(Err(Status::Access))?;
        // Like mountd, walk as root: a mount is made by root, whom most exports squash.
        let root = Context { identity: &Identity::new(0, 0, &[]), ..store };
        handle = root
            .lookup(&handle, name)
            .or_else(|_| store.lookup(&handle, name))
            .map_err(status)?
            .handle;
    }
    request.enter(handle.export()).or(Err(Status::Access))?;
    if handle.kind() == Kind::Directory { Ok(handle) } else { Err(Status::NotDir) }
}

fn status(error: Error) -> Status {
    match error {
        Error::Stale | Error::Os(Errno::NOENT) => Status::NoEnt,
        Error::NotDirectory(_) | Error::Os(Errno::NOTDIR) => Status::NotDir,
        Error::Os(Errno::ACCESS | Errno::PERM | Errno::ILSEQ) => Status::Access,
        Error::Os(Errno::NAMETOOLONG) => Status::NameTooLong,
        _ => Status::Io,
    }
}

fn list_exports(request: &mut Request<'_>, reply: &mut Reply) {
    let exports = request.access.table(request.grants).exports();
    let clients: Vec<Vec<String>> =
        exports.iter().map(|export| export.clients().collect()).collect();
    let entries = exports.iter().zip(&clients).map(|(export, clients)| Export {
        path: DirPath(export.path.as_os_str().as_bytes()),
        groups: List(clients.iter().map(String::as_bytes).collect()),
    });
    reply.encoder().put(&List(entries.collect()));
}
