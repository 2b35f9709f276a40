//! Who is calling, and how a thread comes to act as them.
//!
//! A loop that serves RDMA cannot change its credentials. It stays root without the two powers
//! that a write could abuse, and leaves to a worker whatever takes more or less than that.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Gid, getegid, geteuid, getgroups};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities, set_thread_groups};
use wirefs_sys::files::{exchange_file_uid, keeps_credentials, set_file_gid, set_file_uid};

use crate::error::{Error, OsResult, Result, SetupError};

/// As many as AUTH_SYS carries (RFC 5531 Appendix A).
const INLINE_GROUPS: usize = 16;
const NOBODY: u32 = 65534;

/// A caller's user and groups, already squashed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    uid: u32,
    gid: u32,
    groups: Groups,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Groups {
    Few(u8, [u32; INLINE_GROUPS]),
    Many(Arc<[u32]>),
}

impl Identity {
    /// Allocates only beyond 16 groups. An id of `u32::MAX`, which the kernel would take for "no
    /// change", becomes 65534.
    pub fn new(uid: u32, gid: u32, groups: &[u32]) -> Self {
        let valid = |id| if id == u32::MAX { NOBODY } else { id };
        let groups = if groups.len() <= INLINE_GROUPS {
            let ids = std::array::from_fn(|index| groups.get(index).copied().map_or(0, valid));
            Groups::Few(groups.len() as u8, ids)
        } else {
            Groups::Many(groups.iter().copied().map(valid).collect())
        };
        Self { uid: valid(uid), gid: valid(gid), groups }
    }

    pub fn uid(&self) -> u32 {
        self.uid
    }

    pub fn gid(&self) -> u32 {
        self.gid
    }

    pub fn groups(&self) -> &[u32] {
        match &self.groups {
            Groups::Few(count, ids) => &ids[..usize::from(*count)],
            Groups::Many(ids) => ids,
        }
    }
}

/// Which of the two capabilities that matter to a write a thread has: `CAP_SYS_RESOURCE` overrides
/// quotas, and `CAP_FSETID` leaves set-ID bits in place.
#[derive(Clone, Copy, PartialEq)]
enum Powers {
    Unknown,
    Both,
    SetIdOnly,
    Neither,
}

thread_local! {
    // Root's own access depends on none of these, so they stay as the last caller left them.
    static POWERS: Cell<Powers> = const { Cell::new(Powers::Unknown) };
    static GROUPS: RefCell<Option<(u32, Groups)>> = const { RefCell::new(None) };
    /// The last user that the kernel was seen to accept.
    static ACCEPTED_UID: Cell<u32> = const { Cell::new(0) };
}

/// False if that would change credentials that this thread has to keep.
fn set_powers(powers: Powers) -> OsResult<bool> {
    if POWERS.get() != powers {
        let mut sets = capabilities(None)?;
        let mut wanted = sets.permitted;
        if powers == Powers::Neither {
            wanted -= CapabilitySet::SYS_RESOURCE | CapabilitySet::FSETID;
        }
        if std::mem::replace(&mut sets.effective, wanted) != wanted {
            if keeps_credentials() {
                return Ok(false);
            }
            set_capabilities(None, sets)?;
        }
        POWERS.set(powers);
    }
    Ok(true)
}

/// The user that the server runs as.
#[derive(Clone)]
pub(crate) struct ServerUser {
    identity: Identity,
    /// Whether it has `CAP_DAC_OVERRIDE`.
    overrides_modes: bool,
}

impl ServerUser {
    /// Fails for a root that cannot shed its rights, since every caller would get them.
    pub(crate) fn current() -> Result<Self, SetupError> {
        let groups: Vec<_> = getgroups().unwrap_or_default().iter().map(|id| id.as_raw()).collect();
        let identity = Identity::new(geteuid().as_raw(), getegid().as_raw(), &groups);
        let user = Self { identity, overrides_modes: overrides_modes() != Ok(false) };
        if !user.is_root() {
            return Ok(user);
        }
        let sheds_rights = || {
            let acting = user.act_as(&Identity::new(NOBODY, NOBODY, &[]));
            acting.is_ok() && overrides_modes() == Ok(false)
        };
        // On a thread of its own, so that threads started later inherit nothing from the trial.
        if !std::thread::scope(|scope| scope.spawn(sheds_rights).join().unwrap_or(false)) {
            return Err(SetupError::new(
                "running as root, but unable to act as other users; \
                 grant CAP_SETUID and CAP_SETGID, or run as an ordinary user",
            ));
        }
        // Threads started from this one inherit that.
        set_powers(Powers::Neither)
            .map_err(|cause| SetupError::new(format!("cannot drop capabilities: {cause}")))?;
        Ok(user)
    }

