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

/// One registration. The fields drop in this order.
pub(crate) struct Block {
    slots: Vec<Slot>,
    _region: Region,
    _mapping: Mapping,
}

impl Block {
    #[cold]
    pub fn new(domain: &Arc<RawDomain>, count: usize, slot_bytes: usize) -> Result<Self> {
        let (length, action) = (count * slot_bytes, "map message buffers");
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), length, access, MapFlags::PRIVATE) }
                .map_err(|errno| Error::Refused { action, source: errno.into() })?;
        let mapping = Mapping { base: Handle::new(base.cast(), action)?, length };
        let bytes = ptr::slice_from_raw_parts_mut(base.cast(), length);
        // SAFETY: the region is dropped before the mapping, here and in the block.
        let region =
            unsafe { Region::new(domain, bytes, ffi::IBV_ACCESS_LOCAL_WRITE, Purpose::Mailbox) }?;
        let slot = |index| {
            let start = Handle::new(base.cast::<u8>().wrapping_add(index * slot_bytes), action)?;
            Ok(Slot { start, key: region.keys.local })
        };
        let slots = (0..count).map(slot).collect::<Result<_>>()?;
        Ok(Self { slots, _region: region, _mapping: mapping })
    }
}

/// Slots of one size. They stay registered as long as their domain lives.
#[derive(Default)]
pub(crate) struct Slots {
    pub free: Vec<Slot>,
    /// Whether another thread is making the next block.
    pub is_growing: bool,
    count: usize,
    blocks: Vec<Block>,
}

impl Slots {
    pub fn next_block_slots(&self) -> usize {
        let most = memlock::limit_bytes().map_or(MOST_BLOCK_SLOTS, |_| LEAST_BLOCK_SLOTS);
        self.count.clamp(LEAST_BLOCK_SLOTS, most)
    }

    /// Whether it is time to start on the next block.
    pub fn are_low(&self) -> bool {
        self.free.len() < self.count.min(MOST_BLOCK_SLOTS) / 4
    }

    pub fn add(&mut self, mut block: Block) {
        self.count += block.slots.len();
        self.free.append(&mut block.slots);
        self.blocks.push(block);
    }
}
