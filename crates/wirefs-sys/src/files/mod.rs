//! System calls on files and credentials that `rustix` lacks.

mod credentials;
mod exit;
mod handles;
mod leases;
mod locks;
mod mapping;
mod ranges;

pub use credentials::{
    exchange_file_uid, keep_credentials, keeps_credentials, may_access, set_file_gid, set_file_uid,
};
pub use exit::exit_leaving_descriptors;
pub use handles::{KernelHandle, mount_id, open_by_handle, open_without_mounts};
pub use leases::{BreakReceiver, BreakSignals, LeaseBreak, end_lease, set_lease};
pub use locks::{RangeLock, find_conflicting_lock, set_lock};
pub use mapping::FileMapping;
pub use ranges::{cached_pages, clone_range, exceeds_largest_file, start_write_back};

use rustix::io::{Errno, Result};

/// Turns the C convention, -1 and `errno`, into a `Result`.
fn checked(returned: impl Into<i64>) -> Result<i64> {
    match returned.into() {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value),
    }
}
