//! Makes a server a member of a cluster: opens its data server's ports, and tells the others of it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use wirefs_store::Export;
use wirefs_sys::sync::SharedMutex;
use wirefs_transport::rdma::Listener;
use wirefs_transport::server::{LoopCounters, Server};

use super::{StartError, listen};
use crate::cluster::{Host, MemberLoad, Membership, News, Offer, OfferedExport, Rail, Settings};
use crate::config::{Cluster, Config, escaped};
use crate::service::NfsService;

/// `addresses` are those that the server listens on.
pub(super) fn join(
    service: &Arc<NfsService>,
    loops: &Server<NfsService>,
    config: &Config,
    addresses: &[IpAddr],
) -> Result<Option<Membership>, StartError> {
    let Some((cluster, member)) = config.cluster.as_ref().zip(service.member.as_ref()) else {
        return Ok(None);
    };
    let refused = |cause: &dyn std::fmt::Display| {
        StartError(format!("cannot join the cluster in {}: {cause}", escaped(&cluster.folder)))
    };
    let folder = service.store.open_export(&cluster.folder, None).map_err(|it| refused(&it))?;
    let table = service.access.current();
    if let Some(around) =
        table.exports().iter().find(|it| folder.path().starts_with(it.export.path()))
    {
        let export = escaped(&around.path);
        tracing::warn!(
            "the cluster's folder lies in {export}, where clients with its owner's rights can read the key of all handles"
        );
    }
    let rdma_port = config
        .rdma_port
        .map(|_| listen::accept_data_rdma(loops, addresses, cluster.data_rdma_port, config));
    let ports = (
        listen::accept_tcp(loops, addresses, cluster.data_port, "--data-port")?,
        rdma_port.transpose()?.flatten(),
    );
    let rails = rails(cluster, addresses, *member.data_ports.get_or_init(|| ports))
        .map_err(|it| refused(&it))?;
    let rights = match (service.store.acts_as_caller(), config.manage_gids) {
        (true, false) => "as root".to_owned(),
        (true, true) => "as root with --manage-gids".to_owned(),
        (false, _) => format!("as user {}", rustix::process::geteuid().as_raw()),
    };
    let host = Arc::new(OwnServer {
        service: service.clone(),
        loops: loops.counters().to_vec(),
        fixed: Offer { folder: offered(&folder, Vec::new()), rights, ..Offer::default() },
        last_load: SharedMutex::new((Instant::now(), MemberLoad::default())),
    });
    let settings =
        Settings { folder: cluster.folder.clone(), failover_time: cluster.failover_time, rails };
    Membership::join(settings, member.view.clone(), host).map(Some).map_err(|it| refused(&it))
}

fn rails(
    cluster: &Cluster,
    listened: &[IpAddr],
    (tcp_port, rdma_port): (u16, Option<u16>),
) -> io::Result<Vec<Rail>> {
    let is_heard = |address: &IpAddr| {
        let covers = |it: &IpAddr| it.is_unspecified() && (it.is_ipv6() || address.is_ipv4());
        listened.iter().any(|it| it == address || covers(it))
    };
    let mut addresses = cluster.rails.clone();
    if let Some(deaf) = addresses.iter().find(|address| !is_heard(address)) {
        return Err(io::Error::other(format!("--rail {deaf} is not among the --listen addresses")));
    } else if addresses.is_empty() {
        let interfaces = if_addrs::get_if_addrs()?;
        let usable = interfaces.iter().filter(|it| !it.is_link_local()).map(|it| it.ip());
        let named = listened.iter().copied().filter(|it| !it.is_unspecified());
        addresses = usable.filter(is_heard).chain(named).collect();
    }
    addresses.sort_unstable();
    addresses.dedup();
    // Only an address that belongs to an RDMA device can be bound.
    let has_rdma =
        |&&ip: &&IpAddr| !ip.is_loopback() && Listener::bind((ip, 0).into(), None).is_ok();
    let rail = |ip: &IpAddr, port, is_rdma| Rail { address: SocketAddr::new(*ip, port), is_rdma };
    let by_rdma = rdma_port
        .iter()
        .flat_map(|&port| addresses.iter().filter(has_rdma).map(move |ip| rail(ip, port, true)));
    Ok(by_rdma.chain(addresses.iter().map(|ip| rail(ip, tcp_port, false))).collect())
}

fn offered(export: &Export, rules: Vec<String>) -> OfferedExport {
    let (path, found) = (escaped(export.path()), export.coherence());
    OfferedExport { path, rules, file_system: found.file_system.into(), coherence: found.domain }
}

struct OwnServer {
    service: Arc<NfsService>,
    loops: Vec<Arc<LoopCounters>>,
    /// All of the offer but the exports.
    fixed: Offer,
    last_load: SharedMutex<(Instant, MemberLoad)>,
}

impl Host for OwnServer {
    fn offer_revision(&self) -> u64 {
        self.service.access.current().generation()
    }

    fn offer(&self) -> Offer {
        let table = self.service.access.current();
        let exports = table.exports().iter().map(|exported| {
            let rules = exported.served().map(|it| format!("{}({})", it.client, it.options));
            (exported.id.0, offered(&exported.export, rules.collect()))
        });
        Offer { exports: exports.collect(), ..self.fixed.clone() }
    }

    fn load(&self) -> MemberLoad {
        let connections =
            self.loops.iter().map(|it| it.tcp_connections.get() + it.rdma_connections.get());
        let (totals, mut last) = (self.service.watch.calls_and_bytes(), self.last_load.lock());
        let seconds = last.0.elapsed().as_secs_f64();
        if seconds >= 0.5 {
            let per_second = std::array::from_fn(|n| {
                totals[n].saturating_sub(last.1.totals[n]) as f64 / seconds
            });
            *last = (Instant::now(), MemberLoad { connections: 0, totals, per_second });
        }
        MemberLoad { connections: connections.sum(), totals, ..last.1 }
    }

    fn begin_term(&self, earlier: &Path, own: &Path) -> io::Result<()> {
        self.service.nfs4.begin_term(earlier, own)?;
        crate::nlm::notify_awaited(&self.service.nlm);
        Ok(())
    }

    fn end_term(&self) {
        self.service.nlm.withdraw_idle_hosts(Instant::now());
        self.service.nfs4.end_term();
        self.service.nlm.end_term();
    }

    fn led(&self, news: News) {
        self.service.nfs4.led(news);
    }
}
