//! The exports in force.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use wirefs_store::{Export, ExportId, Store};

use crate::config::{Entry, Folder, Problem};
use crate::watch::{ExportSlot, Watch};

/// One served path.
pub(crate) struct Exported {
    /// Where clients see it. It is absolute, and holds no symbolic link.
    pub path: PathBuf,
    pub id: ExportId,
    pub export: Arc<Export>,
    pub(super) entries: Vec<Entry>,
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
}

impl Table {
    /// Opens each folder that is ready, and adds to `problems` for each that cannot be opened.
    pub fn open(
        folders: &[Folder],
        store: &Store,
        watch: &Watch,
        problems: &mut Vec<Problem>,
    ) -> Self {
        Self::default().extended(folders, store, watch, problems)
    }

    /// Like [`open`](Self::open), but a path in this table goes on serving the folder that it has.
    pub fn extended(
        &self,
        folders: &[Folder],
        store: &Store,
        watch: &Watch,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let mut exports = Vec::new();
        let mut fsids = HashSet::new();
        for folder in folders {
            // Two folders must never share an id, so a second user of an fsid goes by its path.
            let fsid = folder.entries.iter().find_map(|entry| entry.options.fsid);
            let fsid = fsid.filter(|&fsid| fsids.insert(fsid)).map(|fsid| fsid.to_string());
            let opened = match self.holds(&folder.path) {
                Some(exported) => Ok(exported.export.clone()),
                None if folder.ready_device().is_none() => continue,
                None => store.add_export(&folder.real_path, fsid.as_deref()),
            };
            match opened {
                Ok(export) => exports.push(Exported {
                    path: folder.path.clone(),
                    id: export.id(),
                    export,
                    entries: folder.entries.clone(),
                    slot: watch.export_slot(&folder.path),
                }),
                Err(error) => problems.push(folder.not_served(error)),
            }
        }
        exports.sort_by_key(|exported| exported.served().next().is_none());
        let listed = exports.partition_point(|exported| exported.served().next().is_some());
        let by_id = exports.iter().enumerate().map(|(index, it)| (it.id, index)).collect();
        Self { generation: 0, exports, listed, by_id }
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
        self.at(path).or_else(|| self.exports[self.listed..].iter().find(|it| it.path == path))
    }

    /// The exports of this table that `next` does not keep.
    pub fn dropped_by<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a Exported> {
        let is_kept = |old: &Exported| {
            next.get(old.id).is_some_and(|new| Arc::ptr_eq(&new.export, &old.export))
        };
        self.exports.iter().filter(move |old| !is_kept(old))
    }
}
