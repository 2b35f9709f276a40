//! Reading, writing, and the other calls on a file's contents.

use std::fs;
use std::os::fd::AsFd;

use wirefs_store::*;
use wirefs_sys::costs::Costs;

use crate::served::*;

#[test]
fn a_read_reports_the_end_exactly() {
    for served in everywhere() {
        let file = served.put("file", &[7; 8192]);
        let read = |offset, length| {
            let mut buffer = vec![0; length];
            let attempt = served.inline().read(&file, offset, &mut buffer, false);
            let read = attempt
                .or_else(|_| served.worker().read(&file, offset, &mut buffer, false))
                .unwrap();
            assert!(buffer[..read.count].iter().all(|byte| *byte == 7));
            (read.count, read.eof)
        };
        assert_eq!(read(0, 4096), (4096, false));
        assert_eq!(read(4096, 4096), (4096, true));
        assert_eq!(read(8000, 4096), (192, true));
        assert_eq!(read(0, 0), (0, false));
        assert_eq!(read(8192, 1), (0, true));
        assert_eq!(read(u64::MAX, 4096), (0, true));
        served.worker().write(&file, 8192, &[7; 10], Stability::Data, false).unwrap();
        assert_eq!(read(4096, 4096), (4096, false));
        let beyond =
            served.worker().write(&file, i64::MAX as u64, b"x", Stability::Unstable, false);
        assert_eq!(beyond, failure(Errno::FBIG));
    }
}

#[test]
fn a_resident_range_stops_at_the_end_of_the_file() {
    let served = in_memory();
    let file = served.put("file", b"0123456789");
    let range = served.inline().resident(&file, 4, 100).unwrap().unwrap();
    assert_eq!((range.offset, range.length, range.eof), (4, 6, true));
    let mut bytes = [0; 6];
    rustix::io::pread(range.file.as_fd(), &mut bytes, range.offset).unwrap();
    assert_eq!(&bytes, b"456789");
    assert!(served.inline().resident(&file, 10, 100).unwrap().is_none());
}

#[test]
fn every_write_moves_the_change_counter_and_a_commit_does_not() {
    for served in everywhere() {
        let (context, file) = (served.worker(), served.create("file"));
        let mut last = context.attributes(&file).unwrap().change;
        for _ in 0..100 {
            let written = context.write(&file, 0, b"same", Stability::Unstable, true).unwrap();
            assert_eq!(written.verifier, served.store.write_verifier());
            assert_ne!(std::mem::replace(&mut last, written.attributes.unwrap().change), last);
        }
        let committed = context.commit(&file).unwrap();
        assert_eq!(
            (committed.attributes.change, committed.verifier),
            (last, served.store.write_verifier())
        );
    }
}

#[test]
fn cached_reads_and_writes_neither_allocate_nor_share_a_lock() {
    let served = in_memory();
    let (context, file, mut page) = (served.inline(), served.put("file", &[1; 65536]), [0; 4096]);
    let mut round = || {
        let before = Costs::of_this_thread();
        for offset in (0..65536).step_by(4096) {
            context.check(&file).unwrap();
            context.read(&file, offset, &mut page, true).unwrap();
            context.resident(&file, offset, 4096).unwrap().unwrap();
            context.write(&file, offset, &page, Stability::File, true).unwrap();
            context.attributes(&file).unwrap();
        }
        Costs::of_this_thread() == before
    };
    assert!(!round(), "the first round opens the file");
    // A round can be kept waiting for so long that the file falls idle.
    assert!((0..3).any(|_| round()));
}

#[test]
fn a_file_made_read_only_still_takes_its_owners_writes() {
    for served in everywhere() {
        let made =
            served.worker().create(&served.root(), b"file", CreateMode::Guarded, &mode(0o444));
        let file = made.unwrap().handle;
        write(served.worker(), &file, b"one").unwrap();
        let served = served.restart(|_, _| {});
        served.worker().write(&file, 3, b"two", Stability::File, false).unwrap();
        assert_eq!(fs::read(served.path("file")).unwrap(), b"onetwo");
        assert_eq!(served.worker().attributes(&file).unwrap().mode, 0o444);
    }
}

