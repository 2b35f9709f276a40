use std::fs;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::time::Duration;

use wirefs_proto::nfs4::callback::CallbackOperation;

use super::site::*;

const BRIEFLY: u32 = share::WRITE | share::WANT_OPEN_XOR_DELEGATION | share::WANT_DELEGATED_TIMES;
const SECOND: Duration = Duration::from_secs(1);

fn site_with_file() -> Site {
    let site = Site::new();
    fs::write(site.path("data/f"), "old").unwrap();
    site
}

fn opening(root: &[u8], access: u32) -> [Operation<'_>; 2] {
    [Operation::PutFh(root), Operation::Open(OpenArgs { access, create: None, ..creating("f") })]
}

#[test]
fn readers_share_a_file_until_a_writer_comes() {
    let site = site_with_file();
    let (readers, writer) = ([site.mount_callable(1), site.mount_callable(2)], site.mount(3));
    let held = readers.each_ref().map(|host| host.delegation("f", share::READ).unwrap());
    let root = writer.find("").unwrap();
    let mut open = writer.prepare(&opening(&root, share::WRITE), b"", false);
    for (host, file) in readers.iter().zip(&held) {
        assert!(site.suspends(&mut open));
        assert_eq!(host.await_recall(), file.stateid);
        host.give_back(file);
    }
    assert_eq!(site.finish(open).status(), Status::Ok);
    assert_eq!(readers[0].delegation("f", share::READ), None);
}

#[test]
fn a_file_that_was_fought_over_is_not_delegated_for_30_seconds() {
    let site = site_with_file();
    let (reader, writer) = (site.mount_callable(1), site.mount(2));
    let held = reader.delegation("f", share::READ).unwrap();
    let root = writer.find("").unwrap();
    assert!(site.suspends(&mut writer.prepare(&opening(&root, share::WRITE), b"", false)));
    reader.give_back(&held);
    site.pass(29 * SECOND);
    assert_eq!(reader.delegation("f", share::READ), None);
    site.pass(2 * SECOND);
    assert!(reader.delegation("f", share::READ).is_some());
}

#[test]
fn a_holder_that_does_not_answer_delays_attributes_for_a_second() {
    let site = site_with_file();
    let (deaf, other) = (site.mount_callable(1), site.mount(2));
    let (held, asked) = (deaf.delegation("f", share::BOTH).unwrap(), site.now.get());
    let answer = other.on(&held.handle, Operation::Getattr(Bitmap::of(&[attr::SIZE])));
    assert_eq!((answer.get::<Attributes>().size, site.now.get() - asked), (Some(3), SECOND));
}

#[test]
fn a_program_is_not_kept_under_a_write_delegation() {
    let site = Site::new();
    let host = site.mount_callable(1);
    let held = host.delegation("f", share::BOTH).unwrap();
    let attributes = Fattr { mask: Bitmap::of(&[attr::MODE]), values: &[0, 0, 1, 0xed] };
    let chmod = Operation::Setattr(SetattrArgs { stateid: Stateid::ANONYMOUS, attributes });
    assert_eq!(host.on(&held.handle, chmod).status(), Status::Ok);
    assert_eq!(host.await_recall(), held.stateid);

    fs::File::options().write(true).create_new(true).mode(0o755).open(site.path("data/g")).unwrap();
    assert_eq!(host.delegation("g", share::BOTH), None);
}

