//! What a stateid allows (RFC 8881 §8.2), TEST_STATEID and FREE_STATEID (§18.38, §18.48).

use wirefs_proto::nfs4::{List, Stateid, Status, share};
use wirefs_store::{Error, Handle, Kind};

use crate::nfs4::compound::{Compound, Position, real};
use crate::nfs4::state::State;
use crate::nfs4::state::opens::Share;
use crate::nfs4::state::ticket::StateKey;
use crate::nfs4::stop::{Result, fail};

/// `stateid`, or the one at `position` that it stands for, as it was returned (§16.2.3.1.2).
#[inline]
fn resolve(stateid: Stateid, position: Option<Position>) -> Result<Stateid> {
    if stateid != Stateid::CURRENT {
        return Ok(stateid);
    }
    Ok(position.and_then(|position| position.stateid).ok_or(Status::BadStateid)?)
}

#[inline]
pub(super) fn regular(position: Option<Position>) -> Result<Handle> {
    let file = real(position, Status::IsDir)?;
    if file.kind() == Kind::Regular { Ok(file) } else { Err(Error::NotRegular(file.kind()).into()) }
}

impl Compound<'_, '_> {
    /// The current file, if `stateid` allows `access` to it.
    #[inline]
    pub(super) fn file_for(&mut self, access: u32, stateid: Stateid) -> Result<Handle> {
        self.file_at(self.progress.current, access, stateid)
    }

    #[inline]
    pub(super) fn file_at(
        &mut self,
        position: Option<Position>,
        access: u32,
        given: Stateid,
    ) -> Result<Handle> {
        let (file, client) = (regular(position)?, self.client()?);
        if given == Stateid::ANONYMOUS || given == Stateid::READ_BYPASS {
            self.check_no_reclaim_pending()?;
        } else {
            let stateid = resolve(given, position)?;
            let seqid = if given == Stateid::CURRENT { 0 } else { stateid.seqid };
            let ticket = self.seen.ticket(self.nfs4, stateid.other)?;
            ticket.check(client, seqid)?;
            if ticket.file != file {
                return fail(Status::BadStateid);
            } else if ticket.access() & access != 0 {
                return Ok(file);
            } else if access == share::WRITE {
                return fail(Status::OpenMode);
            }
            // A client that writes part of a page may first have to read it (§9.1.2).
        }
        let wanted = Share { access, deny: share::NONE };
        if self.nfs4.any_open_denies() && self.nfs4.state().opens.conflicts(&file, wanted) {
            return fail(Status::Locked);
        }
        Ok(file)
    }

    /// The key of the caller's state on the current file, for an operation that changes it.
    pub(super) fn key_of(&self, state: &State, stateid: Stateid) -> Result<StateKey> {
        let (file, stateid) = (self.file()?, resolve(stateid, self.progress.current)?);
        let ticket = state.opens.ticket(&stateid.other).filter(|ticket| ticket.file == file);
        ticket.ok_or(Status::BadStateid)?.check(self.client()?, stateid.seqid)?;
        Ok(stateid.other)
    }

    /// Appends `stateid` as a result, and makes it the current one.
    pub(super) fn put_stateid(&mut self, stateid: Stateid) {
        self.put(&stateid);
        if let Some(current) = &mut self.progress.current {
            current.stateid = Some(stateid);
        }
    }

    pub(super) fn test_stateids(&mut self, stateids: &List<'_, Stateid>) -> Result {
        self.check_room(4 + 4 * stateids.len())?;
        self.put(&(stateids.len() as u32));
        for Stateid { seqid, other } in stateids.iter() {
            let client = self.client()?;
            let checked = self.seen.ticket(self.nfs4, other).and_then(|it| it.check(client, seqid));
            self.put(&checked.err().unwrap_or(Status::Ok));
        }
        Ok(())
    }

    pub(super) fn free_stateid(&mut self, stateid: Stateid) -> Result {
        let (client, Stateid { seqid, other }) =
            (self.client()?, resolve(stateid, self.progress.current)?);
        self.seen.ticket(self.nfs4, other)?.check(client, seqid)?;
        // An open is a lock too, which only CLOSE ends.
        let (_, stake) = self.nfs4.state().opens.locker(&other).or(Err(Status::LocksHeld))?;
        self.caller.need_worker()?;
        let locks = stake.locks.lock();
        if locks.table().locks().iter().any(|lock| lock.owner == stake.owner) {
            return fail(Status::LocksHeld);
        }
        self.nfs4.state().opens.free_locker(&other);
        Ok(())
    }
}
