//! Making, listing, renaming and removing.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use wirefs_store::*;

use crate::served::*;

#[test]
fn each_way_to_create_meets_an_existing_name_in_its_own_way() {
    for served in everywhere() {
        let create =
            |name: &[u8], how, new| served.worker().create(&served.root(), name, how, &new);
        let first = create(b"file", CreateMode::Exclusive(*b"verifier"), mode(0o640)).unwrap();
        assert!(first.created && first.folder.before.change != first.folder.after.change);
        assert_eq!(fs::metadata(served.path("file")).unwrap().mode(), 0o100_640);
        let retry = create(b"file", CreateMode::Exclusive(*b"verifier"), mode(0o640)).unwrap();
        assert_eq!((retry.created, retry.handle), (true, first.handle));
        assert_eq!(
            create(b"file", CreateMode::Exclusive(*b"another!"), mode(0)),
            failure(Errno::EXIST)
        );
        assert_eq!(create(b"file", CreateMode::Guarded, mode(0)), failure(Errno::EXIST));

        write(served.worker(), &first.handle, b"data").unwrap();
        let met = create(b"file", CreateMode::Unchecked, mode(0o600)).unwrap();
        assert_eq!((met.created, met.attributes.size, met.attributes.mode), (false, 4, 0o640));
        assert_eq!(met.folder.before, met.folder.after);
        let truncating = NewAttributes { size: Some(0), ..NewAttributes::default() };
        assert_eq!(create(b"file", CreateMode::Unchecked, truncating).unwrap().attributes.size, 0);

        std::os::unix::fs::symlink("target", served.path("link")).unwrap();
        let through_link = create(b"link", CreateMode::Unchecked, truncating);
        assert_eq!(through_link, Err(Error::NotRegular(Kind::Symlink)));
        assert!(!served.path("target").exists());
        let masked =
            create(b"masked", CreateMode::Guarded, NewAttributes { umask: 0o027, ..mode(0o666) });
        assert_eq!(masked.unwrap().attributes.mode, 0o640);
    }
}

#[test]
fn folders_links_and_fifos_are_made_and_removed() {
    for served in everywhere() {
        let (context, root) = (served.worker(), served.root());
        let folder = context.make(&root, b"folder", Special::Directory, &mode(0o750)).unwrap();
        assert_eq!((folder.attributes.kind, folder.attributes.mode), (Kind::Directory, 0o750));
        let link = context.make(&folder.handle, b"\xff\n", Special::Symlink(b"../x"), &mode(0o777));
        assert_eq!(context.read_link(&link.unwrap().handle).unwrap().0, b"../x");
        let fifo = context.make(&root, b"fifo", Special::Fifo, &mode(0o600)).unwrap().handle;
        assert_eq!(served.contents(&fifo), Err(Error::NotRegular(Kind::Fifo)));
        assert_eq!(context.set_attributes(&fifo, &mode(0o640), None).unwrap().after.mode, 0o640);

        let file = served.create("file");
        assert_eq!(context.link(&file, &root, b"second").unwrap().attributes.links, 2);
        context.rename(&root, b"file", &root, b"second").unwrap();
        assert_eq!((served.find("second"), served.find("file")), (file, file));
        context.remove(&root, b"file", Some(false)).unwrap();
        eventually("FUSE has forgotten the old count", || {
            context.attributes(&file).unwrap().links == 1
        });

        assert_eq!(context.remove(&root, b"folder", None), failure(Errno::NOTEMPTY));
        assert_eq!(context.remove(&root, b"folder", Some(false)), failure(Errno::ISDIR));
        assert_eq!(context.remove(&root, b"second", Some(true)), failure(Errno::NOTDIR));
        context.remove(&folder.handle, b"\xff\n", None).unwrap();
        context.remove(&root, b"folder", None).unwrap();
        assert_eq!(context.lookup(&folder.handle, b"x"), Err(Error::Stale));
        assert_eq!(context.remove(&root, b"folder", None), failure(Errno::NOENT));
    }
}

#[test]
fn attributes_are_set_as_asked() {
    for served in everywhere() {
        let (context, file) = (served.worker(), served.put("file", b"0123456789"));
        let time = Time { seconds: 981_173_106, nanoseconds: 123_456_789 };
        let new = NewAttributes { size: Some(4), modified: Some(SetTime::To(time)), ..mode(0o604) };
        assert_eq!(context.set_attributes(&file, &new, Some(time)), Err(Error::NotSync));
        let guard = context.attributes(&file).unwrap().changed;
        let Change { before, after, .. } =
            context.set_attributes(&file, &new, Some(guard)).unwrap();
        assert_eq!((before.size, after.size, after.mode, after.modified), (10, 4, 0o604, time));

        let never = Some(SetTime::To(Time { seconds: 0, nanoseconds: (1 << 30) - 1 }));
        let bad = NewAttributes { accessed: never, ..mode(0) };
        assert_eq!(context.set_attributes(&file, &bad, None), failure(Errno::INVAL));

        let link =
            context.make(&served.root(), b"link", Special::Symlink(b"file"), &mode(0)).unwrap();
        let touch = NewAttributes { modified: Some(SetTime::Now), ..mode(0) };
        context.set_attributes(&link.handle, &touch, None).unwrap();
        let target = context.attributes(&file).unwrap();
        assert_eq!((target.mode, target.modified), (0o604, time));
    }
}