#[test]
fn whatever_changes_a_file_waits_for_its_delegation() {
    let mode = Fattr { mask: Bitmap::of(&[attr::MODE]), values: &[0, 0, 1, 0x80] };
    let stateid = Stateid::ANONYMOUS;
    let set_xattr = SetXattrArgs { mode: SetXattrMode::Either, name: b"a", value: b"b" };
    let (file, root) =
        (&[Operation::PutRootFh, Operation::Lookup(b"f")][..], &[Operation::PutRootFh][..]);
    let (file_saved, root_saved) =
        ([file, &[Operation::SaveFh], root].concat(), [root, &[Operation::SaveFh]].concat());
    for (at, change) in [
        (root, Operation::Remove(b"f")),
        (&root_saved, Operation::Rename(RenameArgs { from: b"f", to: b"g" })),
        (&root_saved, Operation::Rename(RenameArgs { from: b"other", to: b"f" })),
        (&file_saved, Operation::Link(b"g")),
        (file, Operation::Setattr(SetattrArgs { stateid, attributes: mode })),
        (file, Operation::SetXattr(set_xattr)),
        (file, writing(stateid, 0, b"data")),
        (file, Operation::Deallocate(SpaceArgs { stateid, offset: 0, length: 1 })),
    ] {
        let site = site_with_file();
        fs::write(site.path("data/other"), "").unwrap();
        let (holder, other) = (site.mount_callable(1), site.mount(2));
        let held = holder.delegation("f", share::READ).unwrap();
        let before = fs::metadata(site.path("data/f")).unwrap();
        let mut call = other.prepare(&[at, &[change]].concat(), b"data", false);
        assert!(site.suspends(&mut call), "{change:?}");
        assert_eq!(fs::metadata(site.path("data/f")).unwrap().ctime_nsec(), before.ctime_nsec());
        assert_eq!(holder.await_recall(), held.stateid);
        holder.give_back(&held);
        assert!(matches!(site.finish(call).status(), Status::Ok | Status::NotSupp), "{change:?}");
    }
}

#[test]
fn a_local_program_waits_to_open_a_delegated_file() {
    for (access, local_writes) in [(share::READ, true), (share::BOTH, false)] {
        let site = site_with_file();
        let host = site.mount_callable(1);
        let held = host.delegation("f", access | share::WANT_OPEN_XOR_DELEGATION).unwrap();
        let mut options = fs::File::options();
        options.read(true).write(local_writes).custom_flags(libc::O_NONBLOCK);
        let refused = options.open(site.path("data/f")).unwrap_err();
        assert_eq!(refused.kind(), std::io::ErrorKind::WouldBlock);
        assert_eq!(host.await_recall(), held.stateid);
        host.give_back(&held);
        eventually(|| options.open(site.path("data/f")).ok());
    }
}

#[test]
fn local_changes_that_break_no_lease_are_noticed() {
    let changes: [fn(&Site) -> std::io::Result<()>; 5] = [
        |site| fs::remove_file(site.path("data/f")),
        |site| fs::rename(site.path("data/f"), site.path("data/g")),
        |site| fs::rename(site.path("data/other"), site.path("data/f")),
        |site| fs::hard_link(site.path("data/f"), site.path("data/g")),
        |site| fs::set_permissions(site.path("data/f"), fs::Permissions::from_mode(0o600)),
    ];
    for (change, access) in changes.iter().flat_map(|it| [(it, share::READ), (it, share::BOTH)]) {
        let site = site_with_file();
        fs::write(site.path("data/other"), "").unwrap();
        let host = site.mount_callable(1);
        let held = host.delegation("f", access | share::WANT_OPEN_XOR_DELEGATION).unwrap();
        change(&site).unwrap();
        assert_eq!(host.await_recall(), held.stateid);
        let claim = Claim::DelegatedHandle { delegation: held.stateid };
        let open =
            host.open_with(&held.handle, OpenArgs { access, create: None, claim, ..creating("") });
        host.give_back(&held);
        assert_eq!(host.read(&open.unwrap()), Ok(b"old".to_vec()));
    }
}

#[test]
fn the_holders_own_work_does_not_recall_a_write_delegation() {
    let site = Site::new();
    let host = site.mount_callable(1);
    let held = host.delegation("f", share::BOTH | share::WANT_OPEN_XOR_DELEGATION).unwrap();
    assert_eq!(site.nfs4.counts().opens, 0);
    assert_eq!((host.write(&held, 0, b"new"), host.read(&held)), (Status::Ok, Ok(b"new".to_vec())));
    let attributes = Fattr { mask: Bitmap::of(&[attr::MODE]), values: &[0, 0, 1, 0x80] };
    let chmod = Operation::Setattr(SetattrArgs { stateid: Stateid::ANONYMOUS, attributes });
    assert_eq!(host.on(&held.handle, chmod).status(), Status::Ok);
    let rename = Operation::Rename(RenameArgs { from: b"f", to: b"g" });
    assert_eq!(host.call(&[Operation::PutRootFh, Operation::SaveFh, rename]).status(), Status::Ok);
    let open = host.open("g", share::BOTH, share::NONE).unwrap();
    assert_eq!(host.lock(&open, LockType::Write, 0, 1).status(), Status::Ok);
    // Events arrive in order, so a recall for any of that would come before this one.
    let later = host.delegation("later", share::BOTH).unwrap();
    fs::remove_file(site.path("data/later")).unwrap();
    assert_eq!(host.await_recall(), later.stateid);
}

