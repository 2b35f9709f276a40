//! What the hosts' own settings and counters say of their ports, drivers and limits.

use super::commands::{quote, set_module_option};
use crate::report::{Finding, Host, Port, Report, Severity};
use crate::units::{MIB, count, rate, size};

/// Below this, RDMA programs run with smaller pools than they would like.
const AMPLE_MEMLOCK_BYTES: u64 = 512 * MIB;
/// From this rate on, standard Ethernet frames cost real CPU time: 25 Gb/s.
const JUMBO_WORTHY_BYTES_PER_SECOND: f64 = 25e9 / 8.0;
const JUMBO_MTU: u64 = 9000;
const OMNI_PATH_CONNECTIONS: u64 = 4;
const AMPLE_PEER_CREDITS: u64 = 32;
const AMPLE_RECEIVE_QUEUES: u64 = 4;

type PortRule = fn(&str, &Port) -> Option<Finding>;

pub fn findings(report: &Report) -> Vec<Finding> {
    let port_rules: [PortRule; 7] =
        [link_down, narrow_pcie, link_errors, congestion, small_mtu, far_numa, roce_traffic_class];
    let mut findings = Vec::new();
    for host in &report.hosts {
        for port in host.ports_that_matter() {
            let name = format!("{} on {}", port.name, host.name);
            findings.extend(port_rules.iter().filter_map(|rule| rule(&name, port)));
        }
        let host_rules = [low_memlock, lnet_connections, lnet_credits, hfi1_receive_queues];
        findings.extend(host_rules.iter().filter_map(|rule| rule(host)));
    }
    findings.extend([mtu_mismatch(report), retransmissions(report)].into_iter().flatten());
    findings
}

fn link_down(name: &str, port: &Port) -> Option<Finding> {
    // A spare port is often left without a cable.
    let severity = if port.in_use == Some(true) { Severity::Fault } else { Severity::Note };
    (!port.up && (port.rdma.is_some() || severity == Severity::Fault)).then(|| {
        let show = match port.rdma {
            Some(_) => format!("rdma link show {}", quote(&port.name)),
            None => format!("ethtool {}", quote(&port.name)),
        };
        Finding::new("link-down", severity, format!("{name} is not active."))
            .because(["sysfs gives its state as other than up.".into()])
            .fixed_by(
                "Check its cable, its switch port and, on InfiniBand, the subnet manager:",
                vec![show],
            )
    })
}

fn narrow_pcie(name: &str, port: &Port) -> Option<Finding> {
    let (slot, wanted) = (port.pcie?, port.bytes_per_second.filter(|_| port.up)?);
    let capable = port.pcie_capable.unwrap_or(slot);
    let gain = wanted.min(capable.bytes_per_second()) / slot.bytes_per_second();
    (gain > 1.05).then(|| {
        let (slot_rate, port_rate) = (rate(slot.bytes_per_second()), rate(wanted));
        let show =
            port.pci_address.iter().map(|address| format!("lspci -vv -s {}", quote(address)));
        Finding::new(
            "narrow-pcie",
            Severity::Fault,
            format!("The slot of {name} is slower than its port."),
        )
        .because([
            format!("The slot runs at {slot}, or {slot_rate}; the port runs at {port_rate}."),
            format!("The card can do {capable}."),
        ])
        .gaining(gain)
        .fixed_by(
            "Move the card to a slot that matches it, or seat it again. See LnkSta in:",
            show.collect(),
        )
    })
}

fn list(counters: &std::collections::BTreeMap<String, u64>, port: &Port) -> Option<String> {
    let counts: Vec<_> = counters.iter().map(|(name, value)| format!("{name} {value}")).collect();
    let when = if port.in_use.is_some() { "During the run" } else { "Since they were last reset" };
    (!counts.is_empty()).then(|| format!("{when}: {}.", counts.join(", ")))
}

fn statistics(port: &Port) -> Vec<String> {
    let rdma =
        port.rdma.as_ref().map(|_| format!("rdma statistic show link {}", quote(&port.name)));
    let ethernet = port.interface.as_ref().map(|name| format!("ethtool -S {}", quote(name)));
    rdma.into_iter().chain(ethernet).collect()
}

