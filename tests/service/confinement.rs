//! The exports hold on every request, whatever handle it carries.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use rustix::process::{Signal, geteuid};
use wirefs_proto::mount;
use wirefs_proto::nfs3::*;

use crate::site::Site;
use crate::wire::{Caller, place};

#[test]
fn a_handle_gives_another_client_only_what_its_own_entry_does() {
    let site = Site::new();
    let server = site.serve_exports("~/a -insecure 127.0.0.1(rw) 127.0.0.2(ro) 127.0.0.3(secure)");
    let mut owner = Caller::new(&server, 1);
    let root = owner.mount(&site.path("a")).unwrap();
    let file = owner.lookup(&root, "file").unwrap();
    owner.write(&file, "mine").unwrap();

    assert_eq!(Caller::new(&server, 2).read(&file).unwrap(), "mine");
    assert_eq!(Caller::new(&server, 2).write(&file, "ours"), Err(Status::Rofs));
    assert!(server.await_log("refused 127.0.0.2").contains("`rw`"));
    assert_eq!(Caller::new(&server, 3).read(&file), Err(Status::Perm));
    assert!(server.await_log("refused 127.0.0.3").contains("`insecure` at exports:1"));
    assert_eq!(Caller::new(&server, 4).read(&file), Err(Status::Access));
    assert_eq!(Caller::new(&server, 4).mount(&site.path("a")), Err(mount::Status::Access));
    assert!(server.await_log("refused 127.0.0.4").contains("`127.0.0.4(rw)` at exports:1"));
}

#[test]
fn a_read_only_export_takes_no_change_even_through_a_writable_one() {
    let site = Site::new();
    let server = site.serve_exports("~/a *(ro,insecure)\n~/b *(rw,insecure)");
    let mut caller = Caller::new(&server, 1);
    let [a, b] = ["a", "b"].map(|name| caller.mount(&site.path(name)).unwrap());
    let file = caller.lookup(&a, "file").unwrap();
    let (old, new, attributes) = (place(&a, "file"), place(&a, "new"), SetAttributes::default());
    let truncation = SetAttributes { size: Some(0), ..attributes };
    let node = Node { kind: FileType::Fifo, attributes, device: Device::default() };
    let object = Handle(&file);
    let refusals = [
        caller.create(&a, "new"),
        caller
            .call(Procedure::Setattr, &SetattrArgs { object, attributes: truncation, guard: None }),
        caller.call(Procedure::Mkdir, &MkdirArgs { place: new, attributes }),
        caller.call(Procedure::Symlink, &SymlinkArgs { place: new, attributes, target: b"x" }),
        caller.call(Procedure::Mknod, &MknodArgs { place: new, node }),
        caller.call(Procedure::Remove, &old),
        caller.call(Procedure::Rmdir, &place(&a, "sub")),
        caller.call(Procedure::Rename, &RenameArgs { from: old, to: new }),
        caller.call(Procedure::Link, &LinkArgs { file: object, place: new }),
    ];
    assert_eq!(refusals, [Err(Status::Rofs); 9]);

    let outside = place(&b, "new");
    for crossing in [
        caller.call(Procedure::Link, &LinkArgs { file: object, place: outside }),
        caller.call(Procedure::Rename, &RenameArgs { from: old, to: outside }),
        caller.call(Procedure::Rename, &RenameArgs { from: place(&b, "file"), to: old }),
    ] {
        assert!(matches!(crossing, Err(Status::Xdev | Status::Rofs)), "{crossing:?}");
    }
    assert_eq!(fs::read_to_string(site.path("a/file")).unwrap(), "in a");
    assert_eq!(fs::read_dir(site.path("a")).unwrap().count(), 2);
}