#[test]
fn holes_are_made_and_found() {
    const MIB: u64 = 1 << 20;
    let served = in_memory();
    let (context, file) = (served.worker(), served.put("file", &[1; 6 * MIB as usize]));
    context.deallocate(&file, 2 * MIB, 2 * MIB).unwrap();
    assert_eq!(context.seek(&file, 0, Seek::Hole), Ok(Sought { offset: 2 * MIB, eof: false }));
    assert_eq!(
        context.seek(&file, 2 * MIB, Seek::Data),
        Ok(Sought { offset: 4 * MIB, eof: false })
    );
    assert_eq!(context.seek(&file, 4 * MIB, Seek::Hole), Ok(Sought { offset: 6 * MIB, eof: true }));
    assert_eq!(context.seek(&file, 6 * MIB, Seek::Data), failure(Errno::NXIO));
    context.allocate(&file, 6 * MIB, 2 * MIB).unwrap();
    let now = context.attributes(&file).unwrap();
    assert_eq!((now.size, now.used), (8 * MIB, 6 * MIB));
}

#[test]
fn a_copy_stays_within_its_source_and_off_itself() {
    for served in everywhere() {
        let (source, target) = (served.put("source", b"0123456789"), served.put("target", b"ab"));
        let copy = |to, source_offset, target_offset, length| {
            let span = Span { source_offset, target_offset, length };
            served.worker().copy(&source, to, span).map(|written| written.count)
        };
        assert_eq!(copy(&target, 6, 2, 0), Ok(4));
        assert_eq!(served.contents(&target).unwrap(), b"ab6789");
        assert_eq!(copy(&target, 6, 0, 5), failure(Errno::INVAL));
        assert_eq!(copy(&target, 11, 0, 0), failure(Errno::INVAL));
        assert_eq!(copy(&source, 0, 3, 4), failure(Errno::INVAL));
        let whole = Span { source_offset: 0, target_offset: 0, length: 0 };
        match served.worker().clone_range(&source, &target, whole) {
            Ok(()) => assert_eq!(served.contents(&target).unwrap(), b"0123456789"),
            refused => assert_eq!(refused, failure(Errno::OPNOTSUPP)),
        }
    }
}

#[test]
fn extended_attributes_work_where_the_limits_say_so() {
    for served in everywhere() {
        let (context, file) = (served.worker(), served.create("file"));
        let set = |mode| context.set_xattr(&file, b"colour", b"red", mode).map(drop);
        if !context.limits(&file).unwrap().xattrs {
            assert_eq!(set(XattrMode::Either), failure(Errno::OPNOTSUPP));
            continue;
        }
        assert_eq!(set(XattrMode::Replace), failure(Errno::NODATA));
        assert_eq!(
            [set(XattrMode::Create), set(XattrMode::Create)],
            [Ok(()), failure(Errno::EXIST)]
        );
        let mut value = [0; 3];
        rustix::fs::getxattr(served.path("file"), "user.colour", &mut value).unwrap();
        assert_eq!((&value, context.xattr(&file, b"colour").unwrap()), (b"red", b"red".to_vec()));
        assert_eq!(context.xattr_names(&file).unwrap(), [b"colour"]);
        context.remove_xattr(&file, b"colour").unwrap();
        assert_eq!(context.xattr(&file, b"colour"), failure(Errno::NODATA));
    }
}