#[test]
fn a_read_only_export_refuses_every_change() {
    for mut served in everywhere() {
        let (root, file) = (served.root(), served.put("file", b"data"));
        write(served.worker(), &file, b"data").unwrap();
        served.options.writable = false;
        let context = served.worker();
        let span = Span { source_offset: 0, target_offset: 8, length: 1 };
        let emptying = NewAttributes { size: Some(0), ..NewAttributes::default() };
        for refusal in [
            write(context, &file, b"x").err(),
            context.create(&root, b"new", CreateMode::Unchecked, &mode(0o600)).err(),
            context.create(&root, b"file", CreateMode::Unchecked, &emptying).err(),
            context.make(&root, b"new", Special::Directory, &mode(0o700)).err(),
            context.link(&file, &root, b"new").err(),
            context.rename(&root, b"file", &root, b"new").err(),
            context.remove(&root, b"file", None).err(),
            context.set_attributes(&file, &mode(0), None).err(),
            context.set_xattr(&file, b"a", b"b", XattrMode::Either).err(),
            context.allocate(&file, 0, 1).err(),
            context.copy(&file, &file, span).err(),
            context.check_open(&file, true, true).err(),
        ] {
            assert_eq!(refusal, Some(Error::Os(Errno::ROFS)));
        }
        assert!(!context.access(&file).unwrap().0.write);
        assert_eq!(served.contents(&file).unwrap(), b"data");
    }
}

/// Up to 37 entries, and whether they were the last.
fn page(served: &Served, cookie: &mut u64) -> (Vec<(String, Found)>, bool) {
    let mut entries = Vec::new();
    let listed = served.worker().list(&served.root(), *cookie, true, &mut |entry| {
        assert!(entry.cookie > 2 && entry.kind.is_none_or(|kind| kind == Kind::Regular));
        if entries.len() == 37 {
            return false;
        }
        *cookie = entry.cookie;
        let name = String::from_utf8(entry.name.to_vec()).unwrap();
        entries.push((name, entry.details.unwrap().unwrap()));
        true
    });
    (entries, listed.unwrap().eof)
}

#[test]
fn a_listing_meets_each_name_once_while_names_are_removed_and_the_server_restarts() {
    for mut served in everywhere() {
        let mut left: BTreeSet<_> = (0..400).map(|number| format!("name-{number}")).collect();
        left.iter().for_each(|name| fs::write(served.path(name), name).unwrap());
        let mut cookie = 0;
        for round in 0.. {
            served.options.sync = false;
            let (entries, eof) = page(&served, &mut cookie);
            for (name, found) in entries {
                assert!(left.remove(&name), "{name} came twice");
                assert_eq!(served.contents(&found.handle).unwrap(), name.as_bytes());
                served.worker().remove(&served.root(), name.as_bytes(), None).unwrap();
            }
            if eof {
                break;
            }
            if round == 3 {
                served = served.restart(|_, _| {});
            }
        }
        assert_eq!(left, BTreeSet::new());
    }
}

#[test]
fn a_call_on_the_loop_finishes_or_changes_nothing() {
    for served in everywhere() {
        let (root, file) = (served.root(), served.put("file", b"data"));
        let snapshot = || {
            let describe = |entry: fs::DirEntry| {
                let status = entry.metadata().unwrap();
                (entry.file_name(), status.mode(), fs::read(entry.path()).ok())
            };
            fs::read_dir(served.path("")).unwrap().flatten().map(describe).collect::<BTreeSet<_>>()
        };
        type Call<'a> = &'a dyn Fn(Context<'_>) -> Option<Error>;
        let calls: [Call<'_>; 7] = [
            &|context| context.create(&root, b"new", CreateMode::Guarded, &mode(0o600)).err(),
            &|context| context.make(&root, b"folder", Special::Directory, &mode(0o700)).err(),
            &|context| context.write(&file, 0, b"other", Stability::File, true).err(),
            &|context| context.set_attributes(&file, &mode(0o640), None).err(),
            &|context| context.link(&file, &root, b"link").err(),
            &|context| context.rename(&root, b"link", &root, b"new").err(),
            &|context| context.remove(&root, b"new", None).err(),
        ];
        for call in calls {
            let before = snapshot();
            if let Some(error) = call(served.inline()) {
                assert_eq!((error, snapshot()), (Error::WouldBlock, before.clone()));
                assert_eq!(call(served.worker()), None);
            }
            assert_ne!(snapshot(), before);
        }
    }
}
