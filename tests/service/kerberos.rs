//! Kerberos between our own two ends, with a real KDC on loopback. The lab has the kernel's ends.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use wirefs_proto::nfs3::{Procedure, Status};
use wirefs_proto::rpc::{self, CallHeader, Credential, NFS_PROGRAM};
use wirefs_proto::xdr::Decoder;

use crate::relay::relay;
use crate::site::{Server, Site, eventually, expect_failure, large_contents, outcome};
use crate::wire::Caller;

const FLAVORS: [&str; 3] = ["krb5", "krb5i", "krb5p"];

struct Realm {
    site: Site,
    kdc: Child,
    server: Server,
}

fn in_realm<'a>(site: &Site, command: &'a mut Command) -> &'a mut Command {
    command.current_dir(site.path("")).envs([
        ("KRB5_CONFIG", site.path("krb5.conf")),
        ("KRB5_KDC_PROFILE", site.path("krb5.conf")),
        ("KRB5_KTNAME", site.path("server.keytab")),
        ("KRB5CCNAME", site.path("tickets")),
        ("KRB5RCACHEDIR", site.path("")),
    ])
}

fn run(site: &Site, words: &str) -> Result<Vec<u8>, String> {
    outcome(in_realm(site, Command::new("sh").args(["-c", words])))
}

impl Realm {
    /// `daemon` is also a local user, and `stranger` is not. Only the first has a ticket.
    fn start() -> Self {
        let site = Site::new();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let folder = site.path("").display().to_string();
        let settings = format!(
            "[libdefaults]\ndefault_realm = LAB.TEST\ndns_lookup_kdc = false\nclockskew = 3\n\
             dns_canonicalize_hostname = false\nqualify_shortname = \"\"\nudp_preference_limit = 1\n\
             [realms]\nLAB.TEST = {{\nkdc = 127.0.0.1:{port}\nkdc_listen = \"\"\n\
             kdc_tcp_listen = 127.0.0.1:{port}\ndatabase_name = {folder}/principals\n\
             key_stash_file = {folder}/stash\n}}\n"
        );
        site.write("krb5.conf", &settings, 0o644);
        run(&site, "kdb5_util create -s -P throwaway").unwrap();
        for (name, keytab) in
            [("nfs/localhost", "server"), ("daemon", "users"), ("stranger", "users")]
        {
            let add =
                format!("addprinc -randkey {name} && kadmin.local ktadd -k {keytab}.keytab {name}");
            run(&site, &format!("kadmin.local {add}")).unwrap();
        }
        let mut kdc = Command::new("krb5kdc");
        let kdc = in_realm(&site, kdc.arg("-n").stderr(Stdio::null())).spawn().unwrap();
        eventually("a ticket", || run(&site, "kinit -kt users.keytab daemon").is_ok());
        site.export(
            "~/a *(sec=krb5:krb5i:krb5p,rw,insecure)\n~/b *(insecure,sec=krb5p,rw,sec=krb5,ro)",
        );
        let server = site.start(in_realm(&site, &mut site.serve_command("--exports exports")));
        Self { site, kdc, server }
    }

    fn client(&self, words: &[&str]) -> Result<Vec<u8>, String> {
        outcome(in_realm(&self.site, &mut self.site.client(words)))
    }

    fn url(&self, name: &str, options: &str) -> String {
        self.site.url(self.server.port, name, options)
    }

    /// Copies `large` both ways through a relay, and checks both copies.
    fn copy_through(
        &self,
        flavor: &str,
        meddle: impl Fn(Vec<u8>) -> Vec<Vec<u8>> + Send + Sync + 'static,
    ) {
        let (port, contents) = (relay(self.server.port, meddle), large_contents());
        let url = self.site.url(port, "a/copy", &format!("sec={flavor}"));
        fs::write(self.site.path("large"), &contents).unwrap();
        self.client(&["cp", "large", &url]).unwrap();
        assert!(fs::read(self.site.path("a/copy")).unwrap() == contents);
        assert!(self.client(&["cat", &url]).unwrap() == contents);
    }
}

impl Drop for Realm {
    fn drop(&mut self) {
        _ = self.kdc.kill();
        _ = self.kdc.wait();
    }
}

/// Changes the first message of bulk data in one direction.
fn once(
    is_reply: bool,
    change: fn(Vec<u8>) -> Vec<Vec<u8>>,
) -> impl Fn(Vec<u8>) -> Vec<Vec<u8>> + Send + Sync {
    let is_done = AtomicBool::new(false);
    move |message| {
        let is_due = message.len() > 100_000 && rpc::is_reply(&message) == is_reply;
        if is_due && !is_done.swap(true, SeqCst) { change(message) } else { vec![message] }
    }
}

fn flip(mut message: Vec<u8>, position: usize) -> Vec<Vec<u8>> {
    message[position] ^= 1;
    vec![message]
}

