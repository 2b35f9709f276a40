//! All that is known of which file is which, and one call's way into it.

use std::sync::Arc;

use wirefs_sys::Patience;

use super::export::{Export, Exports};
use super::handle::Handle;
use super::names::Names;
use super::proc::ProcFds;
use super::traits::Medium;
use super::volume::Volume;
use crate::error::{Result, leave_loop_if};
use crate::state::State;

pub(crate) struct Catalog {
    pub(crate) exports: Exports,
    pub(crate) names: Arc<Names>,
    pub(crate) proc: ProcFds,
    pub(crate) state: State,
}

/// Whoever keeps files open knows that their inode numbers have not been given out again.
pub(crate) trait KeepsOpen {
    fn has_open(&self, file: &Handle) -> bool;
}

#[derive(Clone, Copy)]
pub(crate) struct Resolver<'a> {
    pub(crate) catalog: &'a Catalog,
    pub(crate) export: &'a Export,
    pub(crate) open_files: &'a dyn KeepsOpen,
    pub(crate) subtree_check: bool,
    pub(crate) patience: Patience,
}

impl Resolver<'_> {
    pub(crate) fn leave_loop_if(&self, would_wait: bool) -> Result<()> {
        leave_loop_if(self.patience, would_wait)
    }

    /// Whether the table of names has to know where a volume's files are.
    pub(crate) fn records_names(&self, volume: &Volume) -> bool {
        self.subtree_check || !volume.traits.opens_by_handle
    }

    /// Whether a volume's names can be read and changed without waiting.
    pub(crate) fn names_are_in_memory(&self, volume: &Volume) -> bool {
        volume.traits.medium == Medium::Memory
            && (!self.records_names(volume) || self.catalog.names.in_memory)
    }
}
