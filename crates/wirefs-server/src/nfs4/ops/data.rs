//! File data (RFC 8881 §18.3, §18.22, §18.32; RFC 7862 §15).

use wirefs_proto::nfs4::{
    CommitArgs, Content, CopyArgs, CopyResult, ReadArgs, ReadPlusResult, ReadResult, SeekArgs,
    SeekResult, Segment, SpaceArgs, Stability, Status, Transfer, WriteArgs, WriteResult, share,
};
use wirefs_store::{self as store, Handle, Seek, Span};
use wirefs_sys::buffer::{MAX_PAYLOAD_BYTES, PAGE_BYTES};
use wirefs_transport::server::Placement;

use super::stateids::{file_at, file_for};
use crate::nfs4::compound::{Compound, regular};
use crate::nfs4::stop::{Result, Stop, fail};
use crate::payload::{self, Data};

/// What precedes the data: in READ, and in READ_PLUS when a hole comes first.
const READ_HEAD_BYTES: usize = 8;
const READ_PLUS_HEAD_BYTES: usize = 8 + 20 + 16;

fn stability_of(stability: store::Stability) -> Stability {
    match stability {
        store::Stability::Unstable => Stability::Unstable,
        store::Stability::Data => Stability::DataSync,
        store::Stability::File => Stability::FileSync,
    }
}

fn stability_asked(args: &WriteArgs) -> store::Stability {
    match args.stability {
        Stability::Unstable => store::Stability::Unstable,
        Stability::DataSync => store::Stability::Data,
        Stability::FileSync => store::Stability::File,
    }
}

#[inline]
pub(super) fn read(c: &mut Compound<'_, '_>, args: &ReadArgs) -> Result {
    let file = file_for(c, share::READ, args.stateid)?;
    let count = fitting(c, args.count, READ_HEAD_BYTES)?;
    let data = fetch(c, &file, args.offset, count)?;
    c.put(&ReadResult { eof: data.eof, length: data.length as u32 });
    send(c, data, Placement::Direct);
    Ok(())
}

/// Linux sends this for every read over TCP, so it costs no more than READ: the file system is
/// asked about a hole only where the data starts with a page of zeros.
#[inline]
pub(super) fn read_plus(c: &mut Compound<'_, '_>, args: &ReadArgs) -> Result {
    let (file, start) = (file_for(c, share::READ, args.stateid)?, args.offset);
    let count = fitting(c, args.count, READ_PLUS_HEAD_BYTES)?;
    let mut data = fetch(c, &file, start, count)?;
    let hole = hole_at_start(c, &file, start, &data)?;
    if hole > 0 {
        // Were this to wait for a transfer, the first fetch would take its result.
        c.reply.forbid_transfers();
        data = fetch(c, &file, start + hole as u64, count - hole)?;
    }
    let segments = u32::from(hole > 0) + u32::from(data.length > 0);
    c.put(&ReadPlusResult { eof: data.eof, segments });
    if hole > 0 {
        c.put(&Segment::Hole { offset: start, length: hole as u64 });
    }
    if data.length > 0 {
        c.put(&Segment::Data { offset: start + hole as u64, length: data.length as u32 });
    }
    send(c, data, Placement::InStream);
    Ok(())
}

/// How many of the bytes just fetched from `offset` lie in a hole.
#[inline]
fn hole_at_start(
    c: &mut Compound<'_, '_>,
    file: &Handle,
    offset: u64,
    data: &Data,
) -> Result<usize> {
    let maybe = data.length >= PAGE_BYTES
        && match &data.attributes {
            // It was not copied, so its bytes are not at hand.
            Some(attributes) => attributes.used < attributes.size,
            None => c.reply.room(PAGE_BYTES) == [0; PAGE_BYTES],
        };
    if !maybe {
        return Ok(0);
    }
    match c.caller.on(file)?.seek(file, offset, Seek::Data) {
        Ok(next) => Ok(next.offset.saturating_sub(offset).min(data.length as u64) as usize),
        // Sending the zeros is quicker than handing the call to a worker, and as correct.
        Err(_) => Ok(0),
    }
}

/// As much of `count` as the session lets a reply carry after `head_bytes`.
#[inline]
fn fitting(c: &Compound<'_, '_>, count: u32, head_bytes: usize) -> Result<usize> {
    match (count as usize).min(MAX_PAYLOAD_BYTES).min(c.room(head_bytes)) {
        0 if count > 0 => fail(Status::RepTooBig),
        count => Ok(count),
    }
}

