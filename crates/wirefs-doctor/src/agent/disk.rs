//! All that the agent does to files, which is within its scratch folder.

use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, Mode, OFlags, fadvise, openat};
use wirefs_bench::{Bench, Cancel, Target};

use crate::host::System;
use crate::report::{Direction, Shape, Work};
use crate::scratch::{Files, Load, PREFIX, Sample};
use crate::units::MIB;
use crate::wire::SLICE_LIMIT;
use crate::{Error, Result};

const FILE_BYTES_LIMIT: u64 = 1024 * MIB;
const DEPTH_LIMIT: u32 = 256;
const PATHS_LIMIT: usize = 64;
/// The file of a doctor that died is removed after this long.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub struct Disk {
    path: PathBuf,
    folder: File,
    pub file_system: String,
    cancel: Cancel,
    session: Mutex<Option<Session>>,
}

/// Dropping the bench removes the file.
struct Session {
    bench: Bench,
    files: Files,
    last_used: Instant,
}

impl Disk {
    pub fn open(folder: &Path, cancel: &Cancel) -> Result<Self> {
        let opened = folder.canonicalize().and_then(|path| {
            let folder =
                rustix::fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?;
            Ok((path, File::from(folder)))
        });
        let (path, folder) =
            opened.map_err(Error::io(format!("use {} for scratch", folder.display())))?;
        let file_system = System::this().place(&path).map(|place| place.mount.file_system);
        let (file_system, cancel) = (file_system.unwrap_or_default(), cancel.clone());
        Ok(Self { path, folder, file_system, cancel, session: Mutex::default() })
    }

    pub fn sample(&self, load: Load, slice: Duration) -> Result<Sample> {
        let Shape { block_bytes: 4096..=MIB, streams: 1, depth: 1..=DEPTH_LIMIT } = load.shape
        else {
            let limits = format!("one stream, 4 KiB to 1 MiB, and a depth of 1 to {DEPTH_LIMIT}");
            return Err(Error::Failed(format!("a disk load has {limits}")));
        };
        self.with_files(slice, |bench, files, slice| {
            if load.direction == Direction::Read {
                files.fill(bench, 1)?;
            }
            // Without direct I/O, the bench still drops the file from the cache before each pass.
            match files.sample(bench, load, slice, None) {
                Err(Error::NoDirectIo) => {
                    files.sample(bench, Load { direct: false, ..load }, slice, None)
                }
                sample => sample,
            }
        })
    }

    pub fn pace(&self, work: Work, slice: Duration) -> Result<f64> {
        if matches!(work, Work::SmallFiles | Work::Unknown) {
            return Err(Error::Failed("the agent has only one file to work on".into()));
        }
        self.with_files(slice, |bench, files, slice| files.pace(bench, work, slice))
    }

    fn with_files<T>(
        &self,
        slice: Duration,
        load: impl FnOnce(&mut Bench, &Files, Duration) -> Result<T>,
    ) -> Result<T> {
        let busy = |_| Error::Failed("another doctor is measuring this disk".into());
        let mut session = self.session.try_lock().map_err(busy)?;
        let slice = slice.clamp(Duration::from_millis(1), SLICE_LIMIT);
        let Session { bench, files, last_used } = match &mut *session {
            Some(session) => session,
            None => {
                let (mut bench, target) =
                    (Bench::new(self.cancel.clone()), Target::Local(self.path.clone()));
                let files = Files::sized(&mut bench, target, FILE_BYTES_LIMIT, slice)?;
                session.insert(Session { bench, files, last_used: Instant::now() })
            }
        };
        let sample = load(bench, files, slice);
        *last_used = Instant::now();
        sample
    }

    /// Returns how many of `paths` were a doctor's files.
    pub fn evict(&self, paths: &[String]) -> usize {
        let evict = |path: &&String| {
            let file = self.open_scratch(Path::new(path))?;
            // Dirty pages cannot be dropped.
            file.sync_data().ok()?;
            fadvise(&file, 0, None, Advice::DontNeed).ok()
        };
        paths.iter().take(PATHS_LIMIT).filter(|path| evict(path).is_some()).count()
    }

    /// Goes down a name at a time and follows no link, so that nothing outside can be reached.
    fn open_scratch(&self, path: &Path) -> Option<File> {
        path.file_name()?.to_str()?.strip_prefix(PREFIX)?;
        let mut here = self.folder.try_clone().ok()?;
        for component in path.components() {
            let Component::Normal(name) = component else { return None };
            let kind =
                rustix::fs::statat(&here, name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW).ok()?;
            let kind = rustix::fs::FileType::from_raw_mode(kind.st_mode);
            if !kind.is_dir() && !kind.is_file() {
                return None;
            }
            let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
            here = retry_while_leased(|| openat(&here, name, flags, Mode::empty()))?.into();
        }
        here.metadata().ok()?.is_file().then_some(here)
    }

    pub fn tidy(&self) {
        if let Ok(mut session) = self.session.try_lock() {
            session.take_if(|session| session.last_used.elapsed() > IDLE_LIMIT);
        }
    }

    pub fn remove_file(&self) {
        let session = self.session.lock().ok().and_then(|mut session| session.take());
        if let Some(Err(error)) = session.map(|session| session.bench.close()) {
            tracing::warn!("{}", Error::from(error));
        }
    }
}

/// An NFS client's delegation is a lease, which an open that does not block only starts to recall.
fn retry_while_leased<T>(open: impl Fn() -> rustix::io::Result<T>) -> Option<T> {
    const PAUSE: Duration = Duration::from_millis(10);
    for _ in 0..300 {
        match open() {
            Err(rustix::io::Errno::WOULDBLOCK) => std::thread::sleep(PAUSE),
            opened => return opened.ok(),
        }
    }
    None
}
