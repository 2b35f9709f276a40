use std::fs;
use std::os::unix::fs::MetadataExt;

use super::site::*;

const MIB: u64 = 1 << 20;

#[test]
fn every_supported_attribute_is_answered() {
    let site = Site::with(&["data"], "/data 192.0.2.1(rw,no_root_squash)");
    let host = site.mount(1);
    let write_only = Bitmap::of(&[attr::TIME_ACCESS_SET, attr::TIME_MODIFY_SET, attr::MODE_UMASK])
        .union(Bitmap::of(&[attr::TIME_DELEG_ACCESS, attr::TIME_DELEG_MODIFY]));
    let ask = Operation::Getattr(Bitmap(u128::MAX).without(write_only));
    let [pseudo, real] = ["", "data"].map(|path| host.on(&host.find(path).unwrap(), ask));
    let [pseudo, real] = [pseudo.get::<Attributes>(), real.get()];
    for values in [pseudo, real] {
        assert_eq!(Some(values.mask().union(write_only)), values.supported_attrs);
    }
    assert_ne!(pseudo.fsid, real.fsid);
    assert_eq!(real.fileid, Some(fs::metadata(site.path("data")).unwrap().ino()));
}

#[test]
fn eof_is_set_when_a_read_reaches_the_end() {
    let site = Site::new();
    let host = site.mount(1);
    let file = host.file("f");
    host.write(&file, 0, b"hello");
    for (offset, count, length, eof) in [(0, 4, 4, false), (0, 5, 5, true), (9, 5, 0, true)] {
        let read = Operation::Read(ReadArgs { stateid: file.stateid, offset, count });
        assert_eq!(host.on(&file.handle, read).get::<ReadResult>(), ReadResult { eof, length });
    }
}

#[test]
fn an_exclusive_create_may_be_retried_but_not_repeated() {
    let site = Site::new();
    let host = site.mount(1);
    let root = host.find("").unwrap();
    let create = |verifier| {
        let how = CreateHow::ExclusiveWithAttributes { verifier, attributes: Fattr::EMPTY };
        host.open_with(&root, OpenArgs { create: Some(how), ..creating("f") }).map(|it| it.handle)
    };
    assert_eq!(create([1; 8]).unwrap(), create([1; 8]).unwrap());
    assert_eq!(create([2; 8]), Err(Status::Exist));
}

#[test]
fn a_removed_file_is_served_while_it_is_open() {
    let site = Site::new();
    let (host, other) = (site.mount(1), site.mount(2));
    let file = host.file("f");
    other.call(&[Operation::PutRootFh, Operation::Remove(b"f")]).get::<ChangeInfo>();
    assert_eq!(host.write(&file, 0, b"still here"), Status::Ok);
    assert_eq!(host.close(&file), Status::Ok);
}

#[test]
fn a_refused_setattr_still_ends_in_a_bitmap() {
    let site = Site::new();
    let host = site.mount(1);
    let file = host.file("f");
    let named = Attributes { owner: Some(Who::Name(b"ada@example.org")), ..Attributes::default() };
    let mut storage = Vec::new();
    let archive = Fattr { mask: Bitmap::of(&[14]), values: &[0; 4] };
    let cases =
        [(Fattr::new(&mut storage, &named), Status::BadOwner), (archive, Status::AttrNotSupp)];
    for (attributes, status) in cases {
        let setattr = Operation::Setattr(SetattrArgs { stateid: file.stateid, attributes });
        let answer = host.on(&file.handle, setattr);
        assert_eq!((answer.status(), answer.body().rest()), (status, &[0; 4][..]));
    }
}

