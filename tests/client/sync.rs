//! `wirefs sync`, as a user runs it.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;
use std::sync::mpsc;

use serde_json::Value;

use crate::commands::{chmod, fails, names, plant, snapshot, start, succeeds, write_all};
use crate::relay::{Kind, editing, editing_calls, replace, set_status};
use crate::site::{Site, VERSIONS, noise};

#[track_caller]
fn sync(site: &Site, arguments: &[&str]) -> Value {
    serde_json::from_slice(&succeeds(site, &[&["sync", "--json"], arguments].concat())).unwrap()
}

/// Copied, updated, deleted and unchanged.
fn counts(summary: &Value) -> [u64; 4] {
    ["copied", "updated", "deleted", "unchanged"].map(|key| summary[key].as_u64().unwrap())
}

fn files(top: &Path) -> Vec<String> {
    let files = snapshot(top).into_keys().filter(|path| !top.join(path).is_dir());
    files.map(|path| path.display().to_string()).collect()
}

fn rewrite_keeping_time(path: &Path, contents: &str) {
    let time = fs::metadata(path).unwrap().modified().unwrap();
    fs::write(path, contents).and(fs::File::open(path).unwrap().set_modified(time)).unwrap();
}

#[test]
fn a_tree_goes_every_way_and_a_second_run_moves_nothing() {
    for version in VERSIONS {
        let (site, other) = (Site::new(), Site::new());
        plant(&site.local.join("tree"));
        let rest = format!("tree/?version={version}");
        let (here, there) = (site.url(&rest), other.url(&rest));
        for (from, to, copy) in [
            ("tree", &*here, site.export.join("tree")),
            (&here, &there, other.export.join("tree")),
            (&there, "back/", site.local.join("back")),
        ] {
            assert_eq!(counts(&sync(&site, &[from, to])), [15, 0, 0, 0]);
            assert!(snapshot(&copy) == snapshot(&site.local.join("tree")), "{version} {copy:?}");
            assert!(fs::metadata(copy.join("sparse")).unwrap().blocks() * 512 < 3 << 20);
            let again = sync(&site, &["--delete", from, to]);
            assert_eq!((counts(&again), &again["sent_bytes"]), ([0, 0, 0, 15], &0.into()));
            assert_eq!(counts(&sync(&site, &["--checksum", from, to])), [0, 0, 0, 15]);
        }
    }
}

