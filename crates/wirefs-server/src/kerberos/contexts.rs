//! The contexts that clients have made. They belong to no connection: Linux makes one on a
//! connection of its own, and uses it on all others.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use wirefs_proto::gss::Window;
use wirefs_sys::gss;
use wirefs_sys::sync::SharedMutex;

/// Past this, the eighth that were used longest ago go. Their clients make new ones.
const CONTEXTS_LIMIT: usize = 65_536;

/// Random, so that none is taken for one from before a restart.
pub(super) type Handle = [u8; 16];

pub(super) struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

pub(super) struct Context {
    pub principal: String,
    /// `None` is the anonymous user.
    pub account: Option<Account>,
    pub expires: Instant,
    pub gss: SharedMutex<gss::Context>,
    pub window: SharedMutex<Window>,
}

/// Each with the time of its last use.
#[derive(Default)]
pub(super) struct Contexts(SharedMutex<HashMap<Handle, (Arc<Context>, Instant)>>);

impl Contexts {
    pub fn get(&self, handle: &[u8], now: Instant) -> Option<Arc<Context>> {
        let mut all = self.0.lock();
        let (context, used) = all.get_mut(handle)?;
        *used = now;
        Some(context.clone())
    }

    pub fn insert(&self, context: Context, now: Instant) -> io::Result<Handle> {
        let mut handle = Handle::default();
        rustix::rand::getrandom(&mut handle, rustix::rand::GetRandomFlags::empty())?;
        let mut all = self.0.lock();
        if all.len() >= CONTEXTS_LIMIT {
            let mut uses: Vec<_> = all.values().map(|(_, used)| *used).collect();
            let oldest_kept = *uses.select_nth_unstable(CONTEXTS_LIMIT / 8).1;
            all.retain(|_, (context, used)| *used > oldest_kept && context.expires > now);
        }
        all.insert(handle, (Arc::new(context), now));
        Ok(handle)
    }

    pub fn remove(&self, handle: &[u8]) {
        self.0.lock().remove(handle);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_full_table_drops_those_that_are_not_in_use() {
        let (contexts, start) = (Contexts::default(), Instant::now());
        let at = |step| start + Duration::from_millis(step as u64);
        let insert = |step| {
            let (principal, account, gss, window) = Default::default();
            let context = Context { principal, account, expires: at(1 << 30), gss, window };
            contexts.insert(context, at(step)).unwrap()
        };
        let handles: Vec<_> = (0..CONTEXTS_LIMIT).map(insert).collect();
        contexts.get(&handles[0], at(CONTEXTS_LIMIT));
        insert(CONTEXTS_LIMIT);
        assert!(
            contexts.get(&handles[0], start).is_some()
                && contexts.get(&handles[1], start).is_none()
        );
        assert!((CONTEXTS_LIMIT * 3 / 4..CONTEXTS_LIMIT).contains(&contexts.0.lock().len()));
    }
}
