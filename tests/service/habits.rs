//! What administrators do to a running server: exportfs and rate limits.

use std::fs;
use std::time::{Duration, Instant};

use wirefs_proto::nfs3::Status;

use crate::site::{Server, Site, eventually};
use crate::wire::Caller;

/// Changes the table as exportfs does.
fn edit_etab(site: &Site, edit: impl FnOnce(String) -> String) {
    let text = edit(fs::read_to_string(site.path("etab")).unwrap());
    site.write("etab.tmp", &text.replace("~/", site.path("").to_str().unwrap()), 0o644);
    fs::rename(site.path("etab.tmp"), site.path("etab")).unwrap();
}

fn served(site: &Site, server: &Server) -> [bool; 2] {
    ["a", "b"].map(|name| Caller::new(server, 1).mount(&site.path(name)).is_ok())
}

#[test]
fn what_exportfs_changes_holds_through_a_restart_and_until_a_reload() {
    let site = Site::new();
    site.export("~/a *(rw,insecure)");
    let serve = || site.serve("--exports exports --etab etab");
    let server = serve();
    edit_etab(&site, |text| {
        assert!(text.contains("/a\t*(sync,"), "{text}");
        "~/b\t127.0.0.1(ro,sync,wdelay,hide,nocrossmnt,insecure,root_squash,no_all_squash,\
         no_subtree_check,secure_locks,acl,no_pnfs,anonuid=65534,anongid=65534,sec=sys,ro,insecure,\
         root_squash,no_all_squash)\n"
            .into()
    });
    eventually("the table is in force", || served(&site, &server) == [false, true]);
    let (_, status, _) = site.run("status");
    assert!(
        status.lines().any(|it| it.contains("/b  127.0.0.1") && it.contains(",ro,")),
        "{status}"
    );

    drop(server);
    let server = serve();
    assert_eq!(served(&site, &server), [false, true]);
    assert_eq!(site.run("reload").0, 0);
    assert_eq!(served(&site, &server), [true, false]);

    // As the kernel's server leaves it when it stops.
    drop(server);
    edit_etab(&site, |_| String::new());
    assert_eq!(served(&site, &serve()), [true, false]);
}

#[test]
fn exportfs_cannot_withdraw_a_file_that_it_cannot_read() {
    let site = Site::new();
    site.export("~/a *(rw,insecure,no_delegations)");
    let server = site.serve("--exports exports --etab etab");
    server.await_log("only `wirefs reload` changes its exports");
    edit_etab(&site, |text| text + "~/b *(insecure)\n");
    eventually("both are served", || served(&site, &server) == [true, true]);
}

#[test]
fn a_limit_slows_only_its_user_and_lasts_until_it_is_lifted() {
    let site = Site::new();
    let server = site.serve("a -o insecure --lease-time 30");
    assert_eq!(site.run("limit --user 1000 --calls 20").0, 0);
    assert_eq!(site.run("limit --client 127.0.0.2 --bytes 1K").0, 0);
    drop(server);
    let server = site.serve("a -o insecure --lease-time 30");
    let mut caller = Caller::new(&server, 1);
    let root = caller.mount(&site.path("a")).unwrap();
    let (began, file) = (Instant::now(), caller.lookup(&root, "file").unwrap());
    (0..25).for_each(|_| assert_eq!(caller.read(&file).unwrap(), "in a"));
    assert!(began.elapsed() >= Duration::from_secs(1));

    // The first puts it a quarter of an hour in debt.
    let mut greedy = Caller::new(&server, 2);
    greedy.uid = 1001;
    assert_eq!(greedy.write(&file, &"x".repeat(1 << 20)), Ok(()));
    assert_eq!(greedy.write(&file, "x"), Err(Status::Jukebox));
    caller.uid = 1001;
    assert_eq!(caller.write(&file, "x"), Ok(()));
    let (_, listed, _) = site.run("limit --client 127.0.0.2 --none");
    assert!(listed.contains("user 1000") && !listed.contains("client"), "{listed}");
    assert_eq!(greedy.write(&file, "x"), Ok(()));
    for words in ["limit --user 1", "limit --bytes 1M", "limit --user 1 --bytes 0"] {
        assert_eq!(site.run(words).0, 2, "{words}");
    }
}
