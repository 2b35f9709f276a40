//! The store as a whole: what all threads share, and the thread that finds idle files.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::fs::{Access, Mode};
use rustix::io::Errno;

use crate::alarm::Schedule;
use crate::attributes::FileId;
use crate::changes::Changes;
use crate::error::{Result, SetupError};
use crate::exclusive::CreateVerifiers;
use crate::files::catalog::Catalog;
use crate::files::export::{Export, Exports};
use crate::files::handle::ExportId;
use crate::files::names::Names;
use crate::files::proc::ProcFds;
use crate::identity::ServerUser;
use crate::listings::Listings;
use crate::open::descriptor::Descriptors;
use crate::open::folder_watch::FolderWatches;
use crate::open::leases::{Disturbance, Leases};
use crate::open::syncs::Verifier;
use crate::open::table::OpenFiles;
use crate::open::thread_files::ThreadFiles;
use crate::state::{SharedState, State, random};

/// How long an export may take to close its files before it is left to finish by itself.
const CLOSING_PATIENCE: Duration = Duration::from_secs(3);

/// The files that a server exports. Clones share everything.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) user: ServerUser,
    pub(crate) changes: Changes,
    pub(crate) open: Arc<OpenFiles>,
    pub(crate) watches: FolderWatches,
    pub(crate) leases: Leases,
    pub(crate) listings: Listings,
    pub(crate) create_verifiers: CreateVerifiers,
    pub(crate) catalog: Catalog,
}

/// One thread's way into the store. Keep one per thread.
pub struct Cache {
    pub(crate) files: ThreadFiles,
    pub(crate) store: Arc<Shared>,
}

impl Store {
    /// Creates or opens the state folder, and locks it against a second server.
    ///
    /// As root, this thread gives up `CAP_SYS_RESOURCE` and `CAP_FSETID`: call it before opening an
    /// RDMA device, and start the loops afterwards.
    ///
    /// Sets the process's umask to 0. The descriptor cache takes its size from `RLIMIT_NOFILE`, so
    /// raise that first.
    pub fn open(state: &Path) -> Result<Self, SetupError> {
        Self::open_sharing(state, None)
    }

    /// The same for one of several servers that take each other's handles.
    pub fn open_sharing(state: &Path, shared: Option<SharedState<'_>>) -> Result<Self, SetupError> {
        let state = State::open(state, shared)?;
        let unusable = |cause| SetupError::state(&state.folder, cause);
        let proc = ProcFds::open()?;
        let trial = wirefs_sys::files::may_access(proc.as_fd(), Access::EXISTS);
        if matches!(trial, Err(Errno::NOSYS | Errno::PERM)) {
            return Err(SetupError::new(
                "the faccessat2 system call is missing or forbidden; use Linux 5.8, RHEL 8.5 or later",
            ));
        }
        rustix::process::umask(Mode::empty());
        let names = Arc::new(Names::open(&state.folder).map_err(unusable)?);
        let verifier = Verifier::new(random().map_err(unusable)?);
        let descriptors = Descriptors::new(proc.as_fd());
        let shared = Arc::new(Shared {
            user: ServerUser::current()?,
            changes: Changes::new(),
            open: Arc::new(OpenFiles::new(descriptors, verifier, Arc::clone(&names))),
            watches: FolderWatches::default(),
            leases: Leases::default(),
            listings: Listings::default(),
            create_verifiers: CreateVerifiers::new(state.key),
            catalog: Catalog { exports: Exports::default(), names, proc, state },
        });
        let (store, open) = (Arc::downgrade(&shared), Arc::clone(&shared.open));
        let sweeper = std::thread::Builder::new()
            .name("wirefs-sweep".into())
            .spawn(move || keep_sweeping(&store, &open))
            .map_err(|cause| SetupError::new(format!("cannot start a thread: {cause}")))?;
        shared.open.sweep.wakes(sweeper.thread().clone());
        Ok(Self(shared))
    }

    /// The store keeps `identity`, `lock`, `names` and `mounts` there; other names are free.
    pub fn state_folder(&self) -> &Path {
        &self.0.catalog.state.folder
    }

    /// Random, and the same for as long as the state folder lasts.
    pub fn server_id(&self) -> [u8; 16] {
        self.0.catalog.state.server_id
    }

