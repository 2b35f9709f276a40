//! NFSv4.1 (RFC 8881) and 4.2 (RFC 7862).

mod attributes;
mod compound;
mod open;
mod owners;
pub(crate) mod pnfs;
mod session;
mod slots;
mod walk;
mod xattrs;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use wirefs_proto::nfs4::{
    self, Attributes, Bitmap, Content, NewObject, Op, Operation, Stability, Status, attr,
};
use wirefs_sys::buffer::Buffer;
use wirefs_sys::sync::LocalMutex;

use self::attributes::{METADATA, metadata, settable};
use self::compound::Results;
pub(crate) use self::open::OpenState;
use self::session::Session;
use crate::error::decode;
use crate::protocol::{
    self, Cursor, Extent, Filled, Handle, Limits, Listed, Opened, Page, Place, Written,
};
use crate::rpc::{Call, Rpc, random};
use crate::{Changes, Error, FileKind, Metadata, Result, Space};

pub(crate) struct Nfs4 {
    rpc: Arc<Rpc>,
    /// What the server knows this client by, across restarts of the server.
    owner: Vec<u8>,
    pub minor_version: u32,
    session: ArcSwap<Session>,
    recovering: tokio::sync::Mutex<()>,
    /// Known once it is being renewed.
    lease: OnceLock<Duration>,
    opens: LocalMutex<HashMap<[u8; 8], Arc<OpenState>>>,
    next_owner: AtomicU64,
    can_seek: AtomicBool,
    has_ended: AtomicBool,
}

impl Nfs4 {
    pub async fn connect(rpc: Arc<Rpc>, minor_version: u32) -> Result<Arc<Self>> {
        let machine = rpc.caller().machine.escape_ascii();
        let owner = format!("wirefs {machine} {} {:016x}", std::process::id(), random());
        let session = Session::create(&rpc, minor_version, owner.as_bytes()).await?;
        session.finish_reclaims(&rpc).await?;
        Ok(Arc::new(Self {
            rpc,
            owner: owner.into_bytes(),
            minor_version,
            session: ArcSwap::from_pointee(session),
            recovering: tokio::sync::Mutex::new(()),
            lease: OnceLock::new(),
            opens: LocalMutex::default(),
            next_owner: AtomicU64::new(0),
            can_seek: AtomicBool::new(minor_version >= 2),
            has_ended: AtomicBool::new(false),
        }))
    }

    /// Finds the top of the server's namespace, and starts to renew the lease.
    pub async fn mount(self: &Arc<Self>) -> Result<Handle> {
        let lease = Operation::Getattr(Bitmap::of(&[attr::LEASE_TIME]));
        let results = self.run(&[Operation::PutRootFh, Operation::GetFh, lease]).await?;
        let mut reader = results.reader();
        let handle = reader.next::<&[u8]>(Op::GetFh)?.into();
        let Attributes { lease_time, .. } = reader.next(Op::Getattr)?;
        let seconds = lease_time.ok_or_else(Error::malformed)?.max(1);
        if self.lease.set(Duration::from_secs(seconds.into())).is_ok() {
            self.keep_lease(self.lease());
        }
        Ok(handle)
    }

    fn lease(&self) -> Duration {
        *self.lease.get().expect("nothing is opened before the mount")
    }

    async fn getattr(self: &Arc<Self>, handle: &[u8], wanted: Bitmap) -> Result<Results> {
        self.run(&[Operation::PutFh(handle), Operation::Getattr(wanted)]).await
    }

    pub async fn metadata(self: &Arc<Self>, handle: &[u8]) -> Result<Metadata> {
        let results = self.getattr(handle, METADATA).await?;
        metadata(&results.get(Op::Getattr)?).ok_or_else(Error::malformed)
    }

    pub async fn set_metadata(self: &Arc<Self>, target: &Opened, changes: Changes) -> Result<()> {
        let mut storage = Vec::new();
        let names = owners::names_for(changes, self.rpc.caller().protection.flavor);
        let attributes = attributes::settable_with(&mut storage, changes, &names);
        let setattr = |stateid| Operation::Setattr(nfs4::SetattrArgs { stateid, attributes });
        self.run_on(target, &mut Call::new(), setattr).await.map(drop)
    }

