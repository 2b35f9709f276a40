//! Open files: their stateids, and getting new ones when the server has lost them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use futures_util::{StreamExt, stream};
use wirefs_proto::nfs4::{
    Attributes, Bitmap, Claim, CloseArgs, CreateHow, Op, OpenArgs, OpenResult, Operation,
    StateOwner, Stateid, Status, attr, share,
};

use super::Nfs4;
use super::attributes::settable;
use super::compound::Results;
use super::session::Session;
use crate::protocol::{Handle, Opened, Place};
use crate::rpc::{Backoff, Call, random};
use crate::{Changes, OpenOptions, Result};

/// How many files are reclaimed or closed at once.
const BATCH: usize = 32;

/// Each opening has an owner of its own, so that closing one never affects another.
pub(crate) struct OpenState {
    owner: [u8; 8],
    handle: Handle,
    access: u32,
    /// Kept with sequence id 0, which means the current one (RFC 8881 §8.2.2).
    stateid: ArcSwap<Stateid>,
}

fn open<'a>(
    owner: &'a [u8; 8],
    access: u32,
    claim: Claim<'a>,
    create: Option<CreateHow<'a>>,
) -> Operation<'a> {
    // The session names the client (RFC 8881 §18.16.3).
    let owner = StateOwner { client_id: 0, name: owner };
    let access = access | share::WANT_NO_DELEGATION;
    Operation::Open(OpenArgs { seqid: 0, access, deny: share::NONE, owner, create, claim })
}

impl OpenState {
    fn stateid(&self) -> Stateid {
        **self.stateid.load()
    }

    fn reopen<'a>(&'a self, claim: Claim<'a>) -> [Operation<'a>; 2] {
        [Operation::PutFh(&self.handle), open(&self.owner, self.access, claim, None)]
    }

    fn update(&self, results: &Results) -> Result<()> {
        let opened: OpenResult = results.get(Op::Open)?;
        self.stateid.store(Arc::new(Stateid { seqid: 0, ..opened.stateid }));
        Ok(())
    }
}

impl Opened {
    pub(super) fn stateid(&self) -> Stateid {
        self.state.as_ref().map_or(Stateid::ANONYMOUS, |it| it.stateid())
    }
}

fn access(options: OpenOptions) -> u32 {
    if options.writes() { share::BOTH } else { share::READ }
}

fn is_lost_state(status: Status) -> bool {
    use Status::{AdminRevoked, BadStateid, Expired, OldStateid, StaleStateid};
    matches!(status, BadStateid | StaleStateid | OldStateid | Expired | AdminRevoked)
}

impl Nfs4 {
    pub async fn open(
        self: &Arc<Self>,
        place: Place<'_>,
        options: OpenOptions,
    ) -> Result<(Opened, u64)> {
        let owner = self.next_owner.fetch_add(1, Relaxed).to_be_bytes();
        let access = access(options);
        let mut storage = Vec::new();
        let attributes = settable(&mut storage, Changes::new().mode(options.mode));
        let create = match options.create_new {
            true => Some(CreateHow::ExclusiveWithAttributes {
                verifier: random().to_be_bytes(),
                attributes,
            }),
            false => options.create.then_some(CreateHow::Unchecked { attributes }),
        };
        let operations = [
            Operation::PutFh(place.dir),
            open(&owner, access, Claim::Name { name: place.name }, create),
            Operation::GetFh,
            Operation::Getattr(const { Bitmap::of(&[attr::SIZE]) }),
        ];
        let results = self.run(&operations).await?;
        let mut reader = results.reader();
        let OpenResult { stateid, .. } = reader.next(Op::Open)?;
        let handle: Handle = reader.next::<&[u8]>(Op::GetFh)?.into();
        let Attributes { size, .. } = reader.next(Op::Getattr)?;
        Ok((self.remember(owner, handle, access, stateid), size.unwrap_or(u64::MAX)))
    }

