//! Registered memory.

use std::cell::Cell;
use std::ffi::c_uint;
use std::io::ErrorKind;
use std::sync::Arc;

use rustix::mm::{Advice, madvise};
use wirefs_sys::buffer::PAGE_BYTES;

use crate::ffi::{self, Handle};
use crate::memlock::{self, Charge, Purpose};
use crate::{Device, Error, Result};

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// How often this thread has registered or deregistered memory. Either can take milliseconds.
pub fn registrations_on_this_thread() -> u64 {
    CALLS.get()
}

pub(crate) struct RawDomain {
    pub handle: Handle<ffi::ibv_pd>,
    pub device: Arc<Device>,
}

impl Drop for RawDomain {
    fn drop(&mut self) {
        // SAFETY: every region and queue pair in the domain keeps this value alive.
        unsafe { (self.device.api.ibv_dealloc_pd)(self.handle.get()) };
    }
}

/// They are good for as long as their region lives.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub local: u32,
    pub remote: u32,
    pub region: Handle<ffi::ibv_mr>,
}

pub(crate) struct Region {
    pub keys: Keys,
    domain: Arc<RawDomain>,
    _charge: Charge<'static>,
}

impl Region {
    /// # Safety
    /// `bytes` must stay mapped until the region is dropped, in pages that hold only buffers.
    pub unsafe fn new(
        domain: &Arc<RawDomain>,
        bytes: *mut [u8],
        flags: c_uint,
        purpose: Purpose,
    ) -> Result<Self> {
        let before = bytes.addr() % PAGE_BYTES;
        let pinned = (before + bytes.len()).next_multiple_of(PAGE_BYTES);
        let charge = memlock::charge(purpose, pinned)?;
        if !domain.device.survives_fork() {
            let first_page = bytes.cast::<u8>().wrapping_sub(before).cast();
            // SAFETY: the pages are mapped, and nothing changes for this process (ibv_fork_init(3)).
            let _ = unsafe { madvise(first_page, pinned, Advice::LinuxDontFork) };
        }
        // Data is only looked at after a completion, so its order on the bus does not matter.
        // The flag is an optional one: a kernel or device without it ignores it.
        let flags = flags | ffi::IBV_ACCESS_RELAXED_ORDERING;
        let (register, address) = (domain.device.api.ibv_reg_mr_iova2, bytes.addr() as u64);
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the domain is alive, and the caller answers for the memory.
        let raw =
            unsafe { register(domain.handle.get(), bytes.cast(), bytes.len(), address, flags) };
        let region = Handle::new(raw, "register memory").map_err(|error| match error {
            Error::Refused { source, .. } if source.kind() == ErrorKind::OutOfMemory => {
                Error::Memlock
            }
            other => other,
        })?;
        // SAFETY: the library has just filled the structure.
        let ffi::ibv_mr { lkey: local, rkey: remote, .. } = unsafe { *raw };
        Ok(Self { keys: Keys { local, remote, region }, domain: domain.clone(), _charge: charge })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the region is deregistered once. Work that still names it fails harmlessly.
        unsafe { (self.domain.device.api.ibv_dereg_mr)(self.keys.region.get()) };
    }
}
