//! ONC RPC version 2 (RFC 5531): call and reply headers, and AUTH_SYS.

use crate::gss::{GssCredential, RPCSEC_GSS};
use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

/// The program number of NFS, in every version.
pub const NFS_PROGRAM: u32 = 100_003;

pub const AUTH_NONE: u32 = 0;
pub const AUTH_SYS: u32 = 1;
const AUTH_TLS: u32 = 7;

/// The most supplementary groups that AUTH_SYS carries (RFC 5531 Appendix A).
pub const MAX_GROUPS: usize = 16;
pub const MAX_MACHINE_NAME_BYTES: usize = 255;
const MAX_AUTH_BYTES: usize = 400;

const VERSION: u32 = 2;
const CALL: u32 = 0;
const REPLY: u32 = 1;
const ACCEPTED: u32 = 0;
const DENIED: u32 = 1;

/// The transaction id that opens every message.
#[inline]
pub fn xid(message: &[u8]) -> Option<u32> {
    Decoder::new(message).u32().ok()
}

/// Whether `message` is a reply, as opposed to a call or to too few bytes.
#[inline]
pub fn is_reply(message: &[u8]) -> bool {
    message.get(4..8) == Some(&REPLY.to_be_bytes())
}

/// Supplementary groups, as many as AUTH_SYS carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Groups {
    ids: [u32; MAX_GROUPS],
    count: usize,
}

impl Groups {
    /// Keeps the first [`MAX_GROUPS`] of `groups`.
    pub fn new(groups: &[u32]) -> Self {
        let count = groups.len().min(MAX_GROUPS);
        let mut ids = [0; MAX_GROUPS];
        ids[..count].copy_from_slice(&groups[..count]);
        Self { ids, count }
    }
}

impl std::ops::Deref for Groups {
    type Target = [u32];

    #[inline]
    fn deref(&self) -> &[u32] {
        &self.ids[..self.count]
    }
}

/// Who a caller says it is (RFC 5531 Appendix A).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AuthSys<'a> {
    pub machine: &'a [u8],
    pub uid: u32,
    pub gid: u32,
    pub groups: Groups,
}

impl Encode for AuthSys<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        let stamp = 0;
        encoder.u32(stamp).opaque(self.machine).u32(self.uid).u32(self.gid);
        encoder.u32(self.groups.len() as u32);
        for &group in self.groups.iter() {
            encoder.u32(group);
        }
    }
}

impl<'a> Decode<'a> for AuthSys<'a> {
    #[inline]
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        let _stamp = decoder.u32()?;
        let machine = decoder.opaque(MAX_MACHINE_NAME_BYTES)?;
        let (uid, gid) = (decoder.u32()?, decoder.u32()?);
        let mut groups = Groups { count: decoder.count(MAX_GROUPS)?, ..Groups::default() };
        for id in &mut groups.ids[..groups.count] {
            *id = decoder.u32()?;
        }
        Ok(Self { machine, uid, gid, groups })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credential<'a> {
    None,
    Sys(AuthSys<'a>),
    Gss {
        credential: GssCredential<'a>,
        /// The call up to its verifier, as it was decoded.
        signed: &'a [u8],
        /// Empty while a context is being made.
        verifier: &'a [u8],
    },
}

/// Everything in a call before the procedure's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallHeader<'a> {
    pub xid: u32,
    pub program: u32,
    pub version: u32,
    pub procedure: u32,
    pub credential: Credential<'a>,
}

/// Why a message is not a call that can be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadCall {
    /// It is not an RPC call at all, so there is nothing to answer.
    Garbled,
    Refused {
        xid: u32,
        refusal: Refusal,
    },
}

impl From<xdr::Error> for BadCall {
    fn from(_: xdr::Error) -> Self {
        Self::Garbled
    }
}

impl<'a> CallHeader<'a> {
    /// Leaves `decoder` at the arguments.
    #[inline]
    pub fn decode(decoder: &mut Decoder<'a>) -> Result<Self, BadCall> {
        let (message, xid) = (decoder.rest(), decoder.u32()?);
        let refuse = |refusal| BadCall::Refused { xid, refusal };
        if decoder.u32()? != CALL {
            return Err(BadCall::Garbled);
        }
        if decoder.u32()? != VERSION {
            return Err(refuse(Refusal::RpcVersion));
        }
        let (program, version, procedure) = (decoder.u32()?, decoder.u32()?, decoder.u32()?);
        let bad_credential = refuse(Refusal::Auth(AuthError::BAD_CREDENTIAL));
        let flavor = decoder.u32()?;
        let body = decoder.opaque(MAX_AUTH_BYTES).or(Err(bad_credential))?;
        let signed = &message[..message.len() - decoder.rest().len()];
        let verifier = verifier(decoder).or(Err(refuse(Refusal::Auth(AuthError::BAD_VERIFIER))));
        let credential = match flavor {
            AUTH_NONE => Credential::None,
            AUTH_SYS => Credential::Sys(Decoder::new(body).get().or(Err(bad_credential))?),
            RPCSEC_GSS => {
                let credential = Decoder::new(body).get().or(Err(bad_credential))?;
                Credential::Gss { credential, signed, verifier: verifier? }
            }
            _ => return Err(bad_credential),
        };
        verifier.map(|_| Self { xid, program, version, procedure, credential })
    }
}

