//! Callers who have lately been let into a file.

use crate::identity::Identity;

/// How long a permit lasts, and so how late a local `chmod` can take hold on a file that is being
/// read or written.
const PERMIT_MS: u64 = 1000;
/// How many callers are remembered for one file and purpose.
const MAX_PERMITS: usize = 64;

#[derive(Clone)]
pub(crate) struct Permit {
    identity: Identity,
    /// How often we had changed the file's owner or mode when it was checked.
    rights_version: u32,
    expires_ms: u64,
}

impl Permit {
    pub(crate) fn new(identity: &Identity, rights_version: u32, now_ms: u64) -> Self {
        Self { identity: identity.clone(), rights_version, expires_ms: now_ms + PERMIT_MS }
    }
}

#[derive(Default)]
pub(crate) struct Permits(Vec<Permit>);

impl Permits {
    #[inline]
    pub(crate) fn find(&self, who: &Identity, rights_version: u32, now_ms: u64) -> Option<&Permit> {
        self.0.iter().find(|permit| {
            permit.identity == *who
                && now_ms < permit.expires_ms
                && permit.rights_version == rights_version
        })
    }

    pub(crate) fn add(&mut self, permit: Permit) {
        self.0.retain(|other| other.identity != permit.identity);
        self.0.truncate(MAX_PERMITS - 1);
        self.0.insert(0, permit);
    }
}