#[test]
fn a_writer_keeps_the_times_until_its_burst_is_over() {
    let site = Site::new();
    let (host, other) = (site.mount_callable(1), site.mount(2));
    let held = host.delegation("f", BRIEFLY).unwrap();
    let time = Some(Time { seconds: 1000, nanoseconds: 5 });
    let kept =
        Attributes { time_deleg_access: time, time_deleg_modify: time, ..Attributes::default() };

    let getattr = Operation::Getattr(Bitmap::of(&[attr::SIZE, attr::TIME_MODIFY]));
    let mut call = other.prepare(&[Operation::PutFh(&held.handle), getattr], b"", false);
    assert!(site.suspends(&mut call));
    host.answer_callback(|asked| {
        assert!(matches!(asked, CallbackOperation::Getattr { .. }));
        Some(Attributes { change: Some(1), size: Some(77), ..kept })
    });
    let answer = site.finish(call);
    let Attributes { size, time_modify, .. } = answer.get();
    assert_eq!((size, time_modify), (Some(77), time));

    site.pass(3 * SECOND);
    assert_eq!(host.await_recall(), held.stateid);
    let mut storage = Vec::new();
    let attributes = Fattr::new(&mut storage, &kept);
    let set =
        |stateid| host.on(&held.handle, Operation::Setattr(SetattrArgs { stateid, attributes }));
    assert_eq!(
        [Stateid::ANONYMOUS, held.stateid].map(|it| set(it).status()),
        [Status::BadStateid, Status::Ok]
    );
    assert_eq!(fs::metadata(site.path("data/f")).unwrap().mtime(), 1000);
}

#[test]
fn times_that_come_back_late_undo_nothing_that_their_holder_set() {
    let site = Site::new();
    let host = site.mount_callable(1);
    let at = |seconds| Time { seconds, nanoseconds: 0 };
    let stale = Attributes { time_deleg_modify: Some(at(1000)), ..Attributes::default() };
    let chosen = Some(SetTime::Client { time: at(500) });
    for (slot, name, change, pause, mtimes) in [
        (1, "utime", Attributes { time_modify_set: chosen, ..Attributes::default() }, 0, 500..501),
        (2, "truncate", Attributes { size: Some(1), ..Attributes::default() }, 3, 1001..i64::MAX),
    ] {
        let held = host.delegation(name, BRIEFLY).unwrap();
        site.pass(pause * SECOND);
        let (mut first, mut second) = Default::default();
        let set = |stateid, attributes| Operation::Setattr(SetattrArgs { stateid, attributes });
        let change = set(Stateid::ANONYMOUS, Fattr::new(&mut first, &change));
        let mut call = host.prepare_in(slot, &[Operation::PutFh(&held.handle), change]);
        assert!(site.suspends(&mut call));
        assert_eq!(host.await_recall(), held.stateid);
        let late = set(held.stateid, Fattr::new(&mut second, &stale));
        assert_eq!(host.on(&held.handle, late).status(), Status::Ok);
        host.give_back(&held);
        assert_eq!(site.finish(call).status(), Status::Ok);
        assert!(
            mtimes.contains(&fs::metadata(site.path(&format!("data/{name}"))).unwrap().mtime())
        );
    }
}

