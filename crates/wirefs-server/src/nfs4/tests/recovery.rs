use std::time::Duration;

use super::site::LockType::Write;
use super::site::*;

const SECOND: Duration = Duration::from_secs(1);

/// Restarts a server on which each of `hosts` has `f` open, and the first has it locked.
fn restarted(hosts: &[u8]) -> (Site, Opened) {
    let site = Site::new();
    let open = |&number| {
        let host = site.mount(number);
        let file = host.file("f");
        host.lock(&file, Write, 0, 1);
        file
    };
    let file = hosts.iter().map(open).collect::<Vec<_>>().remove(0);
    (site.restart(), file)
}

#[test]
fn a_silent_client_loses_its_lock_to_one_who_wants_it() {
    let site = Site::new();
    let (silent, busy) = (site.mount(1), site.mount(2));
    let (held, wanted) = (silent.file("f"), busy.file("f"));
    silent.lock(&held, Write, 0, 1).get::<Stateid>();
    site.pass(LEASE - SECOND);
    assert_eq!(busy.lock(&wanted, Write, 0, 1).status(), Status::Denied);
    site.pass(SECOND);
    assert_eq!(busy.lock(&wanted, Write, 0, 1).status(), Status::Ok);
    assert_eq!(silent.call(&[]).status(), Status::BadSession);
}

#[test]
fn a_silent_client_keeps_what_nobody_wants() {
    let site = Site::new();
    let (silent, other) = (site.mount(1), site.mount(2));
    let (held, shared) = (silent.file("f"), other.file("f"));
    silent.lock(&held, Write, 0, 1).get::<Stateid>();
    site.pass(5 * LEASE);
    assert_eq!(other.lock(&shared, Write, 1, 1).status(), Status::Ok);
    assert_eq!(silent.write(&held, 0, b"kept"), Status::Ok);
    assert_eq!(other.lock(&shared, Write, 0, 1).status(), Status::Denied);
}

#[test]
fn a_silent_client_is_given_up_after_a_day() {
    let site = Site::new();
    site.mount(1).file("f");
    site.pass(24 * 3600 * SECOND - SECOND);
    assert_eq!(site.nfs4.counts().opens, 1);
    site.pass(LEASE + SECOND);
    assert_eq!(site.nfs4.counts(), Default::default());
}

#[test]
fn a_silent_client_loses_its_share_reservation_to_one_who_wants_the_file() {
    let site = Site::new();
    let silent = site.mount(1);
    silent.open("f", share::READ, share::WRITE).unwrap();
    site.pass(LEASE);
    site.mount(2).file("f");
    assert_eq!(silent.call(&[]).status(), Status::BadSession);
}

#[test]
fn time_in_which_the_server_stood_still_does_not_count() {
    let site = Site::new();
    let (host, rival) = (site.mount(1), site.mount(2));
    let (held, wanted) = (host.file("f"), rival.file("f"));
    host.lock(&held, Write, 0, 1).get::<Stateid>();
    site.pass(SECOND);
    site.now.set(site.now.get() + 10 * LEASE);
    site.pass(LEASE - SECOND);
    assert_eq!(rival.lock(&wanted, Write, 0, 1).status(), Status::Denied);
    assert_eq!(host.call(&[]).status(), Status::Ok);
}

#[test]
fn a_restart_does_not_wait_for_a_client_that_holds_nothing() {
    for is_clean in [true, false] {
        let site = Site::new();
        let idle = site.mount(1);
        idle.close(&idle.file("f"));
        if is_clean {
            site.nfs4.finish();
        } else {
            for _ in 0..6 {
                site.pass(LEASE / 2);
                assert_eq!(idle.call(&[]).status(), Status::Ok);
            }
        }
        assert!(!site.restart().nfs4.counts().in_grace);
    }
}

#[test]
fn a_client_that_opens_again_after_a_rest_may_reclaim() {
    let site = Site::new();
    let host = site.mount(1);
    host.close(&host.file("f"));
    for _ in 0..6 {
        site.pass(LEASE / 2);
        host.call(&[]);
    }
    let old = host.file("f");
    site.nfs4.finish();
    site.restart().connect(1, [0; 8]).reclaim(&old.handle).unwrap();
}

