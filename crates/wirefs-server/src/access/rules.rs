//! Which entry of an export a client gets, and who its users become.

use std::net::IpAddr;

use wirefs_store::Identity;

use super::caller::{Claim, Denied, Protection};
use super::directory::Inquiry;
use crate::config::{Client, ClientKind, Entries, Entry, Options, Rights};

pub(super) enum Admission<'a> {
    Admitted(&'a Entry),
    /// The client's entry asks for something that wirefs cannot enforce.
    Unenforceable(&'a Entry),
    /// The name service cannot say whether this entry is the client's.
    Undecided(&'a Entry),
    NoEntry,
}

/// Picks among `entries`, which are in order of precedence.
pub(super) fn admit<'a>(
    entries: &'a Entries,
    address: IpAddr,
    inquiry: &mut Inquiry<'_>,
) -> Result<Admission<'a>, Denied> {
    let mut undecided: Vec<&Entry> = Vec::new();
    for entry in entries.candidates(address) {
        match matches(&entry.client, address, inquiry)? {
            Some(false) => {}
            None => undecided.push(entry),
            Some(true) if entry.options.refusal().is_some() => {
                return Ok(Admission::Unenforceable(entry));
            }
            // A name service that is down must not move a client to a more generous entry.
            Some(true) => {
                let is_within = |other: &Options| {
                    entry.options.is_within(other) && entry.options.crossmnt <= other.crossmnt
                };
                let stricter = undecided.iter().find(|it| !is_within(&it.options));
                return Ok(
                    stricter.map_or(Admission::Admitted(entry), |it| Admission::Undecided(it))
                );
            }
        }
    }
    Ok(undecided.first().map_or(Admission::NoEntry, |entry| Admission::Undecided(entry)))
}

fn matches(
    client: &Client,
    address: IpAddr,
    inquiry: &mut Inquiry<'_>,
) -> Result<Option<bool>, Denied> {
    Ok(match &client.0 {
        ClientKind::Address(one) => Some(*one == address),
        ClientKind::Network(network) => Some(network.contains(&address)),
        ClientKind::Anyone => Some(true),
        ClientKind::Host(host) => inquiry.host_has(host, address)?,
        ClientKind::Netgroup(group) => inquiry.netgroup_has(group, address)?,
        ClientKind::Wildcard(pattern) => {
            inquiry.name(address)?.map(|name| name.is_some_and(|name| pattern.matches(&name)))
        }
    })
}

/// `None` if the entry asks for more than `call` has.
pub(super) fn rights(options: &Options, call: Protection) -> Option<Rights> {
    let security = &options.security;
    let own = security.rights_of(call.flavor).filter(|_| security.allows(call.transport));
    own.or(call.is_waived.then(|| security.usual_rights()))
}

/// Squashes as the kernel server does: `root_squash` covers group 0 too, wherever it appears.
pub(super) fn squash(claim: Option<Claim<'_>>, options: &Options, rights: Rights) -> Identity {
    let Some(claim) = claim.filter(|_| !rights.all_squash) else {
        return Identity::new(options.anonuid, options.anongid, &[]);
    };
    let map = |id: u32, anonymous: u32| {
        if id == u32::MAX || (id == 0 && rights.root_squash) { anonymous } else { id }
    };
    let groups: Vec<u32> = claim.groups.iter().map(|&id| map(id, options.anongid)).collect();
    Identity::new(map(claim.uid, options.anonuid), map(claim.gid, options.anongid), &groups)
}
