//! What the settings of nfs.conf(5) mean to wirefs.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::nfs_conf_file::{Surroundings, Values};
use super::problem::{Origin, Problem};
use super::text::{drop_ins, escaped};
use super::{Config, NFS_PORT, RDMA_PORT};

/// Keys of `[nfsd]` that are read below, or that mean nothing outside the kernel.
const NFSD_KEYS: &[&str] = &[
    "debug",
    "grace-time",
    "host",
    "lease-time",
    "port",
    "rdma",
    "rdma-port",
    "scope",
    "tcp",
    "threads",
    "udp",
    "vers2",
    "vers3",
    "vers4",
    "vers4.0",
    "vers4.1",
    "vers4.2",
];

impl Config {
    /// Takes the settings in `file`, and then those in `FILE.d/*.conf`, as the kernel server would.
    /// Among other things, RDMA is then off unless the file turns it on.
    pub fn read_nfs_conf(&mut self, file: &Path) -> Vec<Problem> {
        let mut values = Values::new(Surroundings {
            read: &|file| std::fs::read(file),
            variable: &|name| std::env::var(name).ok(),
        });
        let unreadable = |file: &Path, error| {
            Origin::CommandLine.fatal(format!("cannot read {}: {error}", escaped(file)))
        };
        let mut folder = file.as_os_str().to_owned();
        folder.push(".d");
        let mut files = vec![file.to_owned()];
        match drop_ins(Path::new(&folder), "conf") {
            Ok(more) => files.extend(more),
            Err(error) => return vec![unreadable(Path::new(&folder), error)],
        }
        for file in files {
            if let Err(error) = values.read(&file, None) {
                return vec![unreadable(&file, error)];
            }
        }
        self.take_settings(&mut values, resolve);
        values.problems
    }

    pub(super) fn take_settings(
        &mut self,
        values: &mut Values<'_>,
        resolve: fn(&str) -> Option<Vec<IpAddr>>,
    ) {
        self.take_transports(values, resolve);
        let v4 = flag(values, "nfsd", "vers4").unwrap_or(true);
        self.versions.v3 = flag(values, "nfsd", "vers3").unwrap_or(true);
        self.versions.v4_1 = flag(values, "nfsd", "vers4.1").unwrap_or(true) && v4;
        self.versions.v4_2 = flag(values, "nfsd", "vers4.2").unwrap_or(true) && v4;
        if !(self.versions.v3 || self.versions.v4_1 || self.versions.v4_2) {
            let origin =
                values.get("nfsd", "vers3").map_or(Origin::CommandLine, |(_, origin)| origin);
            values
                .problems
                .push(origin.fatal("no version is left: turn on vers3, vers4.1 or vers4.2"));
        }

        // A kernel thread waits for the disk and a loop does not, so more loops than cores only cost.
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let count = |text: &str| text.parse::<NonZeroUsize>().ok();
        let threads = setting(values, "nfsd", "threads", "a number above 0", count);
        self.threads = threads.map(|threads| threads.min(cores)).or(self.threads);

        self.lease_time = seconds(values, "nfsd", "lease-time").unwrap_or(self.lease_time);
        self.grace_time = seconds(values, "nfsd", "grace-time").unwrap_or(self.grace_time);
        for section in ["exportd", "mountd"] {
            self.manage_gids |= flag(values, section, "manage-gids").unwrap_or(false);
            // In doubt, the groups that a client claims are not believed.
            self.manage_gids |= values.mistake_in(section, "manage-gids").is_some();
            self.lookup_lifetime = seconds(values, section, "ttl").unwrap_or(self.lookup_lifetime);
        }
        let absolute = |text: &str| text.starts_with('/').then(|| PathBuf::from(text));
        self.root_folder = setting(values, "exports", "rootdir", "an absolute path", absolute);
        if let Some(origin) = values.mistake_in("exports", "rootdir") {
            values.problems.push(origin.fatal("without `rootdir`, other folders would be served"));
        }
        warn_of_unused(values);
    }

