//! Giving a copy the mode, times, owner and extended attributes of its source.

use std::io::ErrorKind;

use wirefs_client::FileKind;

use crate::entry::Entry;
use crate::failure::{Failure, Result};
use crate::file::File;
use crate::info::{Info, Update};
use crate::job::{Job, Keep};

const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;
/// What a folder's owner needs to list and fill it.
pub(crate) const OWNER_BITS: u32 = 0o700;

impl Job {
    /// The mode that `copy` is to have.
    fn mode_for(&self, source: &Info, copy: &Info) -> u32 {
        if source.is_dir() {
            // The bit may be inherited, so that a shared folder keeps giving files its group.
            let is_exact = self.options.keep == Keep::All;
            return source.mode | if is_exact { 0 } else { copy.mode & SET_GID };
        }
        // A program must not come to run as another user or group.
        let owners = source.owner.zip(copy.owner);
        let same_user = owners.is_some_and(|(source, copy)| source.0 == copy.0);
        let same_group = owners.is_some_and(|(source, copy)| source.1 == copy.1);
        source.mode & if same_user { !0 } else { !SET_UID } & if same_group { !0 } else { !SET_GID }
    }

    /// A new folder's mode while it is filled. Changing it later would cost an inherited
    /// set-group-ID bit, unless the user is in that group.
    pub(crate) fn first_mode_for(&self, folder: &Info) -> u32 {
        match self.options.keep {
            Keep::ModesAndTimes => folder.mode & !(SET_UID | SET_GID) | OWNER_BITS,
            // The source's rights are not meant for the group that the folder has at first.
            _ => OWNER_BITS,
        }
    }

    /// Whether `copy` is known to need no [`align`](Self::align).
    pub(crate) fn is_aligned(&self, source: &Info, copy: &Info) -> bool {
        self.options.keep == Keep::ModesAndTimes && self.update_for(source, copy).is_none()
    }

    fn update_for(&self, source: &Info, copy: &Info) -> Option<Update> {
        let mode = Some(self.mode_for(source, copy))
            .filter(|&mode| mode != copy.mode && source.kind != FileKind::Symlink);
        let times = Update::times_of(source).times.filter(|_| !source.has_time_of(copy));
        Some(Update { owner: None, mode, times }).filter(|update| *update != Update::default())
    }

    /// Gives `to`, which has `found`, the attributes of `from`. Returns whether any differed. It
    /// goes on after a failure, and returns the first.
    pub(crate) async fn align(
        &self,
        (from, source): (&Entry, &Info),
        (to, mut found): (&Entry, Info),
    ) -> Result<bool> {
        let extras = self.align_extras((from, source), (to, &mut found)).await;
        let Some(update) = self.update_for(source, &found) else { return extras };
        let outcome = if self.options.dry_run { Ok(()) } else { to.set(update).await };
        match (source.kind, outcome) {
            // Not every server can set the times of a link, and some only claim to.
            (FileKind::Symlink, _) => extras,
            (_, outcome) => extras.and(outcome.map_err(not_kept("mode and times"))).map(|_| true),
        }
    }

    async fn align_extras(
        &self,
        (from, source): (&Entry, &Info),
        (to, found): (&Entry, &mut Info),
    ) -> Result<bool> {
        if self.options.keep == Keep::ModesAndTimes {
            return Ok(false);
        }
        let xattrs = match source.kind {
            FileKind::Symlink => Ok(false),
            _ => self.align_xattrs(from, to).await.map_err(not_kept("extended attributes")),
        };
        match self.align_owner(source, to, found).await {
            Err(_) if self.options.keep == Keep::AllButForeignOwners => xattrs,
            owner => Ok(owner.map_err(not_kept("owner"))? | xattrs?),
        }
    }

    async fn align_owner(&self, source: &Info, to: &Entry, found: &mut Info) -> Result<bool> {
        let by_name = "the source's server gives names, and not numbers";
        let unknown = || Failure::new(&to.shown, ErrorKind::Unsupported, by_name);
        let owner = Some(source.owner.ok_or_else(unknown)?);
        let differs = owner != found.owner;
        if differs && !self.options.dry_run {
            to.set(Update { owner, ..Update::default() }).await?;
            *found = to.info().await?;
        }
        Ok(differs)
    }

    async fn align_xattrs(&self, from: &Entry, to: &Entry) -> Result<bool> {
        let (wanted, found) = tokio::try_join!(from.xattrs(), to.xattrs())?;
        let extra = found.keys().filter(|name| !wanted.contains_key(*name));
        let other = wanted.iter().filter(|(name, value)| found.get(*name) != Some(value));
        let changes: Vec<_> = extra
            .map(|name| (name.clone(), None))
            .chain(other.map(|(name, value)| (name.clone(), Some(value.clone()))))
            .collect();
        if !self.options.dry_run {
            for (name, value) in changes {
                to.set_xattr(name, value).await?;
            }
        }
        Ok(wanted != found)
    }

    /// Gives the new file `copy`, open at `to`, its attributes, and syncs it. Its data is kept even
    /// where they are refused, as on FAT.
    pub(crate) async fn finish_file(
        &self,
        (from, source): (&Entry, &Info),
        (to, copy): (&Entry, &File),
    ) -> Result<()> {
        copy.commit().await?;
        let mut mode = source.mode;
        if self.options.keep != Keep::ModesAndTimes || mode & (SET_UID | SET_GID) != 0 {
            let mut found = copy.info().await?;
            self.warn(self.align_extras((from, source), (to, &mut found)).await.map(drop));
            mode = self.mode_for(source, &found);
        }
        self.seal(copy, Update { mode: Some(mode), ..Update::times_of(source) }).await
    }

    /// Syncs `copy` with `update`.
    pub(crate) async fn seal(&self, copy: &File, update: Update) -> Result<()> {
        copy.commit().await?;
        self.warn(copy.set(update).await.map_err(not_kept("mode and times")));
        copy.sync().await
    }

    /// Gives the entered folder `to` its attributes, and makes its names durable. One that was
    /// there before may be someone else's.
    pub(crate) async fn finish_folder(
        &self,
        source: (&Entry, &Info),
        to: &Entry,
        is_new: bool,
    ) -> Result<()> {
        match self.align(source, (to, to.info().await?)).await {
            Err(failure)
                if !is_new
                    && failure.kind() == ErrorKind::PermissionDenied
                    && self.options.keep != Keep::All => {}
            outcome => self.warn(outcome.map(drop)),
        }
        if self.options.dry_run { Ok(()) } else { to.sync_folder().await }
    }
}

fn not_kept(what: &'static str) -> impl Fn(Failure) -> Failure {
    move |failure| failure.reworded(|cause| format!("cannot keep its {what}: {cause}"))
}
