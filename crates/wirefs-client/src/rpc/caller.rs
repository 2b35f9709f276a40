//! Who calls, and the RPC headers on both sides of a call.

use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use rustix::process;
use wirefs_proto::rpc::{AuthSys, CallHeader, Credential, Groups, ReplyHeader};
use wirefs_proto::xdr::{Decoder, Encode, Encoder};
use wirefs_sys::buffer::Pool;
use wirefs_transport::client::{Connection, Request};

use super::security::Protection;
use crate::error::decode;
use crate::{Error, Result, Url};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a connection or a first answer may take.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
/// Room for the head of a READ or a WRITE, so that encoding it allocates once.
const HEAD_BYTES: usize = 384;
/// The longest reply to a call that sets a client up.
const SETUP_REPLY_BYTES: usize = 8192;

/// 64 bits that no other client will pick.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

#[derive(Clone, Copy)]
pub(crate) struct Procedure {
    pub program: u32,
    pub version: u32,
    pub number: u32,
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub machine: Vec<u8>,
    pub pool: Pool,
    pub timeout: Duration,
    pub protection: Protection,
    pub(super) trusts_server: bool,
    uid: u32,
    gid: u32,
    groups: Groups,
    xid: Arc<AtomicU32>,
}

impl Caller {
    pub fn new(url: &Url, pool: Pool) -> Result<Self> {
        let is_self = url.uid.is_none() && url.gid.is_none();
        let groups = process::getgroups().unwrap_or_default();
        let groups: Vec<_> = groups.iter().filter(|_| is_self).map(|gid| gid.as_raw()).collect();
        Ok(Self {
            protection: Protection::of(url)?,
            machine: rustix::system::uname().nodename().to_bytes().to_vec(),
            pool,
            timeout: url.timeout.unwrap_or(DEFAULT_TIMEOUT),
            trusts_server: url.trust_server.unwrap_or(false),
            uid: url.uid.unwrap_or(process::geteuid().as_raw()),
            gid: url.gid.unwrap_or(process::getegid().as_raw()),
            groups: Groups::new(&groups),
            // A server's duplicate-request cache may still hold an earlier process's XIDs.
            xid: Arc::new(AtomicU32::new(random() as u32)),
        })
    }

    pub(super) fn next_xid(&self) -> u32 {
        self.xid.fetch_add(1, Relaxed)
    }

    pub(super) fn encode(
        &self,
        xid: u32,
        procedure: Procedure,
        arguments: &impl Encode,
    ) -> Vec<u8> {
        let Self { uid, gid, groups, .. } = *self;
        let credential = Credential::Sys(AuthSys { machine: &self.machine, uid, gid, groups });
        let Procedure { program, version, number: procedure } = procedure;
        let mut head = Vec::with_capacity(HEAD_BYTES);
        let header = CallHeader { xid, program, version, procedure, credential };
        Encoder::new(&mut head).put(&header).put(arguments);
        head
    }

    /// Gives `step` as long as a healthy server could need to greet a client.
    pub async fn promptly<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.timeout.min(GREETING_LIMIT);
        tokio::time::timeout(limit, step).await.unwrap_or_else(|_| {
            let message = format!("no answer within {} s", limit.as_secs_f64());
            Err(Error::new(ErrorKind::TimedOut, message))
        })
    }

    /// Sends a call on one connection, and returns whatever comes back.
    pub(super) async fn exchange(
        &self,
        connection: &Connection,
        procedure: Procedure,
        arguments: &(impl Encode + Sync),
    ) -> Result<Vec<u8>> {
        let head = self.encode(self.next_xid(), procedure, arguments);
        let most_reply_bytes =
            if procedure.number == 0 { super::SMALL_REPLY_BYTES } else { SETUP_REPLY_BYTES };
        let answer = connection.call(Request { head, data: None, sink: None, most_reply_bytes });
        Ok(answer.await.map_err(|lost| Error::from_io(&lost.cause))?.head)
    }

    /// Makes a call that is not sent again.
    pub async fn call_once(
        &self,
        connection: &Connection,
        procedure: Procedure,
        arguments: &(impl Encode + Sync),
    ) -> Result<Reply> {
        Reply::new(self.promptly(self.exchange(connection, procedure, arguments)).await?)
    }
}

/// The reply to a call that the server ran.
pub(crate) struct Reply {
    head: Vec<u8>,
    start: usize,
}

impl Reply {
    pub(super) fn new(head: Vec<u8>) -> Result<Self> {
        Ok(Self { start: results_start(&head)?, head })
    }

    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(&self.head[self.start..])
    }

    /// Leaves out `bytes` that a decoder has already read.
    pub fn advance(&mut self, bytes: usize) {
        self.start += bytes;
    }
}

pub(super) fn results_start(reply: &[u8]) -> Result<usize> {
    let mut decoder = Decoder::new(reply);
    decode::<ReplyHeader>(&mut decoder)?.outcome.map_err(Error::from_refusal)?;
    Ok(decoder.position())
}
