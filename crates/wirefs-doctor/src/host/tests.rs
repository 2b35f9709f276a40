//! Hardware that the lab lacks, as sysfs and procfs trees.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::*;
use crate::report::{Report, Severity};
use crate::verdict::{commands, judge};

struct Tree(tempfile::TempDir);

impl Tree {
    fn new() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        tree.put(
            "proc",
            &[("sys/kernel/hostname", "node1"), ("self/status", "Cpus_allowed_list:\t0-63")],
        );
        tree
    }

    fn system(&self) -> System {
        System(self.0.path().into())
    }

    fn put(&self, folder: &str, files: &[(&str, &str)]) -> &Self {
        for (name, text) in files {
            let path = self.0.path().join(folder).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        self
    }

    fn link(&self, from: &str, to: &str) -> &Self {
        let (from, to) = (self.0.path().join(from), self.0.path().join(to));
        fs::create_dir_all(from.parent().unwrap()).unwrap();
        fs::create_dir_all(&to).unwrap();
        symlink(to, from).unwrap();
        self
    }

    /// A healthy card of one port in a PCIe 4 x16 slot, with its interface.
    fn card(&self, device: &str, interface: &str, link_layer: &str, rate: &str) -> &Self {
        let (rdma, net) =
            (format!("sys/class/infiniband/{device}"), format!("sys/class/net/{interface}"));
        let slot = [
            ("current_link_speed", "16.0 GT/s PCIe"),
            ("current_link_width", "16"),
            ("max_link_speed", "16.0 GT/s PCIe"),
            ("max_link_width", "16"),
            ("numa_node", "1"),
            ("local_cpulist", "32-63,96-127"),
        ];
        self.put(PCI, &slot).link(&format!("{PCI}/driver"), "sys/bus/pci/drivers/mlx5_core");
        self.link(&format!("{rdma}/device"), PCI).link(&format!("{net}/device"), PCI);
        self.link(&format!("{PCI}/net/{interface}"), &net).put(&rdma, &[("fw_ver", "20.39.1002")]);
        let port = [("state", "4: ACTIVE"), ("link_layer", link_layer), ("rate", rate)];
        self.put(&format!("{rdma}/ports/1"), &port);
        self.put(
            &net,
            &[("operstate", "up"), ("speed", "100000"), ("mtu", "9000"), ("dev_port", "0")],
        )
    }

    fn report(&self, interface: Option<&str>) -> Report {
        let mut report = Report::new();
        report.hosts.push(self.system().host_through(interface));
        judge(&mut report);
        report
    }
}

const PCI: &str = "sys/devices/pci0000:80/0000:81:00.0";
const HDR: &str = "200 Gb/sec (4X HDR)";

fn ids(report: &Report) -> Vec<&str> {
    report.findings.iter().map(|finding| finding.id.as_str()).collect()
}

#[test]
fn a_healthy_card_is_described_and_not_blamed() {
    let tree = Tree::new();
    tree.card("mlx5_0", "ib0", "InfiniBand", HDR)
        .put("sys/module/mlx5_core", &[("version", "24.10")]);
    let report = tree.report(Some("ib0"));
    let [port] = &report.hosts[0].ports[..] else { panic!("{:?}", report.hosts) };
    assert_eq!(
        (port.name.as_str(), port.in_use, port.ceiling()),
        ("mlx5_0/1", Some(true), Some(25e9))
    );
    assert_eq!(port.driver.as_deref(), Some("mlx5_core 24.10"));
    assert_eq!(port.firmware.as_deref(), Some("20.39.1002"));
    assert_eq!((port.numa_node, port.near, port.mtu), (Some(1), Some(true), Some(9000)));
    assert_eq!(ids(&report), [""; 0]);
}

#[test]
fn link_rates_are_of_data_after_line_coding() {
    for (rate, megabytes) in [
        ("10 Gb/sec (4X)", 1000),
        ("40 Gb/sec (4X QDR)", 4000),
        ("40 Gb/sec (4X FDR10)", 5000),
        ("56 Gb/sec (4X FDR)", 6818),
        ("100 Gb/sec (4X EDR)", 12500),
    ] {
        let tree = Tree::new();
        let report = tree.card("mlx4_0", "ib0", "InfiniBand", rate).report(None);
        assert_eq!((report.hosts[0].ports[0].ceiling().unwrap() / 1e6) as u32, megabytes, "{rate}");
    }
}

