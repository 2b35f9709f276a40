//! What every call is given.

use wirefs_sys::Patience;

use crate::error::{Result, leave_loop_if};
use crate::files::catalog::Resolver;
use crate::files::export::Export;
use crate::identity::{Acting, Identity};
use crate::store::{Cache, Shared};

/// The export options that the store enforces. They differ from client to client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// If false, every change fails with `ROFS`.
    pub writable: bool,
    /// If false (`async`), nothing is synced, and writes are reported as stable as was asked.
    pub sync: bool,
    /// Whether file systems mounted below the export are served too.
    pub crossmnt: bool,
    /// Whether a file must still lie within the export, in folders that the caller may search.
    pub subtree_check: bool,
    /// Whether the export declares that nothing but this server touches its files.
    pub exclusive: bool,
    /// Whether its files may be delegated to clients.
    pub delegates: bool,
    /// If false (`no_auth_nlm`), a caller that has not opened a file may lock it whatever its mode.
    pub checks_lockers: bool,
}

impl Default for Options {
    /// Those of an export with the option `rw` alone.
    fn default() -> Self {
        Self {
            writable: true,
            sync: true,
            crossmnt: false,
            subtree_check: false,
            exclusive: false,
            delegates: true,
            checks_lockers: true,
        }
    }
}

/// Who calls, on which export and thread. It holds no state, and its calls only pass it on.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub cache: &'a Cache,
    pub export: &'a Export,
    pub identity: &'a Identity,
    pub options: Options,
    pub patience: Patience,
}

impl<'a> Context<'a> {
    #[inline]
    pub(crate) fn store(&self) -> &'a Shared {
        &self.cache.store
    }

    pub(crate) fn resolver(&self) -> Resolver<'a> {
        Resolver {
            catalog: &self.store().catalog,
            export: self.export,
            open_files: &*self.store().open,
            subtree_check: self.options.subtree_check,
            patience: self.patience,
        }
    }

    #[inline]
    pub(crate) fn leave_loop_if(&self, would_wait: bool) -> Result<()> {
        leave_loop_if(self.patience, would_wait)
    }

    pub(crate) fn act_as_caller(&self) -> Result<Acting> {
        let user = &self.store().user;
        self.leave_loop_if(!user.can_act_as(self.identity))?;
        Ok(user.act_as(self.identity)?)
    }
}
