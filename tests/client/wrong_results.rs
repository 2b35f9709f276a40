//! Ways in which `cp` could exit 0 with a wrong result, or die and leave its temporary files.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::commands::{chmod, fails, names, start, succeeds, write_all};
use crate::relay::{Kind, editing, editing_calls, replace, set_status};
use crate::site::{Site, noise};

#[test]
fn a_second_source_of_the_same_name_is_refused() {
    let site = Site::new();
    write_all(&site.local, &["a/result", "a/sub/one", "b/result", "b/sub/two"]);
    let cause = "b/result: not copied, since an earlier source";
    fails(&site, &["cp", "a/result", "b/result", &site.url("")], 1, cause);
    fails(&site, &["cp", "-r", "a/.", "b", "b/.", &site.url("")], 1, "./result: not copied");
    assert_eq!(fs::read(site.export.join("result")).unwrap(), b"a/result");
    assert_eq!(names(&site.export.join("sub")), ["one", "two"]);
    fails(&site, &["mv", "a/result", "b/result", &site.url("sub")], 1, "b/result: not moved");
    assert!(site.local.join("b/result").exists());
}

#[test]
fn names_that_the_destination_takes_for_one_are_noticed() {
    for command in [&["cp", "-r"][..], &["sync"]] {
        let site = Site::new();
        write_all(&site.local, &["tree/README", "tree/readme"]);
        let folding = editing_calls(&site, |message| replace(message, b"README", b"readme"));
        let url = site.url_at(folding.port, "tree");
        fails(&site, &[command, &["tree", &url]].concat(), 1, "may ignore letter case");
    }
}

#[test]
fn a_source_that_changes_meanwhile_is_not_passed_off_as_copied() {
    for command in ["cp", "sync", "mv", "cat"] {
        let site = Site::new();
        fs::write(site.export.join("file"), noise(3 << 20)).unwrap();
        let file = fs::File::options().write(true).open(site.export.join("file")).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let relay =
            editing(&site, move |_, call| call != Kind::Read || file.write_at(b"x", 0).is_ok());
        let arguments = [command, &site.url_at(relay.port, "file"), "."];
        let count = if command == "cat" { 2 } else { 3 };
        fails(&site, &arguments[..count], 1, "it changed while it was being copied");
        assert_eq!((names(&site.local).len(), names(&site.export).len()), (0, 1));
    }
}

#[test]
fn a_set_id_bit_is_dropped_where_the_owner_is_unknown() {
    let site = Site::new();
    write_all(&site.export, &["program"]);
    chmod(&site.export.join("program"), 0o6755);
    let uid = rustix::process::geteuid().as_raw().to_string();
    let owner = [&(uid.len() as u32).to_be_bytes(), uid.as_bytes()].concat();
    let named = [&owner[..4], b"x"].concat();
    let relay = editing(&site, move |message, _| replace(message, &owner, &named));
    succeeds(&site, &["cp", &site.url("program"), &site.url("by-number")]);
    let url = |name| site.url_at(relay.port, name);
    succeeds(&site, &["cp", &url("program"), &url("by-name")]);
    let mode = |name| fs::metadata(site.export.join(name)).unwrap().mode() & 0o7777;
    assert_eq!([mode("by-number"), mode("by-name")], [0o6755, 0o755]);
    assert!(
        String::from_utf8(succeeds(&site, &["ls", "-l", &url("program")]))
            .unwrap()
            .contains(" 65534 ")
    );
    fails(&site, &["sync", "-a", &url("program"), "."], 1, "gives names");
}

#[test]
fn a_folder_keeps_the_set_group_id_bit_that_it_inherits() {
    let site = Site::new();
    write_all(&site.local, &["tree/sub/file", "shared/file"]);
    chmod(&site.local.join("tree/sub"), 0o550);
    chmod(&site.export, 0o2775);
    chmod(&site.local.join("shared"), 0o2775);
    succeeds(&site, &["cp", "-r", "tree", &site.url("")]);
    succeeds(&site, &["sync", "tree", &site.url("synced")]);
    chmod(&site.export.join("tree/sub"), 0o550);
    succeeds(&site, &["cp", "-r", &site.url("tree"), "shared"]);
    for copy in [site.export.join("synced/sub"), site.local.join("shared/tree/sub")] {
        assert_eq!(fs::metadata(&copy).unwrap().mode() & 0o7777, 0o2550, "{copy:?}");
    }
    assert_ne!(fs::metadata(site.export.join("tree")).unwrap().mode() & 0o2000, 0);
}

