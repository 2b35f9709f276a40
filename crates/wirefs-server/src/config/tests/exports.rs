use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::expect_problems;
use crate::config::Severity::{Error, Fatal, Malformed, Warning};
use crate::config::{Config, ExportList, Options, escaped, exports_file, fuzz_exports};

/// Reads `text` without looking at the disk.
fn read(text: impl AsRef<[u8]>) -> ExportList {
    let mut list = ExportList::default();
    let entries = exports_file::parse(Path::new("exports"), text.as_ref(), &mut list.problems);
    list.gather(entries, None, &[]);
    list
}

/// Each line of `--check`, without the words that are defaults.
fn summary(list: &ExportList) -> Vec<String> {
    let defaults = Options::of_kernel().to_string();
    let brief = |line: &str| {
        let (entry, words) = line.trim_end_matches(')').split_once('(').unwrap();
        let mut parts: Vec<&str> = entry.split_whitespace().collect();
        parts.extend(words.split(',').filter(|word| !defaults.split(',').any(|it| it == *word)));
        parts.join(" ")
    };
    list.to_string().lines().map(brief).collect()
}

#[test]
fn prints_as_exportfs_does() {
    assert_eq!(
        read("/x/ram *(rw,no_root_squash,sync,insecure,no_wdelay)").to_string(),
        "/x/ram        \t<world>(sync,no_wdelay,hide,no_subtree_check,sec=sys,rw,insecure,\
         no_root_squash,no_all_squash)\n"
    );
}

#[test]
fn continuations_comments_and_quotes() {
    let list = read(
        "# groups \\\n  /x/a/\t192.0.2.1(rw) \\\n\t192.0.2.2(async)\\\n n1(ro) # not n2(rw)\n\
         #/x/gone *(rw)\n\"/x/b #1\" *(ro)\n/x/c\\040d *(ro)\n/x/e#f *(ro)",
    );
    let expected = [
        "/x/a 192.0.2.1 rw",
        "/x/a 192.0.2.2 async",
        "/x/a n1",
        "/x/b #1 <world>",
        "/x/c d <world>",
        "/x/e#f <world>",
    ];
    assert_eq!(summary(&list), expected);
    expect_problems(&list.problems, &[]);
}

#[test]
fn a_path_is_bytes() {
    assert_eq!(summary(&read(b"/x/caf\xe9\\033 *(ro)")), ["/x/caf\\351\\033 <world>"]);
}

#[test]
fn dash_options_last_until_the_end_of_the_line() {
    let list = read("/x/a -rw,async n1 n2(ro) n3(no_root_squash)\n/x/b n1");
    let expected =
        ["/x/a n1 async rw", "/x/a n2 async", "/x/a n3 async rw no_root_squash", "/x/b n1"];
    assert_eq!(summary(&list), expected);
    expect_problems(&list.problems, &[(Warning, "exports:2: n1 has no options")]);
}

#[test]
fn traps_that_open_an_export_to_everyone_are_named() {
    let list = read("/x/a n1 (rw)\n/x/b\n/x/c -rw");
    assert_eq!(summary(&list), ["/x/a n1", "/x/a <world> rw", "/x/b <world>", "/x/c <world> rw"]);
    let expected = [
        (Warning, "exports:1: n1 has no options"),
        (Warning, "exports:1: \"(rw)\" names no client"),
        (Warning, "exports:2: no client follows"),
        (Warning, "exports:3: no client follows"),
    ];
    expect_problems(&list.problems, &expected);
}

#[test]
fn entries_are_ordered_by_kind_and_then_as_listed() {
    let list = read(
        "/x/a *(ro) @farm(ro) gpu[1-4].Lab(ro) 192.0.2.0/255.255.255.0(ro) 192.0.2.17/28(rw)\n\
         /x/a 2001:db8::1(rw) 10.0.0.*(ro)\n/x/a 2001:db8::1(ro)",
    );
    let clients: Vec<_> = list.folders[0].entries.iter().map(|it| it.client.to_string()).collect();
    let expected =
        ["2001:db8::1", "192.0.2.0/24", "192.0.2.16/28", "gpu[1-4].lab", "10.0.0.*", "@farm", "*"];
    assert_eq!(clients, expected);
    assert!(list.folders[0].entries[0].options.rights().writable);
    let expected = [
        (Warning, "exports:2: `10.0.0.*` is matched against host names"),
        (Warning, "exports:1: 192.0.2.16/28 never applies"),
        (Error, "exports:3: this entry is ignored: exports:2"),
    ];
    expect_problems(&list.problems, &expected);
}

#[test]
fn any_line_ending_reads_like_a_clean_file() {
    let clean = "# two\n/x/a n1(rw) \\\n  n2(ro)\n\n/x/b n3(rw)\n";
    let saved = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', " \t\n"),
        format!("\u{feff}{clean}"),
        clean.replace("rw", "RW"),
    ];
    for text in &saved {
        assert_eq!(read(text).to_string(), read(clean).to_string(), "{text:?}");
    }
    let expected = [
        (Warning, "exports:2: exportfs would not continue"),
        (Warning, "exports:4: exportfs would stop"),
    ];
    expect_problems(&read(&saved[0]).problems, &expected);
}

