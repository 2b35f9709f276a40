//! File data (RFC 8881 §18.3, §18.22, §18.32; RFC 7862 §15).

use wirefs_proto::nfs4::{
    CommitArgs, Content, CopyArgs, CopyResult, ReadArgs, ReadPlusResult, ReadResult, SeekArgs,
    SeekResult, Segment, SpaceArgs, Stability, Status, Transfer, WriteArgs, WriteResult, share,
};
use wirefs_store::{self as store, Handle, Seek, Span};
use wirefs_sys::buffer::{MAX_PAYLOAD_BYTES, PAGE_BYTES};
use wirefs_transport::server::Placement;

use super::stateids::regular;
use crate::nfs4::compound::Compound;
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

impl Compound<'_, '_> {
    #[inline]
    pub(super) fn read(&mut self, args: &ReadArgs) -> Result {
        let file = self.file_for(share::READ, args.stateid)?;
        let count = self.fitting(args.count, READ_HEAD_BYTES)?;
        let data = self.fetch(&file, args.offset, count)?;
        self.put(&ReadResult { eof: data.eof, length: data.length as u32 });
        self.send(data, Placement::Direct);
        Ok(())
    }

    /// Linux sends this for every read over TCP, so it costs no more than READ: the file system is
    /// asked about a hole only where the data starts with a page of zeros.
    #[inline]
    pub(super) fn read_plus(&mut self, args: &ReadArgs) -> Result {
        let (file, start) = (self.file_for(share::READ, args.stateid)?, args.offset);
        let count = self.fitting(args.count, READ_PLUS_HEAD_BYTES)?;
        let mut data = self.fetch(&file, start, count)?;
        let hole = self.hole_at_start(&file, start, &data)?;
        if hole > 0 {
            // Were this to wait for a transfer, the first fetch would take its result.
            self.reply.forbid_transfers();
            data = self.fetch(&file, start + hole as u64, count - hole)?;
        }
        let segments = u32::from(hole > 0) + u32::from(data.length > 0);
        self.put(&ReadPlusResult { eof: data.eof, segments });
        if hole > 0 {
            self.put(&Segment::Hole { offset: start, length: hole as u64 });
        }
        if data.length > 0 {
            self.put(&Segment::Data { offset: start + hole as u64, length: data.length as u32 });
        }
        self.send(data, Placement::InStream);
        Ok(())
    }

    /// How many of the bytes just fetched from `offset` lie in a hole.
    #[inline]
    fn hole_at_start(&mut self, file: &Handle, offset: u64, data: &Data) -> Result<usize> {
        let maybe = data.length >= PAGE_BYTES
            && match &data.attributes {
                // It was not copied, so its bytes are not at hand.
                Some(attributes) => attributes.used < attributes.size,
                None => self.reply.room(PAGE_BYTES) == [0; PAGE_BYTES],
            };
        if !maybe {
            return Ok(0);
        }
        match self.caller.on(file)?.seek(file, offset, Seek::Data) {
            Ok(next) => Ok(next.offset.saturating_sub(offset).min(data.length as u64) as usize),
            // Sending the zeros is quicker than handing the call to a worker, and as correct.
            Err(_) => Ok(0),
        }
    }

    /// As much of `count` as the session lets a reply carry after `head_bytes`.
    #[inline]
    fn fitting(&self, count: u32, head_bytes: usize) -> Result<usize> {
        match (count as usize).min(MAX_PAYLOAD_BYTES).min(self.room(head_bytes)) {
            0 if count > 0 => fail(Status::RepTooBig),
            count => Ok(count),
        }
    }

    #[inline]
    fn fetch(&mut self, file: &Handle, offset: u64, count: usize) -> Result<Data> {
        // A later operation could change pages that are sent by reference.
        let read = if self.is_last() { payload::read } else { payload::copy };
        Ok(read(&self.caller.on(file)?, file, offset, count, false, self.reply)?)
    }

    #[inline]
    fn send(&mut self, data: Data, placement: Placement) {
        self.caller.request.record.bytes += data.length as u64;
        self.note_payload(data.length, placement);
        data.attach(self.reply, placement);
    }

    #[inline]
    pub(super) fn write(&mut self, args: &WriteArgs, data: &[u8]) -> Result {
        let file = self.file_for(share::WRITE, args.stateid)?;
        let stability = stability_asked(args);
        let written = payload::write(
            &self.caller.on(&file)?,
            &file,
            (args.offset, data),
            stability,
            false,
            self.reply,
        )?;
        self.caller.request.record.bytes += written.count as u64;
        self.put(&WriteResult {
            count: written.count as u32,
            stability: stability_of(written.stability),
            verifier: written.verifier,
        });
        Ok(())
    }

    /// Whether the write would be brief on a worker.
    pub(in crate::nfs4) fn is_brief_write(&mut self, args: &WriteArgs) -> Result<bool> {
        let file = self.file()?;
        Ok(payload::is_brief_write(&self.caller.on(&file)?, stability_asked(args)))
    }

    pub(super) fn commit(&mut self, args: &CommitArgs) -> Result {
        let file = regular(self.progress.current)?;
        args.offset.checked_add(args.count.into()).ok_or(Status::Inval)?;
        let committed = self.caller.on(&file)?.commit(&file)?;
        self.put(&committed.verifier);
        Ok(())
    }

    pub(super) fn seek(&mut self, args: &SeekArgs) -> Result {
        let file = self.file_for(share::READ, args.stateid)?;
        let what = if args.what == Content::Data { Seek::Data } else { Seek::Hole };
        let found = self.caller.on(&file)?.seek(&file, args.offset, what)?;
        self.put(&SeekResult { eof: found.eof, offset: found.offset });
        Ok(())
    }

    pub(super) fn allocate(&mut self, args: &SpaceArgs) -> Result {
        let file = self.file_for(share::WRITE, args.stateid)?;
        Ok(self.caller.on(&file)?.allocate(&file, args.offset, args.length)?)
    }

    pub(super) fn deallocate(&mut self, args: &SpaceArgs) -> Result {
        let file = self.file_for(share::WRITE, args.stateid)?;
        Ok(self.caller.on(&file)?.deallocate(&file, args.offset, args.length)?)
    }

    /// Always done before the reply, in pieces that the client asks for in turn.
    pub(super) fn copy(&mut self, args: &CopyArgs<'_>) -> Result {
        if !args.source_servers.is_empty() {
            return fail(Status::NotSupp);
        }
        let (source, target, span) = self.ends_of(&args.transfer)?;
        let copied = self.caller.on(&target)?.copy(&source, &target, span)?;
        self.put(&CopyResult {
            callback: None,
            count: copied.count as u64,
            stability: stability_of(copied.stability),
            verifier: copied.verifier,
            consecutive: true,
            synchronous: true,
        });
        Ok(())
    }

    pub(super) fn clone_range(&mut self, transfer: &Transfer) -> Result {
        let (source, target, span) = self.ends_of(transfer)?;
        Ok(self.caller.on(&target)?.clone_range(&source, &target, span)?)
    }

    fn ends_of(&mut self, transfer: &Transfer) -> Result<(Handle, Handle, Span)> {
        let Transfer { source, target, source_offset, target_offset, count } = *transfer;
        let wrong_type = |stop| match stop {
            Stop::Fail(Status::IsDir | Status::Symlink) => Status::WrongType.into(),
            other => other,
        };
        let source = self.file_at(self.progress.saved, share::READ, source).map_err(wrong_type)?;
        let target = self.file_for(share::WRITE, target).map_err(wrong_type)?;
        Ok((source, target, Span { source_offset, target_offset, length: count }))
    }
}