#[test]
fn a_copy_is_kept_where_its_mode_is_refused() {
    let site = Site::new();
    write_all(&site.local, &["file"]);
    let relay = editing(&site, |message, call| call != Kind::Setattr || set_status(message, 1));
    let url = site.url_at(relay.port, "?version=3");
    fails(&site, &["cp", "file", &url], 1, "file: cannot keep its mode and times");
    assert_eq!(fs::read(site.export.join("file")).unwrap(), b"file");
}

#[test]
fn what_is_not_copied_is_reported_and_the_rest_is() {
    let site = Site::new();
    let deep = format!("tree/{}file", "d/".repeat(256));
    write_all(&site.local, &["tree/file", &deep]);
    let fifo = site.local.join("tree/fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, fifo, rustix::fs::Mode::RWXU).unwrap();
    fails(&site, &["cp", "-r", "tree", &site.url("")], 1, "fifo: devices, sockets and FIFOs");
    fails(&site, &["cp", "-r", "tree", &site.url("")], 1, "nest more than 256 deep");
    assert_eq!(names(&site.export.join("tree")), ["d", "file"]);

    symlink("tree/file", site.export.join("link")).unwrap();
    succeeds(&site, &["cp", &deep, &site.url("link")]);
    assert!(!site.export.join("link").is_symlink());
}

#[test]
fn no_signal_that_can_be_caught_leaves_a_temporary_file() {
    let site = Site::new();
    let signals =
        [Signal::HUP, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::ALARM, Signal::XCPU];
    for signal in signals {
        let mut copy = start(&site, &["cp", "-", &site.url("file")]);
        let mut input = copy.stdin.take().unwrap();
        input.write_all(&noise(1 << 20)).unwrap();
        assert_eq!(names(&site.export).len(), 1);
        // A test may itself run under nohup, or in the background of a shell.
        let signal = if wirefs_sys::signals::ending().contains(&signal.as_raw()) {
            signal
        } else {
            Signal::INT
        };
        kill_process(Pid::from_child(&copy), signal).unwrap();
        assert_eq!(
            (copy.wait().unwrap().code(), names(&site.export).len()),
            (Some(1), 0),
            "{signal:?}"
        );
    }
}

fn in_shell(site: &Site, script: &str, arguments: &[&str]) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script, env!("CARGO_BIN_EXE_wirefs")])
        .args(arguments)
        .current_dir(&site.local);
    shell
}

#[test]
fn a_signal_that_was_ignored_stays_so() {
    let site = Site::new();
    let mut shell =
        in_shell(&site, r#"trap '' HUP; exec "$0" "$@""#, &["cp", "-", &site.url("file")]);
    let mut copy = shell.stdin(Stdio::piped()).spawn().unwrap();
    copy.stdin.as_ref().unwrap().write_all(&noise(1 << 20)).unwrap();
    kill_process(Pid::from_child(&copy), Signal::HUP).unwrap();
    copy.stdin.as_ref().unwrap().write_all(&noise(1 << 20)).unwrap();
    assert!(copy.wait().unwrap().success());
}

#[test]
fn output_that_cannot_be_written_is_an_ordinary_failure() {
    let site = Site::new();
    fs::write(site.export.join("large"), noise(2 << 20)).unwrap();
    let (top, large, missing) = (site.url(""), site.url("large"), site.url("no/such"));
    let status = |script, arguments: &[&str]| {
        in_shell(&site, script, arguments).output().unwrap().status.code()
    };
    assert_eq!(status(r#"ulimit -f 100; exec "$0" "$@""#, &["cp", &large, "."]), Some(1));
    assert_eq!(status(r#"ulimit -f 100; exec "$0" "$@""#, &["sync", &large, "."]), Some(1));
    assert_eq!(status(r#"ulimit -f 100; exec "$0" "$@""#, &["bench", ".", "--size=1m"]), Some(1));
    assert_eq!(names(&site.local), [""; 0]);
    for arguments in [
        &["cp", &missing, &large, "."][..],
        &["sync", "-i", &top, "copy"],
        &["cat", &large],
        &["ls", &top],
        &["du", &top],
        &["mv", &missing, "."],
        &["mkdir", &missing],
        &["rm", &missing],
        &["bench", &top, "--size=64k"],
    ] {
        assert_eq!(
            status(r#"exec "$0" "$@" >/dev/full 2>&1"#, arguments),
            Some(1),
            "{arguments:?}"
        );
    }
    assert_eq!(
        [names(&site.local), names(&site.local.join("copy"))].concat(),
        ["copy", "large", "large"]
    );
}
