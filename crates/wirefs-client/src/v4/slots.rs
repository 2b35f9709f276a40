//! The client's half of a session's slot table (RFC 8881 §2.10.6.1).

use tokio::sync::{Semaphore, SemaphorePermit};
use wirefs_sys::sync::LocalMutex;

#[derive(Clone, Copy)]
struct Slot {
    id: u32,
    /// Of the next call, or of the one in doubt.
    sequence: u32,
    /// A call was sent and no reply was seen, so the server may or may not have moved on.
    in_doubt: bool,
}

pub(super) struct Slots {
    free: LocalMutex<Vec<Slot>>,
    permits: Semaphore,
    count: u32,
}

impl Slots {
    pub fn new(count: u32) -> Self {
        let free = (0..count).rev().map(|id| Slot { id, sequence: 1, in_doubt: false }).collect();
        Self { free: LocalMutex::new(free), permits: Semaphore::new(count as usize), count }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub async fn take(&self) -> Held<'_> {
        let permit = self.permits.acquire().await.expect("the semaphore is never closed");
        let slot = self.free.lock().pop().expect("each permit stands for a free slot");
        Held { table: self, slot, _permit: permit }
    }
}

/// A slot in use. It goes back to the table when dropped, with any doubt that it carries.
pub(super) struct Held<'a> {
    table: &'a Slots,
    slot: Slot,
    _permit: SemaphorePermit<'a>,
}

impl Held<'_> {
    pub fn id(&self) -> u32 {
        self.slot.id
    }

    pub fn is_in_doubt(&self) -> bool {
        self.slot.in_doubt
    }

    /// The sequence id for a call that is about to be sent.
    pub fn begin(&mut self) -> u32 {
        self.slot.in_doubt = true;
        self.slot.sequence
    }

    /// The server has used the sequence id up.
    pub fn advance(&mut self) {
        self.slot.sequence = self.slot.sequence.wrapping_add(1);
        self.slot.in_doubt = false;
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.table.free.lock().push(self.slot);
    }
}
