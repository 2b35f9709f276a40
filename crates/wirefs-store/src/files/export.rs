//! Exported folders.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::{fmt, io};

use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, Mode, OFlags};
use wirefs_sys::sync::SharedRwLock;

use super::handle::{ExportId, Handle, Proof, Signer};
use super::name::PATH_ONLY;
use super::volume::Volume;
use crate::attributes::Kind;
use crate::error::{Error, Result};
use crate::state::{Key, Purpose};
use crate::status::{Mount, Status, stat_at};

/// An exported folder. Once removed, it holds no descriptor.
pub struct Export {
    path: PathBuf,
    root: Handle,
    pub(crate) mount: Mount,
    is_mount_point: bool,
    removed: AtomicBool,
    volumes: SharedRwLock<Option<Volumes>>,
    pub(crate) signer: Signer,
}

struct Volumes {
    own: Arc<Volume>,
    /// Only open files keep these alive, so that an idle one can be unmounted.
    nested: FxHashMap<u32, Weak<Volume>>,
}

impl ExportId {
    /// `path` is the real path.
    pub(crate) fn of(key: Key, path: &Path, fsid: Option<&str>) -> Self {
        Self(match fsid {
            Some(fsid) => key.hash(Purpose::ExportFsid, 0, fsid.as_bytes()),
            None => key.hash(Purpose::ExportPath, 0, path.as_os_str().as_bytes()),
        })
    }
}

impl Export {
    pub(crate) fn open(key: Key, path: &Path, fsid: Option<&str>) -> io::Result<Self> {
        let path = std::fs::canonicalize(path)?;
        let id = ExportId::of(key, &path, fsid);
        let root = rustix::fs::open(&path, PATH_ONLY | OFlags::DIRECTORY, Mode::empty())?;
        let above = stat_at(&root, c"..", AtFlags::STATX_DONT_SYNC);
        let own = Arc::new(Volume::open(id, 0, root)?);
        tracing::debug!(?path, traits = ?own.traits, "opened an export");
        let signer = Signer { key, export: id, root_fileid: own.root_fileid };
        Ok(Self {
            is_mount_point: path.parent().is_none()
                || above.is_ok_and(|above| above.stx_mnt_id != own.mount.id),
            path,
            root: signer.make(0, own.root_fileid, Kind::Directory, Proof::Root),
            mount: own.mount,
            removed: AtomicBool::new(false),
            volumes: SharedRwLock::new(Some(Volumes { own, nested: FxHashMap::default() })),
            signer,
        })
    }

    pub(crate) fn is_same_folder_as(&self, other: &Self) -> bool {
        self.folder() == other.folder() && self.path == other.path
    }

    #[inline]
    pub fn id(&self) -> ExportId {
        self.signer.export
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
        (self.mount, self.root.fileid())
    }

    pub(crate) fn open_volume(&self, number: u32) -> Result<Option<Arc<Volume>>> {
        let volumes = self.volumes.read();
        let volumes = volumes.as_ref().ok_or(Error::Stale)?;
        Ok(match number {
            0 => Some(Arc::clone(&volumes.own)),
            _ => volumes.nested.get(&number).and_then(Weak::upgrade),
        })
    }

    pub(crate) fn own_volume(&self) -> Result<Arc<Volume>> {
        self.open_volume(0)?.ok_or(Error::Stale)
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

/// A folder's mount and inode number.
type Folder = (Mount, u64);

#[derive(Default)]
pub(crate) struct Exports(SharedRwLock<ExportTables>);

#[derive(Default)]
struct ExportTables {
    by_id: FxHashMap<ExportId, Arc<Export>>,
    by_folder: FxHashMap<Folder, Vec<Arc<Export>>>,
}

impl Exports {
    /// The export whose root is this folder.
    pub(crate) fn at(&self, status: &Status) -> Option<Arc<Export>> {
        self.0.read().by_folder.get(&(Mount::of(status), status.stx_ino))?.last().cloned()
    }

    pub(crate) fn with_id(&self, id: ExportId) -> Option<Arc<Export>> {
        self.0.read().by_id.get(&id).cloned()
    }

    pub(crate) fn add(&self, export: &Arc<Export>) {
        let mut tables = self.0.write();
        tables.by_id.insert(export.id(), Arc::clone(export));
        tables.by_folder.entry(export.folder()).or_default().push(Arc::clone(export));
    }

    /// False if it was removed before.
    pub(crate) fn remove(&self, export: &Export) -> bool {
        if export.removed.swap(true, Ordering::SeqCst) {
            return false;
        }
        let mut tables = self.0.write();
        tables.by_id.remove(&export.id());
        let mut others = tables.by_folder.remove(&export.folder()).unwrap_or_default();
        others.retain(|other| other.id() != export.id());
        if !others.is_empty() {
            tables.by_folder.insert(export.folder(), others);
        }
        drop(tables);
        let _volumes = export.volumes.write().take();
        true
    }
}
