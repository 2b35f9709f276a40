//! The two libraries, and the C types that cross into them.

mod chain;
mod forked;
#[cfg(test)]
mod layout;
mod types;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::OnceLock;

use libc::sockaddr;
use libloading::Library;

pub use chain::post_all;
pub use types::*;

use crate::{Error, Result};

macro_rules! functions {
    ($($file:literal { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        pub struct Api {
            $($(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        /// `path` says where to find a library, given its name.
        fn load<'a>(path: impl Fn(&'a str) -> &'a str) -> std::result::Result<Api, libloading::Error> {
            $(
                // SAFETY: the initialisers of rdma-core's libraries ask nothing of their caller.
                let library = Box::leak(Box::new(unsafe { Library::new(path($file)) }?));
                // SAFETY: the type is that of the header, and the library is never unloaded.
                $(let $name = *unsafe { library.get(stringify!($name).as_bytes()) }?;)*
            )*
            Ok(Api { $($($name,)*)* })
        }
    };
}

functions! {
    "libibverbs.so.1" {
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
            -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_event_type_str(c_uint) -> *const c_char;
        fn ibv_wc_status_str(c_uint) -> *const c_char;
    }
    "librdmacm.so.1" {
        fn rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
        fn rdma_free_devices(*mut *mut ibv_context);
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint)
            -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
        fn rdma_destroy_qp(*mut rdma_cm_id);
        fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        fn rdma_notify(*mut rdma_cm_id, c_uint) -> c_int;
        fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    }
}

pub fn api() -> Result<&'static Api> {
    #[cfg(feature = "soft-device")]
    if let Some(api) = crate::soft::installed_api() {
        return Ok(api);
    }
    static FIRST: OnceLock<Loaded> = OnceLock::new();
    let mut loaded =
        FIRST.get_or_init(|| Loaded::new(load(|name| name).map_err(|it| it.to_string())));
    while let (Ok(inherited), false) = (&loaded.api, loaded.process == std::process::id()) {
        loaded = loaded.in_child.get_or_init(|| Box::new(Loaded::new(load_again(inherited))));
    }
    loaded.api.as_ref().map_err(|reason| Error::NoLibrary(reason.clone()))
}

/// The libraries as one process has them.
struct Loaded {
    process: u32,
    api: std::result::Result<Api, String>,
    in_child: OnceLock<Box<Loaded>>,
}

impl Loaded {
    fn new(api: std::result::Result<Api, String>) -> Self {
        Self { process: std::process::id(), api, in_child: OnceLock::new() }
    }
}

fn load_again(inherited: &Api) -> std::result::Result<Api, String> {
    let copy = forked::copy_library(inherited.rdma_get_devices as *const c_void);
    let copy = copy.map_err(|error| format!("cannot copy librdmacm after a fork: {error}"))?;
    load(|name| if name.starts_with("librdmacm") { &copy } else { name })
        .map_err(|it| it.to_string())
}

/// A C object that its library allows any thread to use.
pub struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs and librdmacm are thread-safe, and tie no object to the thread that made it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that returns null and sets errno when it fails.
    pub fn new(object: *mut T, action: &'static str) -> Result<Self> {
        let refused = || Error::Refused { action, source: io::Error::last_os_error() };
        NonNull::new(object).map(Self).ok_or_else(refused)
    }

    pub fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// librdmacm returns -1 and sets errno, and libibverbs returns the number itself.
#[inline]
pub fn check(status: c_int, action: &'static str) -> Result<()> {
    let source = match status {
        0 => return Ok(()),
        -1 => io::Error::last_os_error(),
        number => io::Error::from_raw_os_error(number.abs()),
    };
    Err(Error::Refused { action, source })
}

pub fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(descriptor, true)
        .map_err(|errno| Error::Refused { action: "set up a channel", source: errno.into() })
}
