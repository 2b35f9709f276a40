use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;

use super::expect_problems;
use crate::config::Severity::{Fatal, Malformed, Warning};
use crate::config::nfs_conf_file::{Surroundings, Values};
use crate::config::{Config, Problem, Versions};

/// Reads the first of `files`, with `FROM_PROCESS=2222` in the environment.
fn read_files(files: &[(&str, &str)]) -> (Config, Vec<Problem>) {
    let read = |path: &Path| {
        let file = files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| text.as_bytes().to_vec()).ok_or(ErrorKind::NotFound.into())
    };
    let variable = |name: &str| (name == "FROM_PROCESS").then(|| "2222".to_owned());
    let mut values = Values::new(Surroundings { read: &read, variable: &variable });
    values.read(Path::new(files[0].0), None).unwrap();
    let mut config = Config::new("");
    config.take_settings(&mut values, |host| (host == "ib0").then(|| vec![[192, 0, 2, 9].into()]));
    (config, values.problems)
}

fn read(text: &str) -> (Config, Vec<Problem>) {
    read_files(&[("nfs.conf", text)])
}

#[test]
fn rdma_is_a_switch_or_a_port() {
    for (lines, port, warnings) in [
        ("", None, 0),
        ("rdma = y", Some(20049), 0),
        ("rdma = y\nrdma-port = 3000", Some(3000), 0),
        ("rdma = nfsrdma", Some(20049), 0),
        ("rdma = 4000\nrdma-port = 3000", Some(4000), 1),
        ("rdma-port = 3000", None, 1),
        ("rdma = Off", None, 0),
    ] {
        let (config, problems) = read(&format!("[nfsd]\n{lines}"));
        assert_eq!((config.rdma_port, problems.len()), (port, warnings), "{lines}");
    }
}

#[test]
fn case_quotes_comments_and_line_endings() {
    let clean = "; a\n[mountd]\nthreads=2\nmanage-gids=T\n[ NFSD ]\n\tThreads = \"1\" # b\n\
                 HOST = 'ib0,\\\n 2001:db8::1'\nport = 3049 ; c\nlease-time =\ngrace-time=7\n";
    for text in [clean.to_owned(), clean.replace('\n', " \r\n"), format!("\u{feff}{clean}")] {
        let (config, problems) = read(&text);
        expect_problems(&problems, &[]);
        let hosts: [IpAddr; 2] = ["192.0.2.9", "2001:db8::1"].map(|it| it.parse().unwrap());
        assert_eq!((config.threads.unwrap().get(), config.port), (1, 3049));
        assert_eq!((config.lease_time.as_secs(), config.grace_time.as_secs()), (90, 7));
        assert!(config.manage_gids && config.listen == hosts);
    }
}

#[test]
fn versions_and_what_is_not_spoken() {
    let (config, problems) = read("[nfsd]\nvers3=0\nvers4.1=no\nudp=y\nvers4.0=n\nthreds=4");
    assert_eq!(config.versions, Versions { v3: false, v4_1: false, v4_2: true });
    expect_problems(&problems, &[(Warning, "nfs.conf:4: `udp`"), (Warning, "\"threds\"")]);
    let (config, _) = read("[nfsd]\nvers4=n\nvers4.2=y");
    assert_eq!(config.versions, Versions { v3: true, v4_1: false, v4_2: false });
    expect_problems(&read("[nfsd]\nvers3=n\nvers4=n").1, &[(Fatal, "no version")]);
}

#[test]
fn an_include_is_found_beside_its_file_and_keeps_its_sections_to_itself() {
    let main = "[nfsd]\ngrace-time=1\ninclude=site\ninclude=-absent\ninclude=lost\nport=3049";
    let site = "grace-time=2\nport=1\n[exports]\nrootdir=/jail";
    let (config, problems) = read_files(&[("/etc/nfs.conf", main), ("/etc/site", site)]);
    assert_eq!((config.grace_time.as_secs(), config.port), (2, 3049));
    assert_eq!(config.root_folder.unwrap(), Path::new("/jail"));
    expect_problems(&problems, &[(Warning, "nfs.conf:5: cannot include /etc/lost")]);
    expect_problems(&read("include=nfs.conf").1, &[(Malformed, "include itself")]);
}

#[test]
fn the_environment_of_the_process_beats_the_section() {
    let (config, problems) = read(
        "[nfsd]\nport=$FROM_PROCESS\ngrace-time=$Grace\nlease-time=$UNSET\n\
         [environment]\nFROM_PROCESS=1\nGRACE=5",
    );
    assert_eq!(
        (config.port, config.grace_time.as_secs(), config.lease_time.as_secs()),
        (2222, 5, 90)
    );
    expect_problems(&problems, &[(Warning, "nfs.conf:4: \"$UNSET\" is not set")]);
}

#[test]
fn a_bad_line_names_the_cause() {
    for (line, cause) in [
        ("threads = many", "a number above 0"),
        ("port = 70000", "a port"),
        ("vers3 = maybe", "y or n"),
        ("threads 8", "name = value"),
        ("[mountd", "lacks its `]`"),
    ] {
        let (config, problems) = read(&format!("[nfsd]\ngrace-time = 7\n{line}"));
        expect_problems(&problems, &[(Malformed, cause)]);
        assert_eq!((config.grace_time.as_secs(), config.port), (7, 2049));
    }
}

#[test]
fn a_bad_setting_never_widens_access() {
    let listen = |line: &str| read(&format!("[nfsd]\n{line}")).0.listen;
    assert_eq!(listen("host = unknown,ib0"), [IpAddr::from([192, 0, 2, 9])]);
    for line in ["host = unknown", "host ib0", "host = 'ib0"] {
        assert_eq!(listen(line), [IpAddr::from([127, 0, 0, 1])], "{line}");
    }
    assert!(read("[mountd]\nmanage-gids = ja").0.manage_gids);
    assert_eq!(read("[exports]\nrootdir = jail").1.last().unwrap().severity, Fatal);
}

#[test]
fn drop_in_files_override_the_main_one() {
    let scratch = tempfile::tempdir().unwrap();
    let main = scratch.path().join("nfs.conf");
    std::fs::write(&main, "[nfsd]\nport=3049\ngrace-time=9").unwrap();
    std::fs::create_dir(scratch.path().join("nfs.conf.d")).unwrap();
    std::fs::write(scratch.path().join("nfs.conf.d/local.conf"), "[nfsd]\nport=4049").unwrap();
    let mut config = Config::new("");
    expect_problems(&config.read_nfs_conf(&main), &[]);
    assert_eq!((config.port, config.grace_time.as_secs()), (4049, 9));
}
