//! NFSv3 (RFC 1813).

mod attributes;
pub(crate) mod mount;

use std::io::ErrorKind;
use std::sync::Arc;

use wirefs_proto::nfs3::{self, CreateHow, Handle, Listed, Procedure, Stability, Status};
use wirefs_proto::xdr::{Decode, Encode};
use wirefs_sys::buffer::Buffer;

use self::attributes::{metadata, settable};
use crate::error::decode;
use crate::protocol::{self, Cursor, Extent, Filled, Limits, Named, Opened, Page, Place, Written};
use crate::rpc::{self, Backoff, Call, Reply, Rpc};
use crate::{Changes, Error, FileKind, Metadata, OpenOptions, Result, Space};

#[derive(Clone)]
pub(crate) struct Nfs3(pub Arc<Rpc>);

impl<'a> From<Place<'a>> for nfs3::Place<'a> {
    fn from(place: Place<'a>) -> Self {
        Self { directory: Handle(place.dir), name: place.name }
    }
}

fn rpc_procedure(procedure: Procedure) -> rpc::Procedure {
    rpc::Procedure::nfs(nfs3::VERSION, procedure as u32)
}

fn result<'a, T: Decode<'a>>(reply: &'a Reply) -> Result<T> {
    decode(&mut reply.decoder())
}

fn refusal(status: Status) -> Error {
    Error::from_number(status as u32)
}

impl Nfs3 {
    /// Returns a successful reply, from just past its status.
    async fn call_with(
        &self,
        procedure: Procedure,
        arguments: &(impl Encode + Sync),
        call: &mut Call,
    ) -> Result<Reply> {
        let mut backoff = Backoff::default();
        loop {
            let mut reply = self.0.call(rpc_procedure(procedure), arguments, call).await?;
            let status: u32 = result(&reply)?;
            reply.advance(size_of_val(&status));
            match Status::from_wire(status) {
                Some(Status::Ok) => return Ok(reply),
                Some(Status::Jukebox) if !backoff.is_spent() => backoff.pause().await,
                _ => return Err(Error::from_number(status).resent(call.resent)),
            }
        }
    }

    async fn call(&self, procedure: Procedure, arguments: impl Encode + Sync) -> Result<Reply> {
        self.call_with(procedure, &arguments, &mut Call::new()).await
    }

    pub async fn check_version(&self) -> Result<()> {
        self.0.call(rpc_procedure(Procedure::Null), &(), &mut Call::new()).await.map(drop)
    }

    /// Whether every address knows `root` as the same folder.
    pub async fn is_one_server(&self, root: &[u8]) -> Result<bool> {
        let mut identities = Vec::new();
        let getattr = rpc_procedure(Procedure::Getattr);
        for reply in self.0.call_every_address(getattr, &Handle(root)).await? {
            let attributes: nfs3::GetattrResult = result(&reply)?;
            identities.push(attributes.ok().map(|found| (found.fsid, found.file_id)));
        }
        Ok(identities.iter().all(|identity| *identity == identities[0]))
    }

    pub async fn lookup(&self, place: Place<'_>) -> Result<Named> {
        let reply = self.call(Procedure::Lookup, nfs3::Place::from(place)).await?;
        let found: nfs3::LookupOk = result(&reply)?;
        let metadata = match found.attributes {
            Some(attributes) => metadata(&attributes),
            None => self.metadata(found.object.0).await?,
        };
        Ok(Named { handle: found.object.0.into(), metadata })
    }

    pub async fn metadata(&self, handle: &[u8]) -> Result<Metadata> {
        Ok(metadata(&result(&self.call(Procedure::Getattr, Handle(handle)).await?)?))
    }

    pub async fn set_metadata(&self, target: &Opened, changes: Changes) -> Result<()> {
        let (object, attributes) = (Handle(&target.handle), settable(changes));
        let arguments = nfs3::SetattrArgs { object, attributes, guard: None };
        self.call(Procedure::Setattr, arguments).await.map(drop)
    }

