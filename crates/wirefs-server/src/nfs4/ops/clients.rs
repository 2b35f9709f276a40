//! Making and ending client IDs and sessions (RFC 8881 §18.34 to §18.37, §18.50, §18.51).
//!
//! Those that may change the stored client list run on a worker.

use wirefs_proto::nfs4::exchange_flags::*;
use wirefs_proto::nfs4::{
    Binding, CreateSessionArgs, Direction, ExchangeIdArgs, ExchangeIdResult, Implementation,
    MAX_OWNER_BYTES, ProtectionAsked, ProtectionGranted, SessionId, Status, Time, session_flags,
};

use crate::nfs4::compound::Compound;
use crate::nfs4::stop::{Result, fail};

const EXCHANGE_FLAGS: u32 = SUPP_MOVED_REFER
    | SUPP_MOVED_MIGR
    | BIND_PRINC_STATEID
    | USE_NON_PNFS
    | USE_PNFS_MDS
    | USE_PNFS_DS
    | UPDATE_CONFIRMED;
const SESSION_FLAGS: u32 =
    session_flags::PERSIST | session_flags::CONN_BACK_CHAN | session_flags::CONN_RDMA;

const IMPLEMENTATION: Implementation<'_> = Implementation {
    domain: b"",
    name: concat!("wirefs ", env!("CARGO_PKG_VERSION")).as_bytes(),
    date: Time { seconds: 0, nanoseconds: 0 },
};

impl Compound<'_, '_> {
    pub(super) fn exchange_id(&mut self, args: &ExchangeIdArgs<'_>) -> Result {
        self.caller.need_worker()?;
        self.caller.check_admitted()?;
        match args.protection {
            _ if args.owner.len() > MAX_OWNER_BYTES => return fail(Status::BadXdr),
            _ if args.owner.is_empty() || args.flags & !EXCHANGE_FLAGS != 0 => {
                return fail(Status::Inval);
            }
            ProtectionAsked::None => {}
            // Both need RPCSEC_GSS.
            ProtectionAsked::MachineCredential { .. } => return fail(Status::Inval),
            ProtectionAsked::Ssv { .. } => return fail(Status::EncrAlgUnsupp),
        }
        let (nfs4, update) = (self.nfs4, args.flags & UPDATE_CONFIRMED != 0);
        let exchanged = nfs4.state().exchange_id(args.owner, args.verifier, update, self.sender());
        nfs4.settle();
        if nfs4.state().needs_tick(self.arrived.now) {
            (nfs4.wake)();
        }
        let exchanged = exchanged?;
        self.put(&ExchangeIdResult {
            client_id: exchanged.client,
            sequence_id: exchanged.sequence_id,
            flags: USE_NON_PNFS | if exchanged.confirmed { CONFIRMED } else { 0 },
            protection: ProtectionGranted::None,
            server_minor_id: 0,
            server_major_id: &nfs4.server_id,
            server_scope: &nfs4.server_id,
            implementation: Some(IMPLEMENTATION),
        });
        Ok(())
    }

    pub(super) fn create_session(&mut self, args: &CreateSessionArgs<'_>) -> Result {
        self.caller.need_worker()?;
        self.caller.check_admitted()?;
        if args.flags & !SESSION_FLAGS != 0 {
            return fail(Status::Inval);
        }
        let created = self.nfs4.state().create_session(args, self.sender())?;
        self.nfs4.settle();
        self.put(&created);
        Ok(())
    }

    /// Without state protection any connection may carry any session, so nothing is recorded.
    pub(super) fn bind_connection(&mut self, args: &Binding) -> Result {
        self.nfs4.state().session(&args.session)?;
        let direction = match args.direction {
            Direction::ForeOrBoth | Direction::BackOrBoth => Direction::BOTH,
            one => one,
        };
        // Linux wants `rdma_mode` false, also over RDMA.
        self.put(&Binding { session: args.session, direction, rdma_mode: false });
        Ok(())
    }

    pub(super) fn destroy_session(&mut self, id: &SessionId) -> Result {
        let is_own = self.turn().is_ok_and(|turn| turn.session.id == *id);
        if is_own && !self.is_last() {
            return fail(Status::NotOnlyOp);
        }
        Ok(self.nfs4.state().destroy_session(id, self.arrived.now)?)
    }

    pub(super) fn destroy_client(&mut self, id: u64) -> Result {
        self.caller.need_worker()?;
        self.nfs4.state().destroy_client(id)?;
        self.nfs4.settle();
        Ok(())
    }

    pub(super) fn reclaim_complete(&mut self, one_file_system: bool) -> Result {
        if one_file_system {
            // That concerns only a file system that has migrated, and none does.
            return self.node().map(drop);
        }
        self.caller.need_worker()?;
        self.nfs4.state().complete_reclaim(self.client()?)?;
        self.nfs4.settle();
        Ok(())
    }
}
