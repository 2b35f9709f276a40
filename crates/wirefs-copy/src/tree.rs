//! Copying a tree, as `cp` does.
//!
//! One task walks, depth first, and starts a task for each file. Memory grows with the depth of
//! the tree and not with its size.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;
use wirefs_client::FileKind;

use crate::attributes::OWNER_BITS;
use crate::contents::{Transfer, not_copied};
use crate::entry::{Entry, MAX_DEPTH, too_deep};
use crate::failure::{At, Failure, Result};
use crate::file::File;
use crate::info::{Info, Update};
use crate::job::Job;
use crate::servers::lock;
use crate::temporary::{self, whole_or_not_at_all};

/// The files that a copy has made. They are noted only when two sources may lead to one name.
pub(crate) type Claims = Arc<Mutex<HashSet<PathBuf>>>;

#[derive(Clone)]
pub(crate) struct Copier {
    pub transfer: Transfer,
    pub claims: Option<Claims>,
}

#[derive(Clone)]
pub(crate) struct Descent {
    /// The top of the copy, which must not be met again among the sources.
    top: Entry,
    top_id: u64,
    /// The source's folders that lead here.
    above: Vec<(u64, u64)>,
}

impl Copier {
    fn job(&self) -> &Arc<Job> {
        &self.transfer.job
    }

    fn claim(&self, from: &Path, to: &Entry) -> Result<()> {
        if self.claims.as_ref().is_some_and(|claims| !lock(claims).insert(to.shown.clone())) {
            let cause = "not copied, since an earlier source has the same name";
            return Err(Failure::new(from, ErrorKind::AlreadyExists, cause));
        }
        Ok(())
    }

    /// Creates `to` with what `fill` writes to a file of a temporary name.
    async fn make_file<F: Future<Output = Result<()>>>(
        &self,
        to: &Entry,
        fill: impl FnOnce(Entry, Arc<File>) -> F,
    ) -> Result<()> {
        let temporary = temporary::beside(to);
        let make = async {
            let target = Arc::new(temporary.create().await?);
            let filled = fill(temporary.clone(), target.clone()).await;
            filled.and(target.close().await).and_then(|()| self.job().check())
        };
        whole_or_not_at_all(&temporary, to, make).await?;
        self.job().progress.files.fetch_add(1, Relaxed);
        Ok(())
    }

    pub async fn copy_pipe(&self, pipe: fs::File, shown: &Path, to: &Entry) -> Result<()> {
        self.claim(shown, to)?;
        let fill = |_, target| async move {
            self.transfer.drain(Arc::new(pipe), shown, &target).await?;
            self.job().seal(&target, Update::mode(0o666 & !self.job().options.umask)).await
        };
        self.make_file(to, fill).await
    }

    async fn copy_file(&self, from: &Entry, to: &Entry) -> Result<()> {
        let source = Arc::new(from.open().await?);
        let fill = |temporary, target| {
            let source = &source;
            async move {
                let info = self.transfer.examine(source).await?;
                self.transfer.copy_all(source, &target, info).await?;
                self.job().finish_file((from, &info), (&temporary, &target)).await
            }
        };
        self.make_file(to, fill).await.and(source.close().await)
    }

    /// Starts to copy `from` to `to`. What is still to do on return runs in `tasks`.
    pub async fn start(
        &self,
        (mut from, mut info): (Entry, Info),
        to: Entry,
        descent: Option<&Descent>,
        tasks: &mut JoinSet<()>,
    ) -> Result<()> {
        while tasks.try_join_next().is_some() {}
        if info.kind == FileKind::Symlink && self.job().options.follows_links {
            from.follows = true;
            info = from.info().await?;
        }
        if info.is_dir() {
            return Box::pin(self.start_folder((from, info), to, descent, tasks)).await;
        }
        self.claim(&from.shown, &to)?;
        let (this, permit) = (self.clone(), self.job().admit_file().await?);
        tasks.spawn(async move {
            let job = this.job();
            job.note(match info.kind {
                FileKind::File => this.copy_file(&from, &to).await,
                FileKind::Symlink => {
                    copy_link(job, (&from, &info), &temporary::beside(&to), &to).await
                }
                _ => Err(not_copied(&from.shown)),
            });
            drop(permit);
        });
        Ok(())
    }