#[test]
fn what_cannot_be_enforced_refuses_only_its_own_entry() {
    for words in ["sec=none", "refer=/x@n9", "sec=none,rw"] {
        let list = read(format!("/x/a n1({words}) n2(rw)"));
        assert_eq!(summary(&list), ["/x/a n2 rw"]);
        expect_problems(&list.problems, &[(Error, "not served to n1: wirefs cannot enforce")]);
    }
    assert!(summary(&read("/x/a -sec=none n1(rw)")).is_empty());
}

#[test]
fn each_flavour_gets_only_the_words_that_apply_to_it() {
    for (words, expected) in [
        (
            "sec=sys,ro,sec=krb5,rw,no_root_squash",
            "sec=sys,ro,root_squash,sec=krb5,rw,no_root_squash",
        ),
        ("sec=krb5,rw,sec=sys,ro", "sec=krb5,rw,root_squash,sec=sys,ro,root_squash"),
        ("rw,sec=krb5p:KRB5i:sys", "sec=krb5p:krb5i:sys,rw,root_squash"),
        ("sec=sys,rw,xprtsec=mtls:tls", "sec=sys,rw,root_squash,xprtsec=mtls:tls"),
    ] {
        let listing = read(format!("/x/a n1({words})")).to_string();
        let brief = listing.replace(",secure", "").replace(",no_all_squash", "");
        assert!(brief.ends_with(&format!("no_subtree_check,{expected})\n")), "{brief}");
        assert_eq!(read(&listing).to_string(), listing);
    }
    assert!("xprtsec=ssl".parse::<Options>().unwrap_err().contains("none, tls or mtls"));
}

#[test]
fn values_of_options() {
    let list = read(
        "/x/a *(fsid=root,crossmnt,anonuid=-2,anongid=7,mp=/x)\n/x/b *(fsid=0x10)\n\
         /x/c *(fsid=01234567:89abcdef:01234567:89ABCDEF)\n/x/d *(fsid=16)",
    );
    let expected = [
        "/x/a <world> crossmnt fsid=0 mountpoint=/x anonuid=4294967294 anongid=7",
        "/x/b <world> fsid=16",
        "/x/c <world> fsid=0123456789abcdef0123456789abcdef",
        "/x/d <world> fsid=16",
    ];
    assert_eq!(summary(&list), expected);
    expect_problems(&list.problems, &[(Warning, "exports:4: /x/b has fsid=16 too")]);
}

#[test]
fn a_mistake_costs_only_its_entry_and_names_the_cause() {
    for (line, cause) in [
        ("/x/a n1(rw, sync)", "holds no spaces"),
        ("/x/a n1(rw),n2(rw)", "a space must follow"),
        ("/x/a n1(writable)", "unknown export option \"writable\""),
        ("/x/a n1(anonuid=me)", "a user number"),
        ("/x/a n1(anonuid=-1)", "a user number"),
        ("/x/a 192.0.2.0/33(rw)", "not a network"),
        ("/x/a 192.0.2.0/255.0.255.0(rw)", "not a network"),
        ("/x/a 192.0.2(rw)", "not an IP address"),
        ("/x/a [2001:db8::1](rw)", "without brackets"),
        ("\"/x/a *(rw)", "not closed"),
        ("n2(rw)", "expected a path"),
        ("/x/a /x/b n2(rw)", "expected a client"),
        ("/x/a -rw,writable n1 n2(ro)", "unknown export option"),
        ("/x/a 192.0.2.7,192.0.2.8(rw)", "not an address"),
        ("/x/a [2001(rw)", "wildcard"),
    ] {
        let list = read(format!("/x/good *(ro)\n{line}"));
        expect_problems(&list.problems, &[(Malformed, cause)]);
        assert!(list.problems[0].message.starts_with("exports:2: ") && !list.is_well_formed());
        assert_eq!(summary(&list), ["/x/good <world>"], "{line}");
    }
    expect_problems(&read(b"\xff\xfe/\0x\0").problems, &[(Fatal, "UTF-16")]);
}

#[test]
fn a_client_with_a_mistake_never_falls_to_a_wider_entry() {
    for text in [
        "/x/a 192.0.2.7(ro,al_squash) *(rw)",
        "/x/a 192.0.2.7(ro, all_squash) *(rw)",
        "/x/a 192.0.2.6,192.0.2.7(ro) *(rw)",
        "/x/a 192.0.2.6(ro),192.0.2.7(ro) *(rw)",
        "/x/a 192.0.2.0/33(ro) *(rw)",
        "/x/a 192.0.2(ro) 192.0.0.0/16(rw)",
        "/x/a *(rw)\n  192.0.2.7(ro)",
        "/x/a *(rw)\n\"/x/a 192.0.2.7(ro)",
    ] {
        let list = read(text);
        let first = list.folders[0].entries.candidates([192, 0, 2, 7].into()).next().unwrap();
        assert!(first.options.refusal().is_some(), "{text}");
    }
    assert_eq!(
        summary(&read("/x/a 192.0.2(rw) n1(rw, sync) n2(rw) *(ro)")),
        ["/x/a n2 rw", "/x/a <world>"]
    );
}

