//! Writing and committing.

use std::io;

use rustix::io::Errno;
use wirefs_sys::Patience;

use super::direct;
use super::io::write_all;
use super::parallel::{MIN_PARALLEL_BYTES, write_in_parallel};
use super::plan::{Asker, Plan, Started};
use crate::attributes::{Attributes, Stability};
use crate::context::Context;
use crate::error::Result;
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::open::file::{Direction, OpenFile};
use crate::open::thread_files::Authorised;
use crate::steps::mutation::{Needs, make_stable, must_sync, mutate};
use crate::steps::opening;
use crate::steps::permission::authorise;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub count: usize,
    pub stability: Stability,
    pub verifier: [u8; 8],
    /// Those after the write, if asked for.
    pub attributes: Option<Attributes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Committed {
    pub verifier: [u8; 8],
    pub attributes: Attributes,
}

/// Like [`write()`], but a large write to a large file may come back as a plan.
pub(crate) fn start(
    cx: &Context<'_>,
    handle: &Handle,
    offset: u64,
    data: &[u8],
    stability: Stability,
    asker: Asker,
) -> Result<Started<Written>> {
    if asker.runs_plans && stability == Stability::Unstable && direct::is_large_write(data) {
        let file = authorise(cx, handle, Direction::Write)?;
        check_range(offset, data.len() as u64)?;
        // A worker opens the descriptor for the loop, and makes its own write the usual way.
        if must_sync(cx, &file.view.file)
            && direct::suits_write(&file, offset, data, asker)
            && let Some(opened) = direct::open(cx, &file.view, Direction::Write)?
            && cx.patience == Patience::Inline
        {
            let (range, verifier) =
                (offset..offset + data.len() as u64, cx.store().open.verifier.get());
            return Ok(Started::Planned(Plan::write(file, opened, range, verifier)));
        }
    }
    write(cx, handle, offset, data, stability, asker.wants_attributes).map(Started::Done)
}

/// `None` if the write has to be made again, on a worker.
pub(crate) fn finish(
    cx: &Context<'_>,
    plan: &Plan,
    result: io::Result<usize>,
    asker: Asker,
) -> Result<Option<Written>> {
    let (view, stability) = (&plan.file.view, Stability::Unstable);
    cx.store().changes.note(view.file.id());
    view.file.syncs.set_dirty();
    let count = plan.check(result).filter(|&count| count == plan.length());
    let Some((count, verifier)) = count.zip(plan.verifier) else { return Ok(None) };
    let describe = || opening::describe_through(cx, &view.file, &**view);
    let attributes = asker.wants_attributes.then(describe).transpose()?;
    Ok(Some(Written { count, stability, verifier, attributes }))
}

pub(crate) fn write(
    cx: &Context<'_>,
    file: &Handle,
    offset: u64,
    data: &[u8],
    stability: Stability,
    attributes: bool,
) -> Result<Written> {
    let Authorised { view, recent_size, is_set_id } = authorise(cx, file, Direction::Write)?;
    let file = &*view.file;
    check_range(offset, data.len() as u64)?;
    mutate(cx, file, Needs { is_data: true, is_set_id, is_long: false }, |mutation| {
        // Taken first: if a sync fails meanwhile, this data may be among what it lost.
        let (verifier, mark) = (cx.store().open.verifier.get(), file.syncs.mark());
        let writes_behind = stability == Stability::Unstable
            && must_sync(cx, file)
            && view.wants_write_behind(&(offset..offset + data.len() as u64));
        let count = match data {
            [] => 0,
            _ if data.len() >= MIN_PARALLEL_BYTES && file.medium() == Medium::Memory => {
                mutation.change_data(file, || write_in_parallel(cx, &view, offset, data))?
            }
            _ => mutation.change_data(file, || write_all(&view, offset, data))?,
        };
        if writes_behind {
            view.write_behind(offset..offset + count as u64, recent_size);
        }
        mutation.sync_since(file, stability, mark)?;
        let attributes = attributes.then(|| mutation.describe_through(file, &*view)).transpose()?;
        Ok(Written { count, stability: reached(file, stability), verifier, attributes })
    })
}

pub(crate) fn commit(cx: &Context<'_>, file: &Handle) -> Result<Committed> {
    let file = opening::regular(cx, file)?;
    make_stable(cx, &file, |mutation| {
        mutation.sync(&file)?;
        let verifier = cx.store().open.verifier.get();
        Ok(Committed { verifier, attributes: mutation.describe(&file)? })
    })
}

/// A file in memory is as stable as it will ever be, and saying so spares the client a commit.
#[inline]
pub(super) fn reached(file: &OpenFile, asked: Stability) -> Stability {
    if file.medium() == Medium::Memory { Stability::File } else { asked }
}

pub(crate) fn check_range(offset: u64, length: u64) -> Result<()> {
    match offset.checked_add(length) {
        Some(end) if end <= i64::MAX as u64 => Ok(()),
        _ => Err(Errno::FBIG.into()),
    }
}
