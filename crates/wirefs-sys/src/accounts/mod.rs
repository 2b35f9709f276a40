//! Users, groups and netgroups, from the system's name service. Every call here may wait.

pub mod owners;

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};
use std::{io, ptr};

/// The most groups that Linux lets a thread hold.
const GROUPS_MAX: usize = 65_536;
/// A group's entry lists all its members.
const ACCOUNT_BYTES_MAX: usize = 1 << 20;

unsafe extern "C" {
    fn innetgr(
        netgroup: *const c_char,
        host: *const c_char,
        user: *const c_char,
        domain: *const c_char,
    ) -> c_int;
}

/// How to find a user or a group.
#[derive(Clone, Copy, Debug)]
pub enum Key<'a> {
    Id(u32),
    Name(&'a [u8]),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: CString,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: CString,
    pub gid: u32,
}

type LookUp<K, E> = unsafe extern "C" fn(K, *mut E, *mut c_char, usize, *mut *mut E) -> c_int;

/// Calls one of two functions like getpwuid_r(3), and gives `read` the entry while its strings live.
fn find<E, R>(
    key: Key<'_>,
    (by_id, by_name): (LookUp<u32, E>, LookUp<*const c_char, E>),
    read: impl FnOnce(&E) -> R,
) -> io::Result<Option<R>> {
    let (mut entry, mut found) = (MaybeUninit::<E>::uninit(), ptr::null_mut());
    let mut strings: Vec<c_char> = vec![0; ACCOUNT_BYTES_MAX];
    let (room, bytes) = (strings.as_mut_ptr(), strings.len());
    // SAFETY: every pointer is to memory of the stated size that outlives the call.
    let status = unsafe {
        match key {
            Key::Id(id) => by_id(id, entry.as_mut_ptr(), room, bytes, &mut found),
            Key::Name(name) => {
                let Ok(name) = CString::new(name) else { return Ok(None) };
                by_name(name.as_ptr(), entry.as_mut_ptr(), room, bytes, &mut found)
            }
        }
    };
    // SAFETY: a result that is not null points to `entry`, which has been filled in.
    match (unsafe { found.as_ref() }, status) {
        (Some(entry), _) => Ok(Some(read(entry))),
        // getpwuid_r(3) lists these among the ways to say "no such user".
        (None, 0 | libc::ENOENT | libc::ESRCH) => Ok(None),
        (None, _) => Err(io::Error::from_raw_os_error(status)),
    }
}

pub fn user(key: Key<'_>) -> io::Result<Option<User>> {
    find(key, (libc::getpwuid_r, libc::getpwnam_r), |entry| {
        // SAFETY: the name of an entry ends in NUL.
        let name = unsafe { CStr::from_ptr(entry.pw_name) }.into();
        User { name, uid: entry.pw_uid, gid: entry.pw_gid }
    })
}

pub fn group(key: Key<'_>) -> io::Result<Option<Group>> {
    find(key, (libc::getgrgid_r, libc::getgrnam_r), |entry| {
        // SAFETY: the name of an entry ends in NUL.
        Group { name: unsafe { CStr::from_ptr(entry.gr_name) }.into(), gid: entry.gr_gid }
    })
}

impl User {
    pub fn groups(&self) -> io::Result<Vec<u32>> {
        let (mut groups, mut count) = (vec![0; GROUPS_MAX], GROUPS_MAX as c_int);
        // SAFETY: the name ends in NUL, and `groups` holds `count` ids.
        let status = unsafe {
            libc::getgrouplist(self.name.as_ptr(), self.gid, groups.as_mut_ptr(), &mut count)
        };
        if status < 0 {
            let uid = self.uid;
            return Err(io::Error::other(format!("user {uid} is in over {GROUPS_MAX} groups")));
        }
        groups.truncate(count as usize);
        groups.shrink_to_fit();
        Ok(groups)
    }
}

/// All the groups of a user, or `None` if there is no such user.
pub fn groups_of(uid: u32) -> io::Result<Option<Vec<u32>>> {
    user(Key::Id(uid))?.map(|user| user.groups()).transpose()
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
