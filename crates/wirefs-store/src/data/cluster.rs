//! Lets a loop plan reads of a cluster file system, where it may not even ask for a file's status.
//! It goes by what a worker has found out within the life of a permit.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::direct;
use super::plan::Asker;
use crate::clock::now_ms;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::files::handle::Handle;
use crate::open::file::Direction;
use crate::open::thread_files::{Authorised, ThreadFile};
use crate::steps::opening;

/// Call on a worker that has let the caller read `file`.
pub(super) fn share_permit(cx: &Context<'_>, file: &Authorised) {
    let open_file = &file.view.file;
    if open_file.volume.traits.is_cluster
        && direct::is_large(file.recent_size)
        && let Some(permit) = cx.cache.files.read_permit(&open_file.handle, cx.identity)
    {
        open_file.streams().cluster_size.store(file.recent_size, Relaxed);
        open_file.rights.permits[Direction::Read as usize].lock().add(permit);
    }
}

/// Fails as `WouldBlock` unless the read can be finished without the file's status.
pub(super) fn authorised_lately(
    cx: &Context<'_>,
    handle: &Handle,
    offset: u64,
    length: usize,
    asker: Asker,
) -> Result<Authorised> {
    let file = opening::regular(cx, handle)?;
    let recent_size = file.streams.get().map_or(0, |streams| streams.cluster_size.load(Relaxed));
    let (permits, version) =
        (&file.rights.permits[Direction::Read as usize], file.rights.version.load(Acquire));
    let is_known = !asker.wants_attributes
        && offset + (length as u64) < recent_size
        && permits.lock().find(cx.identity, version, now_ms()).is_some();
    let descriptor = file.opened(Direction::Read).filter(|_| is_known).ok_or(Error::WouldBlock)?;
    file.touch(now_ms(), Direction::Read);
    let view = Arc::new(ThreadFile { descriptor: descriptor.clone(), file: Arc::clone(&file) });
    Ok(Authorised { view, recent_size, is_set_id: false })
}
