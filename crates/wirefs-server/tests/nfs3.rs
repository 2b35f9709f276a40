//! NFSv3 and MOUNT on the wire, against a server in this process.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use tempfile::TempDir;
use wirefs_proto::mount::{self, DirPath, MountResult};
use wirefs_proto::nfs3::*;
use wirefs_proto::rpc::{AuthSys, CallHeader, Credential, NFS_PROGRAM, Refusal, ReplyHeader};
use wirefs_proto::xdr::{Decode, Decoder, Encode, Encoder};
use wirefs_server::{Config, Server};

struct Served {
    server: Server,
    folder: PathBuf,
    _folders: [TempDir; 2],
}

fn serve(options: &str) -> Served {
    let (state, export) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let folder = export.path().canonicalize().unwrap();
    let mut config = Config::new(state.path());
    config.folders.push(folder.clone());
    config.options = format!("{options},insecure,no_root_squash").parse().unwrap();
    (config.listen, config.port, config.rdma_port) = (vec![[127, 0, 0, 1].into()], 0, None);
    Served { server: Server::start(config).unwrap(), folder, _folders: [state, export] }
}

struct Client {
    stream: TcpStream,
    xid: u32,
}

fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoder::new(&mut bytes).put(value);
    bytes
}

/// Decodes the start of `results`, which is leaked so that the value can borrow from it.
fn decoded<T: Decode<'static>>(results: Vec<u8>) -> (T, Decoder<'static>) {
    let mut decoder = Decoder::new(results.leak());
    (decoder.get().unwrap(), decoder)
}

impl Client {
    fn connect(served: &Served) -> Self {
        Self { stream: TcpStream::connect(("127.0.0.1", served.server.port())).unwrap(), xid: 0 }
    }

    fn rpc(
        &mut self,
        [program, version, procedure]: [u32; 3],
        arguments: &[u8],
    ) -> Result<Vec<u8>, Refusal> {
        self.xid += 1;
        let credential = Credential::Sys(AuthSys::default());
        let header =
            encoded(&CallHeader { xid: self.xid, program, version, procedure, credential });
        let mut mark = ((header.len() + arguments.len()) as u32 | 1 << 31).to_be_bytes();
        self.stream.write_all(&[&mark, &header[..], arguments].concat()).unwrap();
        self.stream.read_exact(&mut mark).unwrap();
        let mut reply = vec![0; u32::from_be_bytes(mark) as usize & !(1 << 31)];
        self.stream.read_exact(&mut reply).unwrap();
        let mut decoder = Decoder::new(&reply);
        let header: ReplyHeader = decoder.get().unwrap();
        assert_eq!(header.xid, self.xid);
        header.outcome.map(|()| decoder.rest().to_vec())
    }

    fn nfs(&mut self, procedure: Procedure, arguments: &[u8]) -> Vec<u8> {
        self.rpc([NFS_PROGRAM, VERSION, procedure as u32], arguments).unwrap()
    }

    /// The whole of a procedure's result, with nothing left over.
    fn call<T: Decode<'static>, F: Decode<'static>>(
        &mut self,
        procedure: Procedure,
        arguments: impl Encode,
    ) -> Result<T, Status> {
        let (outcome, rest) = decoded::<Outcome<T, F>>(self.nfs(procedure, &encoded(&arguments)));
        assert_eq!(rest.rest(), b"", "{procedure:?}");
        outcome.map_err(|failure| failure.status)
    }

