//! Host names, netgroups, users and groups: looked up on workers, and remembered for a while.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use dns_lookup::{LookupError, LookupErrorKind};
use rustix::time::{ClockId, clock_gettime};
use wirefs_sys::accounts::owners::Class;
use wirefs_sys::sync::SharedMutex;
use wirefs_sys::{Patience, accounts};

use super::caller::Denied;

/// Answers of one kind. Past this, the expired ones are forgotten, or else all.
const ANSWERS_MAX: usize = 65_536;
const OWNER_BYTES_MAX: usize = 512;
/// How soon a look-up that failed, or is still under way, is tried again.
const RETRY: Duration = Duration::from_secs(10);

/// Time since boot, to within a few milliseconds, and cheap enough to read for each call.
pub(super) fn now() -> Duration {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The name service. An error means "cannot say now", never "no such name".
pub(crate) trait Resolver: Send + Sync {
    fn addresses(&self, host: &str) -> io::Result<Vec<IpAddr>>;
    fn name(&self, address: IpAddr) -> io::Result<Option<String>>;
    fn netgroup_has(&self, netgroup: &str, host: &str) -> bool;
    fn groups(&self, uid: u32) -> io::Result<Vec<u32>>;
}

pub(crate) struct SystemResolver;

fn absent<T: Default>(error: LookupError) -> io::Result<T> {
    match error.kind() {
        LookupErrorKind::NoName | LookupErrorKind::NoData => Ok(T::default()),
        _ => Err(error.into()),
    }
}

impl Resolver for SystemResolver {
    fn addresses(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        match dns_lookup::getaddrinfo(Some(host), None, None) {
            Ok(found) => found.map(|one| Ok(one?.sockaddr.ip().to_canonical())).collect(),
            Err(error) => absent(error),
        }
    }

    fn name(&self, address: IpAddr) -> io::Result<Option<String>> {
        dns_lookup::getnameinfo(&SocketAddr::new(address, 0), libc::NI_NAMEREQD)
            .map(|(name, _)| Some(name))
            .or_else(absent)
    }

    fn netgroup_has(&self, netgroup: &str, host: &str) -> bool {
        accounts::netgroup_has_host(netgroup, host)
    }

    fn groups(&self, uid: u32) -> io::Result<Vec<u32>> {
        Ok(accounts::groups_of(uid)?.unwrap_or_default())
    }
}

struct Answer<V> {
    /// `None` while every look-up has failed.
    value: Option<V>,
    expires: Duration,
}

struct Memo<K, V>(SharedMutex<HashMap<K, Answer<V>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(SharedMutex::default())
    }
}

pub(super) struct Directory {
    resolver: Arc<dyn Resolver>,
    lifetime: Duration,
    addresses: Memo<String, Arc<[IpAddr]>>,
    names: Memo<IpAddr, Option<Arc<str>>>,
    members: Memo<(String, IpAddr), bool>,
    groups: Memo<u32, Arc<[u32]>>,
    owner_names: Memo<(Class, u32), Option<Arc<[u8]>>>,
    owner_ids: Memo<(Class, Vec<u8>), Option<u32>>,
}

impl Directory {
    pub fn new(resolver: Arc<dyn Resolver>, lifetime: Duration) -> Self {
        Self {
            resolver,
            lifetime,
            addresses: Memo::default(),
            names: Memo::default(),
            members: Memo::default(),
            groups: Memo::default(),
            owner_names: Memo::default(),
            owner_ids: Memo::default(),
        }
    }

    pub fn inquiry(&self, patience: Patience) -> Inquiry<'_> {
        Inquiry { directory: self, patience, expires: None }
    }

    /// Makes every answer due. Each still stands in if its look-up then fails.
    pub fn expire(&self) {
        fn expire<K, V>(memo: &Memo<K, V>) {
            memo.0.lock().values_mut().for_each(|answer| answer.expires = Duration::ZERO);
        }
        expire(&self.addresses);
        expire(&self.names);
        expire(&self.members);
        expire(&self.groups);
        expire(&self.owner_names);
        expire(&self.owner_ids);
    }
}

/// NFSv4's names for users and groups, as one call sees them.
#[derive(Clone, Copy)]
pub(crate) struct Owners<'a> {
    pub(super) directory: &'a Directory,
    pub(super) patience: Patience,
    /// Numbers mean something only where the client's own are believed (RFC 8881 §5.9).
    pub(super) gives_names: bool,
}

