//! The library's one error type, and the words for each NFS status.

use std::borrow::Cow;
use std::io::{self, ErrorKind};

use rustix::io::Errno;
use wirefs_proto::nfs4::Status;
use wirefs_proto::rpc::Refusal;
use wirefs_proto::xdr;

/// The result of every fallible call in this library.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. It displays as one line that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    status: Option<Status>,
    /// An earlier copy of the call may have run, and caused this failure.
    resent: bool,
    /// Where the kind stands for several.
    errno: Option<Errno>,
}

impl Error {
    /// The class of the failure, as the same failure of a local file would have it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The `errno` that the same failure of a local file would have.
    pub fn errno(&self) -> i32 {
        let errno = match self.status {
            Some(Status::Perm) => Errno::PERM,
            Some(Status::OpenMode) => Errno::BADF,
            Some(Status::BadName | Status::BadChar) => Errno::INVAL,
            _ => self.errno.unwrap_or_else(|| errno_of(self.kind)),
        };
        errno.raw_os_error()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), status: None, resent: false, errno: None }
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn too_many_links() -> Self {
        Self { errno: Some(Errno::LOOP), ..Self::invalid("too many levels of symbolic links") }
    }

    pub(crate) fn malformed() -> Self {
        Self::new(ErrorKind::InvalidData, "the server sent a malformed reply")
    }

    pub(crate) fn from_io(error: &io::Error) -> Self {
        Self::new(error.kind(), error.to_string())
    }

    /// NFSv4's statuses stand for NFSv3's and MOUNT's too, which have the same numbers.
    pub(crate) fn from_number(status: u32) -> Self {
        Self::from_status(Status::from_wire(status).unwrap_or(Status::Io))
    }

    pub(crate) fn from_status(status: Status) -> Self {
        let error = match describe(status) {
            Some((kind, message)) => Self::new(kind, message),
            None => Self::new(
                ErrorKind::Other,
                format!("the server answered with NFS error {} ({status:?})", status as u32),
            ),
        };
        Self { status: Some(status), ..error }
    }

    pub(crate) fn from_refusal(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Auth(_) => {
                Self::new(ErrorKind::PermissionDenied, format!("{refusal}; {PORT}"))
            }
            Refusal::GarbageArguments | Refusal::System => {
                Self::new(ErrorKind::Other, refusal.to_string())
            }
            _ => Self::new(ErrorKind::Unsupported, refusal.to_string()),
        }
    }

    pub(crate) fn status(&self) -> Option<Status> {
        self.status
    }

    pub(crate) fn resent(self, resent: bool) -> Self {
        Self { resent, ..self }
    }

    /// Whether this is `status`, from a call whose own earlier copy may be the reason.
    pub(crate) fn may_be_echo(&self, status: Status) -> bool {
        self.resent && self.status == Some(status)
    }

    pub(crate) fn reworded(self, words: impl FnOnce(&str) -> String) -> Self {
        Self { message: words(&self.message).into(), ..self }
    }
}

pub(crate) const PORT: &str = "a client that is not root needs the export option `insecure`";

