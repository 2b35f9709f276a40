//! An NFSv4.2 session that sends exactly what it is told, to a metadata server or a data server.

use wirefs_proto::nfs4::*;
use wirefs_proto::rpc::NFS_PROGRAM;
use wirefs_proto::xdr::{Decode, Decoder, Encoder};

use crate::site::eventually;
use crate::wire::Caller;

const CHANNEL: Channel = Channel {
    header_padding: 0,
    max_request_bytes: 1 << 20,
    max_response_bytes: 1 << 20,
    max_cached_response_bytes: 2048,
    max_operations: 16,
    max_requests: 4,
    rdma_read_depth: None,
};

/// The results of the last operation that ran.
pub struct Answer(Vec<u8>);

impl Answer {
    pub fn get<'a, T: Decode<'a>>(&'a self) -> T {
        Decoder::new(&self.0).get().unwrap()
    }
}

#[derive(Clone)]
pub struct Opened {
    pub handle: Vec<u8>,
    pub stateid: Stateid,
}

/// A layout, with its device looked up.
pub struct Striped {
    /// The file as data servers know it.
    pub file: Opened,
    pub ports: Vec<u16>,
}

pub struct Session {
    pub caller: Caller,
    /// Those of EXCHANGE_ID.
    pub flags: u32,
    id: Option<SessionId>,
    sequence_id: u32,
}

impl Session {
    /// It has yet to send RECLAIM_COMPLETE.
    pub fn connect(port: u16, host: u8) -> Self {
        let mut session =
            Self { caller: Caller::to_port(port, host), flags: 0, id: None, sequence_id: 0 };
        let (owner, protection) = (&[b'h', b'0' + host], ProtectionAsked::None);
        let args =
            ExchangeIdArgs { verifier: [0; 8], owner, flags: 0, protection, implementation: None };
        let exchanged = session.call(&[Operation::ExchangeId(args)]).unwrap();
        let ExchangeIdResult { client_id, sequence_id, flags, .. } = exchanged.get();
        let (fore, back, callback_security) = (CHANNEL, CHANNEL, CallbackSecurity::ONLY_NONE);
        let args = CreateSessionArgs {
            client_id,
            sequence_id,
            flags: 0,
            fore,
            back,
            callback_program: 0,
            callback_security,
        };
        let created = session.call(&[Operation::CreateSession(args)]).unwrap();
        Self { flags, id: Some(created.get::<CreateSessionResult>().session), ..session }
    }

    pub fn mount(port: u16, host: u8) -> Self {
        let mut session = Self::connect(port, host);
        session.call(&[Operation::ReclaimComplete(false)]).unwrap();
        session
    }

