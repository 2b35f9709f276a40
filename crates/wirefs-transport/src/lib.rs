//! RPC over TCP and RDMA. A message is a small XDR head and a payload that stays where it is.
//!
//! A part of wirefs with no stable interface: programs use `wirefs-client`.

pub mod client;
pub mod gss;
pub mod rdma;
pub mod server;
pub mod tcp;
pub mod tls;
mod warnings;

pub use wirefs_sys::buffer::MAX_PAYLOAD_BYTES;

/// The largest RPC message in either direction: a payload and a page of headers.
pub const MAX_MESSAGE_BYTES: usize = MAX_PAYLOAD_BYTES + wirefs_sys::buffer::PAGE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Rdma,
}

impl Transport {
    /// The word that mount options and URLs use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        }
    }
}

/// What protects a connection (RFC 9289).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum TransportSecurity {
    #[default]
    None,
    Tls,
    /// The client has shown a certificate too.
    MutualTls,
}

impl TransportSecurity {
    pub const ALL: [Self; 3] = [Self::None, Self::Tls, Self::MutualTls];

    /// The word of `xprtsec=`.
    pub fn name(self) -> &'static str {
        ["none", "tls", "mtls"][self as usize]
    }
}
