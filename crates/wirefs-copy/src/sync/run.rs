//! What a sync is asked to do, and what its tasks share.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::Filter;
use crate::contents::Transfer;
use crate::ends::client_of;
use crate::entry::Entry;
use crate::info::Info;
use crate::job::{Job, Keep};
use crate::servers::lock;
use crate::temporary::random;

/// The most data that has been sent and would be sent again after a kill, in KiB.
const UNRECORDED_KIB: usize = 56 << 10;
/// How many folders are compared at once, besides the first.
const EXTRA_WALKERS: usize = 7;

/// What shows that a file needs no copy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Compare {
    #[default]
    SizeAndTime,
    Contents,
    /// Every file is copied.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Copy,
    MakeFolder,
    /// Becomes a further name of a file that has been copied.
    Link,
    /// Only its attributes change.
    Update,
    Delete,
}

#[derive(Default)]
pub struct Plan {
    pub compare: Compare,
    pub deletes: bool,
    pub filter: Filter,
    /// Hears of each action before it is taken, with the path from the destination.
    pub announce: Option<Announce>,
}

pub type Announce = Box<dyn Fn(Action, &Path) + Send + Sync>;

/// The copy of a file with several names, once it has been made: its path, and its id.
pub(super) type FirstName = tokio::sync::Mutex<Option<(PathBuf, (u64, u64))>>;

/// How many of a file's names are still to come, and its copy.
type Linked = (u32, Arc<FirstName>);

pub(super) struct Run {
    pub transfer: Transfer,
    pub plan: Plan,
    /// Tells this run's unfinished files from another's.
    pub id: u32,
    pub source: Entry,
    pub source_id: u64,
    /// The top folder of the destination once it has been entered, and its inode number.
    pub destination: OnceLock<(Entry, u64)>,
    pub unrecorded: Arc<Semaphore>,
    pub walkers: Arc<Semaphore>,
    /// Each waits for a folder's files, and then sets its times.
    finishers: Mutex<JoinSet<()>>,
    to_prune: Mutex<BTreeSet<PathBuf>>,
    linked: Mutex<HashMap<(u64, u64), Linked>>,
}

impl Run {
    pub fn new(plan: Plan, job: &Arc<Job>, from: &Entry, info: &Info, to: &Entry) -> Self {
        // In a fixed order, the same one of a file's names is first in each run, and resumes.
        let walkers = if job.options.keep == Keep::ModesAndTimes { EXTRA_WALKERS } else { 0 };
        Self {
            transfer: Transfer { job: job.clone(), client: client_of([to, from]) },
            plan,
            id: random() as u32,
            source: from.clone(),
            source_id: info.file_id,
            destination: OnceLock::new(),
            unrecorded: Arc::new(Semaphore::new(UNRECORDED_KIB)),
            walkers: Arc::new(Semaphore::new(walkers)),
            finishers: Mutex::default(),
            to_prune: Mutex::default(),
            linked: Mutex::default(),
        }
    }

    pub fn job(&self) -> &Arc<Job> {
        &self.transfer.job
    }

    pub fn is_dry(&self) -> bool {
        self.job().options.dry_run
    }

    pub fn announce(&self, action: Action, path: &Path) {
        if let Some(announce) = &self.plan.announce {
            announce(action, if path.as_os_str().is_empty() { Path::new(".") } else { path });
        }
    }

    pub fn destination_shown(&self) -> PathBuf {
        self.destination.get().map(|(top, _)| top.shown.clone()).unwrap_or_default()
    }

    pub fn finish_later(&self, finisher: impl Future<Output = ()> + Send + 'static) {
        let mut finishers = lock(&self.finishers);
        while finishers.try_join_next().is_some() {}
        finishers.spawn(finisher);
    }

    pub async fn await_folders(&self) {
        let finishers = std::mem::take(&mut *lock(&self.finishers));
        finishers.join_all().await;
    }

    pub fn prune_later(&self, folder: &Path) {
        lock(&self.to_prune).insert(folder.into());
    }

    pub fn take_folders_to_prune(&self) -> BTreeSet<PathBuf> {
        std::mem::take(&mut *lock(&self.to_prune))
    }

    /// What the names of `file` share, if it has several and they are to be kept. It is forgotten
    /// with the last of them.
    pub fn first_name_of(&self, file: &Info) -> Option<Arc<FirstName>> {
        if file.links < 2 || self.job().options.keep == Keep::ModesAndTimes {
            return None;
        }
        let mut linked = lock(&self.linked);
        let (left, first) = linked.entry(file.id()).or_insert((file.links, Arc::default()));
        *left -= 1;
        if *left == 0 { linked.remove(&file.id()).map(|it| it.1) } else { Some(first.clone()) }
    }
}
