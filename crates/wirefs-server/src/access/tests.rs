//! Decisions, with a name service that the test plays.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tempfile::TempDir;
use wirefs_store::Store;
use wirefs_sys::Patience::{Inline, MayWait};
use wirefs_sys::costs::Costs;

use std::net::SocketAddr;

use wirefs_store::Identity;

use super::*;
use crate::config::ExportList;
use crate::watch::Watch;

/// .1 is gpu1.lab, in the netgroup `farm`. .2 claims to be gpu2.lab, which is really .3.
#[derive(Default)]
struct Names {
    is_down: AtomicBool,
    look_ups: AtomicUsize,
}

impl Names {
    fn answer<T>(&self, value: T) -> io::Result<T> {
        self.look_ups.fetch_add(1, Relaxed);
        if self.is_down.load(Relaxed) { Err(io::ErrorKind::TimedOut.into()) } else { Ok(value) }
    }
}

fn host(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

impl Resolver for Names {
    fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.answer(match name.to_lowercase().as_str() {
            "gpu1.lab" => vec![host(1)],
            "gpu2.lab" => vec![host(3)],
            _ => vec![],
        })
    }

    fn name(&self, address: IpAddr) -> io::Result<Option<String>> {
        self.answer((1..=2).find(|&n| host(n) == address).map(|n| format!("GPU{n}.lab")))
    }

    fn netgroup_has(&self, netgroup: &str, host: &str) -> bool {
        (netgroup, host) == ("farm", "gpu1")
    }

    fn groups(&self, uid: u32) -> io::Result<Vec<u32>> {
        self.answer(if uid == 1000 { (0..40).collect() } else { vec![] })
    }
}

struct Site {
    scratch: TempDir,
    config: Config,
    store: Store,
    names: Arc<Names>,
    access: Access,
    cache: AccessCache,
}

const USER: Claim = Claim { uid: 1000, gid: 100, groups: &[7] };

fn peer(number: u8) -> Peer {
    Peer { address: SocketAddr::new(host(number), 800), rdma: false }
}

impl Site {
    fn new(exports: &str) -> Self {
        Self::with(exports, |_| {})
    }

    fn with(exports: &str, change: impl Fn(&mut Config)) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(scratch.path().join("a/b")).unwrap();
        let mut config = Config::new(scratch.path().join("state"));
        config.exports_files.push(scratch.path().join("exports"));
        config.root_folder = Some(scratch.path().into());
        change(&mut config);
        let (store, names) = (Store::open(&config.state).unwrap(), Arc::<Names>::default());
        let access = Access::new(&config, names.clone());
        let site = Self { scratch, config, store, names, access, cache: AccessCache::default() };
        site.export(exports);
        site
    }

    fn export(&self, exports: &str) {
        std::fs::write(self.scratch.path().join("exports"), exports).unwrap();
        let list = ExportList::load(&self.config);
        assert!(list.is_usable(), "{:?}", list.problems);
        self.access.install(Table::open(
            &list.folders,
            &self.store,
            &Watch::default(),
            &mut vec![],
        ));
    }

    fn id(&self, path: &str) -> ExportId {
        self.access.current().holds(Path::new(path)).unwrap().id
    }

    fn writes(&mut self, peer: Peer, patience: Patience) -> Result<bool, Denied> {
        let id = self.id("/a");
        Ok(self
            .access
            .check(&mut self.cache, peer, id, Some(USER), Protection::default(), patience)?
            .options
            .writable)
    }

    fn identity(&mut self, claim: Option<Claim<'_>>) -> Identity {
        let id = self.id("/a");
        self.access
            .check(&mut self.cache, peer(1), id, claim, Protection::default(), MayWait)
            .unwrap()
            .identity
            .clone()
    }
}

#[test]
fn a_host_beats_a_network_and_the_first_network_wins() {
    let mut site = Site::new("/a 192.0.2.0/25(ro) 192.0.2.0/28(rw) 192.0.2.10(rw)");
    assert_eq!(site.writes(peer(10), Inline), Ok(true));
    assert_eq!(site.writes(peer(5), Inline), Ok(false));
    assert_eq!(site.writes(peer(200), Inline), Err(Denied::NotAllowed));
}

