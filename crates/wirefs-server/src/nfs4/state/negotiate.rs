//! The sizes that a session is granted (RFC 8881 §18.36.3).

use wirefs_proto::nfs4::{Channel, Status};

use crate::nfs4::limits::*;

/// An RPC header with AUTH_NONE, a COMPOUND header and a SEQUENCE, in each direction.
const SMALLEST_CALL_BYTES: u32 = 40 + 12 + 36;
const SMALLEST_REPLY_BYTES: u32 = 24 + 12 + 44;

/// Linux asks for this many slots, however many connections share them, and takes more if offered.
/// No other client gets more than it asked for: FreeBSD's table has no room for them.
const LINUX_DEFAULT_SLOTS: usize = 64;
const OFFERED_SLOTS: usize = 256;

/// The fore and back channels for a new session, while other sessions have `slots_in_use`.
pub fn negotiate(
    fore: Channel,
    back: Channel,
    slots_in_use: usize,
    is_linux: bool,
) -> Result<(Channel, Channel), Status> {
    let too_small = |channel: &Channel| {
        channel.max_request_bytes < SMALLEST_CALL_BYTES
            || channel.max_response_bytes < SMALLEST_REPLY_BYTES
    };
    if too_small(&fore) || too_small(&back) || fore.max_requests == 0 || fore.max_operations == 0 {
        return Err(Status::TooSmall);
    }
    let at_most = |asked: u32, limit: usize| asked.min(limit as u32);
    let fore = Channel {
        header_padding: 0,
        max_request_bytes: at_most(fore.max_request_bytes, MAX_MESSAGE_BYTES),
        max_response_bytes: at_most(fore.max_response_bytes, MAX_MESSAGE_BYTES),
        max_cached_response_bytes: at_most(fore.max_cached_response_bytes, MAX_CACHED_REPLY_BYTES),
        max_operations: fore.max_operations.min(MAX_OPERATIONS),
        max_requests: slots(fore.max_requests as usize, slots_in_use, is_linux) as u32,
        rdma_read_depth: None,
    };
    Ok((fore, Channel { header_padding: 0, rdma_read_depth: None, ..back }))
}

/// Grants shrink as the budget is spent, so that early sessions leave room for late ones.
fn slots(asked: usize, in_use: usize, is_linux: bool) -> usize {
    let left = SLOT_BUDGET.saturating_sub(in_use);
    let granted = asked.min((left / 128).clamp(ASSURED_SLOTS_PER_SESSION, MAX_SLOTS_PER_SESSION));
    if is_linux && asked == LINUX_DEFAULT_SLOTS {
        granted.max(OFFERED_SLOTS.min(left / 768))
    } else {
        granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_cluster_shares_the_slots() {
        let mut in_use = 0;
        let mut mount = || {
            let granted = slots(LINUX_DEFAULT_SLOTS, in_use, true);
            in_use += granted;
            granted
        };
        let grants: Vec<usize> = (0..10_000).map(|_| mount()).collect();
        assert_eq!((grants[0], grants[200]), (OFFERED_SLOTS, OFFERED_SLOTS));
        assert_eq!((grants[1900], grants[9999]), (64, ASSURED_SLOTS_PER_SESSION));
        assert_eq!((slots(3, 0, true), slots(5000, 0, true)), (3, MAX_SLOTS_PER_SESSION));
    }

    #[test]
    fn only_linux_gets_more_slots_than_it_asked_for() {
        assert_eq!(slots(LINUX_DEFAULT_SLOTS, 0, false), LINUX_DEFAULT_SLOTS);
    }
}
