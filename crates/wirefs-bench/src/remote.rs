//! An `nfs://` target, through the wirefs client.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use wirefs_client::{Buffer, Client, File, FileKind, OpenOptions, Url};

use crate::cache::Cache;
use crate::error::{Context, Error, Result};
use crate::folder::{Assignment, Engine, Entry, Folder, Kind, Purpose, Task};
use crate::picker::{Direction, Operation};
use crate::plan::Next;
use crate::stream::{Control, Finished, HEARTBEAT, Stream, lock};
use crate::usage::Crew;
use crate::verify::Stamp;
use crate::workload::Workload;

/// How long a stopped run, or a farewell, waits for a server that may be dead.
const PATIENCE: Duration = Duration::from_secs(2);

/// A job syncs when it says so. All its writes share one buffer, so one that the client keeps for a
/// later commit costs only an entry in a log.
const MAX_UNCOMMITTED_WRITES: usize = 1 << 20;

/// A session of its own, on a runtime of its own, so that streams share nothing.
struct RemoteFolder {
    client: Client,
    runtime: Runtime,
    has_workers: bool,
    defers_commits: bool,
    /// The URL of the folder, without its options.
    address: PathBuf,
    /// The folder of the last name used, so that a run of names in it costs no look-ups.
    last_parent: RefCell<(PathBuf, Client)>,
}

pub(crate) fn open(text: &str, purpose: Purpose) -> Result<(Box<dyn Folder>, Option<PathBuf>)> {
    let mut url = text.parse::<Url>().map_err(|error| Error::Usage(error.to_string()))?;
    let mut defers_commits = url.uncommitted.is_none();
    if let Purpose::Load { block_bytes, shares_buffer } = purpose {
        defers_commits &= shares_buffer;
        let write_bytes = Buffer::MAX_LEN.min(block_bytes as usize).next_multiple_of(4096);
        if defers_commits {
            url.uncommitted = Some(write_bytes.saturating_mul(MAX_UNCOMMITTED_WRITES));
        }
    } else {
        url.nconnect = None;
        url.rails.clear();
    }
    let connections = url.nconnect.unwrap_or(1).max(1 + url.rails.len());
    let cores = connections.min(std::thread::available_parallelism().map_or(1, usize::from));
    let mut builder =
        if cores > 1 { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime =
        builder.worker_threads(cores).thread_name(Crew::helper_name()).enable_all().build();
    let runtime = runtime.doing(|| "start a runtime".into())?;
    let (client, name) = runtime.block_on(Client::locate(&url)).doing(|| format!("open {text}"))?;

    let name = Some(name).filter(|name| !name.as_os_str().is_empty());
    let port = url.port.map(|port| format!(":{port}")).unwrap_or_default();
    let mut address = PathBuf::from(format!("nfs://{}{port}{}", url.host, url.path.display()));
    if name.is_some() {
        address.pop();
    }
    let last_parent = RefCell::new((PathBuf::new(), client.clone()));
    let folder: Box<dyn Folder> = Box::new(RemoteFolder {
        client,
        runtime,
        has_workers: cores > 1,
        defers_commits,
        address,
        last_parent,
    });
    if let Some(name) = &name {
        folder.named("open", name, folder.entry(name))?;
    }
    Ok((folder, name))
}

impl RemoteFolder {
    fn wait<T>(&self, call: impl Future<Output = wirefs_client::Result<T>>) -> io::Result<T> {
        Ok(self.runtime.block_on(call)?)
    }

    /// The folder that holds `name`, and the name within it.
    fn split<'a>(&self, name: &'a Path) -> io::Result<(Client, &'a Path)> {
        let (Some(parent), Some(leaf)) = (name.parent(), name.file_name()) else {
            return Ok((self.client.clone(), name));
        };
        let mut last = self.last_parent.borrow_mut();
        if last.0 != parent {
            *last = (parent.to_owned(), self.wait(self.client.open_dir(parent))?);
        }
        Ok((last.1.clone(), Path::new(leaf)))
    }

    fn part_briefly<T>(&self, farewell: impl Future<Output = T>) {
        let _ = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, farewell).await });
    }
}

impl Drop for RemoteFolder {
    fn drop(&mut self) {
        self.part_briefly(self.client.clone().disconnect());
    }
}

impl Folder for RemoteFolder {
    fn full_name(&self, name: &Path) -> PathBuf {
        self.address.join(name)
    }

    fn entry(&self, name: &Path) -> io::Result<Entry> {
        let (parent, name) = self.split(name)?;
        let metadata = self.wait(parent.metadata(name))?;
        let kind = match metadata.kind {
            FileKind::File => Kind::Data,
            FileKind::Dir => Kind::Folder,
            _ => Kind::Other,
        };
        Ok(Entry { kind, bytes: metadata.len, file_id: metadata.file_id })
    }