    fn mount_call<T: Decode<'static>>(
        &mut self,
        procedure: mount::Procedure,
        arguments: impl Encode,
    ) -> T {
        let results =
            self.rpc([mount::PROGRAM, mount::VERSION, procedure as u32], &encoded(&arguments));
        decoded(results.unwrap()).0
    }

    fn mount(&mut self, path: &Path) -> Result<Handle<'static>, mount::Status> {
        let path = DirPath(path.as_os_str().as_bytes());
        self.mount_call::<MountResult>(mount::Procedure::Mount, path).map(|mounted| mounted.root)
    }

    fn lookup(&mut self, directory: Handle, name: &[u8]) -> Result<Handle<'static>, Status> {
        self.call::<LookupOk, PostOp>(Procedure::Lookup, Place { directory, name })
            .map(|found| found.object)
    }

    fn remove(&mut self, directory: Handle, name: &[u8]) -> Result<(), Status> {
        self.call::<Wcc, Wcc>(Procedure::Remove, Place { directory, name }).map(drop)
    }

    fn create(
        &mut self,
        directory: Handle,
        name: &[u8],
        how: CreateHow,
    ) -> Result<Handle<'static>, Status> {
        let arguments = CreateArgs { place: Place { directory, name }, how };
        self.call::<CreateOk, Wcc>(Procedure::Create, arguments)
            .map(|created| created.object.unwrap())
    }
}

fn mounted(options: &str) -> (Served, Client, Handle<'static>) {
    let served = serve(options);
    let mut client = Client::connect(&served);
    let root = client.mount(&served.folder).unwrap();
    (served, client, root)
}

#[test]
fn what_is_written_is_stored_and_read_back_with_the_right_eof() {
    let (served, mut client, root) = mounted("rw");
    let file = client.create(root, b"f", CreateHow::Guarded(SetAttributes::default())).unwrap();
    let data: Vec<u8> = (0..300_001).map(|i| (i % 251) as u8).collect();
    let length = data.len() as u32;
    let mut write = encoded(&WriteArgs {
        file,
        offset: 0,
        count: length,
        stability: Stability::Unstable,
        length,
    });
    Encoder::new(&mut write).bytes(&data);
    let written = decoded::<WriteResult>(client.nfs(Procedure::Write, &write)).0.unwrap();
    let committed =
        client.call::<CommitOk, Wcc>(Procedure::Commit, CommitArgs { file, offset: 0, count: 0 });
    assert_eq!((written.count, written.verifier), (length, committed.unwrap().verifier));
    assert!(fs::read(served.folder.join("f")).unwrap() == data);

    for (offset, count, eof) in [
        (0, 5, false),
        (1, length - 2, false),
        (1, length - 1, true),
        (0, u32::MAX, true),
        (400_000, 9, true),
        (u64::MAX, 9, true),
    ] {
        let (read, mut rest) = decoded::<ReadResult>(
            client.nfs(Procedure::Read, &encoded(&ReadArgs { file, offset, count })),
        );
        let (read, expected) = (read.unwrap(), data.get(offset as usize..).unwrap_or_default());
        assert!(
            rest.bytes(read.length as usize).unwrap()
                == &expected[..expected.len().min(count as usize)]
        );
        assert_eq!((read.eof, read.attributes.unwrap().size), (eof, length.into()), "at {offset}");
    }
}

#[test]
fn a_resent_change_gets_its_first_reply_on_a_new_connection() {
    let (served, mut client, root) = mounted("rw");
    fs::write(served.folder.join("f"), "old").unwrap();
    let mut reconnected = Client { xid: client.xid, ..Client::connect(&served) };
    assert_eq!(client.remove(root, b"f"), Ok(()));
    fs::write(served.folder.join("f"), "new").unwrap();
    assert_eq!(reconnected.remove(root, b"f"), Ok(()));
    assert!(served.folder.join("f").exists());
    assert_eq!(reconnected.remove(root, b"f"), Ok(()));
    assert_eq!(reconnected.remove(root, b"f"), Err(Status::NoEnt));
}

#[test]
fn an_exclusive_create_repeats_only_with_its_verifier() {
    let (_served, mut client, root) = mounted("rw");
    let file = client.create(root, b"f", CreateHow::Exclusive(*b"verifier"));
    assert_eq!(client.create(root, b"f", CreateHow::Exclusive(*b"verifier")), Ok(file.unwrap()));
    assert_eq!(client.create(root, b"f", CreateHow::Exclusive(*b"another!")), Err(Status::Exist));
    assert_eq!(client.create(root, b"..", CreateHow::Exclusive(*b"verifier")), Err(Status::Exist));
}

