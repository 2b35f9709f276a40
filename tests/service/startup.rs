//! Starting, checking and stopping.

use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::process::Signal;

use crate::site::Site;
use crate::wire::Caller;

#[test]
fn each_mistake_gets_one_line_with_its_remedy() {
    let site = Site::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap();
    site.export("# nothing yet");
    for (words, status, remedy) in [
        ("missing --port 0".to_owned(), 1, "no such folder; create it"),
        ("a/file --port 0".to_owned(), 1, "not a folder"),
        ("--exports exports --port 0".to_owned(), 1, "nothing is exported"),
        ("--exports missing --port 0".to_owned(), 1, "cannot read the exports in missing"),
        ("a --config missing --port 0".to_owned(), 1, "cannot read missing"),
        ("a -o writable --port 0".to_owned(), 2, "unknown export option \"writable\""),
        ("a -o sec=none --port 0".to_owned(), 2, "use sec=sys"),
        (format!("a --port {}", taken.port()), 1, "in use: stop the other server, or pick"),
        (format!("a --port 0 --metrics {taken}"), 1, "pick another with --metrics"),
    ] {
        let (found, output, log) = site.run(&format!("serve {words} --listen 127.0.0.1"));
        assert_eq!(
            (found, output.as_str(), log.lines().count()),
            (status, "", 1),
            "{words}: {log}"
        );
        assert!(log.contains(remedy), "{words}: {log}");
    }
}

#[test]
fn it_says_how_to_mount_and_when_it_is_ready_and_exits_0_on_sigterm() {
    let site = Site::new();
    let manager = UnixDatagram::bind(site.path("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let hear = || {
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let mut server = site.start(site.serve_command("a").env("NOTIFY_SOCKET", site.path("notify")));
    assert_eq!(hear(), "READY=1");
    let (port, path) = (server.port, site.path("a"));
    assert_eq!(
        server.await_log("mount -t nfs "),
        format!("-o vers=4.2,proto=tcp,port={port},nconnect=16 127.0.0.1:{} /mnt", path.display())
    );

    let _idle = Caller::new(&server, 1);
    server.signal(Signal::TERM);
    assert_eq!(hear(), "STOPPING=1");
    assert_eq!(server.process.wait().unwrap().code(), Some(0));
    let (status, _, log) = site.run("status");
    assert!(status == 1 && log.contains("no server is running"), "{log}");
}

#[test]
fn a_watchdog_is_fed() {
    let site = Site::new();
    let manager = UnixDatagram::bind(site.path("notify")).unwrap();
    manager.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let mut command = site.serve_command("a");
    let _server =
        site.start(command.env("NOTIFY_SOCKET", site.path("notify")).env("WATCHDOG_USEC", "30000"));
    for expected in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        let mut message = [0; 32];
        let length = manager.recv(&mut message).unwrap();
        assert_eq!(&message[..length], expected.as_bytes());
    }
}

#[test]
fn a_refusal_names_the_flag_that_would_allow_it() {
    let site = Site::new();
    let server = site.serve("a --allow 127.0.0.2 -o secure");
    assert!(Caller::new(&server, 1).mount(&site.path("a")).is_err());
    assert!(server.await_log("refused 127.0.0.1").contains("`--allow 127.0.0.1`"));
    assert!(Caller::new(&server, 2).mount(&site.path("a")).is_err());
    assert!(server.await_log("refused 127.0.0.2").contains("`-o insecure`"));
}

#[test]
fn check_prints_what_is_served_and_exits_1_on_an_error() {
    let site = Site::new();
    site.write("nfs.conf", "[nfsd]\nrdma = y\nport = 3049\ngrace-time = 5", 0o644);
    site.export("~/a node1 (rw)");
    let (status, output, log) =
        site.run("serve --check --exports exports --config nfs.conf --port 4049");
    assert_eq!((status, output.lines().count()), (0, 2), "{log}");
    for text in ["exports:1: ", "port=4049 rdma-port=20049", "grace-time=5", "any uid", "NFSv4.0"] {
        assert!(log.contains(text), "{text:?} is not in {log}");
    }
    site.export("~/a *(rw,sec=none)\n~/b *(ro)");
    let (status, output, _) = site.run("serve --check --exports exports");
    assert_eq!((status, output.lines().count()), (1, 1));
    assert!(!site.path("state").exists());
}

#[test]
fn one_bad_entry_does_not_stop_the_others() {
    let site = Site::new();
    let server = site.serve_exports("~/gone *(ro)\n~/a *(ro,insecure,mp)\n~/b *(ro,insecure)");
    server.await_log("exports:1: cannot serve");
    server.await_log("is not served until a file system is mounted");
    assert!(Caller::new(&server, 1).mount(&site.path("a")).is_err());
    assert!(Caller::new(&server, 1).mount(&site.path("b")).is_ok());
}