    async fn start_folder(
        &self,
        (from, info): (Entry, Info),
        to: Entry,
        descent: Option<&Descent>,
        tasks: &mut JoinSet<()>,
    ) -> Result<()> {
        let (from, job) = (from.enter().await?, self.job().clone());
        if let Some(descent) = descent {
            descent.check(&from, &info, job.options.follows_links).await?;
        }
        let mut listing = from.list().await?;
        let (to, is_new) = to.make_and_enter(job.first_mode_for(&info)).await?;
        if !is_new {
            // An earlier copy may have left it read-only.
            to.allow(OWNER_BITS, to.info().await?.mode).await;
        }
        let mut descent = match descent {
            Some(above) => above.clone(),
            None => Descent { top_id: to.info().await?.file_id, top: to.clone(), above: vec![] },
        };
        descent.above.push(info.id());
        let (mut children, mut count) = (JoinSet::new(), 0);
        let listed = async {
            loop {
                let entries = listing.next().await.at(&from.shown)?;
                if entries.is_empty() {
                    return Ok(());
                }
                for (name, info) in entries {
                    job.check()?;
                    let (from, to) = ((from.child(&name), info), to.child(&name));
                    job.note(self.start(from, to, Some(&descent), &mut children).await);
                    count += 1;
                }
            }
        };
        job.note(listed.await);
        // Its times can be set only after its last child has got its name.
        let permit = job.admit_file().await;
        tasks.spawn(async move {
            children.join_all().await;
            job.note(check_count(&job, &to, count).await);
            job.note(job.finish_folder((&from, &info), &to, is_new).await);
            drop(permit);
        });
        Ok(())
    }
}

pub(crate) async fn copy_link(
    job: &Job,
    source: (&Entry, &Info),
    temporary: &Entry,
    to: &Entry,
) -> Result<()> {
    let make = async {
        temporary.symlink(source.0.read_link().await?).await?;
        job.warn(job.align(source, (temporary, temporary.info().await?)).await.map(drop));
        Ok(())
    };
    whole_or_not_at_all(temporary, to, make).await?;
    job.progress.files.fetch_add(1, Relaxed);
    Ok(())
}

/// Where letter case is ignored, as on FAT, `a` replaces `A` without a word. The entered folder
/// `to` then holds fewer names than the `count` that went into it.
pub(crate) async fn check_count(job: &Job, to: &Entry, count: usize) -> Result<()> {
    // After a failure names are missing anyway, and a folder may be writable and not readable.
    let Ok(mut listing) = to.list().await else { return Ok(()) };
    let mut found = 0;
    while found < count && count > 1 && !job.has_failed() {
        found += match listing.next().await.at(&to.shown)?.len() {
            0 => {
                let cause = format!(
                    "it holds {found} of the {count} names that were copied into it; \
                     its file system may ignore letter case"
                );
                return Err(Failure::new(&to.shown, ErrorKind::AlreadyExists, &cause));
            }
            more => more,
        };
    }
    Ok(())
}

impl Descent {
    async fn check(&self, from: &Entry, info: &Info, follows_links: bool) -> Result<()> {
        let refuse = |cause| Err(Failure::new(&from.shown, ErrorKind::InvalidInput, cause));
        if self.above.len() >= MAX_DEPTH {
            Err(too_deep(&from.shown))
        } else if follows_links && self.above.contains(&info.id()) {
            refuse("it leads back to a folder above it")
        } else if info.file_id == self.top_id && from.is_same_as(&self.top).await? {
            refuse("cannot copy a folder into itself")
        } else {
            Ok(())
        }
    }
}
