//! Gives staged work to the device in chains, since on some devices each call is a system call.

use std::mem::MaybeUninit;
use std::ptr;

use super::QueuePair;
use crate::ffi::{self, check, ibv_recv_wr, ibv_send_wr, ibv_sge};
use crate::send_queue::SEQUENCES;
use crate::{Error, Result};

const CHAIN_LENGTH: usize = 64;

/// A work request beside its one scatter entry.
type Chain<T> = [MaybeUninit<(T, ibv_sge)>; CHAIN_LENGTH];

impl QueuePair {
    /// Posts released receives, and then as much staged work as the send queue has room for.
    /// Call it again after completions. After an error the queue pair is of no further use.
    pub fn flush(&mut self) -> Result<()> {
        while self.post_receives()? == CHAIN_LENGTH {}
        while self.post_sends()? == CHAIN_LENGTH {}
        Ok(())
    }

    fn post_receives(&mut self) -> Result<usize> {
        let mut chain: Chain<ibv_recv_wr> = [MaybeUninit::uninit(); CHAIN_LENGTH];
        let (mut first, mut count) = (ptr::null_mut(), 0);
        let mut link = &raw mut first;
        for place in &mut chain {
            let Some(entry) = self.mailbox.take_unposted() else { break };
            let wr_id = u64::from(self.serial) << 32 | u64::from(SEQUENCES);
            let request = ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() };
            let (request, entry) = place.write((request, entry));
            request.sg_list = entry;
            let request = ptr::from_mut(request);
            // SAFETY: `link` points at `first` or into an earlier element of `chain`.
            unsafe { (*link, link) = (request, &raw mut (*request).next) };
            count += 1;
        }
        if count > 0 {
            // SAFETY: this is what the header's inline `ibv_post_recv` does. The mailbox leaves
            // the slots alone until they complete, and outlives the queue pair.
            let status = unsafe {
                let post = (*(*self.handle.get()).context).post_recv.ok_or(Error::NoDevice)?;
                post(self.handle.get(), first, &mut ptr::null_mut())
            };
            check(status, "post a receive")?;
        }
        Ok(count)
    }

    fn post_sends(&mut self) -> Result<usize> {
        let mut chain: Chain<ibv_send_wr> = [MaybeUninit::uninit(); CHAIN_LENGTH];
        let (mut first, mut count) = (ptr::null_mut(), 0);
        let mut link = &raw mut first;
        for place in &mut chain {
            let Some((work, sequence, is_signalled)) = self.queue.next_to_post() else { break };
            let is_inline =
                work.opcode == ffi::IBV_WR_SEND && work.local.length <= self.inline_bytes;
            let request = ibv_send_wr {
                wr_id: u64::from(self.serial) << 32 | u64::from(sequence),
                // To some devices, an entry of length 0 means 2 GiB.
                num_sge: (work.local.length > 0).into(),
                opcode: work.opcode,
                send_flags: (u32::from(is_signalled) * ffi::IBV_SEND_SIGNALED)
                    | (u32::from(is_inline) * ffi::IBV_SEND_INLINE),
                remote_addr: work.remote.address,
                rkey: work.remote.key,
                ..Default::default()
            };
            let (request, entry) = place.write((request, work.local));
            request.sg_list = entry;
            let request = ptr::from_mut(request);
            // SAFETY: `link` points at `first` or into an earlier element of `chain`.
            unsafe { (*link, link) = (request, &raw mut (*request).next) };
            count += 1;
        }
        if count > 0 {
            // SAFETY: this is what the header's inline `ibv_post_send` does. The send queue holds
            // the memory until a completion retires it, and outlives the queue pair.
            let status = unsafe {
                let post = (*(*self.handle.get()).context).post_send.ok_or(Error::NoDevice)?;
                post(self.handle.get(), first, &mut ptr::null_mut())
            };
            check(status, "post a send")?;
        }
        Ok(count)
    }
}
