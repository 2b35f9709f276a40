//! How large a connection's queues are, from the device's limits.

use std::io;

use wirefs_proto::rdma::InlineSizes;
use wirefs_sys::buffer::MAX_BUFFER_BYTES;
use wirefs_verbs::{Limits, Sizes, memlock};

/// Lets 8 KiB of data travel with its headers, which is cheaper than a chunk. Linux agrees to 4.
pub(super) const INLINE: InlineSizes = InlineSizes { send_bytes: 9 << 10, receive_bytes: 9 << 10 };

/// Callbacks in flight on a connection. Each has a receive of its own for its reply.
pub(super) const CALLBACK_CREDITS: usize = 2;
/// What our client grants its server.
pub(super) const CLIENT_CALLBACK_CREDITS: usize = 1;
const MOST_CREDITS: usize = 64;
/// Drivers pin their queues, so a low memlock limit makes these shorter.
const MOST_CREDITS_WHEN_LIMITED: usize = 16;
const LOW_MEMLOCK_BYTES: usize = 64 << 20;
pub(super) const LEAST_CREDITS: usize = 2;
/// A reply to a 1 MiB READ takes ten entries, and most others one or two.
const SEND_QUEUE_PER_CREDIT: usize = 4;

/// For a connection that keeps `callbacks` receives besides those of its credits.
pub(super) fn sizes(limits: &Limits, inline: InlineSizes, callbacks: usize) -> io::Result<Sizes> {
    let deepest = limits.queue_depth.min(limits.completions / 2);
    let least_receives = LEAST_CREDITS + callbacks;
    if limits.transfer_bytes < MAX_BUFFER_BYTES || deepest < least_receives {
        let reason = format!("the RDMA device's limits are too small for NFS: {limits:?}");
        return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
    }
    let is_limited = memlock::limit_bytes().is_some_and(|bytes| bytes < LOW_MEMLOCK_BYTES);
    let credits = if is_limited { MOST_CREDITS_WHEN_LIMITED } else { MOST_CREDITS };
    let InlineSizes { send_bytes, receive_bytes } = inline;
    let (receives, sends) = ((credits + callbacks).min(deepest), credits / 2);
    let send_queue = (credits * SEND_QUEUE_PER_CREDIT).min(deepest);
    Ok(Sizes { least_receives, receives, receive_bytes, sends, send_bytes, send_queue })
}

/// Fails if the memlock limit is too low for RDMA to work at all.
pub(super) fn check_memlock() -> io::Result<()> {
    let Some(bytes) = memlock::limit_bytes().filter(|&bytes| bytes < memlock::MINIMUM_BYTES) else {
        return Ok(());
    };
    let reason = format!(
        "the memlock limit is {} KiB, and RDMA needs {} MiB; {}",
        bytes >> 10,
        memlock::MINIMUM_BYTES >> 20,
        memlock::REMEDY
    );
    Err(io::Error::new(io::ErrorKind::Unsupported, reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(queue_depth: usize, completions: usize) -> Limits {
        let (reads_issued, reads_answered, transfer_bytes) = (16, 16, 1 << 30);
        Limits {
            queue_depth,
            completions,
            reads_issued,
            reads_answered,
            transfer_bytes,
            shared_receives: 0,
            is_iwarp: false,
        }
    }

    #[test]
    fn queues_stay_within_a_small_device() {
        for (depth, completions) in [(4, 8), (4, 1000), (1000, 9), (17, 33)] {
            let sizes = sizes(&device(depth, completions), INLINE, CALLBACK_CREDITS).unwrap();
            assert!(sizes.receives.min(sizes.sends).min(sizes.send_queue) >= 1);
            assert!(sizes.receives.max(sizes.send_queue) <= depth);
            assert!(sizes.completions() <= completions);
        }
    }

    #[test]
    fn a_device_that_cannot_move_a_whole_call_is_refused() {
        let limits = Limits { transfer_bytes: 1 << 16, ..device(64, 64) };
        assert!(sizes(&limits, INLINE, 0).is_err());
    }
}
