//! LOCK, LOCKT and LOCKU (RFC 8881 §18.10 to §18.12).
//!
//! They run on a worker, which holds the file's locks while it asks the kernel. A client that is
//! refused asks again, Linux a second later at the soonest. So a blocking lock first waits here a
//! little, which keeps short critical sections quick.

use std::time::Instant;

use wirefs_proto::nfs4::{
    LockArgs, LockDenied, LockTestArgs, LockType, Locker, StateOwner, Status, UnlockArgs, share,
};

use super::stateids::regular;
use crate::nfs4::compound::Compound;
use crate::nfs4::limits::{MAX_LOCK_WAIT, MAX_LOCKS_PER_FILE, MAX_WAITING_LOCKS};
use crate::nfs4::state::file_locks::{FileLocks, Obstacle, Tally};
use crate::nfs4::state::lock_table::{Lock, Range};
use crate::nfs4::state::opens::LockStake;
use crate::nfs4::state::ticket::StateKey;
use crate::nfs4::stop::{Result, fail};

fn range_of(offset: u64, length: u64) -> Result<Range> {
    let last = match length {
        0 => None,
        u64::MAX => Some(u64::MAX),
        _ => offset.checked_add(length).map(|end| end - 1),
    };
    Ok(Range { first: offset, last: last.ok_or(Status::Inval)? })
}

fn is_exclusive(lock_type: LockType) -> bool {
    matches!(lock_type, LockType::Write | LockType::WriteWaiting)
}

impl Compound<'_, '_> {
    pub(super) fn lock(&mut self, args: &LockArgs<'_>) -> Result {
        self.caller.need_worker()?;
        let file = regular(self.progress.current)?;
        let (range, exclusive) =
            (range_of(args.offset, args.length)?, is_exclusive(args.lock_type));
        let (open, stake) = self.stake_for(args)?;
        let mut locks = stake.locks.lock();
        self.check_lock_limits(&locks)?;
        let wanted = Lock { owner: stake.owner.clone(), range, exclusive };
        let (waiting, deadline) =
            (self.place_in_line(args.lock_type), Instant::now() + MAX_LOCK_WAIT);
        while let Some(obstacle) = locks.lock(&self.caller.on(&file)?, &file, wanted.clone())? {
            if args.reclaim {
                return fail(Status::ReclaimConflict);
            } else if waiting.is_none() || Instant::now() >= deadline {
                return self.deny(&obstacle);
            }
            locks = FileLocks::await_release(locks);
        }
        let advanced = self.nfs4.state().opens.advance_locker(open, &stake);
        if advanced.is_err() {
            // The open was closed meanwhile, and nothing else would release this lock.
            locks.unlock(&stake.owner, range)?;
        }
        self.put_stateid(advanced?);
        Ok(())
    }

    /// `None` if the lock is not to wait.
    fn place_in_line(&self, lock_type: LockType) -> Option<Tally> {
        let blocks = matches!(lock_type, LockType::ReadWaiting | LockType::WriteWaiting);
        let place = blocks.then(|| self.nfs4.shared.waiting_locks.clone());
        place.filter(|place| place.clones() <= MAX_WAITING_LOCKS)
    }

    /// The open under which a lock is asked for, and its owner's stake in the file.
    fn stake_for(&self, args: &LockArgs<'_>) -> Result<(StateKey, LockStake)> {
        let (client, mut state) = (self.client()?, self.nfs4.state());
        state.admit(client, args.reclaim)?;
        let (open, stake) = match args.locker {
            Locker::Existing { stateid, .. } => {
                state.opens.locker(&self.key_of(&state, stateid)?)?
            }
            Locker::New { open, owner, .. } => {
                let open = self.key_of(&state, open)?;
                (open, state.opens.stake(client, owner.name, &self.file()?))
            }
        };
        let needed = if is_exclusive(args.lock_type) { share::WRITE } else { share::READ };
        if state.opens.access_of(&open)? & needed == 0 {
            return fail(Status::OpenMode);
        }
        Ok((open, stake))
    }

    pub(super) fn test_lock(&mut self, args: &LockTestArgs<'_>) -> Result {
        self.caller.need_worker()?;
        let file = regular(self.progress.current)?;
        let (range, exclusive) =
            (range_of(args.offset, args.length)?, is_exclusive(args.lock_type));
        self.check_no_reclaim_pending()?;
        let stake = self.nfs4.state().opens.stake(self.client()?, args.owner.name, &file);
        let wanted = Lock { owner: stake.owner, range, exclusive };
        let obstacle = stake.locks.lock().test(&self.caller.on(&file)?, &file, &wanted)?;
        obstacle.map_or(Ok(()), |obstacle| self.deny(&obstacle))
    }

    pub(super) fn unlock(&mut self, args: &UnlockArgs) -> Result {
        self.caller.need_worker()?;
        let range = range_of(args.offset, args.length)?;
        let state = self.nfs4.state();
        let (open, stake) = state.opens.locker(&self.key_of(&state, args.stateid)?)?;
        drop(state);
        let mut locks = stake.locks.lock();
        if locks.table().would_split(&stake.owner, range) {
            self.check_lock_limits(&locks)?;
        }
        locks.unlock(&stake.owner, range)?;
        let stateid = self.nfs4.state().opens.advance_locker(open, &stake)?;
        self.put_stateid(stateid);
        Ok(())
    }

    /// No status of LOCK names a limit, and DELAY would have the client ask for ever.
    fn check_lock_limits(&self, locks: &FileLocks) -> Result {
        let mut state = self.nfs4.state();
        if locks.table().locks().len() < MAX_LOCKS_PER_FILE
            && state.opens.has_room_for_lock(self.client()?)
        {
            return Ok(());
        }
        state.warn_of_limit("byte-range locks", self.sender());
        fail(Status::ServerFault)
    }

    fn deny(&mut self, Lock { owner, range, exclusive }: &Obstacle) -> Result {
        let local = StateOwner { client_id: 0, name: b"" };
        let owner =
            owner.as_ref().map_or(local, |it| StateOwner { client_id: it.client, name: &it.name });
        self.put(&LockDenied {
            offset: range.first,
            length: if range.last == u64::MAX { u64::MAX } else { range.last - range.first + 1 },
            lock_type: if *exclusive { LockType::Write } else { LockType::Read },
            owner,
        });
        self.check_room(0)?;
        fail(Status::Denied)
    }
}
