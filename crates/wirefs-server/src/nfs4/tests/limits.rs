//! The table of limits in docs/protocols.md, with its numbers written out.

use std::fs;

use wirefs_proto::xdr::Decoder;

use super::site::LockType::Write;
use super::site::*;

fn introduce(site: &Site, host: u8, number: u32) -> Status {
    let (owner, protection) = (&number.to_be_bytes(), ProtectionAsked::None);
    let args =
        ExchangeIdArgs { verifier: [0; 8], owner, flags: 0, protection, implementation: None };
    site.finish(Pending::new(host, &[Operation::ExchangeId(args)], b"")).status()
}

#[test]
fn clients_are_limited_for_each_address_and_in_all() {
    let site = Site::new();
    for host in 1..=8 {
        for number in 0..4096 {
            assert_eq!(introduce(&site, host, u32::from(host) << 16 | number), Status::Ok);
        }
        assert_eq!(introduce(&site, host, 0), Status::Delay);
    }
    assert_eq!(introduce(&site, 9, 0), Status::Delay);
}

#[test]
fn a_session_gets_no_more_than_the_limits_whatever_it_asks_for() {
    let site = Site::new();
    let ExchangeIdResult { client_id, sequence_id, .. } = site.exchange(1, [0; 8]).get();
    let fore = Channel {
        max_request_bytes: u32::MAX,
        max_response_bytes: u32::MAX,
        max_cached_response_bytes: u32::MAX,
        max_operations: u32::MAX,
        max_requests: u32::MAX,
        ..CHANNEL
    };
    let create = Operation::CreateSession(CreateSessionArgs {
        client_id,
        sequence_id,
        flags: session_flags::PERSIST,
        fore,
        back: CHANNEL,
        callback_program: 0,
        callback_security: List::EMPTY,
    });
    let CreateSessionResult { fore, flags, .. } =
        site.finish(Pending::new(1, &[create], b"")).get();
    let expected = Channel {
        max_request_bytes: (1 << 20) + 4096,
        max_response_bytes: (1 << 20) + 4096,
        max_cached_response_bytes: 2560,
        max_operations: 128,
        max_requests: 1024,
        ..CHANNEL
    };
    assert_eq!((fore, flags), (expected, 0));
}

#[test]
fn a_listing_comes_in_replies_of_256_kib() {
    let site = Site::new();
    (0..1100).for_each(|it| fs::write(site.path(&format!("data/{it:0250}")), "").unwrap());
    let (host, max_bytes, attributes) = (site.mount(1), 1 << 20, Bitmap::EMPTY);
    let args =
        ReaddirArgs { cookie: 0, verifier: [0; 8], max_name_bytes: 0, max_bytes, attributes };
    let answer = host.call(&[Operation::PutRootFh, Operation::Readdir(args)]);
    let body = answer.body().rest();
    assert_eq!(
        (body.len().div_ceil(1024), Decoder::new(&body[body.len() - 4..]).bool()),
        (256, Ok(false))
    );
}

/// Clones of a tally stand for state that would take too long to make.
#[test]
fn at_the_limit_on_open_files_an_absent_client_makes_room() {
    let site = Site::new();
    let (silent, busy) = (site.mount(1), site.mount(2));
    silent.file("f");
    let _others = vec![site.nfs4.state.common.opens.clone(); 4_194_304 - 2];
    busy.file("g");
    assert_eq!(busy.open("h", share::BOTH, share::NONE), Err(Status::NoSpc));
    site.pass(LEASE / 2);
    busy.call(&[]);
    site.pass(LEASE / 2);
    assert_eq!(busy.open("h", share::BOTH, share::NONE), Err(Status::Delay));
    site.finish_chores();
    busy.file("h");
    assert_eq!(silent.call(&[]).status(), Status::BadSession);
}

#[test]
fn a_lock_past_the_limit_is_refused_until_there_is_room() {
    let site = Site::new();
    let host = site.mount(1);
    let file = host.file("f");
    let mut others = vec![site.nfs4.state.common.locks.clone(); 1_048_576];
    assert_eq!(host.lock(&file, Write, 0, 1).status(), Status::ServerFault);
    others.truncate(1_048_570);
    assert_eq!(host.lock(&file, Write, 0, 1).status(), Status::Ok);
}
