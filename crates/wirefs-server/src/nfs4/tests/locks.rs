use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use wirefs_proto::nfs4::callback::CallbackOperation;
use wirefs_store::{Context, Identity, LockFile, LockKind, Options, Store};
use wirefs_sys::Patience;

use super::site::LockType::{Read, Write, WriteWaiting};
use super::site::*;

fn obstacle(answer: &Answer) -> (u64, u64, u64, LockType) {
    assert_eq!(answer.status(), Status::Denied);
    let LockDenied { offset, length, lock_type, owner } = answer.body().get().unwrap();
    (owner.client_id, offset, length, lock_type)
}

fn unlock(host: &Host<'_>, file: &Opened, stateid: Stateid, offset: u64, length: u64) -> Stateid {
    let args = UnlockArgs { lock_type: Read, seqid: 0, stateid, offset, length };
    host.on(&file.handle, Operation::Unlock(args)).get()
}

/// Another descriptor of `data/f`, as a local process would have.
fn local_locker(site: &Site) -> (Store, LockFile) {
    let store = Store::open(&site.path("other-state")).unwrap();
    let export = store.add_export(&site.path("data"), None).unwrap();
    let identity = Identity::new(rustix::process::geteuid().as_raw(), 0, &[]);
    let options = Options::default();
    let (cache, patience) = (&store.cache(), Patience::MayWait);
    let files = Context { cache, export: &export, identity: &identity, options, patience };
    let locker = files
        .lock_file(&files.lookup(&export.root(), b"f").unwrap().handle, LockKind::Exclusive)
        .unwrap();
    (store, locker)
}

#[test]
fn an_open_keeps_its_stateid_and_counts_by_one() {
    let site = Site::new();
    let host = site.mount(1);
    let reading = host.open("f", share::READ, share::NONE).unwrap();
    assert_eq!(host.write(&reading, 0, b"x"), Status::OpenMode);
    let both = host.open("f", share::WRITE, share::NONE).unwrap();
    assert_eq!((reading.stateid.seqid, both.stateid), (1, Stateid { seqid: 2, ..reading.stateid }));
    assert_eq!(host.write(&reading, 0, b"x"), Status::OldStateid);
    assert_eq!(host.write(&both, 0, b"x"), Status::Ok);

    let args = DowngradeArgs { stateid: both.stateid, seqid: 0, access: share::READ, deny: 0 };
    let stateid = host.on(&both.handle, Operation::OpenDowngrade(args)).get();
    let downgraded = Opened { stateid, ..both };
    assert_eq!((stateid.seqid, host.write(&downgraded, 0, b"x")), (3, Status::OpenMode));
    assert_eq!(host.close(&downgraded), Status::Ok);
    assert_eq!(host.write(&downgraded, 0, b"x"), Status::BadStateid);
}

#[test]
fn a_stateid_serves_only_its_client_and_its_file() {
    let site = Site::new();
    let (host, other) = (site.mount(1), site.mount(2));
    let (f, g) = (host.file("f"), host.file("g"));
    assert_eq!(other.write(&f, 0, b"x"), Status::BadStateid);
    assert_eq!(other.close(&f), Status::BadStateid);
    assert_eq!(host.write(&Opened { handle: g.handle, ..f }, 0, b"x"), Status::BadStateid);
}

#[test]
fn a_share_reservation_stops_opens_truncation_and_anonymous_writes() {
    let site = Site::new();
    let (host, other) = (site.mount(1), site.mount(2));
    let held = host.open("f", share::BOTH, share::WRITE).unwrap();
    host.write(&held, 0, b"kept");
    assert_eq!(other.open("f", share::WRITE, share::NONE), Err(Status::ShareDenied));
    assert_eq!(other.open("f", share::READ, share::READ), Err(Status::ShareDenied));
    let attributes = Fattr { mask: Bitmap::of(&[attr::SIZE]), values: &[0; 8] };
    let create = Some(CreateHow::Unchecked { attributes });
    let truncating = OpenArgs { create, access: share::READ, ..creating("f") };
    assert_eq!(other.open_with(&other.find("").unwrap(), truncating), Err(Status::ShareDenied));
    let anonymous = Opened { stateid: Stateid::ANONYMOUS, ..held.clone() };
    assert_eq!(other.write(&anonymous, 0, b"lost"), Status::Locked);
    assert_eq!(std::fs::read(site.path("data/f")).unwrap(), b"kept");
    other.open("f", share::READ, share::NONE).unwrap();
    host.close(&held);
    assert_eq!(other.write(&anonymous, 0, b"mine"), Status::Ok);
}