    pub fn call(&mut self, operations: &[Operation<'_>]) -> Result<Answer, Status> {
        self.try_call(operations, b"").expect("the server closed the connection")
    }

    /// `None` if the server closes the connection. All but the last operation give only a status.
    pub fn try_call(
        &mut self,
        operations: &[Operation<'_>],
        data: &[u8],
    ) -> Option<Result<Answer, Status>> {
        let sequence = self.id.map(|session| {
            self.sequence_id += 1;
            let sequence_id = self.sequence_id;
            Operation::Sequence(SequenceArgs {
                session,
                sequence_id,
                slot: 0,
                highest_slot: 0,
                cache_this: false,
            })
        });
        let (all, mut body): (Vec<_>, _) =
            (sequence.iter().chain(operations).collect(), Vec::new());
        all.iter().for_each(|operation| _ = Encoder::new(&mut body).put(*operation));
        let head = CompoundCall { tag: b"", minor_version: 2, operations: all.len() as u32 };
        let reply = self
            .caller
            .try_exchange([NFS_PROGRAM, VERSION, COMPOUND], &head, &[&body, data].concat())
            .ok()?;
        let mut results = Decoder::new(&reply);
        let status = results.get::<CompoundReply<'_>>().unwrap().status;
        if status != Status::Ok {
            return Some(Err(status));
        }
        for _ in &all {
            if results.get::<ResultHead>().unwrap().op == Op::Sequence {
                results.get::<SequenceResult>().unwrap();
            }
        }
        Some(Ok(Answer(results.rest().to_vec())))
    }

    pub fn on(&mut self, handle: &[u8], operation: Operation<'_>) -> Result<Answer, Status> {
        self.call(&[Operation::PutFh(handle), operation])
    }

    pub fn find(&mut self, path: &std::path::Path) -> Vec<u8> {
        let names = path.iter().skip(1).map(|name| Operation::Lookup(name.as_encoded_bytes()));
        let walk: Vec<_> =
            [Operation::PutRootFh].into_iter().chain(names).chain([Operation::GetFh]).collect();
        self.call(&walk).unwrap().get::<&[u8]>().to_vec()
    }

    pub fn open(&mut self, handle: &[u8], access: u32, claim: Claim<'_>) -> Result<Opened, Status> {
        let owner = StateOwner { client_id: 0, name: b"opener" };
        let args = OpenArgs { seqid: 0, access, deny: share::NONE, owner, create: None, claim };
        let stateid = self.on(handle, Operation::Open(args))?.get::<OpenResult<'_>>().stateid;
        Ok(Opened { handle: handle.to_vec(), stateid })
    }

    pub fn lock(&mut self, file: &Opened, reclaim: bool) -> Result<(), Status> {
        let owner = StateOwner { client_id: 0, name: b"locker" };
        let locker = Locker::New { open_seqid: 0, open: file.stateid, seqid: 0, owner };
        let args = LockArgs { lock_type: LockType::Write, reclaim, offset: 0, length: 1, locker };
        self.on(&file.handle, Operation::Lock(args)).map(drop)
    }

    pub fn write(&mut self, file: &Opened, text: &str) -> Result<(), Status> {
        self.try_write(file, text).expect("the server closed the connection")
    }

    pub fn try_write(&mut self, file: &Opened, text: &str) -> Option<Result<(), Status>> {
        let (stateid, length) = (file.stateid, text.len() as u32);
        let write = WriteArgs { stateid, offset: 0, stability: Stability::FileSync, length };
        let operations = [Operation::PutFh(&file.handle), Operation::Write(write)];
        self.try_call(&operations, text.as_bytes()).map(|answer| answer.map(drop))
    }

    pub fn read(&mut self, file: &Opened, count: u32) -> Result<String, Status> {
        let read = Operation::Read(ReadArgs { stateid: file.stateid, offset: 0, count });
        let Answer(results) = self.on(&file.handle, read)?;
        Ok(String::from_utf8(results[8..][..count as usize].to_vec()).unwrap())
    }

    /// Waits while members join.
    pub fn layout(&mut self, file: &Opened, mode: IoMode) -> Result<Striped, Status> {
        let get = Operation::LayoutGet(LayoutGetArgs {
            signal_when_available: false,
            layout_type: FILES_LAYOUT,
            mode,
            offset: 0,
            length: WHOLE_FILE,
            least_length: 0,
            stateid: file.stateid,
            max_bytes: 4096,
        });
        let mut got = Err(Status::LayoutTryLater);
        eventually("a layout", || {
            got = self.on(&file.handle, get);
            !matches!(got, Err(Status::LayoutTryLater))
        });
        let got = got?;
        let layout = got.get::<LayoutGetResult<'_>>().layouts.iter().next().unwrap();
        let FilesLayout { device, handles, .. } = Decoder::new(layout.body).get().unwrap();
        let args = DeviceInfoArgs {
            device,
            layout_type: FILES_LAYOUT,
            max_bytes: 4096,
            notices: Bitmap::EMPTY,
        };
        let info = self.call(&[Operation::GetDeviceInfo(args)])?;
        let device: FilesDevice<'_> =
            Decoder::new(info.get::<DeviceInfoResult<'_>>().body).get().unwrap();
        let first_rails = device.servers.iter().map(|rails| rails.iter().next().unwrap());
        let ports = first_rails.map(|rail| rail.parse().unwrap().socket.port()).collect();
        let handle = handles.iter().next().unwrap().to_vec();
        Ok(Striped {
            file: Opened { handle, stateid: Stateid { seqid: 0, ..file.stateid } },
            ports,
        })
    }
}