#[test]
fn a_narrow_slot_caps_the_link() {
    let tree = Tree::new();
    tree.card("mlx5_0", "ib0", "InfiniBand", HDR);
    tree.put(PCI, &[("current_link_speed", "8.0 GT/s PCIe"), ("current_link_width", "8")]);
    let report = tree.report(None);
    assert_eq!((report.hosts[0].ports[0].ceiling().unwrap() / 1e6) as u32, 7876);
    assert_eq!(ids(&report), ["narrow-pcie"]);
    assert_eq!(report.findings[0].gain, Some(3.17));
    assert_eq!(report.findings[0].commands, ["lspci -vv -s 0000:81:00.0"]);
}

#[test]
fn roce_under_a_vlan_is_found_and_checked() {
    let tree = Tree::new();
    tree.card("mlx5_0", "eth2", "Ethernet", "100 Gb/sec (4X EDR)");
    tree.link("sys/class/net/eth2.7/lower_eth2", "sys/class/net/eth2");
    tree.put("sys/class/net", &[("eth2/mtu", "1500"), ("eth2.7/operstate", "up")]);
    let counters = [("hw_counters/packet_seq_err", "12"), ("hw_counters/np_cnp_sent", "900")];
    tree.put("sys/class/infiniband/mlx5_0/ports/1", &counters);
    let unseen = tree.report(Some("eth2.7")).findings;
    assert!(unseen.iter().any(|it| it.title.contains("cannot be seen")), "{unseen:?}");
    assert!(!unseen.iter().any(|it| it.title.contains("has no traffic class")));

    tree.put("sys/kernel/config/rdma_cm/mlx5_0/ports/1", &[("default_roce_tos", "0")]);
    let expected = ["link-errors", "small-mtu", "roce-traffic-class", "link-congestion"];
    assert_eq!(ids(&tree.report(Some("eth2.7"))), expected);

    tree.put("sys/kernel/config/rdma_cm/mlx5_0/ports/1", &[("default_roce_tos", "106")]);
    assert!(!ids(&tree.report(Some("eth2.7"))).contains(&"roce-traffic-class"));
    assert_eq!(ids(&tree.report(Some("lo"))), [""; 0]);
}

#[test]
fn other_drivers_have_other_names_for_their_counters() {
    for (device, error, pause) in
        [("bnxt_re0", "to_retransmits", "rx_cnp_pkts"), ("irdma0", "RetransSegs", "cnpSent")]
    {
        let tree = Tree::new();
        tree.card(device, "eth2", "Ethernet", "100 Gb/sec (4X EDR)");
        let counters = format!("sys/class/infiniband/{device}/ports/1/hw_counters");
        tree.put(&counters, &[(error, "3"), (pause, "4")]);
        let port = &tree.report(None).hosts[0].ports[0];
        assert_eq!((port.errors.get(error), port.pauses.get(pause)), (Some(&3), Some(&4)));
    }
}

#[test]
fn pause_frames_come_from_ethtool() {
    let tree = Tree::new();
    tree.card("mlx5_0", "eth2", "Ethernet", "100 Gb/sec (4X EDR)");
    let listing = "NIC statistics:\n  rx_packets: 9\n  rx_prio3_pause: 7\n  tx_prio3_pause: 0";
    tree.put("usr/sbin", &[("script", &format!("#!/bin/sh\n[ $2 = eth2 ] && echo '{listing}'"))]);
    // A file that this process has written may be busy while another test forks.
    let [script, ethtool] = ["script", "ethtool"].map(|it| tree.0.path().join("usr/sbin").join(it));
    assert!(
        std::process::Command::new("install").args([script, ethtool]).status().unwrap().success()
    );
    assert_eq!(tree.report(None).hosts[0].ports[0].pauses, [("rx_prio3_pause".into(), 7)].into());
}

#[test]
fn the_standby_member_of_a_bond_is_not_in_use() {
    let tree = Tree::new();
    for (member, state) in [("eth0", "active"), ("eth1", "backup")] {
        let folder = format!("sys/class/net/{member}");
        tree.link(&format!("{folder}/device"), PCI).put(&folder, &[("bonding_slave/state", state)]);
        tree.link(&format!("sys/class/net/bond0/lower_{member}"), &folder);
    }
    let ports = tree.system().ports(Some("bond0"));
    let in_use = ports.iter().filter(|port| port.in_use == Some(true)).map(|port| &port.name);
    assert!(in_use.eq(["bond0", "eth0"]), "{ports:?}");
}

