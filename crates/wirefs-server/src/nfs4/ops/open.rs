//! OPEN, OPEN_DOWNGRADE and CLOSE (RFC 8881 §18.2, §18.16, §18.18).

use wirefs_proto::nfs4::{
    Bitmap, ChangeInfo, Claim, CreateHow, Delegation, DowngradeArgs, Fattr, OPEN_LOCKTYPE_POSIX,
    OpenArgs, OpenResult, Stateid, Status, WhyNoDelegation, attr, share,
};
use wirefs_store::{CreateMode, Errno, Error, Handle, NewAttributes};

use super::stateids::regular;
use crate::nfs4::attributes::{self, Facts, change_info};
use crate::nfs4::compound::{Compound, Position};
use crate::nfs4::namespace::{Node, name_symlink};
use crate::nfs4::state::State;
use crate::nfs4::state::opens::{LockStake, Opens, Share};
use crate::nfs4::stop::{Result, Stop, fail};

const WISHES: u32 =
    share::WANT_MASK | share::WANT_SIGNAL_WHEN_AVAILABLE | share::WANT_PUSH_WHEN_UNCONTENDED;
const NO_CHANGE: ChangeInfo = ChangeInfo { atomic: false, before: 0, after: 0 };
/// Naming these as set tells the client that they hold the verifier, and that it must set them.
const VERIFIER_TIMES: Bitmap = Bitmap::of(&[attr::TIME_ACCESS, attr::TIME_MODIFY]);

/// The file that an OPEN names.
struct Claimed {
    file: Handle,
    directory: ChangeInfo,
    created: bool,
    truncate: bool,
    attributes_set: Bitmap,
}

impl Claimed {
    fn existing(node: Node, directory: ChangeInfo) -> Result<Self> {
        let file = regular(Some(Position { node, stateid: None }))?;
        Ok(Self { file, directory, created: false, truncate: false, attributes_set: Bitmap::EMPTY })
    }
}

fn share_of(access: u32, deny: u32) -> Result<Share> {
    match (access & !WISHES, deny) {
        (access @ share::READ..=share::BOTH, ..=share::BOTH) => Ok(Share { access, deny }),
        _ => fail(Status::Inval),
    }
}

/// No delegation is granted. A client that stated a wish must be told why (§18.16.3).
fn no_delegation(access: u32) -> Delegation<'static> {
    let why = match access & share::WANT_MASK {
        0 => return Delegation::None,
        share::WANT_NO_DELEGATION => WhyNoDelegation::NotWanted,
        share::WANT_CANCEL => WhyNoDelegation::Cancelled,
        _ => WhyNoDelegation::FileType,
    };
    Delegation::Refused { why }
}

impl Compound<'_, '_> {
    pub(super) fn open(&mut self, args: &OpenArgs<'_>) -> Result {
        let (node, client) = (self.node()?, self.client()?);
        let wanted = share_of(args.access, args.deny)?;
        let reclaim = matches!(args.claim, Claim::Previous { .. });
        self.prepare_to_open(client, reclaim)?;
        let claimed = self.claim(node, args).map_err(|stop| match stop {
            // Linux opens a device or a FIFO by itself only if it is told this.
            Stop::Fail(Status::WrongType) => Status::Symlink.into(),
            other => other,
        })?;
        let file = claimed.file;
        if !claimed.created {
            self.check_permission(&file, wanted.access, reclaim)?;
        }
        if claimed.truncate {
            let writing = Share { access: wanted.access | share::WRITE, ..wanted };
            check_share(&self.nfs4.state(), &file, writing, reclaim)?;
            let empty = NewAttributes { size: Some(0), ..NewAttributes::default() };
            self.caller.on(&file)?.set_attributes(&file, &empty, None)?;
        }
        let hold = self.caller.on(&file)?.hold(&file);

        let mut state = self.nfs4.state();
        state.admit(client, reclaim)?;
        check_share(&state, &file, wanted, reclaim)?;
        let open = |opens: &mut Opens| opens.open(client, args.owner.name, (file, hold), wanted);
        let stateid = self.nfs4.change_opens(&mut state, open);
        drop(state);

        self.progress.current = Some(Position { node: Node::Real(file), stateid: Some(stateid) });
        self.put(&OpenResult {
            stateid,
            directory: claimed.directory,
            flags: OPEN_LOCKTYPE_POSIX,
            attributes_set: claimed.attributes_set,
            delegation: no_delegation(args.access),
        });
        Ok(())
    }

    /// Everything that could refuse or park an OPEN for its client's sake, before a file is made.
    fn prepare_to_open(&self, client: u64, reclaim: bool) -> Result {
        let mut state = self.nfs4.state();
        state.admit(client, reclaim)?;
        if !state.opens.has_room_for_open(client) {
            state.warn_of_limit("open files", self.sender());
            return fail(Status::NoSpc);
        } else if reclaim || state.client(client)?.enrolled {
            return Ok(());
        }
        self.caller.need_worker()?;
        state.enrol(client);
        drop(state);
        self.nfs4.settle();
        self.nfs4.state().client(client)?.enrolled = true;
        Ok(())
    }

