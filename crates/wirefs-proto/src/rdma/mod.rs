//! RPC-over-RDMA version 1: the transport header (RFC 8166) and private data (RFC 8797).

mod chunks;
mod header;
mod private_data;
#[cfg(test)]
mod tests;

pub use chunks::{Chunk, Lists, MAX_SEGMENTS, Segment};
pub use header::{Body, Header, Refusal, Unusable, encode_header, encode_refusal};
pub use private_data::{InlineSizes, allows_invalidation};
