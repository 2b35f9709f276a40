//! Decides, for every call, whether its client may use an export, and as whom.
//!
//! A handle proves nothing about its bearer, so each call is checked against the exports in force.
//! A thread remembers its decisions until a reload, or until a look-up behind one expires.

mod cache;
mod directory;
mod refusals;
mod rules;
mod table;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use wirefs_proto::rpc::Credential;
use wirefs_store::{Context, Export, ExportId, Identity};
use wirefs_sys::Patience;
use wirefs_sys::sync::SharedMutex;
use wirefs_transport::Transport;

use crate::config::{Config, Entry, Place, escaped};
use crate::watch::ExportSlot;
pub(crate) use cache::AccessCache;
use cache::{Decision, Key};
use directory::{Directory, Inquiry};
pub(crate) use directory::{Resolver, SystemResolver};
use refusals::{Reason, Refusals};
use rules::Admission;
pub(crate) use table::{Exported, Table};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub address: SocketAddr,
    pub rdma: bool,
}

impl Peer {
    /// No RDMA client has a privileged port, so all count as secure, as in the kernel server.
    #[inline]
    fn is_secure(self) -> bool {
        self.rdma || self.address.port() < FIRST_UNPRIVILEGED_PORT
    }
}

impl From<&wirefs_transport::server::Peer> for Peer {
    #[inline]
    fn from(peer: &wirefs_transport::server::Peer) -> Self {
        Self { address: peer.address, rdma: peer.transport == Transport::Rdma }
    }
}

/// Who a call says that it comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim<'a> {
    pub uid: u32,
    pub gid: u32,
    pub groups: &'a [u32],
}

impl<'a> Claim<'a> {
    /// `None` is the anonymous user.
    #[inline]
    pub fn of(credential: &'a Credential<'_>) -> Option<Self> {
        match credential {
            Credential::None => None,
            Credential::Sys(sys) => Some(Self { uid: sys.uid, gid: sys.gid, groups: &sys.groups }),
        }
    }
}

/// What one user of one client may do in one export.
pub(crate) struct Grant {
    pub export: Arc<Export>,
    pub identity: Identity,
    pub writable: bool,
    pub sync: bool,
    pub crossmnt: bool,
    pub meter: ExportSlot,
}

impl Grant {
    #[inline]
    pub fn context<'a>(
        &'a self,
        cache: &'a wirefs_store::Cache,
        patience: Patience,
    ) -> Context<'a> {
        let Self { writable, sync, crossmnt, .. } = *self;
        let options = wirefs_store::Options { writable, sync, crossmnt, ..Default::default() };
        Context { cache, export: &self.export, identity: &self.identity, options, patience }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denied {
    /// The name service must be asked, which only a worker may do.
    WouldBlock,
    /// The export's disk, or the name service, may answer later.
    Unavailable,
    UnknownExport,
    NotAllowed,
    InsecurePort,
}

pub(crate) struct Access {
    generation: Generation,
    table: SharedMutex<Arc<Table>>,
    directory: Directory,
    manage_gids: bool,
    refusals: Refusals,
}

/// Every call reads it, so it shares its cache line with nothing that is written.
#[derive(Default)]
#[repr(align(128))]
struct Generation(AtomicU64);

impl Access {
    /// Exports nothing until a table is installed.
    pub fn new(config: &Config, resolver: Arc<dyn Resolver>) -> Self {
        Self {
            generation: Generation::default(),
            table: SharedMutex::default(),
            directory: Directory::new(resolver, config.lookup_lifetime),
            manage_gids: config.manage_gids,
            refusals: Refusals::default(),
        }
    }

    /// Puts `next` in force for every call that starts from now on.
    pub fn install(&self, mut next: Table) {
        self.directory.expire();
        let mut table = self.table.lock();
        next.generation = table.generation + 1;
        *table = Arc::new(next);
        self.generation.0.store(table.generation, Ordering::Release);
    }

    pub fn current(&self) -> Arc<Table> {
        self.table.lock().clone()
    }

