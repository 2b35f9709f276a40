//! The commands that the doctor prints. It runs none of them. Every name in one is quoted.

use std::collections::BTreeMap;

use crate::report::{Mount, Remount};
use crate::units::{KIB, MIB};

const RDMA_PORT: u64 = 20049;

/// Options that the kernel reports, and that mount finds out again by itself.
const REPORTED: [&str; 8] =
    ["addr", "clientaddr", "mountaddr", "mountvers", "mountproto", "namlen", "relatime", "rw"];
const DEFAULTS: [&str; 6] =
    ["hard", "timeo=600", "retrans=2", "sec=sys", "local_lock=none", "port=0"];

pub fn quote(word: &str) -> String {
    shlex::try_quote(&word.replace('\0', "")).unwrap_or_default().into()
}

/// Mounts the same again, with a change.
pub fn remount(mount: &Mount, Remount { set, unset }: &Remount) -> Vec<String> {
    let mut options = mount.options.clone();
    options.extend(set.iter().map(|(name, value)| (name.to_string(), value.clone())));
    options.retain(|name, _| !unset.contains(&name.as_str()));
    if unset.contains(&"noac") && mount.has("noac") {
        options.retain(|name, _| !name.starts_with("acreg") && !name.starts_with("acdir"));
    }
    mount_with(mount, options)
}

pub fn over_rdma(mount: &Mount) -> Remount {
    let is_ipv6 = mount.options.get("proto").is_some_and(|proto| proto.ends_with('6'));
    let mut change = Remount::setting(&[("port", RDMA_PORT)]);
    change.set.push(("proto", if is_ipv6 { "rdma6" } else { "rdma" }.into()));
    change
}

fn mount_with(mount: &Mount, mut options: BTreeMap<String, String>) -> Vec<String> {
    let point = quote(&mount.point);
    if !mount.is_nfs() {
        return vec![format!("mount -o remount,async {point}")];
    }
    // rpcbind gives MOUNT's port, unless the server is on a port of its own as well.
    if mount.number("port").is_none_or(|port| [0, RDMA_PORT].contains(&port)) {
        options.remove("mountport");
    }
    let options = options.iter().filter(|(name, _)| !REPORTED.contains(&name.as_str()));
    let options = options.map(|(name, value)| match value.as_str() {
        "" => name.clone(),
        value => format!("{name}={value}"),
    });
    let options: Vec<_> = options.filter(|option| !DEFAULTS.contains(&option.as_str())).collect();
    // Several -o add up, and let a long command be folded.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "=,._".contains(c);
    let lists = options.chunks(4).map(|some| some.join(","));
    let lists = lists
        .map(|list| format!("-o {}", if list.chars().all(is_plain) { list } else { quote(&list) }));
    let lists = lists.collect::<Vec<_>>().join(" ");
    vec![
        format!("umount {point}"),
        format!("mount -t nfs {lists} {} {point}", quote(&mount.source)),
    ]
}

/// The device's number is looked up, since each new mount gets another.
pub fn set_read_ahead(mount: &Mount, bytes: u64) -> String {
    format!(
        "echo {} > /sys/class/bdi/$(mountpoint -d {})/read_ahead_kb",
        bytes / KIB,
        quote(&mount.point)
    )
}

pub fn raise_slots(setting: &str) -> Vec<String> {
    match setting.split_once('.') {
        Some(("nfs", name)) => {
            vec![
                format!("echo 180 > /sys/module/nfs/parameters/{name}"),
                set_module_option("nfs", name, 180),
            ]
        }
        _ => vec![format!("sysctl -w {setting}=128")],
    }
}

pub fn raise_threads(threads: u64) -> Vec<String> {
    vec![
        format!("echo {threads} > /proc/fs/nfsd/threads"),
        format!("nfsconf --set nfsd threads {threads}"),
    ]
}

pub fn raise_block_size() -> Vec<String> {
    let raise = format!("echo {MIB} > /proc/fs/nfsd/max_block_size");
    vec!["systemctl stop nfs-server".into(), raise, "systemctl start nfs-server".into()]
}

/// Of two lines for one option, modprobe lets the later win, hence the file's name.
pub fn set_module_option(module: &str, name: &str, value: u64) -> String {
    format!("echo 'options {module} {name}={value}' >> /etc/modprobe.d/zz-{module}.conf")
}

pub fn inspect_link(interface: Option<&str>) -> Vec<String> {
    let ethtool = interface.map(|name| format!("ethtool {}", quote(name)));
    ["tc -s qdisc show".into()].into_iter().chain(ethtool).collect()
}

pub fn more_streams(target: &str) -> String {
    format!("wirefs bench {} --rw=read --bs=1M --size=1G --numjobs=8", quote(target))
}

/// A bulk read test and then a bulk write test, at the sizes of the doctor's own `rpc` rung.
pub fn lnet_selftest(mount: &Mount) -> Vec<String> {
    // The source is "NID[,NID][:NID...]:/name", and every NID ends in its network.
    let network = mount.source.split([':', ',']).find_map(|nid| Some(nid.split_once('@')?.1));
    let network = quote(&format!("@{}$", network.unwrap_or("")));
    let mut commands = vec![
        "modprobe lnet_selftest".into(),
        "export LST_SESSION=$$".into(),
        "lst new_session doctor".into(),
        format!("lst add_group clients $(lctl list_nids | grep -m1 {network})"),
        "lst add_group servers \"$SERVER\"".into(),
    ];
    for kind in ["read", "write"] {
        commands.extend([
            format!("lst add_batch {kind}s"),
            format!("lst add_test --batch {kind}s --concurrency 16 --from clients --to servers brw {kind} size=1M"),
            format!("lst run {kind}s"),
            "lst stat --bw --count 3 clients >> lst.txt".into(),
            format!("lst stop {kind}s"),
        ]);
    }
    commands.push("lst end_session".into());
    commands
}
