//! RPCSEC_GSS (RFC 2203): checks a call before its program sees it, and protects the reply after.

mod contexts;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use wirefs_proto::gss::{
    Control, Flavor, GssCredential, InitResult, RPCSEC_GSS, SEQUENCE_LIMIT, Window,
};
use wirefs_proto::rpc::{AuthError, CallHeader, Credential, Refusal, ReplyHeader};
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::accounts::{self, Key};
use wirefs_sys::{Patience, gss};
use wirefs_transport::MAX_PAYLOAD_BYTES;
use wirefs_transport::gss::{Envelope, Opened};
use wirefs_transport::server::{Placement, Reply, Step, Wait};

use crate::access::{Access, Claim, Peer, Reason};
use contexts::{Account, Context, Contexts};

/// The keytab's keys for this service are taken, whatever host they name.
const SERVICE: &str = "nfs";
/// Longer results go in a buffer, where the budget counts them.
const SHORT_RESULTS_BYTES: usize = 8 << 10;

#[derive(Default)]
pub(crate) struct Kerberos(Contexts);

/// A call with an RPCSEC_GSS credential.
pub(crate) struct Signed<'a> {
    xid: u32,
    procedure: u32,
    credential: GssCredential<'a>,
    header: &'a [u8],
    verifier: &'a [u8],
    arguments: &'a [u8],
    peer: Peer,
    access: &'a Access,
}

impl<'a> Signed<'a> {
    #[inline]
    pub fn of(
        header: &CallHeader<'a>,
        arguments: &'a [u8],
        peer: Peer,
        access: &'a Access,
    ) -> Option<Self> {
        let Credential::Gss { credential, signed, verifier } = header.credential else {
            return None;
        };
        let CallHeader { xid, procedure, .. } = *header;
        Some(Self { xid, procedure, credential, header: signed, verifier, arguments, peer, access })
    }

    fn answer(&self, reply: &mut Reply, outcome: Result<(), Refusal>) -> Step {
        reply.encoder().put(&ReplyHeader { xid: self.xid, outcome });
        Step::Reply
    }

    fn deny(&self, reply: &mut Reply, error: AuthError) -> Step {
        self.answer(reply, Err(Refusal::Auth(error)))
    }

    fn note(&self, reason: Reason, context: &Context, what: &str) {
        self.access.note_refusal(self.peer, reason, || {
            format!("a call of {:?} {what}", context.principal)
        });
    }
}

/// What is known of a call that has passed.
pub(crate) struct Verified {
    context: Arc<Context>,
    envelope: Envelope,
    arguments: Opened,
}

impl Kerberos {
    /// Fails with what is to become of a call that its program is not to see.
    pub fn verify(
        &self,
        call: &Signed<'_>,
        reply: &mut Reply,
        patience: Patience,
    ) -> Result<Box<Verified>, Step> {
        let GssCredential { control, sequence, service, handle } = call.credential;
        if control != Control::Data && call.procedure != 0 {
            return Err(call.deny(reply, AuthError::BAD_CREDENTIAL));
        }
        if matches!(control, Control::Init | Control::ContinueInit) {
            return Err(self.establish(call, reply, patience));
        }
        let flavor = Flavor::of_service(service)
            .ok_or_else(|| call.deny(reply, AuthError::BAD_CREDENTIAL))?;
        let now = Instant::now();
        // As after a restart, so nothing is logged.
        let context =
            self.0.get(handle, now).ok_or_else(|| call.deny(reply, AuthError::GSS_CREDENTIAL))?;
        if context.gss.lock().verify(call.header, call.verifier).is_err() {
            call.note(Reason::Altered, &context, "has an altered header");
            return Err(call.deny(reply, AuthError::GSS_CREDENTIAL));
        }
        if now >= context.expires || sequence >= SEQUENCE_LIMIT {
            if now >= context.expires {
                call.note(Reason::ExpiredTicket, &context, "came after the ticket had expired");
            }
            self.0.remove(handle);
            return Err(call.deny(reply, AuthError::GSS_CONTEXT));
        }
        // It gets no answer (§5.3.3.1), and a client sends again only on a new connection.
        if !context.window.lock().admit(sequence) {
            call.note(Reason::Replayed, &context, "is a replay, or is too late to tell");
            return Err(Step::Close);
        }
        let envelope = Envelope { flavor, sequence };
        let opened = envelope.open(&mut context.gss.lock(), call.arguments);
        let outcome = match (control, opened) {
            (Control::Data, Some(arguments)) => {
                if flavor.wraps_data() {
                    reply.forbid_pages();
                }
                return Ok(Box::new(Verified { context, envelope, arguments }));
            }
            (Control::Data, None) => {
                call.note(Reason::Altered, &context, "has altered arguments");
                Err(Refusal::GarbageArguments)
            }
            _ => {
                self.0.remove(handle);
                Ok(())
            }
        };
        call.answer(reply, outcome);
        Err(sign(&mut context.gss.lock(), sequence, reply).map_or(Step::Close, |()| Step::Reply))
    }