    /// Changes at every start, and whenever unstable data may have been lost.
    pub fn write_verifier(&self) -> [u8; 8] {
        self.0.open.verifier.get()
    }

    /// False for an ordinary user: then every caller gets that user's rights.
    pub fn acts_as_caller(&self) -> bool {
        self.0.user.is_root()
    }

    /// The id that [`add_export`](Self::add_export) gives to a real path. Touches no disk.
    pub fn export_id(&self, real_path: &Path, fsid: Option<&str>) -> ExportId {
        ExportId::of(self.0.catalog.state.key, real_path, fsid)
    }

    /// Exports a folder, which may wait for its disk.
    ///
    /// The export's id comes from `fsid` if given, else from the folder's real path. Adding the
    /// same folder again returns the same export. The same id on another folder, or after
    /// something was mounted there, replaces the old export.
    pub fn add_export(&self, path: &Path, fsid: Option<&str>) -> Result<Arc<Export>, SetupError> {
        Ok(self.adopt_export(self.open_export(path, fsid)?))
    }

    /// The half of [`add_export`](Self::add_export) that may wait. It changes nothing.
    pub fn open_export(&self, path: &Path, fsid: Option<&str>) -> Result<Export, SetupError> {
        Export::open(self.0.catalog.state.key, path, fsid)
            .map_err(|cause| SetupError::export(path, &cause))
    }

    /// The other half.
    pub fn adopt_export(&self, export: Export) -> Arc<Export> {
        let exports = &self.0.catalog.exports;
        match exports.with_id(export.id()) {
            Some(known) if known.is_same_folder_as(&export) => return known,
            Some(known) => self.remove_export(&known),
            None => {}
        }
        let export = Arc::new(export);
        exports.add(&export);
        export
    }

    /// Closes the export's descriptors in every thread's cache, so that it can be unmounted. Later
    /// calls on it fail. A [`LockFile`](crate::LockFile) stays open until it is dropped.
    pub fn remove_export(&self, export: &Export) {
        self.remove_exports(&[export]);
    }

    /// Waits a few seconds at most, however many of them hang.
    pub fn remove_exports(&self, exports: &[&Export]) {
        let removed = exports.iter().filter(|export| self.0.catalog.exports.remove(export));
        let ids: rustc_hash::FxHashSet<_> = removed.map(|export| export.id()).collect();
        if !ids.is_empty() {
            self.0.open.close_exports(|id| ids.contains(&id), CLOSING_PATIENCE);
        }
    }

    /// Syncs and closes every file. False if an export has not answered within `patience`.
    pub fn close_files(&self, patience: Duration) -> bool {
        self.0.open.close_exports(|_| true, patience)
    }

    /// Makes leases possible. `listener` hears of every disturbance, on any thread, and must not
    /// wait. Call this once.
    pub fn watch_leases(&self, listener: impl Fn(FileId, Disturbance) + Send + Sync + 'static) {
        if let Err(error) = self.0.leases.start(Box::new(listener)) {
            tracing::warn!(
                "cannot watch files for local changes: {error}; no delegations are granted until \
                 fs.inotify.max_user_instances is raised and the server is restarted"
            );
        }
    }

    /// A cache for one thread.
    pub fn cache(&self) -> Cache {
        Cache { files: self.0.open.for_thread(), store: Arc::clone(&self.0) }
    }

    /// Has idle files closed, and says whether any are left to close later. The store's own thread
    /// does this for as long as the answer is yes, and sleeps otherwise. Touches no disk.
    pub fn sweep(&self) -> bool {
        self.0.watches.changed_locally(|folder| self.0.changes.note_local(folder));
        self.0.listings.sweep() | self.0.open.close_idle()
    }

    /// How many descriptors the cache holds.
    pub fn open_descriptors(&self) -> usize {
        self.0.open.descriptors.cached.in_use()
    }
}

/// Ends when the store does.
fn keep_sweeping(store: &Weak<Shared>, open: &OpenFiles) {
    let mut schedule = Schedule::default();
    while store.strong_count() > 0 {
        if !open.sweep.sleep(&mut schedule) {
            open.close_released();
        } else if store.upgrade().is_some_and(|shared| Store(shared).sweep()) {
            open.sweep.soon();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.open.close_exports(|_| true, CLOSING_PATIENCE);
        self.open.sweep.at_once();
    }
}
