//! The layouts that a client holds: getting them, and giving them back (RFC 8881 §12.5).

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::sync::{Mutex, RwLock};
use tokio::time::Instant;
use wirefs_proto::nfs4::callback::Recalled;
use wirefs_proto::nfs4::{
    FILES_LAYOUT, Fsid, IoMode, LayoutCommitArgs, LayoutGetArgs, LayoutGetResult, LayoutReturnArgs,
    Op, Operation, Returned, Stateid, Status, WHOLE_FILE,
};
use wirefs_sys::sync::LocalMutex;

use super::callback::BackChannel;
use super::data_server::Identity;
use super::devices::Devices;
use super::segment::Segment;
use crate::protocol::{Handle, Opened};
use crate::rpc::Call;
use crate::v4::Nfs4;
use crate::{Error, Result, Transport};

/// Room for a handle for each of some hundreds of stripes.
const LAYOUT_BYTES: u32 = 64 << 10;
/// How many ranges of one file are held. At that many they are all given back.
const MAX_SEGMENTS: usize = 1024;
/// How often the back channel is looked after.
const TICK: Duration = Duration::from_secs(1);

/// An open file, whose writes must be committed before their layout is given back.
pub(crate) trait Committer: Send + Sync {
    fn commit_now(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

/// All that is void once the metadata server has lost our session.
struct Epoch {
    devices: Devices,
    back_channel: LocalMutex<BackChannel>,
    /// The count of reconnections when the back channel was last bound.
    bound_at: Mutex<Option<u64>>,
}

#[derive(Default)]
struct Held {
    /// The client's verifier when these were granted.
    verifier: [u8; 8],
    stateid: Option<Stateid>,
    segments: Vec<Arc<Segment>>,
    is_being_returned: bool,
}

/// One file's layout, which all of a client's openings of the file share.
pub(super) struct FileLayout {
    handle: Handle,
    file_system: Option<Fsid>,
    held: LocalMutex<Held>,
    users: LocalMutex<Vec<Weak<dyn Committer>>>,
    /// Held through a LAYOUTGET, which changes the stateid.
    asking: Mutex<()>,
    /// Shared by the I/O that uses the layout, and held alone to give it back.
    pub in_use: RwLock<()>,
}

pub(crate) struct Layouts {
    pub(super) nfs: Arc<Nfs4>,
    transport: Option<Transport>,
    connections: usize,
    epoch: LocalMutex<Option<Arc<Epoch>>>,
    /// In order, so that several are always locked in the same one.
    files: LocalMutex<BTreeMap<Handle, Arc<FileLayout>>>,
}

impl Layouts {
    /// `None` unless the server is a metadata server. Data servers get so many `connections` each.
    pub fn new(
        nfs: &Arc<Nfs4>,
        transport: Option<Transport>,
        connections: usize,
    ) -> Option<Arc<Self>> {
        let (epoch, files) = Default::default();
        let layouts = Self { nfs: nfs.clone(), transport, connections, epoch, files };
        nfs.session().introduction.is_metadata_server().then(|| Arc::new(layouts))
    }

    pub async fn end(&self) {
        let epoch = self.epoch.lock().take();
        if let Some(epoch) = epoch {
            epoch.devices.end().await;
        }
    }

    pub(super) fn join(
        &self,
        handle: &Handle,
        file_system: Option<Fsid>,
        user: Weak<dyn Committer>,
    ) -> Arc<FileLayout> {
        let mut files = self.files.lock();
        let file = files.entry(handle.clone()).or_insert_with(|| {
            let (held, users, asking, in_use) = Default::default();
            Arc::new(FileLayout {
                handle: handle.clone(),
                file_system,
                held,
                users,
                asking,
                in_use,
            })
        });
        file.users.lock().push(user);
        file.clone()
    }

    /// The last user gives the layout back, since a CLOSE may or may not do that (§18.43.3).
    pub(super) async fn leave(&self, file: &Arc<FileLayout>, user: &Weak<dyn Committer>) {
        let is_unused = || {
            let mut users = file.users.lock();
            users.retain(|other| other.strong_count() > 0 && !other.ptr_eq(user));
            users.is_empty()
        };
        if is_unused() {
            self.give_back(std::slice::from_ref(file), None).await;
            let mut files = self.files.lock();
            if is_unused() && files.get(&file.handle).is_some_and(|it| Arc::ptr_eq(it, file)) {
                files.remove(&file.handle);
            }
        }
    }

    /// Looks at what is held, less what an earlier session was granted.
    fn with_held<T>(&self, file: &FileLayout, look: impl FnOnce(&mut Held) -> T) -> T {
        let (verifier, mut held) =
            (self.nfs.session.load().introduction.verifier, file.held.lock());
        if held.verifier != verifier {
            *held = Held { verifier, ..Held::default() };
        }
        look(&mut held)
    }

    pub(super) fn segment(
        &self,
        file: &FileLayout,
        offset: u64,
        writes: bool,
    ) -> Option<Arc<Segment>> {
        self.with_held(file, |held| {
            held.segments.iter().rfind(|it| it.serves(offset, writes)).cloned()
        })
    }

    /// Asks for a segment that holds `offset`. `None` if it is `unwanted` when its turn comes.
    pub(super) async fn get(
        self: &Arc<Self>,
        (file, opened): (&Arc<FileLayout>, &Opened),
        (offset, writes): (u64, bool),
        is_unwanted: impl Fn() -> bool,
    ) -> Result<Option<Arc<Segment>>> {
        let _alone = file.asking.lock().await;
        let found = self.segment(file, offset, writes);
        if found.is_some() || is_unwanted() {
            return Ok(found);
        }
        let (stateid, count) = self.with_held(file, |held| (held.stateid, held.segments.len()));
        if count >= MAX_SEGMENTS {
            self.give_back_soon(file);
            return Ok(None);
        }
        let epoch = self.epoch();
        self.bind_back_channel(&epoch).await;
        let max_bytes = LAYOUT_BYTES.min(self.nfs.session().read_limit());
        let get = Operation::LayoutGet(LayoutGetArgs {
            signal_when_available: false,
            layout_type: FILES_LAYOUT,
            mode: if writes { IoMode::ReadWrite } else { IoMode::Read },
            offset,
            length: WHOLE_FILE,
            least_length: 1,
            stateid: stateid.unwrap_or(opened.stateid()),
            max_bytes,
        });
        let (operations, mut call) =
            ([Operation::PutFh(&file.handle), get], Call::expecting(max_bytes as usize));
        let results = self.nfs.run_with(&operations, &mut call).await?;
        let granted: LayoutGetResult = results.get(Op::LayoutGet)?;
        let verifier = epoch.devices.identity.session.introduction.verifier;
        self.with_held(file, |held| held.note(granted.stateid));
        for layout in granted.layouts.iter().take(MAX_SEGMENTS - count) {
            let segment = Arc::new(Segment::new(&self.nfs, &epoch.devices, layout).await?);
            self.with_held(file, |held| {
                held.segments.extend((held.verifier == verifier).then_some(segment))
            });
        }
        self.segment(file, offset, writes).map(Some).ok_or_else(Error::malformed)
    }

    /// Makes what was written to `range` of `segment` part of the file (§12.5.4).
    pub(super) async fn commit(
        &self,
        file: &FileLayout,
        segment: &Arc<Segment>,
        range: Range<u64>,
    ) -> Result<()> {
        let stateid = self.with_held(file, |held| {
            held.stateid.filter(|_| held.segments.iter().any(|it| Arc::ptr_eq(it, segment)))
        });
        let commit = Operation::LayoutCommit(LayoutCommitArgs {
            offset: range.start,
            length: range.end - range.start,
            reclaim: false,
            stateid: stateid.ok_or_else(|| Error::from_status(Status::BadLayout))?,
            last_written: Some(range.end - 1),
            modified: None,
            layout_type: FILES_LAYOUT,
            body: &[],
        });
        self.nfs.run(&[Operation::PutFh(&file.handle), commit]).await.map(drop)
    }

    pub(super) fn give_back_soon(self: &Arc<Self>, file: &Arc<FileLayout>) {
        let starts = |held: &mut Held| {
            held.stateid.is_some() && !std::mem::replace(&mut held.is_being_returned, true)
        };
        if self.with_held(file, starts) {
            let (layouts, file) = (self.clone(), file.clone());
            tokio::spawn(async move { layouts.give_back(&[file], None).await });
        }
    }

    /// Waits for their I/O, commits it, and returns each by itself or all of them `at_once`.
    async fn give_back(&self, files: &[Arc<FileLayout>], at_once: Option<Returned<'_>>) {
        let mut unused = Vec::new();
        for file in files {
            unused.push(file.in_use.write().await);
        }
        let users: Vec<_> = files.iter().flat_map(|file| file.users.lock().clone()).collect();
        join_all(users.iter().filter_map(Weak::upgrade).map(Committer::commit_now)).await;
        let give = async |file: &FileLayout, returned| {
            let args = LayoutReturnArgs {
                reclaim: false,
                layout_type: FILES_LAYOUT,
                mode: IoMode::Any,
                returned,
            };
            self.nfs.run(&[Operation::PutFh(&file.handle), Operation::LayoutReturn(args)]).await
        };
        for file in files {
            let mut given = None;
            // A recall that crosses the call makes its stateid an old one.
            while at_once.is_none()
                && let Some(stateid) = self.with_held(file, |held| held.stateid)
                && given.replace(stateid) != Some(stateid)
            {
                let whole = Returned::File { offset: 0, length: WHOLE_FILE, stateid, body: &[] };
                match give(file, whole).await.map_err(|error| error.status()) {
                    Err(Some(Status::OldStateid)) => continue,
                    Err(Some(Status::AdminRevoked | Status::DelegRevoked | Status::Expired)) => {
                        let _ = self.nfs.run(&[Operation::FreeStateid(stateid)]).await;
                    }
                    _ => {}
                }
                break;
            }
            *file.held.lock() = Held::default();
        }
        if let Some((file, returned)) = files.first().zip(at_once) {
            let _ = give(file, returned).await;
        }
    }

    /// All of a file's layout is given back, whatever part of it is recalled (§12.5.5.1).
    fn recall(self: &Arc<Self>, epoch: &Epoch, recalled: Recalled<'_>) -> Status {
        let is_meant = |file: &&Arc<FileLayout>| match recalled {
            Recalled::File { handle, .. } => *file.handle == *handle,
            Recalled::FileSystem { fsid } => file.file_system == Some(fsid),
            Recalled::All => true,
        };
        let files: Vec<_> = self.files.lock().values().filter(is_meant).cloned().collect();
        if files.iter().any(|file| file.asking.try_lock().is_err()) {
            // It may have overtaken the reply that grants the layout (§12.5.5.2.1).
            return Status::Delay;
        }
        if files.iter().all(|file| self.with_held(file, |held| held.stateid.is_none())) {
            return Status::NoMatchingLayout;
        }
        epoch.devices.forget();
        let at_once = match recalled {
            Recalled::File { stateid, .. } => {
                self.with_held(&files[0], |held| held.note(stateid));
                self.give_back_soon(&files[0]);
                return Status::Ok;
            }
            Recalled::FileSystem { .. } => Returned::FileSystem,
            Recalled::All => Returned::All,
        };
        let layouts = self.clone();
        tokio::spawn(async move { layouts.give_back(&files, Some(at_once)).await });
        Status::Ok
    }

    fn epoch(self: &Arc<Self>) -> Arc<Epoch> {
        let (session, mut current) = (self.nfs.session(), self.epoch.lock());
        if let Some(epoch) =
            current.as_ref().filter(|it| Arc::ptr_eq(&it.devices.identity.session, &session))
        {
            return epoch.clone();
        }
        let epoch = Arc::new(Epoch {
            back_channel: LocalMutex::new(BackChannel::new(session.id)),
            bound_at: Mutex::default(),
            devices: Devices::new(Identity {
                rpc: self.nfs.rpc.clone(),
                session,
                owner: self.nfs.owner.clone(),
                transport: self.transport,
                connections: self.connections,
                next_session: Mutex::default(),
            }),
        });
        tokio::spawn(tend(Arc::downgrade(self), Arc::downgrade(&epoch)));
        current.insert(epoch).clone()
    }

    /// Gives the server a connection to call on, unless the last one may still be there.
    async fn bind_back_channel(self: &Arc<Self>, epoch: &Arc<Epoch>) {
        let (rpc, mut bound_at) = (&self.nfs.rpc, epoch.bound_at.lock().await);
        let reconnections = Some(rpc.reconnections());
        let Some(connection) = rpc.live_connection().filter(|_| *bound_at != reconnections) else {
            return;
        };
        let weak = (Arc::downgrade(self), Arc::downgrade(epoch));
        connection.serve_callbacks(Arc::new(move |call| {
            let (layouts, epoch) = weak.0.upgrade().zip(weak.1.upgrade())?;
            epoch.back_channel.lock().answer(call, |recalled| layouts.recall(&epoch, recalled))
        }));
        let outcome = epoch.devices.identity.session.bind_back_channel(rpc, &connection).await;
        // A server that refuses can still fence a layout, and we then ask for another.
        if outcome.err().is_none_or(|error| error.status().is_some()) {
            *bound_at = reconnections;
        }
    }
}

impl Held {
    /// Keeps the later of two versions of the layout's stateid (§12.5.3).
    fn note(&mut self, new: Stateid) {
        let is_later =
            |old: Stateid| old.other == new.other && (old.seqid.wrapping_sub(new.seqid) as i32) > 0;
        self.stateid = self.stateid.filter(|old| is_later(*old)).or(Some(new));
    }
}

/// Keeps the back channel bound and the data servers' leases alive, while the epoch lasts.
async fn tend(layouts: Weak<Layouts>, epoch: Weak<Epoch>) {
    let mut renewed = Instant::now();
    loop {
        tokio::time::sleep(TICK).await;
        let Some((layouts, epoch)) = layouts.upgrade().zip(epoch.upgrade()) else { return };
        if renewed.elapsed() >= layouts.nfs.lease() / 3 {
            renewed = Instant::now();
            epoch.devices.renew();
        }
        layouts.bind_back_channel(&epoch).await;
    }
}
