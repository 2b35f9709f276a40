//! The registered slots in which one queue pair sends and receives messages.
//!
//! Receives and Sends each complete in order, so both kinds of slot are used in a ring.

use std::collections::VecDeque;
use std::{ptr, slice};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::domain::Region;
use crate::ffi::{self, Handle, ibv_sge};
use crate::memlock::Purpose;
use crate::{Domain, Error, Result, Sizes};

struct Mapping {
    base: Handle<u8>,
    length: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the queue pair and the region are gone. A failure only leaks.
        let _ = unsafe { mm::munmap(self.base.get().cast(), self.length) };
    }
}

pub struct Mailbox {
    region: Region,
    mapping: Mapping,
    sizes: Sizes,
    /// The slot of the oldest message, and the length of each that has arrived.
    first_arrived: usize,
    arrived: VecDeque<usize>,
    /// The slots just before `first_arrived`, which the device does not have.
    unposted: usize,
    next_send: usize,
    free_sends: usize,
}

impl Mailbox {
    pub fn new(domain: &Domain, sizes: Sizes) -> Result<Self> {
        let (length, action) = (sizes.mailbox_bytes(), "map message buffers");
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), length, access, MapFlags::PRIVATE) }
                .map_err(|errno| Error::Refused { action, source: errno.into() })?;
        let mapping = Mapping { base: Handle::new(base.cast(), action)?, length };
        let bytes = ptr::slice_from_raw_parts_mut(base.cast(), length);
        // SAFETY: the region's field comes before the mapping's, so it is dropped first.
        let region =
            unsafe { domain.register_bytes(bytes, ffi::IBV_ACCESS_LOCAL_WRITE, Purpose::Mailbox) }?;
        Ok(Self {
            region,
            mapping,
            sizes,
            first_arrived: 0,
            arrived: VecDeque::with_capacity(sizes.receives),
            unposted: sizes.receives,
            next_send: 0,
            free_sends: sizes.sends,
        })
    }

    /// The next receive slot to give to the device.
    pub fn take_unposted(&mut self) -> Option<ibv_sge> {
        let slot = (self.first_arrived + self.sizes.receives - self.unposted) % self.sizes.receives;
        self.unposted = self.unposted.checked_sub(1)?;
        Some(self.entry(self.receive_slot(slot), self.sizes.receive_bytes))
    }

    /// # Safety
    /// The device must have completed the oldest posted receive.
    pub unsafe fn arrive(&mut self, length: usize) {
        self.arrived.push_back(length.min(self.sizes.receive_bytes));
    }

    pub fn message(&self) -> Option<&[u8]> {
        let length = *self.arrived.front()?;
        // SAFETY: the device is done with the slot, and posting it again needs `&mut self`.
        Some(unsafe { slice::from_raw_parts(self.receive_slot(self.first_arrived), length) })
    }

    pub fn release_message(&mut self) {
        if self.arrived.pop_front().is_some() {
            self.first_arrived = (self.first_arrived + 1) % self.sizes.receives;
            self.unposted += 1;
        }
    }

    pub fn can_send(&self) -> bool {
        self.free_sends > 0
    }

    /// Joins `parts` in the next send slot. Panics if there is none, or they do not fit.
    pub fn fill(&mut self, parts: &[&[u8]]) -> ibv_sge {
        assert!(self.can_send());
        let Sizes { receives, sends, send_bytes, .. } = self.sizes;
        let start = self.receive_slot(receives).wrapping_add(self.next_send * send_bytes);
        // SAFETY: the slot lies in the mapping, and the Send that last used it has completed.
        let slot = unsafe { slice::from_raw_parts_mut(start, send_bytes) };
        let mut length = 0;
        for part in parts {
            slot[length..length + part.len()].copy_from_slice(part);
            length += part.len();
        }
        self.next_send = (self.next_send + 1) % sends;
        self.free_sends -= 1;
        self.entry(start, length)
    }

    /// # Safety
    /// The device must have completed the oldest Send.
    pub unsafe fn free_send(&mut self) {
        self.free_sends += 1;
    }

    fn receive_slot(&self, slot: usize) -> *mut u8 {
        self.mapping.base.get().wrapping_add(slot * self.sizes.receive_bytes)
    }

    fn entry(&self, start: *mut u8, length: usize) -> ibv_sge {
        let addr = start.expose_provenance() as u64;
        ibv_sge { addr, length: length as u32, lkey: self.region.keys.local }
    }
}
