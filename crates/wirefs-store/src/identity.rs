//! Who is calling, and how a thread comes to act as them.
//!
//! A loop that serves RDMA cannot change its credentials. It stays root without the two powers
//! that a write could abuse, and leaves to a worker whatever takes more or less than that.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::Arc;

use rustix::process::{Gid, getegid, geteuid};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities, set_thread_groups};
use wirefs_sys::files::{keeps_credentials, set_file_gid, set_file_uid};

use crate::{Error, Result, SetupError};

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
    // Root's own access depends on neither, so they stay as the last caller left them.
    static POWERS: Cell<Powers> = const { Cell::new(Powers::Unknown) };
    static GROUPS: RefCell<Option<Groups>> = const { RefCell::new(None) };
}

fn set_powers(powers: Powers) -> Result<()> {
    if POWERS.get() != powers {
        let mut sets = capabilities(None)?;
        let mut wanted = sets.permitted;
        if powers == Powers::Neither {
            wanted -= CapabilitySet::SYS_RESOURCE | CapabilitySet::FSETID;
        }
        if std::mem::replace(&mut sets.effective, wanted) != wanted {
            if keeps_credentials() {
                return Err(Error::WouldBlock);
            }
            set_capabilities(None, sets)?;
        }
        POWERS.set(powers);
    }
    Ok(())
}

/// The user that the server runs as.
#[derive(Clone, Copy)]
pub(crate) struct ServerUser {
    uid: u32,
    gid: u32,
}

impl ServerUser {
    /// Fails for a root that cannot shed its rights, since every caller would get them.
    pub(crate) fn current() -> Result<Self, SetupError> {
        let user = Self { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        let sheds_rights = move || {
            let acting = user.act_as(&Identity::new(NOBODY, NOBODY, &[]));
            let left = capabilities(None).map(|sets| sets.effective);
            acting.is_ok() && left.is_ok_and(|left| !left.contains(CapabilitySet::DAC_OVERRIDE))
        };
        // On a thread of its own, so that threads started later inherit nothing from the trial.
        if user.is_root() && !std::thread::spawn(sheds_rights).join().unwrap_or(false) {
            return Err(SetupError::new(
                "running as root, but unable to act as other users; \
                 grant CAP_SETUID and CAP_SETGID, or run as an ordinary user",
            ));
        }
        if user.is_root() {
            // Threads started from this one inherit that.
            set_powers(Powers::Neither)
                .map_err(|cause| SetupError::new(format!("cannot drop capabilities: {cause}")))?;
        }
        Ok(user)
    }

    pub(crate) fn is_root(self) -> bool {
        self.uid == 0
    }

    /// The user whose rights `caller` gets.
    pub(crate) fn uid_for(self, caller: &Identity) -> u32 {
        if self.is_root() { caller.uid } else { self.uid }
    }

    /// Gives this thread the caller's rights until the guard drops. Guards do not nest.
    pub(crate) fn act_as(self, caller: &Identity) -> Result<Acting> {
        if !self.is_root() {
            return Ok(Acting::default());
        }
        if keeps_credentials() {
            let is_server = (caller.uid, caller.gid) == (self.uid, self.gid);
            return is_server.then(Acting::default).ok_or(Error::WouldBlock);
        }
        GROUPS.with_borrow_mut(|current| -> Result<()> {
            if current.as_ref() != Some(&caller.groups) {
                let ids: Vec<_> = caller.groups().iter().map(|id| Gid::from_raw(*id)).collect();
                set_thread_groups(&ids)?;
                *current = Some(caller.groups.clone());
            }
            Ok(())
        })?;
        let mut acting = self.act_as_user_alone(caller)?;
        if caller.gid != self.gid {
            acting.own_gid = Some(self.gid);
            set_file_gid(caller.gid)?;
        }
        Ok(acting)
    }

    /// Enough for a write to an open file on a local disk, whose reserved blocks go by the user.
    pub(crate) fn act_as_user_alone(self, caller: &Identity) -> Result<Acting> {
        let mut acting = Acting::default();
        if caller.uid == 0 || POWERS.get() != Powers::SetIdOnly {
            self.limit_powers_to(caller)?;
        }
        if self.is_root() && caller.uid != 0 {
            if keeps_credentials() {
                return Err(Error::WouldBlock);
            }
            acting.left_root = true;
            set_file_uid(caller.uid)?;
        }
        Ok(acting)
    }

    /// Enough for a write to an open file in memory. Costs nothing while the callers stay alike.
    #[inline]
    pub(crate) fn limit_powers_to(self, caller: &Identity) -> Result<()> {
        if !self.is_root() {
            return Ok(());
        }
        set_powers(if caller.uid == 0 && !keeps_credentials() {
            Powers::Both
        } else {
            Powers::Neither
        })
    }
}

/// While this lives, its thread reaches files as the caller.
#[derive(Default)]
#[must_use]
pub(crate) struct Acting {
    left_root: bool,
    own_gid: Option<u32>,
    this_thread_only: PhantomData<*const ()>,
}

impl Drop for Acting {
    fn drop(&mut self) {
        // A thread that is stuck as someone else must not serve another request.
        if self.left_root {
            set_file_uid(0).expect("cannot return to the server's user");
            // The return to root raises CAP_FSETID again (capabilities(7)).
            POWERS.set(Powers::SetIdOnly);
        }
        if let Some(gid) = self.own_gid {
            set_file_gid(gid).expect("cannot return to the server's group");
        }
    }
}
