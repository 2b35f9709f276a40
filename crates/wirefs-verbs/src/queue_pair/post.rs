//! Gives staged work to the device in chains, since on some devices each call is a system call.

use std::mem::MaybeUninit;
use std::ptr;

use super::{Binding, QueuePair};
use crate::ffi::{self, Post, check, ibv_recv_wr, ibv_send_wr, ibv_sge};
use crate::send_queue::SEQUENCES;
use crate::{Error, Result};

const CHAIN_LENGTH: usize = 64;

impl QueuePair {
    /// Posts released receives, and then as much staged work as the send queue has room for.
    /// Call it again after completions. After an error the queue pair is of no further use.
    pub fn flush(&mut self) -> Result<()> {
        let (pair, owner) = (self.handle()?, u64::from(self.serial) << 32);
        let receive = || {
            let wr_id = owner | u64::from(SEQUENCES);
            let request = ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() };
            self.mailbox.take_unposted().map(|entry| (request, entry))
        };
        let send = || {
            let (work, sequence, is_signalled) = self.queue.next_to_post()?;
            let invalidates = work.is_send() || work.opcode == ffi::IBV_WR_LOCAL_INV;
            let is_inline = work.is_send() && work.local.length <= self.inline_bytes;
            let mut request = ibv_send_wr {
                wr_id: owner | u64::from(sequence),
                // To some devices, an entry of length 0 means 2 GiB.
                num_sge: (work.local.length > 0 && work.binding.is_none()).into(),
                opcode: work.opcode,
                send_flags: (u32::from(is_signalled) * ffi::IBV_SEND_SIGNALED)
                    | (u32::from(is_inline) * ffi::IBV_SEND_INLINE),
                invalidate_rkey: if invalidates { work.remote.key } else { 0 },
                remote_addr: work.remote.address,
                rkey: work.remote.key,
                ..Default::default()
            };
            if let Some(Binding { window, region, flags }) = work.binding {
                (request.window, request.window_key) = (window.get(), work.remote.key);
                (request.window_region, request.window_flags) = (region.get(), flags);
                request.window_address = work.local.addr;
                request.window_length = work.local.length.into();
            }
            Some((request, work.local))
        };
        // SAFETY: the header's inline functions call these two. The mailbox and the send queue
        // leave the memory alone until a completion retires it, and outlive the queue pair.
        unsafe {
            let context = (*pair).context;
            post_all(pair, (*context).post_recv, receive, |it| (&mut it.next, &mut it.sg_list))?;
            post_all(pair, (*context).post_send, send, |it| (&mut it.next, &mut it.sg_list))
        }
    }
}

/// Posts each request that `take` gives, with its one scatter entry. `links` finds a request's
/// pointers to the next and to that entry.
///
/// # Safety
/// `post` must be the pair's own function, and the device must be free to use the entries' memory.
unsafe fn post_all<T>(
    pair: *mut ffi::ibv_qp,
    post: Post<T>,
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
            let status = unsafe { post.ok_or(Error::NoDevice)?(pair, first, &mut ptr::null_mut()) };
            check(status, "post work")?;
        }
        if count < CHAIN_LENGTH {
            return Ok(());
        }
    }
}