impl Owners<'_> {
    /// `None` if the number is to stand for it.
    #[inline]
    pub fn name_of(self, class: Class, id: u32) -> Result<Option<Arc<[u8]>>, Denied> {
        if !self.gives_names {
            return Ok(None);
        }
        let (mut inquiry, names) =
            (self.directory.inquiry(self.patience), &self.directory.owner_names);
        Ok(inquiry.ask(names, (class, id), || Ok(class.name_of(id)?.map(Arc::from)))?.flatten())
    }

    pub fn id_of(self, class: Class, name: &[u8]) -> Result<Option<u32>, Denied> {
        if name.len() > OWNER_BYTES_MAX || !name.contains(&b'@') {
            return Ok(None);
        }
        let (mut inquiry, ids) = (self.directory.inquiry(self.patience), &self.directory.owner_ids);
        inquiry.ask(ids, (class, name.into()), || class.id_of(name))?.ok_or(Denied::Unavailable)
    }
}

/// The questions behind one decision. Each gives `None` if the name service cannot say.
pub(super) struct Inquiry<'a> {
    directory: &'a Directory,
    patience: Patience,
    /// When the first of the answers used so far expires.
    pub expires: Option<Duration>,
}

impl Inquiry<'_> {
    pub fn host_has(&mut self, host: &str, address: IpAddr) -> Result<Option<bool>, Denied> {
        let Directory { resolver, addresses, .. } = self.directory;
        let found =
            self.ask(addresses, host.to_owned(), || Ok(resolver.addresses(host)?.into()))?;
        Ok(found.map(|addresses| addresses.contains(&address)))
    }

    /// Whoever owns an address can give it any name, so the name must lead back to it.
    pub fn name(&mut self, address: IpAddr) -> Result<Option<Option<Arc<str>>>, Denied> {
        let Directory { resolver, names, .. } = self.directory;
        self.ask(names, address, || {
            let Some(name) = resolver.name(address)? else { return Ok(None) };
            let confirmed = resolver.addresses(&name)?.contains(&address);
            Ok(confirmed.then(|| name.to_ascii_lowercase().into()))
        })
    }

    /// As in mountd, a member may be spelt as the full name, the short name or the address.
    pub fn netgroup_has(&mut self, group: &str, address: IpAddr) -> Result<Option<bool>, Denied> {
        let Directory { resolver, members, .. } = self.directory;
        let name = self.name(address)?;
        self.ask(members, (group.to_owned(), address), || {
            if resolver.netgroup_has(group, &address.to_string()) {
                return Ok(true);
            }
            let name = name.ok_or_else(|| io::Error::other("the client's name is not known"))?;
            Ok(name.is_some_and(|name| {
                let short = name.split('.').next().unwrap_or_default();
                resolver.netgroup_has(group, &name) || resolver.netgroup_has(group, short)
            }))
        })
    }

    pub fn groups(&mut self, uid: u32) -> Result<Option<Arc<[u32]>>, Denied> {
        let Directory { resolver, groups, .. } = self.directory;
        self.ask(groups, uid, || Ok(resolver.groups(uid)?.into()))
    }

    fn ask<K: Eq + Hash, V: Clone>(
        &mut self,
        memo: &Memo<K, V>,
        key: K,
        look_up: impl FnOnce() -> io::Result<V>,
    ) -> Result<Option<V>, Denied> {
        let old = match memo.0.lock().get_mut(&key) {
            Some(answer) if answer.expires > now() => return Ok(self.rely_on(answer)),
            _ if self.patience == Patience::Inline => return Err(Denied::WouldBlock),
            // Others go on with the old answer while this call renews it.
            Some(answer) => {
                answer.expires = now() + RETRY;
                answer.value.clone()
            }
            None => None,
        };
        let answer = match look_up() {
            Ok(value) => Answer { value: Some(value), expires: now() + self.directory.lifetime },
            Err(error) => {
                tracing::debug!("a name service look-up failed: {error}");
                Answer { value: old, expires: now() + RETRY }
            }
        };
        let value = self.rely_on(&answer);
        let mut answers = memo.0.lock();
        if answers.len() >= ANSWERS_MAX {
            let now = now();
            answers.retain(|_, answer| answer.expires > now);
            if answers.len() >= ANSWERS_MAX / 2 {
                answers.clear();
            }
        }
        answers.insert(key, answer);
        Ok(value)
    }

    fn rely_on<V: Clone>(&mut self, answer: &Answer<V>) -> Option<V> {
        self.expires = Some(self.expires.map_or(answer.expires, |at| at.min(answer.expires)));
        answer.value.clone()
    }
}
