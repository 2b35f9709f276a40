//! MIT Kerberos's GSS-API library, loaded at run time, and its C types (RFC 2744).

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use libloading::Library;

/// A name, a credential or a context.
pub type Object = *mut c_void;

pub const CONTINUE_NEEDED: u32 = 1;
/// The other bits of a status only add to a success.
pub const ERROR_BITS: u32 = 0xffff_0000;
pub const FAILURE: u32 = 13 << 16;
pub const MUTUAL_FLAG: u32 = 2;
pub const CONFIDENTIALITY_FLAG: u32 = 16;
pub const INTEGRITY_FLAG: u32 = 32;
pub const ACCEPT: c_int = 2;
pub const GSS_CODE: c_int = 1;
pub const MECHANISM_CODE: c_int = 2;

#[repr(C)]
pub struct Bytes<'a> {
    pub length: usize,
    pub start: *const u8,
    _borrow: PhantomData<&'a [u8]>,
}

impl<'a> Bytes<'a> {
    pub const NONE: Self = Self { length: 0, start: ptr::null(), _borrow: PhantomData };

    pub fn of(bytes: &'a [u8]) -> Self {
        Self { length: bytes.len(), start: bytes.as_ptr(), _borrow: PhantomData }
    }
}

#[repr(C)]
pub struct Oid(u32, &'static u8);

#[repr(C)]
pub struct OidSet(usize, &'static Oid);

static KERBEROS_BYTES: [u8; 9] = *b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02";
static SERVICE_NAME_BYTES: [u8; 10] = *b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x01\x04";
pub static KERBEROS: Oid = Oid(9, &KERBEROS_BYTES[0]);
pub static ONLY_KERBEROS: OidSet = OidSet(1, &KERBEROS);
/// The kind of name that is `service@host`.
pub static SERVICE_NAME: Oid = Oid(10, &SERVICE_NAME_BYTES[0]);

/// Each takes the place for a minor status first, and returns a major status.
macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*);)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn(&mut u32, $($argument),*) -> u32,)*
        }

        fn load() -> Result<Api, libloading::Error> {
            // SAFETY: the library's initialisers ask nothing of their caller.
            let library = Box::leak(Box::new(unsafe { Library::new("libgssapi_krb5.so.2") }?));
            // SAFETY: each type is that of the header, and the library is never unloaded.
            Ok(Api { $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)* })
        }
    };
}

type Out = Bytes<'static>;

functions! {
    fn gss_import_name(&Bytes<'_>, &Oid, &mut Object);
    fn gss_display_name(Object, &mut Out, Option<&mut Object>);
    fn gss_localname(Object, &Oid, &mut Out);
    fn gss_release_name(&mut Object);
    fn gss_acquire_cred(Object, u32, &OidSet, c_int, &mut Object, Option<&mut Object>, Option<&mut u32>);
    fn gss_release_cred(&mut Object);
    fn gss_init_sec_context(
        Object, &mut Object, Object, &Oid, u32, u32, Object, &Bytes<'_>, Option<&mut Object>,
        &mut Out, Option<&mut u32>, Option<&mut u32>
    );
    fn gss_accept_sec_context(
        &mut Object, Object, &Bytes<'_>, Object, &mut Object, Option<&mut Object>, &mut Out,
        Option<&mut u32>, &mut u32, Option<&mut Object>
    );
    fn gss_delete_sec_context(&mut Object, Option<&mut Out>);
    fn gss_get_mic(Object, u32, &Bytes<'_>, &mut Out);
    fn gss_verify_mic(Object, &Bytes<'_>, &Bytes<'_>, Option<&mut u32>);
    fn gss_wrap(Object, c_int, u32, &Bytes<'_>, &mut c_int, &mut Out);
    fn gss_unwrap(Object, &Bytes<'_>, &mut Out, &mut c_int, Option<&mut u32>);
    fn gss_display_status(u32, c_int, &Oid, &mut u32, &mut Out);
    fn gss_release_buffer(&mut Out);
}

static API: LazyLock<Option<Api>> = LazyLock::new(|| {
    let api = load().ok()?;
    // SAFETY: the handler touches only atomics. It runs ahead of the library's finaliser.
    unsafe { libc::atexit(close) };
    Some(api)
});

/// The library aborts if a thread calls it while the process exits, so by then it is closed.
static IS_CLOSED: AtomicBool = AtomicBool::new(false);
static CALLERS: AtomicUsize = AtomicUsize::new(0);
/// How long an exit waits for calls in progress.
const CLOSING_LIMIT: Duration = Duration::from_secs(1);

extern "C" fn close() {
    IS_CLOSED.store(true, SeqCst);
    let began = Instant::now();
    while CALLERS.load(SeqCst) > 0 && began.elapsed() < CLOSING_LIMIT {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn is_loaded() -> bool {
    API.is_some()
}

/// `None` if the library is absent or closed.
pub fn with_api<R>(act: impl FnOnce(&'static Api) -> R) -> Option<R> {
    CALLERS.fetch_add(1, SeqCst);
    let result = API.as_ref().filter(|_| !IS_CLOSED.load(SeqCst)).map(act);
    CALLERS.fetch_sub(1, SeqCst);
    result
}
