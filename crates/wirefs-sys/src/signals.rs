//! The signals that would end this process, so that a command can clean up first.

use std::mem::MaybeUninit;
use std::ptr;

use libc::c_int;

/// Those whose default action ends a process (signal(7)), but for the ones that report a fault in
/// its own code, and the two that a failed write brings.
const ENDING: [c_int; 12] = [
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGXCPU,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGPWR,
];

/// SIGINT, SIGTERM, and every other signal that would end the process now. One that is ignored,
/// as SIGHUP is under nohup, is left out.
pub fn ending() -> Vec<c_int> {
    let rare = [libc::SIGSTKFLT, libc::SIGSYS];
    let others = ENDING.into_iter().chain(rare).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    [libc::SIGINT, libc::SIGTERM].into_iter().chain(others.filter(|&it| !is_ignored(it))).collect()
}

fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills `action`, for which zeros are valid too.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Makes a write past `ulimit -f` fail with EFBIG, where SIGXFSZ would end the process.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