    pub async fn open_handle(
        self: &Arc<Self>,
        handle: &Handle,
        options: OpenOptions,
    ) -> Result<Opened> {
        let (owner, access) =
            (self.next_owner.fetch_add(1, Relaxed).to_be_bytes(), access(options));
        let operations = [Operation::PutFh(handle), open(&owner, access, Claim::Handle, None)];
        let OpenResult { stateid, .. } = self.run(&operations).await?.get(Op::Open)?;
        Ok(self.remember(owner, handle.clone(), access, stateid))
    }

    fn remember(&self, owner: [u8; 8], handle: Handle, access: u32, stateid: Stateid) -> Opened {
        let stateid = ArcSwap::from_pointee(Stateid { seqid: 0, ..stateid });
        let state = Arc::new(OpenState { owner, handle: handle.clone(), access, stateid });
        self.opens.lock().insert(owner, state.clone());
        Opened { handle, state: Some(state) }
    }

    /// Runs the operation that `with` makes of the file's stateid, and reopens the file by its
    /// handle if the server no longer knows that. No lock can be lost, since we take none.
    pub(super) async fn run_on<'a>(
        self: &Arc<Self>,
        file: &'a Opened,
        call: &mut Call,
        with: impl Fn(Stateid) -> Operation<'a>,
    ) -> Result<Results> {
        let mut backoff = Backoff::default();
        loop {
            let stateid = file.stateid();
            let operations = [Operation::PutFh(&file.handle), with(stateid)];
            let error = match self.run_with(&operations, call).await {
                Ok(results) => return Ok(results),
                Err(error) => error,
            };
            let is_lost = error.status().is_some_and(is_lost_state) && !backoff.is_spent();
            let Some(state) = file.state.as_ref().filter(|_| is_lost) else { return Err(error) };
            backoff.pause().await;
            Box::pin(self.replace(state, stateid)).await?;
        }
    }

    async fn replace(self: &Arc<Self>, state: &OpenState, lost: Stateid) -> Result<()> {
        if state.stateid() != lost {
            return Ok(());
        }
        // A server remembers revoked state until it is told to let go (RFC 8881 §8.5).
        let _ = self.run(&[Operation::FreeStateid(lost)]).await;
        state.update(&self.run(&state.reopen(Claim::Handle)).await?)
    }

    fn open_states(&self) -> impl futures_util::Stream<Item = Arc<OpenState>> + use<> {
        stream::iter(self.opens.lock().values().cloned().collect::<Vec<_>>())
    }

    /// A file that the server will not give back is reopened when it is next used.
    pub(super) async fn reclaim_opens(&self, session: &Session) {
        let reclaim = |state: Arc<OpenState>| async move {
            let operations = state.reopen(Claim::Previous { delegation_type: 0 });
            let results = session.run(&self.rpc, &operations, &mut Call::new()).await;
            if let Err(error) = results.and_then(|results| state.update(&results)) {
                tracing::debug!("could not reclaim an open file: {error}");
            }
        };
        self.open_states().for_each_concurrent(BATCH, reclaim).await;
    }

    pub async fn close(self: &Arc<Self>, state: &OpenState) -> Result<()> {
        let mut stateid = state.stateid();
        let outcome = loop {
            let close = Operation::Close(CloseArgs { seqid: 0, stateid });
            let outcome = self.run(&[Operation::PutFh(&state.handle), close]).await;
            // The call may have set off a recovery, which reclaimed the file.
            let current = state.stateid();
            if outcome.is_ok() || std::mem::replace(&mut stateid, current) == current {
                break outcome;
            }
        };
        self.opens.lock().remove(&state.owner);
        let is_gone = |status| is_lost_state(status) || status == Status::Stale;
        match outcome {
            Err(error) if !error.status().is_some_and(is_gone) => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) async fn close_all(self: &Arc<Self>) {
        let close = |state: Arc<OpenState>| async move { drop(self.close(&state).await) };
        self.open_states().for_each_concurrent(BATCH, close).await;
    }
}
