//! What the connection manager reports.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::{ptr, slice};

use crate::ffi::{self, Api, Handle, check};
use crate::{Endpoint, Result, Token};

/// What the peer sent with its request or its acceptance.
#[derive(Clone, Debug)]
pub struct Offer {
    /// It may have trailing zeros that the peer did not send.
    pub private_data: Vec<u8>,
    /// How many RDMA Reads of ours the peer can answer at once.
    pub(crate) reads_issued: u8,
}

pub enum Event {
    /// For a listener. Accept it through a queue pair, or reject it.
    Request(Endpoint, Offer),
    AddressResolved,
    RouteResolved,
    Established(Offer),
    /// The connection could not be made, or has ended.
    Closed(io::Error),
}

pub struct EventChannel {
    pub(crate) api: &'static Api,
    pub(crate) handle: Handle<ffi::rdma_event_channel>,
}

impl EventChannel {
    pub fn new() -> Result<Arc<Self>> {
        crate::probe()?;
        let api = ffi::api()?;
        // SAFETY: the call has no preconditions.
        let handle = unsafe { (api.rdma_create_event_channel)() };
        let channel = Self { api, handle: Handle::new(handle, "open /dev/infiniband/rdma_cm")? };
        ffi::set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// The next event and the endpoint that it is about, or `None` if there is none yet.
    pub fn next(self: &Arc<Self>) -> Result<Option<(Token, Event)>> {
        loop {
            let mut raw = ptr::null_mut();
            // SAFETY: the channel is alive.
            let status = unsafe { (self.api.rdma_get_cm_event)(self.handle.get(), &mut raw) };
            match check(status, "read a connection event") {
                Err(error) if error.would_block() => return Ok(None),
                result => result?,
            }
            // SAFETY: the event and its private data are valid until it is acknowledged.
            let (token, event) = unsafe {
                let copy = (Token::of((*raw).id), self.translate(&*raw));
                (self.api.rdma_ack_cm_event)(raw);
                copy
            };
            if let Some(event) = event {
                return Ok(Some((token, event)));
            }
        }
    }

    /// # Safety
    /// The event must have come from this channel, and not be acknowledged yet.
    unsafe fn translate(self: &Arc<Self>, event: &ffi::rdma_cm_event) -> Option<Event> {
        let offer = || {
            let (data, length) =
                (event.conn.private_data.cast::<u8>(), event.conn.private_data_len);
            // SAFETY: unless it is null, the pointer is to that many bytes inside the event.
            let data =
                (!data.is_null()).then(|| unsafe { slice::from_raw_parts(data, length.into()) });
            // The event gives the two depths from our side already (rdma_get_cm_event(3)).
            let reads_issued = event.conn.initiator_depth;
            Offer { private_data: data.unwrap_or_default().to_vec(), reads_issued }
        };
        let (kind, reason) = match event.event {
            ffi::RDMA_CM_EVENT_CONNECT_REQUEST => {
                let handle = Handle::new(event.id, "take a connection request").ok()?;
                // SAFETY: a request comes with a new identifier, which is ours to destroy.
                return Some(Event::Request(unsafe { Endpoint::adopt(handle, self) }, offer()));
            }
            ffi::RDMA_CM_EVENT_ADDR_RESOLVED => return Some(Event::AddressResolved),
            ffi::RDMA_CM_EVENT_ROUTE_RESOLVED => return Some(Event::RouteResolved),
            ffi::RDMA_CM_EVENT_ESTABLISHED => return Some(Event::Established(offer())),
            ffi::RDMA_CM_EVENT_ADDR_ERROR | ffi::RDMA_CM_EVENT_ROUTE_ERROR => {
                (ErrorKind::HostUnreachable, "no RDMA device of this host reaches that address")
            }
            ffi::RDMA_CM_EVENT_CONNECT_ERROR | ffi::RDMA_CM_EVENT_UNREACHABLE => {
                (ErrorKind::HostUnreachable, "the peer does not answer over RDMA")
            }
            ffi::RDMA_CM_EVENT_REJECTED => {
                (ErrorKind::ConnectionRefused, "the peer refused the RDMA connection")
            }
            ffi::RDMA_CM_EVENT_DISCONNECTED => {
                (ErrorKind::ConnectionReset, "the peer closed the RDMA connection")
            }
            ffi::RDMA_CM_EVENT_DEVICE_REMOVAL | ffi::RDMA_CM_EVENT_ADDR_CHANGE => {
                (ErrorKind::NetworkDown, "the RDMA device or its address is gone")
            }
            _ => return None,
        };
        // A negative status is an errno, and a positive one the fabric's reason for a refusal.
        let reason = match event.status {
            0 => reason.to_owned(),
            ..0 => format!("{reason}: {}", io::Error::from_raw_os_error(-event.status)),
            code => format!("{reason} (reason {code})"),
        };
        Some(Event::Closed(io::Error::new(kind, reason)))
    }
}

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive, and the field never changes.
        unsafe { (*self.handle.get()).fd }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: its endpoints held it alive, and every event read was acknowledged.
        unsafe { (self.api.rdma_destroy_event_channel)(self.handle.get()) }
    }
}
