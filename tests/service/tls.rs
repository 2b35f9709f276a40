//! RPC-with-TLS between our own two ends. The lab has the kernel's.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use wirefs_proto::nfs3::Status;

use crate::site::{Server, Site, expect_failure, large_contents, outcome};
use crate::wire::Caller;

const TLS: &str = "xprtsec=tls&tls_ca=ours.pem";
const MTLS: &str = "xprtsec=mtls&tls_ca=ours.pem&tls_certificate=client.pem&tls_key=client.key";
const FLAGS: &str = "--tls-certificate server.pem --tls-key server.key --tls-ca ours.pem";

/// Writes `AUTHORITY.pem`, and a certificate of localhost with its key for each of `holders`.
fn issue(site: &Site, authority: &str, holders: &[&str]) {
    let mut settings = CertificateParams::default();
    settings.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    settings.distinguished_name.push(DnType::CommonName, authority);
    let issuer = CertifiedIssuer::self_signed(settings, KeyPair::generate().unwrap()).unwrap();
    site.write(&format!("{authority}.pem"), &issuer.pem(), 0o644);
    for holder in holders {
        let (key, settings) =
            (KeyPair::generate().unwrap(), CertificateParams::new(["localhost".into()]));
        let certificate = settings.unwrap().signed_by(&key, &issuer).unwrap();
        // As an editor on Windows would save it.
        let saved = format!("\u{feff}{}", certificate.pem().replace('\n', " \r\n"));
        site.write(&format!("{holder}.pem"), &saved, 0o644);
        site.write(&format!("{holder}.key"), &key.serialize_pem(), 0o600);
    }
}

fn start() -> (Site, Server) {
    let site = Site::new();
    issue(&site, "ours", &["server", "client"]);
    site.export("~/a *(rw,insecure,xprtsec=tls)\n~/b *(rw,insecure,xprtsec=mtls)");
    let server = site.serve(&format!("--exports exports {FLAGS}"));
    (site, server)
}

fn cat(site: &Site, server: &Server, name: &str, options: &str) -> Result<Vec<u8>, String> {
    outcome(&mut site.client(&["cat", &site.url(server.port, name, options)]))
}

#[test]
fn a_large_file_goes_there_and_back_in_each_version() {
    let ((site, server), contents) = (start(), large_contents());
    fs::write(site.path("large"), &contents).unwrap();
    for (name, options) in
        [("a/copy", format!("{TLS}&version=3")), ("b/copy", format!("{MTLS}&nconnect=2"))]
    {
        outcome(&mut site.client(&["cp", "large", &site.url(server.port, name, &options)]))
            .unwrap();
        assert!(fs::read(site.path(name)).unwrap() == contents);
        assert!(cat(&site, &server, name, &options).unwrap() == contents);
    }
}

#[test]
fn less_than_the_export_asks_for_is_refused_and_logged() {
    let (site, server) = start();
    expect_failure(cat(&site, &server, "b/file", TLS), "another `sec=` or `xprtsec=`");
    assert!(server.await_log("asks for xprtsec=mtls").ends_with("came with xprtsec=tls"));
    expect_failure(cat(&site, &server, "a/file", "version=4.2"), "another `sec=` or `xprtsec=`");
    assert!(server.await_log("asks for xprtsec=tls").ends_with("came with xprtsec=none"));
}

#[test]
fn a_handle_is_of_no_use_in_a_plain_call() {
    let (site, server) = start();
    let mut caller = Caller::new(&server, 1);
    let root = caller.mount(&site.path("a")).unwrap();
    assert_eq!(caller.lookup(&root, "file"), Err(Status::Access));
    site.export("~/a *(rw,insecure)");
    site.run("reload");
    let file = caller.lookup(&root, "file").unwrap();
    site.export("~/a *(rw,insecure,xprtsec=tls:mtls)");
    site.run("reload");
    assert_eq!(cat(&site, &server, "a/file", TLS).unwrap(), b"in a");
    assert_eq!(
        (caller.read(&file), caller.write(&file, "no")),
        (Err(Status::Access), Err(Status::Access))
    );
}

#[test]
fn each_end_refuses_a_certificate_that_it_does_not_know() {
    let (site, server) = start();
    issue(&site, "theirs", &["client"]);
    expect_failure(cat(&site, &server, "b/file", MTLS), "cannot reach");
    assert!(server.await_log("its handshake failed").contains("UnknownIssuer"));
    expect_failure(cat(&site, &server, "a/file", "xprtsec=tls&tls_ca=theirs.pem"), "UnknownIssuer");
    let by_address = site.url(server.port, "a/file", TLS).replace("localhost", "127.0.0.1");
    expect_failure(outcome(&mut site.client(&["cat", &by_address])), "not valid for name");
}

#[test]
fn a_reload_takes_new_certificates_and_keeps_the_old_if_they_are_broken() {
    let (site, server) = start();
    issue(&site, "ours", &["server"]);
    expect_failure(cat(&site, &server, "a/file", TLS), "certificate");
    assert_eq!(site.run("reload").0, 0);
    assert_eq!(cat(&site, &server, "a/file", TLS).unwrap(), b"in a");

    fs::copy(site.path("client.key"), site.path("server.key")).unwrap();
    let (status, _, log) = site.run("reload");
    assert!(status == 1 && log.contains("it is not the key of server.pem"), "{log}");
    assert_eq!(cat(&site, &server, "a/file", TLS).unwrap(), b"in a");
    let (status, _, log) = site.run(&format!("serve --check a {FLAGS}"));
    assert!(status == 1 && log.contains("it is not the key of server.pem"), "{log}");
}

#[test]
fn a_client_that_asks_for_tls_never_goes_on_without() {
    let site = Site::new();
    issue(&site, "ours", &[]);
    let server = site.serve("a -o insecure");
    expect_failure(cat(&site, &server, "a/file", TLS), "the server does not offer TLS");
    server.await_log("this server has no --tls-certificate");
}
