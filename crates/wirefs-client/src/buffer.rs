//! The owned memory that reads fill and writes send.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use wirefs_sys::buffer::{self as pooled, Pool};

/// Page-aligned bytes that the network reads and fills with no copy, from
/// [`Client::buffer`](crate::Client::buffer).
///
/// A clone shares the bytes. Changing a shared buffer copies it first, so a write that is still
/// uncommitted never sees a later change.
#[derive(Clone)]
pub struct Buffer {
    /// Always as long as its capacity.
    bytes: Arc<pooled::Buffer>,
    len: usize,
    pool: Pool,
}

/// Unused buffers of other sizes are given up before the pool grows past its budget.
pub(crate) fn take(pool: &Pool, len: usize) -> pooled::Buffer {
    pool.take(len).unwrap_or_else(|| pool.take_anyway(len))
}

impl Buffer {
    /// The length of the longest buffer: 1 MiB.
    pub const MAX_LEN: usize = pooled::MAX_PAYLOAD_BYTES;

    /// The longest that [`set_len`](Self::set_len) can make it.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity().min(Self::MAX_LEN)
    }

    /// Sets the length, and changes no byte.
    ///
    /// # Panics
    /// If `len` exceeds the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "a buffer's length cannot exceed its capacity");
        self.len = len;
    }

    pub(crate) fn new(mut bytes: pooled::Buffer, pool: Pool) -> Self {
        let len = bytes.len();
        bytes.set_len(bytes.capacity());
        Self { bytes: Arc::new(bytes), len, pool }
    }

    pub(crate) fn shared(&self) -> &Arc<pooled::Buffer> {
        &self.bytes
    }

    /// Memory of this length that nothing else can see, to be overwritten.
    pub(crate) fn into_sink(self) -> (pooled::Buffer, Pool) {
        let capacity = self.capacity();
        let mut sink = Arc::into_inner(self.bytes).unwrap_or_else(|| take(&self.pool, capacity));
        sink.set_len(self.len);
        (sink, self.pool)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        if Arc::get_mut(&mut self.bytes).is_none() {
            let mut copy = take(&self.pool, self.bytes.len());
            copy.copy_from_slice(&self.bytes);
            self.bytes = Arc::new(copy);
        }
        &mut Arc::get_mut(&mut self.bytes).expect("it was just made unique")[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_never_reaches_a_clone() {
        let pool = Pool::new(pooled::Budget::new(0));
        let mut buffer = Buffer::new(take(&pool, 3), pool);
        buffer.copy_from_slice(b"old");
        let clone = buffer.clone();
        assert_eq!(clone.as_ptr(), buffer.as_ptr());
        buffer[0] = b'a';
        clone.clone().into_sink().0.fill(0);
        assert_eq!((&*clone, &*buffer), (&b"old"[..], &b"ald"[..]));
    }
}
