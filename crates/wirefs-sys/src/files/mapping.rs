//! A shared mapping of a file, written only by the kernel.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use super::checked;

/// The start of a file, mapped for writing. It may reach past the file's end.
///
/// No reference into it ever exists, and the kernel does the copying. So a file that shrinks, or a
/// file system that fills up, gives an error where a plain copy would raise SIGBUS.
#[derive(Debug)]
pub struct FileMapping {
    address: usize,
    length: usize,
    process: libc::pid_t,
}

impl FileMapping {
    /// `file` must be open for reading and writing. It may be closed afterwards.
    pub fn new(file: BorrowedFd<'_>, length: usize) -> Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that nothing else uses.
        let start =
            unsafe { mmap(std::ptr::null_mut(), length, rights, MapFlags::SHARED, file, 0) }?;
        let process = rustix::process::getpid().as_raw_nonzero().get();
        Ok(Self { address: start.expose_provenance(), length, process })
    }

    fn at(&self, offset: usize) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }

    /// Copies into the file's pages without taking its inode lock. On failure, some of `data` may
    /// have been copied.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        if offset > self.length || data.len() > self.length - offset {
            return Err(Errno::INVAL);
        }
        let to = libc::iovec { iov_base: self.at(offset), iov_len: data.len() };
        let from = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
        // SAFETY: `to` lies within the mapping, which nothing borrows, and `from` is only read.
        let copied = unsafe { libc::process_vm_readv(self.process, &to, 1, &from, 1, 0) };
        if checked(copied as i64)? as usize == data.len() { Ok(()) } else { Err(Errno::FAULT) }
    }

    /// Takes the file's pages out of this process's resident set. The file keeps them.
    pub fn release_pages(&self) {
        // SAFETY: on a shared mapping this loses no data, and the range is our own.
        let _ = unsafe { madvise(self.at(0), self.length, Advice::LinuxDontNeed) };
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        // SAFETY: the range is our own, and nothing points into it.
        let _ = unsafe { munmap(self.at(0), self.length) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn data_reaches_the_file_and_a_write_past_its_end_is_an_error() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 16).unwrap();
        let mapping = FileMapping::new(file.as_fd(), 1 << 20).unwrap();
        mapping.write(5000, b"data").unwrap();
        mapping.release_pages();
        let mut stored = [0; 4];
        file.read_exact_at(&mut stored, 5000).unwrap();
        assert_eq!(&stored, b"data");
        assert_eq!(mapping.write(1 << 17, b"data"), Err(Errno::FAULT));
        assert_eq!(mapping.write((1 << 20) - 1, b"data"), Err(Errno::INVAL));
    }
}
