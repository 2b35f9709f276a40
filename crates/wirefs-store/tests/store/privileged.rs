//! Acting as other users, and file systems mounted within an export.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use wirefs_store::*;

use crate::served::*;

#[test]
#[ignore = "needs root"]
fn modes_hold_for_each_caller_on_one_cached_file() {
    for served in everywhere() {
        let identities =
            [(1000, 1000, 5), (1001, 1001, 1000), (1002, 1002, 5), (u32::MAX, u32::MAX, 5)];
        let identities = identities.map(|(uid, gid, group)| Identity::new(uid, gid, &[group]));
        let [owner, member, stranger, nobody] = identities.each_ref().map(|who| served.user(who));
        let file = owner
            .create(&served.root(), b"file", CreateMode::Guarded, &mode(0o440))
            .unwrap()
            .handle;
        let status = fs::metadata(served.path("file")).unwrap();
        assert_eq!((status.uid(), status.gid()), (1000, 1000));

        assert_eq!(write(owner, &file, b"data"), Ok(4));
        assert_eq!(
            owner.access(&file).unwrap().0,
            Access { read: true, write: false, execute: false }
        );
        assert_eq!(owner.check_open(&file, true, true), failure(Errno::ACCESS));
        assert_eq!(contents(member, &file).unwrap(), b"data");
        assert_eq!(write(member, &file, b"x"), failure(Errno::ACCESS));
        assert_eq!(contents(stranger, &file), failure(Errno::ACCESS));
        assert_eq!(contents(nobody, &file), failure(Errno::ACCESS));
        assert_eq!(member.set_attributes(&file, &mode(0o777), None), failure(Errno::PERM));
        let giving = NewAttributes { uid: Some(0), ..NewAttributes::default() };
        assert_eq!(owner.set_attributes(&file, &giving, None), failure(Errno::PERM));

        owner.set_attributes(&file, &mode(0o401), None).unwrap();
        assert_eq!(contents(member, &file), failure(Errno::ACCESS));
        assert_eq!(contents(stranger, &file).unwrap(), b"data");
        run("chmod", &["400"], &served.path("file"));
        eventually("a local chmod holds", || contents(stranger, &file) == failure(Errno::ACCESS));

        let folder =
            owner.make(&served.root(), b"own", Special::Directory, &mode(0o700)).unwrap().handle;
        assert_eq!(stranger.lookup(&folder, b"x"), failure(Errno::ACCESS));
        assert_eq!(stranger.remove(&folder, b"x", None), failure(Errno::ACCESS));
        assert_eq!(stranger.list(&folder, 0, false, &mut |_| true), failure(Errno::ACCESS));
        owner.create(&folder, b"inside", CreateMode::Guarded, &mode(0o644)).unwrap();
        owner.set_attributes(&folder, &mode(0o744), None).unwrap();
        let mut details = Vec::new();
        let mut each = |entry: &Entry<'_>| {
            details.push(entry.details);
            true
        };
        stranger.list(&folder, 0, true, &mut each).unwrap();
        assert_eq!(details, [Some(failure(Errno::ACCESS))]);
        assert_eq!(
            owner.make(&folder, b"disk", Special::Block(8, 0), &mode(0o600)),
            failure(Errno::PERM)
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_lock_takes_the_right_to_read_or_write_unless_the_export_waives_that() {
    let (mut served, stranger) = (in_memory(), Identity::new(1000, 1000, &[]));
    let file = served.put("file", b"");
    for (mode, checks_lockers, verdict) in [
        ("604", true, Ok(())),
        ("602", true, Ok(())),
        ("600", true, failure(Errno::ACCESS)),
        ("600", false, Ok(())),
    ] {
        run("chmod", &[mode], &served.path("file"));
        served.options.checks_lockers = checks_lockers;
        assert_eq!(served.user(&stranger).check_lock(&file, LockKind::Exclusive), verdict);
    }
}

#[test]
#[ignore = "needs root"]
fn a_users_write_clears_set_id_bits_and_roots_does_not() {
    for served in everywhere() {
        let (file, identity) = (served.put("file", b"data"), Identity::new(1000, 1000, &[]));
        let mode_after = |context| {
            run("chmod", &["6777"], &served.path("file"));
            write(context, &file, b"x").unwrap();
            fs::metadata(served.path("file")).unwrap().mode() & 0o7777
        };
        for _ in 0..2 {
            assert_eq!(mode_after(served.worker()), 0o6777);
            assert_eq!(mode_after(served.user(&identity)), 0o777);
            served.user(&identity).access(&file).unwrap();
            assert_eq!(mode_after(served.user(&identity)), 0o777);
        }
        let touch = NewAttributes { modified: Some(SetTime::Now), ..NewAttributes::default() };
        served.user(&identity).set_attributes(&file, &touch, None).unwrap();

        run("chmod", &["6777"], &served.path("file"));
        let shorter = NewAttributes { size: Some(1), ..NewAttributes::default() };
        let change = served.user(&identity).set_attributes(&file, &shorter, None).unwrap();
        assert_eq!(change.after.mode & 0o7777, 0o777);
    }
}

#[test]
#[ignore = "needs root"]
fn acls_hold_and_are_inherited_in_place_of_the_umask() {
    let (served, identity) = (in_memory(), Identity::new(1000, 1000, &[]));
    chown(served.path(""), Some(1), None).unwrap();
    run("setfacl", &["-m", "default:user:1000:rw,default:other:-"], &served.path(""));
    let new = NewAttributes { umask: 0o077, ..mode(0o666) };
    let file =
        served.worker().create(&served.root(), b"file", CreateMode::Guarded, &new).unwrap().handle;
    assert_eq!(write(served.user(&identity), &file, b"x"), Ok(1));
    assert_eq!(
        write(served.user(&Identity::new(1001, 1000, &[])), &file, b"x"),
        failure(Errno::ACCESS)
    );
}

#[test]
#[ignore = "needs root"]
fn a_loop_that_keeps_its_credentials_decides_rights_and_leaves_changes_to_workers() {
    let (served, identity) = (in_memory(), Identity::new(1000, 1000, &[]));
    let (root, file, worker) = (served.root(), served.put("file", b"data"), served.user(&identity));
    served.worker().set_attributes(&file, &mode(0o644), None).unwrap();
    // The loop inherits this thread's credentials, so they are put back as a new store leaves them.
    drop(in_memory());
    let (cache, mode_now) =
        (served.store.cache(), || served.worker().attributes(&file).unwrap().mode);
    let user = Context { cache: &cache, patience: Patience::Inline, ..worker };
    let superuser = Context { identity: &served.identity, ..user };
    let on_loop = |calls: &(dyn Fn() + Sync)| {
        let credentials = || {
            let status = fs::read_to_string("/proc/thread-self/status").unwrap();
            let is_credential = |line: &&str| {
                ["Uid", "Gid", "Groups", "Cap"].iter().any(|key| line.starts_with(key))
            };
            status.lines().filter(is_credential).collect::<String>()
        };
        let run = || {
            wirefs_sys::files::keep_credentials();
            let before = credentials();
            calls();
            assert_eq!(credentials(), before);
        };
        std::thread::scope(|scope| scope.spawn(run).join().unwrap());
    };
    on_loop(&|| {
        assert_eq!(contents(user, &file).unwrap(), b"data");
        assert_eq!(user.lookup(&root, b"file").unwrap().handle, file);
        assert_eq!(user.access(&file).unwrap().0, Access { read: true, ..Access::default() });
        assert_eq!(user.check_open(&file, true, false), Ok(()));
        assert_eq!(user.check_open(&file, true, true), failure(Errno::ACCESS));
        assert_eq!(
            user.create(&root, b"new", CreateMode::Guarded, &mode(0)),
            Err(Error::WouldBlock)
        );
        assert!(superuser.create(&root, b"new", CreateMode::Guarded, &mode(0)).is_ok());
        assert_eq!(superuser.set_attributes(&file, &mode(0o6777), None), Err(Error::WouldBlock));
    });
    served.worker().set_attributes(&file, &mode(0o6777), None).unwrap();
    contents(worker, &file).unwrap();
    write(worker, &file, b"").unwrap();
    drop(in_memory());
    on_loop(&|| {
        assert_eq!(contents(user, &file).unwrap(), b"data");
        assert_eq!(write(superuser, &file, b"x"), Err(Error::WouldBlock));
        assert_eq!(write(user, &file, b"x"), Err(Error::WouldBlock));
    });
    write(worker, &file, b"x").unwrap();
    assert_eq!(mode_now(), 0o777);
}

#[test]
#[ignore = "needs root"]
fn a_nested_mount_is_entered_only_with_crossmnt() {
    for mut served in everywhere() {
        let above = served.put("above/nested/covered", b"").fsid();
        let mounted = Mounted::at(served.path("above/nested"), &["-t", "tmpfs", "nested"]);
        served.options.crossmnt = true;
        let (file, nested) =
            (served.put("above/nested/a/file", b"inside"), served.find("above/nested"));
        let (inner, folder) = (served.find("above/nested/a"), served.find("above"));
        assert_ne!(file.fsid(), above);
        assert_eq!(served.worker().link(&file, &folder, b"link"), failure(Errno::XDEV));

        let mut served = served.restart(|_, _| {});
        assert_eq!(served.contents(&file), Err(Error::Stale));
        match served.worker().lookup(&folder, b"nested") {
            Ok(covered) => assert!(served.worker().lookup(&covered.handle, b"covered").is_ok()),
            refused => assert_eq!(refused, failure(Errno::ACCESS)),
        }
        served.options.crossmnt = true;
        assert_eq!(served.contents(&file).unwrap(), b"inside");
        let parent = |of| served.worker().parent(of).unwrap().unwrap().handle;
        assert_eq!([parent(&inner), parent(&nested)], [nested, folder]);
        let mut listed = Vec::new();
        let mut each = |entry: &Entry<'_>| {
            listed.push(entry.details.unwrap().unwrap().handle);
            true
        };
        served.worker().list(&folder, 0, true, &mut each).unwrap();
        assert_eq!(listed, [nested]);
        eventually("the idle mount is let go", || served.descriptors_on("above/nested") == 0);

        let own = served.store.add_export(&served.path("above/nested"), None).unwrap();
        assert!(own.is_mount_point() && !served.export.is_mount_point());
        assert_eq!(served.find("above/nested"), own.root());
        // The folder can be deleted only once nothing is mounted in it.
        drop(mounted);
    }
}