#[test]
fn only_what_differs_is_copied() {
    let site = Site::new();
    let (tree, url) = (site.local.join("tree"), site.url("tree"));
    write_all(&tree, &["longer", "newer", "mode", "same", "sub/sly"]);
    chmod(&tree.join("sub"), 0o555);
    sync(&site, &["tree", &url]);
    rewrite_keeping_time(&tree.join("longer"), "much longer");
    rewrite_keeping_time(&tree.join("sub/sly"), "SUB/SLY");
    fs::File::open(tree.join("newer")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    chmod(&tree.join("mode"), 0o400);

    let before = snapshot(&site.export);
    let plan = String::from_utf8(succeeds(&site, &["sync", "-n", "tree", &url])).unwrap();
    let mut lines: Vec<_> = plan.lines().collect();
    assert!(
        lines.pop().unwrap().starts_with("dry run: 2 copied (16 B), 1 updated, 0 deleted, 2 un")
    );
    lines.sort();
    assert_eq!(lines, ["copy longer", "copy newer", "update mode"]);
    assert!(snapshot(&site.export) == before);

    assert_eq!(counts(&sync(&site, &["tree", &url])), [2, 1, 0, 2]);
    assert_eq!(counts(&sync(&site, &["--checksum", "tree", &url])), [1, 0, 0, 4]);
    assert!(snapshot(&site.export.join("tree")) == snapshot(&tree));
    chmod(&tree.join("sub"), 0o755);
    chmod(&site.export.join("tree/sub"), 0o755);
}

#[test]
fn one_file_is_synced_to_a_name_or_into_a_folder() {
    let site = Site::new();
    write_all(&site.local, &["file"]);
    for (to, counted) in [("", [1, 0, 0, 0]), ("file", [0, 0, 0, 1]), ("other", [1, 0, 0, 0])] {
        assert_eq!(counts(&sync(&site, &["--delete", "file", &site.url(to)])), counted);
    }
    assert_eq!(names(&site.export), ["file", "other"]);
    fails(&site, &["sync", ".", &site.url("file")], 1, "not a folder");
    fails(&site, &["sync", "missing", &site.url("")], 1, "No such file");
    fails(&site, &["sync", "file", "other"], 2, "must be a URL");
}

#[test]
fn delete_spares_what_is_excluded_and_follows_no_link() {
    for is_upload in [true, false] {
        let site = Site::new();
        let (local, remote, url) = (site.local.join("t"), site.export.join("t"), site.url("t"));
        let (from, to, ends) =
            if is_upload { (local, remote, ["t", &url]) } else { (remote, local, [&url, "t"]) };
        write_all(&from, &["kept", "was-folder", "was-file/inner", "a.tmp", "cache/x"]);
        write_all(
            &to,
            &["extra", "old/deep/x", "was-folder/x", "was-file", "mixed/b.tmp", "mixed/c"],
        );
        write_all(to.parent().unwrap(), &["outside/x"]);
        symlink("../outside", to.join("link")).unwrap();
        let arguments =
            [&ends[..], &["--delete", "--exclude", "*.tmp", "--exclude=/cache/"]].concat();

        let before = snapshot(&to);
        let planned = sync(&site, &[&arguments[..], &["--dry-run"]].concat());
        assert!(snapshot(&to) == before);
        assert_eq!([counts(&planned), counts(&sync(&site, &arguments))], [[3, 0, 8, 0]; 2]);
        assert_eq!(files(&to), ["kept", "mixed/b.tmp", "was-file/inner", "was-folder"]);
        assert_eq!(names(&to.join("../outside")), ["x"]);
        let time = |top: &Path| fs::metadata(top).unwrap().modified().unwrap();
        assert_eq!(time(&to), time(&from));
    }
}

#[test]
fn nothing_is_deleted_without_the_option_or_after_an_error() {
    let site = Site::new();
    write_all(&site.export, &["a/good", "z/unreadable-one", "blocked"]);
    write_all(&site.local, &["extra", "a/extra", "z/extra", "blocked/x"]);
    fails(&site, &["sync", &site.url(""), "."], 1, "--delete would remove it");
    let all = files(&site.local);
    assert_eq!(all.len(), 6);

    let unlistable =
        editing(&site, |message, _| replace(message, b"unreadable-one", b"unreadable/one"));
    let url = site.url_at(unlistable.port, "");
    fails(&site, &["sync", "--delete", &url, "."], 1, "nothing more is deleted");
    assert_eq!(files(&site.local), all);

    fs::write(site.export.join("a/good"), "changed").unwrap();
    let unreadable = editing(&site, |message, call| call != Kind::Read || set_status(message, 5));
    let url = site.url_at(unreadable.port, "?version=3");
    fails(&site, &["sync", "--delete", &url, "."], 1, "nothing more is deleted");
    assert_eq!(files(&site.local), all);
}

#[test]
fn a_tree_inside_the_other_is_not_harmed() {
    let site = Site::new();
    write_all(&site.export, &["inner/file"]);
    let inner = site.export.join("inner").display().to_string();
    fails(&site, &["sync", "--delete", &inner, &site.url("")], 1, "will not delete the source");
    write_all(&site.export, &["inner/inner/other", "inner/copy/file"]);
    fails(&site, &["sync", "--delete", &inner, &site.url("")], 1, "it is the source");
    fails(&site, &["sync", &inner, &site.url("inner/copy")], 1, "into itself");
    assert_eq!(names(&site.export.join("inner")), ["copy", "file", "inner"]);
}

#[test]
fn a_list_limits_what_is_copied_and_deleted() {
    let site = Site::new();
    write_all(&site.local.join("t"), &["a/listed", "a/not", "b/all/x", "c/not"]);
    write_all(&site.export, &["extra", "a/extra", "b/extra"]);
    fs::write(site.local.join("list"), "./a/listed\r\n\r\nb/\r\n").unwrap();
    let arguments = ["--delete", "--files-from=list", "t", &site.url("")];
    assert_eq!(counts(&sync(&site, &arguments)), [2, 0, 1, 0]);
    assert_eq!(files(&site.export), ["a/extra", "a/listed", "b/all/x", "extra"]);
    fs::write(site.local.join("list"), "a/missing").unwrap();
    fails(&site, &[&["sync"], &arguments[..]].concat(), 1, "t/a/missing: --files-from names it");
}

#[test]
fn archive_keeps_owners_hard_links_and_extended_attributes() {
    // Before Linux 6.6, tmpfs has no such attributes.
    let site = Site::on_disk();
    let (tree, url) = (site.local.join("tree"), site.url("tree"));
    write_all(&tree, &["one", "sub/tagged"]);
    fs::hard_link(tree.join("one"), tree.join("sub/two")).unwrap();
    let tag = |path: &Path, name, value: &[u8]| {
        rustix::fs::setxattr(path, name, value, rustix::fs::XattrFlags::empty()).unwrap();
    };
    let tag_of = |path: &Path, name| {
        let mut value = [0; 9];
        rustix::fs::getxattr(path, name, &mut value).map(|len| value[..len].to_vec()).ok()
    };
    tag(&tree.join("sub/tagged"), "user.a", b"\0\xff");
    tag(&tree.join("sub"), "user.b", b"");
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(tree.join("one"), Some(1234), Some(4321)).unwrap();
    }
    chmod(&tree.join("one"), 0o6755);
    sync(&site, &["-a", "tree", &url]);
    sync(&site, &["-a", &url, "back"]);
    let (source, back) = (fs::metadata(tree.join("one")).unwrap(), site.local.join("back"));
    let [one, two] = ["one", "sub/two"].map(|name| fs::metadata(back.join(name)).unwrap());
    assert_eq!((one.ino(), one.uid(), one.gid()), (two.ino(), source.uid(), source.gid()));
    assert_eq!(tag_of(&back.join("sub/tagged"), "user.a").unwrap(), b"\0\xff");
    assert!(tag_of(&back.join("sub"), "user.b").is_some() && snapshot(&back) == snapshot(&tree));

    tag(&back.join("sub/tagged"), "user.extra", b"1");
    assert_eq!(counts(&sync(&site, &["-a", &url, "back"])), [0, 1, 0, 2]);
    assert_eq!(tag_of(&back.join("sub/tagged"), "user.extra"), None);
    fails(&site, &["sync", "-a", "tree", &site.url("old?version=3")], 1, "need NFS 4.2");
    assert_eq!(files(&site.export.join("old")), files(&tree));
}

