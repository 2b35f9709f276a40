//! How file data gets into a reply and out of a call, in every NFS version.
//!
//! What needs a buffer or the disk asks the reply for it, and gives up as any call that would wait.
//! The operation then runs again from its start, and finds the buffer or the result there.

use wirefs_store::{
    Asker, Attributes, Context, Error, Handle, Plan, Resident, Stability, Started, Written,
};
use wirefs_transport::MAX_PAYLOAD_BYTES;
use wirefs_transport::server::{Pages, Placement, Reply};

/// Below this, copying costs less than a system call of its own for each reply.
const SPLICE_FROM_BYTES: usize = 32 << 10;

/// Data that has been read into a reply's room, or found in the page cache.
pub(crate) struct Data {
    pub length: usize,
    pub eof: bool,
    pub attributes: Option<Attributes>,
    pages: Option<Pages>,
}

/// Reads up to `count` bytes. Encode what precedes them, and then call [`Data::attach`].
#[inline]
pub(crate) fn read(
    store: &Context<'_>,
    file: &Handle,
    offset: u64,
    count: usize,
    wants_attributes: bool,
    reply: &mut Reply,
) -> wirefs_store::Result<Data> {
    let count = count.min(MAX_PAYLOAD_BYTES);
    if count >= SPLICE_FROM_BYTES
        && reply.takes_pages()
        && let Some(resident) = store.resident(file, offset, count)?
        && let Some(pages) = reply.pages_of(resident.file.as_fd(), offset, resident.length)
    {
        let Resident { length, eof, attributes, .. } = resident;
        return Ok(Data { length, eof, attributes: Some(attributes), pages: Some(pages) });
    }
    copy(store, file, offset, count, wants_attributes, reply)
}

/// Like [`read`], but what happens to the file afterwards cannot change the data.
#[inline]
pub(crate) fn copy(
    store: &Context<'_>,
    file: &Handle,
    offset: u64,
    count: usize,
    wants_attributes: bool,
    reply: &mut Reply,
) -> wirefs_store::Result<Data> {
    let mut asker = asker(reply, wants_attributes);
    let mut finished = None;
    if let Some((plan, result)) = reply.take_transferred::<Plan>() {
        finished = store.finish_read(&plan, result, asker)?;
        asker.runs_plans = false;
    }
    let read = match finished {
        Some(read) => read,
        None => {
            let room = reply.try_room(count).ok_or(Error::WouldBlock)?;
            match store.start_read(file, offset, room, asker)? {
                Started::Done(read) => read,
                Started::Planned(plan) => {
                    let length = plan.length();
                    reply.ask_to_read(plan, length);
                    return Err(Error::WouldBlock);
                }
            }
        }
    };
    Ok(Data { length: read.count, eof: read.eof, attributes: read.attributes, pages: None })
}

/// Writes `data`, which lies in the call's message.
#[inline]
pub(crate) fn write(
    store: &Context<'_>,
    file: &Handle,
    (offset, data): (u64, &[u8]),
    stability: Stability,
    wants_attributes: bool,
    reply: &mut Reply,
) -> wirefs_store::Result<Written> {
    let mut asker = asker(reply, wants_attributes);
    if let Some((plan, result)) = reply.take_transferred::<Plan>() {
        if let Some(written) = store.finish_write(&plan, result, asker)? {
            return Ok(written);
        }
        asker.runs_plans = false;
    }
    match store.start_write(file, offset, data, stability, asker)? {
        Started::Done(written) => Ok(written),
        Started::Planned(plan) => {
            reply.ask_to_write(plan, data);
            Err(Error::WouldBlock)
        }
    }
}

#[inline]
fn asker(reply: &Reply, wants_attributes: bool) -> Asker {
    let (runs_plans, client_bytes) = (reply.takes_transfers(), reply.client_bytes() as u64);
    Asker { wants_attributes, runs_plans, client_bytes }
}

impl Data {
    #[inline]
    pub fn attach(self, reply: &mut Reply, placement: Placement) {
        match self.pages {
            Some(pages) => reply.attach_pages(pages),
            None => reply.attach_room(self.length, placement),
        }
    }
}

/// Only a write that has to reach the disk needs a worker to itself.
pub(crate) fn is_brief_write(store: &Context<'_>, stability: Stability) -> bool {
    stability == Stability::Unstable || !store.options.sync
}
