//! A shared receive queue: one set of receives for many queue pairs, however many they are.
//!
//! Their credits add up to more than it holds. A burst that empties it is sent again a moment
//! later, which InfiniBand and RoCE can do and iWARP cannot.

use std::sync::{Arc, Weak};

use wirefs_sys::sync::LocalMutex;

use crate::ffi::{self, Handle, ibv_recv_wr, post_all};
use crate::slots::Slot;
use crate::{Domain, Result};

/// How many receives it keeps posted. A completion queue needs this much room to spare.
pub const SHARED_RECEIVES: usize = 1024;
/// It stands in a completion where others have their queue pair's serial number.
pub(crate) const SHARED_SERIAL: u32 = u32::MAX;

#[derive(Default)]
struct Receives {
    /// By the number in their completion.
    posted: Vec<Option<Slot>>,
    vacant: Vec<usize>,
}

pub(crate) struct SharedReceives {
    pub handle: Handle<ffi::ibv_srq>,
    slot_bytes: usize,
    receives: LocalMutex<Receives>,
    domain: Arc<Domain>,
}

impl SharedReceives {
    /// The domain's queue for messages of this size. `None` if the device cannot have one.
    pub fn of(domain: &Arc<Domain>, slot_bytes: usize) -> Option<Arc<Self>> {
        let limits = domain.device().limits();
        (limits.shared_receives >= SHARED_RECEIVES && !limits.is_iwarp).then_some(())?;
        let mut known = domain.shared_receives.lock();
        known.retain(|shared| shared.strong_count() > 0);
        let mut alive = known.iter().filter_map(Weak::upgrade);
        if let Some(shared) = alive.find(|shared| shared.slot_bytes == slot_bytes) {
            return Some(shared);
        }
        let max_wr = SHARED_RECEIVES as u32;
        let mut settings = ffi::ibv_srq_init_attr { max_wr, max_sge: 1, ..Default::default() };
        // SAFETY: the result keeps the domain alive, and the structure is whole.
        let raw = unsafe { (domain.device().api.ibv_create_srq)(domain.handle(), &mut settings) };
        let handle = Handle::new(raw, "make a shared receive queue").ok()?;
        let (posted, vacant) =
            ((0..max_wr).map(|_| None).collect(), (0..SHARED_RECEIVES).collect());
        let receives = LocalMutex::new(Receives { posted, vacant });
        let shared = Arc::new(Self { handle, slot_bytes, receives, domain: domain.clone() });
        known.push(Arc::downgrade(&shared));
        Some(shared)
    }

    /// # Safety
    /// The device must have completed the receive that has this number.
    pub unsafe fn claim(&self, number: u32) -> Option<Slot> {
        let mut receives = self.receives.lock();
        let slot = receives.posted.get_mut(number as usize)?.take()?;
        receives.vacant.push(number as usize);
        Some(slot)
    }

    /// Posts a receive for each one claimed. Credits bound the claimed ones.
    pub fn replenish(&self) -> Result<()> {
        let Receives { posted, vacant } = &mut *self.receives.lock();
        let next = || {
            let number = *vacant.last()?;
            let slot = posted[number].insert(self.domain.take_slot(self.slot_bytes, true).ok()?);
            vacant.pop();
            let wr_id = u64::from(SHARED_SERIAL) << 32 | number as u64;
            Some((
                ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() },
                slot.entry(self.slot_bytes),
            ))
        };
        // SAFETY: the header's inline function calls this one, and a slot stays in `posted` until
        // it completes or the queue is destroyed.
        unsafe {
            let post = (*self.domain.device().context.get()).post_srq_recv;
            post_all(self.handle.get(), post, next, |it| (&mut it.next, &mut it.sg_list))
        }
    }
}

impl Drop for SharedReceives {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it alive, and are destroyed.
        unsafe { (self.domain.device().api.ibv_destroy_srq)(self.handle.get()) };
        for slot in self.receives.lock().posted.drain(..).flatten() {
            self.domain.return_slot(self.slot_bytes, slot);
        }
    }
}
