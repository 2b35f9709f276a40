//! A client ID and its session: making, renewing, replacing and ending them (RFC 8881 §2.10, §8).

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use wirefs_proto::nfs4::{
    self, CallbackSecurity, Channel, CreateSessionArgs, CreateSessionResult, ExchangeIdArgs,
    ExchangeIdResult, Op, Operation, ProtectionAsked, SessionId, Status, Verifier,
};
use wirefs_transport::MAX_MESSAGE_BYTES;

use super::Nfs4;
use super::compound::{COMPOUND, Compound, Results, needs_new_session};
use super::slots::Slots;
use crate::error::joined;
use crate::protocol::LISTING_BYTES;
use crate::rpc::{Backoff, Call, Rpc, random};
use crate::{Error, Result};

/// The most calls in flight at once. Further ones wait.
const MAX_SLOTS: u32 = 256;
/// Enough to look up a long path, and few enough for the reply to stay a small one.
const MAX_OPERATIONS: u32 = 32;
/// What the server is asked to keep of each slot's last reply.
pub(super) const CACHED_REPLY_BYTES: usize = 2048;
/// The most that surrounds the data in a READ, WRITE or READDIR.
const HEADER_BYTES: u32 = 1024;
/// The first number of the range for transient programs (RFC 5531 §8.3). None is ever served.
const CALLBACK_PROGRAM: u32 = 0x4000_0000;

const FORE_CHANNEL: Channel = Channel {
    header_padding: 0,
    max_request_bytes: MAX_MESSAGE_BYTES as u32,
    max_response_bytes: MAX_MESSAGE_BYTES as u32,
    max_cached_response_bytes: CACHED_REPLY_BYTES as u32,
    max_operations: MAX_OPERATIONS,
    max_requests: MAX_SLOTS,
    rdma_read_depth: None,
};
const BACK_CHANNEL: Channel = Channel {
    max_request_bytes: 4096,
    max_response_bytes: 4096,
    max_cached_response_bytes: 0,
    max_operations: 2,
    max_requests: 1,
    ..FORE_CHANNEL
};

pub(super) struct Session {
    pub id: SessionId,
    pub client_id: u64,
    pub minor_version: u32,
    pub slots: Slots,
    verifier: Verifier,
    fore: Channel,
}

fn exchange_id(owner: &[u8], verifier: Verifier) -> Operation<'_> {
    let (protection, implementation) = (ProtectionAsked::None, None);
    Operation::ExchangeId(ExchangeIdArgs { verifier, owner, flags: 0, protection, implementation })
}

/// Runs an operation that needs no session.
async fn alone(rpc: &Rpc, minor_version: u32, operation: Operation<'_>) -> Result<Results> {
    let compound = Compound { minor_version, sequence: None, operations: &[operation] };
    // EXCHANGE_ID returns several names of up to this length.
    let mut call = Call::expecting(4 * nfs4::MAX_OWNER_BYTES);
    Results::new(rpc.call(COMPOUND, &compound, &mut call).await?)?.check()
}

impl Session {
    /// Always takes a new client ID, so that the same steps work whatever the server remembers.
    pub async fn create(rpc: &Rpc, minor_version: u32, owner: &[u8]) -> Result<Self> {
        let mut backoff = Backoff::default();
        loop {
            let is_passing = |status| needs_new_session(status) || status == Status::Delay;
            match Self::try_create(rpc, minor_version, owner).await {
                Err(error) if error.status().is_some_and(is_passing) && !backoff.is_spent() => {}
                outcome => return outcome,
            }
            backoff.pause().await;
        }
    }

    async fn try_create(rpc: &Rpc, minor_version: u32, owner: &[u8]) -> Result<Self> {
        let verifier = random().to_be_bytes();
        let results = alone(rpc, minor_version, exchange_id(owner, verifier)).await?;
        let ExchangeIdResult { client_id, sequence_id, .. } = results.get(Op::ExchangeId)?;
        let create = Operation::CreateSession(CreateSessionArgs {
            client_id,
            sequence_id,
            flags: 0,
            fore: FORE_CHANNEL,
            back: BACK_CHANNEL,
            callback_program: CALLBACK_PROGRAM,
            callback_security: CallbackSecurity::ONLY_NONE,
        });
        let CreateSessionResult { session: id, fore, .. } =
            alone(rpc, minor_version, create).await?.get(Op::CreateSession)?;
        let slots = Slots::new(fore.max_requests.clamp(1, MAX_SLOTS));
        Ok(Self { id, client_id, minor_version, slots, verifier, fore })
    }

