//! Listening on an address, in one family or both.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use crate::{Endpoint, EventChannel, Result, Token};

/// Its requests come as events on the channel.
pub struct Listener {
    first: Endpoint,
    ipv4: Option<Endpoint>,
}

impl Listener {
    /// The unspecified IPv6 address takes IPv4 as well, by an endpoint of its own: on iWARP a
    /// listener has one family. Only iWARP heeds `traffic_class` here.
    pub fn bind(
        channel: &Arc<EventChannel>,
        address: SocketAddr,
        traffic_class: Option<u8>,
    ) -> Result<Self> {
        let listen = |address| {
            let mut endpoint = Endpoint::new(channel)?;
            if let Some(class) = traffic_class {
                endpoint.set_traffic_class(class)?;
            }
            endpoint.listen(address).map(|()| endpoint)
        };
        let first = listen(address)?;
        let ipv4 = (address.is_ipv6() && address.ip().is_unspecified())
            .then(|| listen((Ipv4Addr::UNSPECIFIED, first.local_address().port()).into()));
        Ok(Self { first, ipv4: ipv4.transpose()? })
    }

    pub fn local_address(&self) -> SocketAddr {
        self.first.local_address()
    }

    /// Whether an event with this token is about the listener itself.
    pub fn has(&self, token: Token) -> bool {
        [&self.first].into_iter().chain(&self.ipv4).any(|endpoint| endpoint.token() == token)
    }
}
