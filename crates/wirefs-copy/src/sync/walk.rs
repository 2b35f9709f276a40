//! Comparing a folder with its copy, and starting what is needed for each name.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use tokio::task::JoinSet;

use super::Table;
use super::filter::Scope;
use super::partial::{Partial, remove_stray};
use super::run::{Action, Run};
use super::update::{Item, Linked, looks_current, update};
use crate::attributes::OWNER_BITS;
use crate::entry::{Entry, MAX_DEPTH, too_deep};
use crate::failure::{At, Failure, Result};
use crate::info::Info;
use crate::tree::check_count;

/// What a folder's owner needs to list it.
const READ_BITS: u32 = 0o500;

struct Walker<'a> {
    run: &'a Arc<Run>,
    /// Both ends have been entered, unless a dry run has not made the folder.
    folder: Item,
    exists: bool,
    is_new: bool,
    /// Its names, its mode or its times may have changed.
    is_touched: bool,
    table: Table,
    /// How many names are to be in it, and how many of those it did not have.
    counts: (usize, usize),
    files: JoinSet<()>,
    subfolders: Vec<(OsString, Info, Option<Info>)>,
}

/// Returns when every folder below has been compared. Files may still be on their way.
pub(super) fn sync_folder(run: &Arc<Run>, folder: Item) -> BoxFuture<'_, Result<()>> {
    Box::pin(async move {
        let from = folder.from.enter().await?;
        check_nesting(run, &from, &folder).await?;
        let (mut listing, shown) = (from.list().await?, from.shown.clone());
        // A source that cannot be read gets no folder at the destination.
        let mut entries = listing.next().await.at(&shown)?;
        let mut walker = Walker::open(run, Item { from, ..folder }).await?;
        let compare = async {
            while !entries.is_empty() {
                for (name, info) in entries {
                    run.job().check()?;
                    walker.visit(name, info).await?;
                }
                entries = listing.next().await.at(&shown)?;
            }
            walker.sweep().await
        };
        run.job().note(compare.await);
        drop(listing);
        walker.table = Table::default();
        walker.descend().await;
        walker.finish().await;
        Ok(())
    })
}

/// Either tree may hold the other, since a server's folder can be this host's too.
async fn check_nesting(run: &Run, from: &Entry, folder: &Item) -> Result<()> {
    let refuse = |at: &Entry, cause| Err(Failure::new(&at.shown, ErrorKind::InvalidInput, cause));
    let Some((top, top_id)) = run.destination.get() else { return Ok(()) };
    if folder.path.iter().count() >= MAX_DEPTH {
        return Err(too_deep(&from.shown));
    }
    if folder.info.file_id == *top_id && from.is_same_as(top).await? {
        return refuse(from, "cannot copy a folder into itself");
    }
    let may_be_source = folder.found.is_some_and(|found| found.file_id == run.source_id);
    if may_be_source && folder.to.is_same_as(&run.source).await? {
        return refuse(&folder.to, "it is the source, which is not to be changed");
    }
    Ok(())
}

impl<'a> Walker<'a> {
    async fn open(run: &'a Arc<Run>, mut folder: Item) -> Result<Self> {
        let existing = folder.found.filter(Info::is_dir);
        let (mut table, mut is_touched) = (Table::default(), existing.is_none());
        if let Some(found) = existing {
            if found.mode & READ_BITS != READ_BITS && !run.is_dry() {
                folder.to.allow(OWNER_BITS, found.mode).await;
                is_touched = true;
            }
            folder.to = folder.to.enter().await?;
            table = Table::read(&folder.to).await?;
        } else {
            run.announce(Action::MakeFolder, &folder.path);
            if folder.found.is_some() && !run.is_dry() {
                folder.to.remove_file().await?;
            }
            if !run.is_dry() {
                folder.to =
                    folder.to.make_and_enter(run.job().first_mode_for(&folder.info)).await?.0;
            }
        }
        let exists = existing.is_some() || !run.is_dry();
        if exists && folder.path.as_os_str().is_empty() {
            let _ = run.destination.set((folder.to.clone(), folder.to.info().await?.file_id));
        }
        let (is_new, files, subfolders) = (existing.is_none(), JoinSet::new(), Vec::new());
        Ok(Self {
            run,
            folder,
            exists,
            is_new,
            is_touched,
            table,
            counts: (0, 0),
            files,
            subfolders,
        })
    }

