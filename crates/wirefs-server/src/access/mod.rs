//! Decides, for every call, whether its client may use an export, and as whom.
//!
//! A handle proves nothing about its bearer, so each call is checked against the exports in force.
//! A thread remembers its decisions until a reload, or until a look-up behind one expires.

mod cache;
mod caller;
mod directory;
mod refusals;
mod rules;
mod table;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use wirefs_proto::gss::Flavor;
use wirefs_store::ExportId;
use wirefs_sys::Patience;
use wirefs_sys::sync::SharedMutex;

use crate::config::{Config, Entry, Origin, Rights, escaped};
pub(crate) use cache::{AccessCache, Visible};
use cache::{Decision, Key};
pub(crate) use caller::{Claim, Denied, Grant, Peer, Protection};
use directory::{Directory, Inquiry};
pub(crate) use directory::{Owners, Resolver, SystemResolver};
pub(crate) use refusals::Reason;
use refusals::Refusals;
use rules::Admission;
pub(crate) use table::{Exported, Table};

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
        protection: Protection,
        patience: Patience,
    ) -> Result<&'c Grant, Denied> {
        self.table(cache);
        let key = Key::new(peer, export, claim, protection);
        let index = match cache.find(&key, claim.map_or(&[], |claim| claim.groups)) {
            Some(index) => index,
            None => cache
                .insert(key, self.decide(&cache.table, peer, export, claim, protection, patience)?),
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
        protection: Protection,
        patience: Patience,
    ) -> Result<Decision, Denied> {
        let Some(exported) = table.get(export) else {
            if table.is_pending(export) {
                return Err(Denied::Unavailable);
            }
            let explain = || "its handle is of a folder that is no longer exported".to_owned();
            self.refusals.note(peer.address.ip(), None, Reason::NotExported, explain);
            return Err(Denied::UnknownExport);
        };
        let mut inquiry = self.directory.inquiry(patience);
        let (Entry { options, .. }, rights) =
            self.entry(exported, peer, protection, &mut inquiry)?;
        let identity = match claim {
            Some(claim) if self.manage_gids && !rights.all_squash => {
                let groups = inquiry.groups(claim.uid)?.ok_or(Denied::Unavailable)?;
                rules::squash(Some(Claim { groups: &groups, ..claim }), options, rights)
            }
            _ => rules::squash(claim, options, rights),
        };
        let grant = Grant {
            export: exported.export.clone(),
            identity,
            options: wirefs_store::Options {
                writable: rights.writable,
                sync: options.sync,
                crossmnt: options.crossmnt,
                subtree_check: options.subtree_check,
                exclusive: options.exclusive,
                delegates: options.delegates,
                checks_lockers: options.auth_nlm,
            },
            meter: exported.slot,
            flavors: options.security.flavors().map(|(flavor, _)| flavor).collect(),
        };
        let claimed_groups = claim.map(|claim| claim.groups.to_vec()).unwrap_or_default();
        Ok(Decision { grant, claimed_groups, expires: inquiry.expires })
    }

    /// The entry that admits `peer`, or a logged refusal.
    fn entry<'a>(
        &self,
        exported: &'a Exported,
        peer: Peer,
        protection: Protection,
        inquiry: &mut Inquiry<'_>,
    ) -> Result<(&'a Entry, Rights), Denied> {
        let address = peer.address.ip();
        let admission = rules::admit(&exported.entries, address, inquiry)?;
        let (reason, denied) = match admission {
            Admission::Admitted(entry) => match rules::rights(&entry.options, protection) {
                None => {
                    let explain = || explain_security(exported, entry, protection);
                    self.refusals.note(address, Some(exported.id), Reason::WrongSecurity, explain);
                    return Err(Denied::WrongSecurity);
                }
                // A ticket proves more than a port, as the kernel server has it.
                Some(rights)
                    if rights.secure && !peer.is_secure() && protection.flavor == Flavor::Sys =>
                {
                    (Reason::InsecurePort, Denied::InsecurePort)
                }
                Some(rights) => return Ok((entry, rights)),
            },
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
        self.entry(exported, peer, Protection::WAIVED, &mut self.directory.inquiry(patience))?;
        let rest = path.strip_prefix(&exported.path).map_err(|_| Denied::UnknownExport)?;
        Ok((exported.id, rest.as_os_str().as_bytes().to_vec()))
    }

    /// The exports that admit `peer`, from whichever port.
    pub fn visible(
        &self,
        cache: &mut AccessCache,
        peer: Peer,
        patience: Patience,
    ) -> Result<Arc<Visible>, Denied> {
        let (table, address) = (self.table(cache).clone(), peer.address.ip());
        if let Some(known) = cache.visible_to(address) {
            return Ok(known);
        }
        let (mut inquiry, mut positions, mut is_complete) =
            (self.directory.inquiry(patience), Vec::new(), true);
        for (index, exported) in table.exports().iter().enumerate() {
            match rules::admit(&exported.entries, address, &mut inquiry)? {
                Admission::Admitted(_) => positions.push(index),
                Admission::Undecided(_) => is_complete = false,
                _ => {}
            }
        }
        is_complete &= !table.has_pending();
        Ok(cache.keep_visible(
            address,
            Visible { table, positions, is_complete, expires: inquiry.expires },
        ))
    }

    /// The export that is `fsid=0` for `peer`.
    pub fn root(
        &self,
        cache: &mut AccessCache,
        peer: Peer,
        patience: Patience,
    ) -> Result<Option<ExportId>, Denied> {
        let is_root = |entry: &Entry| entry.options.is_root();
        let table = self.table(cache);
        for exported in table.roots.iter().map(|&index| &table.exports()[index]) {
            if self.admitted(exported, peer.address.ip(), patience)?.is_some_and(is_root) {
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

    #[inline]
    pub fn owners(&self, flavor: Flavor, patience: Patience) -> Owners<'_> {
        Owners { directory: &self.directory, patience, gives_names: flavor != Flavor::Sys }
    }

    /// For a call that is refused before it names an export.
    pub fn note_refusal(&self, peer: Peer, reason: Reason, explain: impl FnOnce() -> String) {
        self.refusals.note(peer.address.ip(), None, reason, explain);
    }

    /// How many calls were refused, by reason.
    pub fn refusals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.refusals.counts()
    }
}

fn explain_security(exported: &Exported, entry: &Entry, call: Protection) -> String {
    let (path, origin, security) =
        (escaped(&exported.path), &entry.origin, &entry.options.security);
    let (asked, given) = match security.allows(call.transport) {
        true => (security.flavors_word(), format!("sec={}", call.flavor.name())),
        false => (security.transports_word(), format!("xprtsec={}", call.transport.name())),
    };
    let place =
        if *origin == Origin::CommandLine { String::new() } else { format!(" at {origin}") };
    format!("{path} asks for {asked}{place}, and the call came with {given}")
}

fn explain(exported: &Exported, peer: Peer, admission: &Admission<'_>) -> String {
    let (path, address) = (escaped(&exported.path), peer.address.ip());
    match admission {
        Admission::Admitted(Entry { origin, .. }) => {
            let remedy = match origin {
                Origin::CommandLine => "`-o insecure`".to_owned(),
                Origin::Line(..) => format!("`insecure` at {origin}"),
            };
            let port = peer.address.port();
            format!("{path} takes calls from ports below 1024, not {port}; {remedy} would allow it")
        }
        Admission::Unenforceable(Entry { origin, options, .. }) => {
            format!(
                "its entry for {path} is at {origin}, and {}",
                options.refusal().unwrap_or_default()
            )
        }
        Admission::Undecided(Entry { origin, client, .. }) => {
            format!(
                "the name service cannot say now whether it is {client}, for {path} at {origin}"
            )
        }
        Admission::NoEntry => match &exported.entries[0].origin {
            Origin::CommandLine => {
                format!("{path} is not exported to it; `--allow {address}` would allow it")
            }
            origin => {
                format!("{path} is not exported to it; `{address}(rw)` at {origin} would allow it")
            }
        },
    }
}
