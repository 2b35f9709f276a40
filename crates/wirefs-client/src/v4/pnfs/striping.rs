//! One open file's reads, writes and commits on data servers (RFC 8881 §13.6 to §13.9).

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{OnceCell, RwLockReadGuard};
use tokio::time::Instant;
use wirefs_proto::nfs4::{
    self, Attributes, Bitmap, FILES_LAYOUT, Op, Operation, Stability, Status, Verifier, attr,
    threshold,
};
use wirefs_proto::xdr::Decoder;
use wirefs_sys::buffer::Buffer;
use wirefs_sys::sync::LocalMutex;

use super::data_server::{DataServer, DataSession};
use super::layouts::{Committer, FileLayout, Layouts};
use super::pattern::Units;
use super::segment::Segment;
use crate::protocol::{Extent, Handle, Opened, Written};
use crate::rpc::Call;
use crate::{Error, OpenOptions, Result, buffer};

/// No layout is looked into until a call reaches past this, so that small files cost no more calls.
const SMALL_FILE_BYTES: u64 = 1 << 20;
/// After a refusal the file keeps to the metadata server for a time that doubles within this range.
const PAUSES: Range<Duration> = Duration::from_millis(50)..Duration::from_secs(30);

/// Where a write went, and so where it is committed.
#[derive(Clone)]
pub(crate) struct Target {
    segment: Arc<Segment>,
    server: Arc<DataServer>,
    session: Arc<DataSession>,
    handle: Handle,
}

impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.segment, &other.segment)
            && Arc::ptr_eq(&self.session, &other.session)
            && self.handle == other.handle
    }
}

impl Target {
    pub fn commits_through_mds(&self) -> bool {
        self.segment.commits_through_mds
    }
}

/// The next call of a read or a write.
struct Route<'a> {
    joined: &'a Joined,
    target: Target,
    offset: u64,
    len: usize,
    _in_use: RwLockReadGuard<'a, ()>,
}

struct Joined {
    file: Arc<FileLayout>,
    /// The file's own opening, or one made for a reader that has none: a layout needs a stateid.
    opened: Opened,
    owns_opening: bool,
    /// Its length at the time.
    len: u64,
    /// By the numbers in [`threshold`].
    thresholds: [u64; 4],
}

pub(crate) struct Striping {
    layouts: Arc<Layouts>,
    user: Weak<dyn Committer>,
    /// `None` inside if the file has no layouts.
    joined: OnceCell<Option<Joined>>,
    /// When the latest pause began, and its length.
    pause: LocalMutex<Option<(Instant, Duration)>>,
}

impl Striping {
    pub fn new(layouts: &Arc<Layouts>, user: Weak<dyn Committer>) -> Self {
        Self {
            layouts: layouts.clone(),
            user,
            joined: OnceCell::new(),
            pause: LocalMutex::default(),
        }
    }

    /// Whether a call that ends at `end` is worth offering to [`read`](Self::read) or
    /// [`write`](Self::write).
    pub fn may_serve(&self, end: u64) -> bool {
        self.joined.get().map_or(end > SMALL_FILE_BYTES, Option::is_some)
    }

    pub fn has_joined(&self) -> bool {
        self.joined().is_some()
    }

    fn joined(&self) -> Option<&Joined> {
        self.joined.get()?.as_ref()
    }

    /// The borders that no call at `offset` should cross, as far as they are known.
    pub fn units(&self, offset: u64) -> Option<Units> {
        Some(self.layouts.segment(&self.joined()?.file, offset, false)?.units())
    }

    /// The first address of each data server in the layout for reading.
    pub async fn data_servers(&self, file: &Opened) -> Option<Vec<SocketAddr>> {
        let joined = self.joined.get_or_init(|| self.join(file)).await.as_ref()?;
        let _in_use = joined.file.in_use.read().await;
        let segment = self.ask(joined, 0, false).await?;
        Some(
            segment
                .device
                .servers
                .iter()
                .filter_map(|it| Some(it.addresses.first()?.socket))
                .collect(),
        )
    }

