//! The sender of a call, and its way to the store.

use std::rc::Rc;
use std::sync::Arc;

use wirefs_store::{Context, Handle};
use wirefs_sys::Patience;

use super::namespace::{Junctions, View};
use super::stop::{Result, Stop};
use crate::access::{Owners, Table};
use crate::request::Request;

pub struct Caller<'a, 'r> {
    pub request: &'a mut Request<'r>,
    pub junctions: &'a mut Junctions,
    /// The exports that it may see, once something has asked.
    pub view: Option<Rc<View>>,
}

impl<'r> Caller<'_, 'r> {
    #[inline]
    pub fn owners(&self) -> Owners<'r> {
        self.request.access.owners(self.request.protection.flavor, self.request.patience)
    }

    /// The store as this caller may use it for `file`. There is no other way to a file, so the
    /// export's rules hold for every operation, whatever handle it carries.
    #[inline]
    pub fn on(&mut self, file: &Handle) -> Result<Context<'_>> {
        Ok(self.request.enter(file.export())?)
    }

    #[inline]
    pub fn table(&mut self) -> &Arc<Table> {
        self.request.access.table(self.request.grants)
    }

    /// The user that it claims to be.
    #[inline]
    pub fn uid(&self) -> Option<u32> {
        self.request.claim.map(|claim| claim.uid)
    }

    /// Parks the operation unless it is on a worker already.
    pub fn need_worker(&self) -> Result {
        if self.request.patience == Patience::Inline { Err(Stop::Park) } else { Ok(()) }
    }

    /// The same, for work that no stalled export may hold up.
    pub fn need_state_folder(&mut self) -> Result {
        self.request.export = 0;
        self.need_worker()
    }
}