#[test]
#[ignore = "needs krb5-kdc, krb5-admin-server and krb5-user"]
fn data_passes_in_each_flavour_and_only_krb5p_hides_it() {
    let (realm, sample) = (Realm::start(), large_contents()[5000..5016].to_vec());
    for flavor in FLAVORS {
        let seen = Arc::new(Mutex::new([false; 2]));
        let (own, sample) = (seen.clone(), sample.clone());
        realm.copy_through(flavor, move |message| {
            let shows = message.windows(sample.len()).take(10_000).any(|it| it == sample);
            own.lock().unwrap()[usize::from(rpc::is_reply(&message))] |= shows;
            vec![message]
        });
        assert_eq!(*seen.lock().unwrap(), [flavor != "krb5p"; 2]);
        let url = realm.url("a/copy", &format!("sec={flavor}&version=3"));
        assert!(realm.client(&["cat", &url]).unwrap() == large_contents());
    }
}

#[test]
#[ignore = "needs root, krb5-kdc, krb5-admin-server and krb5-user"]
fn the_ticket_decides_the_user_and_the_flavour_decides_the_rights() {
    use std::os::unix::fs::MetadataExt;

    let realm = Realm::start();
    let make = |name, options| realm.client(&["mkdir", &realm.url(name, options)]);
    let owner = |name| fs::metadata(realm.site.path(name)).unwrap().uid();
    make("b/own", "sec=krb5p&uid=0").unwrap();
    assert_eq!(owner("b/own"), 1);
    expect_failure(make("b/new", "sec=krb5"), "read-only");
    expect_failure(make("b/new", "sec=krb5i"), "another `sec=`");
    assert!(realm.server.await_log("asks for sec=krb5p:krb5").ends_with("came with sec=krb5i"));
    expect_failure(make("a/new", "version=3"), "another `sec=`");

    let mut plain = Caller::new(&realm.server, 1);
    let root = plain.mount(&realm.site.path("a")).unwrap();
    assert_eq!(plain.call(Procedure::Fsinfo, &wirefs_proto::nfs3::Handle(&root)), Ok(()));
    assert_eq!(plain.lookup(&root, "file"), Err(Status::Access));

    run(&realm.site, "kinit -kt users.keytab stranger").unwrap();
    make("b/other", "sec=krb5p").unwrap();
    assert_eq!(owner("b/other"), 65534);
}

#[test]
#[ignore = "needs krb5-kdc, krb5-admin-server and krb5-user"]
fn a_replayed_or_altered_message_is_refused_and_no_data_comes_out_wrong() {
    let realm = Realm::start();
    realm.copy_through("krb5", once(false, |call| vec![call.clone(), call]));
    realm.server.await_log("is a replay");
    // The low byte of the program's version.
    realm.copy_through("krb5", once(false, |call| flip(call, 19)));
    realm.server.await_log("has an altered header");

    for flavor in ["krb5i", "krb5p"] {
        let realm = Realm::start();
        realm.copy_through(flavor, once(true, |reply| flip(reply, 50_000)));
        let port = relay(realm.server.port, once(false, |call| flip(call, 50_000)));
        let url = realm.site.url(port, "a/spoilt", &format!("sec={flavor}"));
        expect_failure(realm.client(&["cp", "large", &url]), "could not decode");
        realm.server.await_log("has altered arguments");
    }
}

#[test]
#[ignore = "needs krb5-kdc, krb5-admin-server and krb5-user"]
fn a_missing_foreign_or_expired_ticket_is_refused_with_the_cause() {
    let realm = Realm::start();
    let cat = |port| realm.client(&["cat", &realm.site.url(port, "a/file", "sec=krb5&timeout=2")]);
    run(&realm.site, "kdestroy").unwrap();
    expect_failure(cat(realm.server.port), "`kinit` gets a ticket");

    // The first call of substance is held back until the ticket and the skew have run out.
    run(&realm.site, "kinit -l 6s -kt users.keytab daemon").unwrap();
    let held = Arc::new(Mutex::new(None));
    let own = held.clone();
    let port = relay(realm.server.port, move |message| {
        match CallHeader::decode(&mut Decoder::new(&message)) {
            Ok(CallHeader {
                program: NFS_PROGRAM,
                procedure: 1,
                credential: Credential::Gss { .. },
                ..
            }) => {
                own.lock().unwrap().get_or_insert(message);
                Vec::new()
            }
            _ => vec![message],
        }
    });
    cat(port).unwrap_err();
    std::thread::sleep(std::time::Duration::from_secs(10));
    Caller::new(&realm.server, 1).send_raw(held.lock().unwrap().as_ref().unwrap());
    realm.server.await_log("came after the ticket had expired");
    expect_failure(cat(realm.server.port), "expired");

    run(&realm.site, "kadmin.local cpw -randkey nfs/localhost && kinit -kt users.keytab daemon")
        .unwrap();
    expect_failure(cat(realm.server.port), "the server refused the ticket for nfs@localhost");
    assert!(realm.server.await_log("its Kerberos ticket was not accepted").contains("kvno"));
}