    #[inline]
    pub fn table<'c>(&self, cache: &'c mut AccessCache) -> &'c Arc<Table> {
        if cache.table.generation != self.generation.0.load(Ordering::Acquire) {
            cache.clear();
            cache.table = self.current();
        }
        &cache.table
    }

    #[inline]
    pub fn check<'c>(
        &self,
        cache: &'c mut AccessCache,
        peer: Peer,
        export: ExportId,
        claim: Option<Claim<'_>>,
        patience: Patience,
    ) -> Result<&'c Grant, Denied> {
        self.table(cache);
        let key = Key::new(peer, export, claim);
        let index = match cache.find(&key, claim.map_or(&[], |claim| claim.groups)) {
            Some(index) => index,
            None => cache.insert(key, self.decide(&cache.table, peer, export, claim, patience)?),
        };
        Ok(&cache.decisions[index].grant)
    }

    #[cold]
    fn decide(
        &self,
        table: &Table,
        peer: Peer,
        export: ExportId,
        claim: Option<Claim<'_>>,
        patience: Patience,
    ) -> Result<Decision, Denied> {
        let Some(exported) = table.get(export) else {
            let explain = || "its handle is of a folder that is no longer exported".to_owned();
            self.refusals.note(peer.address.ip(), None, Reason::NotExported, explain);
            return Err(Denied::UnknownExport);
        };
        let mut inquiry = self.directory.inquiry(patience);
        let options = &self.entry(exported, peer, &mut inquiry)?.options;
        let identity = match claim {
            Some(claim) if self.manage_gids && !options.rights().all_squash => {
                let groups = inquiry.groups(claim.uid)?.unwrap_or_default();
                rules::squash(Some(Claim { groups: &groups, ..claim }), options)
            }
            _ => rules::squash(claim, options),
        };
        let grant = Grant {
            export: exported.export.clone(),
            identity,
            writable: options.rights().writable,
            sync: options.sync,
            crossmnt: options.crossmnt,
            meter: exported.slot,
        };
        let claimed_groups = claim.map(|claim| claim.groups.to_vec()).unwrap_or_default();
        Ok(Decision { grant, claimed_groups, expires: inquiry.expires })
    }

    /// The entry that admits `peer`, or a logged refusal.
    fn entry<'a>(
        &self,
        exported: &'a Exported,
        peer: Peer,
        inquiry: &mut Inquiry<'_>,
    ) -> Result<&'a Entry, Denied> {
        let address = peer.address.ip();
        let admission = rules::admit(&exported.entries, address, inquiry)?;
        let (reason, denied) = match admission {
            Admission::Admitted(entry) if peer.is_secure() || !entry.options.rights().secure => {
                return Ok(entry);
            }
            Admission::Admitted(_) => (Reason::InsecurePort, Denied::InsecurePort),
            Admission::Undecided(_) => (Reason::NotAllowed, Denied::Unavailable),
            _ => (Reason::NotAllowed, Denied::NotAllowed),
        };
        self.refusals
            .note(address, Some(exported.id), reason, || explain(exported, peer, &admission));
        Err(denied)
    }

    fn admitted<'a>(
        &self,
        exported: &'a Exported,
        address: IpAddr,
        patience: Patience,
    ) -> Result<Option<&'a Entry>, Denied> {
        match rules::admit(&exported.entries, address, &mut self.directory.inquiry(patience))? {
            Admission::Admitted(entry) => Ok(Some(entry)),
            _ => Ok(None),
        }
    }

    /// The deepest export that holds `path` and admits `peer`, and the rest of the path.
    pub fn find(
        &self,
        cache: &mut AccessCache,
        peer: Peer,
        path: &[u8],
        patience: Patience,
    ) -> Result<(ExportId, Vec<u8>), Denied> {
        let table = self.table(cache);
        let path = Path::new("/").join(OsStr::from_bytes(path));
        let mut chosen = None;
        for exported in path.ancestors().filter_map(|folder| table.at(folder)) {
            chosen.get_or_insert(exported);
            if self.admitted(exported, peer.address.ip(), patience)?.is_some() {
                chosen = Some(exported);
                break;
            }
        }
        let Some(exported) = chosen else {
            let explain = || format!("{} is not exported", escaped(&path));
            self.refusals.note(peer.address.ip(), None, Reason::NotExported, explain);
            return Err(Denied::UnknownExport);
        };
        self.entry(exported, peer, &mut self.directory.inquiry(patience))?;
        let rest = path.strip_prefix(&exported.path).map_err(|_| Denied::UnknownExport)?;
        Ok((exported.id, rest.as_os_str().as_bytes().to_vec()))
    }

    /// The positions in `table.exports()` of those that admit `peer`, from whichever port.
    pub fn visible(
        &self,
        table: &Table,
        peer: Peer,
        patience: Patience,
    ) -> Result<Vec<usize>, Denied> {
        let mut visible = Vec::new();
        for (index, exported) in table.exports().iter().enumerate() {
            if self.admitted(exported, peer.address.ip(), patience)?.is_some() {
                visible.push(index);
            }
        }
        Ok(visible)
    }

    /// The export that is `fsid=0` for `peer`.
    pub fn root(
        &self,
        cache: &mut AccessCache,
        peer: Peer,
        patience: Patience,
    ) -> Result<Option<ExportId>, Denied> {
        let is_root = |entry: &Entry| entry.options.is_root();
        for exported in self.table(cache).exports() {
            if exported.entries.iter().any(is_root)
                && self.admitted(exported, peer.address.ip(), patience)?.is_some_and(is_root)
            {
                return Ok(Some(exported.id));
            }
        }
        Ok(None)
    }

    pub fn note_read_only(&self, peer: Peer, export: ExportId) {
        self.refusals.note(peer.address.ip(), Some(export), Reason::ReadOnly, || {
            let path = self.current().get(export).map(|exported| escaped(&exported.path));
            let path = path.unwrap_or_else(|| "the export".to_owned());
            format!("{path} is read-only for it; the export option `rw` would allow changes")
        });
    }

    /// How many calls were refused, by reason.
    pub fn refusals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.refusals.counts()
    }
}

fn explain(exported: &Exported, peer: Peer, admission: &Admission<'_>) -> String {
    let (path, address) = (escaped(&exported.path), peer.address.ip());
    match admission {
        Admission::Admitted(Entry { place, .. }) => {
            let remedy = match place {
                Place::CommandLine => "`-o insecure`".to_owned(),
                Place::Line(..) => format!("`insecure` at {place}"),
            };
            let port = peer.address.port();
            format!("{path} takes calls from ports below 1024, not {port}; {remedy} would allow it")
        }
        Admission::Unenforceable(Entry { place, options, .. }) => {
            format!(
                "its entry for {path} is at {place}, and {}",
                options.refusal().unwrap_or_default()
            )
        }
        Admission::Undecided(Entry { place, client, .. }) => {
            format!("the name service cannot say now whether it is {client}, for {path} at {place}")
        }
        Admission::NoEntry => match &exported.entries[0].place {
            Place::CommandLine => {
                format!("{path} is not exported to it; `--allow {address}` would allow it")
            }
            place => {
                format!("{path} is not exported to it; `{address}(rw)` at {place} would allow it")
            }
        },
    }
}