    fn create(&self, name: &Path) -> io::Result<()> {
        let options = OpenOptions::new().write(true).create_new(true);
        let (parent, name) = self.split(name)?;
        self.wait(async { parent.open_with(name, options).await?.close().await })
    }

    fn set_len(&self, name: &Path, bytes: u64) -> io::Result<()> {
        self.wait(async {
            let file = self.client.open_with(name, OpenOptions::new().write(true)).await?;
            file.set_len(bytes).await?;
            file.close().await
        })
    }

    fn remove(&self, name: &Path) -> io::Result<()> {
        let (parent, name) = self.split(name)?;
        self.wait(parent.remove_file(name))
    }

    fn create_folder(&self, name: &Path) -> io::Result<()> {
        self.wait(self.client.create_dir(name, 0o755)).map(drop)
    }

    fn remove_folder(&self, name: &Path) -> io::Result<()> {
        self.wait(self.client.remove_dir(name))
    }

    fn engine<'a>(&'a self, task: Task<'a>) -> Result<Box<dyn Engine + 'a>> {
        let workload = task.workload;
        let options = OpenOptions::new().write(workload.pattern.writes());
        let open = |assignment: &Assignment| {
            let (name, stamp) = (self.full_name(&assignment.name), task.stamp(assignment));
            let file = self.wait(self.client.open_with(&assignment.name, options));
            Ok(OpenFile { file: file.doing(|| format!("open {}", name.display()))?, name, stamp })
        };
        let files = task.files.iter().map(open).collect::<Result<_>>()?;
        let mut fill = task.filler();
        let mut block = |is_used| match is_used {
            true => block(&self.client, workload, &mut fill),
            false => Ok(Vec::new()),
        };
        let source = block(workload.pattern.writes())?;
        let lane = |_| Ok(Lane { sink: block(workload.pattern.reads())?, source: source.clone() });
        let lanes = (0..workload.depth).map(lane).collect::<Result<_>>()?;
        Ok(Box::new(RemoteEngine { folder: self, task, files, lanes }))
    }
}

/// The buffers of one operation.
fn block(
    client: &Client,
    workload: &Workload,
    mut fill: impl FnMut(&mut [u8]),
) -> Result<Vec<Buffer>> {
    let buffer = |length| {
        let mut buffer = client.buffer(length).doing(|| "get a buffer".into())?;
        fill(&mut buffer);
        Ok(buffer)
    };
    workload.block_parts(Buffer::MAX_LEN).map(buffer).collect()
}

struct RemoteEngine<'a> {
    folder: &'a RemoteFolder,
    task: Task<'a>,
    files: Vec<OpenFile>,
    lanes: Vec<Lane>,
}

/// One operation after another. It is spawned once, and keeps its buffers.
struct Lane {
    sink: Vec<Buffer>,
    /// Never changed, so the lanes share it, and the client needs no copy to keep until a commit.
    source: Vec<Buffer>,
}

struct OpenFile {
    file: File,
    name: PathBuf,
    stamp: Option<Stamp>,
}

struct Shared {
    client: Client,
    workload: Workload,
    files: Vec<OpenFile>,
    stream: Mutex<Stream>,
}

impl Engine for RemoteEngine<'_> {
    fn run(self: Box<Self>, control: Control) -> Result<Finished> {
        let Self { folder, task, files, lanes } = *self;
        let workload = task.workload;
        let crew = Crew::of_this_thread(folder.has_workers);
        let stream = Mutex::new(Stream::start(workload, task.plan(), crew, control.clone()));
        let client = folder.client.clone();
        let shared = Arc::new(Shared { client, workload: workload.clone(), files, stream });
        let load = async {
            let lanes: JoinSet<_> =
                lanes.into_iter().map(|lane| lane.run(shared.clone())).collect();
            lanes.join_all().await.into_iter().collect::<Result<()>>()?;
            if lock(&shared.stream).needs_final_sync() {
                try_join_all((0..shared.files.len()).map(|file| shared.sync(file))).await?;
            }
            Ok(lock(&shared.stream).finish("nfs"))
        };
        let finished = folder.runtime.block_on(unless_abandoned(load, &control));
        let close = async {
            let files = Arc::into_inner(shared).into_iter().flat_map(|shared| shared.files);
            let close = async |OpenFile { file, name, .. }| {
                file.close().await.doing(|| format!("close {}", name.display()))
            };
            try_join_all(files.map(close)).await.map(drop)
        };
        if finished.is_err() || control.cancel.is_cancelled() {
            folder.part_briefly(close);
        } else {
            folder.runtime.block_on(unless_abandoned(close, &control))?;
        }
        let mut finished = finished?;
        let outcome = &mut finished.outcome;
        outcome.cache = Cache::of_our_client(workload);
        outcome.defers_commits =
            folder.defers_commits && workload.pattern.writes() && workload.synchronous.is_none();
        let agreed = folder.client.negotiated();
        let plural = if agreed.connections == 1 { "" } else { "s" };
        outcome.connection = Some(format!(
            "NFS {} over {}, {} connection{plural}",
            agreed.version, agreed.transport, agreed.connections
        ));
        Ok(finished)
    }
}

