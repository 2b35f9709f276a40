//! Why an operation did not succeed.

use wirefs_proto::nfs4::Status;
use wirefs_proto::xdr;
use wirefs_store::Error;

use crate::access::Denied;
use crate::recalls::Delayed;
use crate::status::Statuses;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has to wait, and then runs again from its start.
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
        Statuses::of_denial(denied).map_or(Self::Park, |it| Self::Fail(it.v4))
    }
}

impl From<Delayed> for Stop {
    fn from(delayed: Delayed) -> Self {
        if delayed == Delayed::Suspend { Self::Park } else { Self::Fail(Status::Delay) }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Statuses::of_error(error).map_or(Self::Park, |it| Self::Fail(it.v4))
    }
}
