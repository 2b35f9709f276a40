//! Open files, share reservations and lock stateids (RFC 8881 §9).
//!
//! An open holds no descriptor. Only a file with byte-range locks does.

use std::collections::HashMap;
use std::sync::Arc;

use wirefs_proto::nfs4::{Stateid, Status, share};
use wirefs_store::{ExportId, Handle, Hold};
use wirefs_sys::sync::SharedMutex;

use super::file_locks::{FileLocks, LockOwner, Tally};
use super::lock_table::Range;
use super::ticket::{StateKey, Ticket};
use crate::nfs4::limits::{MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_OPENS, MAX_OPENS_PER_CLIENT};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub access: u32,
    pub deny: u32,
}

/// One lock-owner's part in one file's locks.
#[derive(Clone)]
pub struct LockStake {
    pub owner: LockOwner,
    pub locks: Arc<SharedMutex<FileLocks>>,
}

impl LockStake {
    /// May wait for the file system, so not under the lock on all state.
    pub fn release(self) {
        if let Err(error) = self.locks.lock().unlock(&self.owner, Range::ALL) {
            tracing::warn!("cannot release a client's byte-range locks: {error}");
        }
    }
}

struct Open {
    ticket: Arc<Ticket>,
    owner: Arc<[u8]>,
    deny: u32,
    /// The lock stateids made from it, by lock-owner.
    lockers: HashMap<Arc<[u8]>, StateKey>,
    _hold: Hold,
}

struct Locker {
    ticket: Arc<Ticket>,
    open: StateKey,
    stake: LockStake,
}

#[derive(Default)]
struct File {
    /// How many opens have each bit of a share reservation, for reading and for writing.
    access: [usize; 2],
    deny: [usize; 2],
    locks: Option<Arc<SharedMutex<FileLocks>>>,
}

impl File {
    fn count(&mut self, share: Share, change: isize) {
        for (counts, bits) in [(&mut self.access, share.access), (&mut self.deny, share.deny)] {
            for (index, count) in counts.iter_mut().enumerate() {
                *count = count.wrapping_add_signed(change * (bits >> index & 1) as isize);
            }
        }
    }

    fn share(&self) -> Share {
        let bits = |[read, write]: [usize; 2]| u32::from(read > 0) | u32::from(write > 0) << 1;
        Share { access: bits(self.access), deny: bits(self.deny) }
    }
}

#[derive(Default)]
struct Holdings {
    /// By file and open-owner.
    opens: HashMap<(Handle, Arc<[u8]>), StateKey>,
    locks: Tally,
}

#[derive(Default)]
pub struct Opens {
    boot: u32,
    last_serial: u64,
    opens: HashMap<StateKey, Open>,
    lockers: HashMap<StateKey, Locker>,
    /// By fsid and fileid.
    files: HashMap<(u64, u64), File>,
    clients: HashMap<u64, Holdings>,
    locks: Tally,
    denying: usize,
}

fn identity(file: &Handle) -> (u64, u64) {
    (file.fsid(), file.fileid())
}

