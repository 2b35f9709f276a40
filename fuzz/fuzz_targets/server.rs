//! Calls to a live server, with a real session and real handles, so that they get past both checks.

#![no_main]

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{LazyLock, Mutex};

use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;
use wirefs_proto::nfs4::{self, CompoundCall, CompoundReply, Op, Operation, ResultHead};
use wirefs_proto::rpc::{AuthSys, CallHeader, Credential, NFS_PROGRAM, ReplyHeader};
use wirefs_proto::xdr::{Decode, Decoder, Encoder};
use wirefs_proto::{mount, nfs3, nfsacl};
use wirefs_server::{Config, Server};

/// Keeps an ALLOCATE from filling the machine.
const FILE_BYTES_LIMIT: u64 = 16 << 20;

struct Rig {
    stream: TcpStream,
    export: TempDir,
    root: Vec<u8>,
    xid: u32,
    _server: (Server, TempDir),
}

static RIG: LazyLock<Mutex<Rig>> = LazyLock::new(|| Mutex::new(Rig::start()));

impl Rig {
    fn start() -> Self {
        let limit = Some(FILE_BYTES_LIMIT);
        setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
        let (state, export) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let mut config = Config::new(state.path());
        config.folders.push(export.path().into());
        config.options = "rw,async,insecure,no_root_squash".parse().unwrap();
        (config.listen, config.port, config.rdma_port) = (vec![[127, 0, 0, 1].into()], 0, None);
        let server = Server::start(config).unwrap();
        let stream = TcpStream::connect(("127.0.0.1", server.port())).unwrap();
        let path = export.path().as_os_str().as_encoded_bytes().to_vec();
        let mut rig = Self { stream, export, root: Vec::new(), xid: 0, _server: (server, state) };
        let mounted = rig.call([mount::PROGRAM, 3, 1], |call| _ = call.opaque(&path));
        rig.root = first::<mount::MountResult>(&mounted).unwrap().root.0.to_vec();
        rig
    }

    /// Every call must be answered, under its own XID.
    fn call(
        &mut self,
        [program, version, procedure]: [u32; 3],
        arguments: impl FnOnce(&mut Encoder),
    ) -> Vec<u8> {
        self.xid += 1;
        let (mut record, credential) = (Vec::new(), Credential::Sys(AuthSys::default()));
        let mut encoder = Encoder::new(&mut record);
        encoder.u32(0).put(&CallHeader { xid: self.xid, program, version, procedure, credential });
        arguments(&mut encoder);
        encoder.patch(0, (encoder.position() - 4) as u32 | 1 << 31);
        self.stream.write_all(&record).unwrap();
        let mut mark = [0; 4];
        self.stream.read_exact(&mut mark).unwrap();
        let mut reply = vec![0; u32::from_be_bytes(mark) as usize & !(1 << 31)];
        self.stream.read_exact(&mut reply).unwrap();
        assert_eq!(first::<ReplyHeader>(&reply).xid, self.xid);
        reply.split_off(ReplyHeader::SUCCESS_BYTES)
    }

    /// Sends `known` and then `count` operations in `rest`; returns what follows the first status.
    fn compound(&mut self, known: &[Operation], count: u32, rest: &[u8]) -> Vec<u8> {
        let results = self.call([NFS_PROGRAM, 4, 1], |call| {
            call.put(&CompoundCall {
                tag: b"",
                minor_version: 2,
                operations: known.len() as u32 + count,
            });
            known.iter().for_each(|operation| _ = call.put(operation));
            call.bytes(rest);
        });
        let mut decoder = Decoder::new(&results);
        let _ = (decoder.get::<CompoundReply>(), decoder.get::<ResultHead>());
        decoder.rest().to_vec()
    }

