//! What stays open, and for how long.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, geteuid, setrlimit};
use wirefs_store::*;

use crate::served::*;

#[test]
fn idle_files_are_closed_although_their_thread_sleeps() {
    for served in everywhere() {
        let file = served.put("file", b"data");
        write(served.worker(), &file, b"more").unwrap();
        fs::remove_file(served.path("file")).unwrap();
        eventually("all is closed", || served.store.open_descriptors() == 0);
        assert!(!served.store.sweep());
        assert_eq!(served.contents(&file), Err(Error::Stale));
    }
}

#[test]
fn a_removed_file_is_closed_at_once_unless_it_is_held() {
    for served in everywhere() {
        let (context, root) = (served.worker(), served.root());
        let (dropped, held) = (served.put("dropped", b"1"), served.put("held", b"2"));
        served.contents(&dropped).unwrap();
        context.remove(&root, b"dropped", None).unwrap();
        assert_eq!(served.descriptors_on("dropped"), 0);

        let served = served.restart(|_, _| {});
        let hold = served.worker().hold(&held);
        served.worker().remove(&root, b"held", None).unwrap();
        eventually("the sweep rests", || !served.store.sweep());
        write(served.worker(), &held, b"still here").unwrap();
        assert_eq!(served.contents(&held).unwrap(), b"still here");
        drop(hold);
        eventually("all is closed", || served.store.open_descriptors() == 0);
        assert_eq!(served.contents(&held), Err(Error::Stale));
    }
}

#[test]
fn a_removed_export_keeps_no_descriptor() {
    for served in everywhere() {
        let file = served.put("folder/file", b"data");
        let (_hold, other_thread) = (served.worker().hold(&file), served.store.cache());
        write(served.worker(), &file, b"more").unwrap();
        contents(Context { cache: &other_thread, ..served.worker() }, &file).unwrap();
        assert_ne!(served.descriptors_on(""), 0);
        served.store.remove_export(&served.export);
        assert_eq!((served.descriptors_on(""), served.store.open_descriptors()), (0, 0));
        assert_eq!(served.contents(&file), Err(Error::Unavailable));
    }
}

/// Runs other tests of this program in a process of their own.
fn run_apart(arguments: &[&str], prepare: impl FnOnce(&mut Command) -> &mut Command) {
    let output = prepare(Command::new("/proc/self/exe").args(arguments)).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !said.contains(" 0 passed"), "{said}");
}

#[test]
fn many_files_stay_usable_under_a_low_descriptor_limit() {
    const NAME: &str = "descriptors::many_files_stay_usable_under_a_low_descriptor_limit";
    if std::env::var_os("WIREFS_TEST_APART").is_none() {
        return run_apart(&["--exact", NAME], |command| command.env("WIREFS_TEST_APART", "1"));
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
    for mut served in everywhere() {
        served.options.sync = false;
        let files: Vec<_> = (0..1000).map(|number| served.create(&number.to_string())).collect();
        let _holds: Vec<_> = files.iter().map(|file| served.worker().hold(file)).collect();
        served.worker().remove(&served.root(), b"0", None).unwrap();
        std::thread::scope(|scope| {
            for part in files.chunks(250) {
                let (served, cache) = (&served, served.store.cache());
                scope.spawn(move || {
                    let context = Context { cache: &cache, ..served.worker() };
                    part.iter()
                        .for_each(|file| assert!(write(context, file, file.as_bytes()).is_ok()));
                });
            }
        });
        files.iter().for_each(|file| assert_eq!(served.contents(file).unwrap(), file.as_bytes()));
        let locks: Vec<_> = files
            .iter()
            .map_while(|file| served.worker().lock_file(file, LockKind::Exclusive).ok())
            .collect();
        assert_eq!(locks.len(), 64);
        assert_eq!(
            served.worker().lock_file(&files[1], LockKind::Exclusive).err(),
            Some(Error::Os(Errno::NOLCK))
        );
    }
}

/// An ordinary user cannot open by handle, so the table of names does all the work.
#[test]
fn handles_also_last_for_an_ordinary_user() {
    run_apart(&["handles::", "names::"], |command| match geteuid().is_root() {
        true => command.uid(65534).gid(65534).current_dir("/").env_remove("TMPDIR"),
        false => command,
    });
}
