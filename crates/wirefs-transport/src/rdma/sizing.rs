//! How many credits a connection gets, from the device's limits and the memory that is left.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use wirefs_proto::rdma::InlineSizes;
use wirefs_sys::buffer::MAX_BUFFER_BYTES;
use wirefs_verbs::{Limits, Sizes, memlock};

/// Lets 8 KiB of data travel with its headers, which is cheaper than a chunk. Linux agrees to 4.
pub(super) const INLINE: InlineSizes = InlineSizes { send_bytes: 9 << 10, receive_bytes: 9 << 10 };

/// Callbacks in flight on a connection. Each has a receive of its own for its reply.
pub(super) const CALLBACK_CREDITS: usize = 2;
const MOST_CREDITS: usize = 64;
const LEAST_CREDITS: usize = 2;
/// The n-th connection gets about 1/n of this for messages, so their sum grows only as log n.
const MAILBOX_SCALE_BYTES: usize = 32 << 20;
/// A reply to a 1 MiB READ takes ten entries, and most others one or two.
const SEND_QUEUE_PER_CREDIT: usize = 4;
const LEAST_SEND_QUEUE: usize = 16;

static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// A connection's place among all those of this process.
pub(super) struct Share {
    pub sizes: Sizes,
}

impl Share {
    pub fn new(limits: &Limits, inline: InlineSizes) -> io::Result<Self> {
        if limits.transfer_bytes < MAX_BUFFER_BYTES
            || limits.queue_depth.min(limits.completions / 2) <= CALLBACK_CREDITS
        {
            let reason = format!("the RDMA device's limits are too small for NFS: {limits:?}");
            return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
        }
        let others = CONNECTIONS.fetch_add(1, Relaxed);
        Ok(Self { sizes: sizes(limits, inline, memlock::mailbox_share_bytes(), others) })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        CONNECTIONS.fetch_sub(1, Relaxed);
    }
}

fn sizes(limits: &Limits, inline: InlineSizes, memlock_bytes: usize, others: usize) -> Sizes {
    let InlineSizes { send_bytes, receive_bytes } = inline;
    let mailbox_bytes = MAILBOX_SCALE_BYTES.min(memlock_bytes / 8) / (others + 2);
    let deepest = limits.queue_depth.min(limits.completions / 2);
    let credits = mailbox_bytes / (receive_bytes + send_bytes / 2);
    let receives = (credits.clamp(LEAST_CREDITS, MOST_CREDITS) + CALLBACK_CREDITS).min(deepest);
    let send_queue = (receives * SEND_QUEUE_PER_CREDIT).max(LEAST_SEND_QUEUE).min(deepest);
    Sizes { receives, receive_bytes, sends: receives.div_ceil(2), send_bytes, send_queue }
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

    const LINUX: InlineSizes = InlineSizes { send_bytes: 4096, receive_bytes: 4096 };

    fn device(queue_depth: usize, completions: usize) -> Limits {
        let (reads_issued, reads_answered, transfer_bytes) = (16, 16, 1 << 30);
        Limits {
            queue_depth,
            completions,
            reads_issued,
            reads_answered,
            transfer_bytes,
            is_iwarp: false,
        }
    }

    fn total_bytes(connections: usize, memlock_bytes: usize) -> usize {
        let each = |others| sizes(&device(1 << 15, 1 << 22), LINUX, memlock_bytes, others);
        (0..connections).map(|others| each(others).mailbox_bytes()).sum()
    }

    #[test]
    fn the_first_mounts_get_every_credit_and_thousands_fit_in_bounded_memory() {
        assert_eq!(sizes(&device(1 << 15, 1 << 22), LINUX, usize::MAX, 63).receives, 66);
        assert!(total_bytes(8000, usize::MAX) < 384 << 20);
        // The usual limit of 8 MiB leaves mailboxes 3.9.
        assert!(total_bytes(100, 4000 << 10) < 4000 << 10);
    }

    #[test]
    fn queues_stay_within_a_small_device() {
        for (depth, completions) in [(2, 2), (2, 1000), (1000, 7), (17, 33)] {
            let sizes = sizes(&device(depth, completions), INLINE, usize::MAX, 0);
            assert!(sizes.receives.min(sizes.sends).min(sizes.send_queue) >= 1);
            assert!(sizes.receives.max(sizes.send_queue) <= depth);
            assert!(sizes.completions() <= completions);
        }
    }

    #[test]
    fn a_device_that_cannot_move_a_whole_call_is_refused() {
        let limits = Limits { transfer_bytes: 1 << 16, ..device(64, 64) };
        assert!(Share::new(&limits, INLINE).is_err());
    }
}
