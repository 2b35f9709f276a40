//! Passing troubles, and other people's files and handles: none may cost a client its data.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use wirefs_proto::nfs3::Status;

use crate::site::{Server, Site, eventually};
use crate::wire::Caller;

fn file_in_a(site: &Site, server: &Server) -> (Caller, Vec<u8>) {
    let mut caller = Caller::new(server, 1);
    let root = caller.mount(&site.path("a")).unwrap();
    let file = caller.lookup(&root, "file").unwrap();
    (caller, file)
}

#[test]
fn clients_wait_for_a_folder_that_is_listed_and_not_there_yet() {
    let site = Site::new();
    let exports = "~/a *(rw,insecure)\n~/b *(rw,insecure)";
    let (_, file) = file_in_a(&site, &site.serve_exports(exports));
    fs::rename(site.path("a"), site.path("away")).unwrap();
    let server = site.serve_exports(exports);
    let mut caller = Caller::new(&server, 1);
    assert_eq!(caller.read(&file), Err(Status::Jukebox));
    fs::rename(site.path("away"), site.path("a")).unwrap();
    eventually("the folder is served", || caller.read(&file).is_ok());

    site.export("~/b *(rw,insecure)");
    assert_eq!(site.run("reload").0, 0);
    assert_eq!(caller.read(&file), Err(Status::Stale));
}

#[test]
fn a_reload_without_descriptors_keeps_what_is_served() {
    let site = Site::new();
    let server = site.serve("a -o insecure");
    let (mut caller, file) = file_in_a(&site, &server);
    let pid = Some(Pid::from_child(&server.process));
    let limits = rustix::process::getrlimit(Resource::Nofile);
    let ample = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..limits }).unwrap();
    server.signal(Signal::HUP);
    assert_eq!(server.await_log("reloaded the exports: "), "1 in force");
    prlimit(pid, Resource::Nofile, ample).unwrap();
    assert_eq!(caller.read(&file).unwrap(), "in a");
}

#[test]
fn a_mistake_costs_its_own_entry_at_start_and_a_reload_changes_nothing() {
    let site = Site::new();
    site.write("nfs.conf", "[nfsd]\nthreads = many", 0o644);
    site.export("~/a 127.0.0.2(ro, insecure) *(rw,insecure)");
    let server = site.serve("--exports exports --config nfs.conf");
    server.await_log("exports:1: ");
    let (mut caller, file) = file_in_a(&site, &server);
    assert_eq!(Caller::new(&server, 2).read(&file), Err(Status::Access));
    assert_eq!(site.run("serve --check --exports exports").0, 1);
    site.export("~/a *(rw,insecure,writable)");
    assert_eq!(site.run("reload").0, 1);
    assert_eq!(caller.read(&file).unwrap(), "in a");
}

#[test]
fn subtree_check_ends_the_handle_of_a_file_that_leaves_the_export() {
    let site = Site::new();
    let server = site.serve_exports("~/a *(rw,insecure,subtree_check)");
    let (_, file) = file_in_a(&site, &server);
    fs::rename(site.path("a/file"), site.path("a/sub/moved")).unwrap();
    drop(server);
    let server = site.serve("--exports exports");
    let mut caller = Caller::new(&server, 1);
    assert_eq!(caller.read(&file).unwrap(), "in a");
    fs::rename(site.path("a/sub/moved"), site.path("b/moved")).unwrap();
    eventually("the handle is stale", || caller.read(&file) == Err(Status::Stale));
}

#[test]
fn a_handle_of_the_kernel_server_is_stale_and_logged() {
    let site = Site::new();
    let server = site.serve("a");
    let of_kernel = [[1, 0, 7, 1].as_slice(), &[0x5a; 32]].concat();
    assert_eq!(Caller::new(&server, 1).read(&of_kernel), Err(Status::Stale));
    assert!(server.await_log("a file handle of another NFS server").contains("mount again"));
}

#[test]
fn a_folder_below_a_private_one_can_be_mounted() {
    let site = Site::new();
    fs::set_permissions(site.path("a"), std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .unwrap();
    let server = site.serve("a -o insecure");
    let mut root = Caller::new(&server, 1);
    root.uid = 0;
    let folder = root.mount(&site.path("a/sub")).unwrap();
    assert_eq!(root.create(&folder, "new"), Ok(()));
}

#[test]
fn a_resent_write_does_not_bury_a_later_one() {
    let site = Site::new();
    let server = site.serve("a -o insecure");
    let (mut caller, file) = file_in_a(&site, &server);
    caller.write(&file, "old!").unwrap();
    caller.write(&file, "new!").unwrap();
    caller.xid -= 2;
    caller.write(&file, "old!").unwrap();
    assert_eq!(caller.read(&file).unwrap(), "new!");
}

#[test]
fn the_server_outlives_the_reader_of_its_log_and_stops_cleanly_on_any_signal() {
    for signal in [Signal::ALARM, Signal::USR1, Signal::XCPU] {
        let site = Site::new();
        let mut command = site.serve_command("a --allow 127.0.0.1 -o insecure");
        let mut process = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let port = log.find_map(|line| line.split_once("TCP port ")?.1.parse().ok()).unwrap();
        drop(log);
        let mut server = Server { process, port, log: site.path("log") };
        assert!(Caller::new(&server, 2).mount(&site.path("a")).is_err());
        assert!(Caller::new(&server, 1).mount(&site.path("a")).is_ok());
        server.signal(signal);
        assert_eq!(server.process.wait().unwrap().code(), Some(0), "{signal:?}");
    }
}

#[test]
fn a_command_whose_output_is_full_fails_with_a_status() {
    let site = Site::new();
    let _server = site.serve("a");
    for words in ["status", "status --json", "reload", "evict nobody", "serve a --check"] {
        let full = || fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
        let status = site.command(words).stdout(full()).stderr(full()).status().unwrap();
        assert_eq!(status.code(), Some(1), "{words}");
    }
}