#[test]
fn a_guarded_setattr_needs_the_current_ctime() {
    let (served, mut client, object) = mounted("rw");
    let ctime = client.call::<Attributes, ()>(Procedure::Getattr, object).unwrap().ctime;
    let attributes = SetAttributes { mode: Some(0o751), ..SetAttributes::default() };
    let mut set = |guard| {
        client
            .call::<Wcc, Wcc>(Procedure::Setattr, SetattrArgs { object, attributes, guard })
            .map(drop)
    };
    assert_eq!(set(Some(Time::default())), Err(Status::NotSync));
    assert_eq!(set(Some(ctime)), Ok(()));
    assert_eq!(fs::metadata(&served.folder).unwrap().permissions().mode() & 0o7777, 0o751);
}

#[test]
fn a_listing_in_small_pages_has_every_name_once() {
    let (served, mut client, directory) = mounted("ro");
    let mut expected: Vec<_> = (0..100).map(|n| format!("name-{n}")).collect();
    expected.iter().for_each(|name| fs::write(served.folder.join(name), "").unwrap());
    let mut page = |cookie, max_count| {
        let arguments =
            ReaddirPlusArgs { directory, cookie, verifier: [0; 8], directory_count: 0, max_count };
        client.nfs(Procedure::ReaddirPlus, &encoded(&arguments))
    };
    assert_eq!(decoded::<Status>(page(0, 100)).0, Status::TooSmall);
    let (mut names, mut cookie) = (Vec::new(), 0);
    'pages: loop {
        let results = page(cookie, 700);
        assert!(results.len() <= 700);
        let (_, mut entries) = decoded::<ReaddirResult>(results);
        loop {
            match entries.get::<Listed<EntryPlus>>().unwrap() {
                Listed::Entry(EntryPlus { entry, .. }) => {
                    let name = String::from_utf8(entry.name.to_vec()).unwrap();
                    let path = served.folder.join(if name == ".." { "." } else { &name });
                    assert_eq!(entry.file_id, fs::metadata(path).unwrap().ino());
                    names.push(name);
                    cookie = entry.cookie;
                }
                Listed::End { eof: true } => break 'pages,
                Listed::End { eof: false } => break,
            }
        }
    }
    expected.extend([".".into(), "..".into()]);
    names.sort();
    expected.sort();
    assert_eq!(names, expected);
}

#[test]
fn no_name_or_path_leads_out_of_the_export() {
    let (served, mut client, root) = mounted("rw");
    symlink("/", served.folder.join("out")).unwrap();
    fs::create_dir(served.folder.join("in")).unwrap();
    assert_eq!(client.lookup(root, b".."), Ok(root));
    assert_eq!(client.lookup(root, b"in/../.."), Err(Status::Access));
    let link = client.lookup(root, b"out").unwrap();
    assert_eq!(client.lookup(link, b"etc"), Err(Status::NotDir));
    assert_eq!(client.call::<ReadlinkOk, PostOp>(Procedure::Readlink, link).unwrap().target, b"/");
    assert_eq!(client.mount(&served.folder.join("in")).ok(), client.lookup(root, b"in").ok());
    for path in ["..", "out", "out/etc", "in/../..", "missing/../.."] {
        assert!(client.mount(&served.folder.join(path)).is_err(), "{path}");
    }
    let mut forged = root.0.to_vec();
    *forged.last_mut().unwrap() ^= 1;
    assert_eq!(client.lookup(Handle(&forged), b"in"), Err(Status::Stale));
    assert_eq!(client.lookup(Handle(b"junk"), b"in"), Err(Status::BadHandle));
}