#[test]
fn secure_takes_low_ports_and_rdma_and_a_grant_does_not_leak_to_other_ports() {
    let mut site = Site::new("/a 192.0.2.1(rw) *(rw,insecure)");
    let high = Peer { address: SocketAddr::new(host(1), 1024), rdma: false };
    assert_eq!(site.writes(peer(1), Inline), Ok(true));
    assert_eq!(site.writes(Peer { rdma: true, ..high }, Inline), Ok(true));
    assert_eq!(site.writes(high, Inline), Err(Denied::InsecurePort));
}

#[test]
fn a_refused_entry_keeps_its_client_from_a_wider_one() {
    let mut site = Site::new("/a 192.0.2.1(rw,sec=none) *(rw)\n/a/b *(sec=none)");
    assert_eq!(site.writes(peer(1), Inline), Err(Denied::NotAllowed));
    assert_eq!(site.writes(peer(2), Inline), Ok(true));
    let (table, closed) = (site.access.current(), site.id("/a/b"));
    assert_eq!(table.exports().len(), 1);
    assert_eq!(table.exports()[0].clients().collect::<Vec<_>>(), ["*"]);
    assert!(
        site.access
            .check(&mut site.cache, peer(2), closed, None, Protection::default(), Inline)
            .is_err()
    );
}

#[test]
fn squashing() {
    let root = Claim { uid: 0, gid: 0, groups: &[0, 5] };
    let unusable = Claim { uid: u32::MAX, gid: u32::MAX, groups: &[] };
    let mut site = Site::new("/a *(anonuid=11,anongid=12)");
    assert_eq!(site.identity(Some(root)), Identity::new(11, 12, &[12, 5]));
    assert_eq!(site.identity(Some(Claim { gid: 0, ..USER })), Identity::new(1000, 12, &[7]));
    site.export("/a *(no_root_squash,anonuid=11,anongid=12)");
    assert_eq!(site.identity(Some(root)), Identity::new(0, 0, &[0, 5]));
    assert_eq!(site.identity(Some(unusable)), Identity::new(11, 12, &[]));
    assert_eq!(site.identity(None), Identity::new(11, 12, &[]));
    site.export("/a *(no_root_squash,all_squash)");
    assert_eq!(site.identity(Some(USER)), Identity::new(65534, 65534, &[]));
}

#[test]
fn group_lists_with_one_digest_are_told_apart() {
    let mut site = Site::new("/a *(ro)");
    for groups in [&[1, 32][..], &[2, 64], &[]] {
        assert_eq!(site.identity(Some(Claim { groups, ..USER })).groups(), groups);
    }
}

#[test]
fn manage_gids_replaces_the_claimed_groups_off_the_loop() {
    let mut site = Site::with("/a *(ro)", |config| config.manage_gids = true);
    assert_eq!(site.writes(peer(1), Inline), Err(Denied::WouldBlock));
    assert_eq!(site.names.look_ups.load(Relaxed), 0);
    let groups: Vec<u32> = [65534].into_iter().chain(1..40).collect();
    assert_eq!(site.identity(Some(USER)), Identity::new(1000, 100, &groups));
    assert_eq!(site.identity(Some(Claim { uid: 5, ..USER })), Identity::new(5, 100, &[]));
}

#[test]
fn names_are_looked_up_on_a_worker_once_and_must_lead_back() {
    for client in ["gpu1.lab", "gpu[1-2].LAB", "*.lab", "gpu?.lab", "@farm"] {
        let mut site = Site::new(&format!("/a *(ro) {client}(rw)"));
        assert_eq!(site.writes(peer(1), Inline), Err(Denied::WouldBlock), "{client}");
        assert_eq!(site.names.look_ups.load(Relaxed), 0);
        assert_eq!(site.writes(peer(1), MayWait), Ok(true), "{client}");
        site.cache.clear();
        assert_eq!(site.writes(peer(1), Inline), Ok(true), "{client}");
        assert_eq!(site.writes(peer(2), MayWait), Ok(false), "{client}");
    }
}

#[test]
fn an_old_answer_is_renewed_and_stands_in_while_the_name_service_is_down() {
    let mut site = Site::with("/a gpu1.lab(rw)", |config| config.lookup_lifetime = Duration::ZERO);
    assert_eq!(site.writes(peer(1), MayWait), Ok(true));
    assert_eq!(site.writes(peer(1), Inline), Err(Denied::WouldBlock));
    site.names.is_down.store(true, Relaxed);
    assert_eq!(site.writes(peer(1), MayWait), Ok(true));
    assert_eq!(site.names.look_ups.load(Relaxed), 2);
}

