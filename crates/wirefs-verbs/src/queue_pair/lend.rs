//! Opens memory to the peer for one call, and closes it again before anyone gets it back.
//!
//! That takes a memory window where the device has them, and else a registration of its own.

use std::ffi::c_uint;
use std::ops::Range;
use std::sync::Arc;

use wirefs_sys::buffer::Buffer;

use super::{QueuePair, Remote, Work};
use crate::ffi::{self, Handle, ibv_sge};
use crate::{Access, Domain, Registration, Result, Role};

#[derive(Debug)]
pub enum Lent {
    /// For the peer to fill.
    Sink(Buffer),
    /// For the peer to read.
    Source(Arc<Buffer>),
}

impl Lent {
    pub fn buffer(&self) -> &Buffer {
        match self {
            Self::Sink(buffer) => buffer,
            Self::Source(buffer) => buffer,
        }
    }
}

/// The claim to memory that a queue pair keeps while its peer can reach it.
#[derive(Debug)]
pub struct Loan(usize);

/// What lending a range takes. Drop it or lend with it before the queue pair is shut.
pub struct Permit {
    registration: Registration,
    window: Option<Window>,
    access: Access,
    range: Range<usize>,
}

/// A memory window of type 2, which only its queue pair's peer can use (ibv_alloc_mw(3)).
pub(super) struct Window {
    handle: Handle<ffi::ibv_mw>,
    key: u32,
    _domain: Arc<Domain>,
}

impl Window {
    fn new(domain: &Arc<Domain>) -> Option<Self> {
        // SAFETY: this is what the header's inline `ibv_alloc_mw` does, and the domain is alive.
        let (handle, key) = unsafe {
            let allocate = (*domain.device().context.get()).alloc_mw?;
            let raw = allocate(domain.handle(), ffi::IBV_MW_TYPE_2);
            (Handle::new(raw, "make a memory window").ok()?, (*raw).rkey)
        };
        Some(Self { handle, key, _domain: domain.clone() })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is what the header's inline `ibv_dealloc_mw` does. No work that names the
        // window is posted afterwards, since a lent one goes only when its queue pair is shut.
        unsafe {
            let raw = self.handle.get();
            (*(*raw).context).dealloc_mw.map(|deallocate| deallocate(raw));
        }
    }
}

/// What a Bind Memory Window request has besides its range and key.
#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub window: Handle<ffi::ibv_mw>,
    pub region: Handle<ffi::ibv_mr>,
    pub flags: c_uint,
}

/// The fields drop in this order: the ways in, and then the memory.
pub(super) struct Lending {
    /// Present while it is bound.
    pub window: Option<Window>,
    is_revoking: bool,
    _registration: Registration,
    memory: Lent,
}

impl QueuePair {
    /// Prepares to lend `range` of `buffer`, for [`Access::PeerReads`] or [`Access::PeerWrites`].
    pub fn permit(
        &mut self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Permit> {
        let (domain, flags) = (&self.domain, access.flags(false));
        let is_trusting = domain.role() == Role::TrustingClient;
        let mut window = (!is_trusting && domain.device().has_windows())
            .then(|| self.spare_windows.pop().or_else(|| Window::new(domain)))
            .flatten();
        let bindable = ffi::IBV_ACCESS_LOCAL_WRITE | ffi::IBV_ACCESS_MW_BIND;
        let registration = match &window {
            Some(_) => domain.register(buffer, range.clone(), bindable, flags),
            None if is_trusting => domain.register(buffer, range.clone(), flags, flags),
            None => domain.register_alone(buffer, range.clone(), flags),
        };
        if !registration.as_ref().is_ok_and(|registration| !registration.is_own()) {
            self.spare_windows.extend(window.take());
        }
        Ok(Permit { registration: registration?, window, access, range })
    }

    /// Opens the permitted range of `memory` to the peer, ahead of any Send staged after this.
    ///
    /// # Panics
    /// If the permit is for other memory, or lets the peer write to a source.
    pub fn lend(&mut self, permit: Permit, memory: Lent) -> (Loan, Remote) {
        let Permit { registration, mut window, access, range } = permit;
        let buffer = memory.buffer();
        assert!(registration.is_for(buffer) && range.end <= buffer.capacity());
        assert!(access == Access::PeerReads || matches!(memory, Lent::Sink(_)));
        let address = (buffer.address().addr() + range.start) as u64;
        let mut remote = Remote { key: registration.keys.remote, address };
        if let Some(window) = &mut window {
            // The low byte is ours, and a new one keeps a late use of the last key out.
            window.key = window.key & !0xff | window.key.wrapping_add(1) & 0xff;
            remote.key = window.key;
            let flags = access.flags(false) & !ffi::IBV_ACCESS_LOCAL_WRITE;
            let binding =
                Binding { window: window.handle, region: registration.keys.region, flags };
            let local = ibv_sge { addr: address, length: range.len() as u32, lkey: 0 };
            let work = Work::new(ffi::IBV_WR_BIND_MW, local, remote);
            self.stage(Work { binding: Some(binding), ..work }, false);
        }
        let index = self.free_loans.pop().unwrap_or_else(|| {
            self.loans.push(None);
            self.loans.len() - 1
        });
        self.loans[index] =
            Some(Lending { window, is_revoking: false, _registration: registration, memory });
        (Loan(index), remote)
    }

    /// Whether the loan can be taken back. If not, this has started to close its window, and a
    /// completion will make it so.
    pub fn revoke(&mut self, loan: &Loan) -> bool {
        let Some(Some(Lending { window: Some(window), is_revoking, .. })) =
            self.loans.get_mut(loan.0)
        else {
            return true;
        };
        if !std::mem::replace(is_revoking, true) {
            let remote = Remote { key: window.key, address: loan.0 as u64 };
            self.stage(Work::new(ffi::IBV_WR_LOCAL_INV, ibv_sge::default(), remote), true);
        }
        false
    }

    /// Takes the completion of what [`revoke`](Self::revoke) staged.
    pub(super) fn finish_revoking(loans: &mut [Option<Lending>], work: &Work) -> Option<Window> {
        let window = loans.get_mut(work.remote.address as usize)?.as_mut()?.window.take()?;
        // The next bind names the window by this field, which no provider keeps up for type 2.
        // SAFETY: the structure is alive, and no request that reads it is left to post.
        unsafe { (*window.handle.get()).rkey = window.key };
        Some(window)
    }

    /// The memory, which the peer can no longer reach, unless the domain trusts it.
    ///
    /// # Panics
    /// Unless [`revoke`](Self::revoke) has returned true, or the queue pair is shut.
    pub fn take_back(&mut self, loan: Loan) -> Lent {
        let lending = self.loans[loan.0].take_if(|lending| lending.window.is_none());
        self.free_loans.push(loan.0);
        lending.expect("the loan has been revoked").memory
    }
}
