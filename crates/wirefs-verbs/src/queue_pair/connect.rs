//! Making a queue pair and connecting it.
//!
//! The side that accepts issues RDMA Reads, and the side that connects answers them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{mem, ptr};

use super::{QueuePair, Sizes};
use crate::ffi::{self, Handle, check};
use crate::mailbox::Mailbox;
use crate::send_queue::SendQueue;
use crate::shared_receives::{SHARED_SERIAL, SharedReceives};
use crate::{CompletionQueue, Domain, Endpoint, Error, Offer, Result};

/// Sends up to this long travel in the work request itself. No call reports a device's limit,
/// so the sizes are tried in turn: Broadcom takes 96, and soft-iWARP 80.
const INLINE_BYTES: [u32; 5] = [220, 96, 80, 48, 0];

/// Times that a packet is sent again before the peer counts as dead. To soft-RoCE, 7 means for ever.
const RETRIES: u8 = 6;

/// A Send that finds a shared queue empty comes again after 0.64 ms, not the usual 655
/// (ibv_modify_qp(3)).
const RNR_TIMER: u8 = 12;
const RNR_RETRIES_FOR_EVER: u8 = 7;

impl QueuePair {
    /// Gives a queue pair to a request, or to an endpoint whose route is resolved, and posts its
    /// receives. `domain` and `completions` must be of the endpoint's device.
    pub fn new(
        endpoint: Endpoint,
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        sizes: Sizes,
    ) -> Result<Self> {
        Self::with_receives(endpoint, domain, completions, sizes, None)
    }

    /// The same for a request, with the domain's shared receive queue if the device can have one.
    pub fn sharing_receives(
        endpoint: Endpoint,
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        sizes: Sizes,
    ) -> Result<Self> {
        let shared = SharedReceives::of(domain, sizes.receive_bytes);
        Self::with_receives(endpoint, domain, completions, sizes, shared)
    }

    fn with_receives(
        endpoint: Endpoint,
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        sizes: Sizes,
        shared: Option<Arc<SharedReceives>>,
    ) -> Result<Self> {
        static SERIALS: AtomicU32 = AtomicU32::new(0);
        let mailbox = Mailbox::new(domain, sizes, shared.is_some())?;
        let create = |inline_bytes| {
            create(&endpoint, domain, completions, &sizes, shared.as_deref(), inline_bytes)
        };
        let (handle, inline_bytes) = INLINE_BYTES[1..]
            .iter()
            .fold(create(INLINE_BYTES[0]), |made, &bytes| made.or_else(|_| create(bytes)))?;
        let mut pair = Self {
            handle: Some(handle),
            endpoint,
            // Never 0, which marks a completion that has been used.
            serial: SERIALS.fetch_add(1, Relaxed) % (SHARED_SERIAL - 1) + 1,
            // SAFETY: the queue pair has just been made.
            number: unsafe { (*handle.get()).qp_num },
            shared,
            sizes,
            inline_bytes,
            mailbox,
            queue: SendQueue::new(sizes.send_queue),
            unsignalled_sends: 0,
            loans: Vec::new(),
            free_loans: Vec::new(),
            spare_windows: Vec::new(),
            domain: domain.clone(),
            _completions: completions.clone(),
        };
        pair.flush()?;
        Ok(pair)
    }

    /// Starts to connect. An event says how it went. On iWARP this side must send first.
    pub fn connect(&mut self, private_data: &[u8]) -> Result<()> {
        let mut terms = terms(private_data);
        terms.responder_resources = self.domain.device().limits().reads_answered;
        // SAFETY: the identifier is alive, and the call copies the private data.
        check(
            unsafe { (self.endpoint.api().rdma_connect)(self.endpoint.id(), &mut terms) },
            "connect",
        )
    }

    /// Accepts the request that came with `offer`. An event says how it went.
    ///
    /// On RoCE, what we send has `traffic_class` if one is given, and else the peer's.
    pub fn accept(
        &mut self,
        offer: &Offer,
        private_data: &[u8],
        traffic_class: Option<u8>,
    ) -> Result<()> {
        self.send_acceptance(offer, private_data, traffic_class)?;
        if self.shares_receives() {
            let mut settings = ffi::ibv_qp_attr { min_rnr_timer: RNR_TIMER, ..Default::default() };
            let modify = self.endpoint.api().ibv_modify_qp;
            // SAFETY: the queue pair is alive, and the structure is whole. A refusal only costs time.
            unsafe { modify(self.handle()?, &mut settings, ffi::IBV_QP_MIN_RNR_TIMER) };
        }
        Ok(())
    }

