//! Wildcards, `du`, `mv`, `ls -R` and `cp -L`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use crate::commands::{fails, names, plant, snapshot, start, succeeds, write_all};
use crate::site::{Site, VERSIONS, noise};

#[track_caller]
fn text(site: &Site, arguments: &[&str]) -> String {
    String::from_utf8(succeeds(site, arguments)).unwrap()
}

#[test]
fn wildcards_match_as_in_a_shell() {
    for version in ["4.2", "3"] {
        let site = Site::new();
        let all =
            ["a.tar", "b.tar", ".c.tar", "x*y", "xzy", "n[1]", "n1", "d/e.tar", "d/f/g.tar", "["];
        write_all(&site.export, &all);
        let url = |pattern: &str| site.url(&format!("{pattern}?version={version}"));
        for (pattern, matches) in [
            ("*.tar", "a.tar b.tar"),
            (".*.tar", ".c.tar"),
            ("[!a].tar", "b.tar"),
            ("{b,a,none}.tar", "a.tar b.tar"),
            ("*/e.tar", "d/e.tar"),
            ("**/*.tar", "a.tar b.tar d/e.tar d/f/g.tar"),
            ("d/../x*", "x*y xzy"),
            ("*%2A*", "x*y"),
            ("x*y", "x*y"),
            ("n[1]", "n[1]"),
            ("[", "["),
        ] {
            assert_eq!(text(&site, &["cat", &url(pattern)]), matches.replace(' ', ""), "{pattern}");
        }
        assert_eq!(text(&site, &["ls", &url("**/[ae].tar")]), "a.tar\nd/e.tar\n");
        fails(&site, &["cp", &url("*.zip"), &url("a.tar"), "new"], 1, "*.zip: no name matches");
        fails(&site, &["rm", &url("*.zip")], 1, "no name matches");
        succeeds(&site, &["cp", "-r", &url("*/"), &url("b.*"), "."]);
        assert_eq!(names(&site.local), ["b.tar", "d"]);
        succeeds(&site, &["rm", "-f", &url("*.tar"), &url("*.zip"), &url("x%2Ay"), &url("x%2Ay")]);
        assert_eq!(names(&site.export), [".c.tar", "[", "d", "n1", "n[1]", "xzy"]);
    }
}

#[test]
fn arguments_on_one_server_share_one_session() {
    for version in VERSIONS {
        let mut second = Default::default();
        let site = Site::with(|config| {
            second = config.folders[0].with_file_name("second");
            fs::create_dir(&second).unwrap();
            config.folders.push(second.clone());
        });
        write_all(&site.export, &["a", "sub/b", "sub/c"]);
        let urls =
            ["a", "sub/*", "../second"].map(|it| site.url(&format!("{it}?version={version}")));
        let copy = start(&site, &["--verbose", "cp", &urls[0], &urls[1], &urls[2]]);
        let log = String::from_utf8(copy.wait_with_output().unwrap().stderr).unwrap();
        let connections = std::thread::available_parallelism().unwrap().get().min(4);
        assert_eq!(log.matches("connected: ").count(), 1, "{log}");
        assert!(log.contains(&format!("connections: {connections},")), "{log}");
        assert_eq!(names(&second), ["a", "b", "c"]);
    }
}

#[test]
fn ls_descends_and_rounds() {
    let site = Site::new();
    write_all(&site.export, &["a/b/file", "a/.hidden/file", "top"]);
    fs::write(site.export.join("top"), noise(1536))
        .and(symlink("a", site.export.join("link")))
        .unwrap();
    assert_eq!(
        text(&site, &["ls", "-R", &site.url("")]),
        ".:\na\nlink\ntop\n\na:\nb\n\na/b:\nfile\n"
    );
    assert_eq!(text(&site, &["ls", "-R0", &site.url("a")]), "b\0b/file\0");
    assert_eq!(text(&site, &["ls", &site.url("a"), &site.url("top")]), "top\n\na:\nb\n");
    assert!(text(&site, &["ls", "-lh", &site.url("top")]).contains(" 1.5K "));
}