    /// Fills the start of `sink`. If it comes back empty, the metadata server must be asked: only
    /// that can tell a hole from the end of the file (§13.10).
    pub async fn read(&self, file: &Opened, offset: u64, mut sink: Buffer) -> Buffer {
        let Some(route) = self.route(file, offset, sink.len(), false).await else {
            sink.set_len(0);
            return sink;
        };
        let (pool, capacity) =
            (&self.layouts.nfs.rpc.caller().pool, sink.capacity().min(crate::Buffer::MAX_LEN));
        let (mut call, whole) = match route.len == sink.len() {
            true => (Call::receiving(sink), None),
            false => (Call::receiving(buffer::take(pool, route.len)), Some(sink)),
        };
        let (stateid, offset, count) =
            (route.joined.opened.stateid(), route.offset, route.len as u32);
        let read = Operation::Read(nfs4::ReadArgs { stateid, offset, count });
        let result = self.run::<nfs4::ReadResult>(&route.target, read, &mut call).await;
        match (result.and_then(|result| call.received(result.length).ok()), whole) {
            (Some(data), None) => data,
            (data, whole) => {
                let mut sink = whole.unwrap_or_else(|| buffer::take(pool, capacity));
                let data = data.as_deref().unwrap_or_default();
                sink.set_len(data.len());
                sink.copy_from_slice(data);
                sink
            }
        }
    }

    /// Writes the start of `extent`. `None` leaves that to the metadata server.
    pub async fn write(&self, file: &Opened, extent: &Extent, stable: bool) -> Option<Written> {
        let route = self.route(file, extent.offset, extent.range.len(), true).await?;
        let (stateid, offset, length) =
            (route.joined.opened.stateid(), route.offset, route.len as u32);
        let stability = if stable { Stability::FileSync } else { Stability::Unstable };
        let write = Operation::Write(nfs4::WriteArgs { stateid, offset, stability, length });
        let start = extent.range.start;
        let mut call = Call::sending(&extent.buffer, start..start + route.len);
        let nfs4::WriteResult { count, stability, verifier } =
            self.run(&route.target, write, &mut call).await?;
        // FILE_SYNC covers the file's attributes too, so it needs no LAYOUTCOMMIT.
        let is_stable = stability == Stability::FileSync && !route.target.commits_through_mds();
        let written =
            Written { count: count as usize, is_stable, verifier, target: Some(route.target) };
        (1..=length).contains(&count).then_some(written)
    }

    /// The verifier of the data server's COMMIT, unless that failed.
    pub async fn commit(&self, target: &Target) -> Option<Verifier> {
        let commit = Operation::Commit(nfs4::CommitArgs { offset: 0, count: 0 });
        self.run(target, commit, &mut Call::new()).await
    }