#[test]
fn locks_exclude_other_holders_and_local_programs() {
    use rustix::fs::{FlockOperation, fcntl_lock};
    for served in everywhere() {
        let file = served.create("file");
        let [first, second] =
            [(); 2].map(|()| served.worker().lock_file(&file, LockKind::Exclusive).unwrap());
        assert_eq!(first.lock(LockKind::Exclusive, 10, 10), Ok(None));
        let held = Conflict { kind: LockKind::Exclusive, offset: 10, length: 10 };
        assert_eq!(second.lock(LockKind::Shared, 0, u64::MAX), Ok(Some(held)));
        assert_eq!(second.test(LockKind::Shared, 20, 0), Ok(None));
        let local = fs::File::open(served.path("file")).unwrap();
        assert_eq!(fcntl_lock(&local, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
        first.unlock(0, 0).unwrap();
        fcntl_lock(&local, FlockOperation::NonBlockingLockShared).unwrap();
        let local_lock = Conflict { kind: LockKind::Shared, offset: 0, length: 0 };
        assert_eq!(second.lock(LockKind::Exclusive, 5, 1), Ok(Some(local_lock)));
    }
}

#[test]
fn large_writes_from_many_threads_all_land_in_one_file() {
    const PIECE: usize = (1 << 20) + 3;
    for mut served in everywhere() {
        served.options.sync = false;
        let file = served.put("file", &vec![0; 7 * PIECE]);
        let write_piece = |number: u8| {
            let cache = served.store.cache();
            let context = Context { cache: &cache, ..served.worker() };
            for round in 0..8 {
                let (offset, data) =
                    (u64::from(number) * PIECE as u64, vec![round * 8 + number; PIECE]);
                assert_eq!(
                    context.write(&file, offset, &data, Stability::Unstable, false).unwrap().count,
                    PIECE
                );
            }
        };
        std::thread::scope(|scope| {
            (0..8).for_each(|number| drop(scope.spawn(move || write_piece(number))))
        });
        let expected = (56..64).map(|byte| vec![byte; PIECE]).collect::<Vec<_>>().concat();
        assert!(fs::read(served.path("file")).unwrap() == expected);
    }
}

#[test]
fn a_shuffled_stream_from_the_disk_is_read_whole_and_read_ahead_of() {
    use rustix::fs::{Advice, fadvise, fstatfs};
    const PIECE: usize = 256 << 10;
    const EXT4_AND_XFS: [u32; 2] = [0xef53, 0x5846_5342];
    for served in everywhere() {
        let file = served.create("file");
        for number in 0..128 {
            let (offset, data) = (u64::from(number) * PIECE as u64, vec![number; PIECE]);
            served.worker().write(&file, offset, &data, Stability::Unstable, false).unwrap();
        }
        served.worker().commit(&file).unwrap();
        let local = fs::File::open(served.path("file")).unwrap();
        fadvise(&local, 0, None, Advice::DontNeed).unwrap();
        let read = |numbers: std::ops::Range<u8>| {
            let mut buffer = vec![0; PIECE];
            // Each run of eight comes backwards.
            for number in numbers.map(|number| number ^ 7) {
                let mut read = |on: Context<'_>| {
                    on.read(&file, u64::from(number) * PIECE as u64, &mut buffer, false)
                };
                assert_eq!(
                    read(served.inline()).or_else(|_| read(served.worker())).unwrap().count,
                    PIECE
                );
                assert!(buffer == vec![number; PIECE], "piece {number}");
            }
        };
        let is_watched = EXT4_AND_XFS.contains(&(fstatfs(&local).unwrap().f_type as u32));
        if is_watched && wirefs_sys::files::cached_pages(local.as_fd(), 0, 0) == Ok(0) {
            let on_the_loop = served.inline().read(&file, 0, &mut vec![0; PIECE], false);
            assert!(matches!(on_the_loop, Err(Error::WouldBlock)));
            let asked_for = wirefs_sys::files::cached_pages(local.as_fd(), 0, 0);
            assert_eq!(asked_for, Ok(0), "the loop left the disk alone");
        }
        read(0..64);
        let pages_ahead = || wirefs_sys::files::cached_pages(local.as_fd(), 22 << 20, 1);
        if is_watched {
            eventually("6 MiB further on is in memory", || pages_ahead() != Ok(0));
        }
        read(64..128);
    }
}
