//! Leases, and the signals that tell of their breaking (fcntl(2), `F_SETLEASE`).
//!
//! The signals go to one thread, which blocks them and reads them from a descriptor. So the process
//! needs no handler, and no other thread is interrupted.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};

use super::checked;

// From <asm-generic/fcntl.h>. The `libc` crate lacks them.
const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;

/// The thread that hears when a lease is broken. It is laid out as `struct f_owner_ex`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BreakReceiver {
    kind: libc::c_int,
    thread: libc::pid_t,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseBreak {
    /// The descriptor on which the lease was set.
    Of(RawFd),
    /// The queue of signals was full, so any lease may be meant.
    Unknown,
}

pub struct BreakSignals(OwnedFd);

impl BreakSignals {
    /// Only the calling thread can poll and read the result.
    pub fn for_this_thread() -> Result<(Self, BreakReceiver)> {
        let mut signals = MaybeUninit::<libc::sigset_t>::uninit();
        // SAFETY: `sigemptyset` fills the set before the others use it, and `signalfd` returns a
        // descriptor that nothing else owns.
        let file = unsafe {
            libc::sigemptyset(signals.as_mut_ptr());
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGRTMIN());
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGIO);
            if libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut()) != 0 {
                return Err(Errno::INVAL);
            }
            let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
            OwnedFd::from_raw_fd(checked(libc::signalfd(-1, signals.as_ptr(), flags))? as RawFd)
        };
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        Ok((Self(file), BreakReceiver { kind: F_OWNER_TID, thread }))
    }

    /// `None` if no signal is pending.
    pub fn take(&self) -> Option<LeaseBreak> {
        let mut record = [0_u8; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut record).ok()?;
        let word = |at: usize| i32::from_ne_bytes(std::array::from_fn(|index| record[at + index]));
        Some(match word(std::mem::offset_of!(libc::signalfd_siginfo, ssi_signo)) {
            libc::SIGIO => LeaseBreak::Unknown,
            _ => LeaseBreak::Of(word(std::mem::offset_of!(libc::signalfd_siginfo, ssi_fd))),
        })
    }
}

impl AsFd for BreakSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Fails with `AGAIN` if the file is open in a way that would break the lease, and with `ACCESS`
/// unless the caller owns the file or has `CAP_LEASE`.
pub fn set_lease(file: BorrowedFd<'_>, for_writing: bool, receiver: BreakReceiver) -> Result<()> {
    let (file, kind) = (file.as_raw_fd(), if for_writing { libc::F_WRLCK } else { libc::F_RDLCK });
    // SAFETY: the first command takes a pointer to an `f_owner_ex`, which outlives the call, and
    // the others take integers.
    unsafe {
        checked(libc::fcntl(file, F_SETOWN_EX, &raw const receiver))?;
        checked(libc::fcntl(file, F_SETSIG, libc::SIGRTMIN()))?;
        checked(libc::fcntl(file, libc::F_SETLEASE, kind)).map(drop)
    }
}

pub fn end_lease(file: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the command takes an integer.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) }).map(drop)
}