    pub async fn read_link(self: &Arc<Self>, handle: &[u8]) -> Result<Vec<u8>> {
        let mut call = Call::expecting(protocol::TARGET_BYTES);
        let operations = [Operation::PutFh(handle), Operation::Readlink];
        Ok(self.run_with(&operations, &mut call).await?.get::<&[u8]>(Op::Readlink)?.to_vec())
    }

    pub async fn list(
        self: &Arc<Self>,
        dir: &[u8],
        cursor: Cursor,
        with_handles: bool,
    ) -> Result<Page> {
        let wanted = METADATA.with(attr::RDATTR_ERROR);
        let (mut cookie, max_bytes) = (cursor.cookie, self.session().listing_limit());
        let readdir = Operation::Readdir(nfs4::ReaddirArgs {
            cookie,
            verifier: cursor.verifier,
            max_name_bytes: max_bytes,
            max_bytes,
            attributes: if with_handles { wanted.with(attr::FILEHANDLE) } else { wanted },
        });
        let mut call = Call::expecting(max_bytes as usize);
        let results = self.run_with(&[Operation::PutFh(dir), readdir], &mut call).await?;
        let (mut reader, mut entries) = (results.reader(), Vec::new());
        let verifier = reader.next(Op::Readdir)?;
        while let Some(entry) = decode::<Option<nfs4::Entry>>(&mut reader.0)? {
            cookie = entry.cookie;
            let attributes = entry.attributes.parse().map_err(|_| Error::malformed())?;
            let (metadata, handle) = (metadata(&attributes), attributes.filehandle.map(Into::into));
            entries.push(Listed { name: entry.name.to_vec(), metadata, handle });
        }
        let eof: bool = decode(&mut reader.0)?;
        Ok(Page { entries, next: (!eof).then_some(Cursor { cookie, verifier }) })
    }

    async fn create(
        self: &Arc<Self>,
        place: Place<'_>,
        object: NewObject<'_>,
        changes: Changes,
    ) -> Result<Handle> {
        let mut storage = Vec::new();
        let attributes = settable(&mut storage, changes);
        let create = Operation::Create(nfs4::CreateArgs { object, name: place.name, attributes });
        let results = self.run(&[Operation::PutFh(place.dir), create, Operation::GetFh]).await?;
        let mut reader = results.reader();
        reader.next::<nfs4::CreateResult>(Op::Create)?;
        Ok(reader.next::<&[u8]>(Op::GetFh)?.into())
    }

    pub async fn create_dir(self: &Arc<Self>, place: Place<'_>, mode: u32) -> Result<Handle> {
        self.create(place, NewObject::Directory, Changes::new().mode(mode)).await
    }

    pub async fn symlink(self: &Arc<Self>, place: Place<'_>, target: &[u8]) -> Result<()> {
        self.create(place, NewObject::Symlink { target }, Changes::new()).await.map(drop)
    }

    pub async fn link(self: &Arc<Self>, file: &[u8], place: Place<'_>) -> Result<()> {
        let (from, to) = (Operation::PutFh(file), Operation::PutFh(place.dir));
        self.run(&[from, Operation::SaveFh, to, Operation::Link(place.name)]).await.map(drop)
    }

    /// NFSv4's REMOVE takes files and folders alike, so the kind is checked first.
    pub async fn remove(self: &Arc<Self>, place: Place<'_>, kind: FileKind) -> Result<()> {
        let found = self.lookup(place).await.map_err(|error| error.resent(false))?;
        match (kind == FileKind::Dir, found.metadata.kind == FileKind::Dir) {
            (true, false) => return Err(Error::from_status(Status::NotDir)),
            (false, true) => return Err(Error::from_status(Status::IsDir)),
            _ => {}
        }
        self.run(&[Operation::PutFh(place.dir), Operation::Remove(place.name)]).await.map(drop)
    }

    pub async fn rename(self: &Arc<Self>, from: Place<'_>, to: Place<'_>) -> Result<()> {
        let rename = Operation::Rename(nfs4::RenameArgs { from: from.name, to: to.name });
        let operations =
            [Operation::PutFh(from.dir), Operation::SaveFh, Operation::PutFh(to.dir), rename];
        self.run(&operations).await.map(drop)
    }

