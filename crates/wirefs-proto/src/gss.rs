//! RPCSEC_GSS version 1 (RFC 2203), and the security flavours that Kerberos gives it (RFC 2623).

use crate::xdr::{self, Decode, Decoder, Encode, Encoder};

pub const RPCSEC_GSS: u32 = 6;
/// No call may have this sequence number, or a higher one (§5.3.3.1).
pub const SEQUENCE_LIMIT: u32 = 1 << 31;
/// The object identifier of Kerberos 5 (RFC 1964 §1), without its tag and length.
pub const KERBEROS_MECHANISM: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02";

const VERSION: u32 = 1;

/// How a call proves its user, and what else that protects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Flavor {
    /// It proves nothing. AUTH_NONE counts as this too.
    #[default]
    Sys,
    Krb5,
    /// Arguments and results are signed.
    Krb5i,
    /// They are encrypted.
    Krb5p,
}

impl Flavor {
    pub const ALL: [Self; 4] = [Self::Sys, Self::Krb5, Self::Krb5i, Self::Krb5p];

    /// The word of `sec=`.
    pub fn name(self) -> &'static str {
        ["sys", "krb5", "krb5i", "krb5p"][self as usize]
    }

    /// Its number in MOUNT's list (RFC 2623 §4.2).
    pub fn number(self) -> u32 {
        [1, 390_003, 390_004, 390_005][self as usize]
    }

    /// Its `rpc_gss_service_t`, or 0 for AUTH_SYS.
    pub fn service(self) -> u32 {
        self as u32
    }

    pub fn of_service(service: u32) -> Option<Self> {
        Self::ALL[1..].iter().copied().find(|flavor| flavor.service() == service)
    }

    pub fn wraps_data(self) -> bool {
        matches!(self, Self::Krb5i | Self::Krb5p)
    }
}

/// As `secinfo4` (RFC 8881 §18.29.2).
impl Encode for Flavor {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        let default_quality = 0;
        match self {
            Self::Sys => encoder.u32(self.number()),
            _ => encoder
                .u32(RPCSEC_GSS)
                .opaque(KERBEROS_MECHANISM)
                .u32(default_quality)
                .u32(self.service()),
        };
    }
}

/// What a call is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Data,
    Init,
    ContinueInit,
    Destroy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GssCredential<'a> {
    pub control: Control,
    /// This and the service mean nothing while a context is being made (§5.2.2).
    pub sequence: u32,
    pub service: u32,
    pub handle: &'a [u8],
}

impl Encode for GssCredential<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.u32(VERSION).u32(self.control as u32).u32(self.sequence).u32(self.service);
        encoder.opaque(self.handle);
    }
}

impl<'a> Decode<'a> for GssCredential<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        let control = match (decoder.u32()?, decoder.u32()?) {
            (VERSION, 0) => Control::Data,
            (VERSION, 1) => Control::Init,
            (VERSION, 2) => Control::ContinueInit,
            (VERSION, 3) => Control::Destroy,
            _ => return Err(xdr::Error::BadValue),
        };
        Ok(Self {
            control,
            sequence: decoder.u32()?,
            service: decoder.u32()?,
            handle: decoder.get()?,
        })
    }
}

/// The result of a call that makes a context (§5.2.3.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InitResult<'a> {
    pub handle: &'a [u8],
    /// 0 if the context is complete.
    pub major_status: u32,
    pub minor_status: u32,
    pub window: u32,
    pub token: &'a [u8],
}

impl Encode for InitResult<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        encoder.opaque(self.handle).u32(self.major_status).u32(self.minor_status);
        encoder.u32(self.window).opaque(self.token);
    }
}

impl<'a> Decode<'a> for InitResult<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> xdr::Result<Self> {
        let (handle, major_status, minor_status) = (decoder.get()?, decoder.u32()?, decoder.u32()?);
        Ok(Self {
            handle,
            major_status,
            minor_status,
            window: decoder.u32()?,
            token: decoder.get()?,
        })
    }
}

/// The sequence numbers that one context has seen (§5.3.3.1).
pub struct Window {
    highest: u32,
    seen: [u64; Self::SIZE as usize / 64],
}

impl Default for Window {
    fn default() -> Self {
        Self { highest: 0, seen: [0; _] }
    }
}

impl Window {
    /// Well above the calls that one client has in flight, on all its connections.
    pub const SIZE: u32 = 4096;

    /// False if `sequence` has come before, or is too old to tell.
    pub fn admit(&mut self, sequence: u32) -> bool {
        let bit = |number: u32| ((number % Self::SIZE / 64) as usize, 1 << (number % 64));
        for passed in (self.highest..sequence).take(Self::SIZE as usize) {
            let (word, mask) = bit(passed + 1);
            self.seen[word] &= !mask;
        }
        self.highest = self.highest.max(sequence);
        let (word, mask) = bit(sequence);
        let is_new = self.highest - sequence < Self::SIZE && self.seen[word] & mask == 0;
        self.seen[word] |= if is_new { mask } else { 0 };
        is_new
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_number_is_admitted_once_and_only_within_the_window(
            steps in prop::collection::vec(prop_oneof![-3..4, -4098..-4093, 4094..4099, -9000..9000], 1..200),
        ) {
            let (mut window, mut seen, mut highest) = (Window::default(), HashSet::new(), 0_u32);
            for step in steps {
                let sequence = highest.saturating_add_signed(step);
                highest = highest.max(sequence);
                let is_due = highest - sequence < Window::SIZE && seen.insert(sequence);
                prop_assert_eq!(window.admit(sequence), is_due);
            }
        }
    }
}
