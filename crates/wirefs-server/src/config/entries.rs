//! The entries of one path, indexed so that ten thousand clients cost no more per call than ten.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::ops::Deref;

use ipnet::IpNet;

use super::client::{Client, ClientKind};
use super::exports_file::Entry;

#[derive(Clone, Debug, Default)]
pub(crate) struct Entries {
    all: Vec<Entry>,
    by_client: HashMap<Client, usize>,
    prefix_lengths: BTreeSet<u8>,
    /// Those that only the name service can match.
    by_name: Vec<usize>,
}

impl Deref for Entries {
    type Target = [Entry];

    fn deref(&self) -> &[Entry] {
        &self.all
    }
}

impl Entries {
    /// Its client must be new.
    pub(super) fn push(&mut self, entry: Entry) {
        match &entry.client.0 {
            ClientKind::Network(network) => _ = self.prefix_lengths.insert(network.prefix_len()),
            ClientKind::Address(_) | ClientKind::Anyone => {}
            _ => self.by_name.push(self.all.len()),
        }
        self.by_client.insert(entry.client.clone(), self.all.len());
        self.all.push(entry);
    }

    /// Puts them in order of precedence, after `revise` has seen each.
    pub(super) fn finish(&mut self, revise: impl FnMut(&mut Entry)) {
        let mut all = std::mem::take(self).all;
        all.iter_mut().for_each(revise);
        all.sort_by_key(|entry| entry.client.rank());
        all.into_iter().for_each(|entry| self.push(entry));
    }

    pub(super) fn of(&self, client: &Client) -> Option<&Entry> {
        self.by_client.get(client).map(|&index| &self.all[index])
    }

    /// In order, those that take in every host that is `client`, as far as is known without a look-up.
    pub(super) fn covering(&self, client: &Client) -> impl Iterator<Item = &Entry> + use<'_> {
        self.in_order(self.positions_covering(client))
    }

    /// In order, those that `address` may match.
    pub(crate) fn candidates(&self, address: IpAddr) -> impl Iterator<Item = &Entry> {
        let mut positions = self.positions_covering(&Client(ClientKind::Address(address)));
        positions.extend(&self.by_name);
        self.in_order(positions)
    }

    fn in_order(&self, mut positions: Vec<usize>) -> impl Iterator<Item = &Entry> {
        positions.sort_unstable();
        positions.dedup();
        positions.into_iter().map(|index| &self.all[index])
    }

    fn positions_covering(&self, client: &Client) -> Vec<usize> {
        let inner = match client.0 {
            ClientKind::Address(address) => Some(IpNet::from(address)),
            ClientKind::Network(network) => Some(network),
            _ => None,
        };
        let networks = inner.into_iter().flat_map(|inner| {
            let wider = self.prefix_lengths.range(..=inner.prefix_len());
            wider.filter_map(move |&length| IpNet::new(inner.addr(), length).ok())
        });
        let networks = networks.map(|network| Client(ClientKind::Network(network.trunc())));
        let clients = networks.chain([client.clone(), Client::ANYONE]);
        clients.filter_map(|client| self.by_client.get(&client).copied()).collect()
    }
}
