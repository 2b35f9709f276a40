//! The ways in which exports(5) names clients.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

/// Whom an export admits: an address, a host name, a network, a wildcard, an `@netgroup` or `*`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Client(pub(crate) ClientKind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ClientKind {
    Address(IpAddr),
    Host(String),
    Network(IpNet),
    Wildcard(glob::Pattern),
    Netgroup(String),
    Anyone,
}

impl Client {
    pub(crate) const ANYONE: Self = Self(ClientKind::Anyone);

    pub(crate) fn loopback() -> [Self; 2] {
        let network = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8);
        let address = std::net::Ipv6Addr::LOCALHOST;
        [Self(ClientKind::Network(network.into())), Self(ClientKind::Address(address.into()))]
    }

    /// Among entries that match, the lowest rank wins, and then the first listed (exports(5)).
    pub(crate) fn rank(&self) -> u8 {
        match self.0 {
            ClientKind::Address(_) | ClientKind::Host(_) => 0,
            ClientKind::Network(_) => 1,
            ClientKind::Wildcard(_) => 2,
            ClientKind::Netgroup(_) => 3,
            ClientKind::Anyone => 4,
        }
    }

    /// What is wrong with a spelling that is valid but admits nobody.
    pub(super) fn trap(&self) -> Option<String> {
        let ClientKind::Wildcard(pattern) = &self.0 else { return None };
        let text = pattern.as_str();
        let numeric = text.contains('.') && !text.contains(char::is_alphabetic);
        numeric.then(|| {
            format!(
                "`{text}` is matched against host names, never addresses; \
                 write a network such as 192.0.2.0/24"
            )
        })
    }
}

impl FromStr for Client {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        let is_wild = |letter: char| "*?[]!^".contains(letter);
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.split(']').next());
        let kind = if text == "*" {
            ClientKind::Anyone
        } else if let Some(group) = text.strip_prefix('@').filter(|group| !group.is_empty()) {
            ClientKind::Netgroup(group.to_owned())
        } else if let Ok(address) = text.parse::<IpAddr>() {
            ClientKind::Address(address.to_canonical())
        } else if bracketed.is_some_and(|inside| inside.contains(':')) {
            return Err(format!("write the IPv6 address in {text:?} without brackets"));
        } else if let Some((address, mask)) = text.split_once('/') {
            ClientKind::Network(network(address, mask).ok_or_else(|| {
                format!("{text:?} is not a network such as 192.0.2.0/24 or 192.0.2.0/255.255.255.0")
            })?)
        } else if text.chars().all(|letter| letter.is_ascii_digit() || letter == '.') {
            return Err(format!("{text:?} is not an IP address such as 192.0.2.10"));
        } else if text.chars().all(is_name) {
            ClientKind::Host(text.to_ascii_lowercase())
        } else if text.chars().all(|letter| is_name(letter) || is_wild(letter)) {
            let pattern = glob::Pattern::new(&text.to_ascii_lowercase().replace("[^", "[!"));
            ClientKind::Wildcard(pattern.map_err(|_| format!("{text:?} is not a valid wildcard"))?)
        } else {
            return Err(format!(
                "{text:?} is not an address, a network, a host name, a wildcard or an @netgroup"
            ));
        };
        Ok(Self(kind))
    }
}

fn network(address: &str, mask: &str) -> Option<IpNet> {
    let address = address.parse().ok()?;
    let network = match mask.parse() {
        Ok(length) => IpNet::new(address, length),
        Err(_) => IpNet::with_netmask(address, mask.parse::<Ipv4Addr>().ok()?.into()),
    };
    Some(network.ok()?.trunc())
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            ClientKind::Address(address) => address.fmt(f),
            ClientKind::Host(name) => name.fmt(f),
            ClientKind::Network(network) => network.fmt(f),
            ClientKind::Wildcard(pattern) => pattern.fmt(f),
            ClientKind::Netgroup(group) => write!(f, "@{}", group.escape_debug()),
            ClientKind::Anyone => f.write_str("*"),
        }
    }
}