    fn claim(&mut self, node: Node, args: &OpenArgs<'_>) -> Result<Claimed> {
        match (args.claim, &args.create) {
            (Claim::Name { name }, Some(how)) => self.create_file(name, how),
            (Claim::Name { name }, None) => self.find_file(node, name),
            (Claim::Handle, Some(_)) => fail(Status::Inval),
            (Claim::Handle | Claim::Previous { .. }, _) => Claimed::existing(node, NO_CHANGE),
            (Claim::DelegatedName { .. } | Claim::DelegatedHandle { .. }, _) => {
                fail(Status::BadStateid)
            }
            _ => fail(Status::NotSupp),
        }
    }

    fn find_file(&mut self, folder: Node, name: &[u8]) -> Result<Claimed> {
        let found = self.caller.lookup(folder, name)?;
        let change = Facts::of(folder, Bitmap::EMPTY, &mut self.caller, self.nfs4)?.file.change;
        Claimed::existing(found, ChangeInfo { atomic: false, before: change, after: change })
    }

    fn create_file(&mut self, name: &[u8], how: &CreateHow<'_>) -> Result<Claimed> {
        let folder = self.target()?;
        let (mode, fattr) = match *how {
            CreateHow::Unchecked { attributes } => (CreateMode::Unchecked, attributes),
            CreateHow::Guarded { attributes } => (CreateMode::Guarded, attributes),
            CreateHow::Exclusive { verifier } => (CreateMode::Exclusive(verifier), Fattr::EMPTY),
            CreateHow::ExclusiveWithAttributes { verifier, attributes } => {
                (CreateMode::Exclusive(verifier), attributes)
            }
        };
        let mut new = attributes::to_set(&fattr, self.header.minor_version)?;
        let exclusive = matches!(mode, CreateMode::Exclusive(_));
        if exclusive && !fattr.mask.without(attributes::EXCLUSIVE_CREATE).is_empty() {
            return fail(Status::Inval);
        }
        // An existing file is truncated later, once it is clear that no share reservation objects.
        let truncate = new.size.take_if(|size| *size == 0).is_some();
        let made = match self.caller.on(&folder)?.create(&folder, name, mode, &new) {
            // O_CREAT of a file that exists changes nothing, so it works in a read-only export.
            Err(Error::Os(Errno::ROFS)) if mode == CreateMode::Unchecked && !truncate => {
                return match self.find_file(Node::Real(folder), name) {
                    Err(Stop::Fail(Status::NoEnt)) => fail(Status::Rofs),
                    found => found,
                };
            }
            made => made.map_err(name_symlink)?,
        };
        let attributes_set = match (made.created, made.verifier_in_times) {
            (true, true) => fattr.mask.union(VERIFIER_TIMES),
            (true, false) => fattr.mask,
            (false, _) if truncate => Bitmap::of(&[attr::SIZE]),
            (false, _) => Bitmap::EMPTY,
        };
        Ok(Claimed {
            file: made.handle,
            directory: change_info(&made.folder),
            created: made.created,
            truncate: truncate && !made.created,
            attributes_set,
        })
    }

    /// An owner may reclaim its open although it has since changed the file's mode.
    fn check_permission(&mut self, file: &Handle, access: u32, reclaim: bool) -> Result {
        let files = self.caller.on(file)?;
        match files.check_open(file, access & share::READ != 0, access & share::WRITE != 0) {
            Err(Error::Os(Errno::ACCESS))
                if reclaim && files.attributes(file)?.uid == files.identity.uid() =>
            {
                Ok(())
            }
            checked => Ok(checked?),
        }
    }

    pub(super) fn downgrade(&mut self, args: &DowngradeArgs) -> Result {
        let wanted = share_of(args.access, args.deny)?;
        let mut state = self.nfs4.state();
        let key = self.key_of(&state, args.stateid)?;
        let stateid = self.nfs4.change_opens(&mut state, |opens| opens.downgrade(&key, wanted))?;
        drop(state);
        self.put_stateid(stateid);
        Ok(())
    }

    /// Locks that are still held under the open end with it.
    pub(super) fn close(&mut self, stateid: Stateid) -> Result {
        let mut state = self.nfs4.state();
        let key = self.key_of(&state, stateid)?;
        if state.opens.has_lockers(&key)? {
            self.caller.need_worker()?;
        }
        let stakes = self.nfs4.change_opens(&mut state, |opens| opens.close(&key));
        drop(state);
        stakes.into_iter().for_each(LockStake::release);
        self.put_stateid(Stateid::INVALID);
        Ok(())
    }
}

fn check_share(state: &State, file: &Handle, wanted: Share, reclaim: bool) -> Result {
    match state.opens.conflicts(file, wanted) {
        true if reclaim => fail(Status::ReclaimConflict),
        true => fail(Status::ShareDenied),
        false => Ok(()),
    }
}
