//! An NFSv3 caller that sends exactly what it is told, from the loopback address that it is given.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::net::{AddressFamily, SocketType};
use wirefs_proto::mount::{self, DirPath, MountResult};
use wirefs_proto::nfs3::*;
use wirefs_proto::rpc::{AuthSys, CallHeader, Credential, Groups, NFS_PROGRAM, ReplyHeader};
use wirefs_proto::xdr::{Decoder, Encode, Encoder};

use crate::site::Server;

pub const LAST_FRAGMENT: u32 = 1 << 31;

pub struct Caller {
    stream: TcpStream,
    pub xid: u32,
    pub uid: u32,
    pub groups: Vec<u32>,
}

pub fn place<'a>(folder: &'a [u8], name: &'a str) -> Place<'a> {
    Place { directory: Handle(folder), name: name.as_bytes() }
}

impl Caller {
    /// Connects from 127.0.0.`host` and an unprivileged port, as user and group 1000.
    pub fn new(server: &Server, host: u8) -> Self {
        Self::to_port(server.port, host)
    }

    pub fn to_port(port: u16, host: u8) -> Self {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, host], 0))).unwrap();
        rustix::net::connect(&socket, &SocketAddr::from(([127, 0, 0, 1], port))).unwrap();
        Self { stream: socket.into(), xid: 0, uid: 1000, groups: Vec::new() }
    }

    pub fn send_raw(&mut self, call: &[u8]) {
        let mark = (call.len() as u32 | LAST_FRAGMENT).to_be_bytes();
        self.stream.write_all(&[&mark[..], call].concat()).unwrap();
    }

    /// The results of a call whose arguments are `head` and then `data`.
    fn exchange(
        &mut self,
        program: u32,
        procedure: u32,
        head: &dyn Encode,
        data: &[u8],
    ) -> Vec<u8> {
        self.try_exchange([program, VERSION, procedure], head, data).unwrap()
    }

    /// The same for any version. It fails if the server closes the connection.
    pub fn try_exchange(
        &mut self,
        [program, version, procedure]: [u32; 3],
        head: &dyn Encode,
        data: &[u8],
    ) -> std::io::Result<Vec<u8>> {
        self.xid += 1;
        let (uid, groups) = (self.uid, Groups::new(&self.groups));
        let credential = Credential::Sys(AuthSys { machine: b"test", uid, gid: uid, groups });
        let header = CallHeader { xid: self.xid, program, version, procedure, credential };
        let mut call = Vec::new();
        head.encode(Encoder::new(&mut call).put(&header));
        call.extend_from_slice(data);
        call.resize(call.len().next_multiple_of(4), 0);
        let mut mark = (call.len() as u32 | LAST_FRAGMENT).to_be_bytes();
        self.stream.write_all(&[&mark[..], &call].concat())?;

        self.stream.read_exact(&mut mark)?;
        let mut reply = vec![0; (u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize];
        self.stream.read_exact(&mut reply)?;
        let mut decoder = Decoder::new(&reply);
        decoder.get::<ReplyHeader>().unwrap().outcome.unwrap();
        Ok(decoder.rest().to_vec())
    }

    fn results(
        &mut self,
        procedure: Procedure,
        head: &dyn Encode,
        data: &[u8],
    ) -> Result<Vec<u8>, Status> {
        let results = self.exchange(NFS_PROGRAM, procedure as u32, head, data);
        match Decoder::new(&results).get().unwrap() {
            Status::Ok => Ok(results),
            status => Err(status),
        }
    }

    pub fn call(&mut self, procedure: Procedure, arguments: &dyn Encode) -> Result<(), Status> {
        self.results(procedure, arguments, &[]).map(drop)
    }

    pub fn mount(&mut self, path: &Path) -> Result<Vec<u8>, mount::Status> {
        let results = self.exchange(mount::PROGRAM, 1, &DirPath(path.as_os_str().as_bytes()), &[]);
        Decoder::new(&results).get::<MountResult>().unwrap().map(|mounted| mounted.root.0.to_vec())
    }

    pub fn lookup(&mut self, folder: &[u8], name: &str) -> Result<Vec<u8>, Status> {
        let results = self.results(Procedure::Lookup, &place(folder, name), &[])?;
        Ok(Decoder::new(&results).get::<LookupResult>().unwrap().unwrap().object.0.to_vec())
    }

    pub fn create(&mut self, folder: &[u8], name: &str) -> Result<(), Status> {
        let how = CreateHow::Guarded(SetAttributes::default());
        self.call(Procedure::Create, &CreateArgs { place: place(folder, name), how })
    }

    pub fn read(&mut self, file: &[u8]) -> Result<String, Status> {
        let arguments = ReadArgs { file: Handle(file), offset: 0, count: 1 << 20 };
        let results = self.results(Procedure::Read, &arguments, &[])?;
        Ok(String::from_utf8(results[read_data(&results).unwrap()].to_vec()).unwrap())
    }

    pub fn write(&mut self, file: &[u8], text: &str) -> Result<(), Status> {
        let (count, stability) = (text.len() as u32, Stability::Unstable);
        let arguments =
            WriteArgs { file: Handle(file), offset: 0, count, stability, length: count };
        self.results(Procedure::Write, &arguments, text.as_bytes()).map(drop)
    }
}