    fn take_transports(
        &mut self,
        values: &mut Values<'_>,
        resolve: fn(&str) -> Option<Vec<IpAddr>>,
    ) {
        let hosts = |list: &str| {
            let hosts = list.split(',').map(str::trim).filter(|host| !host.is_empty());
            let addresses =
                |host: &str| host.parse().map(|one| vec![one]).ok().or_else(|| resolve(host));
            hosts.map(addresses).collect::<Option<Vec<_>>>().map(|lists| lists.concat())
        };
        if let Some(listen) = setting(values, "nfsd", "host", "addresses or known hosts", hosts) {
            self.listen = listen;
        } else if let Some(origin) = values.mistake_in("nfsd", "host") {
            // The default, every address, is what this setting is there to prevent.
            let list = values.get("nfsd", "host").map(|(list, _)| list).unwrap_or_default();
            self.listen = list.split(',').filter_map(hosts).flatten().collect();
            if self.listen.is_empty() {
                self.listen.push(Ipv4Addr::LOCALHOST.into());
                values.problems.push(origin.warning("so only this host can connect"));
            }
        }
        let nfs_port = setting(values, "nfsd", "port", "a port", port).filter(|&port| port != 0);
        self.port = nfs_port.unwrap_or(NFS_PORT);
        if flag(values, "nfsd", "tcp") == Some(false) {
            warn(values, "nfsd", "tcp", "wirefs always serves TCP");
        }

        // `rdma` is a boolean, or in older files the port itself.
        let switch = |text: &str| boolean(text).map(Ok).or_else(|| port(text).map(Err));
        let rdma = setting(values, "nfsd", "rdma", "y, n or a port", switch).unwrap_or(Ok(false));
        self.rdma_port = match rdma {
            Ok(true) => setting(values, "nfsd", "rdma-port", "a port", port).or(Some(RDMA_PORT)),
            Ok(false) => None,
            Err(port) => Some(port),
        };
        if rdma != Ok(true) {
            warn(values, "nfsd", "rdma-port", "it counts only beside `rdma = y`");
        }
    }
}

fn warn_of_unused(values: &mut Values<'_>) {
    for (key, what) in [("udp", "UDP"), ("vers2", "NFSv2"), ("vers4.0", "NFSv4.0")] {
        if flag(values, "nfsd", key) == Some(true) {
            warn(values, "nfsd", key, &format!("wirefs does not speak {what}"));
        }
    }
    if values.get("mountd", "port").is_some_and(|(port, _)| port != "0") {
        warn(values, "mountd", "port", "wirefs serves MOUNT on the NFS port");
    }
    if values.get("lockd", "port").is_some_and(|(port, _)| port != "0") {
        warn(values, "lockd", "port", "wirefs serves NLM on the NFS port");
    }
    warn(values, "mountd", "ha-callout", "wirefs runs no programs");
    warn(values, "nfsd", "scope", "the server's scope is kept in its state folder");
    for (key, origin) in values.keys("nfsd") {
        if !NFSD_KEYS.contains(&key.as_str()) {
            values.problems.push(origin.warning(format!("unknown setting {key:?} is ignored")));
        }
    }
}

fn warn(values: &mut Values<'_>, section: &str, key: &str, why: &str) {
    if let Some((_, origin)) = values.get(section, key) {
        values.problems.push(origin.warning(format!("`{key}` is ignored: {why}")));
    }
}

fn setting<T>(
    values: &mut Values<'_>,
    section: &str,
    key: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Option<T> {
    let (text, origin) = values.get(section, key)?;
    let value = parse(&text);
    if value.is_none() {
        values.problems.push(origin.malformed(format!("`{key}` takes {expected}, not {text:?}")));
        values.malformed.insert((section.to_owned(), key.to_owned()), origin);
    }
    value
}

fn flag(values: &mut Values<'_>, section: &str, key: &str) -> Option<bool> {
    setting(values, section, key, "y or n", boolean)
}

fn seconds(values: &mut Values<'_>, section: &str, key: &str) -> Option<Duration> {
    let parse = |text: &str| text.parse::<u32>().ok().filter(|&seconds| seconds > 0);
    let seconds = setting(values, section, key, "a number of seconds above 0", parse)?;
    Some(Duration::from_secs(seconds.into()))
}

fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn port(text: &str) -> Option<u16> {
    match text {
        "nfs" => Some(NFS_PORT),
        "nfsrdma" => Some(RDMA_PORT),
        number => number.parse().ok(),
    }
}

fn resolve(host: &str) -> Option<Vec<IpAddr>> {
    Some((host, 0).to_socket_addrs().ok()?.map(|address| address.ip()).collect())
}
