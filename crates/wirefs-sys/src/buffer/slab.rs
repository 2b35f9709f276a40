//! One anonymous mapping, and the registrations that must end before it does.

use std::any::Any;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::budget::Budget;
use crate::sync::LocalMutex;

pub(super) const HUGE_PAGE_BYTES: usize = 2 << 20;

type Attachment = (u64, Box<dyn Any + Send>);

pub struct Slab {
    /// It may start before `base`, to leave room for alignment.
    mapping: NonNull<[u8]>,
    base: NonNull<u8>,
    length: usize,
    budget: Arc<Budget>,
    attachments: LocalMutex<Vec<Attachment>>,
}

// SAFETY: the slab owns its mapping and never touches the bytes; each `Buffer` has its own range.
unsafe impl Send for Slab {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slab {}

impl Slab {
    /// Maps `length` bytes, on huge pages if they fill whole ones and the kernel has some.
    pub(super) fn map(length: usize, budget: Arc<Budget>) -> io::Result<Self> {
        let slack = if length.is_multiple_of(HUGE_PAGE_BYTES) { HUGE_PAGE_BYTES } else { 0 };
        let (access, bytes) = (ProtFlags::READ | ProtFlags::WRITE, length + slack);
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) }?;
        let start = NonNull::new(start.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut base = start;
        if slack > 0 {
            // SAFETY: the slack keeps the aligned range inside the mapping, and advice changes
            // no byte. Small pages serve as well if it is refused.
            unsafe {
                base = start.add(start.addr().get().wrapping_neg() % HUGE_PAGE_BYTES);
                let _ = mm::madvise(base.as_ptr().cast(), length, Advice::LinuxHugepage);
            }
        }
        budget.note_mapped(length);
        let mapping = NonNull::slice_from_raw_parts(start, bytes);
        Ok(Self { mapping, base, length, budget, attachments: LocalMutex::default() })
    }

    pub fn bytes(&self) -> usize {
        self.length
    }

    /// The whole mapping, which lasts longer than anything attached to it.
    pub fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base, self.length)
    }

    /// Looks at what is attached under `key`, attaching what `make` returns if nothing is.
    ///
    /// A key must always be used with the same type.
    pub fn with_attachment<T: Any + Send, R, E>(
        &self,
        key: u64,
        make: impl FnOnce() -> Result<T, E>,
        look: impl FnOnce(&T) -> R,
    ) -> Result<R, E> {
        let mut attachments = self.attachments.lock();
        let mut under_key = attachments.iter().filter(|(found, _)| *found == key);
        if let Some(value) = under_key.find_map(|(_, value)| value.downcast_ref()) {
            return Ok(look(value));
        }
        let value = make()?;
        let seen = look(&value);
        attachments.push((key, Box::new(value)));
        Ok(seen)
    }

    /// Drops what is attached under `key`.
    pub fn detach(&self, key: u64) {
        self.attachments.lock().retain(|(found, _)| *found != key);
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.attachments.lock().clear();
        // SAFETY: every buffer holds its slab, so none is left, and no device is registered now.
        // Unmapping a whole mapping fails only at the kernel's map limit, and then merely leaks.
        let _ = unsafe { mm::munmap(self.mapping.as_ptr().cast(), self.mapping.len()) };
        self.budget.note_unmapped(self.length);
    }
}