    fn send_acceptance(
        &mut self,
        offer: &Offer,
        private_data: &[u8],
        traffic_class: Option<u8>,
    ) -> Result<()> {
        let (api, id, _) = (self.endpoint.api(), self.endpoint.id(), self.handle()?);
        let limits = self.domain.device().limits();
        let mut terms = terms(private_data);
        if self.shares_receives() {
            (terms.srq, terms.rnr_retry_count) = (1, RNR_RETRIES_FOR_EVER);
        }
        terms.initiator_depth = offer.reads_issued.min(limits.reads_issued);
        if terms.initiator_depth == 0 {
            return Err(Error::Failed("the peer allows no RDMA Reads"));
        }
        self.queue.set_read_depth(terms.initiator_depth.into());
        let Some(class) = traffic_class.filter(|_| !limits.is_iwarp) else {
            // SAFETY: the identifier is alive, and the call copies the private data.
            return check(unsafe { (api.rdma_accept)(id, &mut terms) }, "accept");
        };
        // librdmacm would copy the class from the request. So we ready the queue pair ourselves,
        // and hide it during the call, which then treats it as its caller's (rdma_accept(3)).
        self.enter_state(ffi::IBV_QPS_RTR, class, terms.initiator_depth)?;
        self.enter_state(ffi::IBV_QPS_RTS, class, terms.initiator_depth)?;
        // SAFETY: as above, and the field is public and put back at once.
        let status = unsafe {
            let pair = mem::replace(&mut (*id).qp, ptr::null_mut());
            terms.qp_num = (*pair).qp_num;
            let status = (api.rdma_accept)(id, &mut terms);
            (*id).qp = pair;
            status
        };
        check(status, "accept")
    }

    /// Tells the connection manager that a message came before its own confirmation, which may
    /// have been lost (rdma_notify(3)).
    pub fn confirm_established(&mut self) {
        // SAFETY: the identifier is alive. The call fails harmlessly if the confirmation has come.
        unsafe { (self.endpoint.api().rdma_notify)(self.endpoint.id(), ffi::IBV_EVENT_COMM_EST) };
    }

    /// The traffic class of what we send, as the device reports it.
    pub fn traffic_class(&self) -> Result<u8> {
        let query = self.endpoint.api().ibv_query_qp;
        let (mut now, mut first) = Default::default();
        // SAFETY: the queue pair is alive, and both structures are whole.
        check(unsafe { query(self.handle()?, &mut now, ffi::IBV_QP_AV, &mut first) }, "query")?;
        Ok(now.traffic_class)
    }

    fn enter_state(&mut self, qp_state: u32, traffic_class: u8, reads_issued: u8) -> Result<()> {
        let (api, action) = (self.endpoint.api(), "set the traffic class");
        let (mut settings, mut mask) = (ffi::ibv_qp_attr { qp_state, ..Default::default() }, 0);
        // SAFETY: the identifier is alive, and the structure is whole.
        let status =
            unsafe { (api.rdma_init_qp_attr)(self.endpoint.id(), &mut settings, &mut mask) };
        check(status, action)?;
        if settings.is_global != 0 {
            settings.traffic_class = traffic_class;
        }
        (settings.max_rd_atomic, settings.max_dest_rd_atomic) = (reads_issued, 0);
        // SAFETY: the queue pair is alive, and the structure is whole.
        check(unsafe { (api.ibv_modify_qp)(self.handle()?, &mut settings, mask) }, action)
    }
}

fn create(
    endpoint: &Endpoint,
    domain: &Domain,
    completions: &CompletionQueue,
    sizes: &Sizes,
    shared: Option<&SharedReceives>,
    max_inline_data: u32,
) -> Result<(Handle<ffi::ibv_qp>, u32)> {
    let action = "make a queue pair";
    let mut settings = ffi::ibv_qp_init_attr {
        send_cq: completions.handle(),
        recv_cq: completions.handle(),
        srq: shared.map_or(ptr::null_mut(), |shared| shared.handle.get()),
        cap: ffi::ibv_qp_cap {
            max_send_wr: sizes.send_queue as u32,
            max_recv_wr: if shared.is_some() { 0 } else { sizes.receives as u32 },
            max_send_sge: 1,
            max_recv_sge: shared.is_none().into(),
            max_inline_data,
        },
        qp_type: ffi::IBV_QPT_RC,
        ..Default::default()
    };
    // SAFETY: the queue pair that we go on to make keeps all three objects alive.
    let pair = unsafe {
        check(
            (endpoint.api().rdma_create_qp)(endpoint.id(), domain.handle(), &mut settings),
            action,
        )?;
        (*endpoint.id()).qp
    };
    Ok((Handle::new(pair, action)?, max_inline_data.min(settings.cap.max_inline_data)))
}

/// The peer is told not to retry a Send that finds no receive, as iWARP never does. Credits see
/// to it that there is one, and a retry would turn a miscount into a silent stall.
fn terms(private_data: &[u8]) -> ffi::rdma_conn_param {
    ffi::rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len().try_into().unwrap_or(u8::MAX),
        retry_count: RETRIES,
        rnr_retry_count: 0,
        ..Default::default()
    }
}
