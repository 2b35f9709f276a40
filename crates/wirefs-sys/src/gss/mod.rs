//! Kerberos security contexts, through GSS-API (RFC 2743).

mod ffi;

use std::ops::Deref;
use std::time::Duration;
use std::{fmt, ptr, slice};

use ffi::{Api, Bytes, Object, with_api};

pub const NO_LIBRARY: &str = "Kerberos needs libgssapi_krb5.so.2 (libgssapi-krb5-2, or krb5-libs)";

pub fn is_available() -> bool {
    ffi::is_loaded()
}

#[derive(Clone, Debug)]
pub struct Error {
    pub major_status: u32,
    pub minor_status: u32,
    message: String,
}

impl Error {
    fn new(message: &str) -> Self {
        Self { major_status: ffi::FAILURE, minor_status: 0, message: message.into() }
    }
}

impl fmt::Display for Error {
    /// It may hold names that a peer chose.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message.replace(char::is_control, "?"))
    }
}

impl std::error::Error for Error {}

pub type Result<T> = std::result::Result<T, Error>;

fn api() -> Result<&'static Api> {
    with_api(|api| api).ok_or_else(|| Error::new(NO_LIBRARY))
}

/// Makes one call of the library, and says whether it wants a further step.
fn call(function: impl FnOnce(&'static Api, &mut u32) -> u32) -> Result<bool> {
    let mut minor_status = 0;
    let major_status =
        with_api(|api| function(api, &mut minor_status)).ok_or_else(|| Error::new(NO_LIBRARY))?;
    if major_status & ffi::ERROR_BITS == 0 {
        return Ok(major_status & ffi::CONTINUE_NEEDED != 0);
    }
    let (status, kind) = match minor_status {
        0 => (major_status, ffi::GSS_CODE),
        _ => (minor_status, ffi::MECHANISM_CODE),
    };
    let mut text = Output::new();
    // SAFETY: every argument is a reference to a whole value.
    with_api(|api| unsafe {
        (api.gss_display_status)(&mut 0, status, kind, &ffi::KERBEROS, &mut 0, &mut text.0)
    });
    Err(Error { major_status, minor_status, message: text.text() })
}

/// Bytes that the library has made.
pub struct Output(Bytes<'static>);

// SAFETY: the bytes are on the heap, and belong to this value alone.
unsafe impl Send for Output {}

impl Output {
    fn new() -> Self {
        Self(Bytes::NONE)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(self).into_owned()
    }
}

impl Deref for Output {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let Bytes { start, length, .. } = self.0;
        // SAFETY: the library has filled that many bytes, which stay until they are released.
        if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, length) } }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // SAFETY: the bytes are the library's, or there are none.
        with_api(|api| unsafe { (api.gss_release_buffer)(&mut 0, &mut self.0) });
    }
}

/// A name or a credential, with the function that releases it.
struct Owned(Object, unsafe extern "C" fn(&mut u32, &mut Object) -> u32);

impl Owned {
    fn service_name(name: &str) -> Result<Self> {
        let (mut owned, name) = (Self::name()?, Bytes::of(name.as_bytes()));
        // SAFETY: every argument is a reference to a whole value.
        call(|api, minor| unsafe {
            (api.gss_import_name)(minor, &name, &ffi::SERVICE_NAME, &mut owned.0)
        })?;
        Ok(owned)
    }

    fn name() -> Result<Self> {
        Ok(Self(ptr::null_mut(), api()?.gss_release_name))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is null, or of the kind that the function releases.
        with_api(|_| unsafe { (self.1)(&mut 0, &mut self.0) });
    }
}

/// What a client has proved.
pub struct Accepted {
    pub context: Context,
    /// For the client.
    pub token: Output,
    pub principal: String,
    /// The principal's local user, by the rules of krb5.conf(5).
    pub user: Option<Vec<u8>>,
    pub lifetime: Duration,
}

pub struct Context(Object);

// SAFETY: a context may move between threads, and every use of it takes `&mut self`.
unsafe impl Send for Context {}

