//! The server under an NFSv3 client that this project did not write, checked against the disk.

mod served;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nfs3_client::nfs3_types::nfs3::nfsstat3::*;
use nfs3_client::nfs3_types::nfs3::*;
use nfs3_client::nfs3_types::rpc::{auth_unix, opaque_auth};
use nfs3_client::nfs3_types::xdr_codec::Opaque;
use nfs3_client::tokio::{TokioConnector, TokioIo};
use nfs3_client::{Nfs3Connection, Nfs3ConnectionBuilder};
use served::Served;

type Connection = Nfs3Connection<TokioIo<tokio::net::TcpStream>>;

impl Served {
    async fn mount(&self) -> (Connection, nfs_fh3) {
        let owner = fs::metadata(&self.export).unwrap();
        let credential = auth_unix { uid: owner.uid(), gid: owner.gid(), ..auth_unix::default() };
        let connection =
            Nfs3ConnectionBuilder::new(TokioConnector, "127.0.0.1", self.export.to_str().unwrap())
                .connect_from_privileged_port(false)
                .mount_port(self.port)
                .nfs3_port(self.port)
                .credential(opaque_auth::auth_unix(&credential));
        let connection = connection.mount().await.unwrap();
        let root = connection.root_nfs_fh3();
        (connection, root)
    }
}

fn at<'a>(folder: &nfs_fh3, name: &'a str) -> diropargs3<'a> {
    diropargs3 { dir: folder.clone(), name: name.as_bytes().into() }
}

fn mode(mode: u32) -> sattr3 {
    sattr3 { mode: Nfs3Option::Some(mode), ..sattr3::default() }
}

fn guarded<'a>(folder: &nfs_fh3, name: &'a str) -> CREATE3args<'a> {
    CREATE3args { where_: at(folder, name), how: createhow3::GUARDED(mode(0o640)) }
}

fn status<T, E>(result: Nfs3Result<T, E>) -> nfsstat3 {
    match result {
        Nfs3Result::Ok(_) => NFS3_OK,
        Nfs3Result::Err((status, _)) => status,
    }
}

async fn look_up(nfs: &mut Connection, folder: &nfs_fh3, name: &str) -> nfs_fh3 {
    nfs.lookup(&LOOKUP3args { what: at(folder, name) }).await.unwrap().unwrap().object
}

#[tokio::test]
async fn data_of_awkward_sizes_reaches_the_disk_and_comes_back() {
    let served = Served::start("rw");
    let (mut nfs, root) = served.mount().await;
    let limits = nfs.fsinfo(&root.clone().into()).await.unwrap().unwrap();
    assert_eq!((limits.rtmax, limits.wtmax), (1 << 20, 1 << 20));

    for count in [1, 3, 4095, 4097, 65_537, limits.wtmax] {
        let name = count.to_string();
        let file = nfs.create(&guarded(&root, &name)).await.unwrap().unwrap().obj.unwrap();
        let data: Vec<_> = (0..count).map(|index| (index % 251) as u8 + 1).collect();
        let (stable, bytes) = (stable_how::UNSTABLE, Opaque::borrowed(&data));
        let write = WRITE3args { file: file.clone(), offset: 5, count, stable, data: bytes };
        let written = nfs.write(&write).await.unwrap().unwrap();
        let commit = COMMIT3args { file: file.clone(), offset: 0, count: 0 };
        let committed = nfs.commit(&commit).await.unwrap().unwrap();
        assert_eq!((written.count, written.verf.0), (count, committed.verf.0));
        assert!(fs::read(served.export.join(&name)).unwrap() == [&[0; 5], &data[..]].concat());

        let read = nfs.read(&READ3args { file, offset: 5, count }).await.unwrap().unwrap();
        assert!(read.eof && *read.data.0 == *data, "{count} bytes");
        let attributes = read.file_attributes.unwrap();
        assert_eq!((attributes.size, attributes.mode), (u64::from(count) + 5, 0o640));
    }
    nfs.unmount().await.unwrap();
}