impl Encode for CallHeader<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.u32(self.xid).u32(CALL).u32(VERSION);
        encoder.u32(self.program).u32(self.version).u32(self.procedure);
        match &self.credential {
            Credential::None => put_auth(encoder, AUTH_NONE, &()),
            Credential::Sys(identity) => put_auth(encoder, AUTH_SYS, identity),
            Credential::Gss { credential, .. } => put_auth(encoder, RPCSEC_GSS, credential),
        }
        match self.credential {
            Credential::Gss { verifier: mic @ [_, ..], .. } => encoder.u32(RPCSEC_GSS).opaque(mic),
            _ => encoder.u32(AUTH_NONE).u32(0),
        };
    }
}

#[inline]
fn put_auth(encoder: &mut Encoder<'_>, flavor: u32, body: &impl Encode) {
    let length_at = encoder.u32(flavor).reserve();
    let length = encoder.put(body).position() - length_at - 4;
    encoder.patch(length_at, length as u32);
}

#[inline]
fn verifier<'a>(decoder: &mut Decoder<'a>) -> xdr::Result<&'a [u8]> {
    let _flavor = decoder.u32()?;
    decoder.opaque(MAX_AUTH_BYTES)
}

/// The verifier of a reply, unless its call was denied.
pub fn reply_verifier(reply: &[u8]) -> Option<&[u8]> {
    let mut decoder = Decoder::new(reply.get(4..)?);
    ((decoder.u32(), decoder.u32()) == (Ok(REPLY), Ok(ACCEPTED))).then_some(())?;
    verifier(&mut decoder).ok()
}

/// The call that asks for TLS (RFC 9289 §4.1). It is always this long.
pub fn tls_probe(xid: u32, program: u32, version: u32) -> [u32; 10] {
    let null = 0;
    [xid, CALL, VERSION, program, version, null, AUTH_TLS, 0, AUTH_NONE, 0]
}

/// The verifier by which a server agrees to TLS.
pub const STARTTLS: &[u8] = b"STARTTLS";

/// The reply to a [`tls_probe`].
pub fn put_tls_consent(encoder: &mut Encoder<'_>, xid: u32) {
    let success = 0;
    encoder.u32(xid).u32(REPLY).u32(ACCEPTED).u32(AUTH_NONE).opaque(STARTTLS).u32(success);
}

/// An `auth_stat` (RFC 5531 §9).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuthError(pub u32);

impl AuthError {
    pub const BAD_CREDENTIAL: Self = Self(1);
    pub const BAD_VERIFIER: Self = Self(3);
    pub const TOO_WEAK: Self = Self(5);
    /// The server does not know the context, or the call is not signed with it (RFC 2203 §5.3.3.3).
    pub const GSS_CREDENTIAL: Self = Self(13);
    /// The context has expired.
    pub const GSS_CONTEXT: Self = Self(14);
}

/// Why a server did not run a call (RFC 5531 §9).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the server does not offer this RPC program")]
    Program,
    #[error("the server offers only versions {low} to {high} of this RPC program")]
    ProgramVersion { low: u32, high: u32 },
    #[error("the server does not offer this procedure")]
    Procedure,
    #[error("the server could not decode the arguments")]
    GarbageArguments,
    #[error("the server failed internally")]
    System,
    #[error("the server does not speak RPC version 2")]
    RpcVersion,
    #[error("the server refused the credential (auth_stat {})", .0.0)]
    Auth(AuthError),
}

impl From<xdr::Error> for Refusal {
    fn from(_: xdr::Error) -> Self {
        Self::GarbageArguments
    }
}

/// Everything in a reply before the procedure's results, which follow only an `Ok` outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplyHeader {
    pub xid: u32,
    pub outcome: Result<(), Refusal>,
}

impl ReplyHeader {
    /// The size of a successful header with no verifier, as wirefs and Linux send it.
    pub const SUCCESS_BYTES: usize = 24;
    /// Where an accepted reply has its empty verifier.
    pub const VERIFIER: std::ops::Range<usize> = 12..20;
}

