//! Puts a list of exports in force.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wirefs_sys::sync::SharedMutex;

use super::etab::Etab;
use super::mounts;
use crate::access::Table;
use crate::config::{Config, ExportList, Folder, Problem, Severity, Sources, escaped};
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

/// Keeps the table of exports in step with the files and the mounts. No step waits more than a few
/// seconds for a disk.
pub(crate) struct Exporter {
    service: Arc<NfsService>,
    /// The exports as last read. Holding this lock is the right to change the table.
    folders: SharedMutex<Vec<Folder>>,
    /// Taken after `folders`.
    etab: Option<SharedMutex<Etab>>,
}

impl Exporter {
    pub(super) fn start(
        service: Arc<NfsService>,
        folders: Vec<Folder>,
        etab: Option<Etab>,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let exporter =
            Self { service, folders: SharedMutex::new(folders), etab: etab.map(SharedMutex::new) };
        exporter.install(&exporter.folders.lock(), |_| true, problems);
        exporter
    }

    /// When this returns, nothing holds a removed export open, unless its disk hangs.
    fn install(
        &self,
        folders: &[Folder],
        reopens: impl Fn(&Path) -> bool,
        problems: &mut Vec<Problem>,
    ) {
        let NfsService { access, store, watch, nfs4, nlm, .. } = &*self.service;
        let old = access.current();
        access.install(old.revised(folders, store, watch, reopens, problems));
        let new = access.current();
        let dropped: Vec<_> = old.dropped_by(&new).map(|exported| &*exported.export).collect();
        dropped.iter().for_each(|export| nfs4.forget_export(export.id()));
        let ids: HashSet<_> = dropped.iter().map(|export| export.id()).collect();
        nlm.forget_exports(|id| ids.contains(&id));
        store.remove_exports(&dropped);
    }

    pub(crate) fn reload(&self, config: &Config) -> Reloaded {
        let mut folders = self.folders.lock();
        let sources = Sources::read(config);
        let (shared, list) = (
            self.etab.as_ref().map(|_| sources.clone()),
            ExportList::of(sources, config, &folders),
        );
        let (applied, mut problems) = (list.is_well_formed(), list.problems);
        if applied {
            *folders = list.folders;
            self.install(&folders, |_| true, &mut problems);
            if let Some((etab, sources)) = self.etab.as_ref().zip(shared) {
                etab.lock().reset(sources);
            }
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

    /// Call once this is known to be the host's NFS server.
    pub(super) fn publish_etab(&self) {
        self.etab.iter().for_each(|etab| etab.lock().publish());
    }

    pub(super) fn follow_etab(&self, config: &Config) {
        let mut folders = self.folders.lock();
        let Some(sources) = self.etab.as_ref().and_then(|it| it.lock().take_change(config)) else {
            return;
        };
        let mut list = ExportList::of(sources, config, &folders);
        *folders = list.folders;
        self.install(&folders, |_| true, &mut list.problems);
        list.problems.iter().for_each(Problem::log);
        let exports = self.service.access.current().exports().len();
        tracing::info!("exportfs changed the exports: {exports} in force");
    }

    /// Serves the folders that have become ready, and the disks that have been mounted on exported
    /// folders. It reads no file, since one may be half edited, and passes over NFS mounts, since a
    /// client on this host may mount over an export.
    pub(super) fn follow_mounts(&self) {
        let (folders, old) = (self.folders.lock(), self.service.access.current());
        let disks = mounts::all().into_iter().filter(|it| !it.file_system.starts_with("nfs"));
        let disks: HashSet<_> = disks.map(|mounted| mounted.path).collect();
        let is_covered = |path: &Path| {
            old.holds(path)
                .is_some_and(|it| !it.export.is_mount_point() && disks.contains(it.export.path()))
        };
        let is_due = |it: &Folder| old.holds(&it.path).is_none() || is_covered(&it.path);
        let due: Vec<_> = folders.iter().filter(|it| is_due(it)).cloned().collect();
        if !Table::can_open_any(&due, &self.service.store) {
            return;
        }
        let mut problems = Vec::new();
        self.install(&folders, is_covered, &mut problems);
        problems.iter().for_each(|problem| tracing::debug!("{problem}"));
        for exported in self.service.access.current().dropped_by(&old) {
            tracing::info!("serving {}, which is now there", escaped(&exported.path));
        }
    }
}
