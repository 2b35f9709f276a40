//! Registered memory for messages, in slots that the queue pairs of a domain take and give back.

use std::ptr;
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::ffi::{self, Handle, ibv_sge};
use crate::memlock::{self, Purpose};
use crate::region::{RawDomain, Region};
use crate::{Error, Result};

/// Each block doubles the slots, between these sizes. A memlock limit keeps them at the least.
const LEAST_BLOCK_SLOTS: usize = 8;
const MOST_BLOCK_SLOTS: usize = 512;

struct Mapping {
    base: Handle<u8>,
    length: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the region, and every queue pair that had a slot here, are gone.
        let _ = unsafe { mm::munmap(self.base.get().cast(), self.length) };
    }
}

/// The sole right to some bytes of a block. It must not outlive its [`Slots`].
pub(crate) struct Slot {
    start: Handle<u8>,
    key: u32,
}

impl Slot {
    pub fn start(&self) -> *mut u8 {
        self.start.get()
    }

    pub fn entry(&self, length: usize) -> ibv_sge {
        ibv_sge {
            addr: self.start().expose_provenance() as u64,
            length: length as u32,
            lkey: self.key,
        }
    }
}

/// Slots of one size. They stay registered as long as their domain lives.
#[derive(Default)]
pub(crate) struct Slots {
    pub free: Vec<Slot>,
    count: usize,
    blocks: Vec<(Region, Mapping)>,
}

impl Slots {
    pub fn take(&mut self, domain: &Arc<RawDomain>, slot_bytes: usize) -> Result<Slot> {
        if self.free.is_empty() {
            self.grow(domain, slot_bytes)?;
        }
        self.free.pop().ok_or(Error::Memlock)
    }

    #[cold]
    fn grow(&mut self, domain: &Arc<RawDomain>, slot_bytes: usize) -> Result<()> {
        let most = memlock::limit_bytes().map_or(MOST_BLOCK_SLOTS, |_| LEAST_BLOCK_SLOTS);
        let count = self.count.clamp(LEAST_BLOCK_SLOTS, most);
        let (length, action) = (count * slot_bytes, "map message buffers");
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), length, access, MapFlags::PRIVATE) }
                .map_err(|errno| Error::Refused { action, source: errno.into() })?;
        let mapping = Mapping { base: Handle::new(base.cast(), action)?, length };
        let bytes = ptr::slice_from_raw_parts_mut(base.cast(), length);
        // SAFETY: the region comes before the mapping in their pair, so it is dropped first.
        let region =
            unsafe { Region::new(domain, bytes, ffi::IBV_ACCESS_LOCAL_WRITE, Purpose::Mailbox) }?;
        let key = region.keys.local;
        self.blocks.push((region, mapping));
        for index in 0..count {
            let start = Handle::new(base.cast::<u8>().wrapping_add(index * slot_bytes), action)?;
            self.free.push(Slot { start, key });
        }
        self.count += count;
        Ok(())
    }
}
