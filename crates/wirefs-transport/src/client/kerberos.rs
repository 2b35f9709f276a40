//! The calling side of RPCSEC_GSS (RFC 2203). A context lasts as long as its connection: when the
//! server has done with it the connection ends, and the next one takes a fresh ticket.

use std::io::{self, ErrorKind};

use wirefs_proto::gss::{Control, Flavor, GssCredential, InitResult, RPCSEC_GSS, SEQUENCE_LIMIT};
use wirefs_proto::rpc::{self, AuthError, CallHeader, Credential, Refusal, ReplyHeader};
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::gss::{self, Context};

use super::message::{Request, Response, Sink, malformed_reply};
use crate::gss::{Envelope, OVERHEAD_BYTES};

/// Room for the server's token.
const INIT_REPLY_BYTES: usize = 4096;
const EMPTY_VERIFIER_BYTES: usize = 8;

fn refused(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, format!("Kerberos: {cause}"))
}

/// A call's own part in checking its reply.
pub(super) struct Sealed {
    envelope: Envelope,
    /// Where the data goes once it has been checked.
    sink: Option<Sink>,
}

pub(super) struct Initiator {
    context: Context,
    flavor: Flavor,
    handle: Vec<u8>,
    sequence: u32,
}

impl Initiator {
    /// Makes a context with `nfs@host`, by one call, which a server takes whatever its versions (§5.2).
    pub async fn establish<F: Future<Output = io::Result<Response>>>(
        host: &str,
        flavor: Flavor,
        exchange: impl FnOnce(Request) -> F,
    ) -> io::Result<Self> {
        let server = format!("nfs@{host}");
        let (name, mut context) = (server.clone(), Context::default());
        let begin = move || context.initiate(&name, &[]).map(|(token, _)| (context, token));
        let (mut context, token) = tokio::task::spawn_blocking(begin)
            .await?
            .map_err(|error| refused(format_args!("{error}; `kinit` gets a ticket")))?;
        let credential = GssCredential {
            control: Control::Init,
            sequence: 0,
            service: flavor.service(),
            handle: &[],
        };
        let credential = Credential::Gss { credential, signed: &[], verifier: &[] };
        let (program, version) = (rpc::NFS_PROGRAM, wirefs_proto::nfs4::VERSION);
        let header = CallHeader { xid: 1, program, version, procedure: 0, credential };
        let mut head = Vec::new();
        Encoder::new(&mut head).put(&header).opaque(&token);
        let request = Request { head, data: None, sink: None, most_reply_bytes: INIT_REPLY_BYTES };
        let reply = exchange(request).await?.head;

        let mut decoder = Decoder::new(&reply);
        if decoder.get::<ReplyHeader>().map_err(|_| malformed_reply())?.outcome.is_err() {
            return Err(refused("the server does not offer it"));
        }
        let result: InitResult<'_> = decoder.get().map_err(|_| malformed_reply())?;
        if result.major_status != 0 {
            return Err(refused(format_args!(
                "the server refused the ticket for {server}; its log says why"
            )));
        }
        if context.initiate(&server, result.token).map_err(refused)?.1 {
            return Err(refused("the server did not prove who it is"));
        }
        let verifier = rpc::reply_verifier(&reply).unwrap_or_default();
        context.verify(&result.window.to_be_bytes(), verifier).map_err(refused)?;
        Ok(Self { context, flavor, handle: result.handle.into(), sequence: 0 })
    }

    /// Gives `request` this context's credential in place of its own.
    pub fn seal(&mut self, request: &mut Request) -> io::Result<Sealed> {
        self.sequence += 1;
        let (flavor, sequence, mut decoder) =
            (self.flavor, self.sequence, Decoder::new(&request.head));
        let header = CallHeader::decode(&mut decoder).map_err(|_| ErrorKind::InvalidInput)?;
        if sequence >= SEQUENCE_LIMIT {
            return Err(refused("the context has been used up"));
        }
        let (service, handle) = (flavor.service(), &self.handle);
        let credential = GssCredential { control: Control::Data, sequence, service, handle };
        let credential = Credential::Gss { credential, signed: &[], verifier: &[] };
        let mut head = Vec::new();
        Encoder::new(&mut head).put(&CallHeader { credential, ..header });
        head.truncate(head.len() - EMPTY_VERIFIER_BYTES);
        let mic = self.context.sign(&head).map_err(refused)?;
        Encoder::new(&mut head).u32(RPCSEC_GSS).opaque(&mic);

        let (start, envelope) = (decoder.position(), Envelope { flavor, sequence });
        request.most_reply_bytes += OVERHEAD_BYTES;
        let mut sink = None;
        if flavor.wraps_data() {
            let (data, plain) = (request.data.take(), &request.head);
            let (position, data) =
                data.as_ref().map_or((start, &[][..]), |it| (it.position, it.bytes()));
            let fill = |body: &mut Vec<u8>| {
                Encoder::new(body)
                    .bytes(&plain[start..position])
                    .bytes(data)
                    .bytes(&plain[position..]);
            };
            envelope.seal(&mut self.context, fill, &mut head).map_err(refused)?;
            sink = request.sink.take();
            request.most_reply_bytes += sink.as_ref().map_or(0, |sink| sink.buffer.len());
        } else {
            request.data.iter_mut().for_each(|it| it.position = it.position - start + head.len());
            head.extend_from_slice(decoder.rest());
        }
        request.head = head;
        Ok(Sealed { envelope, sink })
    }

    /// The reply as it would be without protection.
    pub fn open(
        &mut self,
        Sealed { envelope, sink }: Sealed,
        reply: Response,
    ) -> io::Result<Response> {
        let mut decoder = Decoder::new(&reply.head);
        let header: ReplyHeader = decoder.get().map_err(|_| malformed_reply())?;
        let altered = |_: gss::Error| refused("a reply has been altered");
        match (header.outcome, rpc::reply_verifier(&reply.head)) {
            (Err(Refusal::Auth(AuthError::GSS_CREDENTIAL | AuthError::GSS_CONTEXT)), _) => {
                return Err(refused("the server has ended the context"));
            }
            (_, Some(mic)) => {
                self.context.verify(&envelope.sequence.to_be_bytes(), mic).map_err(altered)?
            }
            // A denial cannot be signed.
            (_, None) => {}
        }
        if header.outcome.is_err() || !envelope.flavor.wraps_data() {
            return Ok(reply);
        }
        let opened = envelope.open(&mut self.context, decoder.rest());
        let opened = opened.ok_or_else(|| refused("a reply has been altered"))?;
        let plain = [&reply.head[..decoder.position()], opened.bytes(decoder.rest())].concat();
        Response::copied_from(&plain, sink)
    }
}
