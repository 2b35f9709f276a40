//! The state folder: the server's lasting identity, and the lock that keeps a second server out.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::hash::Hasher;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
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
    pub(crate) key: Key,
    pub(crate) server_id: [u8; 16],
    _lock: File,
}

impl State {
    pub(crate) fn open(folder: &Path) -> Result<Self, SetupError> {
        Self::load(folder).map_err(|cause| SetupError::state(folder, cause))
    }

    fn load(folder: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder.join("mounts"))?;
        let folder = fs::canonicalize(folder)?;
        let lock = lock(&folder)?;
        let stored = match fs::read(folder.join("identity")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => create_identity(&folder)?,
            stored => stored?,
        };
        match stored.strip_prefix(IDENTITY_HEADER).map(<[u8]>::as_chunks) {
            Some((&[key, server_id], [])) => {
                Ok(Self { folder, key: Key(key), server_id, _lock: lock })
            }
            _ => Err(io::Error::other("its identity file is damaged, or from a later release")),
        }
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

fn create_identity(folder: &Path) -> io::Result<Vec<u8>> {
    let contents = [IDENTITY_HEADER, &random::<32>()?].concat();
    let draft = folder.join("identity.new");
    let mut file = open_private(&draft)?;
    file.write_all(&contents)?;
    file.sync_all()?;
    fs::rename(draft, folder.join("identity"))?;
    File::open(folder)?.sync_all()?;
    // Folders above may be as new as this one. Those that we cannot read are not.
    for above in folder.ancestors().skip(1).flat_map(File::open) {
        let _ = above.sync_all();
    }
    Ok(contents)
}
