//! READDIR (RFC 8881 §18.23).

use std::time::Instant;

use wirefs_proto::nfs4::{Attributes, Bitmap, ReaddirArgs, Status, Verifier, attr};
use wirefs_store::{Entry, Found, Handle, Kind};
use wirefs_transport::server::{Reply, Signal};

use super::conflicts::await_attributes;
use crate::access::Owners;
use crate::file_state::Intent;
use crate::nfs4::attributes::{self, Facts, Volume};
use crate::nfs4::caller::Caller;
use crate::nfs4::compound::Compound;
use crate::nfs4::limits::MAX_READDIR_BYTES;
use crate::nfs4::namespace::{Node, Pseudo};
use crate::nfs4::service::Nfs4;
use crate::nfs4::stop::{Result, Stop, fail};

/// Cookies outlast changes to the folder, so there is nothing to verify.
const VERIFIER: Verifier = [0; 8];
/// The end of the entries, and `eof`.
const TRAILER_BYTES: usize = 8;
/// What a directory entry tells by itself, and all that Linux asks for in a plain listing.
const IN_ENTRY: Bitmap =
    Bitmap::of(&[attr::TYPE, attr::RDATTR_ERROR, attr::FILEID, attr::MOUNTED_ON_FILEID]);

/// The entries of one reply.
struct Page<'a> {
    reply: &'a mut Reply,
    nfs4: &'a Nfs4,
    owners: Owners<'a>,
    minor_version: u32,
    wanted: Bitmap,
    /// The position in the reply that no entry may pass.
    end: usize,
    entries: usize,
    client: u64,
    now: Instant,
    /// Raised when the last write delegation that was recalled for this page is back.
    recalled: Option<Signal>,
}