fn describe(status: Status) -> Option<(ErrorKind, &'static str)> {
    use ErrorKind as Kind;
    Some(match status {
        Status::Perm => (Kind::PermissionDenied, "operation not permitted"),
        Status::Access => (Kind::PermissionDenied, "permission denied"),
        Status::WrongSec => {
            (Kind::PermissionDenied, "the export asks for another `sec=` or `xprtsec=`")
        }
        Status::OpenMode => (Kind::PermissionDenied, "the file is not open for writing"),
        Status::NoEnt => (Kind::NotFound, "no such file or folder"),
        Status::Io | Status::Nxio => (Kind::Other, "input/output error on the server"),
        Status::Exist => (Kind::AlreadyExists, "it already exists"),
        Status::Xdev => (Kind::CrossesDevices, "the two names are on different file systems"),
        Status::NotDir => (Kind::NotADirectory, "not a folder"),
        Status::IsDir => (Kind::IsADirectory, "it is a folder"),
        Status::Inval => (Kind::InvalidInput, "invalid argument"),
        Status::WrongType | Status::Symlink => (Kind::InvalidInput, "the wrong kind of file"),
        Status::BadOwner => (Kind::InvalidInput, "the server does not know this owner"),
        Status::Fbig => (Kind::FileTooLarge, "file too large"),
        Status::NoSpc => (Kind::StorageFull, "no space left on the server"),
        Status::Dquot => (Kind::QuotaExceeded, "disk quota exceeded on the server"),
        Status::Rofs => (Kind::ReadOnlyFilesystem, "read-only, or not inside an export"),
        Status::Mlink => (Kind::TooManyLinks, "too many links"),
        Status::NameTooLong => (Kind::InvalidFilename, "file name too long"),
        Status::BadName | Status::BadChar => (Kind::InvalidFilename, "the server refuses the name"),
        Status::NotEmpty => (Kind::DirectoryNotEmpty, "the folder is not empty"),
        Status::Stale | Status::BadHandle | Status::FhExpired => {
            (Kind::StaleNetworkFileHandle, "stale file handle: it was removed or unexported")
        }
        Status::NotSupp | Status::AttrNotSupp | Status::OpIllegal => {
            (Kind::Unsupported, "the server does not support this")
        }
        Status::MinorVersMismatch => (Kind::Unsupported, "the server lacks this minor version"),
        Status::Moved => (Kind::HostUnreachable, "the file system has moved to another server"),
        Status::ShareDenied | Status::Locked | Status::FileOpen => {
            (Kind::ResourceBusy, "another client has reserved the file")
        }
        Status::Delay => (Kind::TimedOut, "the server stayed too busy"),
        Status::Grace => (Kind::TimedOut, "the server stayed in its grace period"),
        _ => return None,
    })
}

fn errno_of(kind: ErrorKind) -> Errno {
    match kind {
        ErrorKind::AlreadyExists => Errno::EXIST,
        ErrorKind::BrokenPipe => Errno::PIPE,
        ErrorKind::ConnectionAborted => Errno::CONNABORTED,
        ErrorKind::ConnectionRefused => Errno::CONNREFUSED,
        ErrorKind::ConnectionReset => Errno::CONNRESET,
        ErrorKind::CrossesDevices => Errno::XDEV,
        ErrorKind::DirectoryNotEmpty => Errno::NOTEMPTY,
        ErrorKind::FileTooLarge => Errno::FBIG,
        ErrorKind::HostUnreachable => Errno::HOSTUNREACH,
        ErrorKind::InvalidFilename => Errno::NAMETOOLONG,
        ErrorKind::InvalidInput => Errno::INVAL,
        ErrorKind::IsADirectory => Errno::ISDIR,
        ErrorKind::NetworkUnreachable => Errno::NETUNREACH,
        ErrorKind::NotADirectory => Errno::NOTDIR,
        ErrorKind::NotConnected => Errno::NOTCONN,
        ErrorKind::NotFound => Errno::NOENT,
        ErrorKind::OutOfMemory => Errno::NOMEM,
        ErrorKind::PermissionDenied => Errno::ACCESS,
        ErrorKind::QuotaExceeded => Errno::DQUOT,
        ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
        ErrorKind::ResourceBusy => Errno::BUSY,
        ErrorKind::StaleNetworkFileHandle => Errno::STALE,
        ErrorKind::StorageFull => Errno::NOSPC,
        ErrorKind::TimedOut => Errno::TIMEDOUT,
        ErrorKind::TooManyLinks => Errno::MLINK,
        ErrorKind::Unsupported => Errno::OPNOTSUPP,
        _ => Errno::IO,
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind, error)
    }
}

/// Stands in for `From<xdr::Error>`, which would put an internal type in the public API.
pub(crate) fn decode<'a, T: xdr::Decode<'a>>(decoder: &mut xdr::Decoder<'a>) -> Result<T> {
    decoder.get().map_err(|_| Error::malformed())
}

/// The outcome of a spawned task, which fails only when the runtime shuts down.
pub(crate) fn joined<T>(task: std::result::Result<Result<T>, tokio::task::JoinError>) -> Result<T> {
    task.unwrap_or_else(|error| Err(Error::new(ErrorKind::Other, error.to_string())))
}
