//! What the rest of the client needs from NFS, whichever version the server speaks.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use wirefs_proto::nfs4::Verifier;
use wirefs_sys::buffer::Buffer;

use crate::{Changes, FileKind, Metadata, OpenOptions, Result, Space, v3, v4};

/// The most that one reply to READDIR holds.
pub(crate) const LISTING_BYTES: usize = 64 << 10;
/// The longest target of a symbolic link: Linux's `PATH_MAX`.
pub(crate) const TARGET_BYTES: usize = 4096;

pub(crate) type Handle = Arc<[u8]>;

/// A name in a folder.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub dir: &'a [u8],
    pub name: &'a [u8],
}

/// What a name stands for.
pub(crate) struct Named {
    pub handle: Handle,
    pub metadata: Metadata,
}

/// Where a referral leads. An empty host is the server that gave it.
#[derive(PartialEq)]
pub(crate) struct Location {
    pub host: String,
    pub port: Option<u16>,
    pub path: PathBuf,
}

/// A file and what the server knows this opening of it by. NFSv3 has only the handle.
pub(crate) struct Opened {
    pub handle: Handle,
    pub state: Option<Arc<v4::OpenState>>,
}

/// Where a listing goes on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    pub cookie: u64,
    pub verifier: Verifier,
}

/// A name in a listing, with what the server chose to say about it.
pub(crate) struct Listed {
    pub name: Vec<u8>,
    pub metadata: Option<Metadata>,
    pub handle: Option<Handle>,
}

pub(crate) struct Page {
    pub entries: Vec<Listed>,
    /// `None` at the end of the folder.
    pub next: Option<Cursor>,
}

/// The most bytes in one READ, and in one WRITE.
pub(crate) struct Limits {
    pub read: u64,
    pub write: u64,
}

pub(crate) struct Filled {
    pub data: Buffer,
    pub eof: bool,
}

/// Part of a buffer, and its place in a file.
#[derive(Clone)]
pub(crate) struct Extent {
    pub offset: u64,
    pub buffer: Arc<Buffer>,
    pub range: Range<usize>,
}

pub(crate) struct Written {
    pub count: usize,
    pub is_stable: bool,
    pub verifier: Verifier,
    /// The data server that took it, if one did.
    pub target: Option<v4::pnfs::Target>,
}

#[derive(Clone)]
pub(crate) enum Protocol {
    V3(v3::Nfs3),
    V4(Arc<v4::Nfs4>),
}

impl Protocol {
    /// Ends the session, if there is one.
    pub async fn end(&self) -> Result<()> {
        match self {
            Self::V3(_) => Ok(()),
            Self::V4(nfs) => nfs.end().await,
        }
    }
}

macro_rules! in_either_version {
    ($($(#[$meta:meta])* fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        impl Protocol {$(
            $(#[$meta])*
            pub async fn $name(&self, $($argument: $kind),*) -> Result<$result> {
                match self {
                    Self::V3(nfs) => nfs.$name($($argument),*).await,
                    Self::V4(nfs) => nfs.$name($($argument),*).await,
                }
            }
        )*}
    };
}

in_either_version! {
    /// The name may be `..`.
    fn lookup(place: Place<'_>) -> Named;
    fn metadata(handle: &[u8]) -> Metadata;
    fn set_metadata(target: &Opened, changes: Changes) -> ();
    fn read_link(handle: &[u8]) -> Vec<u8>;
    fn list(dir: &[u8], cursor: Cursor, with_handles: bool) -> Page;
    fn create_dir(place: Place<'_>, mode: u32) -> Handle;
    fn symlink(place: Place<'_>, target: &[u8]) -> ();
    fn link(file: &[u8], place: Place<'_>) -> ();
    fn remove(place: Place<'_>, kind: FileKind) -> ();
    fn rename(from: Place<'_>, to: Place<'_>) -> ();
    fn space(handle: &[u8]) -> Space;
    fn limits(handle: &[u8]) -> Limits;
    /// Opens or creates a regular file, and gives its length. It does not truncate.
    fn open(place: Place<'_>, options: OpenOptions) -> (Opened, u64);
    fn open_handle(handle: &Handle, options: OpenOptions) -> Opened;
    fn read(file: &Opened, offset: u64, sink: Buffer) -> Filled;
    fn write(file: &Opened, extent: &Extent, stable: bool) -> Written;
    fn commit(handle: &[u8]) -> Verifier;
}
