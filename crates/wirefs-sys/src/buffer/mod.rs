//! Page-aligned buffers, cut from slabs that are mapped and registered once.

mod budget;
mod pool;
mod slab;

pub use budget::Budget;
pub use pool::{Buffer, Pool};
pub use slab::Slab;

/// The alignment of every buffer. A copy to or from a misaligned payload is several times slower.
pub const PAGE_BYTES: usize = 4096;

/// The most data in one READ or WRITE.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// The largest buffer: a payload, with a page for what precedes it and one for what follows.
pub const MAX_BUFFER_BYTES: usize = MAX_PAYLOAD_BYTES + 2 * PAGE_BYTES;