    pub(crate) fn is_root(&self) -> bool {
        self.identity.uid == 0
    }

    /// Whose rights `caller` gets.
    pub(crate) fn effective<'a>(&'a self, caller: &'a Identity) -> &'a Identity {
        if self.is_root() { caller } else { &self.identity }
    }

    /// Whether no mode or ACL keeps `caller` from reading and writing.
    pub(crate) fn overrides_modes_for(&self, caller: &Identity) -> bool {
        self.overrides_modes && (caller.uid == 0 || !self.is_root())
    }

    /// False on a thread that keeps its credentials, unless they are the caller's already.
    pub(crate) fn can_act_as(&self, caller: &Identity) -> bool {
        !self.is_root()
            || !keeps_credentials()
            || (caller.uid, caller.gid) == (self.identity.uid, self.identity.gid)
    }

    /// Gives this thread the caller's rights until the guard drops. Guards do not nest.
    pub(crate) fn act_as(&self, caller: &Identity) -> OsResult<Acting> {
        let mut acting = Acting::default();
        if !self.is_root() || keeps_credentials() {
            return self.can_act_as(caller).then_some(acting).ok_or(Errno::PERM);
        }
        GROUPS.with_borrow_mut(|current| -> OsResult<()> {
            if !current.as_ref().is_some_and(|it| it.0 == caller.gid && it.1 == caller.groups) {
                *current = None;
                let ids: Vec<_> = caller.groups().iter().map(|id| Gid::from_raw(*id)).collect();
                set_thread_groups(&ids)?;
                set_file_gid(caller.gid)?;
                *current = Some((caller.gid, caller.groups.clone()));
            }
            Ok(())
        })?;
        if caller.uid == 0 {
            set_powers(Powers::Both)?;
            return Ok(acting);
        }
        // Leaving root drops CAP_FSETID by itself.
        if POWERS.get() != Powers::SetIdOnly {
            set_powers(Powers::Neither)?;
        }
        if ACCEPTED_UID.get() == caller.uid {
            exchange_file_uid(caller.uid);
        } else {
            set_file_uid(caller.uid)?;
            ACCEPTED_UID.set(caller.uid);
        }
        acting.user = Some(caller.uid);
        Ok(acting)
    }

    /// Enough for a write to an open file in memory. Costs nothing while the callers stay alike.
    #[inline]
    pub(crate) fn limit_powers_to(&self, caller: &Identity) -> Result<()> {
        let keeps_all = caller.uid == 0 && !keeps_credentials();
        if !self.is_root() || set_powers(if keeps_all { Powers::Both } else { Powers::Neither })? {
            Ok(())
        } else {
            Err(Error::WouldBlock)
        }
    }
}

fn overrides_modes() -> OsResult<bool> {
    Ok(capabilities(None)?.effective.contains(CapabilitySet::DAC_OVERRIDE))
}

/// While this lives, its thread reaches files as the caller.
#[derive(Default)]
#[must_use]
pub(crate) struct Acting {
    /// Unless that is the server's own.
    user: Option<u32>,
    this_thread_only: PhantomData<*const ()>,
}

impl Drop for Acting {
    fn drop(&mut self) {
        if let Some(user) = self.user {
            // A thread may always return to its effective user. One that turns out to have been
            // somebody else all along must not serve another request.
            assert_eq!(exchange_file_uid(0), user, "a thread did not act as its caller");
            // The return to root raises CAP_FSETID again (capabilities(7)).
            POWERS.set(Powers::SetIdOnly);
        }
    }
}
