//! RDMA ports and network interfaces, as the kernel's sysfs-class-infiniband, sysfs-class-net and
//! sysfs-bus-pci pages lay them out.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use super::{System, names, number, text};
use crate::report::{Pcie, Port};

const RDMA_ERRORS: [&str; 19] = [
    "counters/symbol_error",
    "counters/link_error_recovery",
    "counters/link_downed",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "hw_counters/out_of_buffer",
    "hw_counters/out_of_sequence",
    "hw_counters/packet_seq_err",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/retry_exceeded_err",
    // bnxt_re
    "hw_counters/to_retransmits",
    "hw_counters/seq_err_naks_rcvd",
    "hw_counters/oos_drop_count",
    "hw_counters/max_retry_exceeded",
    "hw_counters/rnr_naks_rcvd",
    // irdma
    "hw_counters/RetransSegs",
];
const RDMA_PAUSES: [&str; 9] = [
    "counters/port_xmit_wait",
    "hw_counters/np_cnp_sent",
    "hw_counters/np_ecn_marked_roce_packets",
    "hw_counters/rp_cnp_handled",
    // bnxt_re
    "hw_counters/tx_cnp_pkts",
    "hw_counters/rx_cnp_pkts",
    // irdma
    "hw_counters/cnpSent",
    "hw_counters/cnpHandled",
    "hw_counters/RxECNMrkd",
];
/// Each driver has its own names for pause frames, which have one of these words.
const PAUSE_WORDS: [&str; 3] = ["pause", "pfc", "xoff"];
const INTERFACE_ERRORS: [&str; 5] = [
    "statistics/rx_errors",
    "statistics/tx_errors",
    "statistics/rx_crc_errors",
    "statistics/rx_missed_errors",
    "statistics/rx_fifo_errors",
];
/// A VLAN on a bridge on a bond is three deep.
const STACKING_LIMIT: usize = 4;

impl System {
    /// Every RDMA port, and every other interface that is hardware or is `used`.
    pub(super) fn ports(&self, used: Option<&str>) -> Vec<Port> {
        let mut ports = Vec::new();
        let devices = self.0.join("sys/class/infiniband");
        for device in names(&devices) {
            let numbers = names(devices.join(&device).join("ports"));
            ports.extend(numbers.iter().map(|number| self.rdma_port(&device, number)));
        }
        let interfaces = self.0.join("sys/class/net");
        for name in names(&interfaces) {
            let is_listed = ports.iter().any(|port| port.interface.as_ref() == Some(&name));
            let is_hardware = interfaces.join(&name).join("device").exists();
            if !is_listed && (is_hardware || used == Some(&name)) {
                ports.push(self.interface(&name));
            }
        }
        if let Some(used) = used {
            let carriers = self.beneath(used, STACKING_LIMIT);
            for port in &mut ports {
                port.in_use = Some(port.interface.as_ref().is_some_and(|i| carriers.contains(i)));
            }
        }
        ports
    }

    /// `interface`, and those that it is stacked on.
    fn beneath(&self, interface: &str, levels: usize) -> Vec<String> {
        let entries = names(self.0.join("sys/class/net").join(interface));
        let lower = entries.iter().filter_map(|entry| entry.strip_prefix("lower_"));
        let lower = lower.filter(|name| levels > 0 && !self.is_standby(name));
        lower.flat_map(|name| self.beneath(name, levels - 1)).chain([interface.into()]).collect()
    }

    /// Such a member of a bond carries nothing until another fails.
    fn is_standby(&self, interface: &str) -> bool {
        let state = self.0.join("sys/class/net").join(interface).join("bonding_slave/state");
        text(state).as_deref() == Some("backup")
    }

    /// Sysfs has none of these counters, so they come from ethtool where it is installed.
    fn pause_frames(&self, interface: &str) -> BTreeMap<String, u64> {
        let ethtool =
            Command::new(self.0.join("usr/sbin/ethtool")).args(["-S", interface]).output();
        let listing = ethtool.map(|output| output.stdout).unwrap_or_default();
        let counter = |line: &str| {
            let (name, value) = line.trim().split_once(": ")?;
            let is_pause = PAUSE_WORDS.iter().any(|word| name.contains(word));
            Some((name.to_owned(), value.parse().ok().filter(|value| is_pause && *value > 0)?))
        };
        String::from_utf8_lossy(&listing).lines().filter_map(counter).collect()
    }

    fn interface(&self, name: &str) -> Port {
        let folder = self.0.join("sys/class/net").join(name);
        let is_hardware = folder.join("device").exists();
        // The speed is -1 when the driver does not know it.
        let megabits = number::<f64>(folder.join("speed")).filter(|s| *s > 0.0 && is_hardware);
        Port {
            name: name.into(),
            interface: Some(name.into()),
            up: matches!(text(folder.join("operstate")).as_deref(), Some("up" | "unknown")),
            bytes_per_second: megabits.map(|megabits| megabits * 1e6 / 8.0),
            mtu: number(folder.join("mtu")),
            errors: counters(&folder, &INTERFACE_ERRORS),
            ..self.card(&folder.join("device"))
        }
    }

