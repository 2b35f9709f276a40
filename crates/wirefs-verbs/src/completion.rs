//! A completion queue, and the descriptor on which to sleep until it has something.

use std::ffi::{CStr, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::ffi::{self, Handle, check};
use crate::shared_receives::SHARED_SERIAL;
use crate::{Device, Error, Failure, Result};

/// The device's word that an operation has ended. Give it to the queue pair that it names.
#[derive(Default)]
#[repr(transparent)]
pub struct Completion(pub(crate) ffi::ibv_wc);

impl Completion {
    /// The [`serial`](crate::QueuePair::serial) of its queue pair, which may be gone.
    pub fn serial(&self) -> u32 {
        (self.0.wr_id >> 32) as u32
    }

    /// For a shared receive, which has no serial, its queue pair's [`number`](crate::QueuePair::number).
    pub fn shared_by(&self) -> Option<u32> {
        (self.serial() == SHARED_SERIAL).then_some(self.0.qp_num)
    }

    pub(crate) fn outcome(&self) -> Result<()> {
        if self.0.status == ffi::IBV_WC_SUCCESS {
            return Ok(());
        }
        // SAFETY: for any number, the library returns a static string.
        let text = unsafe { CStr::from_ptr((ffi::api()?.ibv_wc_status_str)(self.0.status)) };
        let (status, name) = (self.0.status, text.to_str().unwrap_or("unknown error"));
        Err(Error::Completion(Failure { status, name, vendor_code: self.0.vendor_err }))
    }
}

struct Channel {
    handle: Handle<ffi::ibv_comp_channel>,
    device: Arc<Device>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the one queue that used the channel has been destroyed.
        unsafe { (self.device.api.ibv_destroy_comp_channel)(self.handle.get()) };
    }
}

pub struct CompletionQueue {
    handle: Handle<ffi::ibv_cq>,
    channel: Channel,
    is_armed: AtomicBool,
}

impl CompletionQueue {
    /// `capacity` must cover the [`completions`](crate::Sizes::completions) of every queue pair
    /// that will use it: an overrun breaks them all.
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Arc<Self>> {
        static VECTORS: AtomicUsize = AtomicUsize::new(0);
        let (api, context) = (device.api, device.context.get());
        // SAFETY: the device keeps its context open.
        let (handle, vectors) =
            unsafe { ((api.ibv_create_comp_channel)(context), (*context).num_comp_vectors) };
        let handle = Handle::new(handle, "make a completion channel")?;
        let channel = Channel { handle, device: device.clone() };
        // Queues take turns over the device's interrupts, which spreads them over the cores.
        let vector = (VECTORS.fetch_add(1, Relaxed) % vectors.max(1) as usize) as c_int;
        let capacity = capacity.try_into().unwrap_or(c_int::MAX);
        // SAFETY: the context and the channel outlive the queue.
        let handle = unsafe {
            (api.ibv_create_cq)(context, capacity, ptr::null_mut(), channel.handle.get(), vector)
        };
        let handle = Handle::new(handle, "make a completion queue")?;
        let queue = Self { handle, channel, is_armed: false.into() };
        ffi::set_nonblocking(queue.as_fd())?;
        Ok(Arc::new(queue))
    }

    /// Takes as many completions as there are, and as fit in `room`.
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [Completion]) -> Result<&'a mut [Completion]> {
        let wanted = room.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: this is what the header's inline `ibv_poll_cq` does, and `room` is long enough.
        let count = unsafe {
            let poll = (*self.channel.device.context.get()).poll_cq.ok_or(Error::NoDevice)?;
            poll(self.handle.get(), wanted, room.as_mut_ptr().cast())
        };
        let count = usize::try_from(count).map_err(|_| Error::Failed("polling failed"))?;
        Ok(&mut room[..count])
    }

    /// Asks for the descriptor to become readable at the next completion. Poll once more before
    /// sleeping, since an earlier completion wakes no one.
    pub fn arm(&self) -> Result<()> {
        if self.is_armed.swap(true, Relaxed) {
            return Ok(());
        }
        // SAFETY: this is what the header's inline `ibv_req_notify_cq` does.
        let status = unsafe {
            let arm = (*self.channel.device.context.get()).req_notify_cq.ok_or(Error::NoDevice)?;
            arm(self.handle.get(), 0)
        };
        check(status, "arm a completion queue")
    }

    /// Call when the descriptor is readable. There is at most one wake-up for each `arm`.
    pub fn acknowledge(&self) -> Result<()> {
        let api = self.channel.device.api;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and does not block.
        let status =
            unsafe { (api.ibv_get_cq_event)(self.channel.handle.get(), &mut queue, &mut context) };
        match check(status, "read a completion channel") {
            Ok(()) => {
                // SAFETY: the event was for this queue, the only one on the channel.
                unsafe { (api.ibv_ack_cq_events)(self.handle.get(), 1) };
                self.is_armed.store(false, Relaxed);
                Ok(())
            }
            Err(error) if error.would_block() => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn handle(&self) -> *mut ffi::ibv_cq {
        self.handle.get()
    }
}

impl AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive, and the field never changes.
        unsafe { (*self.channel.handle.get()).fd }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it alive, and every event read was acknowledged.
        unsafe { (self.channel.device.api.ibv_destroy_cq)(self.handle.get()) };
    }
}
