//! Exported folders.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::{fmt, io};

use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags, Statx, StatxAttributes};
use wirefs_sys::sync::SharedRwLock;

use super::handle::{Proof, Seal};
use super::name::PATH_ONLY;
use super::volume::{Place, Volume};
use crate::attributes::stat;
use crate::state::Purpose;
use crate::store::Shared;
use crate::{Error, Handle, Kind, Result};

/// Lasts as long as the state folder, and the export's path or `fsid=`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExportId(pub u64);

impl ExportId {
    pub(crate) fn fsid(self, volume: u32) -> u64 {
        self.0 ^ u64::from(volume)
    }
}

/// An exported folder. Once removed, it holds no descriptor.
pub struct Export {
    path: PathBuf,
    root: Handle,
    place: Place,
    is_mount_point: bool,
    removed: AtomicBool,
    volumes: SharedRwLock<Option<Volumes>>,
    pub(crate) seal: Seal,
}

struct Volumes {
    own: Arc<Volume>,
    /// Only open files keep these alive, so that an idle one can be unmounted.
    nested: FxHashMap<u32, Weak<Volume>>,
}

impl Export {
    #[inline]
    pub fn id(&self) -> ExportId {
        self.seal.export
    }

    /// The real path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn root(&self) -> Handle {
        self.root
    }

    /// Whether the folder was the root of a mount when it was added.
    pub fn is_mount_point(&self) -> bool {
        self.is_mount_point
    }

    #[inline]
    pub(crate) fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Acquire)
    }

    fn folder(&self) -> Folder {
        (self.place, self.root.fileid())
    }

    pub(crate) fn open_volume(&self, number: u32) -> Result<Option<Arc<Volume>>> {
        let volumes = self.volumes.read();
        let volumes = volumes.as_ref().ok_or(Error::Stale)?;
        Ok(match number {
            0 => Some(Arc::clone(&volumes.own)),
            _ => volumes.nested.get(&number).and_then(Weak::upgrade),
        })
    }

    pub(crate) fn add_volume(&self, volume: Volume) -> Result<Arc<Volume>> {
        let volume = Arc::new(volume);
        let mut volumes = self.volumes.write();
        volumes.as_mut().ok_or(Error::Stale)?.nested.insert(volume.number, Arc::downgrade(&volume));
        Ok(volume)
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Export").field("id", &self.id()).field("path", &self.path).finish()
    }
}

/// A folder's place and inode number.
type Folder = (Place, u64);

#[derive(Default)]
pub(crate) struct Exports(SharedRwLock<ExportTables>);

#[derive(Default)]
struct ExportTables {
    by_id: FxHashMap<ExportId, Arc<Export>>,
    by_folder: FxHashMap<Folder, Vec<Arc<Export>>>,
}

impl Exports {
    /// The export whose root is this folder.
    pub(crate) fn at(&self, status: &Statx) -> Option<Arc<Export>> {
        self.0.read().by_folder.get(&(Place::of(status), status.stx_ino))?.last().cloned()
    }
}

impl Shared {
    pub(crate) fn add_export(&self, path: &Path, fsid: Option<&str>) -> io::Result<Arc<Export>> {
        let export = Arc::new(self.open_export(path, fsid)?);
        let known = self.exports.0.read().by_id.get(&export.id()).cloned();
        if let Some(known) = known {
            if known.folder() == export.folder() && known.path == export.path {
                return Ok(known);
            }
            self.remove_export(&known);
        }
        let mut tables = self.exports.0.write();
        tables.by_id.insert(export.id(), Arc::clone(&export));
        tables.by_folder.entry(export.folder()).or_default().push(Arc::clone(&export));
        Ok(export)
    }

    fn open_export(&self, path: &Path, fsid: Option<&str>) -> io::Result<Export> {
        let path = std::fs::canonicalize(path)?;
        let key = self.state.key;
        let id = ExportId(match fsid {
            Some(fsid) => key.hash(Purpose::ExportFsid, 0, fsid.as_bytes()),
            None => key.hash(Purpose::ExportPath, 0, path.as_os_str().as_bytes()),
        });
        let root = rustix::fs::open(&path, PATH_ONLY | OFlags::DIRECTORY, Mode::empty())?;
        let status = stat(&root).map_err(io::Error::other)?;
        let own = Arc::new(Volume::open(id, 0, root).map_err(io::Error::other)?);
        tracing::debug!(?path, traits = ?own.traits, "opened an export");
        let seal = Seal { key, export: id, root_fileid: own.root_fileid };
        Ok(Export {
            path,
            root: seal.make(0, own.root_fileid, Kind::Directory, Proof::Root),
            place: own.place,
            is_mount_point: status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            removed: AtomicBool::new(false),
            volumes: SharedRwLock::new(Some(Volumes { own, nested: FxHashMap::default() })),
            seal,
        })
    }

    pub(crate) fn remove_export(&self, export: &Export) {
        if export.removed.swap(true, Ordering::SeqCst) {
            return;
        }
        let mut tables = self.exports.0.write();
        tables.by_id.remove(&export.id());
        let mut others = tables.by_folder.remove(&export.folder()).unwrap_or_default();
        others.retain(|other| other.id() != export.id());
        if !others.is_empty() {
            tables.by_folder.insert(export.folder(), others);
        }
        drop(tables);
        let _volumes = export.volumes.write().take();
        self.close_where(|node| node.handle.export() == export.id());
    }
}
