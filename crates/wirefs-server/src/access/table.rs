//! The exports in force.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use wirefs_store::{Export, ExportId, SetupError, Store};

use crate::config::{Entries, Entry, Folder, NO_ANSWER, Problem, Readiness};
use crate::patient::look_at;
use crate::watch::{ExportSlot, Watch};

/// One served path.
pub(crate) struct Exported {
    /// Where clients see it. It is absolute, and holds no symbolic link.
    pub path: PathBuf,
    pub id: ExportId,
    pub export: Arc<Export>,
    pub(super) entries: Arc<Entries>,
    pub(super) slot: ExportSlot,
}

impl Exported {
    /// Whom it admits, as `showmount -e` lists them.
    pub fn clients(&self) -> impl Iterator<Item = String> {
        self.served().map(|entry| entry.client.to_string())
    }

    pub fn served(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.options.refusal().is_none())
    }
}

/// A snapshot: a reload makes a new one.
#[derive(Default)]
pub(crate) struct Table {
    pub(super) generation: u64,
    /// Those that admit somebody come first, each part sorted by path. The others are still open
    /// in the store, so that a parent's `crossmnt` stops at them.
    exports: Vec<Exported>,
    listed: usize,
    by_id: FxHashMap<ExportId, usize>,
    /// The positions of those that are `fsid=0` for somebody.
    pub(super) roots: Vec<usize>,
    /// The ids of the folders that are listed and cannot be served yet. Their handles are not stale.
    pending: HashSet<ExportId>,
    takes_kerberos: bool,
}

enum Attempt {
    Opened(Export),
    NotReady(Readiness),
    Failed(SetupError),
}

/// Changes nothing, and gives up on a folder whose disk hangs.
fn try_each(folders: Vec<(Folder, Option<String>)>, store: &Store) -> Vec<Attempt> {
    let (jobs, store) =
        (folders.into_iter().map(|job| (job.0.real_path.clone(), job)), store.clone());
    let attempts = look_at(jobs.collect(), move |path, (folder, fsid)| match folder.readiness() {
        Readiness::Ready { .. } => {
            store.open_export(path, fsid.as_deref()).map_or_else(Attempt::Failed, Attempt::Opened)
        }
        other => Attempt::NotReady(other),
    });
    let silent = || Attempt::NotReady(Readiness::Unknown(NO_ANSWER.into()));
    attempts.into_iter().map(|attempt| attempt.unwrap_or_else(silent)).collect()
}

impl Table {
    #[cfg(test)]
    pub fn open(
        folders: &[Folder],
        store: &Store,
        watch: &Watch,
        problems: &mut Vec<Problem>,
    ) -> Self {
        Self::default().revised(folders, store, watch, |_| true, problems)
    }

    /// Opens each folder that is ready, and adds to `problems` for each that cannot be opened.
    ///
    /// A path in this table goes on serving the folder that it has, unless it `reopens` and its disk
    /// gives a clear answer.
    pub fn revised(
        &self,
        folders: &[Folder],
        store: &Store,
        watch: &Watch,
        reopens: impl Fn(&Path) -> bool,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let mut taken = HashSet::new();
        // Two folders must never share an id, so a second user of an fsid goes by its path.
        let fsid_of = |folder: &Folder| {
            let fsid = folder.entries.iter().find_map(|entry| entry.options.fsid);
            fsid.filter(|&fsid| taken.insert(fsid)).map(|fsid| fsid.to_string())
        };
        let all: Vec<_> = folders.iter().cloned().zip(folders.iter().map(fsid_of)).collect();
        let is_tried =
            |folder: &Folder| self.holds(&folder.path).is_none() || reopens(&folder.path);
        let tried = all.iter().filter(|(folder, _)| is_tried(folder)).cloned().collect();
        let mut attempts = try_each(tried, store).into_iter();
        let (mut exports, mut pending) = (Vec::new(), HashSet::new());
        for (folder, fsid) in all {
            let id = store.export_id(&folder.real_path, fsid.as_deref());
            let old =
                self.holds(&folder.path).filter(|old| old.id == id).map(|old| old.export.clone());
            let export = match is_tried(&folder).then(|| attempts.next()).flatten() {
                Some(Attempt::Opened(export)) => Some(store.adopt_export(export)),
                None | Some(Attempt::NotReady(Readiness::Unknown(_))) => old,
                Some(Attempt::NotReady(_)) => None,
                Some(Attempt::Failed(error)) if error.is_lasting() => {
                    problems.push(folder.not_served(error));
                    None
                }
                Some(Attempt::Failed(error)) => {
                    problems.extend(old.is_none().then(|| folder.not_answering(error)));
                    old
                }
            };
            let Some(export) = export else {
                pending.insert(id);
                continue;
            };
            let slot = watch.export_slot(&folder.path);
            exports.push(Exported {
                path: folder.path,
                id: export.id(),
                export,
                entries: folder.entries,
                slot,
            });
        }
        Self::index(exports, pending)
    }

    fn index(mut exports: Vec<Exported>, pending: HashSet<ExportId>) -> Self {
        exports.sort_by_cached_key(|exported| exported.served().next().is_none());
        let listed = exports.partition_point(|exported| exported.served().next().is_some());
        let by_id = exports.iter().enumerate().map(|(index, it)| (it.id, index)).collect();
        let is_root = |index: &usize| exports[*index].entries.iter().any(|it| it.options.is_root());
        let roots = (0..listed).filter(is_root).collect();
        let takes_kerberos = exports
            .iter()
            .flat_map(Exported::served)
            .any(|entry| entry.options.security.takes_kerberos());
        Self { generation: 0, exports, listed, by_id, roots, pending, takes_kerberos }
    }

    pub fn can_open_any(folders: &[Folder], store: &Store) -> bool {
        let attempts = try_each(folders.iter().map(|it| (it.clone(), None)).collect(), store);
        attempts.iter().any(|attempt| matches!(attempt, Attempt::Opened(_)))
    }

    pub fn is_pending(&self, id: ExportId) -> bool {
        self.pending.contains(&id)
    }

    pub fn takes_kerberos(&self) -> bool {
        self.takes_kerberos
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Moves on every reload.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Sorted by path.
    pub fn exports(&self) -> &[Exported] {
        &self.exports[..self.listed]
    }

    pub fn get(&self, id: ExportId) -> Option<&Exported> {
        self.by_id.get(&id).map(|&index| &self.exports[index])
    }

    pub fn at(&self, path: &Path) -> Option<&Exported> {
        let index = self.exports().binary_search_by(|it| it.path.as_path().cmp(path)).ok()?;
        Some(&self.exports[index])
    }

    /// Like [`at`](Self::at), but also finds an export that admits nobody.
    pub fn holds(&self, path: &Path) -> Option<&Exported> {
        let unlisted = &self.exports[self.listed..];
        self.at(path).or_else(|| {
            Some(&unlisted[unlisted.binary_search_by(|it| it.path.as_path().cmp(path)).ok()?])
        })
    }

    /// The exports of this table that `next` does not keep.
    pub fn dropped_by<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a Exported> {
        let is_kept = |old: &Exported| {
            next.get(old.id).is_some_and(|new| Arc::ptr_eq(&new.export, &old.export))
        };
        self.exports.iter().filter(move |old| !is_kept(old))
    }
}
