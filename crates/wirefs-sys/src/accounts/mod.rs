//! Users' groups and netgroups, from the system's name service. Every call here may wait.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};
use std::{io, ptr};

/// The most groups that Linux lets a thread hold.
const GROUPS_MAX: usize = 65_536;
const ACCOUNT_BYTES_MAX: usize = 64 * 1024;

unsafe extern "C" {
    fn innetgr(
        netgroup: *const c_char,
        host: *const c_char,
        user: *const c_char,
        domain: *const c_char,
    ) -> c_int;
}

/// All the groups of a user, or `None` if there is no such user.
pub fn groups_of(uid: u32) -> io::Result<Option<Vec<u32>>> {
    let mut account = MaybeUninit::<libc::passwd>::uninit();
    let mut strings: Vec<c_char> = vec![0; ACCOUNT_BYTES_MAX];
    let mut found = ptr::null_mut();
    // SAFETY: every pointer is to writable memory of the stated size that outlives the call.
    let status = unsafe {
        libc::getpwuid_r(uid, account.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found)
    };
    if found.is_null() {
        // getpwuid_r(3) lists these among the ways to say "no such user".
        return match status {
            0 | libc::ENOENT | libc::ESRCH => Ok(None),
            _ => Err(io::Error::from_raw_os_error(status)),
        };
    }
    // SAFETY: a result that is not null means that `account` was filled in.
    let account = unsafe { account.assume_init() };
    let mut groups = vec![0; GROUPS_MAX];
    let mut count = GROUPS_MAX as c_int;
    // SAFETY: the name lies in `strings`, which is still alive, and `groups` holds `count` ids.
    let status = unsafe {
        libc::getgrouplist(account.pw_name, account.pw_gid, groups.as_mut_ptr(), &mut count)
    };
    if status < 0 {
        return Err(io::Error::other(format!("user {uid} is in over {GROUPS_MAX} groups")));
    }
    groups.truncate(count as usize);
    groups.shrink_to_fit();
    Ok(Some(groups))
}

/// Whether `netgroup` has a member with this host part.
pub fn netgroup_has_host(netgroup: &str, host: &str) -> bool {
    // glibc marks innetgr as unsafe to call from two threads.
    static TURN: Mutex<()> = Mutex::new(());
    let (Ok(netgroup), Ok(host)) = (CString::new(netgroup), CString::new(host)) else {
        return false;
    };
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: both strings end in NUL and outlive the call, and null stands for "any".
    unsafe { innetgr(netgroup.as_ptr(), host.as_ptr(), ptr::null(), ptr::null()) == 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_is_in_group_zero() {
        assert!(groups_of(0).unwrap().unwrap().contains(&0));
    }

    #[test]
    fn an_unknown_user_is_not_an_error() {
        assert_eq!(groups_of(3_987_654_321).unwrap(), None);
    }
}