fn link_errors(name: &str, port: &Port) -> Option<Finding> {
    let severity = if port.in_use.is_some() { Severity::Fault } else { Severity::Note };
    let remedy = "Damaged packets mean a bad cable or transceiver; lost ones, a full queue on the way. Watch:";
    let finding = Finding::new("link-errors", severity, format!("{name} has counted errors."));
    Some(finding.because([list(&port.errors, port)?]).fixed_by(remedy, statistics(port)))
}

fn congestion(name: &str, port: &Port) -> Option<Finding> {
    let remedy = "A full link does this too. If the wire rung is low, look for a slower hop or other traffic:";
    let finding = Finding::new(
        "link-congestion",
        Severity::Note,
        format!("{name} had to wait for the fabric."),
    );
    Some(finding.because([list(&port.pauses, port)?]).fixed_by(remedy, statistics(port)))
}

fn small_mtu(name: &str, port: &Port) -> Option<Finding> {
    let (mtu, interface) = (port.mtu?, port.interface.as_ref()?);
    let is_ethernet = port.rdma.as_deref().is_none_or(|layer| layer == "Ethernet");
    (is_ethernet && mtu <= 1500 && port.ceiling()? >= JUMBO_WORTHY_BYTES_PER_SECOND).then(|| {
        Finding::new("small-mtu", Severity::Advice, format!("{name} sends small frames."))
            .because([format!("Its MTU is {mtu}, which also holds RoCE to packets of 1024 bytes.")])
            .fixed_by(
                "If every host and switch on its network takes jumbo frames:",
                vec![format!("ip link set {} mtu {JUMBO_MTU}", quote(interface))],
            )
    })
}

fn far_numa(name: &str, port: &Port) -> Option<Finding> {
    let node = port.numa_node.filter(|_| port.up && port.near == Some(false))?;
    let title = format!("wirefs may run only on cores that are far from {name}.");
    Some(
        Finding::new("far-numa", Severity::Advice, title)
            .because([format!("The card is on NUMA node {node}, and no allowed core is.")])
            .fixed_by(
                "Start programs that use it on that node:",
                vec![format!("numactl --cpunodebind={node} --preferred={node} \"$SHELL\"")],
            ),
    )
}

fn roce_traffic_class(name: &str, port: &Port) -> Option<Finding> {
    let (device, number) = port.name.split_once('/')?;
    let is_roce_card = port.rdma.as_deref() == Some("Ethernet") && port.pcie.is_some();
    let is_troubled = !port.errors.is_empty() || !port.pauses.is_empty();
    (is_roce_card && is_troubled && port.traffic_class.unwrap_or(0) == 0).then(|| {
        let folder = format!("/sys/kernel/config/rdma_cm/{device}");
        let file = quote(&format!("{folder}/ports/{number}/default_roce_tos"));
        // The setting outlives the folder that shows it.
        if port.traffic_class.is_none() {
            let title = format!("The traffic class of RoCE on {name} cannot be seen.");
            return Finding::new("roce-traffic-class", Severity::Note, title)
                .because(["It loses or delays packets, and its folder in configfs is absent.".into()])
                .fixed_by(
                    "Show the class, and run the doctor again:",
                    vec![format!("mkdir -p {}", quote(&folder)), format!("cat {file}")],
                );
        }
        Finding::new("roce-traffic-class", Severity::Advice, format!("RoCE on {name} has no traffic class."))
            .because(["It loses or delays packets, and default_roce_tos is 0.".into()])
            .fixed_by(
                "Set the class of the fabric's lossless queue, which is often 106 (DSCP 26 with ECN), and mount again:",
                vec![format!("mkdir -p {}", quote(&folder)), format!("echo 106 > {file}")],
            )
    })
}