#[test]
fn no_name_or_link_leads_outside() {
    let site = Site::new();
    symlink(site.path("b"), site.path("a/folder-link")).unwrap();
    symlink("../b/file", site.path("a/file-link")).unwrap();
    let server = site.serve("a -o insecure,no_root_squash");
    let mut caller = Caller::new(&server, 1);
    caller.uid = 0;
    let root = caller.mount(&site.path("a")).unwrap();
    for path in ["", "b", "a/..", "a/../b", "a/sub/../../b", "a/folder-link", "a/folder-link/sub"] {
        let mounted = caller.mount(&site.path(path));
        assert!(mounted.is_err() || mounted.as_ref() == Ok(&root), "{path}");
    }
    let sub = caller.mount(&site.path("a/sub")).unwrap();
    assert_eq!(caller.lookup(&sub, "..").unwrap(), root);
    assert_eq!(caller.lookup(&root, "..").unwrap(), root);
    for name in ["../b", "sub/../../b", "folder-link/file", site.path("b").to_str().unwrap()] {
        assert!(caller.lookup(&root, name).is_err(), "{name}");
        assert!(caller.create(&root, &format!("{name}/new")).is_err(), "{name}");
    }

    let [folder, file] = ["folder-link", "file-link"].map(|it| caller.lookup(&root, it).unwrap());
    assert_eq!(caller.lookup(&folder, "file"), Err(Status::NotDir));
    assert_eq!(caller.create(&folder, "new"), Err(Status::NotDir));
    assert_eq!(
        (caller.read(&file), caller.write(&file, "x")),
        (Err(Status::Inval), Err(Status::Inval))
    );
    let attributes = SetAttributes { size: Some(0), mode: Some(0o600), ..SetAttributes::default() };
    let how = CreateHow::Unchecked(attributes);
    _ = caller
        .call(Procedure::Setattr, &SetattrArgs { object: Handle(&file), attributes, guard: None });
    _ = caller.call(Procedure::Create, &CreateArgs { place: place(&root, "file-link"), how });
    let target = fs::metadata(site.path("b/file")).unwrap();
    assert_eq!((target.len(), target.mode() & 0o777), (4, 0o666));
}

#[test]
fn a_handle_with_any_byte_changed_is_refused() {
    let site = Site::new();
    let server = site.serve("a b -o insecure");
    let mut caller = Caller::new(&server, 1);
    let root = caller.mount(&site.path("a")).unwrap();
    let file = caller.lookup(&root, "file").unwrap();
    assert_eq!(caller.read(&file).unwrap(), "in a");
    for index in 0..file.len() {
        let mut changed = file.clone();
        changed[index] ^= 1;
        let read = caller.read(&changed);
        assert!(matches!(read, Err(Status::Stale | Status::BadHandle)), "byte {index}: {read:?}");
    }
}

#[test]
fn root_is_squashed_or_else_everyone_is_the_ordinary_user_who_runs_the_server() {
    let site = Site::new();
    site.write("a/secret", "key", 0o660);
    let server = site.serve_exports(
        "~/a -rw,insecure,anonuid=77,anongid=88 127.0.0.1 127.0.0.2(no_root_squash) \
         127.0.0.3(all_squash)",
    );
    let user = (geteuid().as_raw(), rustix::process::getegid().as_raw());
    for (host, uid, owner) in [(2, 0, (0, 0)), (1, 0, (77, 88)), (1, 5, (5, 5)), (3, 5, (77, 88))] {
        let mut caller = Caller::new(&server, host);
        (caller.uid, caller.groups) = (uid, vec![0]);
        let (root, name) = (caller.mount(&site.path("a")).unwrap(), format!("{host}-{uid}"));
        caller.create(&root, &name).unwrap();
        let made = fs::metadata(site.path("a").join(&name)).unwrap();
        let expected = if geteuid().is_root() { owner } else { user };
        assert_eq!((made.uid(), made.gid()), expected, "{name}");
        let secret = caller.lookup(&root, "secret").unwrap();
        assert_eq!(caller.read(&secret).is_ok(), expected == user, "{name}");
    }
}

#[test]
fn a_reload_holds_for_handles_and_connections_that_are_in_use() {
    let site = Site::new();
    let server = site.serve_exports("~/a *(rw,insecure)");
    let mut caller = Caller::new(&server, 1);
    let root = caller.mount(&site.path("a")).unwrap();
    let file = caller.lookup(&root, "file").unwrap();

    site.export("~/b *(rw,insecure)\n~/a *(rw,insecure");
    server.signal(Signal::HUP);
    server.await_log("the old ones stay in force");
    let (status, _, log) = site.run("reload");
    assert!(status == 1 && log.contains("exports:2: "), "{log}");
    assert_eq!(caller.write(&file, "late"), Ok(()));
    assert!(caller.mount(&site.path("b")).is_err());

    site.export("~/a *(ro,insecure)");
    server.signal(Signal::HUP);
    server.await_log("reloaded the exports");
    assert_eq!(caller.write(&file, "lost"), Err(Status::Rofs));

    site.export("~/a *(rw,insecure,sec=none)");
    assert_eq!(site.run("reload").0, 1);
    assert_eq!(caller.read(&file), Err(Status::Access));

    site.export("~/b *(rw,insecure)");
    assert_eq!(site.run("reload"), (0, "1 export in force\n".into(), String::new()));
    assert_eq!(caller.read(&file), Err(Status::Stale));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap();
    let mut held = descriptors.filter_map(|descriptor| fs::read_link(descriptor.ok()?.path()).ok());
    assert_eq!(held.find(|path| path.starts_with(site.path("a"))), None);

    site.export("~/a *(rw,insecure)");
    assert_eq!(site.run("reload").0, 0);
    assert_eq!(caller.read(&file).unwrap(), "late");
}
