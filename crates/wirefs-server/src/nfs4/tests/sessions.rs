use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use wirefs_proto::xdr::Encoder;
use wirefs_sys::Patience::{Inline, MayWait};
use wirefs_sys::costs::Costs;
use wirefs_transport::server::Wait;

use super::site::*;
use crate::nfs4::limits::MAX_SESSIONS_PER_CLIENT;

/// Sends the same call twice, as a client does after it has lost its connection.
fn twice(site: &Site, host: &Host<'_>, operations: &[Operation<'_>], cache: bool) -> [Answer; 2] {
    let first = site.finish(host.prepare(operations, b"", cache));
    host.sequence_id.set(host.sequence_id.get() - 1);
    [first, site.finish(host.prepare(operations, b"", cache))]
}

#[test]
fn a_retry_is_never_run_again() {
    let site = Site::new();
    let host = site.mount(1);
    let remove = [Operation::PutRootFh, Operation::Remove(b"f")];
    fs::write(site.path("data/f"), "").unwrap();
    let [first, again] = twice(&site, &host, &remove, true);
    assert_eq!((first.status(), &again), (Status::Ok, &first));

    fs::write(site.path("data/f"), "").unwrap();
    let statuses = twice(&site, &host, &remove, false).map(|answer| answer.status());
    assert_eq!(statuses, [Status::Ok, Status::RetryUncachedRep]);
}

#[test]
fn a_replayed_read_keeps_its_data_out_of_line() {
    let site = Site::new();
    let host = site.mount(1);
    let file = host.file("f");
    host.write(&file, 0, b"hello");
    let read = Operation::Read(ReadArgs { stateid: file.stateid, offset: 0, count: 1 << 20 });
    let operations = [Operation::PutFh(&file.handle), read, Operation::GetFh];
    let first = site.finish(host.prepare(&operations, b"", true));
    fs::write(site.path("data/f"), "other").unwrap();
    host.sequence_id.set(host.sequence_id.get() - 1);
    let mut retry = host.prepare(&operations, b"", true);
    assert!(site.run(&mut retry, Inline) && retry.reply.has_payload());
    assert_eq!(retry.answer(), first);
}

#[test]
fn a_parked_call_keeps_its_slot_and_its_lease() {
    let site = Site::new();
    let host = site.mount(1);
    let operations = [Operation::PutRootFh, Operation::Open(creating("f"))];
    let mut parked = host.prepare(&operations, b"", true);
    assert!(!site.run(&mut parked, Inline));
    site.pass(3 * LEASE);
    host.sequence_id.set(host.sequence_id.get() - 1);
    assert_eq!(site.finish(host.prepare(&operations, b"", true)).status(), Status::Delay);
    assert!(site.run(&mut parked, MayWait));
    assert_eq!(parked.answer().get::<OpenResult>().stateid.seqid, 1);
}

#[test]
fn a_stable_write_gets_a_worker_to_itself_only_if_the_export_syncs() {
    for (option, brief) in [("sync", false), ("async", true)] {
        let site = Site::with(&["data"], &ONE_EXPORT.replace("rw", &format!("rw,{option}")));
        let host = site.mount(1);
        let Opened { handle, stateid } = host.file("f");
        let write = WriteArgs { stateid, offset: 0, stability: Stability::FileSync, length: 4 };
        let operations = [Operation::PutFh(&handle), Operation::Write(write)];
        let wait = site.wait_after(&mut host.prepare(&operations, b"data", false), Inline);
        let is_in_memory =
            rustix::fs::statfs(site.path("data")).unwrap().f_type == libc::TMPFS_MAGIC;
        assert_eq!(wait, (!is_in_memory).then_some(Wait::Worker { export: 0, brief }), "{option}");
    }
}

#[test]
fn an_abandoned_call_frees_its_slot() {
    let site = Site::new();
    let host = site.mount(1);
    let mut parked =
        host.prepare(&[Operation::PutRootFh, Operation::Open(creating("f"))], b"", true);
    assert!(!site.run(&mut parked, Inline));
    drop(parked);
    assert_eq!(host.call(&[]).status(), Status::Ok);
}