#[test]
fn only_errors_that_grow_under_load_count() {
    let tree = Tree::new();
    let counters = "sys/class/infiniband/mlx5_0/ports/1/counters";
    tree.card("mlx5_0", "ib0", "InfiniBand", HDR);
    tree.put(counters, &[("symbol_error", "5"), ("link_downed", "1")]);
    let mut before = tree.system().host_through(Some("ib0"));
    tree.put(counters, &[("symbol_error", "9")]);
    before.keep_growth(&tree.system().host_through(None));
    assert_eq!(before.ports[0].errors, [("symbol_error".into(), 4)].into());
}

#[test]
fn a_port_that_is_down_matters_only_if_it_is_used() {
    let tree = Tree::new();
    tree.card("mlx5_0", "ib0", "InfiniBand", HDR);
    tree.put("sys/class/infiniband/mlx5_0/ports/1", &[("state", "2: INIT")]);
    let graded = |interface| {
        tree.report(interface)
            .findings
            .iter()
            .map(|f| (f.id.clone(), f.severity))
            .collect::<Vec<_>>()
    };
    assert_eq!(graded(Some("ib0")), [("link-down".into(), Severity::Fault)]);
    assert_eq!(graded(None), [("link-down".into(), Severity::Note)]);
}

#[test]
fn omni_path_under_lustre_gets_its_module_options() {
    let tree = Tree::new();
    tree.card("opap129s0", "ib0", "InfiniBand", "100 Gb/sec (4X EDR)");
    fs::remove_file(tree.0.path().join(PCI).join("driver")).unwrap();
    tree.link(&format!("{PCI}/driver"), "sys/bus/pci/drivers/hfi1");
    let parameters = |connections, credits, queues| {
        let lnet = [("conns_per_peer", connections), ("peer_credits", credits)];
        tree.put("sys/module/ko2iblnd/parameters", &lnet);
        tree.put("sys/module/hfi1/parameters", &[("krcvqs", queues)]).report(None)
    };
    let report = parameters("1", "8", "");
    assert_eq!(ids(&report), ["lnet-few-connections", "lnet-few-credits", "hfi1-few-queues"]);
    assert!(report.findings[0].commands[0].contains("options ko2iblnd conns_per_peer=4"));
    assert_eq!(ids(&parameters("4", "128", "2,2")), [""; 0]);
}

#[test]
fn memlock_and_placement_are_those_of_the_process() {
    let tree = Tree::new();
    let limits = "Max locked memory         8388608              8388608              bytes";
    tree.card("mlx5_0", "ib0", "InfiniBand", HDR).put("proc/self", &[("limits", limits)]);
    tree.put("proc/self", &[("status", "CapEff:\t0000000000000000\nCpus_allowed_list:\t0-31,64")]);
    assert_eq!(ids(&tree.report(None)), ["far-numa", "low-memlock"]);
    tree.put("proc/self", &[("status", "CapEff:\t000001ffffffffff\nCpus_allowed_list:\t31-32")]);
    assert_eq!(ids(&tree.report(None)), [""; 0]);
}

const MOUNTINFO: &str = "\
22 1 8:2 / / rw,relatime shared:1 - ext4 /dev/sda2 rw
30 22 0:30 / /mnt/team\\040data rw,relatime shared:5 - autofs systemd-1 rw,fd=5
39 30 0:35 / /mnt/team\\040data rw,nosuid,relatime shared:9 - nfs4 [2001:db8::1]:/srv/a\\040b \
rw,sync,vers=4.2,rsize=4096,wsize=4096,namlen=255,hard,proto=tcp6,nconnect=2,timeo=600,retrans=2,\
sec=krb5p,clientaddr=2001:db8::2,local_lock=none,addr=2001:db8::1
41 22 0:36 / /mnt/team rw - lustre 192.0.2.1@o2ib1:192.0.2.2@o2ib1:/scratch rw,flock";

const MOUNTSTATS: &str = "\
device systemd-1 mounted on /mnt/team\\040data with fstype autofs
device [2001:db8::1]:/srv/a\\040b mounted on /mnt/team\\040data with fstype nfs4 statvers=1.1
\txprt:\ttcp 0 0 2 0 0 257 257 0 568 0 19 808 257
\txprt:\ttcp 0 0 2 0 0 261 261 0 630 0 16 725 295
\tper-op statistics
\t        READ: 2 2 0 0 0 10 20 31 0
\t       WRITE: 275 278 0 195019100 30800 45288 14151 61044 0
\t   READ_PLUS: 208 208 0 1 1 5 7 13 0

device other:/ mounted on /mnt/other with fstype nfs statvers=1.1
\txprt:\trdma 0 0 1 0 0 85 85 0 548 0
\t        READ: 9 9 0 0 0 9 9 9";

