//! Why an operation did not succeed, and the status for each failure of a lower layer.

use wirefs_proto::nfs4::Status;
use wirefs_proto::xdr;
use wirefs_store::{Errno, Error, Kind};

use crate::access::Denied;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It would wait, and has changed nothing yet. A worker runs it again from its start.
    Park,
    Fail(Status),
}

pub type Result<T = ()> = std::result::Result<T, Stop>;

pub fn fail<T>(status: Status) -> Result<T> {
    Err(Stop::Fail(status))
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Fail(status)
    }
}

impl From<xdr::Error> for Stop {
    fn from(error: xdr::Error) -> Self {
        Self::Fail(error.into())
    }
}

impl From<Denied> for Stop {
    fn from(denied: Denied) -> Self {
        Self::Fail(match denied {
            Denied::WouldBlock => return Self::Park,
            Denied::UnknownExport => Status::Stale,
            Denied::NotAllowed => Status::Access,
            Denied::InsecurePort => Status::Perm,
        })
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fail(match error {
            Error::WouldBlock => return Self::Park,
            Error::Stale => Status::Stale,
            Error::BadHandle => Status::BadHandle,
            Error::NotDirectory(_) => Status::NotDir,
            Error::NotRegular(Kind::Directory) => Status::IsDir,
            Error::NotRegular(Kind::Symlink) => Status::Symlink,
            Error::NotRegular(_) => Status::WrongType,
            Error::Os(errno) => status_of(errno),
        })
    }
}

fn status_of(errno: Errno) -> Status {
    match errno {
        Errno::PERM => Status::Perm,
        Errno::NOENT => Status::NoEnt,
        Errno::NXIO | Errno::NODEV => Status::Nxio,
        Errno::ACCESS | Errno::TXTBSY => Status::Access,
        Errno::EXIST => Status::Exist,
        Errno::XDEV => Status::Xdev,
        Errno::NOTDIR => Status::NotDir,
        Errno::ISDIR => Status::IsDir,
        Errno::INVAL | Errno::OVERFLOW => Status::Inval,
        Errno::FBIG => Status::Fbig,
        Errno::NOSPC => Status::NoSpc,
        Errno::ROFS => Status::Rofs,
        Errno::MLINK => Status::Mlink,
        Errno::NAMETOOLONG => Status::NameTooLong,
        Errno::NOTEMPTY => Status::NotEmpty,
        Errno::DQUOT => Status::Dquot,
        Errno::STALE => Status::Stale,
        Errno::LOOP => Status::Symlink,
        Errno::BUSY => Status::FileOpen,
        Errno::ILSEQ => Status::BadName,
        Errno::OPNOTSUPP | Errno::NOSYS => Status::NotSupp,
        Errno::NODATA => Status::NoXattr,
        Errno::TOOBIG | Errno::RANGE => Status::XattrTooBig,
        Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE => Status::Delay,
        Errno::NOLCK => Status::ServerFault,
        _ => Status::Io,
    }
}