    /// Kerberos needs one round, so there is never a context to continue (§5.2.3).
    fn establish(&self, call: &Signed<'_>, reply: &mut Reply, patience: Patience) -> Step {
        // A client that has a keytab tries it with every server, and then goes on with AUTH_SYS.
        if call.credential.control != Control::Init || !call.access.current().takes_kerberos() {
            return call.deny(reply, AuthError::BAD_CREDENTIAL);
        }
        if patience == Patience::Inline {
            return Step::Suspend(Wait::Worker { export: 0, brief: false });
        }
        let Ok(token) = Decoder::new(call.arguments).get() else {
            return call.answer(reply, Err(Refusal::GarbageArguments));
        };
        let note = |why: String| call.access.note_refusal(call.peer, Reason::BadTicket, || why);
        match gss::Context::accept(SERVICE, token).map(|accepted| self.adopt(accepted, call, reply))
        {
            Ok(Ok(())) => Step::Reply,
            Ok(Err(error)) => {
                note(format!("cannot look up the user of its ticket: {error}"));
                reply.truncate(0);
                call.answer(reply, Err(Refusal::System))
            }
            Err(error) => {
                note(format!("its Kerberos ticket was not accepted: {error}"));
                let gss::Error { major_status, minor_status, .. } = error;
                call.answer(reply, Ok(()));
                reply.encoder().put(&InitResult {
                    major_status,
                    minor_status,
                    ..InitResult::default()
                });
                Step::Reply
            }
        }
    }

    fn adopt(
        &self,
        accepted: gss::Accepted,
        call: &Signed<'_>,
        reply: &mut Reply,
    ) -> io::Result<()> {
        let gss::Accepted { mut context, token, principal, user, lifetime } = accepted;
        let user = user.map(|name| accounts::user(Key::Name(&name))).transpose()?.flatten();
        let account =
            user.map(|it| it.groups().map(|groups| Account { uid: it.uid, gid: it.gid, groups }));
        let (account, now) = (account.transpose()?, Instant::now());
        tracing::debug!("{principal:?} is the user {:?}", account.as_ref().map(|it| it.uid));
        call.answer(reply, Ok(()));
        sign(&mut context, Window::SIZE, reply).map_err(io::Error::other)?;
        let (gss, window) = (wirefs_sys::sync::SharedMutex::new(context), Default::default());
        let context = Context { principal, account, expires: now + lifetime, gss, window };
        let handle = &self.0.insert(context, now)?;
        let result =
            InitResult { handle, window: Window::SIZE, token: &token, ..InitResult::default() };
        reply.encoder().put(&result);
        Ok(())
    }
}

/// Gives an accepted reply its verifier (§5.3.3.2).
fn sign(context: &mut gss::Context, number: u32, reply: &mut Reply) -> gss::Result<()> {
    let mut verifier = Vec::new();
    Encoder::new(&mut verifier).u32(RPCSEC_GSS).opaque(&context.sign(&number.to_be_bytes())?);
    reply.replace(ReplyHeader::VERIFIER, &verifier);
    Ok(())
}

impl Verified {
    pub fn flavor(&self) -> Flavor {
        self.envelope.flavor
    }

    pub fn claim(&self) -> Option<Claim<'_>> {
        let Account { uid, gid, groups } = self.context.account.as_ref()?;
        Some(Claim { uid: *uid, gid: *gid, groups })
    }

    /// `sealed` is what follows the call's header.
    pub fn arguments<'a>(&'a self, sealed: &'a [u8]) -> &'a [u8] {
        self.arguments.bytes(sealed)
    }

    /// Takes the reply as the program has left it.
    pub fn protect(&self, reply: &mut Reply) -> gss::Result<()> {
        let (context, start) = (&mut *self.context.gss.lock(), ReplyHeader::SUCCESS_BYTES);
        match Decoder::new(reply.head()).get().map(|header: ReplyHeader| header.outcome) {
            Ok(Ok(())) if self.flavor().wraps_data() => {
                let mut sealed = Vec::new();
                self.envelope.seal(
                    context,
                    |body| _ = reply.copy_from(start, body),
                    &mut sealed,
                )?;
                reply.truncate(start);
                let is_long = sealed.len() > SHORT_RESULTS_BYTES;
                let (bulk, rest) =
                    sealed.split_at(if is_long { sealed.len().min(MAX_PAYLOAD_BYTES) } else { 0 });
                if is_long {
                    reply.room(bulk.len()).copy_from_slice(bulk);
                    reply.attach_room(bulk.len(), Placement::InStream);
                }
                reply.encoder().bytes(rest);
            }
            Ok(Err(Refusal::Auth(_) | Refusal::RpcVersion)) => return Ok(()),
            _ => {}
        }
        sign(context, self.envelope.sequence, reply)
    }
}
