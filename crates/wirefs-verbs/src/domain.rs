//! Protection domains, and the registration of memory in them.

use std::ffi::c_uint;
use std::io::ErrorKind;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use wirefs_sys::buffer::{Buffer, PAGE_BYTES, Slab};
use wirefs_sys::sync::SharedMutex;

use crate::ffi::{self, Handle};
use crate::memlock::{self, Charge, Purpose};
use crate::{Device, Error, Remote, Result};

/// What a buffer is registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The source of our RDMA Write.
    WriteFrom,
    /// The destination of our RDMA Read. On iWARP this lets the peer write to the whole slab.
    ReadInto,
    /// The peer may read the whole slab.
    PeerReads,
    /// The peer may write to the whole slab.
    PeerWrites,
}

const ALL_ACCESS: [Access; 4] =
    [Access::WriteFrom, Access::ReadInto, Access::PeerReads, Access::PeerWrites];

impl Access {
    /// Kinds with equal flags share one registration of a slab.
    fn flags(self, is_iwarp: bool) -> c_uint {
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

struct RawDomain {
    handle: Handle<ffi::ibv_pd>,
    device: Arc<Device>,
}

impl Drop for RawDomain {
    fn drop(&mut self) {
        // SAFETY: every region and queue pair in the domain keeps this value alive.
        unsafe { (self.device.api.ibv_dealloc_pd)(self.handle.get()) };
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub local: u32,
    remote: u32,
}

pub(crate) struct Region {
    handle: Handle<ffi::ibv_mr>,
    pub keys: Keys,
    domain: Arc<RawDomain>,
    _charge: Charge<'static>,
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is deregistered once. Work that still names it fails harmlessly.
        unsafe { (self.domain.device.api.ibv_dereg_mr)(self.handle.get()) };
    }
}

/// The queue pairs in one domain can all use its registrations, so peers that are given remote
/// access must not share one (RFC 8166 §8.1.1).
pub struct Domain {
    raw: Arc<RawDomain>,
    serial: u64,
    slabs: SharedMutex<Vec<Weak<Slab>>>,
}

impl Domain {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        // SAFETY: the device keeps its context open.
        let handle = unsafe { (device.api.ibv_alloc_pd)(device.context.get()) };
        let handle = Handle::new(handle, "make a protection domain")?;
        let raw = Arc::new(RawDomain { handle, device: device.clone() });
        Ok(Arc::new(Self { raw, serial: SERIALS.fetch_add(1, Relaxed), slabs: Default::default() }))
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.raw.device
    }

    /// Makes `range` of `buffer` usable by the device.
    ///
    /// The buffer's whole slab is registered once and stays so. Where the memlock limit has no
    /// room for that, only the range is, for as long as the result lives.
    #[inline]
    pub fn register(
        &self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Registration> {
        let (slab, flags) = (buffer.slab(), self.flags(access));
        let whole = || self.register_slab(slab, flags);
        match slab.with_attachment(self.attachment_key(flags), whole, |region| region.keys) {
            Ok(keys) => Ok(Registration { keys, own: None }),
            Err(Error::Memlock) => {
                let bytes = ptr::from_ref(&buffer[range]).cast_mut();
                // SAFETY: the result holds the slab, and drops the region first.
                let region = unsafe { self.register_bytes(bytes, flags, Purpose::Operation) }?;
                Ok(Registration { keys: region.keys, own: Some((region, slab.clone())) })
            }
            Err(error) => Err(error),
        }
    }

    #[cold]
    fn register_slab(&self, slab: &Arc<Slab>, flags: c_uint) -> Result<Region> {
        // SAFETY: a slab drops its attachments before it is unmapped.
        let region = unsafe { self.register_bytes(slab.memory().as_ptr(), flags, Purpose::Slab) }?;
        let mut slabs = self.slabs.lock();
        slabs.retain(|slab| slab.strong_count() > 0);
        slabs.push(Arc::downgrade(slab));
        Ok(region)
    }

    /// # Safety
    /// `bytes` must stay mapped until the region is dropped.
    pub(crate) unsafe fn register_bytes(
        &self,
        bytes: *mut [u8],
        flags: c_uint,
        purpose: Purpose,
    ) -> Result<Region> {
        let pinned = (bytes.addr() % PAGE_BYTES + bytes.len()).next_multiple_of(PAGE_BYTES);
        let charge = memlock::charge(purpose, pinned)?;
        // Data is only looked at after a completion, so its order on the bus does not matter.
        // The flag is an optional one: a kernel or device without it ignores it.
        let flags = flags | ffi::IBV_ACCESS_RELAXED_ORDERING;
        let register = self.device().api.ibv_reg_mr_iova2;
        let address = bytes.addr() as u64;
        // SAFETY: the domain is alive, and the caller answers for the memory.
        let handle = unsafe { register(self.handle(), bytes.cast(), bytes.len(), address, flags) };
        let handle = Handle::new(handle, "register memory").map_err(|error| match error {
            Error::Refused { source, .. } if source.kind() == ErrorKind::OutOfMemory => {
                Error::Memlock
            }
            other => other,
        })?;
        // SAFETY: the library has just filled the structure.
        let ffi::ibv_mr { lkey: local, rkey: remote, .. } = unsafe { *handle.get() };
        let keys = Keys { local, remote };
        Ok(Region { handle, keys, domain: self.raw.clone(), _charge: charge })
    }

    pub(crate) fn handle(&self) -> *mut ffi::ibv_pd {
        self.raw.handle.get()
    }

    fn flags(&self, access: Access) -> c_uint {
        access.flags(self.device().limits().is_iwarp)
    }

    fn attachment_key(&self, flags: c_uint) -> u64 {
        self.serial << 8 | u64::from(flags)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let slabs = std::mem::take(&mut *self.slabs.lock());
        for slab in slabs.iter().filter_map(Weak::upgrade) {
            for access in ALL_ACCESS {
                slab.detach(self.attachment_key(self.flags(access)));
            }
        }
    }
}

/// The device's permission to use a buffer. With any other buffer, the operation fails.
pub struct Registration {
    pub(crate) keys: Keys,
    /// The region, if it was made for one operation.
    own: Option<(Region, Arc<Slab>)>,
}

impl Registration {
    /// Whether other work may be waiting for this to be dropped.
    pub(crate) fn is_scarce(&self) -> bool {
        self.own.is_some()
    }

    /// Hands `memory` to the peer, from byte `offset` on.
    pub fn lend(self, memory: Lent, offset: usize) -> Loan {
        let address = (memory.buffer().address().addr() + offset) as u64;
        Loan { remote: Remote { key: self.keys.remote, address }, _registration: self, memory }
    }
}

#[derive(Debug)]
pub enum Lent {
    /// For the peer to fill.
    Sink(Buffer),
    /// For the peer to read.
    Source(Arc<Buffer>),
}

impl Lent {
    pub fn buffer(&self) -> &Buffer {
        match self {
            Self::Sink(buffer) => buffer,
            Self::Source(buffer) => buffer,
        }
    }
}

/// Memory that a peer is using. End it, or drop it, only once the peer has said that it is done
/// or the queue pair has been dropped. The peer is trusted to keep to that.
pub struct Loan {
    remote: Remote,
    _registration: Registration,
    memory: Lent,
}

impl Loan {
    /// What the peer needs to reach the memory.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    pub fn end(self) -> Lent {
        self.memory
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
