//! The command that a client pastes to mount an export.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use super::Running;
use crate::access::Exported;
use crate::config::ClientKind;

/// The most connections that the Linux client makes for one mount.
const NCONNECT: usize = 16;

pub(super) fn for_each_export(running: &Running) -> Vec<String> {
    let table = running.service.access.current();
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let mut own: Vec<IpAddr> = running.config.listen.clone();
    if own.iter().all(IpAddr::is_unspecified) {
        own = interfaces.iter().filter(|it| !it.is_link_local()).map(|it| it.ip()).collect();
    }
    let is_root = |exported: &&Exported| exported.served().any(|entry| entry.options.is_root());
    let root = table.exports().iter().find(is_root).map(|root| root.path.as_path());
    let command = |exported: &Exported| {
        let address = address_for(exported, &own, &interfaces);
        // Under an `fsid=0` export, NFSv4 sees paths from there, and nothing outside it.
        let v4_path = exported.path.strip_prefix(root.unwrap_or(Path::new("/"))).ok();
        let versions = running.config.versions;
        let (version, path) = match v4_path.map(|path| Path::new("/").join(path)) {
            Some(path) if versions.v4_2 => ("4.2".to_owned(), path),
            Some(path) if versions.v4_1 => ("4.1".to_owned(), path),
            _ if versions.v3 => {
                let mount = format!("3,nolock,mountproto=tcp,mountport={}", running.port);
                (mount, exported.path.clone())
            }
            _ => return None,
        };
        let family = if address.is_ipv6() { "6" } else { "" };
        let transport = match running.rdma_port.filter(|_| !address.is_loopback()) {
            Some(port) => format!("proto=rdma{family},port={port}"),
            None => format!("proto=tcp{family},port={}", running.port),
        };
        let host = if address.is_ipv6() { format!("[{address}]") } else { address.to_string() };
        let source = format!("{host}:{}", path.to_str()?);
        let source = shlex::try_quote(&source).ok().filter(|it| !it.contains(char::is_control))?;
        Some(format!(
            "mount -t nfs -o vers={version},{transport},nconnect={NCONNECT} {source} /mnt"
        ))
    };
    table.exports().iter().filter_map(command).collect()
}

/// An address of this host on the clients' own network, or else any that others can reach.
fn address_for(exported: &Exported, own: &[IpAddr], interfaces: &[if_addrs::Interface]) -> IpAddr {
    let link_of = |address: IpAddr| {
        let interface = interfaces.iter().find(|interface| interface.ip() == address)?;
        let length = match &interface.addr {
            if_addrs::IfAddr::V4(v4) => v4.prefixlen,
            if_addrs::IfAddr::V6(v6) => v6.prefixlen,
        };
        ipnet::IpNet::new(address, length).ok()
    };
    let is_near = |&&address: &&IpAddr| {
        exported.served().any(|entry| match &entry.client.0 {
            ClientKind::Network(network) => network.contains(&address),
            ClientKind::Address(client) => link_of(address).is_some_and(|it| it.contains(client)),
            _ => false,
        })
    };
    let best = own
        .iter()
        .min_by_key(|address| (!is_near(address), address.is_loopback(), address.is_ipv6()));
    best.copied().unwrap_or(Ipv4Addr::LOCALHOST.into())
}
