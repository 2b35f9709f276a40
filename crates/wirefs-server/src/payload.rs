//! How file data gets into a reply, and what a write waits for, in every NFS version.

use wirefs_store::{Attributes, Context, Error, Handle, Resident, Stability};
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
    let read = store.read(
        file,
        offset,
        reply.try_room(count).ok_or(Error::WouldBlock)?,
        wants_attributes,
    )?;
    Ok(Data { length: read.count, eof: read.eof, attributes: read.attributes, pages: None })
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
