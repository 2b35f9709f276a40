//! Protection domains, and the registration of buffers in them.

use std::ffi::c_uint;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use wirefs_sys::buffer::{Buffer, Slab};
use wirefs_sys::sync::LocalMutex;

use crate::ffi::{self, Handle};
use crate::memlock::{self, Purpose};
use crate::region::{Keys, RawDomain, Region};
use crate::shared_receives::SharedReceives;
use crate::slots::{Block, Slot, Slots};
use crate::{Device, Error, Result, Sizes};

/// The message slots of all connections in one role grow no further once they take this much.
const MESSAGE_BYTES_LIMIT: usize = 120 << 20;

static MESSAGE_BYTES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// What a buffer is registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The source of our RDMA Write.
    WriteFrom,
    /// The destination of our RDMA Read. On iWARP this lets the peer write to the whole slab.
    ReadInto,
    PeerReads,
    PeerWrites,
}

impl Access {
    /// Kinds with equal flags share one registration of a slab.
    pub(crate) fn flags(self, is_iwarp: bool) -> c_uint {
        let peer_writes = ffi::IBV_ACCESS_LOCAL_WRITE | ffi::IBV_ACCESS_REMOTE_WRITE;
        match self {
            // iWARP carries the answer to a Read as a tagged write (RFC 5040 §5.2.2).
            Self::ReadInto if is_iwarp => peer_writes,
            Self::WriteFrom | Self::ReadInto => ffi::IBV_ACCESS_LOCAL_WRITE,
            Self::PeerReads => ffi::IBV_ACCESS_REMOTE_READ,
            Self::PeerWrites => peer_writes,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Its peers reach only what is lent to them, and only until it is taken back.
    Client,
    /// Its peers reach whole slabs for good, which spares every call a window or a registration.
    TrustingClient,
    /// Slabs are registered on the runtime's blocking thread, so that no loop waits for that.
    Server,
}

impl Role {
    /// What the message slots of this role's connections take now.
    pub fn message_bytes(self) -> usize {
        self.gauge().load(Relaxed)
    }

    /// The most that they may grow to. Each connection has its least slots regardless.
    pub fn message_bytes_limit(self) -> usize {
        MESSAGE_BYTES_LIMIT.min(memlock::mailbox_share_bytes() / 4)
    }

    fn gauge(self) -> &'static AtomicUsize {
        &MESSAGE_BYTES[usize::from(self == Self::Server)]
    }
}

/// A slab's registration. It is unset while that is under way, and `None` if it failed.
type SlabRegion = Arc<OnceLock<Option<Region>>>;

/// The queue pairs in one domain can all use its registrations, so peers that are given remote
/// access to slabs must not share one (RFC 8166 §8.1.1).
pub struct Domain {
    raw: Arc<RawDomain>,
    role: Role,
    serial: u64,
    slabs: LocalMutex<Vec<(Weak<Slab>, u64)>>,
    /// By the size of a slot.
    slots: LocalMutex<Vec<(usize, Slots)>>,
    pub(crate) shared_receives: LocalMutex<Vec<Weak<SharedReceives>>>,
}

impl Domain {
    pub fn new(device: &Arc<Device>, role: Role) -> Result<Arc<Self>> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        // SAFETY: the device keeps its context open.
        let handle = unsafe { (device.api.ibv_alloc_pd)(device.context.get()) };
        let handle = Handle::new(handle, "make a protection domain")?;
        let raw = Arc::new(RawDomain { handle, device: device.clone() });
        let (serial, (slabs, slots, shared_receives)) =
            (SERIALS.fetch_add(1, Relaxed), Default::default());
        Ok(Arc::new(Self { raw, role, serial, slabs, slots, shared_receives }))
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.raw.device
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// The buffer's whole slab is registered once and stays so. Where the memlock limit has no
    /// room for that, only `range` is, with `own_flags`, for as long as the result lives.
    #[inline]
    pub(crate) fn register(
        &self,
        buffer: &Buffer,
        range: Range<usize>,
        slab_flags: c_uint,
        own_flags: c_uint,
    ) -> Result<Registration> {
        let (slab, key) = (buffer.slab(), self.serial << 8 | u64::from(slab_flags));
        let start = || self.register_slab(slab, key, slab_flags);
        let look = |cell: &SlabRegion| cell.get().map(|region| region.as_ref().map(|it| it.keys));
        match slab.with_attachment(key, start, look) {
            Ok(Some(Some(keys))) => {
                Ok(Registration { keys, address: buffer.address().addr(), own: None })
            }
            Ok(None) => Err(Error::Registering),
            Ok(Some(None)) | Err(Error::Memlock) => self.register_alone(buffer, range, own_flags),
            Err(error) => Err(error),
        }
    }

    /// Registers `range`, for as long as the result lives.
    pub(crate) fn register_alone(
        &self,
        buffer: &Buffer,
        range: Range<usize>,
        flags: c_uint,
    ) -> Result<Registration> {
        let bytes = ptr::from_ref(&buffer[range]).cast_mut();
        // SAFETY: the result holds the slab, and drops the region first.
        let region = unsafe { Region::new(&self.raw, bytes, flags, Purpose::Operation) }?;
        let (keys, address) = (region.keys, buffer.address().addr());
        Ok(Registration { keys, address, own: Some((region, buffer.slab().clone())) })
    }