#[test]
fn what_exportfs_and_appliances_write_is_served() {
    let list = read("/x/a n1(subtree_check,fsid=-667483136,exclusive,no_delegations)");
    expect_problems(&list.problems, &[]);
    assert_eq!(summary(&list), ["/x/a n1 exclusive no_delegations fsid=3627484160"]);
    assert!(list.folders[0].entries[0].options.subtree_check);
}

#[test]
fn a_host_is_compared_only_with_the_entries_that_can_match_it() {
    let client = |n: u32| format!("10.{}.{}.0/24(ro) 10.{0}.{1}.1(rw) ", n / 256, n % 256);
    let list = read(format!("/x/a {} *(ro)", (0..20_000).map(client).collect::<String>()));
    let candidates = list.folders[0].entries.candidates([10, 9, 8, 1].into());
    let clients: Vec<_> = candidates.map(|entry| entry.client.to_string()).collect();
    assert_eq!(clients, ["10.9.8.1", "10.9.8.0/24", "*"]);
}

#[test]
fn a_folder_of_files_is_read_in_version_order_under_rootdir() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path();
    std::fs::create_dir(root.join("real")).unwrap();
    std::os::unix::fs::symlink("real", root.join("link")).unwrap();
    std::os::unix::fs::symlink("..", root.join("out")).unwrap();
    for (name, text) in [
        ("10-late.exports", "/real n1(ro)\n/out *(ro)\n/absent *(ro)"),
        ("9-early.exports", "/link n1(rw)"),
        (".hidden.exports", "/real *(rw)"),
        ("old.exports.bak", "/real *(rw)"),
    ] {
        std::fs::write(root.join(name), text).unwrap();
    }
    let mut config = Config::new("");
    (config.exports_files, config.root_folder) = (vec![root.into()], Some(root.into()));
    let list = ExportList::load(&config);
    assert_eq!(summary(&list), ["/absent <world>", "/real n1 rw"]);
    let expected = [(Error, "is ignored"), (Error, "outside rootdir"), (Error, "no such folder")];
    expect_problems(&list.problems, &expected);
}

#[test]
fn a_stricter_folder_or_the_state_inside_an_export_gets_a_warning() {
    let scratch = tempfile::tempdir().unwrap();
    for folder in ["a/strict", "a/loose"] {
        std::fs::create_dir_all(scratch.path().join(folder)).unwrap();
    }
    let file = scratch.path().join("exports");
    let text = "/a *(rw,crossmnt)\n/a/strict n1(ro)\n/a/loose n1(rw,no_root_squash)";
    std::fs::write(&file, text).unwrap();
    let mut config = Config::new(scratch.path().join("a/loose/../strict/state"));
    (config.exports_files, config.root_folder) = (vec![file], Some(scratch.path().into()));
    let expected =
        [(Warning, "exports:2: n1 can reach /a/strict through /a"), (Warning, "--state")];
    expect_problems(ExportList::load(&config).problems(), &expected);
}

#[test]
fn a_named_folder_goes_to_loopback_or_else_only_where_allowed() {
    let scratch = tempfile::tempdir().unwrap();
    let mut config = Config::new("");
    config.folders.push(scratch.path().into());
    let clients = |config: &Config| -> Vec<String> {
        ExportList::load(config).folders[0].entries.iter().map(|it| it.client.to_string()).collect()
    };
    assert_eq!(clients(&config), ["::1", "127.0.0.0/8"]);
    config.allow.push("192.0.2.0/24".parse().unwrap());
    assert_eq!(clients(&config), ["192.0.2.0/24"]);

    let rights = "async".parse::<Options>().unwrap().rights();
    assert!(rights.writable && rights.root_squash);
    assert_eq!(rights.secure, rustix::process::geteuid().is_root());
    assert!("sec=none".parse::<Options>().unwrap_err().contains("cannot enforce"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn what_is_printed_reads_back_the_same(name in prop::collection::vec(1..=255u8, 1..20)) {
        let octal: String = name.iter().map(|byte| format!("\\{byte:03o}")).collect();
        let first = read(format!("/x/a{octal} n1(rw,fsid=3)"));
        let again = read(format!("\"{}\" n1(rw)", escaped(&first.folders[0].path)));
        prop_assert_eq!(&again.folders[0].path, &first.folders[0].path);
    }

    #[test]
    fn no_text_panics(text in r##"([/\\"#(),=*@\[\]\r\n 0-7-]|rw|sec|fsid|sys|é){0,40}"##) {
        fuzz_exports(text.as_bytes());
    }
}