#[test]
fn a_client_that_ignores_a_recall_delays_others_for_less_than_a_lease() {
    let site = site_with_file();
    let (deaf, writer) = (site.mount_callable(1), site.mount(2));
    let held = deaf.delegation("f", share::READ).unwrap();
    let (root, asked) = (writer.find("").unwrap(), site.now.get());
    while site.finish(writer.prepare(&opening(&root, share::WRITE), b"", false)).status()
        == Status::Delay
    {
        deaf.call(&[]);
    }
    assert!((LEASE * 9 / 10..LEASE).contains(&(site.now.get() - asked)));
    assert_eq!(deaf.read(&held), Err(Status::DelegRevoked));
    assert_eq!(deaf.status_flags(), sequence_flags::RECALLABLE_STATE_REVOKED);
    assert_eq!(deaf.call(&[Operation::FreeStateid(held.stateid)]).status(), Status::Ok);
    assert_eq!((deaf.status_flags(), deaf.read(&held)), (0, Err(Status::BadStateid)));
}

#[test]
fn a_recall_that_nobody_waits_for_revokes_nothing() {
    let site = Site::new();
    let host = site.mount_callable(1);
    let held = host.delegation("f", BRIEFLY).unwrap();
    site.pass(3 * LEASE);
    assert_eq!(host.write(&held, 0, b"kept"), Status::Ok);
}

#[test]
fn a_recall_waits_for_a_new_back_channel() {
    let site = site_with_file();
    let host = site.mount_callable(1);
    let held = host.delegation("f", share::READ).unwrap();
    site.nfs4.connection_closed(host.number.into());
    assert_eq!(host.status_flags(), sequence_flags::CB_PATH_DOWN);
    assert_eq!(host.delegation("g", share::BOTH), None);
    fs::remove_file(site.path("data/f")).unwrap();
    let binding =
        Binding { session: host.session, direction: Direction::ForeOrBoth, rdma_mode: false };
    site.finish(Pending::new(host.number, &[Operation::BindConnToSession(binding)], b""));
    assert_eq!((host.await_recall(), host.status_flags()), (held.stateid, 0));
}

#[test]
fn none_is_granted_where_it_would_be_unsafe_or_unwanted() {
    let site = site_with_file();
    assert_eq!(site.mount(1).delegation("f", share::READ), None);
    let host = site.mount_callable(2);
    assert_eq!(host.delegation("f", share::READ | share::WANT_NO_DELEGATION), None);
    assert_eq!(host.delegation("f", share::BOTH), None);
    assert_eq!(host.delegation("only-written", share::WRITE), None);
    let _local = fs::File::create(site.path("data/busy")).unwrap();
    assert_eq!(host.delegation("busy", share::READ), None);
    site.export(&ONE_EXPORT.replace("rw", "rw,no_delegations"));
    assert_eq!(host.delegation("new", share::BOTH), None);
}

#[test]
fn one_file_under_two_exports_has_one_state() {
    let site = Site::with(
        &["a", "b"],
        "/a 192.0.2.0/24(rw,no_root_squash)\n/b 192.0.2.0/24(rw,no_root_squash)",
    );
    fs::write(site.path("a/f"), "").unwrap();
    fs::hard_link(site.path("a/f"), site.path("b/f")).unwrap();
    let (host, other) = (site.mount(1), site.mount(2));
    let denying = OpenArgs { deny: share::WRITE, ..creating("f") };
    host.open_with(&host.find("a").unwrap(), denying).unwrap();
    assert_eq!(other.open_with(&other.find("b").unwrap(), creating("f")), Err(Status::ShareDenied));
}

#[test]
fn a_delegation_is_reclaimed_with_the_locks_kept_under_it() {
    let site = Site::new();
    let old = site.mount_callable(1).delegation("f", share::BOTH).unwrap();
    site.mount(2).file("g");
    let site = site.restart();
    let host = site.connect_callable(1);
    let claim = Claim::Previous { delegation_type: delegation_type::WRITE };
    let answer =
        host.on(&old.handle, Operation::Open(OpenArgs { create: None, claim, ..creating("") }));
    let OpenResult { stateid, delegation, .. } = answer.get();
    assert!(matches!(delegation, Delegation::Write { recall: true, .. }));
    host.complete_reclaim();
    assert!(site.nfs4.counts().in_grace);
    assert_eq!(host.lock(&Opened { stateid, ..old }, LockType::Write, 0, 1).status(), Status::Ok);
}
