//! A client ID and its session: making, renewing, replacing and ending them (RFC 8881 §2.10, §8).

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use wirefs_proto::nfs4::{
    self, Binding, CallbackSecurity, Channel, CreateSessionArgs, CreateSessionResult, Direction,
    ExchangeIdArgs, ExchangeIdResult, Op, Operation, ProtectionAsked, SessionId, Status, Verifier,
    exchange_flags,
};
use wirefs_transport::MAX_MESSAGE_BYTES;
use wirefs_transport::client::Connection;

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
/// The first number of the range for transient programs (RFC 5531 §8.3).
pub(super) const CALLBACK_PROGRAM: u32 = 0x4000_0000;

const FORE_CHANNEL: Channel = Channel {
    header_padding: 0,
    max_request_bytes: MAX_MESSAGE_BYTES as u32,
    max_response_bytes: MAX_MESSAGE_BYTES as u32,
    max_cached_response_bytes: CACHED_REPLY_BYTES as u32,
    max_operations: MAX_OPERATIONS,
    max_requests: MAX_SLOTS,
    rdma_read_depth: None,
};
pub(super) const BACK_CHANNEL: Channel = Channel {
    max_request_bytes: 4096,
    max_response_bytes: 4096,
    max_cached_response_bytes: 512,
    max_operations: 2,
    max_requests: 1,
    ..FORE_CHANNEL
};

pub(super) struct Session {
    pub id: SessionId,
    pub introduction: Introduction,
    pub slots: Slots,
    fore: Channel,
}

/// What the two ends said of themselves in EXCHANGE_ID.
pub(super) struct Introduction {
    pub minor_version: u32,
    pub verifier: Verifier,
    pub client_id: u64,
    pub sequence_id: u32,
    pub flags: u32,
    pub major_id: Vec<u8>,
    pub minor_id: u64,
}

impl Introduction {
    /// `role` is the part in pNFS that is asked of the server.
    pub async fn make(
        rpc: &Rpc,
        minor_version: u32,
        owner: &[u8],
        verifier: Verifier,
        role: u32,
    ) -> Result<Self> {
        let results = alone(rpc, minor_version, exchange_id(owner, verifier, role)).await?;
        let ExchangeIdResult {
            client_id,
            sequence_id,
            flags,
            server_major_id,
            server_minor_id: minor_id,
            ..
        } = results.get(Op::ExchangeId)?;
        let major_id = server_major_id.to_vec();
        Ok(Self { minor_version, verifier, client_id, sequence_id, flags, major_id, minor_id })
    }

    pub fn is_metadata_server(&self) -> bool {
        self.flags & exchange_flags::USE_PNFS_MDS != 0
    }

    pub fn is_confirmed(&self) -> bool {
        self.flags & exchange_flags::CONFIRMED != 0
    }
}

fn exchange_id(owner: &[u8], verifier: Verifier, flags: u32) -> Operation<'_> {
    let (protection, implementation) = (ProtectionAsked::None, None);
    Operation::ExchangeId(ExchangeIdArgs { verifier, owner, flags, protection, implementation })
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
        Self::open(rpc, Introduction::make(rpc, minor_version, owner, verifier, 0).await?).await
    }

    pub async fn open(rpc: &Rpc, introduction: Introduction) -> Result<Self> {
        let Introduction { client_id, sequence_id, minor_version, .. } = introduction;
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
        Ok(Self { id, introduction, slots, fore })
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

    /// Lets the server call us on `connection` (RFC 8881 §18.34).
    pub async fn bind_back_channel(&self, rpc: &Rpc, connection: &Connection) -> Result<()> {
        let binding =
            Binding { session: self.id, direction: Direction::BackOrBoth, rdma_mode: false };
        let (minor_version, operations) =
            (self.introduction.minor_version, &[Operation::BindConnToSession(binding)]);
        let compound = Compound { minor_version, sequence: None, operations };
        Results::new(rpc.caller().call_once(connection, COMPOUND, &compound).await?)?
            .check()
            .map(drop)
    }

    /// Whether every address gives the same client ID and server (RFC 8881 §2.10.5).
    pub async fn is_one_server(&self, rpc: &Rpc, owner: &[u8]) -> Result<bool> {
        let Introduction { minor_version, verifier, flags, .. } = self.introduction;
        let role = if self.introduction.is_metadata_server() {
            0
        } else {
            flags & exchange_flags::USE_PNFS_DS
        };
        let compound = Compound {
            minor_version,
            sequence: None,
            operations: &[exchange_id(owner, verifier, role)],
        };
        let mut identities = Vec::new();
        for reply in rpc.call_every_address(COMPOUND, &compound).await? {
            let results = Results::new(reply)?.check()?;
            let server: ExchangeIdResult = results.get(Op::ExchangeId)?;
            let (major, minor) = (server.server_major_id.to_vec(), server.server_minor_id);
            identities.push((server.client_id, major, minor, server.server_scope.to_vec()));
        }
        Ok(identities.iter().all(|identity| *identity == identities[0]))
    }

    /// Ends the session, and its client ID.
    pub async fn destroy(&self, rpc: &Rpc) -> Result<()> {
        let Introduction { minor_version, client_id, .. } = self.introduction;
        for operation in [Operation::DestroySession(self.id), Operation::DestroyClientid(client_id)]
        {
            match alone(rpc, minor_version, operation).await {
                // A server that refuses has forgotten us already, or will when the lease ends.
                Err(error) if error.status().is_none() => return Err(error),
                _ => {}
            }
        }
        Ok(())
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
                let session = Session::create(&nfs.rpc, nfs.minor_version, &nfs.owner).await?;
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

    pub async fn is_one_server(&self) -> Result<bool> {
        self.session().is_one_server(&self.rpc, &self.owner).await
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
        self.session().destroy(&self.rpc).await
    }
}