#[test]
fn a_folder_is_traced_to_its_mount_and_its_counters() {
    let tree = Tree::new();
    tree.put("proc/self", &[("mountinfo", MOUNTINFO), ("mountstats", MOUNTSTATS)]);
    tree.put("sys/class/bdi/0:35", &[("read_ahead_kb", "128")]);
    let place = tree.system().place(Path::new("/mnt/team data/x/y")).unwrap();
    assert_eq!(
        (place.within.as_path(), place.export.as_deref()),
        (Path::new("x/y"), Some(Path::new("/srv/a b")))
    );
    assert_eq!((place.mount.read_ahead_bytes, place.mount.connections), (Some(131072), Some(2)));

    let stats = tree.system().mount_stats(&place.point).unwrap();
    assert_eq!(
        (
            stats.of("READ").count,
            stats.of("READ").queued_millis,
            stats.of("READ").round_trip_millis
        ),
        (210, 15, 27)
    );
    assert_eq!(stats.retransmissions(), 3);
    assert_eq!(tree.system().mount_stats(Path::new("/mnt/team")), None);

    // Mounting again keeps what protects the data.
    let [_, mount] = &commands::remount(
        &place.mount,
        &crate::report::Remount { set: vec![("rsize", "8192".into())], unset: vec!["sync"] },
    )[..] else {
        panic!()
    };
    let expected = "mount -t nfs -o nconnect=2,nosuid,proto=tcp6,rsize=8192 -o sec=krb5p,vers=4.2,wsize=4096 \
                    '[2001:db8::1]:/srv/a b' '/mnt/team data'";
    assert_eq!(mount, expected);
}

#[test]
fn a_lustre_mount_is_given_the_selftest_commands() {
    let tree = Tree::new();
    let mut report = tree.put("proc/self", &[("mountinfo", MOUNTINFO)]).report(None);
    report.mount = tree.system().place(Path::new("/mnt/team/x")).map(|place| place.mount);
    judge(&mut report);
    let commands = report.notes[0].commands.join("\n");
    assert!(commands.contains("'@o2ib1$'") && commands.contains("brw write size=1M"), "{commands}");
}

#[test]
fn busy_cores_and_threads_are_read_from_procfs() {
    let tree = Tree::new();
    let times = |stat| tree.put("proc", &[("stat", stat)]).system().core_times();
    let before = times("cpu  0 0 0 0 0 0 0 0\ncpu0 10 0 0 10 0 0 0 0\ncpu1 0 0 0 0 0 0 0 0");
    let after = times("cpu  0 0 0 0 0 0 0 0\ncpu0 30 0 30 10 0 0 50 0\ncpu1 0 0 25 25 50 0 0 0");
    assert_eq!(
        activity::cpu(&before, &after),
        Some(crate::report::Cpu { busiest: 1.0, mean: 0.625 })
    );

    tree.put("proc/7", &[("comm", "nfsd"), ("stat", "7 (nfsd) D 2 0")]);
    tree.put("proc/8", &[("comm", "nfsd"), ("stat", "8 (nfsd) I 2 0")]);
    tree.put("proc/9", &[("comm", "nfsdcld"), ("stat", "9 (nfsdcld) R 1 0")]);
    let threads = tree.system().nfsd_threads();
    assert_eq!(
        threads.iter().map(|stat| activity::is_busy(stat)).collect::<Vec<_>>(),
        [true, false]
    );
}

#[test]
fn the_tightest_quota_above_the_server_is_found() {
    let tree = Tree::new();
    tree.put("proc/7", &[("comm", "wirefs"), ("cmdline", "wirefs\0agent\0"), ("cgroup", "0::/")]);
    tree.put("proc/8", &[("comm", "nfsd"), ("cgroup", "1:cpu:/old\n0::/a/b/c")]);
    let limits =
        [("a/cpu.max", "50000 100000"), ("a/b/cpu.max", "2 1"), ("a/b/c/cpu.max", "max 100000")];
    assert_eq!(tree.put("sys/fs/cgroup", &limits).system().server_quota(), Some((50, "a".into())));
}

#[test]
fn a_segment_that_arrived_twice_was_not_lost() {
    let tree = Tree::new();
    let snmp = "Ip: OutSegs\nIp: 1\nTcp: OutSegs RetransSegs\nTcp: 9000 50";
    tree.put("proc/net", &[("snmp", snmp), ("netstat", "TcpExt: TW TCPDSACKRecv\nTcpExt: 3 46")]);
    let segments = tree.system().segments().unwrap();
    assert_eq!((segments.sent, segments.resent), (9000, 4));
}
