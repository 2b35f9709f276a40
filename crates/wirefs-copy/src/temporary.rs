//! Giving a copy its name only when it is whole.

use std::hash::{BuildHasher, RandomState};

use crate::entry::Entry;
use crate::failure::Result;

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// A name beside `to` that nobody else would pick.
pub(crate) fn beside(to: &Entry) -> Entry {
    to.sibling(format!(".wirefs-{:016x}", random()))
}

/// Runs `make`, which makes `temporary`, and then renames that to `to`, or removes it on failure.
pub(crate) async fn whole_or_not_at_all(
    temporary: &Entry,
    to: &Entry,
    make: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut outcome = make.await;
    if outcome.is_ok() {
        outcome = temporary.rename_to(&to.name).await;
    }
    if outcome.is_err() {
        let _ = temporary.remove_file().await;
    }
    outcome
}
