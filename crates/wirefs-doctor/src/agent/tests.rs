//! A real agent on loopback, under the doctor's own client.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use super::*;
use crate::report::{Direction, Shape, Transport};
use crate::scratch::{Load, Sample};

const SLICE: Duration = Duration::from_millis(20);
const SHAPE: Shape = Shape { block_bytes: 1 << 20, streams: 1, depth: 2 };

fn agent(allow: &str, scratch: Option<&Path>) -> Agent {
    let (allow, scratch) = (vec![allow.parse().unwrap()], scratch.map(Into::into));
    let settings =
        AgentSettings { allow, scratch, listen: Some(Ipv4Addr::LOCALHOST.into()), port: 0 };
    Agent::start(settings, Cancel::default()).unwrap()
}

fn connect(agent: &Agent) -> Result<Peer> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    Peer::connect(agent.address(), Arc::new(runtime.unwrap()))
}

fn disk(peer: &Peer, shape: Shape) -> Result<Sample> {
    peer.ask(&Request::Disk { load: Load::direct(Direction::Read, shape), millis: 5 })
}

#[test]
fn data_flows_both_ways_on_the_wire_and_over_rpc() {
    let agent = agent("127.0.0.0/8", None);
    let mut peer = connect(&agent).unwrap();
    for direction in Direction::BOTH {
        assert!(peer.wire(Transport::Tcp, direction, 2, SLICE).unwrap() > 0.0);
        assert!(peer.rpc(Transport::Tcp, direction, SHAPE, SLICE).unwrap() > 0.0);
    }
    assert!(disk(&peer, SHAPE).unwrap_err().to_string().contains("without --scratch"));
}

#[test]
fn the_self_test_checks_every_trial_and_does_not_pass_without_rdma() {
    let (agent, mut report) = (agent("127.0.0.0/8", None), Vec::new());
    let has_passed = self_test(Some(&agent.address().to_string()), &mut report).unwrap();
    let report = String::from_utf8(report).unwrap();
    assert_eq!(report.matches("ok     TCP").count(), echo::TRIALS.len(), "{report}");
    assert_eq!(has_passed, report.matches("ok     RDMA").count() == echo::TRIALS.len(), "{report}");
    assert_eq!(has_passed, !report.contains("FAILED"), "{report}");
}

#[test]
fn a_host_that_is_not_allowed_gets_nothing_on_either_port() {
    let agent = agent("192.0.2.0/24", None);
    assert!(connect(&agent).err().unwrap().to_string().contains("--allow"));
    let wire_port = agent.wire_listener.local_addr().unwrap();
    assert!(wire::tcp::measure(wire_port, Direction::Read, 1, SLICE).is_err());
}

#[test]
fn the_bare_exchange_of_version_1_is_understood_and_others_are_not() {
    let agent = agent("127.0.0.1/32", None);
    let first_byte = |order: &[u8]| {
        let mut stream = TcpStream::connect(agent.wire_listener.local_addr().unwrap()).unwrap();
        stream.write_all(order).unwrap();
        stream.read(&mut [0]).unwrap_or(0)
    };
    assert_eq!(first_byte(b"wfw\x01\0\0\0\0\0\0\0\x14"), 1);
    assert_eq!(first_byte(b"wfw\x02\0\0\0\0\0\0\0\x14"), 0);
    assert_eq!(first_byte(b"GET / HTTP/1"), 0);
}

#[test]
fn the_scratch_file_is_bounded_and_removed() {
    let folder = tempfile::tempdir().unwrap();
    let files = || fs::read_dir(folder.path()).unwrap().count();
    let agent = agent("127.0.0.1/32", Some(folder.path()));
    let peer = connect(&agent).unwrap();
    for excess in [
        Shape { depth: 1 << 20, ..SHAPE },
        Shape { streams: 9, ..SHAPE },
        Shape { block_bytes: 0, ..SHAPE },
    ] {
        assert!(disk(&peer, excess).unwrap_err().to_string().contains("a disk load has"));
    }
    assert!(disk(&peer, SHAPE).unwrap().bytes_per_second > 0.0);
    assert_eq!(files(), 1);
    peer.ask::<()>(&Request::Finish).unwrap();
    assert_eq!(files(), 0);
    disk(&peer, SHAPE).unwrap();
    drop(agent);
    assert_eq!(files(), 0);
}

#[test]
fn only_a_doctors_files_within_the_scratch_folder_are_evicted() {
    let outside = tempfile::tempdir().unwrap();
    let scratch = outside.path().join("scratch");
    fs::create_dir_all(scratch.join("sub")).unwrap();
    for file in [".wirefs-doctor-1", "scratch/sub/.wirefs-doctor-1", "scratch/users-file"] {
        fs::write(outside.path().join(file), "data").unwrap();
    }
    let stranger = outside.path().join(".wirefs-doctor-1");
    std::os::unix::fs::symlink(&stranger, scratch.join(".wirefs-doctor-2")).unwrap();
    std::os::unix::fs::symlink(outside.path(), scratch.join("up")).unwrap();

    let agent = agent("127.0.0.1/32", Some(&scratch));
    let peer = connect(&agent).unwrap();
    let found =
        |path: &str| peer.ask::<usize>(&Request::Evict { paths: vec![path.into()] }).unwrap();
    assert_eq!(found("sub/.wirefs-doctor-1"), 1);
    let absolute = stranger.to_str().unwrap();
    for path in [
        "users-file",
        "../.wirefs-doctor-1",
        "up/.wirefs-doctor-1",
        ".wirefs-doctor-2",
        absolute,
        "",
    ] {
        assert_eq!(found(path), 0, "{path}");
    }
}