    /// An earlier run may have left the folder read-only.
    async fn touch(&mut self) {
        if let (false, false, Some(found)) = (self.is_touched, self.run.is_dry(), self.folder.found)
        {
            self.folder.to.allow(OWNER_BITS, found.mode).await;
        }
        self.is_touched = true;
    }

    fn item(&self, name: &OsString, info: Info, found: Option<Info>) -> Item {
        let (from, to) = (self.folder.from.child(name), self.folder.to.child(name));
        Item { from, info, to, found, path: self.folder.path.join(name), partials: Vec::new() }
    }

    async fn visit(&mut self, name: OsString, info: Info) -> Result<()> {
        let (run, job) = (self.run, self.run.job());
        let (found, partials) = (self.table.take(&name), self.table.take_partials(&name));
        let scope = run.plan.filter.visit(&self.folder.path.join(&name), info.is_dir());
        if scope == Scope::Outside || Partial::parse(&name).is_some() {
            return Ok(());
        }
        if info.kind != wirefs_client::FileKind::Other {
            self.counts = (self.counts.0 + 1, self.counts.1 + usize::from(found.is_none()));
        }
        if info.is_dir() {
            if !found.is_some_and(|found| found.is_dir()) {
                self.touch().await;
            }
            self.remove_strays(partials.into_iter().map(|(partial, _)| partial)).await;
            self.subfolders.push((name, info, found));
            return Ok(());
        }
        let is_current = |found| looks_current(run, &info, &found) && job.is_aligned(&info, &found);
        if partials.is_empty() && found.is_some_and(is_current) {
            job.progress.unchanged.fetch_add(1, Relaxed);
            return Ok(());
        }
        self.touch().await;
        let (item, permit) =
            (Item { partials, ..self.item(&name, info, found) }, job.admit_file().await?);
        let (run, linked) = (run.clone(), Linked::of(run, &info));
        while self.files.try_join_next().is_some() {}
        self.files.spawn(async move {
            run.job().note(update(&run, item, linked).await);
            drop(permit);
        });
        Ok(())
    }

    async fn remove_strays(&mut self, strays: impl IntoIterator<Item = Partial>) {
        for partial in strays {
            if !self.run.is_dry() {
                self.touch().await;
                let stray = self.folder.to.child(partial.to_string().as_ref());
                self.run.job().note(remove_stray(&stray).await);
            }
        }
    }

    /// Deals with what only the destination has, once the whole source has been listed.
    async fn sweep(&mut self) -> Result<()> {
        let (plan, path) = (&self.run.plan, &self.folder.path);
        if !plan.filter.covers(path) {
            return Ok(());
        }
        let is_extra =
            |(name, found): (_, &Info)| !plan.filter.excludes(&path.join(name), found.is_dir());
        if plan.deletes && self.table.unmatched().any(is_extra) {
            self.run.prune_later(path);
        }
        let strays = self.table.take_other_partials();
        self.remove_strays(strays).await;
        Ok(())
    }

    /// A subfolder gets a task of its own while there are walkers to spare.
    async fn descend(&mut self) {
        let mut walkers = JoinSet::new();
        for (name, info, found) in std::mem::take(&mut self.subfolders) {
            let (run, item) = (self.run.clone(), self.item(&name, info, found));
            if run.job().check().is_err() {
                break;
            }
            while walkers.try_join_next().is_some() {}
            let permit = run.walkers.clone().try_acquire_owned();
            let walk = async move { run.job().note(sync_folder(&run, item).await) };
            match permit {
                Ok(permit) => _ = walkers.spawn(async { (walk.await, drop(permit)).0 }),
                Err(_) => walk.await,
            }
        }
        walkers.join_all().await;
    }

    /// Its times can be set only after its last child has got its name.
    async fn finish(self) {
        let Self { run, folder, files, exists, is_new, counts: (count, added), .. } = self;
        let job = run.job().clone();
        if !self.is_touched && folder.found.is_some_and(|it| job.is_aligned(&folder.info, &it)) {
            return;
        }
        let permit = job.admit_file().await;
        run.finish_later(async move {
            files.join_all().await;
            if added > 0 && !job.options.dry_run {
                job.note(check_count(&job, &folder.to, count).await);
            }
            if exists {
                job.note(job.finish_folder((&folder.from, &folder.info), &folder.to, is_new).await);
            }
            drop(permit);
        });
    }
}