#[tokio::test]
async fn names_and_attributes_change_on_the_disk() {
    let served = Served::start("rw");
    let on_disk = |name: &str| fs::symlink_metadata(served.export.join(name));
    let (mut nfs, root) = served.mount().await;
    let mkdir = MKDIR3args { where_: at(&root, "folder"), attributes: mode(0o750) };
    let folder = nfs.mkdir(&mkdir).await.unwrap().unwrap().obj.unwrap();
    let file = nfs.create(&guarded(&root, "old")).await.unwrap().unwrap().obj.unwrap();
    let rename = RENAME3args { from: at(&root, "old"), to: at(&folder, "new") };
    nfs.rename(&rename).await.unwrap().unwrap();
    nfs.link(&LINK3args { file: file.clone(), link: at(&root, "twin") }).await.unwrap().unwrap();

    let mtime = set_mtime::SET_TO_CLIENT_TIME(nfstime3 { seconds: 1_000_000_000, nseconds: 0 });
    let new_attributes = sattr3 { size: Nfs3Option::Some(77), mtime, ..mode(0o604) };
    let change = SETATTR3args { object: file.clone(), new_attributes, guard: Nfs3Option::None };
    nfs.setattr(&change).await.unwrap().unwrap();
    let found = on_disk("folder/new").unwrap();
    assert_eq!((found.len(), found.mode() & 0o777), (77, 0o604));
    assert_eq!((found.nlink(), found.mtime()), (2, 1_000_000_000));
    let attributes = nfs.getattr(&file.into()).await.unwrap().unwrap().obj_attributes;
    assert_eq!((attributes.fileid, attributes.nlink), (found.ino(), 2));

    let symlink =
        symlinkdata3 { symlink_attributes: mode(0o777), symlink_data: b"../x"[..].into() };
    let symlink = SYMLINK3args { where_: at(&root, "link"), symlink };
    let symlink = nfs.symlink(&symlink).await.unwrap().unwrap().obj.unwrap();
    let text = nfs.readlink(&READLINK3args { symlink }).await.unwrap().unwrap().data;
    assert_eq!(text.as_ref(), b"../x");
    let fifo = MKNOD3args { where_: at(&root, "fifo"), what: mknoddata3::NF3FIFO(mode(0o600)) };
    nfs.mknod(&fifo).await.unwrap().unwrap();
    assert!(on_disk("fifo").unwrap().file_type().is_fifo());

    nfs.remove(&REMOVE3args { object: at(&folder, "new") }).await.unwrap().unwrap();
    nfs.rmdir(&RMDIR3args { object: at(&root, "folder") }).await.unwrap().unwrap();
    assert!(on_disk("folder").is_err() && on_disk("twin").unwrap().nlink() == 1);
}

#[tokio::test]
async fn a_listing_in_small_pages_names_each_file_once() {
    let served = Served::start("ro");
    let mut expected: BTreeSet<_> = (0..300).map(|index| format!("file {index}")).collect();
    expected.iter().for_each(|name| fs::write(served.export.join(name), name).unwrap());
    let (mut nfs, dir) = served.mount().await;
    let cookieverf = cookieverf3::default();
    let mut call = READDIRPLUS3args { dir, cookie: 0, cookieverf, dircount: 512, maxcount: 4096 };
    loop {
        let page = nfs.readdirplus(&call).await.unwrap().unwrap();
        call.cookieverf = page.cookieverf;
        for entry in page.reply.entries.into_inner() {
            call.cookie = entry.cookie;
            let name = std::str::from_utf8(entry.name.as_ref()).unwrap();
            if !name.starts_with('.') {
                assert!(expected.remove(name), "{name} came twice");
                assert_eq!(entry.name_attributes.unwrap().size, name.len() as u64);
            }
        }
        if page.reply.eof {
            break assert_eq!(expected.len(), 0);
        }
    }
}

#[tokio::test]
async fn mistakes_get_the_statuses_of_rfc_1813() {
    let served = Served::start("rw");
    fs::create_dir_all(served.export.join("full/inner")).unwrap();
    fs::write(served.export.join("file"), "x").unwrap();
    let (mut nfs, root) = served.mount().await;
    let file = look_up(&mut nfs, &root, "file").await;

    let missing = nfs.lookup(&LOOKUP3args { what: at(&root, "missing") }).await;
    assert_eq!(status(missing.unwrap()), NFS3ERR_NOENT);
    assert_eq!(status(nfs.create(&guarded(&root, "file")).await.unwrap()), NFS3ERR_EXIST);
    assert_eq!(status(nfs.create(&guarded(&file, "child")).await.unwrap()), NFS3ERR_NOTDIR);
    let long = "n".repeat(256);
    assert_eq!(status(nfs.create(&guarded(&root, &long)).await.unwrap()), NFS3ERR_NAMETOOLONG);
    let rmdir = nfs.rmdir(&RMDIR3args { object: at(&root, "full") }).await;
    assert_eq!(status(rmdir.unwrap()), NFS3ERR_NOTEMPTY);
    assert_eq!(look_up(&mut nfs, &root, "..").await, root);
    nfs.remove(&REMOVE3args { object: at(&root, "file") }).await.unwrap().unwrap();
    assert_eq!(status(nfs.getattr(&file.into()).await.unwrap()), NFS3ERR_STALE);

    let read_only = Served::start("ro");
    let (mut nfs, root) = read_only.mount().await;
    assert_eq!(status(nfs.create(&guarded(&root, "new")).await.unwrap()), NFS3ERR_ROFS);
}
