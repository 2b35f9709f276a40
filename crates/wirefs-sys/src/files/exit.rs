//! Ending a process that has files open on a FUSE daemon that hangs.

use std::ptr;

/// Closing such a file waits for the daemon, no signal ends that wait, and a process is not gone
/// until it has closed its files. So a child takes over the table of descriptors. Once this process
/// has ended, it closes `others` and then waits in its place.
pub fn exit_leaving_descriptors(status: i32, others: &[i32]) -> ! {
    let pause = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
    // SAFETY: without CLONE_VM the child has a copy of our memory, as after fork, and it makes only
    // system calls. Neither process runs any code that owns a descriptor again.
    unsafe {
        let parent = libc::getpid();
        if libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) == 0 {
            while libc::getppid() == parent {
                libc::nanosleep(&pause, ptr::null_mut());
            }
            for &descriptor in others {
                libc::close(descriptor);
            }
        }
        libc::_exit(status)
    }
}