#[test]
fn a_lock_is_kept_for_its_holder_and_grace_ends_when_all_are_back() {
    let (site, old) = restarted(&[1, 2]);
    let (second, stranger) = (site.connect(2, [0; 8]), site.connect(3, [0; 8]));
    assert_eq!(stranger.reclaim(&old.handle), Err(Status::NoGrace));
    let wanted = second.reclaim(&old.handle).unwrap();
    second.complete_reclaim();
    assert_eq!(second.lock(&wanted, Write, 0, 1).status(), Status::Grace);
    assert_eq!(second.open("g", share::READ, share::NONE), Err(Status::Grace));
    assert_eq!(
        second.call(&[Operation::PutRootFh, Operation::Remove(b"f")]).status(),
        Status::Grace
    );

    let first = site.connect(1, [0; 8]);
    assert_eq!(first.write(&old, 0, b"x"), Status::BadStateid);
    let held = first.reclaim(&old.handle).unwrap();
    let lock = LockArgs { reclaim: true, ..locking(&held, Write, 0, 1) };
    assert_eq!(first.on(&held.handle, Operation::Lock(lock)).status(), Status::Ok);
    first.complete_reclaim();
    assert!(!site.nfs4.counts().in_grace);
    assert_eq!(second.lock(&wanted, Write, 0, 1).status(), Status::Denied);
    assert_eq!(first.reclaim(&old.handle), Err(Status::NoGrace));

    let site = site.restart();
    site.connect(1, [0; 8]).reclaim(&old.handle).unwrap();
}

#[test]
fn there_is_no_grace_when_nobody_had_state() {
    let site = Site::new();
    let (_idle, tidy) = (site.mount(1), site.mount(2));
    tidy.close(&tidy.file("f"));
    tidy.call(&[Operation::DestroySession(tidy.session)]);
    site.finish(Pending::new(2, &[Operation::DestroyClientid(tidy.client_id)], b""));
    site.restart().mount(3).file("f");
}

#[test]
fn a_client_whose_state_went_to_another_cannot_reclaim() {
    let site = Site::new();
    let (expired, other) = (site.mount(1), site.mount(2));
    let old = expired.file("f");
    expired.lock(&old, Write, 0, 1).get::<Stateid>();
    site.pass(LEASE / 2);
    let wanted = other.file("f");
    site.pass(LEASE / 2);
    other.lock(&wanted, Write, 0, 1).get::<Stateid>();
    let site = site.restart();
    assert_eq!(site.connect(1, [0; 8]).reclaim(&old.handle), Err(Status::NoGrace));
    site.connect(2, [0; 8]).reclaim(&old.handle).unwrap();
}

#[test]
fn a_client_that_missed_one_grace_period_cannot_use_the_next() {
    let (site, old) = restarted(&[1]);
    site.pass(GRACE - SECOND);
    let newcomer = site.mount(2);
    assert_eq!(newcomer.open("f", share::BOTH, share::NONE), Err(Status::Grace));
    site.pass(SECOND);
    newcomer.file("f");
    let site = site.restart();
    assert_eq!(site.connect(1, [0; 8]).reclaim(&old.handle), Err(Status::NoGrace));
}

#[test]
fn grace_lasts_while_reclaims_arrive_but_at_most_a_lease_longer() {
    let (site, old) = restarted(&[1]);
    site.pass(GRACE - SECOND);
    let slow = site.connect(1, [0; 8]);
    for _ in 0..LEASE.as_secs() {
        slow.reclaim(&old.handle).unwrap();
        site.pass(SECOND);
    }
    site.pass(SECOND);
    assert_eq!(slow.reclaim(&old.handle), Err(Status::NoGrace));
}

#[test]
fn a_restart_within_grace_forgets_nobody() {
    let (site, old) = restarted(&[1, 2]);
    site.mount(2);
    let site = site.restart();
    site.connect(1, [0; 8]).reclaim(&old.handle).unwrap();
}

#[test]
fn evicting_the_last_awaited_client_ends_grace() {
    let (site, _) = restarted(&[1]);
    let [awaited] = &site.nfs4.clients()[..] else { panic!("not one client") };
    assert_eq!((&awaited.name[..], awaited.address), ("h1", None));
    assert!(site.nfs4.evict(awaited.id));
    site.finish_chores();
    site.mount(2).file("f");
}

#[test]
fn a_list_that_cannot_be_written_never_names_too_many() {
    let site = Site::new();
    let evicted = site.mount(1);
    let old = evicted.file("f");
    std::fs::create_dir(site.path("state/clients.new")).unwrap();
    site.nfs4.evict(evicted.client_id);
    site.finish_chores();
    site.mount(2).file("f");
    let site = site.restart();
    assert_eq!(site.connect(1, [0; 8]).reclaim(&old.handle), Err(Status::NoGrace));
}

#[test]
fn the_server_keeps_its_owner_and_scope() {
    let identity = |site: &Site| {
        let answer = site.exchange(1, [0; 8]);
        let result: ExchangeIdResult = answer.get();
        (result.server_major_id.to_vec(), result.server_scope.to_vec())
    };
    let site = Site::new();
    assert_ne!(identity(&site), identity(&Site::new()));
    assert_eq!(identity(&site), identity(&site.restart()));
}
