//! Carries out work requests, and checks them as a device would.

use std::ffi::{c_int, c_uint};
use std::ptr;

use super::fabric::{Area, Fabric};
use crate::ffi::{self, ibv_sge};

const VENDOR_CODE: u32 = 0x81;
const IBV_WC_MW_BIND_ERR: c_uint = 6;
const IBV_WC_LOC_PROT_ERR: c_uint = 4;

#[derive(Clone, Copy)]
pub struct Work {
    pub id: u64,
    pub opcode: c_uint,
    pub flags: c_uint,
    pub local: ibv_sge,
    pub remote_address: u64,
    pub remote_key: u32,
    pub invalidated_key: u32,
    /// The key by which a bind names its window.
    pub window: u32,
    /// Its new key, range and flags.
    pub binding: (u32, u64, u64, c_uint),
}

impl Fabric {
    pub fn post(&mut self, id: usize, work: Work) -> c_int {
        let Some(pair) = self.pairs.get_mut(&id) else { return libc::EINVAL };
        let device = &mut self.devices[pair.device];
        let is_inline = work.flags & ffi::IBV_SEND_INLINE != 0;
        let refusal = match work.opcode {
            ffi::IBV_WR_SEND_WITH_INV if !device.profile.sends_with_invalidate => {
                Some("Send With Invalidate")
            }
            ffi::IBV_WR_SEND_WITH_INV if is_inline && !device.profile.invalidates_inline => {
                Some("an inline Send With Invalidate")
            }
            _ if is_inline && work.local.length > pair.limits.max_inline_data => {
                Some("too much inline")
            }
            _ if pair.occupied >= pair.limits.max_send_wr && !pair.is_broken => {
                Some("a full send queue")
            }
            _ => None,
        };
        if let Some(fault) = refusal {
            device.tally.faults.push(fault);
            return libc::EINVAL;
        }
        device.tally.inline_sends += usize::from(is_inline);
        device.tally.invalidating_sends += usize::from(work.opcode == ffi::IBV_WR_SEND_WITH_INV);
        pair.occupied += 1;
        pair.blocked.push_back(work);
        self.advance(id);
        0
    }

    /// Runs a queue pair's work in order, until a Send finds no receive.
    pub fn advance(&mut self, id: usize) {
        while let Some(pair) = self.pairs.get_mut(&id)
            && let Some(work) = pair.blocked.pop_front()
        {
            let device = &mut self.devices[pair.device];
            if work.opcode == ffi::IBV_WR_RDMA_READ && !pair.is_broken {
                if pair.reads.len() >= pair.read_depth {
                    device.tally.faults.push("an RDMA Read past the agreed depth");
                }
                pair.reads.push_back(work);
                let queue = pair.completions;
                self.queues.entry(queue).and_modify(|queue| queue.reading.push(id));
                self.wake(queue);
                continue;
            }
            if !device.profile.overtakes_reads {
                self.answer_reads(id);
            }
            match self.execute(id, &work) {
                Some(status) => self.finish(id, &work, status),
                None => {
                    return self.pairs.get_mut(&id).map_or((), |it| it.blocked.push_front(work));
                }
            }
        }
    }

    /// A Read is answered as late as can be: when its completion queue is next seen empty.
    pub fn answer_reads(&mut self, id: usize) {
        while let Some(work) = self.pairs.get_mut(&id).and_then(|pair| pair.reads.pop_front()) {
            let status = self.execute(id, &work).unwrap_or_default();
            self.finish(id, &work, status);
        }
    }

    pub fn break_pair(&mut self, id: usize) {
        let Some(pair) = self.pairs.get_mut(&id) else { return };
        pair.is_broken = true;
        for (receive, _) in std::mem::take(&mut pair.receives) {
            self.complete(id, receive, ffi::IBV_WC_WR_FLUSH_ERR, 0);
        }
    }