impl Encode for ReplyHeader {
    #[inline]
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.u32(self.xid).u32(REPLY);
        let words: &[u32] = match self.outcome {
            Ok(()) => &[ACCEPTED, AUTH_NONE, 0, 0],
            Err(Refusal::Program) => &[ACCEPTED, AUTH_NONE, 0, 1],
            Err(Refusal::ProgramVersion { low, high }) => &[ACCEPTED, AUTH_NONE, 0, 2, low, high],
            Err(Refusal::Procedure) => &[ACCEPTED, AUTH_NONE, 0, 3],
            Err(Refusal::GarbageArguments) => &[ACCEPTED, AUTH_NONE, 0, 4],
            Err(Refusal::System) => &[ACCEPTED, AUTH_NONE, 0, 5],
            Err(Refusal::RpcVersion) => &[DENIED, 0, VERSION, VERSION],
            Err(Refusal::Auth(AuthError(status))) => &[DENIED, 1, status],
        };
        for &word in words {
            encoder.u32(word);
        }
    }
}

impl Decode<'_> for ReplyHeader {
    #[inline]
    fn decode(decoder: &mut Decoder<'_>) -> xdr::Result<Self> {
        let xid = decoder.u32()?;
        if decoder.u32()? != REPLY {
            return Err(xdr::Error::BadValue);
        }
        let status = decoder.u32()?;
        if status == ACCEPTED {
            verifier(decoder)?;
        }
        let outcome = match (status, decoder.u32()?) {
            (ACCEPTED, 0) => Ok(()),
            (ACCEPTED, 1) => Err(Refusal::Program),
            (ACCEPTED, 2) => {
                Err(Refusal::ProgramVersion { low: decoder.u32()?, high: decoder.u32()? })
            }
            (ACCEPTED, 3) => Err(Refusal::Procedure),
            (ACCEPTED, 4) => Err(Refusal::GarbageArguments),
            (ACCEPTED, 5) => Err(Refusal::System),
            (DENIED, 0) => Err(Refusal::RpcVersion),
            (DENIED, 1) => Err(Refusal::Auth(AuthError(decoder.u32()?))),
            _ => return Err(xdr::Error::BadValue),
        };
        Ok(Self { xid, outcome })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn encoded(value: &impl Encode) -> Vec<u8> {
        let mut bytes = Vec::new();
        Encoder::new(&mut bytes).put(value);
        bytes
    }

    fn decode_words(words: &[u32]) -> Result<(), BadCall> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        CallHeader::decode(&mut Decoder::new(&bytes)).map(drop)
    }

    #[test]
    fn calls_that_cannot_be_served_say_why() {
        let refused = |refusal| Err(BadCall::Refused { xid: 7, refusal });
        let bad_credential = refused(Refusal::Auth(AuthError::BAD_CREDENTIAL));
        assert_eq!(decode_words(&[7, 0, 2, NFS_PROGRAM, 4, 0, 0, 0, 0, 0]), Ok(()));
        assert_eq!(decode_words(&[7, 1, 0, 0, 0, 0]), Err(BadCall::Garbled));
        assert_eq!(decode_words(&[7, 0, 3]), refused(Refusal::RpcVersion));
        let kerberos = 6;
        assert_eq!(decode_words(&[7, 0, 2, NFS_PROGRAM, 4, 0, kerberos, 0, 0, 0]), bad_credential);
        let seventeen_groups = [7, 0, 2, NFS_PROGRAM, 4, 0, 1, 20, 0, 0, 0, 0, 17, 0, 0];
        assert_eq!(decode_words(&seventeen_groups), bad_credential);
    }

    #[test]
    fn every_outcome_survives_the_wire() {
        let refusals = [
            Refusal::Program,
            Refusal::ProgramVersion { low: 3, high: 4 },
            Refusal::Procedure,
            Refusal::GarbageArguments,
            Refusal::System,
            Refusal::RpcVersion,
            Refusal::Auth(AuthError::TOO_WEAK),
        ];
        for outcome in refusals.map(Err).into_iter().chain([Ok(())]) {
            let header = ReplyHeader { xid: 9, outcome };
            assert_eq!(Decoder::new(&encoded(&header)).get(), Ok(header));
        }
        let success = encoded(&ReplyHeader { xid: 9, outcome: Ok(()) });
        assert_eq!(success.len(), ReplyHeader::SUCCESS_BYTES);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn calls_survive_the_wire(
            [xid, program, version, procedure, uid, gid]: [u32; 6],
            machine in prop::collection::vec(any::<u8>(), 0..=MAX_MACHINE_NAME_BYTES),
            groups in prop::collection::vec(any::<u32>(), 0..=MAX_GROUPS),
        ) {
            let identity = AuthSys { machine: &machine, uid, gid, groups: Groups::new(&groups) };
            let credential = Credential::Sys(identity);
            let header = CallHeader { xid, program, version, procedure, credential };
            let bytes = encoded(&header);
            let mut decoder = Decoder::new(&bytes);
            prop_assert_eq!(CallHeader::decode(&mut decoder), Ok(header));
            prop_assert!(decoder.rest().is_empty());
        }
    }
}
