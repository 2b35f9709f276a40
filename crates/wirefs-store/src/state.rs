//! The state folder: the server's lasting identity, and the lock that keeps a second server out.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::hash::Hasher;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip::SipHasher24;

use crate::error::SetupError;

/// The `identity` file is this line, then 16 bytes of key and 16 of server id.
const IDENTITY_HEADER: &[u8] = b"wirefs identity 1\n";

/// A server that was just killed may hold the lock for a moment longer.
const LOCK_TRIES: u32 = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// The secret behind handles, export ids and listing order.
#[derive(Clone, Copy)]
pub(crate) struct Key(pub(crate) [u8; 16]);

/// Keeps each use of the key apart. Stored values depend on these numbers.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Handle = 1,
    ExportPath = 2,
    ExportFsid = 3,
    Volume = 4,
    KernelHandle = 5,
    Cookie = 6,
    CreateVerifier = 7,
    Grant = 8,
}

impl Key {
    pub(crate) fn hash(&self, purpose: Purpose, number: u64, bytes: &[u8]) -> u64 {
        let mut hasher = SipHasher24::new_with_key(&self.0);
        hasher.write(&[purpose as u8]);
        hasher.write(&number.to_le_bytes());
        hasher.write(bytes);
        hasher.finish()
    }
}

pub(crate) struct State {
    pub(crate) folder: PathBuf,
    /// The folder that leads to nested volumes. A cluster shares it, as it does the next two.
    pub(crate) mounts: PathBuf,
    pub(crate) key: Key,
    pub(crate) server_id: [u8; 16],
    _lock: File,
}

/// A state folder that stands for all servers of a cluster. The first of them founds it.
#[derive(Clone, Copy)]
pub struct SharedState<'a> {
    pub folder: &'a Path,
    /// The caller's own files, which the founder takes there too.
    pub files: &'a [&'a str],
}

impl State {
    pub(crate) fn open(folder: &Path, shared: Option<SharedState<'_>>) -> Result<Self, SetupError> {
        let template = shared.map(|shared| shared.folder);
        let own = Self::load(folder, template).map_err(|cause| SetupError::state(folder, cause))?;
        let Some(shared) = shared else { return Ok(own) };
        own.share(shared).map_err(|cause| SetupError::state(shared.folder, cause))
    }

    /// A new folder takes the identity in `template`, if there is one.
    fn load(folder: &Path, template: Option<&Path>) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder.join("mounts"))?;
        let folder = fs::canonicalize(folder)?;
        let lock = lock(&folder)?;
        if !fs::exists(folder.join("identity"))? {
            let known = template.and_then(|template| fs::read(template.join("identity")).ok());
            let fresh = [IDENTITY_HEADER, &random::<32>()?].concat();
            create_identity(&folder, &known.unwrap_or(fresh))?;
        }
        let (key, server_id) = read_identity(&folder)?;
        Ok(Self { mounts: folder.join("mounts"), folder, key, server_id, _lock: lock })
    }

    fn share(self, shared: SharedState<'_>) -> io::Result<Self> {
        if !fs::exists(shared.folder)? {
            self.found(shared)?;
        }
        let (key, server_id) = read_identity(shared.folder)?;
        if server_id != self.server_id {
            tracing::warn!(
                "{} was not this cluster's first state folder: clients that mounted this server \
                 before it joined have to mount again",
                self.folder.display()
            );
        }
        Ok(Self { mounts: fs::canonicalize(shared.folder)?.join("mounts"), key, server_id, ..self })
    }

    /// In one step, since several servers may try at once.
    fn found(&self, shared: SharedState<'_>) -> io::Result<()> {
        let draft = shared.folder.with_extension(u64::from_le_bytes(random()?).to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(draft.join("mounts"))?;
        for name in shared.files.iter().chain(&["identity"]) {
            if fs::exists(self.folder.join(name))? {
                fs::copy(self.folder.join(name), draft.join(name))?;
                File::open(draft.join(name))?.sync_all()?;
            }
        }
        for record in fs::read_dir(&self.mounts)? {
            let record = record?;
            symlink(fs::read_link(record.path())?, draft.join("mounts").join(record.file_name()))?;
        }
        sync_with_ancestors(&draft.join("mounts"))?;
        match fs::rename(&draft, shared.folder) {
            Err(_) if fs::exists(shared.folder)? => fs::remove_dir_all(draft),
            renamed => renamed.and_then(|()| sync_with_ancestors(shared.folder)),
        }
    }
}

fn read_identity(folder: &Path) -> io::Result<(Key, [u8; 16])> {
    match fs::read(folder.join("identity"))?.strip_prefix(IDENTITY_HEADER).map(<[u8]>::as_chunks) {
        Some((&[key, server_id], [])) => Ok((Key(key), server_id)),
        _ => Err(io::Error::other("its identity file is damaged, or from a later release")),
    }
}

/// Opens or creates a file that only the server's user can read.
pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

pub(crate) fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    // Up to 256 bytes always come whole (getrandom(2)).
    let mut bytes = [0; BYTES];
    getrandom(&mut bytes[..], GetRandomFlags::empty())?;
    Ok(bytes)
}

fn lock(folder: &Path) -> io::Result<File> {
    let file = open_private(&folder.join("lock"))?;
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    Err(io::Error::other("another server is using it"))
}

fn create_identity(folder: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = folder.join("identity.new");
    let mut file = open_private(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(draft, folder.join("identity"))?;
    sync_with_ancestors(folder)
}

fn sync_with_ancestors(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()?;
    // Folders above may be as new as this one. Those that we cannot read are not.
    for above in folder.ancestors().skip(1).flat_map(File::open) {
        let _ = above.sync_all();
    }
    Ok(())
}