    #[cold]
    fn register_slab(&self, slab: &Arc<Slab>, key: u64, flags: c_uint) -> Result<SlabRegion> {
        let register = move |domain: &Arc<RawDomain>, slab: &Slab| {
            // SAFETY: a slab drops its attachments before it is unmapped, and the blocking thread
            // lets go of the region before the slab.
            unsafe { Region::new(domain, slab.memory().as_ptr(), flags, Purpose::Slab) }
        };
        let cell = SlabRegion::default();
        if self.registers_in_background() {
            let (domain, slab, cell) = (self.raw.clone(), slab.clone(), cell.clone());
            tokio::task::spawn_blocking(move || {
                let _ = cell.set(register(&domain, &slab).ok());
                drop((cell, slab));
            });
        } else {
            let _ = cell.set(Some(register(&self.raw, slab)?));
        }
        let mut slabs = self.slabs.lock();
        slabs.retain(|(slab, _)| slab.strong_count() > 0);
        slabs.push((Arc::downgrade(slab), key));
        Ok(cell)
    }

    /// Under a memlock limit nothing is registered ahead of need, and a refusal must come at once.
    fn registers_in_background(&self) -> bool {
        self.role == Role::Server && memlock::limit_bytes().is_none()
    }

    /// Registers, on this thread, what the slots of one more connection will take.
    pub fn reserve(&self, sizes: &Sizes) -> Result<()> {
        let wanted = sizes.receives + sizes.sends;
        for bytes in [sizes.receive_bytes, sizes.send_bytes] {
            if self.registers_in_background()
                && self.with_slots(bytes, |slots| slots.free.len() < wanted)
            {
                self.add_slots(bytes, 2 * wanted)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn add_slots(&self, bytes: usize, least: usize) -> Result<()> {
        let count = self.with_slots(bytes, |slots| slots.next_block_slots()).max(least);
        let block = Block::new(&self.raw, count, bytes)?;
        self.with_slots(bytes, |slots| slots.add(block));
        Ok(())
    }

    /// One that `is_needed` is given past the role's limit, and registered here if need be.
    pub(crate) fn take_slot(self: &Arc<Self>, bytes: usize, is_needed: bool) -> Result<Slot> {
        if !is_needed && self.role.message_bytes() >= self.role.message_bytes_limit() {
            return Err(Error::Memlock);
        }
        let is_background = self.registers_in_background();
        let slot = loop {
            let (slot, grows) = self.with_slots(bytes, |slots| {
                let slot = slots.free.pop();
                let is_due = is_background && slots.are_low();
                (slot, is_due && !std::mem::replace(&mut slots.is_growing, true))
            });
            if grows {
                let domain = self.clone();
                tokio::task::spawn_blocking(move || {
                    let _ = domain.add_slots(bytes, 0);
                    domain.with_slots(bytes, |slots| slots.is_growing = false);
                });
            }
            match slot {
                Some(slot) => break slot,
                None if is_background && !is_needed => return Err(Error::Registering),
                None => self.add_slots(bytes, 0)?,
            }
        };
        self.role.gauge().fetch_add(bytes, Relaxed);
        Ok(slot)
    }

    /// The device must be done with the slot.
    pub(crate) fn return_slot(&self, bytes: usize, slot: Slot) {
        self.role.gauge().fetch_sub(bytes, Relaxed);
        self.with_slots(bytes, |slots| slots.free.push(slot));
    }

    fn with_slots<R>(&self, bytes: usize, act: impl FnOnce(&mut Slots) -> R) -> R {
        let mut all = self.slots.lock();
        let index = all.iter().position(|(size, _)| *size == bytes).unwrap_or_else(|| {
            all.push((bytes, Slots::default()));
            all.len() - 1
        });
        act(&mut all[index].1)
    }

    pub(crate) fn handle(&self) -> *mut ffi::ibv_pd {
        self.raw.handle.get()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        for (slab, key) in std::mem::take(&mut *self.slabs.lock()) {
            slab.upgrade().inspect(|slab| slab.detach(key));
        }
    }
}

/// The device's permission to use a buffer. With any other buffer, the operation fails.
pub struct Registration {
    pub(crate) keys: Keys,
    /// Of the buffer's first byte.
    address: usize,
    /// The region, if it was made for one operation.
    own: Option<(Region, Arc<Slab>)>,
}

impl Registration {
    pub(crate) fn is_for(&self, buffer: &Buffer) -> bool {
        self.address == buffer.address().addr()
    }

    /// Whether it ends when this is dropped. If so, other work may be waiting for that.
    pub(crate) fn is_own(&self) -> bool {
        self.own.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_operations_open_memory_to_the_peer_only_for_a_read_on_iwarp() {
        let remote = ffi::IBV_ACCESS_REMOTE_READ | ffi::IBV_ACCESS_REMOTE_WRITE;
        assert_eq!(Access::ReadInto.flags(true) & remote, ffi::IBV_ACCESS_REMOTE_WRITE);
        assert_eq!(Access::ReadInto.flags(false) & remote, 0);
        assert_eq!(Access::WriteFrom.flags(true) & remote, 0);
    }
}