    pub fn max_operations(&self) -> u32 {
        self.fore.max_operations.min(MAX_OPERATIONS)
    }

    pub fn read_limit(&self) -> u32 {
        self.fore.max_response_bytes.saturating_sub(HEADER_BYTES)
    }

    pub fn write_limit(&self) -> u32 {
        self.fore.max_request_bytes.saturating_sub(HEADER_BYTES)
    }

    pub fn listing_limit(&self) -> u32 {
        self.read_limit().min(LISTING_BYTES as u32)
    }

    /// A server refuses ordinary OPENs until it has heard this (RFC 8881 §18.51.3).
    pub async fn finish_reclaims(&self, rpc: &Rpc) -> Result<()> {
        // If the session is gone, the next call makes another.
        let is_harmless = |status| status == Status::CompleteAlready || needs_new_session(status);
        match self.run(rpc, &[Operation::ReclaimComplete(false)], &mut Call::new()).await {
            Err(error) if !error.status().is_some_and(is_harmless) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Nfs4 {
    pub(super) fn session(&self) -> Arc<Session> {
        self.session.load_full()
    }

    pub fn slots(&self) -> usize {
        self.session().slots.count() as usize
    }

    /// Replaces `lost`, unless another caller has. It is a task of its own, so that it goes on
    /// when its caller is dropped or left unpolled.
    pub(super) fn recover(self: &Arc<Self>, lost: Arc<Session>) -> BoxFuture<'static, Result<()>> {
        let nfs = self.clone();
        let task = tokio::spawn(async move {
            let _alone = nfs.recovering.lock().await;
            if nfs.has_ended.load(Relaxed) {
                return Err(Error::new(ErrorKind::NotConnected, "the client has disconnected"));
            }
            if Arc::ptr_eq(&nfs.session(), &lost) {
                tracing::debug!("the server has lost our session; making another");
                let session = Session::create(&nfs.rpc, lost.minor_version, &nfs.owner).await?;
                nfs.reclaim_opens(&session).await;
                session.finish_reclaims(&nfs.rpc).await?;
                nfs.session.store(Arc::new(session));
            }
            Ok(())
        });
        Box::pin(async { joined(task.await) })
    }

    /// Keeps the lease alive while the client lives. This is also how an idle client learns of a
    /// restart in time to reclaim.
    pub(super) fn keep_lease(self: &Arc<Self>, lease: Duration) {
        let weak = Arc::downgrade(self);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(lease / 3).await;
                let Some(nfs) = weak.upgrade().filter(|nfs| !nfs.has_ended.load(Relaxed)) else {
                    break;
                };
                if let Err(error) = nfs.run(&[]).await {
                    tracing::debug!("could not renew the lease: {error}");
                }
            }
        });
    }

    /// Whether every address gives the same client ID and server (RFC 8881 §2.10.5).
    pub async fn is_one_server(&self) -> Result<bool> {
        let session = self.session();
        let operations = &[exchange_id(&self.owner, session.verifier)];
        let compound =
            Compound { minor_version: session.minor_version, sequence: None, operations };
        let mut identities = Vec::new();
        for reply in self.rpc.call_every_address(COMPOUND, &compound).await? {
            let results = Results::new(reply)?.check()?;
            let server: ExchangeIdResult = results.get(Op::ExchangeId)?;
            let (major, minor) = (server.server_major_id.to_vec(), server.server_minor_id);
            identities.push((server.client_id, major, minor, server.server_scope.to_vec()));
        }
        Ok(identities.iter().all(|identity| *identity == identities[0]))
    }

    /// Makes the server forget this client, so that no grace period waits for it.
    pub async fn end(self: &Arc<Self>) -> Result<()> {
        if self.has_ended.load(Relaxed) {
            return Ok(());
        }
        self.close_all().await;
        // A server that has restarted remembers the client, but only a new session can end it.
        self.run(&[]).await?;
        let _alone = self.recovering.lock().await;
        self.has_ended.store(true, Relaxed);
        let session = self.session();
        let (id, client_id) = (session.id, session.client_id);
        for operation in [Operation::DestroySession(id), Operation::DestroyClientid(client_id)] {
            match alone(&self.rpc, session.minor_version, operation).await {
                // A server that refuses has forgotten us already, or will when the lease ends.
                Err(error) if error.status().is_none() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
