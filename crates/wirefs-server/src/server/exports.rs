//! Puts a list of exports in force.

use serde::{Deserialize, Serialize};

use super::Running;
use crate::access::Table;
use crate::config::{ExportList, Folder, Problem, Severity};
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
    let old = service.access.current();
    service.access.install(Table::open(folders, &service.store, &service.watch, problems));
    let new = service.access.current();
    for exported in old.dropped_by(&new) {
        service.store.remove_export(&exported.export);
        service.nfs4.forget_export(exported.id);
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

    /// Serves what a mount has made ready, or has covered. It reads no file: one may be half edited.
    pub(super) fn follow_mounts(&self) {
        let folders = self.folders.lock();
        let old = self.service.access.current();
        let is_out_of_date = |folder: &Folder| {
            let served = old.holds(&folder.path);
            served.map(|exported| exported.inode) != folder.ready_inode()
        };
        if !folders.iter().any(is_out_of_date) {
            return;
        }
        let mut problems = Vec::new();
        install(&self.service, &folders, &mut problems);
        problems.iter().for_each(|problem| tracing::debug!("{problem}"));
        let new = self.service.access.current();
        for exported in new.dropped_by(&old) {
            tracing::info!("serving {} as now mounted", crate::config::escaped(&exported.path));
        }
    }
}