/// Kills a sync of `large` once a write past `offset` is on its way.
fn kill_at(site: &Site, offset: u64) {
    let (reached, arrival) = mpsc::channel();
    let relay = editing_calls(site, move |message| match crate::relay::kind_of(message) {
        Kind::Write { offset: at, .. } if at >= offset => (reached.send(()), false).1,
        _ => true,
    });
    let mut sync = start(site, &["sync", ".", &site.url_at(relay.port, "")]);
    arrival.recv().unwrap();
    sync.kill().and(sync.wait()).unwrap();
    assert!(matches!(&names(&site.export)[..], [name] if name.starts_with(".wirefs-1-")));
}

#[test]
fn a_killed_sync_resumes_unless_the_source_has_changed() {
    let (site, block) = (Site::new(), noise((1 << 20) + 1));
    let (mut bytes, large) = (block.repeat(80), site.local.join("large"));
    fs::write(&large, &bytes).unwrap();
    kill_at(&site, 76 << 20);
    let summary = sync(&site, &[".", &site.url("")]);
    let [resumed, sent] = ["resumed_bytes", "sent_bytes"].map(|key| summary[key].as_u64().unwrap());
    assert!(resumed >= (76 - 56) << 20 && resumed + sent == bytes.len() as u64, "{summary}");
    assert!(
        fs::read(site.export.join("large")).unwrap() == bytes && names(&site.export) == ["large"]
    );

    fs::remove_file(site.export.join("large")).unwrap();
    kill_at(&site, 76 << 20);
    let file = fs::File::options().write(true).open(&large).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    bytes[0] ^= 1;
    file.write_all_at(&bytes[..1], 0).and(file.set_modified(time)).unwrap();
    assert_eq!(sync(&site, &[".", &site.url("")])["resumed_bytes"], 0);
    assert!(
        fs::read(site.export.join("large")).unwrap() == bytes && names(&site.export) == ["large"]
    );

    fs::remove_file(site.export.join("large")).unwrap();
    kill_at(&site, 0);
    fs::remove_file(large).unwrap();
    sync(&site, &[".", &site.url("")]);
    assert_eq!(names(&site.export), [""; 0]);
}

#[test]
fn a_large_sparse_file_keeps_its_holes() {
    let site = Site::new();
    let file = fs::File::create(site.local.join("sparse")).unwrap();
    for offset in [5, (16 << 20) - 2, 1 << 36] {
        file.write_all_at(b"data", offset).unwrap();
    }
    file.set_len(1 << 40).unwrap();
    assert!(sync(&site, &[".", &site.url("")])["sent_bytes"].as_u64().unwrap() < 16 << 20);
    assert_eq!(counts(&sync(&site, &["-c", ".", &site.url("")])), [0, 0, 0, 1]);
    let copy = fs::File::options().write(true).open(site.export.join("sparse")).unwrap();
    copy.write_all_at(b"in a hole", 1 << 30).unwrap();
    assert_eq!(counts(&sync(&site, &["-c", ".", &site.url("")])), [1, 0, 0, 0]);
}

#[test]
fn the_rate_stays_under_its_limit() {
    let site = Site::new();
    fs::write(site.local.join("file"), noise(200 << 10)).unwrap();
    let summary = sync(&site, &["--bwlimit=200", ".", &site.url("")]);
    assert!(summary["seconds"].as_f64().unwrap() > 0.9, "{summary}");
}
