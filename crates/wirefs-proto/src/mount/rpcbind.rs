//! The portmapper (version 2) and rpcbind (versions 3 and 4) of RFC 1833.

use std::net::SocketAddr;

pub const PROGRAM: u32 = 100_000;
pub const PORT: u16 = 111;
/// The version whose procedures take a [`Mapping`].
pub const PORTMAP_VERSION: u32 = 2;
/// The first version whose procedures take a [`Binding`]. Version 4 shares them.
pub const VERSION: u32 = 3;
/// [`Mapping::protocol`] for TCP.
pub const TCP: u32 = 6;

crate::xdr_enum! {
    /// The procedures that have the same number in every version.
    pub enum Procedure {
        Null = 0,
        /// Returns a `bool`: false if an entry exists.
        Set = 1,
        /// Returns a `bool`.
        Unset = 2,
        /// GETPORT returns a `u32`, zero for none. GETADDR returns a universal address, empty for
        /// none.
        Get = 3,
    }
}

crate::xdr_struct! {
    pub struct Mapping {
        pub program: u32,
        pub version: u32,
        pub protocol: u32,
        pub port: u32,
    }

    /// `rpcb`.
    pub struct Binding<'a> {
        pub program: u32,
        pub version: u32,
        pub netid: &'a [u8],
        /// A universal address.
        pub address: &'a [u8],
        pub owner: &'a [u8],
    }
}

/// The network id of TCP to `address` (RFC 5665 §5.1).
pub fn tcp_netid(address: SocketAddr) -> &'static [u8] {
    if address.is_ipv4() { b"tcp" } else { b"tcp6" }
}

pub fn udp_netid(address: SocketAddr) -> &'static [u8] {
    if address.is_ipv4() { b"udp" } else { b"udp6" }
}

/// The address, then the port's two bytes (RFC 5665 §5.2.3).
pub fn universal_address(address: SocketAddr) -> String {
    let [high, low] = address.port().to_be_bytes();
    format!("{}.{high}.{low}", address.ip())
}

/// The port of a universal address.
pub fn universal_port(address: &[u8]) -> Option<u16> {
    let mut bytes = str::from_utf8(address).ok()?.rsplit('.').map(|part| part.parse().ok());
    Some(u16::from_le_bytes([bytes.next()??, bytes.next()??]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn universal_addresses_end_in_the_port() {
        for (socket, universal) in [("0.0.0.0:2049", "0.0.0.0.8.1"), ("[::1]:20048", "::1.78.80")] {
            let socket: SocketAddr = socket.parse().unwrap();
            assert_eq!(universal_address(socket), universal);
            assert_eq!(universal_port(universal.as_bytes()), Some(socket.port()));
        }
        assert_eq!(universal_port(b""), None);
        assert_eq!(universal_port(b"::.8.256"), None);
    }
}