#[inline]
fn fetch(c: &mut Compound<'_, '_>, file: &Handle, offset: u64, count: usize) -> Result<Data> {
    // A later operation could change pages that are sent by reference.
    let read = if c.is_last() { payload::read } else { payload::copy };
    Ok(read(&c.caller.on(file)?, file, offset, count, false, c.reply)?)
}

#[inline]
fn send(c: &mut Compound<'_, '_>, data: Data, placement: Placement) {
    c.caller.request.record.bytes += data.length as u64;
    c.note_payload(data.length, placement);
    data.attach(c.reply, placement);
}

#[inline]
pub(super) fn write(c: &mut Compound<'_, '_>, args: &WriteArgs, data: &[u8]) -> Result {
    let file = file_for(c, share::WRITE, args.stateid)?;
    let stability = stability_asked(args);
    let written = payload::write(
        &c.caller.on(&file)?,
        &file,
        (args.offset, data),
        stability,
        false,
        c.reply,
    )?;
    c.caller.request.record.bytes += written.count as u64;
    c.put(&WriteResult {
        count: written.count as u32,
        stability: stability_of(written.stability),
        verifier: written.verifier,
    });
    Ok(())
}

/// Whether the write would be brief on a worker.
pub fn is_brief_write(c: &mut Compound<'_, '_>, args: &WriteArgs) -> Result<bool> {
    let file = c.file()?;
    Ok(payload::is_brief_write(&c.caller.on(&file)?, stability_asked(args)))
}

pub(super) fn commit(c: &mut Compound<'_, '_>, args: &CommitArgs) -> Result {
    let file = regular(c.progress.current)?;
    args.offset.checked_add(args.count.into()).ok_or(Status::Inval)?;
    let committed = c.caller.on(&file)?.commit(&file)?;
    c.put(&committed.verifier);
    Ok(())
}

pub(super) fn seek(c: &mut Compound<'_, '_>, args: &SeekArgs) -> Result {
    let file = file_for(c, share::READ, args.stateid)?;
    let what = if args.what == Content::Data { Seek::Data } else { Seek::Hole };
    let found = c.caller.on(&file)?.seek(&file, args.offset, what)?;
    c.put(&SeekResult { eof: found.eof, offset: found.offset });
    Ok(())
}

pub(super) fn allocate(c: &mut Compound<'_, '_>, args: &SpaceArgs) -> Result {
    let file = file_for(c, share::WRITE, args.stateid)?;
    Ok(c.caller.on(&file)?.allocate(&file, args.offset, args.length)?)
}

pub(super) fn deallocate(c: &mut Compound<'_, '_>, args: &SpaceArgs) -> Result {
    let file = file_for(c, share::WRITE, args.stateid)?;
    Ok(c.caller.on(&file)?.deallocate(&file, args.offset, args.length)?)
}

/// Always done before the reply, in pieces that the client asks for in turn.
pub(super) fn copy(c: &mut Compound<'_, '_>, args: &CopyArgs<'_>) -> Result {
    if !args.source_servers.is_empty() {
        return fail(Status::NotSupp);
    }
    let (source, target, span) = ends_of(c, &args.transfer)?;
    let copied = c.caller.on(&target)?.copy(&source, &target, span)?;
    c.put(&CopyResult {
        callback: None,
        count: copied.count as u64,
        stability: stability_of(copied.stability),
        verifier: copied.verifier,
        consecutive: true,
        synchronous: true,
    });
    Ok(())
}

pub(super) fn clone_range(c: &mut Compound<'_, '_>, transfer: &Transfer) -> Result {
    let (source, target, span) = ends_of(c, transfer)?;
    Ok(c.caller.on(&target)?.clone_range(&source, &target, span)?)
}

fn ends_of(c: &mut Compound<'_, '_>, transfer: &Transfer) -> Result<(Handle, Handle, Span)> {
    let Transfer { source, target, source_offset, target_offset, count } = *transfer;
    let wrong_type = |stop| match stop {
        Stop::Fail(Status::IsDir | Status::Symlink) => Status::WrongType.into(),
        other => other,
    };
    let source = file_at(c, c.progress.saved, share::READ, source).map_err(wrong_type)?;
    let target = file_for(c, share::WRITE, target).map_err(wrong_type)?;
    Ok((source, target, Span { source_offset, target_offset, length: count }))
}