#[test]
fn a_read_only_export_refuses_every_change() {
    let (served, mut client, root) = mounted("ro");
    fs::write(served.folder.join("f"), "").unwrap();
    let (file, attributes) =
        (client.lookup(root, b"f").unwrap(), SetAttributes { size: Some(9), ..Default::default() });
    let [from, place] = [b"f", b"g"].map(|name| Place { directory: root, name });
    let node = Node { kind: FileType::Fifo, attributes, device: Device::default() };
    let write = WriteArgs { file, offset: 0, count: 0, stability: Stability::FileSync, length: 0 };
    let statuses = [
        client
            .call::<Wcc, Wcc>(
                Procedure::Setattr,
                SetattrArgs { object: file, attributes, guard: None },
            )
            .err(),
        client.call::<WriteOk, Wcc>(Procedure::Write, write).err(),
        client.create(root, b"g", CreateHow::Unchecked(attributes)).err(),
        client.call::<CreateOk, Wcc>(Procedure::Mkdir, MkdirArgs { place, attributes }).err(),
        client
            .call::<CreateOk, Wcc>(
                Procedure::Symlink,
                SymlinkArgs { place, attributes, target: b"f" },
            )
            .err(),
        client.call::<CreateOk, Wcc>(Procedure::Mknod, MknodArgs { place, node }).err(),
        client.remove(root, b"f").err(),
        client.call::<Wcc, Wcc>(Procedure::Rmdir, from).err(),
        client
            .call::<RenameWcc, RenameWcc>(Procedure::Rename, RenameArgs { from, to: place })
            .err(),
        client.call::<LinkWcc, LinkWcc>(Procedure::Link, LinkArgs { file, place }).err(),
    ];
    assert_eq!(statuses, [Some(Status::Rofs); 10]);
}

#[test]
fn mount_lists_exports_and_mounts() {
    let (served, mut client, _) = mounted("rw");
    let path = DirPath(served.folder.as_os_str().as_bytes());
    let mount::List::<mount::Export>(exports) = client.mount_call(mount::Procedure::Export, ());
    assert_eq!(exports.iter().map(|export| export.path).collect::<Vec<_>>(), [path]);
    let dump = |client: &mut Client| {
        client.mount_call::<mount::List<mount::Mounted>>(mount::Procedure::Dump, ()).0
    };
    assert_eq!(dump(&mut client), [mount::Mounted { host: b"127.0.0.1", path }]);
    client.mount_call::<()>(mount::Procedure::Unmount, path);
    assert_eq!(dump(&mut client), []);
}

#[test]
fn what_is_not_served_is_refused_by_name() {
    let (_served, mut client, _) = mounted("rw");
    let remote_quota = 100_011;
    assert_eq!(client.rpc([remote_quota, 1, 0], &[]), Err(Refusal::Program));
    assert_eq!(
        client.rpc([NFS_PROGRAM, 2, 0], &[]),
        Err(Refusal::ProgramVersion { low: 3, high: 4 })
    );
    assert_eq!(client.rpc([NFS_PROGRAM, 3, 22], &[]), Err(Refusal::Procedure));
    assert_eq!(client.rpc([NFS_PROGRAM, 3, 1], &[0, 0, 0, 9]), Err(Refusal::GarbageArguments));
}

#[test]
fn garbled_arguments_after_a_good_handle_always_get_an_answer() {
    let (served, mut client, root) = mounted("rw,async");
    fs::write(served.folder.join("f"), "data").unwrap();
    let handles = [root, client.lookup(root, b"f").unwrap()];
    let word = prop_oneof![4 => 0..3u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    let calls = (0..22u32, 0..2usize, prop::collection::vec(word, 0..14));
    let config = ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let client = std::cell::RefCell::new(client);
    let answered = TestRunner::new(config).run(&calls, |(procedure, handle, words)| {
        let mut arguments = encoded(&handles[handle]);
        arguments.extend(words.iter().flat_map(|word| word.to_be_bytes()));
        let answer = client.borrow_mut().rpc([NFS_PROGRAM, VERSION, procedure], &arguments);
        prop_assert!(matches!(answer, Ok(_) | Err(Refusal::GarbageArguments)));
        Ok(())
    });
    answered.unwrap();
}
