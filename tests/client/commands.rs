//! `wirefs cp`, `ls`, `cat`, `mkdir` and `rm`, as a user runs them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use crate::site::{Site, VERSIONS, noise};

pub fn start(site: &Site, arguments: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wirefs"));
    command.args(arguments).current_dir(&site.local);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
pub fn succeeds(site: &Site, arguments: &[&str]) -> Vec<u8> {
    let Output { status, stdout, stderr } = start(site, arguments).wait_with_output().unwrap();
    assert_eq!((status.code(), &*String::from_utf8_lossy(&stderr)), (Some(0), ""));
    stdout
}

#[track_caller]
pub fn fails(site: &Site, arguments: &[&str], code: i32, cause: &str) {
    let Output { status, stderr, .. } = start(site, arguments).wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(code) && message.contains(cause), "{status}: {message}");
}

pub fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Every path below `top`, with its type, mode, time and contents.
pub fn snapshot(top: &Path) -> BTreeMap<PathBuf, (u32, i64, i64, Vec<u8>)> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let metadata = fs::symlink_metadata(&path).unwrap();
        let mut contents = Vec::new();
        if metadata.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if metadata.is_symlink() {
            contents = fs::read_link(&path).unwrap().as_os_str().as_bytes().into();
        } else {
            contents = fs::read(&path).unwrap();
        }
        let facts = (metadata.mode(), metadata.mtime(), metadata.mtime_nsec(), contents);
        found.insert(path.strip_prefix(top).unwrap().into(), facts);
    }
    found
}

pub fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Makes each file, and the folders above it. It holds its own path.
pub fn write_all(top: &Path, files: &[&str]) {
    for file in files {
        let path = top.join(file);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, file)).unwrap();
    }
}