    fn rdma_port(&self, device: &str, port: &str) -> Port {
        let card = self.0.join("sys/class/infiniband").join(device);
        let folder = card.join("ports").join(port);
        let link_layer = text(folder.join("link_layer")).unwrap_or_default();
        let interface = text(folder.join("gid_attrs/ndevs/0"))
            .or_else(|| text(card.join("parent")))
            .or_else(|| self.interface_of(&card, port));
        let beside = interface.as_deref().map(|name| self.interface(name)).unwrap_or_default();
        // On Ethernet, `rate` is the nearest InfiniBand rate, and soft-RoCE makes one up.
        let bytes_per_second = match link_layer.as_str() {
            "Ethernet" => beside.bytes_per_second,
            _ => text(folder.join("rate")).and_then(|rate| data_rate(&rate)),
        };
        let tos = format!("sys/kernel/config/rdma_cm/{device}/ports/{port}/default_roce_tos");
        let mut errors = counters(&folder, &RDMA_ERRORS);
        errors.extend(beside.errors);
        let mut pauses = counters(&folder, &RDMA_PAUSES);
        let ethernet = interface.as_deref().filter(|_| link_layer == "Ethernet");
        pauses.extend(ethernet.map(|name| self.pause_frames(name)).unwrap_or_default());
        Port {
            name: format!("{device}/{port}"),
            rdma: Some(link_layer),
            interface,
            up: text(folder.join("state")).is_some_and(|state| state.ends_with(" ACTIVE")),
            bytes_per_second,
            mtu: beside.mtu,
            firmware: text(card.join("fw_ver")).filter(|version| !version.is_empty()),
            traffic_class: number(self.0.join(tos)),
            errors,
            pauses,
            ..self.card(&card.join("device"))
        }
    }

    /// The IPoIB interface of a port. `dev_port` counts from 0, and ports from 1.
    fn interface_of(&self, card: &Path, port: &str) -> Option<String> {
        let index = port.parse::<u64>().ok()?.checked_sub(1)?;
        names(card.join("device/net")).into_iter().find(|name| {
            number(self.0.join("sys/class/net").join(name).join("dev_port")).unwrap_or(0) == index
        })
    }

    /// What the PCI device at `folder` says of itself.
    fn card(&self, folder: &Path) -> Port {
        let link = |kind: &str| {
            let gigatransfers = number(folder.join(format!("{kind}_link_speed")))?;
            let lanes = number(folder.join(format!("{kind}_link_width"))).filter(|n| *n > 0)?;
            Some(Pcie { gigatransfers, lanes })
        };
        let driver = final_name(&folder.join("driver")).map(|driver| {
            let version = text(self.0.join("sys/module").join(&driver).join("version"));
            version.map_or(driver.clone(), |version| format!("{driver} {version}"))
        });
        let allowed = self.field("proc/self/status", "Cpus_allowed_list");
        let near = text(folder.join("local_cpulist")).zip(allowed).map(|(local, allowed)| {
            ranges(&local).any(|a| ranges(&allowed).any(|b| a.0 <= b.1 && b.0 <= a.1))
        });
        Port {
            pci_address: final_name(folder).filter(|name| name.contains(':')),
            pcie: link("current"),
            pcie_capable: link("max"),
            numa_node: number(folder.join("numa_node")),
            near,
            driver,
            ..Port::default()
        }
    }
}

/// Bytes a second from `40 Gb/sec (4X QDR)`. Up to QDR the kernel gives the signalling rate, of
/// which 8b/10b coding takes a fifth; FDR's 64b/66b takes a little.
fn data_rate(rate: &str) -> Option<f64> {
    let gigabits: f64 = rate.split_whitespace().next()?.parse().ok()?;
    let coding = match rate.trim_end_matches(')').rsplit(' ').next()? {
        "SDR" | "DDR" | "QDR" => 0.8,
        // Older kernels give SDR no name, so the width comes last.
        width if width.ends_with('X') => 0.8,
        "FDR" => 14.0625 / 14.0 * 64.0 / 66.0,
        _ => 1.0,
    };
    Some((gigabits * 1e9 * coding / 8.0).round())
}

fn counters(folder: &Path, paths: &[&str]) -> BTreeMap<String, u64> {
    let read = |path: &&str| {
        let value = number(folder.join(path)).filter(|value| *value > 0)?;
        Some((path.rsplit('/').next()?.into(), value))
    };
    paths.iter().filter_map(read).collect()
}

/// The last name of where `link` leads.
fn final_name(link: &Path) -> Option<String> {
    Some(link.canonicalize().ok()?.file_name()?.to_str()?.into())
}

/// The first and last core of each part of a list such as `0-3,8`.
fn ranges(list: &str) -> impl Iterator<Item = (u32, u32)> {
    list.split(',').filter_map(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some((first.parse().ok()?, last.parse().ok()?))
    })
}
