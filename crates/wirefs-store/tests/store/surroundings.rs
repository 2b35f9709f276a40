//! What the host does beside the server: local programs, mount options and attributes of files.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use wirefs_store::*;

use crate::served::*;

#[test]
fn the_parent_of_a_folder_deeper_than_any_path_is_found() {
    let mut served = in_memory();
    let mut folders = vec![served.root()];
    for depth in 0..2100 {
        let made = served.worker().make(&folders[depth], b"d", Special::Directory, &mode(0o755));
        folders.push(made.unwrap().handle);
    }
    assert_eq!(served.worker().parent(&folders[2100]).unwrap().unwrap().handle, folders[2099]);
    // The standard library would need a descriptor for each level.
    served.folder.disable_cleanup(true);
    run("rm", &["-r"], served.folder.path());
}

#[test]
fn the_search_for_a_removed_file_never_costs_a_new_one_its_handle() {
    for served in everywhere() {
        let gone: Vec<_> = (0..50).map(|it| served.put(&format!("old/{it}"), b"old")).collect();
        let served = served.restart(|folder, _| fs::remove_dir_all(folder.join("old")).unwrap());
        let (cache, Served { export, identity, options, .. }) = (served.store.cache(), &served);
        let options = *options;
        let made: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(move || {
                let patience = Patience::MayWait;
                let asker = Context { cache: &cache, export, identity, options, patience };
                // ext4 says this while the inode's number is being reused, and clients ask again.
                let is_final = |answer: &_| *answer != Err(Error::Os(Errno::NOMEM));
                for file in &gone {
                    let answer = std::iter::repeat_with(|| asker.attributes(file)).find(is_final);
                    assert_eq!(answer, Some(Err(Error::Stale)));
                }
            });
            (0..50).map(|it| served.put(&format!("new/{it}"), b"new")).collect()
        });
        let served = served.restart(|folder, _| {
            fs::rename(folder.join("new"), folder.join("moved")).unwrap();
        });
        made.iter().for_each(|file| assert_eq!(served.contents(file).unwrap(), b"new"));
    }
}

#[test]
fn a_listing_meets_each_old_name_once_while_a_local_program_adds_more() {
    for served in everywhere() {
        let folder = served.path("");
        (0..2000).for_each(|it| fs::write(folder.join(format!("old{it}")), "").unwrap());
        let (mut names, mut cookie) = (Vec::new(), 0);
        for page in 0.. {
            let mut room = 100;
            let listed = served.worker().list(&served.root(), cookie, false, &mut |entry| {
                room -= 1;
                if room > 0 {
                    cookie = entry.cookie;
                    names.extend(entry.name.starts_with(b"old").then(|| entry.name.to_vec()));
                }
                room > 0
            });
            if listed.unwrap().eof {
                break;
            }
            fs::write(folder.join(format!("new{page}")), "").unwrap();
        }
        let count = names.len();
        names.sort_unstable();
        names.dedup();
        assert_eq!((count, names.len()), (2000, 2000));
    }
}

#[test]
fn a_program_that_was_read_or_written_can_be_run() {
    for served in everywhere() {
        fs::copy("/bin/true", served.path("true")).unwrap();
        let (file, worker) = (served.find("true"), served.worker());
        let runs = || std::process::Command::new(served.path("true")).status().is_ok();
        let _shared = worker.lock_file(&file, LockKind::Shared).unwrap();
        let start = served.contents(&file).unwrap();
        // Another test's child may have inherited the copy's descriptor for a moment.
        eventually("the program runs while it is read and locked", runs);
        write(worker, &file, &start[..4]).unwrap();
        eventually("the written program is let go", runs);
    }
}

#[test]
#[ignore = "needs root"]
fn a_noexec_mount_does_not_bind_clients_and_an_append_only_file_refuses_them_at_open() {
    let work = tempfile::tempdir().unwrap();
    let image = work.path().join("image");
    fs::File::create(&image).unwrap().set_len(32 << 20).unwrap();
    run("mkfs.ext4", &["-q", "-b", "4096"], &image);
    let disk =
        Mounted::at(work.path().join("disk"), &["-o", "loop,noexec", image.to_str().unwrap()]);
    let (served, user) = (Served::within(&disk.0), Identity::new(1000, 1000, &[]));
    let file = served.put("file", b"first");
    run("chmod", &["777"], &served.path("file"));
    assert!(served.user(&user).access(&file).unwrap().0.execute);
    assert_eq!(served.worker().limits(&file).unwrap().max_file_bytes, (16 << 40) - 4096);

    run("chattr", &["+a"], &served.path("file"));
    let opened = served.worker().check_open(&file, false, true);
    let may_write = served.worker().access(&file).unwrap().0.write;
    run("chattr", &["-a"], &served.path("file"));
    assert_eq!((opened, may_write), (failure(Errno::ACCESS), false));
}

#[test]
#[ignore = "needs root"]
fn a_write_clears_set_group_id_unless_the_writer_is_in_the_group() {
    for served in everywhere() {
        let file = served.put("file", b"data");
        for (group, writers_group, kept) in [(0, 1000, 0), (2000, 1000, 0), (2000, 2000, 0o2000)] {
            chown(served.path("file"), None, Some(group)).unwrap();
            served.worker().set_attributes(&file, &mode(0o2666), None).unwrap();
            write(served.user(&Identity::new(1000, writers_group, &[])), &file, b"x").unwrap();
            assert_eq!(fs::metadata(served.path("file")).unwrap().mode() & 0o2000, kept);
        }
    }
}
