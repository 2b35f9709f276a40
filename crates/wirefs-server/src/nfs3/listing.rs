//! READDIR and READDIRPLUS (RFC 1813 §3.3.16, §3.3.17).

use wirefs_proto::nfs3::{
    self, Entry, EntryPlus, LISTING_END_BYTES, Listed, ReaddirArgs, ReaddirOk, ReaddirPlusArgs,
    Status,
};
use wirefs_store::{Error, Found};
use wirefs_transport::server::Reply;

use super::convert::post_op;
use super::names::find;
use super::{Done, Stop, arguments, enter, succeed};
use crate::file_state::Intent;
use crate::request::Request;

/// The most that one reply holds, whatever the client allows.
pub(super) const LISTING_BYTES_LIMIT: usize = 64 << 10;

/// The store leaves cookies 1 and 2 free for these.
const DOTS: [(u64, &[u8]); 2] = [(1, b"."), (2, b"..")];

pub(super) fn readdir(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let ReaddirArgs { directory, cookie, count, .. } = arguments(request)?;
    list(request, directory, cookie, Page::new(reply, count, false))
}

pub(super) fn readdir_plus(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let ReaddirPlusArgs { directory, cookie, max_count, .. } = arguments(request)?;
    list(request, directory, cookie, Page::new(reply, max_count, true))
}

/// One reply's worth of entries.
struct Page<'r> {
    reply: &'r mut Reply,
    /// Where the last entry has to end.
    end: usize,
    has_details: bool,
    entries: usize,
}

impl<'r> Page<'r> {
    fn new(reply: &'r mut Reply, count: u32, has_details: bool) -> Self {
        let room = (count as usize).min(LISTING_BYTES_LIMIT).saturating_sub(LISTING_END_BYTES);
        Self { end: reply.head().len() + room, reply, has_details, entries: 0 }
    }

    /// Returns false, and adds nothing, if the entry does not fit.
    fn add(&mut self, entry: Entry<'_>, found: Option<&Found>) -> bool {
        let mut encoder = self.reply.encoder();
        let start = encoder.position();
        if self.has_details {
            let attributes = found.and_then(|found| post_op(&found.attributes));
            let handle = found.map(|found| nfs3::Handle(found.handle.as_bytes()));
            encoder.put(&Listed::Entry(EntryPlus { entry, attributes, handle }));
        } else {
            encoder.put(&Listed::Entry(entry));
        }
        let fits = encoder.position() <= self.end;
        if fits {
            self.entries += 1;
        } else {
            encoder.truncate(start);
        }
        fits
    }
}

fn list(
    request: &mut Request<'_>,
    directory: nfs3::Handle<'_>,
    cookie: u64,
    mut page: Page<'_>,
) -> Done {
    let files = request.waiting.files;
    let (store, folder) = enter(request, directory)?;
    let itself = find(&store, &folder, b".")?;
    // Cookies stay good when the folder changes, so the verifier never has to.
    succeed(page.reply, ReaddirOk { attributes: post_op(&itself.attributes), verifier: [0; 8] })?;
    let mut has_room = true;
    for (cookie, name) in DOTS.into_iter().filter(|&(after, _)| cookie < after) {
        let file_id = match find(&store, &folder, name) {
            Ok(found) => found.attributes.fileid,
            Err(Error::WouldBlock) => return Err(Error::WouldBlock.into()),
            // A folder may be readable and not searchable.
            Err(_) => itself.attributes.fileid,
        };
        has_room = has_room && page.add(Entry { file_id, name, cookie }, None);
    }
    let listed = store.list(&folder, cookie, page.has_details, &mut |entry| {
        // LOOKUP applies another export's access rules, and recalls a write delegation.
        let found = entry.details.as_ref().and_then(|details| details.as_ref().ok());
        let found = found.filter(|found| {
            found.handle.export() == folder.export()
                && !files.may_restrict(entry.fileid, Intent::Inspect)
        });
        has_room
            && page
                .add(Entry { file_id: entry.fileid, name: entry.name, cookie: entry.cookie }, found)
    })?;
    let eof = has_room && listed.eof;
    if page.entries == 0 && !eof {
        return Err(Stop::Status(Status::TooSmall));
    }
    page.reply.encoder().put(&Listed::<Entry<'_>>::End { eof });
    Ok(())
}
