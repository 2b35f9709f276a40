//! One call of any program, and its way through the access rules to the store.

use wirefs_proto::gss::Flavor;
use wirefs_proto::rpc::{CallHeader, Refusal};
use wirefs_proto::xdr;
use wirefs_store::{Cache, Context, ExportId};
use wirefs_sys::Patience;

use crate::access::{Access, AccessCache, Claim, Denied, Peer, Protection};
use crate::recalls::Waiting;
use crate::watch::Record;

/// Why a call has no results.
pub(crate) enum Unanswered {
    /// It has to wait: for what [`Waiting::wait`] names, or else for a worker.
    Park {
        brief: bool,
    },
    Refused(Refusal),
    Close,
}

impl From<xdr::Error> for Unanswered {
    fn from(error: xdr::Error) -> Self {
        Self::Refused(error.into())
    }
}

pub(crate) struct Request<'a> {
    pub header: &'a CallHeader<'a>,
    pub arguments: &'a [u8],
    pub peer: Peer,
    /// `None` is the anonymous user.
    pub claim: Option<Claim<'a>>,
    pub protection: Protection,
    pub patience: Patience,
    /// If false, what would wait tells the client to try later.
    pub may_suspend: bool,
    /// Its caller is far past a rate limit, so it is told to try later.
    pub is_put_off: bool,
    /// The export that was last entered, or 0.
    pub export: u64,
    pub waiting: Waiting<'a>,
    pub access: &'a Access,
    pub grants: &'a mut AccessCache,
    pub files: &'a Cache,
    /// What the call did, for metrics.
    pub record: Record,
}

impl Request<'_> {
    /// Logs a change that failed as read-only, if the export's options are the cause.
    pub fn note_read_only(&mut self, export: ExportId) {
        if self.enter(export).is_ok_and(|files| !files.options.writable) {
            self.access.note_read_only(self.peer, export);
        }
    }

    /// The flavours that `export` takes from this client, whichever the call has.
    pub fn flavors_of(&mut self, export: ExportId) -> Result<&[Flavor], Denied> {
        let protection = Protection { is_waived: true, ..self.protection };
        let grant =
            self.access.check(self.grants, self.peer, export, None, protection, self.patience)?;
        Ok(&grant.flavors)
    }

    /// Checks the caller's right to `export`, and returns the store as that caller may use it.
    #[inline]
    pub fn enter(&mut self, export: ExportId) -> Result<Context<'_>, Denied> {
        if self.is_put_off {
            return Err(Denied::Unavailable);
        }
        let Self { peer, claim, protection, patience, .. } = *self;
        let grant = self.access.check(self.grants, peer, export, claim, protection, patience)?;
        self.export = export.0;
        (self.record.export, self.record.uid) = (grant.meter, grant.identity.uid());
        Ok(grant.context(self.files, self.patience))
    }
}