    pub async fn space(self: &Arc<Self>, handle: &[u8]) -> Result<Space> {
        let wanted = Bitmap::of(&[attr::SPACE_AVAIL, attr::SPACE_FREE, attr::SPACE_TOTAL]);
        let results = self.getattr(handle, wanted).await?;
        let Attributes { space_total, space_free, space_avail, .. } = results.get(Op::Getattr)?;
        let known = |bytes: Option<u64>| bytes.ok_or_else(|| Error::from_status(Status::NotSupp));
        Ok(Space {
            total_bytes: known(space_total)?,
            free_bytes: known(space_free)?,
            available_bytes: known(space_avail)?,
        })
    }

    pub async fn limits(self: &Arc<Self>, handle: &[u8]) -> Result<Limits> {
        let results = self.getattr(handle, Bitmap::of(&[attr::MAXREAD, attr::MAXWRITE])).await?;
        let Attributes { maxread, maxwrite, .. } = results.get(Op::Getattr)?;
        let session = self.session();
        let within = |file_system: Option<u64>, session: u32| {
            file_system.filter(|&bytes| bytes > 0).unwrap_or(u64::MAX).min(session.into())
        };
        Ok(Limits {
            read: within(maxread, session.read_limit()),
            write: within(maxwrite, session.write_limit()),
        })
    }

    pub async fn read(
        self: &Arc<Self>,
        file: &Opened,
        offset: u64,
        sink: Buffer,
    ) -> Result<Filled> {
        let (count, mut call) = (sink.len() as u32, Call::receiving(sink));
        let read = |stateid| Operation::Read(nfs4::ReadArgs { stateid, offset, count });
        let nfs4::ReadResult { eof, length } =
            self.run_on(file, &mut call, read).await?.get(Op::Read)?;
        Ok(Filled { data: call.received(length)?, eof })
    }

    pub async fn write(
        self: &Arc<Self>,
        file: &Opened,
        extent: &Extent,
        stable: bool,
    ) -> Result<Written> {
        let (offset, length) = (extent.offset, extent.range.len() as u32);
        let stability = if stable { Stability::FileSync } else { Stability::Unstable };
        let write =
            |stateid| Operation::Write(nfs4::WriteArgs { stateid, offset, stability, length });
        let mut call = Call::sending(&extent.buffer, extent.range.clone());
        let nfs4::WriteResult { count, stability, verifier } =
            self.run_on(file, &mut call, write).await?.get(Op::Write)?;
        Ok(Written {
            count: count as usize,
            is_stable: stability == Stability::FileSync,
            verifier,
            target: None,
        })
    }

    pub async fn commit(self: &Arc<Self>, handle: &[u8]) -> Result<nfs4::Verifier> {
        let commit = Operation::Commit(nfs4::CommitArgs { offset: 0, count: 0 });
        self.run(&[Operation::PutFh(handle), commit]).await?.get(Op::Commit)
    }

    /// The first data at or after `offset`, up to the next hole (RFC 7862 §15.11).
    pub async fn next_data(
        self: &Arc<Self>,
        file: &Opened,
        offset: u64,
    ) -> Result<Option<Range<u64>>> {
        let Some(data) = self.seek(file, offset, Content::Data).await? else { return Ok(None) };
        let hole = self.seek(file, data, Content::Hole).await?;
        Ok(hole.map(|hole| data..hole).filter(|range| !range.is_empty()))
    }

    async fn seek(
        self: &Arc<Self>,
        file: &Opened,
        offset: u64,
        what: Content,
    ) -> Result<Option<u64>> {
        if !self.can_seek.load(Relaxed) {
            return Err(Error::from_status(Status::NotSupp));
        }
        let seek = |stateid| Operation::Seek(nfs4::SeekArgs { stateid, offset, what });
        match self.run_on(file, &mut Call::new(), seek).await {
            // `eof` is of no use: servers set it on different occasions.
            Ok(results) => Ok(Some(results.get::<nfs4::SeekResult>(Op::Seek)?.offset.max(offset))),
            Err(error) if error.status() == Some(Status::Nxio) => Ok(None),
            Err(error) => {
                self.can_seek.fetch_and(error.kind() != ErrorKind::Unsupported, Relaxed);
                Err(error)
            }
        }
    }
}