impl Page<'_> {
    /// False, and adds nothing, if the entry does not fit.
    fn add(&mut self, cookie: u64, name: &[u8], values: &Attributes<'_>) -> bool {
        let mut encoder = self.reply.encoder();
        let start = encoder.position();
        values.encode_only(self.wanted, encoder.bool(true).u64(cookie).opaque(name));
        if encoder.position() > self.end {
            encoder.truncate(start);
            return false;
        }
        self.entries += 1;
        true
    }

    fn add_facts(&mut self, cookie: u64, name: &[u8], facts: Result<Facts>) -> Result<bool> {
        let facts = facts.and_then(|facts| facts.with_owner_names(self.wanted, self.owners));
        if let Ok(Facts { file, .. }) = &facts
            && file.kind == Kind::Regular
            && self.wanted.intersects(attributes::KEPT_BY_HOLDER)
            && let files = self.nfs4.files()
            && let Err(signal) =
                files.recall_for(file.file_id(), Some(self.client), Intent::Inspect, self.now)
        {
            self.recalled = Some(signal);
        }
        let values = match &facts {
            Ok(facts) => facts.values(self.nfs4, self.minor_version),
            // It was removed after the folder was read.
            Err(Stop::Fail(Status::NoEnt | Status::Stale)) => return Ok(true),
            Err(Stop::Fail(status)) if self.wanted.has(attr::RDATTR_ERROR) => {
                Attributes { rdattr_error: Some(*status), ..Attributes::default() }
            }
            Err(stop) => return Err(*stop),
        };
        Ok(self.add(cookie, name, &values))
    }

    fn add_node(
        &mut self,
        cookie: u64,
        name: &[u8],
        node: Node,
        caller: &mut Caller<'_, '_>,
    ) -> Result<bool> {
        let facts = Facts::of(node, self.wanted, caller, self.nfs4);
        self.add_facts(cookie, name, facts)
    }

    /// Returns whether the listing is complete, as the next does.
    fn fill_pseudo(
        &mut self,
        folder: Pseudo,
        after: u64,
        caller: &mut Caller<'_, '_>,
    ) -> Result<bool> {
        for (cookie, name, node) in caller.pseudo_entries(folder)? {
            if cookie > after && !self.add_node(cookie, &name, node, caller)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The store lists entries up to one that leads elsewhere or whose ACL must be read, and then
    /// goes on after it.
    fn fill(
        &mut self,
        folder: &Handle,
        mut after: u64,
        caller: &mut Caller<'_, '_>,
    ) -> Result<bool> {
        let volume = Volume::of(&caller.on(folder)?, folder, self.wanted)?;
        let mut details = !self.wanted.without(IN_ENTRY).is_empty();
        loop {
            caller.refresh_junctions();
            let junctions = std::mem::take(caller.junctions);
            let (mut crossing, mut fitted, mut needs_details) = (None, Ok(true), false);
            let (start, mut previous) = (after, after);
            let mut each = |entry: &Entry<'_>| {
                fitted = match &entry.details {
                    Some(Ok(Found { handle, .. }))
                        if handle.fsid() != folder.fsid()
                            || self.wanted.has(attr::ACL)
                            || junctions.may_cross(folder, entry.name, handle) =>
                    {
                        crossing = Some((entry.cookie, entry.name.to_vec(), *handle));
                        Ok(false)
                    }
                    // A folder may be the way into another export.
                    None if matches!(entry.kind, None | Some(Kind::Directory)) => {
                        (needs_details, after) = (true, previous);
                        Ok(false)
                    }
                    _ => self.add_entry(entry, volume),
                };
                previous = entry.cookie;
                fitted == Ok(true)
            };
            let listed = caller
                .on(folder)
                .and_then(|files| Ok(files.list(folder, start, details, &mut each)?));
            *caller.junctions = junctions;
            let eof = listed?.eof;
            if needs_details {
                details = true;
                continue;
            }
            let Some((cookie, name, found)) = crossing else { return Ok(fitted? && eof) };
            if let Some(node) = caller.cross(folder, &name, found)?
                && !self.add_node(cookie, &name, node, caller)?
            {
                return Ok(false);
            }
            after = cookie;
        }
    }

    fn add_entry(&mut self, entry: &Entry<'_>, volume: Volume) -> Result<bool> {
        let Some(details) = entry.details else {
            let values = Attributes {
                rdattr_error: Some(Status::Ok),
                file_type: entry.kind.map(attributes::file_type),
                fileid: Some(entry.fileid),
                mounted_on_fileid: Some(entry.fileid),
                ..Attributes::default()
            };
            return Ok(self.add(entry.cookie, entry.name, &values));
        };
        let facts = details.map_err(Stop::from).map(|Found { handle, attributes }| Facts {
            node: Node::Real(handle),
            file: attributes,
            volume,
            is_root: false,
            owner_names: Default::default(),
            acl: None,
        });
        self.add_facts(entry.cookie, entry.name, facts)
    }
}

pub(super) fn readdir(c: &mut Compound<'_, '_>, args: &ReaddirArgs) -> Result {
    let (node, minor_version) = (c.node()?, c.header.minor_version);
    let wanted = attributes::readable(args.attributes, c.nfs4, minor_version)?;
    if matches!(args.cookie, 1 | 2) {
        return fail(Status::BadCookie);
    }
    let bytes = (args.max_bytes as usize).min(MAX_READDIR_BYTES).min(c.room(0));
    if bytes < VERIFIER.len() + TRAILER_BYTES {
        return fail(Status::TooSmall);
    }
    let end = c.reply.head().len() + bytes - TRAILER_BYTES;
    c.put(&VERIFIER);
    let (client, now, reply, nfs4) = (c.client()?.id, c.now(), &mut *c.reply, &**c.nfs4);
    let mut page = Page {
        reply,
        nfs4,
        owners: c.caller.owners(),
        minor_version,
        wanted,
        end,
        entries: 0,
        client,
        now,
        recalled: None,
    };
    let eof = match node {
        Node::Pseudo(folder) => page.fill_pseudo(folder, args.cookie, &mut c.caller)?,
        Node::Real(folder) => page.fill(&folder, args.cookie, &mut c.caller)?,
    };
    if page.entries == 0 && !eof {
        return fail(Status::TooSmall);
    }
    page.recalled.map_or(Ok(()), |signal| await_attributes(c, signal))?;
    c.reply.encoder().bool(false).bool(eof);
    Ok(())
}