#[test]
fn holes_are_made_found_and_reported() {
    let site = Site::new();
    let host = site.mount(1);
    let file @ Opened { stateid, .. } = &host.file("f");
    host.write(file, 0, &vec![7; MIB as usize]);
    let punch = SpaceArgs { stateid: *stateid, offset: 0, length: MIB / 2 };
    assert_eq!(host.on(&file.handle, Operation::Deallocate(punch)).status(), Status::Ok);
    let seek = Operation::Seek(SeekArgs { stateid: *stateid, offset: 0, what: Content::Data });
    let found: SeekResult = host.on(&file.handle, seek).get();
    assert_eq!(found, SeekResult { eof: false, offset: MIB / 2 });

    let read = ReadArgs { stateid: *stateid, offset: 0, count: MIB as u32 };
    let mut call =
        host.prepare(&[Operation::PutFh(&file.handle), Operation::ReadPlus(read)], b"", false);
    assert!(site.run(&mut call, wirefs_sys::Patience::MayWait));
    let answer = call.answer();
    let mut body = answer.body();
    assert_eq!(body.get(), Ok(ReadPlusResult { eof: true, segments: 2 }));
    assert_eq!(body.get(), Ok(Segment::Hole { offset: 0, length: MIB / 2 }));
    assert_eq!(body.get(), Ok(Segment::Data { offset: MIB / 2, length: MIB as u32 / 2 }));
    assert!(body.rest() == vec![7; MIB as usize / 2]);

    let grow = SpaceArgs { stateid: *stateid, offset: MIB, length: 10 };
    assert_eq!(host.on(&file.handle, Operation::Allocate(grow)).status(), Status::Ok);
    assert_eq!(fs::metadata(site.path("data/f")).unwrap().len(), MIB + 10);
}

#[test]
fn a_copy_needs_both_opens_and_runs_to_the_end() {
    let site = Site::new();
    let host = site.mount(1);
    let (source, target) = (host.file("source"), host.file("target"));
    host.write(&source, 0, b"0123456789");
    let copy = |from: Stateid| {
        let (target_offset, source_offset) = (0, 4);
        let transfer = Transfer {
            source: from,
            target: target.stateid,
            source_offset,
            target_offset,
            count: 0,
        };
        let args = CopyArgs {
            transfer,
            consecutive: true,
            synchronous: false,
            source_servers: List::EMPTY,
        };
        let [source, target] = [&source, &target].map(|file| Operation::PutFh(&file.handle));
        host.call(&[source, Operation::SaveFh, target, Operation::Copy(args)])
            .result::<CopyResult>()
    };
    assert_eq!(copy(target.stateid), Err(Status::BadStateid));
    assert_eq!(copy(source.stateid).map(|it| (it.count, it.synchronous)), Ok((6, true)));
    assert_eq!(fs::read(site.path("data/target")).unwrap(), b"456789");

    host.write(&source, 65 << 20, b"end");
    assert_eq!(copy(source.stateid).map(|it| it.count), Ok(64 << 20));
}

#[test]
fn a_new_folder_gets_the_acl_that_it_is_made_with_and_a_listing_shows_it() {
    let site = Site::with(&["data"], "/data 192.0.2.1(rw,no_root_squash)");
    let host = site.mount(1);
    let ace = |who, mask| Ace { kind: 0, flags: 0, mask, who };
    let aces = [ace(Who::Name(b"OWNER@"), 0x16_01e7), ace(Who::Id(7), 0x12_0081)];
    let (mut list, mut values, folder) = (Vec::new(), Vec::new(), host.find("data").unwrap());
    let acl = Attributes { acl: Some(List::new(&mut list, &aces)), ..Attributes::default() };
    let attributes = Fattr::new(&mut values, &acl);
    let create = CreateArgs { object: NewObject::Directory, name: b"new", attributes };
    assert_eq!(host.on(&folder, Operation::Create(create)).status(), Status::Ok);
    assert_eq!(fs::metadata(site.path("data/new")).unwrap().mode() & 0o777, 0o740);

    let (attributes, max_bytes) = (Bitmap::of(&[attr::ACL]), 4096);
    let list =
        ReaddirArgs { cookie: 0, verifier: [0; 8], max_name_bytes: 4096, max_bytes, attributes };
    let answer = host.on(&folder, Operation::Readdir(list));
    let mut body = answer.body();
    assert_eq!(body.get::<[u8; 8]>().and_then(|_| body.bool()), Ok(true));
    let (_cookie, _name) = (body.u64(), body.get::<&[u8]>());
    assert!(body.get::<Attributes>().unwrap().acl.unwrap().iter().take(2).eq(aces));
}