    pub async fn read_link(&self, handle: &[u8]) -> Result<Vec<u8>> {
        let mut call = Call::expecting(protocol::TARGET_BYTES);
        let reply = self.call_with(Procedure::Readlink, &Handle(handle), &mut call).await?;
        Ok(result::<nfs3::ReadlinkOk>(&reply)?.target.to_vec())
    }

    pub async fn list(&self, dir: &[u8], cursor: Cursor, with_handles: bool) -> Result<Page> {
        let (directory, Cursor { cookie, verifier }) = (Handle(dir), cursor);
        let (mut call, count) = (Call::expecting(protocol::LISTING_BYTES), protocol::LISTING_BYTES);
        let (directory_count, max_count) = (count as u32, count as u32);
        let plus =
            nfs3::ReaddirPlusArgs { directory, cookie, verifier, directory_count, max_count };
        match self.call_with(Procedure::ReaddirPlus, &plus, &mut call).await {
            Ok(reply) => page(&reply, cookie, |plus: nfs3::EntryPlus| {
                (plus.entry, plus.attributes, plus.handle.filter(|_| with_handles))
            }),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let plain = nfs3::ReaddirArgs { directory, cookie, verifier, count: max_count };
                let reply = self.call_with(Procedure::Readdir, &plain, &mut call).await?;
                page(&reply, cookie, |entry| (entry, None, None))
            }
            Err(error) => Err(error),
        }
    }

    /// The handle of what `reply` says was made, which a server need not give.
    async fn made(&self, place: Place<'_>, reply: Reply) -> Result<protocol::Handle> {
        match result::<nfs3::CreateOk>(&reply)?.object {
            Some(handle) => Ok(handle.0.into()),
            None => Ok(self.lookup(place).await?.handle),
        }
    }

    pub async fn create_dir(&self, place: Place<'_>, mode: u32) -> Result<protocol::Handle> {
        let attributes = settable(Changes::new().mode(mode));
        let arguments = nfs3::MkdirArgs { place: place.into(), attributes };
        self.made(place, self.call(Procedure::Mkdir, arguments).await?).await
    }

    pub async fn symlink(&self, place: Place<'_>, target: &[u8]) -> Result<()> {
        let attributes = settable(Changes::new().mode(0o777));
        let arguments = nfs3::SymlinkArgs { place: place.into(), attributes, target };
        self.call(Procedure::Symlink, arguments).await.map(drop)
    }

    pub async fn link(&self, file: &[u8], place: Place<'_>) -> Result<()> {
        let arguments = nfs3::LinkArgs { file: Handle(file), place: place.into() };
        self.call(Procedure::Link, arguments).await.map(drop)
    }

    pub async fn remove(&self, place: Place<'_>, kind: FileKind) -> Result<()> {
        let procedure = if kind == FileKind::Dir { Procedure::Rmdir } else { Procedure::Remove };
        self.call(procedure, nfs3::Place::from(place)).await.map(drop)
    }

    pub async fn rename(&self, from: Place<'_>, to: Place<'_>) -> Result<()> {
        let arguments = nfs3::RenameArgs { from: from.into(), to: to.into() };
        self.call(Procedure::Rename, arguments).await.map(drop)
    }

    pub async fn space(&self, handle: &[u8]) -> Result<Space> {
        let nfs3::FsstatOk { total_bytes, free_bytes, available_bytes, .. } =
            result(&self.call(Procedure::Fsstat, Handle(handle)).await?)?;
        Ok(Space { total_bytes, free_bytes, available_bytes })
    }

    pub async fn limits(&self, handle: &[u8]) -> Result<Limits> {
        let info: nfs3::FsinfoOk = result(&self.call(Procedure::Fsinfo, Handle(handle)).await?)?;
        Ok(Limits { read: info.read_max.into(), write: info.write_max.into() })
    }

    pub async fn open(&self, place: Place<'_>, options: OpenOptions) -> Result<(Opened, u64)> {
        if !options.create_new {
            match self.lookup(place).await {
                Err(error) if options.create && error.kind() == ErrorKind::NotFound => {}
                found => return self.open_existing(found?, options).await,
            }
        }
        let how = match options.create_new {
            true => CreateHow::Exclusive(rpc::random().to_be_bytes()),
            false => CreateHow::Unchecked(settable(Changes::new().mode(options.mode))),
        };
        let reply = self.call(Procedure::Create, nfs3::CreateArgs { place: place.into(), how });
        let reply = reply.await?;
        let len = result::<nfs3::CreateOk>(&reply)?.attributes.map_or(0, |made| made.size);
        Ok((Opened { handle: self.made(place, reply).await?, state: None }, len))
    }

    async fn open_existing(&self, named: Named, options: OpenOptions) -> Result<(Opened, u64)> {
        match named.metadata.kind {
            FileKind::File => {}
            FileKind::Dir => return Err(refusal(Status::IsDir)),
            _ => return Err(Error::from_status(wirefs_proto::nfs4::Status::WrongType)),
        }
        Ok((self.open_handle(&named.handle, options).await?, named.metadata.len))
    }

    /// NFSv3 has no OPEN, so this asks now whether reads and writes would be refused later.
    pub async fn open_handle(
        &self,
        handle: &protocol::Handle,
        options: OpenOptions,
    ) -> Result<Opened> {
        let access = if options.writes() { nfs3::ACCESS_MODIFY } else { nfs3::ACCESS_READ };
        let arguments = nfs3::AccessArgs { object: Handle(handle), access };
        let allowed: nfs3::AccessOk = result(&self.call(Procedure::Access, arguments).await?)?;
        if allowed.access & access == 0 {
            return Err(refusal(Status::Access));
        }
        Ok(Opened { handle: handle.clone(), state: None })
    }

    pub async fn read(&self, file: &Opened, offset: u64, sink: Buffer) -> Result<Filled> {
        let (file, count) = (Handle(&file.handle), sink.len() as u32);
        let (arguments, mut call) = (nfs3::ReadArgs { file, offset, count }, Call::receiving(sink));
        let reply = self.call_with(Procedure::Read, &arguments, &mut call).await?;
        let read: nfs3::ReadOk = result(&reply)?;
        Ok(Filled { data: call.received(read.length)?, eof: read.eof })
    }

    pub async fn write(&self, file: &Opened, extent: &Extent, stable: bool) -> Result<Written> {
        let (file, offset, count) =
            (Handle(&file.handle), extent.offset, extent.range.len() as u32);
        let stability = if stable { Stability::FileSync } else { Stability::Unstable };
        let arguments = nfs3::WriteArgs { file, offset, count, stability, length: count };
        let mut call = Call::sending(&extent.buffer, extent.range.clone());
        let nfs3::WriteOk { count, committed, verifier, .. } =
            result(&self.call_with(Procedure::Write, &arguments, &mut call).await?)?;
        Ok(Written {
            count: count as usize,
            is_stable: committed == Stability::FileSync,
            verifier,
            target: None,
        })
    }

    pub async fn commit(&self, handle: &[u8]) -> Result<nfs3::Verifier> {
        let arguments = nfs3::CommitArgs { file: Handle(handle), offset: 0, count: 0 };
        Ok(result::<nfs3::CommitOk>(&self.call(Procedure::Commit, arguments).await?)?.verifier)
    }
}

fn page<'a, E: Decode<'a>>(
    reply: &'a Reply,
    mut cookie: u64,
    parts: impl Fn(E) -> (nfs3::Entry<'a>, nfs3::PostOp, Option<Handle<'a>>),
) -> Result<Page> {
    let (mut decoder, mut entries) = (reply.decoder(), Vec::new());
    let nfs3::ReaddirOk { verifier, .. } = decode(&mut decoder)?;
    loop {
        match decode(&mut decoder)? {
            Listed::Entry(listed) => {
                let (entry, attributes, handle) = parts(listed);
                cookie = entry.cookie;
                entries.push(protocol::Listed {
                    name: entry.name.to_vec(),
                    metadata: attributes.as_ref().map(metadata),
                    handle: handle.map(|handle| handle.0.into()),
                });
            }
            Listed::End { eof } => {
                return Ok(Page { entries, next: (!eof).then_some(Cursor { cookie, verifier }) });
            }
        }
    }
}
