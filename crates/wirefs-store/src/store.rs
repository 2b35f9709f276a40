//! The store as a whole: what all threads share, and the thread that closes idle files.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::fs::{Access, Mode};
use wirefs_sys::sync::SharedMutex;

use crate::calls::sorted::Listings;
use crate::changes::Changes;
use crate::files::export::Exports;
use crate::files::names::Names;
use crate::identity::ServerUser;
use crate::open::descriptor::Descriptors;
use crate::open::nodes::Nodes;
use crate::open::sync::Verifier;
use crate::state::{State, random};
use crate::{Cache, Errno, Export, Result, SetupError};

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// The files that a server exports. Clones share everything.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) user: ServerUser,
    pub(crate) verifier: Arc<Verifier>,
    pub(crate) changes: Changes,
    pub(crate) descriptors: Descriptors,
    pub(crate) exports: Exports,
    pub(crate) nodes: Arc<Nodes>,
    pub(crate) names: Names,
    pub(crate) listings: Listings,
    /// Lets one search for a moved file run at a time.
    pub(crate) searching: SharedMutex<()>,
    /// Last, so that the folder stays locked until the files are closed.
    pub(crate) state: State,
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
        let state = State::open(state)?;
        let unusable = |cause| SetupError::state(&state.folder, cause);
        let descriptors = Descriptors::new()?;
        let trial = wirefs_sys::files::may_access(descriptors.folder(), Access::EXISTS);
        if matches!(trial, Err(Errno::NOSYS | Errno::PERM)) {
            return Err(SetupError::new(
                "the faccessat2 system call is missing or forbidden; use Linux 5.8 or later",
            ));
        }
        rustix::process::umask(Mode::empty());
        let shared = Arc::new(Shared {
            user: ServerUser::current()?,
            verifier: Arc::new(Verifier::new(random().map_err(unusable)?)),
            changes: Changes::new(),
            descriptors,
            exports: Exports::default(),
            nodes: Arc::new(Nodes::new()),
            names: Names::open(&state.folder).map_err(unusable)?,
            listings: Listings::default(),
            searching: SharedMutex::new(()),
            state,
        });
        let store = Arc::downgrade(&shared);
        let sweeper = std::thread::Builder::new()
            .name("wirefs-sweep".into())
            .spawn(move || keep_sweeping(&store))
            .map_err(|cause| SetupError::new(format!("cannot start a thread: {cause}")))?;
        shared.nodes.set_sweeper(sweeper.thread().clone());
        Ok(Self(shared))
    }

    /// The store keeps `identity`, `lock`, `names` and `mounts` there; other names are free.
    pub fn state_folder(&self) -> &Path {
        &self.0.state.folder
    }

    /// Random, and the same for as long as the state folder lasts.
    pub fn server_id(&self) -> [u8; 16] {
        self.0.state.server_id
    }

    /// Changes at every start, and whenever unstable data may have been lost.
    pub fn write_verifier(&self) -> [u8; 8] {
        self.0.verifier.get()
    }

    /// False for an ordinary user: then every caller gets that user's rights.
    pub fn acts_as_caller(&self) -> bool {
        self.0.user.is_root()
    }

    /// Exports a folder, which may wait for its disk.
    ///
    /// The export's id comes from `fsid` if given, else from the folder's real path. Adding the
    /// same folder again returns the same export. The same id on another folder, or after
    /// something was mounted there, replaces the old export.
    pub fn add_export(&self, path: &Path, fsid: Option<&str>) -> Result<Arc<Export>, SetupError> {
        self.0.add_export(path, fsid).map_err(|cause| SetupError::export(path, cause))
    }

    /// Closes the export's descriptors in every thread's cache, so that it can be unmounted. Later
    /// calls on it are stale. A [`LockFile`](crate::LockFile) stays open until it is dropped.
    pub fn remove_export(&self, export: &Export) {
        self.0.remove_export(export);
    }

    /// A cache for one thread.
    pub fn cache(&self) -> Cache {
        Cache::new(Arc::clone(&self.0))
    }

    /// Closes idle files, and says whether any are left to close later. The store's own thread
    /// does this for as long as the answer is yes, and sleeps otherwise.
    pub fn sweep(&self) -> bool {
        self.0.listings.sweep() | self.0.close_idle()
    }

    /// How many descriptors the cache holds.
    pub fn open_descriptors(&self) -> usize {
        self.0.descriptors.cached.in_use()
    }
}

/// Ends when the store does. Whatever gives the sweep new work unparks this thread.
fn keep_sweeping(store: &Weak<Shared>) {
    loop {
        match store.upgrade().map(|shared| Store(shared).sweep()) {
            Some(true) => {}
            Some(false) => std::thread::park(),
            None => return,
        }
        std::thread::sleep(SWEEP_INTERVAL);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close_where(|_| true);
        self.nodes.wake_sweeper();
    }
}