#[test]
fn locks_exclude_other_clients_until_unlocked_or_closed() {
    let site = Site::new();
    let (host, other) = (site.mount(1), site.mount(2));
    let (mine, theirs) = (host.file("f"), other.file("f"));
    let stateid = host.lock(&mine, Write, 10, u64::MAX).get();
    assert_eq!(obstacle(&other.lock(&theirs, Read, 0, 11)), (host.client_id, 10, u64::MAX, Write));
    assert_eq!(host.call(&[Operation::FreeStateid(stateid)]).status(), Status::LocksHeld);
    unlock(&host, &mine, stateid, 20, 10);
    assert_eq!(other.lock(&theirs, Write, 20, 10).status(), Status::Ok);
    assert_eq!(obstacle(&other.lock(&theirs, Write, 19, 1)), (host.client_id, 10, 10, Write));
    assert_eq!(site.nfs4.counts().locks, 3);
    host.close(&mine);
    assert_eq!(other.lock(&theirs, Write, 0, u64::MAX).status(), Status::Ok);
    for (offset, length) in [(0, 0), (2, u64::MAX - 1)] {
        assert_eq!(other.lock(&theirs, Write, offset, length).status(), Status::Inval);
    }
}

#[test]
fn locks_conflict_with_local_ones_both_ways() {
    let site = Site::new();
    let (host, other) = (site.mount(1), site.mount(2));
    let (mine, theirs) = (host.file("f"), other.file("f"));
    let (_store, local) = local_locker(&site);
    let is_free = |offset| local.test(LockKind::Exclusive, offset, 1).unwrap().is_none();
    local.lock(LockKind::Exclusive, 100, 5).unwrap();
    assert_eq!(obstacle(&host.lock(&mine, Read, 0, u64::MAX)), (0, 100, 5, Write));

    let stateid = host.lock(&mine, Read, 0, 20).get();
    other.lock(&theirs, Read, 10, 20).get::<Stateid>();
    assert_eq!([0, 15, 29, 30].map(is_free), [false, false, false, true]);
    unlock(&host, &mine, stateid, 0, u64::MAX);
    assert_eq!([0, 9, 10, 29].map(is_free), [true, true, false, false]);
    assert!(site.nfs4.evict(other.client_id));
    site.finish_chores();
    assert!(is_free(10));
}

#[test]
fn locks_do_not_conflict_with_flock() {
    let site = Site::new();
    let host = site.mount(1);
    let (file, local) = (host.file("f"), std::fs::File::open(site.path("data/f")).unwrap());
    rustix::fs::flock(&local, rustix::fs::FlockOperation::NonBlockingLockExclusive).unwrap();
    assert_eq!(host.lock(&file, Write, 0, u64::MAX).status(), Status::Ok);
}

fn await_notice(host: &Host<'_>, file: &Opened) {
    host.answer_callback(|callback| {
        let CallbackOperation::NotifyLock { handle, owner } = callback else {
            panic!("{callback:?}")
        };
        assert_eq!((handle, owner.name), (&file.handle[..], &b"locker"[..]));
        None
    });
}

#[test]
fn a_blocking_lock_waits_a_little_and_is_then_called_back() {
    let site = Site::new();
    let (host, other) = (site.mount(1), site.mount_callable(2));
    let (mine, theirs) = (host.file("f"), other.file("f"));
    let stateid = host.lock(&mine, Write, 0, 2).get();
    let lock =
        [Operation::PutFh(&theirs.handle), Operation::Lock(locking(&theirs, WriteWaiting, 0, 1))];
    let mut waiting = other.prepare(&lock, b"", false);
    assert!(site.suspends(&mut waiting));
    let stateid = unlock(&host, &mine, stateid, 0, 1);
    assert!(!site.suspends(&mut waiting));
    assert_eq!(waiting.answer().status(), Status::Ok);

    assert_eq!(other.lock(&theirs, WriteWaiting, 1, 1).status(), Status::Denied);
    unlock(&host, &mine, stateid, 1, 1);
    await_notice(&other, &theirs);
}