#[test]
fn du_counts_a_file_with_two_names_once() {
    let site = Site::new();
    let top = site.export.join("top");
    fs::create_dir_all(top.join("a/b")).and(fs::write(top.join("a/b/file"), noise(5000))).unwrap();
    fs::hard_link(top.join("a/b/file"), top.join("a/b/twin")).unwrap();
    fs::File::create(top.join("hole")).unwrap().set_len(1 << 20).unwrap();
    let du = |options: &[&str]| {
        let lines = text(&site, &[&["du", &site.url("top")], options].concat());
        lines.replace(
            &format!("nfs://127.0.0.1:{}{}/", site.server().port(), site.export.display()),
            "",
        )
    };
    assert_eq!(du(&["-b"]), "5000\ttop/a/b\n5000\ttop/a\n1053576\ttop\n");
    assert_eq!(du(&["--apparent-size", "-hc", "-d1"]), "4.9K\ttop/a\n1.1M\ttop\n1.1M\ttotal\n");
    let blocks =
        ["", "a", "a/b", "a/b/file"].map(|it| fs::metadata(top.join(it)).unwrap().blocks());
    assert_eq!(du(&["-s"]), format!("{}\ttop\n", blocks.iter().sum::<u64>() / 2));
}

#[test]
fn mv_renames_on_one_server_and_copies_between_two() {
    let (site, other) = (Site::new(), Site::new());
    let tree = site.local.join("tree");
    plant(&tree);
    fs::hard_link(tree.join("a b"), tree.join("twin")).unwrap();
    let planted = snapshot(&tree);
    succeeds(&site, &["mv", "tree", &site.url("")]);
    let id = fs::metadata(site.export.join("tree")).unwrap().ino();
    succeeds(&site, &["mv", &site.url("tr*"), &site.url("renamed")]);
    assert_eq!(fs::metadata(site.export.join("renamed")).unwrap().ino(), id);
    succeeds(&site, &["mv", &site.url("renamed"), &other.url("far")]);
    succeeds(&site, &["mv", &other.url("far"), "back"]);
    assert!(snapshot(&site.local.join("back")) == planted);
    assert_eq!(fs::metadata(site.local.join("back/twin")).unwrap().nlink(), 2);
    assert_eq!([&site.local, &site.export, &other.export].map(|it| names(it)).concat(), ["back"]);
}

#[test]
fn mv_loses_nothing() {
    let site = Site::new();
    write_all(&site.export, &["file", "full/other"]);
    write_all(&site.local, &["full/file", "odd/file"]);
    let same = site.export.join("file").display().to_string();
    fails(&site, &["mv", &same, &site.url("")], 1, "the same file");
    fails(&site, &["mv", "full", &site.url("")], 1, "not empty");
    fails(&site, &["mv", "full", &site.url("file")], 1, "not a folder");
    let fifo = site.local.join("odd/fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, fifo, rustix::fs::Mode::RWXU).unwrap();
    fails(&site, &["mv", "odd", &site.url("")], 1, "fifo: not removed");
    assert_eq!(
        [names(&site.local.join("odd")), names(&site.local.join("full"))],
        [["fifo"], ["file"]]
    );
    assert_eq!(names(&site.export), ["file", "full", "odd"]);
}

#[test]
fn cp_follows_links_when_told_to_and_stops_at_a_loop() {
    let site = Site::new();
    for top in [&site.local, &site.export] {
        write_all(top, &["outside/file"]);
        fs::create_dir(top.join("tree"))
            .and(symlink("../outside", top.join("tree/folder")))
            .unwrap();
        symlink(top.join("outside/file"), top.join("tree/file")).unwrap();
    }
    succeeds(&site, &["cp", "-rL", "tree", &site.url("up")]);
    succeeds(&site, &["cp", "-rL", &site.url("tree?version=3"), "down"]);
    for copy in [site.export.join("up"), site.local.join("down")] {
        assert!(!copy.join("folder").is_symlink() && !copy.join("file").is_symlink());
        assert_eq!(
            fs::read(copy.join("folder/file")).unwrap(),
            fs::read(copy.join("file")).unwrap()
        );
    }
    symlink(".", site.export.join("tree/loop")).unwrap();
    fails(&site, &["cp", "-rL", &site.url("tree"), "again"], 1, "loop: it leads back");
}
