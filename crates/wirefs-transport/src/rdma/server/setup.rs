//! Gives a request its queue pair and accepts it. Each step waits for the device's firmware, so
//! they run on the loop's blocking thread.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use wirefs_proto::rdma::{InlineSizes, allows_invalidation};
use wirefs_verbs::{Device, Domain, Endpoint, Offer, QueuePair, Role, memlock};

use super::poller::Subscription;
use crate::rdma::off_the_loop;
use crate::rdma::sizing::{CALLBACK_CREDITS, INLINE, LEAST_CREDITS, sizes};

thread_local! {
    /// One loop's domains, by the client that has them to itself.
    static DOMAINS: RefCell<FxHashMap<Option<IpAddr>, Vec<Weak<Domain>>>> = RefCell::default();
}

pub(super) struct Accepted {
    pub pair: QueuePair,
    pub subscription: Subscription,
    /// The first grant.
    pub credits: usize,
    /// Whether a reply may withdraw its call's key.
    pub invalidates: bool,
}

/// Until then, every connection has receives of its own for all its credits, and keeps them.
pub(super) fn are_receives_scarce() -> bool {
    Role::Server.message_bytes() >= Role::Server.message_bytes_limit() / 8
}

pub(super) async fn accept(
    mut request: Endpoint,
    device: Arc<Device>,
    offer: Offer,
    traffic_class: Option<u8>,
) -> io::Result<Accepted> {
    let inline = INLINE.agree(InlineSizes::decode(&offer.private_data));
    let sizes = sizes(device.limits(), inline, CALLBACK_CREDITS)?;
    let invalidates = device.invalidates() && allows_invalidation(&offer.private_data);
    let mut subscription = Subscription::new(&device, request.token(), sizes.completions()).await?;
    let (queue, channel) = (subscription.queue().clone(), subscription.channel().clone());
    let (mut pair, credits) = off_the_loop(move || {
        request.migrate(&channel)?;
        let domain = domain_for(&device, request.peer_address().ip())?;
        let is_scarce = are_receives_scarce();
        let shares = is_scarce && memlock::limit_bytes().is_none();
        let new = if shares { QueuePair::sharing_receives } else { QueuePair::new };
        domain.reserve(&sizes)?;
        let mut pair = new(request, &domain, &queue, sizes)?;
        let wanted = if is_scarce { LEAST_CREDITS + CALLBACK_CREDITS } else { sizes.receives };
        let credits = pair.set_receives(wanted) - CALLBACK_CREDITS;
        Ok((pair, credits))
    })
    .await?;
    subscription.follow(&pair);
    let private_data = inline.encode_as_server(invalidates);
    let pair =
        off_the_loop(move || pair.accept(&offer, &private_data, traffic_class).map(|()| pair));
    Ok(Accepted { pair: pair.await?, subscription, credits, invalidates })
}

/// With one domain for a loop, each of its slabs is registered once. On iWARP a peer learns keys,
/// which must be of no use to others (RFC 8166 §8.1.1), so there each client host has its own.
fn domain_for(device: &Arc<Device>, client: IpAddr) -> wirefs_verbs::Result<Arc<Domain>> {
    DOMAINS.with_borrow_mut(|all| {
        all.retain(|_, domains| {
            domains.retain(|domain| domain.strong_count() > 0);
            !domains.is_empty()
        });
        let domains = all.entry(device.limits().is_iwarp.then_some(client)).or_default();
        let known = domains.iter().filter_map(Weak::upgrade).find(|it| it.device() == device);
        let new =
            || Domain::new(device, Role::Server).inspect(|it| domains.push(Arc::downgrade(it)));
        known.map_or_else(new, Ok)
    })
}
