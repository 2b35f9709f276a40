//! Walking a tree, and giving each copy its name only when it is whole.
//!
//! One task walks, depth first, and starts a task for each file. Memory grows with the depth of
//! the tree and not with its size.

use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::task::JoinSet;
use wirefs_client::FileKind;

use crate::contents::Transfer;
use crate::file::{File, Opened};
use crate::folder::{Entry, Info};
use crate::location::{At, Failure, Result};

/// Each level holds two descriptors, and a server can make up a tree without end.
pub(crate) const MAX_DEPTH: usize = 256;
const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;

pub(crate) fn too_deep(path: &std::path::Path) -> Failure {
    Failure::new(path, ErrorKind::Other, &format!("folders nest more than {MAX_DEPTH} deep"))
}

/// Makes a file under a temporary name beside `to`, and then renames it, or removes it on failure.
async fn whole_or_not_at_all<F: Future<Output = Result<()>>>(
    to: &Entry,
    make: impl FnOnce(Entry) -> F,
) -> Result<()> {
    let temporary = to.sibling(format!(".wirefs-{:016x}", RandomState::new().hash_one(&to.name)));
    let mut outcome = make(temporary.clone()).await;
    if outcome.is_ok() {
        outcome = temporary.rename_to(&to.name).await;
    }
    if outcome.is_err() {
        let _ = temporary.remove_file().await;
    }
    outcome
}

/// The top of the copy, which must not be met again among the sources.
#[derive(Clone)]
pub(crate) struct Descent {
    top: Entry,
    top_id: u64,
    depth: usize,
}

impl Transfer {
    /// Creates `to` with what `fill` writes.
    pub async fn make_file<F: Future<Output = Result<()>>>(
        &self,
        to: &Entry,
        fill: impl FnOnce(Arc<File>) -> F,
    ) -> Result<()> {
        let make = |temporary: Entry| async move {
            let target = Arc::new(temporary.create().await?);
            let filled = fill(target.clone()).await;
            filled.and(target.close().await).and_then(|()| self.job.check())
        };
        whole_or_not_at_all(to, make).await?;
        self.job.progress.files.fetch_add(1, Relaxed);
        Ok(())
    }

    async fn copy_file(&self, from: &Entry, to: &Entry) -> Result<()> {
        let source = Arc::new(from.open().await?);
        let copied = self.make_file(to, |target| self.fill(&source, target)).await;
        copied.and(source.close().await)
    }

    async fn fill(&self, source: &Arc<File>, target: Arc<File>) -> Result<()> {
        // The listing may be old, and another file may have taken the name since.
        let mut info = source.info().await?;
        self.job.progress.found_bytes.fetch_add(info.len, Relaxed);
        match &source.opened {
            _ if info.kind != FileKind::File => return Err(not_copied(&source.shown)),
            // Files in /proc have contents and no length.
            Opened::Local(file) if info.len == 0 => {
                self.drain(file.clone(), &source.shown, &target).await?;
            }
            _ => self.copy(source, &target, info).await?,
        }
        if self.job.options.verify {
            self.verify(source, &target, info).await?;
        }
        // Owners are not kept, and a program must not come to run as another user or group.
        if info.mode & (SET_UID | SET_GID) != 0 {
            let copy = target.info().await?;
            info.mode &= if copy.uid == info.uid { !0 } else { !SET_UID };
            info.mode &= if copy.gid == info.gid { !0 } else { !SET_GID };
        }
        target.finish(info).await
    }

    async fn copy_link(&self, from: &Entry, info: Info, to: &Entry) -> Result<()> {
        let target = from.read_link().await?;
        whole_or_not_at_all(to, |temporary| async move { temporary.symlink(target, info).await })
            .await?;
        self.job.progress.files.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Starts to copy `from` to `to`. What is still to do on return runs in `tasks`.
    pub async fn start(
        &self,
        (from, info): (Entry, Info),
        to: Entry,
        descent: Option<&Descent>,
        tasks: &mut JoinSet<()>,
    ) -> Result<()> {
        while tasks.try_join_next().is_some() {}
        if info.kind == FileKind::Dir {
            return Box::pin(self.start_folder((from, info), to, descent, tasks)).await;
        }
        let (this, permit) = (self.clone(), self.job.admit_file().await?);
        tasks.spawn(async move {
            this.job.note(match info.kind {
                FileKind::File => this.copy_file(&from, &to).await,
                FileKind::Symlink => this.copy_link(&from, info, &to).await,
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
        let from = from.enter().await?;
        if let Some(descent) = descent {
            descent.check(&from, &info).await?;
        }
        let mut listing = from.list().await?;
        let (to, is_new) = to.make_and_enter().await?;
        if !is_new {
            // A folder of someone else's may still be writable.
            let _ = to.make_writable().await;
        }
        let descent = match descent {
            Some(above) => Descent { depth: above.depth + 1, ..above.clone() },
            None => Descent { top_id: to.info().await?.file_id, top: to.clone(), depth: 1 },
        };
        let mut children = JoinSet::new();
        let listed = async {
            loop {
                let entries = listing.next().await.at(&from.shown)?;
                if entries.is_empty() {
                    return Ok(());
                }
                for (name, info) in entries {
                    self.job.check()?;
                    let (from, to) = ((from.child(&name), info), to.child(&name));
                    self.job.note(self.start(from, to, Some(&descent), &mut children).await);
                }
            }
        };
        self.job.note(listed.await);
        // Its times can be set only after its last child has got its name.
        let job = self.job.clone();
        let permit = job.admit_file().await;
        tasks.spawn(async move {
            children.join_all().await;
            job.note(match to.finish_folder(info).await {
                Err(failure) if !is_new && failure.kind() == ErrorKind::PermissionDenied => {
                    to.sync_folder().await
                }
                outcome => outcome,
            });
            drop(permit);
        });
        Ok(())
    }
}

impl Descent {
    /// Two sides show no common device number, so an equal inode number and ctime must do.
    async fn check(&self, from: &Entry, info: &Info) -> Result<()> {
        if self.depth >= MAX_DEPTH {
            return Err(too_deep(&from.shown));
        }
        if info.file_id == self.top_id {
            let (before, source) = (self.top.info().await?, from.info().await?);
            if (before.changed..=self.top.info().await?.changed).contains(&source.changed) {
                let cause = "cannot copy a folder into itself";
                return Err(Failure::new(&from.shown, ErrorKind::InvalidInput, cause));
            }
        }
        Ok(())
    }
}

fn not_copied(path: &std::path::Path) -> Failure {
    Failure::new(path, ErrorKind::Unsupported, "devices, sockets and FIFOs are not copied")
}
