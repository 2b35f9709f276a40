//! Stands between a client and a server, and lets a test lose or change each RPC message.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;

use wirefs_proto::rpc::{CallHeader, NFS_PROGRAM, ReplyHeader};
use wirefs_proto::xdr::Decoder;
use wirefs_proto::{nfs3, nfs4};

use crate::site::Site;

const LAST_FRAGMENT: u32 = 1 << 31;

/// Each method returns whether its message goes on. If not, its connection is cut.
pub trait Meddler: Send + 'static {
    /// Connections to any other port are cut.
    fn server_port(&self) -> u16;
    fn call(&mut self, message: &mut Vec<u8>) -> bool;
    fn reply(&mut self, message: &mut Vec<u8>, call: Kind) -> bool;
    /// A call to the client, to follow the reply that has just gone on.
    fn callback(&mut self) -> Option<Vec<u8>> {
        None
    }
    /// The client's answer, which the server does not get.
    fn callback_reply(&mut self, _message: &[u8]) {}
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Read,
    Write {
        offset: u64,
        is_stable: bool,
    },
    Commit,
    /// Of NFSv3.
    Setattr,
    Other,
}

pub fn kind_of(call: &[u8]) -> Kind {
    let mut decoder = Decoder::new(call);
    let header = CallHeader::decode(&mut decoder).unwrap();
    match (header.program, header.version, header.procedure) {
        (NFS_PROGRAM, 3, number) => match nfs3::Procedure::from_wire(number).unwrap() {
            nfs3::Procedure::Read => Kind::Read,
            nfs3::Procedure::Setattr => Kind::Setattr,
            nfs3::Procedure::Commit => Kind::Commit,
            nfs3::Procedure::Write => {
                let nfs3::WriteArgs { offset, stability, .. } = decoder.get().unwrap();
                Kind::Write { offset, is_stable: stability != nfs3::Stability::Unstable }
            }
            _ => Kind::Other,
        },
        (NFS_PROGRAM, 4, nfs4::COMPOUND) => {
            let count = decoder.get::<nfs4::CompoundCall>().unwrap().operations;
            match (0..count).fold(None, |_, _| decoder.get().ok()).unwrap() {
                nfs4::Operation::Read(_) => Kind::Read,
                nfs4::Operation::Commit(_) => Kind::Commit,
                nfs4::Operation::Write(nfs4::WriteArgs { offset, stability, .. }) => {
                    Kind::Write { offset, is_stable: stability != nfs4::Stability::Unstable }
                }
                _ => Kind::Other,
            }
        }
        _ => Kind::Other,
    }
}

type EditCall = Box<dyn FnMut(&mut Vec<u8>) -> bool + Send>;
type EditReply = Box<dyn FnMut(&mut Vec<u8>, Kind) -> bool + Send>;

pub struct Editor {
    port: u16,
    call: EditCall,
    pub reply: EditReply,
}

impl Meddler for Editor {
    fn server_port(&self) -> u16 {
        self.port
    }

    fn call(&mut self, message: &mut Vec<u8>) -> bool {
        (self.call)(message)
    }

    fn reply(&mut self, message: &mut Vec<u8>, call: Kind) -> bool {
        (self.reply)(message, call)
    }
}

pub fn editing(
    site: &Site,
    edit: impl FnMut(&mut Vec<u8>, Kind) -> bool + Send + 'static,
) -> Relay<Editor> {
    Relay::start(Editor {
        port: site.server().port(),
        call: Box::new(|_| true),
        reply: Box::new(edit),
    })
}

pub fn editing_calls(
    site: &Site,
    edit: impl FnMut(&mut Vec<u8>) -> bool + Send + 'static,
) -> Relay<Editor> {
    Relay::start(Editor {
        port: site.server().port(),
        call: Box::new(edit),
        reply: Box::new(|_, _| true),
    })
}

pub fn replace(message: &mut [u8], old: &[u8], new: &[u8]) -> bool {
    if let Some(at) = message.windows(old.len()).position(|window| window == old) {
        message[at..][..new.len()].copy_from_slice(new);
    }
    true
}

pub fn set_status(reply: &mut [u8], status: u32) -> bool {
    reply[ReplyHeader::SUCCESS_BYTES..][..4].copy_from_slice(&status.to_be_bytes());
    true
}

/// The word that starts `back` bytes before the end of `message`.
pub fn word_from_end(message: &mut [u8], back: usize) -> &mut [u8; 4] {
    let start = message.len() - back;
    message[start..].first_chunk_mut().unwrap()
}

pub struct Relay<M> {
    pub port: u16,
    meddler: Option<Arc<Mutex<M>>>,
}

impl<M: Meddler> Relay<M> {
    pub fn start(meddler: M) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, meddler) =
            (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(meddler)));
        let weak = Arc::downgrade(&meddler);
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let Some(meddler) = weak.upgrade() else { break };
                let port = meddler.lock().unwrap().server_port();
                let _ = join(client, port, &weak);
            }
        });
        Self { port, meddler: Some(meddler) }
    }

    pub fn meddler(&self) -> MutexGuard<'_, M> {
        self.meddler.as_ref().unwrap().lock().unwrap()
    }
}

impl<M> Drop for Relay<M> {
    fn drop(&mut self) {
        self.meddler = None;
        // Wakes the listener, which then finds the meddler gone.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn join<M: Meddler>(client: TcpStream, port: u16, meddler: &Weak<Mutex<M>>) -> io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port))?;
    let kinds = Arc::new(Mutex::new(std::collections::HashMap::new()));
    for (from, to, is_call) in [(&client, &server, true), (&server, &client, false)] {
        to.set_nodelay(true)?;
        let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
        let (meddler, kinds) = (meddler.clone(), kinds.clone());
        let caller = meddler.clone();
        let passes = move |message: &mut Vec<u8>| {
            let Some(meddler) = meddler.upgrade() else { return false };
            let (mut meddler, mut kinds) = (meddler.lock().unwrap(), kinds.lock().unwrap());
            let xid = wirefs_proto::rpc::xid(message);
            match is_call {
                _ if meddler.server_port() != port => false,
                true => {
                    kinds.insert(xid, kind_of(message));
                    meddler.call(message)
                }
                false => meddler.reply(message, kinds.remove(&xid).unwrap()),
            }
        };
        thread::spawn(move || {
            while let Ok(mut message) = receive(&mut from) {
                let Some(caller) = caller.upgrade() else { break };
                if is_call && wirefs_proto::rpc::is_reply(&message) {
                    caller.lock().unwrap().callback_reply(&message);
                    continue;
                }
                if !passes(&mut message) || send(&mut to, &message).is_err() {
                    break;
                }
                let callback = (!is_call).then(|| caller.lock().unwrap().callback()).flatten();
                callback.into_iter().for_each(|call| drop(send(&mut to, &call)));
            }
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
        });
    }
    Ok(())
}

pub fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut marker = [0; 4];
    stream.read_exact(&mut marker)?;
    let mut message = vec![0; (u32::from_be_bytes(marker) & !LAST_FRAGMENT) as usize];
    stream.read_exact(&mut message).map(|()| message)
}

pub fn send(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u32 | LAST_FRAGMENT).to_be_bytes(), message].concat())
}
