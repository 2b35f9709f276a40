//! Posts work in chains, since on some devices each call is a system call.

use std::mem::MaybeUninit;
use std::ptr;

use super::{Post, check, ibv_sge};
use crate::{Error, Result};

const CHAIN_LENGTH: usize = 64;

/// Posts each request that `take` gives, with its one scatter entry. `links` finds a request's
/// pointers to the next and to that entry.
///
/// # Safety
/// `post` must be the queue's own function, and the device must be free to use the entries' memory.
pub unsafe fn post_all<Q, T>(
    queue: *mut Q,
    post: Post<Q, T>,
    mut take: impl FnMut() -> Option<(T, ibv_sge)>,
    links: impl Fn(&mut T) -> (&mut *mut T, &mut *mut ibv_sge),
) -> Result<()> {
    loop {
        let mut chain = [const { MaybeUninit::uninit() }; CHAIN_LENGTH];
        let (mut first, mut count) = (ptr::null_mut(), 0);
        let mut previous: *mut T = ptr::null_mut();
        for (place, taken) in chain.iter_mut().zip(std::iter::from_fn(&mut take)) {
            let (request, entry) = place.write(taken);
            *links(request).1 = entry;
            // SAFETY: unless it is null, `previous` points at an earlier element of `chain`.
            let link = unsafe { previous.as_mut() }.map_or(&mut first, |it| links(it).0);
            (*link, count) = (request, count + 1);
            previous = *link;
        }
        if count > 0 {
            // SAFETY: the chain is whole, and the caller answers for the rest.
            let status =
                unsafe { post.ok_or(Error::NoDevice)?(queue, first, &mut ptr::null_mut()) };
            check(status, "post work")?;
        }
        if count < CHAIN_LENGTH {
            return Ok(());
        }
    }
}
