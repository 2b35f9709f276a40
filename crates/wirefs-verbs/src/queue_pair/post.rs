//! Gives staged work to the device.

use super::{Binding, QueuePair};
use crate::Result;
use crate::ffi::{self, ibv_recv_wr, ibv_send_wr, post_all};
use crate::send_queue::SEQUENCES;

impl QueuePair {
    /// Posts released receives, and then as much staged work as the send queue has room for.
    /// Call it again after completions. After an error the queue pair is of no further use.
    pub fn flush(&mut self) -> Result<()> {
        self.shared.iter().try_for_each(|shared| shared.replenish())?;
        let (pair, owner) = (self.handle()?, u64::from(self.serial) << 32);
        let receive = || {
            let wr_id = owner | u64::from(SEQUENCES);
            let request = ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() };
            self.mailbox.take_unposted().map(|entry| (request, entry))
        };
        let is_iwarp = self.domain.device().limits().is_iwarp;
        let send = || {
            let (work, sequence, is_signalled) = self.queue.next_to_post()?;
            let invalidates = work.is_send() || work.opcode == ffi::IBV_WR_LOCAL_INV;
            // Soft-iWARP takes only a plain Send inline (`siw_activate_tx_from_sq`).
            let may_inline =
                if is_iwarp { work.opcode == ffi::IBV_WR_SEND } else { work.is_send() };
            let is_inline = may_inline && work.local.length <= self.inline_bytes;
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