pub fn plant(tree: &Path) {
    fs::create_dir_all(tree.join("deep/er/empty")).unwrap();
    for len in [0, 1, 3, 4095, 4097, 1 << 20, (2 << 20) + 1] {
        fs::write(tree.join(format!("deep/{len}")), noise(len)).unwrap();
    }
    for name in [&b"a b"[..], b"\xff\n\x1b", b"-", b"?#%", &[b'n'; 255]] {
        fs::write(tree.join(OsStr::from_bytes(name)), name).unwrap();
    }
    symlink("../nowhere", tree.join("dangling")).and(symlink("deep", tree.join("link"))).unwrap();
    let sparse = fs::File::create(tree.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", (3 << 20) + 9000).and(sparse.set_len(6 << 20)).unwrap();
    for (name, mode) in [("deep/1", 0o400), ("deep/3", 0o4751), ("deep/er", 0o1750)] {
        chmod(&tree.join(name), mode);
    }
}

#[test]
fn a_tree_goes_there_and_back_unchanged() {
    for version in VERSIONS {
        let site = Site::new();
        plant(&site.local.join("tree"));
        let url = |name: &str| site.url(&format!("{name}?version={version}"));
        succeeds(&site, &["cp", "-r", "--verify", "tree", &url("")]);
        succeeds(&site, &["cp", "-r", "tree/.", &url("tree")]);
        succeeds(&site, &["cp", "-r", &url("tree"), &url("twin")]);
        succeeds(&site, &["cp", "-r", "--verify", &url("twin"), "back"]);
        for copy in [site.export.join("tree"), site.local.join("back")] {
            assert!(snapshot(&copy) == snapshot(&site.local.join("tree")), "{version} {copy:?}");
            assert!(fs::metadata(copy.join("sparse")).unwrap().blocks() * 512 < 3 << 20);
        }
        succeeds(&site, &["rm", "-r", &url("tree"), &url("twin/")]);
        assert_eq!(names(&site.export), [""; 0]);
    }
}

#[test]
fn pipes_and_devices_are_streamed() {
    let (site, bytes) = (Site::new(), noise((2 << 20) + 7));
    let mut copy = start(&site, &["cp", "-", &site.url("piped")]);
    copy.stdin.take().unwrap().write_all(&bytes).unwrap();
    assert!(copy.wait().unwrap().success());
    assert!(succeeds(&site, &["cp", &site.url("piped"), "-"]) == bytes);
    assert!(succeeds(&site, &["cat", &site.url("piped"), &site.url("piped")]) == bytes.repeat(2));

    let fifo = site.local.join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    let mut copy = start(&site, &["cp", &site.url("piped"), "fifo"]);
    assert!(fs::read(&fifo).unwrap() == bytes && copy.wait().unwrap().success());
    assert!(fs::metadata(&fifo).unwrap().file_type().is_fifo());
}

#[test]
fn an_interrupted_copy_leaves_the_old_file_and_nothing_else() {
    let site = Site::new();
    fs::write(site.export.join("file"), "old").unwrap();
    let mut copy = start(&site, &["cp", "-", &site.url("file")]);
    let mut input = copy.stdin.take().unwrap();
    input.write_all(&noise(3 << 20)).unwrap();
    assert_eq!(names(&site.export).len(), 2);
    let pid = rustix::process::Pid::from_child(&copy);
    rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
    assert_eq!(copy.wait().unwrap().code(), Some(1));
    assert_eq!(names(&site.export), ["file"]);
    assert_eq!(fs::read(site.export.join("file")).unwrap(), b"old");
}

#[test]
fn a_link_at_the_destination_is_not_followed() {
    let site = Site::new();
    fs::create_dir_all(site.export.join("tree/folder")).unwrap();
    fs::write(site.export.join("tree/folder/new"), "new").unwrap();
    fs::write(site.export.join("tree/file"), "new").unwrap();
    fs::create_dir(site.local.join("tree"))
        .and(fs::create_dir(site.local.join("outside")))
        .unwrap();
    symlink("../outside", site.local.join("tree/folder")).unwrap();
    symlink("../outside/file", site.local.join("tree/file")).unwrap();
    fails(&site, &["cp", "-r", &site.url("tree"), "."], 1, "tree/folder: not a folder");
    assert_eq!(names(&site.local.join("outside")), [""; 0]);
    assert_eq!(fs::read(site.local.join("tree/file")).unwrap(), b"new");
}

#[test]
fn folders_are_made_listed_and_removed() {
    let site = Site::new();
    fails(&site, &["mkdir", &site.url("a/b")], 1, "no such file or folder");
    succeeds(&site, &["mkdir", "-p", &site.url("a/b"), &site.url("a")]);
    fails(&site, &["mkdir", &site.url("a")], 1, "already exists");
    for name in ["a/.hidden", "a/\x1b[2J", "kept"] {
        fs::write(site.export.join(name), "12345").unwrap();
    }
    symlink("..", site.export.join("a/up")).unwrap();
    assert_eq!(succeeds(&site, &["ls", &site.url("a")]), b"\\x1b[2J\nb\nup\n");
    assert_eq!(succeeds(&site, &["ls", "-a0", &site.url("a")]), b"\x1b[2J\0.hidden\0b\0up\0");
    let long = String::from_utf8(succeeds(&site, &["ls", "-l", &site.url("a")])).unwrap();
    assert!(long.contains("\nlrwxrwxrwx 1 ") && long.ends_with(" up -> ..\n"), "{long}");

    fails(&site, &["rm", &site.url("a")], 1, "add -r");
    for dots in ["a/b/..", "a/b/%2E%2e", "a/b%2F..", "a/%2E/"] {
        fails(&site, &["rm", "-r", &site.url(dots)], 1, "will not remove");
    }
    succeeds(&site, &["rm", "-rf", &site.url("missing"), &site.url("a")]);
    assert_eq!(names(&site.export), ["kept"]);
}

#[test]
fn mistakes_name_their_cause_and_change_nothing() {
    let site = Site::new();
    fs::write(site.local.join("file"), "1").and(fs::create_dir(site.local.join("folder"))).unwrap();
    fails(&site, &["cp", "file", "host:/export"], 2, "nfs://HOST/PATH");
    fails(&site, &["cp", "file", &site.url("?version=4")], 2, "3, 4.1 and 4.2");
    fails(&site, &["cp", "--verify", "-", &site.url("new")], 2, "pipe");
    fails(&site, &["ls", "folder"], 2, "nfs://HOST/PATH");
    fails(&site, &["cp", "folder", &site.url("")], 1, "add -r");
    fails(&site, &["cp", "missing", &site.url("")], 1, "missing: No such file");
    fails(&site, &["cp", &site.url("missing"), "."], 1, "missing: no such file");
    fails(&site, &["cp", "file", &site.url("missing/")], 1, "no such folder");
    fails(&site, &["cp", "file", "file", &site.url("new")], 1, "several sources");
    fails(&site, &["cp", "-", &site.url("")], 1, "add a name");
    fails(&site, &["cp", "file", &site.url("../local/new")], 1, "exported to this host");
    fails(&site, &["ls", &site.url("../local")], 1, "exported to this host");
    assert_eq!((names(&site.export).len(), names(&site.local).len()), (0, 2));

    let export = format!("{}/.", site.export.display());
    fails(&site, &["cp", "-r", &export, &site.url("inside")], 1, "into itself");
    let read_only = Site::with(|config| config.options = "ro,insecure".parse().unwrap());
    fails(&read_only, &["cp", "-", &read_only.url("new")], 1, "read-only");
}
