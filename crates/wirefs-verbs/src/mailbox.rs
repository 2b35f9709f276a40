//! The slots in which one queue pair sends and receives messages. Both kinds complete in order.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;

use crate::ffi::ibv_sge;
use crate::slots::Slot;
use crate::{Domain, Result, Sizes};

/// It must outlive the device's queue pair.
pub struct Mailbox {
    domain: Arc<Domain>,
    sizes: Sizes,
    /// How many receive slots there are, and should be.
    receives: usize,
    wanted_receives: usize,
    unposted: Vec<Slot>,
    posted: VecDeque<Slot>,
    arrived: VecDeque<(Slot, usize)>,
    spare_sends: Vec<Slot>,
    sending: VecDeque<Slot>,
}

impl Mailbox {
    pub fn new(domain: &Arc<Domain>, sizes: Sizes, is_shared: bool) -> Result<Self> {
        let (unposted, posted, arrived, spare_sends, sending) = Default::default();
        let (domain, receives) = (domain.clone(), if is_shared { 0 } else { sizes.least_receives });
        let mut mailbox = Self {
            domain,
            sizes,
            receives,
            wanted_receives: receives,
            unposted,
            posted,
            arrived,
            spare_sends,
            sending,
        };
        for _ in 0..receives {
            mailbox.unposted.push(mailbox.domain.take_slot(sizes.receive_bytes, true)?);
        }
        mailbox.spare_sends.push(mailbox.domain.take_slot(sizes.send_bytes, true)?);
        Ok(mailbox)
    }

    pub fn set_receives(&mut self, wanted: usize) -> usize {
        let wanted = wanted.clamp(self.sizes.least_receives, self.sizes.receives);
        while self.receives < wanted
            && let Ok(slot) = self.domain.take_slot(self.sizes.receive_bytes, false)
        {
            self.unposted.push(slot);
            self.receives += 1;
        }
        self.wanted_receives = wanted.min(self.receives);
        self.wanted_receives
    }

    /// The next receive slot to give to the device.
    pub fn take_unposted(&mut self) -> Option<ibv_sge> {
        let slot = self.unposted.pop()?;
        let entry = slot.entry(self.sizes.receive_bytes);
        self.posted.push_back(slot);
        Some(entry)
    }

    /// # Safety
    /// The device must have completed the oldest posted receive.
    pub unsafe fn arrive(&mut self, length: usize) {
        let length = length.min(self.sizes.receive_bytes);
        self.arrived.extend(self.posted.pop_front().map(|slot| (slot, length)));
    }

    /// Takes a message that came through a shared queue. False if the peer is past its credits.
    pub fn arrive_in(&mut self, slot: Slot, length: usize) -> bool {
        self.receives += 1;
        self.arrived.push_back((slot, length.min(self.sizes.receive_bytes)));
        self.receives <= self.sizes.receives
    }

    pub fn message(&self) -> Option<&[u8]> {
        let (slot, length) = self.arrived.front()?;
        // SAFETY: the device is done with the slot, and posting it again needs `&mut self`.
        Some(unsafe { slice::from_raw_parts(slot.start(), *length) })
    }

    pub fn release_message(&mut self) {
        match self.arrived.pop_front() {
            Some((slot, _)) if self.receives > self.wanted_receives => {
                self.receives -= 1;
                self.domain.return_slot(self.sizes.receive_bytes, slot);
            }
            released => self.unposted.extend(released.map(|(slot, _)| slot)),
        }
    }

    pub fn can_send(&self) -> bool {
        !self.spare_sends.is_empty()
    }

    /// Joins `parts` in a send slot. Panics if there is none, or they do not fit.
    pub fn fill(&mut self, parts: &[&[u8]]) -> ibv_sge {
        let slot = self.spare_sends.pop().expect("the caller has seen that it can send");
        // SAFETY: the slot has this length, and the Send that last used it has completed.
        let bytes = unsafe { slice::from_raw_parts_mut(slot.start(), self.sizes.send_bytes) };
        let mut length = 0;
        for part in parts {
            bytes[length..length + part.len()].copy_from_slice(part);
            length += part.len();
        }
        let entry = slot.entry(length);
        self.sending.push_back(slot);
        if self.spare_sends.is_empty() && self.sending.len() < self.sizes.sends {
            self.spare_sends.extend(self.domain.take_slot(self.sizes.send_bytes, false));
        }
        entry
    }

    /// # Safety
    /// The device must have completed the oldest Send.
    pub unsafe fn free_send(&mut self) {
        self.spare_sends.extend(self.sending.pop_front());
    }

    pub fn trim(&mut self) {
        for slot in self.spare_sends.drain(self.spare_sends.len().min(1)..) {
            self.domain.return_slot(self.sizes.send_bytes, slot);
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        let arrived = self.arrived.drain(..).map(|(slot, _)| slot);
        for slot in self.unposted.drain(..).chain(self.posted.drain(..)).chain(arrived) {
            self.domain.return_slot(self.sizes.receive_bytes, slot);
        }
        for slot in self.spare_sends.drain(..).chain(self.sending.drain(..)) {
            self.domain.return_slot(self.sizes.send_bytes, slot);
        }
    }
}
