//! Lets holders that are no NFSv4 clients share the grace period and the stored list of clients.

use std::sync::Arc;

use super::service::Nfs4;

/// Begins the listed name of such a holder. No NFSv4 client's can, since those are escaped.
pub(crate) const NLM_PREFIX: &str = "\\NLM ";

impl Nfs4 {
    /// An id that no NFSv4 client has.
    pub fn new_holder_id(&self) -> u64 {
        self.state.registry().new_id()
    }

    pub fn in_grace(&self) -> bool {
        self.state.in_grace()
    }

    /// The NLM hosts of the last run that may still reclaim.
    pub fn awaited_hosts(&self) -> Vec<String> {
        let registry = self.state.registry();
        registry
            .recovery
            .awaited()
            .keys()
            .filter(|it| it.starts_with(NLM_PREFIX))
            .cloned()
            .collect()
    }

    /// NLM cannot say that it has finished reclaiming, so a host may until the grace period ends.
    pub fn admits_host(&self, name: &str, reclaim: bool) -> bool {
        (!reclaim && !self.in_grace())
            || self.state.registry().recovery.admit(name, !reclaim, reclaim).is_ok()
    }

    /// Returns once the stored list names it.
    pub fn enrol_host(self: &Arc<Self>, name: &str) {
        self.state.registry().recovery.enrol(name);
        self.settle();
    }

    /// For a host that holds nothing. The next run does not wait for it.
    pub fn withdraw_host(self: &Arc<Self>, name: &str) {
        if self.state.registry().recovery.withdraw(name) {
            self.settle_later();
        }
    }

    /// For a host that has restarted, and so has nothing to reclaim.
    pub fn stop_awaiting_host(self: &Arc<Self>, name: &str, has_locks: bool) {
        self.state.registry().recovery.complete(name, has_locks);
        self.settle_later();
    }

    /// Returns once the stored list no longer names it, so that others may have its locks.
    pub fn forget_host(self: &Arc<Self>, name: &str) {
        self.state.registry().recovery.forget(name);
        self.settle();
    }
}
