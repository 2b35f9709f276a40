//! Recognises sequential streams in a file's requests, although they arrive out of order.
//!
//! A client spreads one stream over many connections and workers, which the kernel's own
//! read-ahead takes for random access. Here a stream is a range that requests fill densely.

use std::ops::Range;

/// How many streams in one file are followed at once.
pub(crate) const MAX_STREAMS: usize = 32;
/// How many requests a stream's next may lie from its furthest: a Linux client's slots.
const REORDERED_REQUESTS: u64 = 64;
/// Fewer requests than this make no stream.
const MIN_REQUESTS: u64 = 3;
/// How far reading runs ahead of a stream. It grows from the least as the stream goes on.
const MIN_AHEAD_BYTES: u64 = 1 << 20;
const MAX_AHEAD_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug, Default)]
pub(crate) struct Stream {
    /// From the lowest request to the furthest.
    pub(crate) span: Range<u64>,
    seen_bytes: u64,
    is_sequential: bool,
    /// What is wanted ahead of the stream and has not been asked of the disk yet.
    pub(crate) pending: Range<u64>,
    last_request: u64,
}

impl Stream {
    /// Extends what is wanted ahead. Returns where to be told of the stream's progress again.
    pub(crate) fn look_ahead(&mut self, file_size: u64) -> u64 {
        let ahead = (self.span.end - self.span.start).clamp(MIN_AHEAD_BYTES, MAX_AHEAD_BYTES);
        self.pending.end = self.pending.end.max(file_size.min(self.span.end + ahead));
        self.span.end + ahead / 4
    }

    fn distance(&self, request: &Range<u64>) -> Option<u64> {
        let reordered = (request.end - request.start) * REORDERED_REQUESTS;
        // Requests that found their data in memory were not seen, so the stream may have come as
        // far as what was read for it.
        let furthest = self.span.end.max(self.pending.end).saturating_add(reordered);
        let near = self.span.end.saturating_sub(reordered)..=furthest;
        (self.seen_bytes > 0 && near.contains(&request.start))
            .then(|| request.start.abs_diff(self.span.end))
    }
}

#[derive(Default)]
pub(crate) struct Pattern {
    pub(crate) streams: [Stream; MAX_STREAMS],
    requests: u64,
}

impl Pattern {
    /// The index of the sequential stream that a request belongs to, if any.
    pub(crate) fn observe(&mut self, request: Range<u64>) -> Option<usize> {
        self.requests += 1;
        let nearness = |index: usize| Some((self.streams[index].distance(&request)?, index));
        let index = match (0..MAX_STREAMS).filter_map(nearness).min() {
            Some((_, index)) => index,
            None => {
                let index =
                    (0..MAX_STREAMS).min_by_key(|index| self.streams[*index].last_request)?;
                self.streams[index] = Stream { span: request.clone(), ..Stream::default() };
                index
            }
        };
        let (stream, length) = (&mut self.streams[index], request.end - request.start);
        let jump = request.start.saturating_sub(stream.span.end.max(stream.pending.end));
        stream.last_request = self.requests;
        stream.span = stream.span.start.min(request.start)..stream.span.end.max(request.end);
        stream.seen_bytes += length;
        let span_bytes = stream.span.end - stream.span.start;
        if stream.is_sequential {
            // Requests overtake each other by no more than has been in flight. A stride does.
            if jump > span_bytes.min(MAX_AHEAD_BYTES) / 2 {
                return None;
            }
        } else if stream.seen_bytes.min(span_bytes)
            >= (MIN_REQUESTS * length).max(span_bytes / 4 * 3)
        {
            stream.is_sequential = true;
            stream.pending = stream.span.start..stream.span.start;
        }
        stream.is_sequential.then_some(index)
    }

    pub(crate) fn sequential_count(&self) -> usize {
        self.streams.iter().filter(|stream| stream.is_sequential).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The share of requests, in percent, that count as part of a stream.
    fn recognised(length: u64, offsets: impl Iterator<Item = u64>) -> usize {
        let (mut pattern, mut all, mut sequential) = (Pattern::default(), 0, 0);
        for offset in offsets {
            all += 1;
            if let Some(index) = pattern.observe(offset..offset + length) {
                pattern.streams[index].look_ahead(u64::MAX);
                sequential += 1;
            }
        }
        sequential * 100 / all
    }

    /// Each run of 32 in another order.
    fn shuffled(number: u64) -> u64 {
        number / 32 * 32 + number * 13 % 32
    }

    #[test]
    fn streams_are_recognised_in_order_shuffled_and_interleaved() {
        for length in [4096, MIB] {
            assert!(recognised(length, (0..2000).map(|n| n * length)) >= 99);
            assert!(recognised(length, (0..2000).map(|n| shuffled(n) * length)) >= 98);
            let eight = (0..16_000).map(|n| ((n % 8) << 40) + shuffled(n / 8) * length);
            assert!(recognised(length, eight) >= 98);
        }
    }

    #[test]
    fn random_strided_and_repeated_requests_are_no_stream() {
        let scattered =
            |n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_pow(3) >> 44;
        assert_eq!(recognised(4096, (0..20_000).map(|n| scattered(n) * 4096)), 0);
        assert_eq!(recognised(MIB, (0..20_000).map(|n| scattered(n) * MIB)), 0);
        assert_eq!(recognised(4096, (0..2000).map(|n| n * 16_384)), 0);
        assert_eq!(recognised(4096, (0..2000).map(|_| 8192)), 0);
    }
}