#[test]
fn a_name_service_that_is_down_never_grants_more() {
    for (exports, expected) in [
        ("/a gpu1.lab(ro) *(rw)", Err(Denied::Unavailable)),
        ("/a @farm(ro) *(rw)", Err(Denied::Unavailable)),
        ("/a gpu1.lab(rw) *(ro)", Ok(false)),
    ] {
        let mut site = Site::new(exports);
        site.names.is_down.store(true, Relaxed);
        assert_eq!(site.writes(peer(1), MayWait), expected, "{exports}");
    }
}

#[test]
fn a_reload_reaches_remembered_grants_and_a_hit_takes_no_shared_lock() {
    let mut site = Site::new("/a *(rw)");
    let id = site.id("/a");
    assert_eq!(site.writes(peer(1), Inline), Ok(true));
    let before = Costs::of_this_thread();
    assert!(
        site.access
            .check(&mut site.cache, peer(1), id, Some(USER), Protection::default(), Inline)
            .is_ok()
    );
    assert_eq!(Costs::of_this_thread(), before);

    site.export("/a *(ro)");
    assert_eq!(site.writes(peer(1), Inline), Ok(false));
    site.export("/a/b *(ro)");
    let denied = site
        .access
        .check(&mut site.cache, peer(1), id, Some(USER), Protection::default(), Inline)
        .err();
    assert_eq!(denied, Some(Denied::UnknownExport));
}

#[test]
fn a_path_leads_to_the_deepest_export_that_admits_the_client() {
    let mut site = Site::new("/a 192.0.2.0/28(ro) 192.0.2.1(fsid=0)\n/a/b 192.0.2.1(rw)");
    let (a, b) = (site.id("/a"), site.id("/a/b"));
    let mut find =
        |n, path: &str| site.access.find(&mut site.cache, peer(n), path.as_bytes(), Inline);
    assert_eq!(find(1, "/a//b/c/"), Ok((b, b"c".to_vec())));
    assert_eq!(find(2, "/a/b/c"), Ok((a, b"b/c".to_vec())));
    assert_eq!(find(99, "/a/b"), Err(Denied::NotAllowed));
    assert_eq!(find(1, "/ab"), Err(Denied::UnknownExport));

    assert_eq!(
        site.access.visible(&mut site.cache, peer(1), MayWait).map(|it| it.positions.clone()),
        Ok(vec![0, 1])
    );
    assert_eq!(
        site.access.visible(&mut site.cache, peer(2), MayWait).map(|it| it.positions.clone()),
        Ok(vec![0])
    );
    assert_eq!(site.access.root(&mut site.cache, peer(1), Inline), Ok(Some(a)));
    assert_eq!(site.access.root(&mut site.cache, peer(2), Inline), Ok(None));
}

#[test]
fn a_flood_of_refusals_is_counted_but_not_logged() {
    let (refusals, mut lines) = (Refusals::default(), 0);
    for number in (0..=255).flat_map(|number| [number; 3]) {
        refusals.note(host(number), None, Reason::NotAllowed, || {
            lines += 1;
            String::new()
        });
    }
    assert_eq!(lines, refusals::LINES_PER_WINDOW);
    assert!(refusals.counts().any(|count| count == ("not_allowed", 768)));
}

#[test]
fn a_connection_must_have_one_of_the_protections_that_are_named() {
    use wirefs_transport::TransportSecurity;

    let mut site = Site::new("/a 192.0.2.1(xprtsec=tls) 192.0.2.2(xprtsec=none:mtls) *(ro)");
    let id = site.id("/a");
    for (host, expected) in [(1, [false, true, false]), (2, [true, false, true]), (3, [true; 3])] {
        let mut passes = |protection| {
            site.access.check(&mut site.cache, peer(host), id, None, protection, Inline).is_ok()
        };
        assert!(passes(Protection::WAIVED));
        let of = |transport| Protection { transport, ..Protection::default() };
        assert_eq!(TransportSecurity::ALL.map(of).map(passes), expected);
    }
}