fn low_memlock(host: &Host) -> Option<Finding> {
    let bytes = host.number("memlock").filter(|bytes| *bytes < AMPLE_MEMLOCK_BYTES)?;
    host.ports_that_matter().find(|port| port.rdma.is_some() && port.up)?;
    let title = format!("RDMA programs on {} can pin only {}.", host.name, size(bytes));
    Some(
        Finding::new("low-memlock", Severity::Advice, title)
            .because(["The limit slows the doctor's own RDMA rungs, and no kernel mount.".into()])
            .fixed_by(
                "Lift it, and log in again:",
                vec!["echo '* - memlock unlimited' > /etc/security/limits.d/rdma.conf".into()],
            ),
    )
}

fn has_omni_path(host: &Host) -> bool {
    // udev renames `hfi1_0` to `opa…`, and an older report may lack the driver.
    let mut names = host.ports.iter().flat_map(|port| port.driver.iter().chain([&port.name]));
    names.any(|name| name.starts_with("hfi1"))
}

fn lnet_connections(host: &Host) -> Option<Finding> {
    let connections = host.number("ko2iblnd.conns_per_peer")?;
    (has_omni_path(host) && connections < OMNI_PATH_CONNECTIONS).then(|| {
        let title = format!(
            "LNet on {} makes {} to each peer.",
            host.name,
            count(connections, "connection")
        );
        Finding::new("lnet-few-connections", Severity::Advice, title)
            .because([
                "Omni-Path moves verbs data with the CPU, and one queue pair does not fill it."
                    .into(),
            ])
            .fixed_by(
                "On clients and servers, set this and reload LNet:",
                vec![set_module_option("ko2iblnd", "conns_per_peer", OMNI_PATH_CONNECTIONS)],
            )
    })
}

fn lnet_credits(host: &Host) -> Option<Finding> {
    let credits = host.number("ko2iblnd.peer_credits").filter(|n| *n < AMPLE_PEER_CREDITS)?;
    let title =
        format!("LNet on {} sends a peer only {} at once.", host.name, count(credits, "message"));
    Some(
        Finding::new("lnet-few-credits", Severity::Advice, title)
            .because([format!("ko2iblnd's peer_credits is {credits}; `lnetctl net show -v` gives what is in force.")])
            .fixed_by("On clients and servers alike, set this and reload LNet:", vec![set_module_option("ko2iblnd", "peer_credits", AMPLE_PEER_CREDITS)]),
    )
}

fn hfi1_receive_queues(host: &Host) -> Option<Finding> {
    // One number for each virtual lane. With none, the driver makes two queues.
    let lanes = host.settings.get("hfi1.krcvqs")?.split(',').filter_map(|n| n.parse::<u16>().ok());
    let queues = Some(lanes.map(u64::from).sum()).filter(|sum| *sum > 0).unwrap_or(2);
    (queues < AMPLE_RECEIVE_QUEUES).then(|| {
        let title = format!("hfi1 on {} receives on only {}.", host.name, count(queues, "queue"));
        Finding::new("hfi1-few-queues", Severity::Advice, title)
            .because(["Each queue is served by one core, and krcvqs sets their number.".into()])
            .fixed_by(
                "Set this, rebuild the initramfs and restart:",
                vec![set_module_option("hfi1", "krcvqs", AMPLE_RECEIVE_QUEUES)],
            )
    })
}

fn mtu_mismatch(report: &Report) -> Option<Finding> {
    let mtu = |host: &Host| host.ports.iter().find(|port| port.in_use == Some(true))?.mtu;
    let (client, server) = (mtu(report.client()?)?, mtu(report.server()?)?);
    (client != server).then(|| {
        Finding::new("mtu-mismatch", Severity::Note, "The two ends have different MTUs.")
            .because([format!("The client's is {client} and the server's {server}.")])
            .fixed_by("Unless a router lies between them, give both the same.", Vec::new())
    })
}

fn retransmissions(report: &Report) -> Option<Finding> {
    let calls = report.counters.retransmissions.filter(|calls| *calls > 0)?;
    Some(
        Finding::new("retransmissions", Severity::Fault, "The mount had to send calls again.")
            .because([format!(
                "mountstats counted {} during the run.",
                count(calls, "retransmission")
            )])
            .fixed_by(
                "Connections are breaking or timing out. Both ends log why:",
                vec!["dmesg | grep -iE 'nfs|rpc'".into()],
            ),
    )
}
