//! An export to test on.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use wirefs_store::*;

pub struct Served {
    pub cache: Cache,
    pub store: Store,
    pub export: Arc<Export>,
    pub identity: Identity,
    pub options: Options,
    pub folder: TempDir,
    pub state: TempDir,
}

/// One export on each file system under test.
pub fn everywhere() -> impl Iterator<Item = Served> {
    let folders = match std::env::var_os("WIREFS_TEST_FOLDERS") {
        Some(list) => std::env::split_paths(&list).collect(),
        None => vec![std::env::temp_dir(), "/dev/shm".into()],
    };
    folders.into_iter().map(|base| Served::within(&base))
}

pub fn in_memory() -> Served {
    Served::within(Path::new("/dev/shm"))
}

pub fn failure<T>(errno: Errno) -> Result<T> {
    Err(Error::Os(errno))
}

pub fn mode(mode: u32) -> NewAttributes {
    NewAttributes { mode: Some(mode), ..NewAttributes::default() }
}

pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Served {
    pub fn within(base: &Path) -> Self {
        println!("in {}", base.display());
        let folder = tempfile::tempdir_in(base).unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        Self::start(folder, tempfile::tempdir().unwrap())
    }

    pub fn start(folder: TempDir, state: TempDir) -> Self {
        let store = Store::open(state.path()).unwrap();
        let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
        Self {
            cache: store.cache(),
            export: store.add_export(folder.path(), None).unwrap(),
            identity: Identity::new(uid.as_raw(), gid.as_raw(), &[]),
            options: Options::default(),
            store,
            folder,
            state,
        }
    }

    /// Stops the store, does something locally, and starts again.
    pub fn restart(self, meanwhile: impl FnOnce(&Path, &Path)) -> Self {
        let Self { cache, store, export, folder, state, .. } = self;
        drop((cache, store, export));
        meanwhile(folder.path(), state.path());
        Self::start(folder, state)
    }

    pub fn worker(&self) -> Context<'_> {
        let Self { cache, export, identity, options, .. } = self;
        Context { cache, export, identity, options: *options, patience: Patience::MayWait }
    }

    pub fn inline(&self) -> Context<'_> {
        Context { patience: Patience::Inline, ..self.worker() }
    }

    pub fn user<'a>(&'a self, identity: &'a Identity) -> Context<'a> {
        Context { identity, ..self.worker() }
    }

    pub fn root(&self) -> Handle {
        self.export.root()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// Writes a file locally, with its folders, and looks it up.
    pub fn put(&self, relative: &str, contents: &[u8]) -> Handle {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), contents).unwrap();
        self.find(relative)
    }

    pub fn find(&self, relative: &str) -> Handle {
        let step =
            |folder, name: &str| self.worker().lookup(&folder, name.as_bytes()).unwrap().handle;
        relative.split('/').fold(self.root(), step)
    }

    pub fn create(&self, name: &str) -> Handle {
        let made =
            self.worker().create(&self.root(), name.as_bytes(), CreateMode::Guarded, &mode(0o644));
        made.unwrap().handle
    }

    pub fn contents(&self, file: &Handle) -> Result<Vec<u8>> {
        contents(self.worker(), file)
    }

    /// How many descriptors this process has on a path, or on what had that path.
    pub fn descriptors_on(&self, relative: &str) -> usize {
        let path = self.export.path().join(relative);
        let prefix = path.to_str().unwrap().trim_end_matches('/');
        let targets = fs::read_dir("/proc/self/fd")
            .unwrap()
            .flatten()
            .flat_map(|fd| fs::read_link(fd.path()));
        targets.filter(|target| target.to_string_lossy().starts_with(prefix)).count()
    }
}

pub fn contents(context: Context<'_>, file: &Handle) -> Result<Vec<u8>> {
    let mut buffer = vec![0; 1 << 20];
    let count = context.read(file, 0, &mut buffer, true)?.count;
    Ok(buffer[..count].to_vec())
}

pub fn write(context: Context<'_>, file: &Handle, data: &[u8]) -> Result<usize> {
    Ok(context.write(file, 0, data, Stability::Unstable, false)?.count)
}

pub fn run(program: &str, arguments: &[&str], path: &Path) {
    assert!(Command::new(program).args(arguments).arg(path).status().unwrap().success());
}

pub struct Mounted(pub PathBuf);

impl Mounted {
    pub fn at(path: PathBuf, arguments: &[&str]) -> Self {
        fs::create_dir_all(&path).unwrap();
        run("mount", arguments, &path);
        Self(path)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        run("umount", &["--lazy"], &self.0);
    }
}
