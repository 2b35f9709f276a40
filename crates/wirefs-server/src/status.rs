//! The status that each failure of a lower layer has in NFSv3 and in NFSv4.

use std::time::{Duration, Instant};

use wirefs_proto::nfs3::Status as V3;
use wirefs_proto::nfs4::Status as V4;
use wirefs_store::{Errno, Error, Kind};
use wirefs_sys::sync::SharedMutex;

use crate::access::Denied;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Statuses {
    pub v3: V3,
    pub v4: V4,
}

/// A passing trouble. The client waits and asks again, and keeps the data that it has buffered.
const LATER: (V3, V4) = (V3::Jukebox, V4::Delay);

impl Statuses {
    /// `None` if the call has to start again on a worker.
    pub fn of_denial(denied: Denied) -> Option<Self> {
        let (v3, v4) = match denied {
            Denied::WouldBlock => return None,
            Denied::Unavailable => LATER,
            Denied::UnknownExport => (V3::Stale, V4::Stale),
            Denied::NotAllowed => (V3::Access, V4::Access),
            Denied::WrongSecurity => (V3::Access, V4::WrongSec),
            Denied::InsecurePort => (V3::Perm, V4::Perm),
        };
        Some(Self { v3, v4 })
    }

    /// `None` if the call has to start again on a worker.
    pub fn of_error(error: Error) -> Option<Self> {
        let (v3, v4) = match error {
            Error::WouldBlock => return None,
            Error::Unavailable => LATER,
            Error::Stale => (V3::Stale, V4::Stale),
            Error::ForeignHandle => {
                note_foreign_handle();
                (V3::Stale, V4::Stale)
            }
            Error::BadHandle => (V3::BadHandle, V4::BadHandle),
            Error::NotSync => (V3::NotSync, V4::NotSame),
            Error::NotDirectory(_) => (V3::NotDir, V4::NotDir),
            Error::NotRegular(Kind::Directory) => (V3::IsDir, V4::IsDir),
            Error::NotRegular(Kind::Symlink) => (V3::Inval, V4::Symlink),
            Error::NotRegular(_) => (V3::Inval, V4::WrongType),
            Error::Os(errno) => of_errno(errno),
        };
        Some(Self { v3, v4 })
    }
}

fn note_foreign_handle() {
    static NOTED: SharedMutex<Option<Instant>> = SharedMutex::new(None);
    let mut noted = NOTED.lock();
    if noted.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
        *noted = Some(Instant::now());
        drop(noted);
        tracing::warn!(
            "a client sent a file handle of another NFS server; it has to unmount and mount again"
        );
    }
}

fn of_errno(errno: Errno) -> (V3, V4) {
    match errno {
        Errno::PERM => (V3::Perm, V4::Perm),
        Errno::NOENT => (V3::NoEnt, V4::NoEnt),
        Errno::NXIO => (V3::Nxio, V4::Nxio),
        Errno::NODEV => (V3::NoDev, V4::Nxio),
        Errno::ACCESS | Errno::TXTBSY => (V3::Access, V4::Access),
        // RFC 1813 §3.2: a name that the server cannot take is ACCES.
        Errno::ILSEQ => (V3::Access, V4::BadName),
        Errno::EXIST => (V3::Exist, V4::Exist),
        Errno::XDEV => (V3::Xdev, V4::Xdev),
        Errno::NOTDIR => (V3::NotDir, V4::NotDir),
        Errno::ISDIR => (V3::IsDir, V4::IsDir),
        Errno::INVAL | Errno::OVERFLOW => (V3::Inval, V4::Inval),
        Errno::FBIG => (V3::Fbig, V4::Fbig),
        Errno::TOOBIG | Errno::RANGE => (V3::Fbig, V4::XattrTooBig),
        Errno::NOSPC => (V3::NoSpc, V4::NoSpc),
        Errno::ROFS => (V3::Rofs, V4::Rofs),
        Errno::MLINK => (V3::Mlink, V4::Mlink),
        Errno::NAMETOOLONG => (V3::NameTooLong, V4::NameTooLong),
        Errno::NOTEMPTY => (V3::NotEmpty, V4::NotEmpty),
        Errno::DQUOT => (V3::Dquot, V4::Dquot),
        Errno::STALE => (V3::Stale, V4::Stale),
        Errno::LOOP => (V3::Inval, V4::Symlink),
        Errno::BUSY => (V3::Access, V4::FileOpen),
        Errno::OPNOTSUPP | Errno::NOSYS => (V3::NotSupp, V4::NotSupp),
        Errno::NODATA => (V3::Io, V4::NoXattr),
        Errno::NOLCK => (V3::Io, V4::ServerFault),
        Errno::AGAIN | Errno::INTR | Errno::TIMEDOUT => LATER,
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS => LATER,
        _ => (V3::Io, V4::Io),
    }
}