impl Opens {
    pub fn new(boot: u32) -> Self {
        Self { boot, ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.opens.len()
    }

    pub fn count_of(&self, client: u64) -> usize {
        self.clients.get(&client).map_or(0, |holdings| holdings.opens.len())
    }

    pub fn locked_ranges(&self) -> usize {
        self.locks.clones().saturating_sub(self.lockers.len())
    }

    pub fn any_denies(&self) -> bool {
        self.denying > 0
    }

    pub fn has_room_for_open(&self, client: u64) -> bool {
        self.count() < MAX_OPENS && self.count_of(client) < MAX_OPENS_PER_CLIENT
    }

    pub fn has_room_for_lock(&self, client: u64) -> bool {
        let own = self.clients.get(&client).map_or(0, |holdings| holdings.locks.clones());
        self.locks.clones() < MAX_LOCKS && own < MAX_LOCKS_PER_CLIENT
    }

    pub fn ticket(&self, key: &StateKey) -> Option<&Arc<Ticket>> {
        let locker = || self.lockers.get(key).map(|locker| &locker.ticket);
        self.opens.get(key).map(|open| &open.ticket).or_else(locker)
    }

    /// Every open counts, the asking owner's too (§9.7).
    pub fn conflicts(&self, file: &Handle, wanted: Share) -> bool {
        let held = self.files.get(&identity(file)).map(File::share).unwrap_or_default();
        wanted.access & held.deny != 0 || wanted.deny & held.access != 0
    }

    /// Adds `wanted` to the owner's open of `file`. The caller has found no conflict.
    pub fn open(
        &mut self,
        client: u64,
        owner: &[u8],
        (file, hold): (Handle, Hold),
        wanted: Share,
    ) -> Stateid {
        let (owner, new_key): (Arc<[u8]>, _) = (owner.into(), self.new_key());
        let holdings = self.clients.entry(client).or_default();
        let key = *holdings.opens.entry((file, owner.clone())).or_insert(new_key);
        let open = self.opens.entry(key).or_insert_with(|| {
            let ticket = Ticket::for_open(key, client, file);
            Open { ticket, owner, deny: share::NONE, lockers: HashMap::new(), _hold: hold }
        });
        let (access, deny) = (open.ticket.access() | wanted.access, open.deny | wanted.deny);
        let stateid = open.ticket.advance();
        self.set_share(&key, Share { access, deny });
        stateid
    }

    pub fn downgrade(&mut self, key: &StateKey, wanted: Share) -> Result<Stateid, Status> {
        let open = self.opens.get(key).ok_or(Status::BadStateid)?;
        if wanted.access & !open.ticket.access() != 0 || wanted.deny & !open.deny != 0 {
            return Err(Status::Inval);
        }
        let stateid = open.ticket.advance();
        self.set_share(key, wanted);
        Ok(stateid)
    }

    /// Fails on any other kind of stateid than an open's.
    pub fn access_of(&self, key: &StateKey) -> Result<u32, Status> {
        self.opens.get(key).map(|open| open.ticket.access()).ok_or(Status::BadStateid)
    }

    /// Whether an open has lock stateids. Fails on any other kind of stateid.
    pub fn has_lockers(&self, key: &StateKey) -> Result<bool, Status> {
        self.opens.get(key).map(|open| !open.lockers.is_empty()).ok_or(Status::BadStateid)
    }

    /// Returns the locks that go with the open, for the caller to release.
    #[must_use]
    pub fn close(&mut self, key: &StateKey) -> Vec<LockStake> {
        self.set_share(key, Share::default());
        let Some(open) = self.opens.remove(key) else { return Vec::new() };
        if let Some(holdings) = self.clients.get_mut(&open.ticket.client) {
            holdings.opens.remove(&(open.ticket.file, open.owner));
        }
        let lockers = open.lockers.values().filter_map(|key| self.lockers.remove(key));
        lockers.map(|locker| locker.stake).collect()
    }

    #[must_use]
    pub fn close_client(&mut self, client: u64) -> Vec<LockStake> {
        let holdings = self.clients.remove(&client).unwrap_or_default();
        holdings.opens.values().flat_map(|key| self.close(key)).collect()
    }

    #[must_use]
    pub fn close_export(&mut self, export: ExportId) -> Vec<LockStake> {
        let inside = self.opens.iter().filter(|(_, open)| open.ticket.file.export() == export);
        let keys: Vec<StateKey> = inside.map(|(key, _)| *key).collect();
        keys.iter().flat_map(|key| self.close(key)).collect()
    }

    /// The stake of a lock-owner in `file`, whether or not it holds anything there.
    pub fn stake(&mut self, client: u64, owner: &[u8], file: &Handle) -> LockStake {
        let own = self.clients.get(&client).map(|holdings| holdings.locks.clone());
        let _tallies = [own.unwrap_or_default(), self.locks.clone()];
        let file = self.files.get_mut(&identity(file));
        let locks = file.map(|file| file.locks.get_or_insert_default().clone()).unwrap_or_default();
        LockStake { owner: LockOwner { client, name: owner.into(), _tallies }, locks }
    }

    /// The open and the stake behind a lock stateid. Fails on any other kind of stateid.
    pub fn locker(&self, key: &StateKey) -> Result<(StateKey, LockStake), Status> {
        let locker = self.lockers.get(key).ok_or(Status::BadStateid)?;
        Ok((locker.open, locker.stake.clone()))
    }

    /// Moves the stateid of `stake` under `open` on, making it first if need be.
    pub fn advance_locker(&mut self, open: StateKey, stake: &LockStake) -> Result<Stateid, Status> {
        let new_key = self.new_key();
        let parent = self.opens.get_mut(&open).ok_or(Status::BadStateid)?;
        let key = *parent.lockers.entry(stake.owner.name.clone()).or_insert(new_key);
        let locker = self.lockers.entry(key).or_insert_with(|| Locker {
            ticket: Ticket::for_locks(key, &parent.ticket),
            open,
            stake: stake.clone(),
        });
        Ok(locker.ticket.advance())
    }

    pub fn free_locker(&mut self, key: &StateKey) {
        let Some(locker) = self.lockers.remove(key) else { return };
        locker.ticket.set_access(share::NONE);
        if let Some(open) = self.opens.get_mut(&locker.open) {
            open.lockers.remove(&locker.stake.owner.name);
        }
    }

    /// A handle and the locks of each file that has a lock stateid.
    pub fn locked_files(&self) -> Vec<(Handle, Arc<SharedMutex<FileLocks>>)> {
        let files = self.lockers.values().map(|Locker { ticket, stake, .. }| {
            (identity(&ticket.file), (ticket.file, stake.locks.clone()))
        });
        files.collect::<HashMap<_, _>>().into_values().collect()
    }

    /// Gives memory back after a burst of opens.
    pub fn shrink(&mut self) {
        self.opens.shrink_to(4 * self.opens.len());
        self.lockers.shrink_to(4 * self.lockers.len());
        self.files.shrink_to(4 * self.files.len());
        for Holdings { opens, .. } in self.clients.values_mut() {
            opens.shrink_to(4 * opens.len());
        }
    }

    fn set_share(&mut self, key: &StateKey, new: Share) {
        let Some(open) = self.opens.get_mut(key) else { return };
        let old = Share { access: open.ticket.access(), deny: open.deny };
        let file = self.files.entry(identity(&open.ticket.file)).or_default();
        file.count(old, -1);
        file.count(new, 1);
        if file.share().access == share::NONE {
            self.files.remove(&identity(&open.ticket.file));
        }
        self.denying = self.denying + usize::from(new.deny != 0) - usize::from(old.deny != 0);
        open.deny = new.deny;
        open.ticket.set_access(new.access);
    }

    /// No stateid of an earlier run of the server matches one of this run (§8.4.2).
    fn new_key(&mut self) -> StateKey {
        self.last_serial += 1;
        let mut key = StateKey::default();
        key[..4].copy_from_slice(&self.boot.to_be_bytes());
        key[4..].copy_from_slice(&self.last_serial.to_be_bytes());
        key
    }
}
