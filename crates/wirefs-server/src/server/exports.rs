//! Puts a list of exports in force.

use serde::{Deserialize, Serialize};

use super::Running;
use crate::access::Table;
use crate::config::{ExportList, Folder, Problem, Severity, escaped};
use crate::service::NfsService;

/// What came of reading the exports again.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reloaded {
    /// False if the old exports are still in force.
    pub applied: bool,
    /// How many paths are served now.
    pub exports: usize,
    /// What is wrong with the files.
    pub problems: Vec<Problem>,
}

impl Reloaded {
    /// Whether everything that the files ask for is in force.
    pub fn is_complete(&self) -> bool {
        self.problems.iter().all(|problem| problem.severity == Severity::Warning)
    }
}

/// When this returns, nothing holds a removed export open.
pub(super) fn install(service: &NfsService, folders: &[Folder], problems: &mut Vec<Problem>) {
    let NfsService { access, store, watch, nfs4, .. } = service;
    let old = access.current();
    access.install(Table::open(folders, store, watch, problems));
    for exported in old.dropped_by(&access.current()) {
        store.remove_export(&exported.export);
        nfs4.forget_export(exported.id);
    }
}

impl Running {
    pub(crate) fn reload(&self) -> Reloaded {
        let mut folders = self.folders.lock();
        let list = ExportList::load(&self.config);
        let (applied, mut problems) = (list.is_usable(), list.problems);
        if applied {
            *folders = list.folders;
            install(&self.service, &folders, &mut problems);
        }
        problems.iter().for_each(Problem::log);
        let exports = self.service.access.current().exports().len();
        if applied {
            tracing::info!("reloaded the exports: {exports} in force");
        } else {
            tracing::error!("did not reload the exports: the old ones stay in force");
        }
        Reloaded { applied, exports, problems }
    }

    /// Serves the folders that a mount has made ready. It reads no file, since one may be half
    /// edited, and leaves alone what is served, since a client on this host may mount over it.
    pub(super) fn follow_mounts(&self) {
        let folders = self.folders.lock();
        let NfsService { access, store, watch, .. } = &*self.service;
        let old = access.current();
        if !folders.iter().any(|it| old.holds(&it.path).is_none() && it.ready_device().is_some()) {
            return;
        }
        let mut problems = Vec::new();
        access.install(old.extended(&folders, store, watch, &mut problems));
        problems.iter().for_each(|problem| tracing::debug!("{problem}"));
        for exported in access.current().dropped_by(&old) {
            tracing::info!("serving {}, which is now mounted", escaped(&exported.path));
        }
    }
}
