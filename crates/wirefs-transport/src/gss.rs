//! How RPCSEC_GSS protects arguments and results, in both directions (RFC 2203 §5.3.2).

use std::ops::Range;

use wirefs_proto::gss::Flavor;
use wirefs_proto::xdr::{Decoder, Encoder};
use wirefs_sys::gss::{self, Context, Output};

/// The most that protection adds to a message: a verifier, a sequence number and a token.
pub const OVERHEAD_BYTES: usize = 256;

/// The protection of one call and its reply.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub flavor: Flavor,
    pub sequence: u32,
}

/// Arguments or results that have been checked.
pub enum Opened {
    Within(Range<usize>),
    Decrypted(Output),
}

impl Opened {
    /// `sealed` is what it was opened from.
    pub fn bytes<'a>(&'a self, sealed: &'a [u8]) -> &'a [u8] {
        match self {
            Self::Within(range) => &sealed[range.clone()],
            Self::Decrypted(message) => &message[4..],
        }
    }
}

impl Envelope {
    /// Appends what `fill` appends, signed or encrypted. The flavour must be one that wraps data.
    pub fn seal(
        self,
        context: &mut Context,
        fill: impl FnOnce(&mut Vec<u8>),
        sealed: &mut Vec<u8>,
    ) -> gss::Result<()> {
        let (mut body, mut encoder) = (self.sequence.to_be_bytes().to_vec(), Encoder::new(sealed));
        fill(&mut body);
        match self.flavor {
            Flavor::Krb5p => encoder.opaque(&context.encrypt(&body)?),
            _ => encoder.opaque(&body).opaque(&context.sign(&body)?),
        };
        Ok(())
    }

    /// `None` if it is malformed, has been altered, or belongs to another call.
    pub fn open(self, context: &mut Context, sealed: &[u8]) -> Option<Opened> {
        let (mut decoder, sequence) = (Decoder::new(sealed), self.sequence.to_be_bytes());
        match self.flavor {
            Flavor::Sys | Flavor::Krb5 => Some(Opened::Within(0..sealed.len())),
            Flavor::Krb5i => {
                let body: &[u8] = decoder.get().ok()?;
                context.verify(body, decoder.get().ok()?).ok()?;
                body.starts_with(&sequence).then(|| Opened::Within(8..4 + body.len()))
            }
            Flavor::Krb5p => {
                let body = context.decrypt(decoder.get().ok()?).ok()?;
                body.starts_with(&sequence).then_some(Opened::Decrypted(body))
            }
        }
    }
}