    /// A new incarnation of one client, which frees the state of the last.
    fn new_session(&mut self) -> nfs4::SessionId {
        let (boot, unprotected, no_implementation) = (u64::from(self.xid), 0, 0);
        let mut words = Vec::new();
        let mut exchange = Encoder::new(&mut words);
        exchange
            .put(&Op::ExchangeId)
            .u64(boot)
            .opaque(b"fuzz")
            .u32(0)
            .u32(unprotected)
            .u32(no_implementation);
        let results = self.compound(&[], 1, &words);
        let client: nfs4::ExchangeIdResult = first(&results);
        let channel = nfs4::Channel {
            header_padding: 0,
            max_request_bytes: 1 << 20,
            max_response_bytes: 1 << 20,
            max_cached_response_bytes: 4096,
            max_operations: 32,
            max_requests: 2,
            rdma_read_depth: None,
        };
        let create = Operation::CreateSession(nfs4::CreateSessionArgs {
            client_id: client.client_id,
            sequence_id: client.sequence_id,
            flags: 0,
            fore: channel,
            back: channel,
            callback_program: 0,
            callback_security: first(&[0; 4]),
        });
        first::<nfs4::CreateSessionResult>(&self.compound(&[create], 0, &[])).session
    }

    /// Leaves the export holding one file, `f`, and returns its handle.
    fn reset(&mut self) -> Vec<u8> {
        let folder = self.export.path();
        fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
        fs::write(folder.join("f"), [7; 5000]).unwrap();
        let root = self.root.clone();
        let found = self.call([NFS_PROGRAM, 3, 3], |call| _ = call.opaque(&root).opaque(b"f"));
        first::<nfs3::LookupResult>(&found).unwrap().object.0.to_vec()
    }
}

fn first<'a, T: Decode<'a>>(bytes: &'a [u8]) -> T {
    Decoder::new(bytes).get().unwrap()
}

/// Most XDR words are small, so a byte below 0xf0 stands for a word, and others escape.
fn widen(mut bytes: &[u8]) -> Vec<u8> {
    let mut words = Vec::new();
    while let Some((&byte, rest)) = bytes.split_first() {
        let word;
        (word, bytes) = match (byte, rest.split_first_chunk()) {
            (0xf0..0xf8, Some((word, rest))) => (*word, rest),
            (0xf8..0xfc, _) => (*b"f\0\0\0", rest),
            (0xfc.., _) => ([0xff; 4], rest),
            _ => ([0, 0, 0, byte], rest),
        };
        words.extend(word);
    }
    words
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[mode, count], bytes)) = bytes.split_first_chunk() else { return };
    let (mut rig, words) = (RIG.lock().unwrap(), widen(bytes));
    let (file, root) = (rig.reset(), rig.root.clone());
    let handle = if mode & 1 == 0 { &root } else { &file };
    if mode & 0x26 == 0x20 {
        rig.call([nfsacl::PROGRAM, 3, u32::from(count % 3)], |call| {
            _ = call.opaque(handle).bytes(&words)
        });
        return;
    } else if mode & 6 == 0 {
        rig.call([NFS_PROGRAM, 3, u32::from(count % 22)], |call| {
            _ = call.opaque(handle).bytes(&words)
        });
        return;
    }
    let session = rig.new_session();
    let sequence = nfs4::SequenceArgs {
        session,
        sequence_id: 1,
        slot: 0,
        highest_slot: 1,
        cache_this: mode & 8 != 0,
    };
    // Opening `f` sets the current stateid, with which later operations reach the state.
    let open = widen(&[Op::Open as u8, 0, 3, 0, 0, 0, 0, 0, 0, 1, 0xf8]);
    let start = [
        Operation::Sequence(sequence),
        Operation::ReclaimComplete(false),
        Operation::PutFh(&file),
        Operation::SaveFh,
    ];
    let last = if mode & 16 == 0 {
        vec![Operation::PutFh(handle)]
    } else {
        vec![Operation::PutFh(&root), first(&open)]
    };
    // The second is a replay.
    for _ in 0..2 {
        rig.compound(&[&start[..], &last].concat(), u32::from(count % 8), &words);
    }
});
