//! READ, WRITE, COMMIT and READLINK.

use wirefs_proto::nfs3::{self, CommitArgs, CommitOk, ReadArgs, ReadOk, Wcc, WriteArgs, WriteOk};
use wirefs_proto::xdr::Decoder;
use wirefs_store::{Error, Stability};
use wirefs_transport::server::{Placement, Reply};

use super::convert::{post_op, wcc, wire_attributes};
use super::{Done, Stop, arguments, enter, succeed};
use crate::payload::{self, is_brief_write};
use crate::request::Request;

pub(super) fn read(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let ReadArgs { file, offset, count } = arguments(request)?;
    let (store, file) = enter(request, file)?;
    // Over RDMA, Linux relies on every READ reply having attributes, and so the same length.
    let data = payload::read(&store, &file, offset, count as usize, true, reply)?;
    let (attributes, length) = (data.attributes.as_ref().map(wire_attributes), data.length as u32);
    succeed(reply, ReadOk { attributes, count: length, eof: data.eof, length })?;
    data.attach(reply, Placement::Direct);
    request.record.bytes = length.into();
    Ok(())
}

pub(super) fn write(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let mut decoder = Decoder::new(request.arguments);
    let WriteArgs { file, offset, count, stability, length } = decoder.get()?;
    let data = decoder.bytes(length as usize)?;
    if count != length {
        return Err(Stop::Garbage);
    }
    let stability = match stability {
        nfs3::Stability::Unstable => Stability::Unstable,
        nfs3::Stability::DataSync => Stability::Data,
        nfs3::Stability::FileSync => Stability::File,
    };
    let (store, file) = enter(request, file)?;
    let written = match payload::write(&store, &file, (offset, data), stability, true, reply) {
        Err(Error::WouldBlock) => {
            return Err(Stop::Park { brief: is_brief_write(&store, stability) });
        }
        written => written?,
    };
    let committed = match written.stability {
        Stability::Unstable => nfs3::Stability::Unstable,
        Stability::Data => nfs3::Stability::DataSync,
        Stability::File => nfs3::Stability::FileSync,
    };
    request.record.bytes = written.count as u64;
    let wcc = written.attributes.as_ref().map_or(Wcc::default(), wcc);
    succeed(
        reply,
        WriteOk { wcc, count: written.count as u32, committed, verifier: written.verifier },
    )
}

pub(super) fn commit(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let CommitArgs { file, .. } = arguments(request)?;
    let (store, file) = enter(request, file)?;
    let committed = store.commit(&file)?;
    succeed(reply, CommitOk { wcc: wcc(&committed.attributes), verifier: committed.verifier })
}

pub(super) fn readlink(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let link = arguments(request)?;
    let (store, link) = enter(request, link)?;
    let (target, attributes) = store.read_link(&link)?;
    // The text may go in a Write chunk (RFC 8267 §4).
    reply.room(target.len()).copy_from_slice(&target);
    succeed(reply, post_op(&attributes))?;
    reply.encoder().u32(target.len() as u32);
    reply.attach_room(target.len(), Placement::Direct);
    Ok(())
}