/// Gives `work` up if it is still waiting some time after the run was cancelled.
async fn unless_abandoned<T>(
    work: impl Future<Output = Result<T>>,
    control: &Control,
) -> Result<T> {
    let abandon = async {
        while !control.cancel.is_cancelled() {
            tokio::time::sleep(4 * HEARTBEAT).await;
        }
        tokio::time::sleep(PATIENCE).await;
    };
    tokio::select! {
        result = work => result,
        () = abandon => Err(Error::Cancelled),
    }
}

impl Shared {
    async fn sync(&self, file: usize) -> Result<()> {
        let (started, OpenFile { file, name, .. }) = (Instant::now(), &self.files[file]);
        let result = file.sync().await.doing(|| format!("sync {}", name.display()));
        lock(&self.stream).synced(result, started)
    }

    async fn write(
        &self,
        file: usize,
        source: &Buffer,
        (offset, len): (u64, usize),
    ) -> io::Result<()> {
        let (OpenFile { file, stamp, .. }, mut buffer) = (&self.files[file], source.clone());
        buffer.set_len(len);
        stamp.iter().for_each(|stamp| stamp.fill(&mut buffer, offset));
        match self.workload.synchronous.is_some() {
            true => Ok(file.write_stable_at(buffer, offset).await?),
            false => Ok(file.write_at(buffer, offset).await?),
        }
    }

    async fn read(
        &self,
        file: usize,
        mut sink: Buffer,
        (offset, len): (u64, usize),
    ) -> io::Result<Buffer> {
        let OpenFile { file, stamp, .. } = &self.files[file];
        sink.set_len(len);
        let data = file.read_at(sink, offset).await?;
        match stamp {
            _ if data.len() < len => Err(io::ErrorKind::UnexpectedEof.into()),
            Some(stamp) if self.workload.checks_reads() => {
                stamp.check(&data, offset).map(|()| data)
            }
            _ => Ok(data),
        }
    }
}

impl Lane {
    async fn run(mut self, shared: Arc<Shared>) -> Result<()> {
        let result = self.follow_plan(&shared).await;
        result.inspect_err(|_| lock(&shared.stream).control.halt.cancel())
    }

    async fn follow_plan(&mut self, shared: &Shared) -> Result<()> {
        let mut now = Instant::now();
        let mut next = lock(&shared.stream).next(now);
        loop {
            match next {
                Next::Transfer(operation) => {
                    let moved = self.transfer(shared, operation).await.map(|()| operation.bytes);
                    let moved =
                        moved.doing(|| operation.describe(&shared.files[operation.file].name));
                    if moved.is_err() && operation.direction == Direction::Read {
                        // A read that fails keeps its buffers.
                        self.sink = block(&shared.client, &shared.workload, |_| ())?;
                    }
                    (now, next) = Stream::advance(&shared.stream, operation, moved, now)?;
                    continue;
                }
                Next::Sync(_, file) => shared.sync(file).await?,
                Next::Wait(time) => tokio::time::sleep(time).await,
                Next::Done => return Ok(()),
            }
            now = Instant::now();
            next = lock(&shared.stream).next(now);
        }
    }

    /// The parts of a block that is larger than a buffer go out together.
    async fn transfer(&mut self, shared: &Shared, operation: Operation) -> io::Result<()> {
        let Operation { direction, file, offset, bytes } = operation;
        let parts = operation.parts(Buffer::MAX_LEN);
        match (direction, bytes <= Buffer::MAX_LEN) {
            (Direction::Write, true) => {
                shared.write(file, &self.source[0], (offset, bytes)).await?
            }
            (Direction::Write, false) => {
                let writes = self
                    .source
                    .iter()
                    .zip(parts)
                    .map(|(source, part)| shared.write(file, source, part));
                try_join_all(writes).await?;
            }
            (Direction::Read, true) => {
                let data = shared.read(file, self.sink.remove(0), (offset, bytes)).await?;
                self.sink.insert(0, data);
            }
            (Direction::Read, false) => {
                let unused = self.sink.split_off(bytes.div_ceil(Buffer::MAX_LEN));
                let reads = self
                    .sink
                    .drain(..)
                    .zip(parts)
                    .map(|(sink, part)| shared.read(file, sink, part));
                self.sink = try_join_all(reads).await?;
                self.sink.extend(unused);
            }
        }
        Ok(())
    }
}