    /// The status, or `None` if it has to be tried again.
    fn execute(&mut self, id: usize, work: &Work) -> Option<c_uint> {
        let pair = &self.pairs[&id];
        let (device, domain) = (pair.device, pair.domain);
        let peer = self.endpoints[&id].peer.filter(|peer| self.pairs.contains_key(peer));
        let is_read = work.opcode == ffi::IBV_WR_RDMA_READ;
        // The answer to a Read comes as a write from the peer (RFC 5040 §5.2.2).
        let is_tagged = is_read && self.devices[device].profile.is_iwarp;
        let needed = if is_tagged { ffi::IBV_ACCESS_REMOTE_WRITE } else { is_read.into() };
        let ibv_sge { addr: local, length, lkey } = work.local;
        Some(match (work.opcode, peer) {
            _ if pair.is_broken => ffi::IBV_WC_WR_FLUSH_ERR,
            (ffi::IBV_WR_BIND_MW, _) => {
                let (key, start, bytes, flags) = work.binding;
                if self.window_keys.insert(key >> 8, key).is_some_and(|last| last != work.window) {
                    return Some(IBV_WC_MW_BIND_ERR);
                }
                let area =
                    Area { device, domain, range: start..start + bytes, flags, pair: Some(id) };
                self.areas.insert(key, area);
                ffi::IBV_WC_SUCCESS
            }
            (ffi::IBV_WR_LOCAL_INV, _) => match self.areas.remove(&work.invalidated_key) {
                Some(_) => ffi::IBV_WC_SUCCESS,
                None => IBV_WC_LOC_PROT_ERR,
            },
            _ if !self.devices[device].is_up => ffi::IBV_WC_RETRY_EXC_ERR,
            (_, None) => ffi::IBV_WC_WR_FLUSH_ERR,
            _ if !self.opens(id, lkey, local, length, needed) => IBV_WC_LOC_PROT_ERR,
            (ffi::IBV_WR_RDMA_READ | ffi::IBV_WR_RDMA_WRITE, Some(peer)) => {
                let (remote, needed) = match is_read {
                    true => (work.remote_address, ffi::IBV_ACCESS_REMOTE_READ),
                    false => (work.remote_address, ffi::IBV_ACCESS_REMOTE_WRITE),
                };
                if !self.opens(peer, work.remote_key, remote, length, needed) {
                    return Some(ffi::IBV_WC_REM_ACCESS_ERR);
                }
                if is_read { copy(remote, local, length) } else { copy(local, remote, length) }
            }
            (_, Some(peer)) => return self.deliver(id, peer, work.local),
        })
    }

    fn deliver(&mut self, id: usize, peer: usize, message: ibv_sge) -> Option<c_uint> {
        let retries = self.pairs[&id].retries_sends;
        let target = self.pairs.get_mut(&peer)?;
        let tally = &mut self.devices[target.device].tally;
        let shared = self.shared_receives.get_mut(&target.shared_receives);
        tally.shared_receives_used += usize::from(shared.is_some());
        if target.is_broken {
            return Some(ffi::IBV_WC_WR_FLUSH_ERR);
        }
        let Some((receive, room)) = shared.unwrap_or(&mut target.receives).pop_front() else {
            tally.faults.extend((!retries).then_some("a Send with no receive"));
            return (!retries).then_some(ffi::IBV_WC_RNR_RETRY_EXC_ERR);
        };
        if message.length > room.length || !self.opens(peer, room.lkey, room.addr, room.length, 1) {
            self.complete(peer, receive, ffi::IBV_WC_LOC_LEN_ERR, 0);
            return Some(ffi::IBV_WC_REM_INV_REQ_ERR);
        }
        let status = copy(message.addr, room.addr, message.length);
        self.complete(peer, receive, status, message.length);
        Some(status)
    }

    fn opens(&self, id: usize, key: u32, start: u64, length: u32, needed: c_uint) -> bool {
        let covers = |area: &Area| {
            area.domain == self.pairs[&id].domain
                && area.pair.is_none_or(|pair| pair == id)
                && area.flags & needed == needed
                && area.range.start <= start
                && start.saturating_add(length.into()) <= area.range.end
        };
        length == 0 || self.areas.get(&key).is_some_and(covers)
    }

    fn finish(&mut self, id: usize, work: &Work, status: c_uint) {
        let Some(pair) = self.pairs.get_mut(&id) else { return };
        pair.unsignalled += 1;
        if status != ffi::IBV_WC_SUCCESS || work.flags & ffi::IBV_SEND_SIGNALED != 0 {
            pair.occupied -= std::mem::take(&mut pair.unsignalled);
            self.complete(id, work.id, status, 0);
        }
        if status != ffi::IBV_WC_SUCCESS {
            self.break_pair(id);
        }
    }

    fn complete(&mut self, id: usize, wr_id: u64, status: c_uint, byte_len: u32) {
        let pair = &self.pairs[&id];
        let (address, qp_num) = (pair.completions, pair.number);
        let Some(queue) = self.queues.get_mut(&address) else { return };
        if queue.completions.len() >= queue.capacity {
            self.devices[pair.device].tally.faults.push("a full completion queue");
        }
        let vendor_err = if status == ffi::IBV_WC_SUCCESS { 0 } else { VENDOR_CODE };
        let completion =
            ffi::ibv_wc { wr_id, status, byte_len, qp_num, vendor_err, ..Default::default() };
        queue.completions.push_back(completion);
        self.wake(address);
    }

    fn wake(&mut self, queue: usize) {
        if let Some(queue) = self.queues.get_mut(&queue)
            && std::mem::take(&mut queue.is_armed)
        {
            self.completion_channels.entry(queue.channel).and_modify(|channel| channel.push(()));
        }
    }
}

fn copy(from: u64, to: u64, length: u32) -> c_uint {
    let (from, to) = (from as usize, to as usize);
    if length > 0 {
        // SAFETY: both ranges lie in registered memory, which its owner keeps mapped.
        unsafe {
            ptr::copy::<u8>(
                ptr::with_exposed_provenance(from),
                ptr::with_exposed_provenance_mut(to),
                length as usize,
            );
        }
    }
    ffi::IBV_WC_SUCCESS
}
