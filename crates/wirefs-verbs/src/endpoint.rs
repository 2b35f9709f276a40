//! An identifier of the connection manager: RDMA's counterpart of a socket.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::SocketAddrAny;

use crate::ffi::{self, Api, Handle, check};
use crate::{Device, Error, EventChannel, Result};

/// Requests that may wait to be read. Past this the kernel drops them, and the peers retry.
const BACKLOG: c_int = 1024;

/// Tells the living endpoints of a channel apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(usize);

impl Token {
    pub(crate) fn of(id: *mut ffi::rdma_cm_id) -> Self {
        Self(id.addr())
    }
}

pub struct Endpoint {
    handle: Handle<ffi::rdma_cm_id>,
    channel: Arc<EventChannel>,
}

impl Endpoint {
    pub fn new(channel: &Arc<EventChannel>) -> Result<Self> {
        let (create, mut id) = (channel.api.rdma_create_id, ptr::null_mut());
        // SAFETY: the channel is alive, and the endpoint keeps it so.
        let status =
            unsafe { create(channel.handle.get(), &mut id, ptr::null_mut(), ffi::RDMA_PS_TCP) };
        check(status, "make an endpoint")?;
        Ok(Self { handle: Handle::new(id, "make an endpoint")?, channel: channel.clone() })
    }

    /// # Safety
    /// Nothing else may own the identifier, which must be on `channel`.
    pub(crate) unsafe fn adopt(
        handle: Handle<ffi::rdma_cm_id>,
        channel: &Arc<EventChannel>,
    ) -> Self {
        Self { handle, channel: channel.clone() }
    }

    pub fn token(&self) -> Token {
        Token::of(self.id())
    }

    /// Sets the IP traffic class of the connection to be made. For those that a listener takes,
    /// only iWARP heeds this; see [`QueuePair::accept`](crate::QueuePair::accept).
    pub fn set_traffic_class(&mut self, class: u8) -> Result<()> {
        self.set_option(ffi::RDMA_OPTION_ID_TOS, class, "set the traffic class")
    }

    /// Listens on `address`, in its family alone.
    pub fn listen(&mut self, address: SocketAddr) -> Result<()> {
        if address.is_ipv6() {
            self.set_option::<c_int>(ffi::RDMA_OPTION_ID_AFONLY, 1, "listen on IPv6")?;
        }
        let address = SocketAddrAny::from(address);
        // SAFETY: the identifier is alive, and the address is whole for its family.
        unsafe {
            check((self.api().rdma_bind_addr)(self.id(), address.as_ptr().cast()), "bind")?;
            check((self.api().rdma_listen)(self.id(), BACKLOG), "listen")
        }
    }

    /// Starts to find the device that reaches `peer`. An event says how it went.
    pub fn resolve_address(&mut self, peer: SocketAddr, limit: Duration) -> Result<()> {
        let (resolve, peer) = (self.api().rdma_resolve_addr, SocketAddrAny::from(peer));
        // SAFETY: the identifier is alive, the source may be null, and the address is whole.
        let status =
            unsafe { resolve(self.id(), ptr::null(), peer.as_ptr().cast(), milliseconds(limit)) };
        check(status, "find an RDMA device that reaches the address")
    }

    /// The step after [`resolve_address`](Self::resolve_address). An event says how it went.
    pub fn resolve_route(&mut self, limit: Duration) -> Result<()> {
        // SAFETY: the identifier is alive.
        let status = unsafe { (self.api().rdma_resolve_route)(self.id(), milliseconds(limit)) };
        check(status, "find an RDMA route")
    }

    /// The device of a request, or of a resolved address.
    pub fn device(&self) -> Result<Arc<Device>> {
        // SAFETY: the identifier is alive.
        let (context, port) = unsafe { ((*self.id()).verbs, (*self.id()).port_num) };
        let context = Handle::new(context, "find the device").map_err(|_| Error::NoDevice)?;
        // SAFETY: the context is this identifier's.
        unsafe { Device::new(context, port) }
    }

    pub fn local_address(&self) -> SocketAddr {
        // SAFETY: the identifier is alive.
        socket_address(unsafe { (*self.id()).source })
    }

    pub fn peer_address(&self) -> SocketAddr {
        // SAFETY: the identifier is alive.
        socket_address(unsafe { (*self.id()).destination })
    }

    /// Has later events, and those not yet read, go to `channel`.
    pub fn migrate(&mut self, channel: &Arc<EventChannel>) -> Result<()> {
        // SAFETY: both are alive. The call waits for events to be acknowledged, as each one is.
        let status = unsafe { (self.api().rdma_migrate_id)(self.id(), channel.handle.get()) };
        check(status, "move a connection to its loop")?;
        self.channel = channel.clone();
        Ok(())
    }

    /// Refuses a request.
    pub fn reject(self) {
        // SAFETY: the identifier is alive. If the peer has given up, there is no one to tell.
        unsafe { (self.api().rdma_reject)(self.id(), ptr::null(), 0) };
    }

    pub(crate) fn id(&self) -> *mut ffi::rdma_cm_id {
        self.handle.get()
    }

    pub(crate) fn api(&self) -> &'static Api {
        self.channel.api
    }

    fn set_option<T>(&mut self, name: c_int, value: T, action: &'static str) -> Result<()> {
        let (set, value) = (self.api().rdma_set_option, ptr::from_ref(&value).cast());
        // SAFETY: the identifier is alive, and the value has the length given.
        check(unsafe { set(self.id(), ffi::RDMA_OPTION_ID, name, value, size_of::<T>()) }, action)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: any queue pair was destroyed first, and every event read was acknowledged.
        unsafe { (self.api().rdma_destroy_id)(self.id()) };
    }
}

fn milliseconds(duration: Duration) -> c_int {
    duration.as_millis().try_into().unwrap_or(c_int::MAX)
}

/// An address that is unset, or native to InfiniBand, reads as 0.0.0.0:0.
fn socket_address(storage: libc::sockaddr_storage) -> SocketAddr {
    let length = size_of::<libc::sockaddr_storage>() as u32;
    // SAFETY: all of the storage is initialised.
    let any = unsafe { SocketAddrAny::read(ptr::from_ref(&storage).cast(), length) };
    any.try_into().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}