impl Default for Context {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

impl Context {
    /// Checks a client's token against any key of `service` in the keytab. This reads files.
    pub fn accept(service: &str, token: &[u8]) -> Result<Accepted> {
        let (service, mut keys) =
            (Owned::service_name(service)?, Owned(ptr::null_mut(), api()?.gss_release_cred));
        let (mut context, mut client, mut seconds) = (Self::default(), Owned::name()?, 0);
        let (mut reply, mut principal, mut user) = (Output::new(), Output::new(), Output::new());
        // SAFETY: the name is alive.
        call(|api, minor| unsafe {
            let (mechanisms, usage) = (&ffi::ONLY_KERBEROS, ffi::ACCEPT);
            (api.gss_acquire_cred)(minor, service.0, 0, mechanisms, usage, &mut keys.0, None, None)
        })?;
        let (token, no_bindings) = (Bytes::of(token), ptr::null_mut());
        // SAFETY: the credential is alive, and a null context starts a new one.
        let continues = call(|api, minor| unsafe {
            (api.gss_accept_sec_context)(
                minor,
                &mut context.0,
                keys.0,
                &token,
                no_bindings,
                &mut client.0,
                None,
                &mut reply.0,
                None,
                &mut seconds,
                None,
            )
        })?;
        if continues {
            return Err(Error::new("the token does not complete a context"));
        }
        // SAFETY: a complete context has given the client's name.
        call(|api, minor| unsafe {
            (api.gss_display_name)(minor, client.0, &mut principal.0, None)
        })?;
        // SAFETY: as above.
        let mapped = call(|api, minor| unsafe {
            (api.gss_localname)(minor, client.0, &ffi::KERBEROS, &mut user.0)
        });
        let (user, lifetime) =
            (mapped.ok().map(|_| user.to_vec()), Duration::from_secs(seconds.into()));
        Ok(Accepted { context, token: reply, principal: principal.text(), user, lifetime })
    }

    /// One step toward `service@host`, with the user's ticket cache and the server's last token.
    /// Returns the next token, and whether the server has yet to prove itself. This may ask the KDC.
    pub fn initiate(&mut self, service_at_host: &str, token: &[u8]) -> Result<(Output, bool)> {
        let (server, token) = (Owned::service_name(service_at_host)?, Bytes::of(token));
        // RPCSEC_GSS has sequence numbers of its own, so none are asked for (RFC 2203 §5.2.2).
        let flags = ffi::MUTUAL_FLAG | ffi::INTEGRITY_FLAG | ffi::CONFIDENTIALITY_FLAG;
        let (mut next, default) = (Output::new(), ptr::null_mut());
        // SAFETY: the name is alive, and the credential and the bindings may be null.
        let continues = call(|api, minor| unsafe {
            (api.gss_init_sec_context)(
                minor,
                default,
                &mut self.0,
                server.0,
                &ffi::KERBEROS,
                flags,
                0,
                default,
                &token,
                None,
                &mut next.0,
                None,
                None,
            )
        })?;
        Ok((next, continues))
    }

    pub fn sign(&mut self, message: &[u8]) -> Result<Output> {
        let (message, mut mic) = (Bytes::of(message), Output::new());
        // SAFETY: the context is alive, or null and refused.
        call(|api, minor| unsafe { (api.gss_get_mic)(minor, self.0, 0, &message, &mut mic.0) })?;
        Ok(mic)
    }

    pub fn verify(&mut self, message: &[u8], mic: &[u8]) -> Result<()> {
        let (message, mic) = (Bytes::of(message), Bytes::of(mic));
        // SAFETY: as for `sign`.
        call(|api, minor| unsafe { (api.gss_verify_mic)(minor, self.0, &message, &mic, None) })?;
        Ok(())
    }

    pub fn encrypt(&mut self, message: &[u8]) -> Result<Output> {
        let (message, mut token, mut is_encrypted) = (Bytes::of(message), Output::new(), 0);
        // SAFETY: as for `sign`.
        call(|api, minor| unsafe {
            (api.gss_wrap)(minor, self.0, 1, 0, &message, &mut is_encrypted, &mut token.0)
        })?;
        (is_encrypted != 0).then_some(token).ok_or_else(|| Error::new("it cannot be encrypted"))
    }

    pub fn decrypt(&mut self, token: &[u8]) -> Result<Output> {
        // The header does not promise to leave the token as it is.
        let mut token = token.to_vec();
        let mut bytes = Bytes::NONE;
        (bytes.start, bytes.length) = (token.as_mut_ptr(), token.len());
        let (mut message, mut was_encrypted) = (Output::new(), 0);
        // SAFETY: as for `sign`, and the copy outlives the call.
        call(|api, minor| unsafe {
            (api.gss_unwrap)(minor, self.0, &bytes, &mut message.0, &mut was_encrypted, None)
        })?;
        (was_encrypted != 0).then_some(message).ok_or_else(|| Error::new("it was not encrypted"))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the context is alive, and is deleted once.
            with_api(|api| unsafe { (api.gss_delete_sec_context)(&mut 0, &mut self.0, None) });
        }
    }
}