    /// Tells the metadata server of committed `writes`. Returns whether it took them all.
    pub async fn publish(&self, writes: Vec<(Target, Range<u64>)>) -> bool {
        let Some(joined) = self.joined() else { return writes.is_empty() };
        let mut ranges: Vec<(Arc<Segment>, Range<u64>)> = Vec::new();
        for (Target { segment, .. }, range) in writes {
            match ranges.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &segment)) {
                Some((_, all)) => *all = all.start.min(range.start)..all.end.max(range.end),
                None => ranges.push((segment, range)),
            }
        }
        let commit = |(segment, range): &(_, Range<u64>)| {
            let (segment, range) = (Arc::clone(segment), range.clone());
            async move { self.layouts.commit(&joined.file, &segment, range).await }
        };
        let failure = join_all(ranges.iter().map(commit)).await.into_iter().find_map(Result::err);
        failure.inspect(|error| self.refused(error)).is_none()
    }

    /// Comes after the file's last commit, and before its CLOSE.
    pub async fn close(&self) {
        let Some(Joined { file, opened, owns_opening, .. }) = self.joined() else { return };
        self.layouts.leave(file, &self.user).await;
        if let Some(state) = opened.state.as_ref().filter(|_| *owns_opening) {
            let _ = self.layouts.nfs.close(state).await;
        }
    }

    async fn run<T: for<'a> wirefs_proto::xdr::Decode<'a>>(
        &self,
        Target { server, session, handle, .. }: &Target,
        operation: Operation<'_>,
        call: &mut Call,
    ) -> Option<T> {
        let results = server.run(session, &[Operation::PutFh(handle), operation], call).await;
        match results.and_then(|results| results.get(operation.op())) {
            Ok(result) => return Some(result),
            // The other data servers are as good as before.
            Err(error) if error.status().is_none() => {}
            Err(error) => self.refused(&error),
        }
        None
    }

    /// Whatever the reason, a new layout may do better than this one.
    fn refused(&self, error: &Error) {
        self.pause(error);
        if let Some(joined) = self.joined() {
            self.layouts.give_back_soon(&joined.file);
        }
    }

    fn pause(&self, error: &Error) {
        let mut pause = self.pause.lock();
        let length = match *pause {
            Some((since, length)) if since.elapsed() < length => return,
            Some((since, length)) if since.elapsed() < 2 * PAUSES.end => PAUSES.end.min(2 * length),
            _ => PAUSES.start,
        };
        tracing::debug!("using no layout for {length:?}: {error}");
        *pause = Some((Instant::now(), length));
    }

    fn is_paused(&self) -> bool {
        self.pause.lock().is_some_and(|(since, length)| since.elapsed() < length)
    }

    async fn route(
        &self,
        file: &Opened,
        offset: u64,
        len: usize,
        writes: bool,
    ) -> Option<Route<'_>> {
        let joined = self.joined.get_or_init(|| Box::pin(self.join(file))).await.as_ref()?;
        let [read_file, write_file, read_io, write_io] = joined.thresholds;
        let (least_file, least_io) =
            if writes { (write_file, write_io) } else { (read_file, read_io) };
        if joined.len.max(offset + len as u64) < least_file
            || (len as u64) < least_io
            || self.is_paused()
        {
            return None;
        }
        // While the layout is being given back, I/O goes on without it.
        let in_use = joined.file.in_use.try_read().ok()?;
        let segment = match self.layouts.segment(&joined.file, offset, writes) {
            Some(segment) => segment,
            None => Box::pin(self.ask(joined, offset, writes)).await?,
        };
        let stretch = segment.stretch(offset)?;
        let session = stretch.server.session().await?;
        let limit =
            if writes { session.session.write_limit() } else { session.session.read_limit() };
        let (offset, len) = (stretch.offset, len.min(stretch.len).min(limit as usize));
        let (server, handle) =
            (stretch.server.clone(), stretch.handle.unwrap_or(&file.handle).clone());
        let target = Target { segment, server, session, handle };
        (len > 0).then_some(Route { joined, target, offset, len, _in_use: in_use })
    }

    async fn ask(&self, joined: &Joined, offset: u64, writes: bool) -> Option<Arc<Segment>> {
        let got =
            self.layouts.get((&joined.file, &joined.opened), (offset, writes), || self.is_paused());
        let error = match got.await {
            Ok(segment) => return segment,
            Err(error) => error,
        };
        match error.status() {
            Some(Status::LayoutTryLater | Status::LayoutUnavailable) => self.pause(&error),
            _ => self.refused(&error),
        }
        None
    }

    async fn join(&self, file: &Opened) -> Option<Joined> {
        let nfs = &self.layouts.nfs;
        let wanted =
            Bitmap::of(&[attr::SIZE, attr::FSID, attr::FS_LAYOUT_TYPES, attr::MDSTHRESHOLD]);
        let results = nfs.getattr(&file.handle, wanted).await.ok()?;
        let attributes: Attributes = results.get(Op::Getattr).ok()?;
        attributes.fs_layout_types?.iter().find(|kind| *kind == FILES_LAYOUT)?;
        let owns_opening = file.state.is_none();
        let opened = match owns_opening {
            true => nfs.open_handle(&file.handle, OpenOptions::new()).await.ok()?,
            false => Opened { handle: file.handle.clone(), state: file.state.clone() },
        };
        let file = self.layouts.join(&file.handle, attributes.fsid, self.user.clone());
        let (len, thresholds) = (attributes.size.unwrap_or(0), thresholds(&attributes));
        Some(Joined { file, opened, owns_opening, len, thresholds })
    }
}

/// Below any of these, I/O belongs on the metadata server (§5.12.6).
fn thresholds(attributes: &Attributes<'_>) -> [u64; 4] {
    use threshold::{READ_FILE_BYTES, READ_IO_BYTES, WRITE_FILE_BYTES, WRITE_IO_BYTES};
    let mut all = attributes.mdsthreshold.iter().flat_map(|all| all.iter());
    let Some(given) = all.find(|it| it.layout_type == FILES_LAYOUT) else { return [0; 4] };
    let mut values = Decoder::new(given.values);
    [READ_FILE_BYTES, WRITE_FILE_BYTES, READ_IO_BYTES, WRITE_IO_BYTES]
        .map(|hint| if given.hints.has(hint) { values.get().unwrap_or(0) } else { 0 })
}