#[test]
fn reads_and_writes_take_no_shared_lock() {
    let site = Site::new();
    let host = site.mount(1);
    let file = host.file("f");
    let lock = host.lock(&file, LockType::Write, 0, 1).get();
    for stateid in [file.stateid, lock, Stateid::ANONYMOUS] {
        let read = Operation::Read(ReadArgs { stateid, offset: 0, count: 4096 });
        let operations = [Operation::PutFh(&file.handle), writing(stateid, 0, b"data"), read];
        let shared_locks = (0..3).map(|_| {
            let mut call = host.prepare(&operations, b"data", false);
            let before = Costs::of_this_thread().shared_locks;
            assert!(site.run(&mut call, MayWait));
            assert_eq!(call.answer().status(), Status::Ok);
            Costs::of_this_thread().shared_locks - before
        });
        assert_eq!(shared_locks.min(), Some(0));
    }
}

#[test]
fn a_restarted_client_loses_its_state_once_it_is_confirmed() {
    let site = Site::new();
    let before = site.mount(1);
    before.open("f", share::READ, share::BOTH).unwrap();
    site.exchange(1, [1; 8]);
    assert_eq!(before.call(&[]).status(), Status::Ok);
    let after = site.connect(1, [1; 8]);
    after.complete_reclaim();
    assert_eq!(before.call(&[]).status(), Status::BadSession);
    after.file("f");
}

#[test]
fn sessions_are_limited_and_all_memory_comes_back() {
    let site = Site::new();
    let hosts: Vec<_> = (0..MAX_SESSIONS_PER_CLIENT).map(|_| site.connect(1, [0; 8])).collect();
    let client_id = hosts[0].client_id;
    let one_more = Operation::CreateSession(CreateSessionArgs {
        client_id,
        sequence_id: hosts.len() as u32 + 1,
        flags: 0,
        fore: CHANNEL,
        back: CHANNEL,
        callback_program: 0,
        callback_security: List::EMPTY,
    });
    let alone = |operation| site.finish(Pending::new(1, &[operation], b"")).status();
    assert_eq!(alone(one_more), Status::NoSpc);
    assert_eq!(alone(Operation::DestroyClientid(client_id)), Status::ClientidBusy);
    for host in hosts {
        assert_eq!(alone(Operation::DestroySession(host.session)), Status::Ok);
    }
    assert_eq!(alone(Operation::DestroyClientid(client_id)), Status::Ok);
    assert_eq!(site.nfs4.counts(), Default::default());
    assert_eq!(site.nfs4.tick(site.now.get()), None);
}

#[test]
fn what_is_not_offered_says_so() {
    let site = Site::new();
    let host = site.mount(1);
    let status = |minor_version: u8, op| {
        let mut call = host.prepare(&[Operation::Other(op)], b"", false);
        call.arguments[11] = minor_version;
        site.finish(call).status()
    };
    assert_eq!(status(2, Op::GetDeviceList), Status::NotSupp);
    assert_eq!(status(2, Op::WriteSame), Status::NotSupp);
    assert_eq!(status(1, Op::WriteSame), Status::OpIllegal);
    assert_eq!(status(0, Op::SetClientid), Status::MinorVersMismatch);
}

#[test]
fn garbled_operations_get_a_whole_answer() {
    let site = Site::new();
    let host = site.mount(1);
    let (file, root) = (host.file("f"), host.find("").unwrap());
    let word = prop_oneof![12 => 0..2u32, 3 => 0..8u32, 1 => any::<u32>(), 1 => Just(u32::MAX)];
    let cases = (0..78u32, any::<[bool; 2]>(), prop::collection::vec(word, 0..40));
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 2000, ..Default::default() };
    let each = |(number, [on_file, with_stateid], words): (u32, [bool; 2], Vec<u32>)| {
        let at = Operation::PutFh(if on_file { &file.handle } else { &root });
        let mut call = host.prepare(&[at, Operation::SaveFh, Operation::GetFh], b"", false);
        let mut encoder = Encoder::new(&mut call.arguments);
        encoder.patch(encoder.position() - 4, number);
        if with_stateid {
            encoder.put(&Stateid { seqid: 0, ..file.stateid });
        }
        // ALLOCATE would really take as much of the disk as these words say.
        let most = if number == Op::Allocate as u32 { 0 } else { u32::MAX };
        for word in words {
            encoder.u32(word.min(most));
        }
        let answer = site.finish(call);
        let mut decoder = wirefs_proto::xdr::Decoder::new(&answer.0);
        prop_assert_eq!(decoder.get::<CompoundReply>().unwrap().results, 4);
        Ok(())
    };
    TestRunner::new(config).run(&cases, each).unwrap();
}