#[test]
fn one_who_waits_for_a_local_program_is_told_to_ask_again() {
    let site = Site::new();
    std::fs::write(site.path("data/f"), "").unwrap();
    let ((_store, local), host) = (local_locker(&site), site.mount_callable(1));
    let file = host.file("f");
    local.lock(LockKind::Exclusive, 0, 1).unwrap();
    assert_eq!(host.lock(&file, WriteWaiting, 0, 1).status(), Status::Denied);
    site.pass(Duration::from_secs(1));
    await_notice(&host, &file);
}

#[test]
fn a_local_program_gets_a_silent_clients_lock() {
    for local_use in [None, Some("locks"), Some("writes")] {
        let site = Site::new();
        let host = site.mount(1);
        let file = host.file("f");
        host.lock(&file, Write, 0, 1).get::<Stateid>();
        let (_store, local) = local_locker(&site);
        let is_free = || local.test(LockKind::Exclusive, 0, 1).unwrap().is_none();
        site.pass(LEASE);
        assert!(is_free());
        match local_use {
            Some("locks") => assert_eq!(local.lock(LockKind::Exclusive, 0, 1), Ok(None)),
            Some(_) => {
                let before = local.changed();
                eventually(|| {
                    std::fs::write(site.path("data/f"), "x")
                        .ok()
                        .filter(|()| local.changed() != before)
                });
            }
            None => {}
        }
        let expected = if local_use.is_some() { Status::BadSession } else { Status::Ok };
        assert_eq!(host.write(&file, 0, b"y"), expected);
        assert!(local_use.is_some() || !is_free());
    }
}

#[test]
fn only_an_exclusive_lock_opens_the_file_for_writing() {
    let site = Site::new();
    std::fs::write(site.path("data/f"), "").unwrap();
    let has_writer = || {
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let mut own =
            descriptors.filter(|it| it.path().read_link().ok() == Some(site.path("data/f")));
        own.any(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0))
    };
    let (reader, writer) = (site.mount(1), site.mount(2));
    let reading = reader.open("f", share::READ, share::NONE).unwrap();
    reader.lock(&reading, Read, 0, 1).get::<Stateid>();
    assert!(!has_writer());
    let writing = writer.file("f");
    writer.lock(&writing, Write, 1, 1).get::<Stateid>();
    assert!(has_writer());
    let (_store, local) = local_locker(&site);
    let is_free = |offset| local.test(LockKind::Exclusive, offset, 1).unwrap().is_none();
    assert_eq!([0, 1].map(is_free), [false, false]);
    writer.close(&writing);
    assert_eq!([0, 1].map(is_free), [false, true]);
    drop((_store, local));
    reader.close(&reading);
    eventually(|| (!has_writer()).then_some(()));
}

#[test]
fn a_lock_needs_an_open_of_its_kind() {
    let site = Site::new();
    let host = site.mount(1);
    let file = host.open("f", share::READ, share::NONE).unwrap();
    assert_eq!(host.lock(&file, Write, 0, 1).status(), Status::OpenMode);
    assert_eq!(host.lock(&file, Read, 0, 1).status(), Status::Ok);
}

#[test]
fn the_administrator_sees_and_frees_locks() {
    let site = Site::new();
    let host = site.mount(1);
    host.lock(&host.file("f"), Write, 5, 10).get::<Stateid>();
    let [client] = &site.nfs4.clients()[..] else { panic!("not one client") };
    let [lock] = &client.locks[..] else { panic!("not one lock") };
    assert_eq!((client.id, &client.name[..], client.opens), (host.client_id, "h1", 1));
    assert_eq!((&lock.owner[..], lock.exclusive, lock.first, lock.last), ("locker", true, 5, 14));
    site.nfs4.forget_export(wirefs_store::ExportId(lock.export));
    let counts = site.nfs4.counts();
    assert_eq!((counts.clients, counts.opens, counts.locks), (1, 0, 0));
    assert!(!site.nfs4.evict(host.client_id + 1));
}
