//! What the protocol needs of a queue pair.

use std::ops::Range;

use wirefs_sys::buffer::Buffer;
use wirefs_verbs::{
    Access, Error, Lent, Loan, Permit, Piece, QueuePair, Registration, Release, Remote, Result,
    Sizes,
};

/// The methods are those of [`QueuePair`].
pub(super) trait Link {
    type Registration;
    type Permit;
    type Loan;

    fn sizes(&self) -> &Sizes;
    fn set_receives(&mut self, wanted: usize) -> usize;
    fn message(&self) -> Option<&[u8]>;
    fn release_message(&mut self);
    fn can_send(&self) -> bool;
    fn send_invalidating(&mut self, parts: &[&[u8]], key: Option<u32>);
    fn send(&mut self, parts: &[&[u8]]) {
        self.send_invalidating(parts, None);
    }
    fn flush(&mut self) -> Result<()>;

    /// `None` means not just now: the memlock limit has no room, or another thread is at it.
    fn register(
        &self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Option<Self::Registration>>;

    fn read(&mut self, sink: Buffer, key: Self::Registration, pieces: impl Iterator<Item = Piece>);
    fn write(
        &mut self,
        source: Buffer,
        key: Self::Registration,
        pieces: impl Iterator<Item = Piece>,
        release: Release,
    );

    /// `None` as for [`register`](Self::register).
    fn permit(
        &mut self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Option<Self::Permit>>;
    fn lend(&mut self, permit: Self::Permit, memory: Lent) -> (Self::Loan, Remote);
    fn revoke(&mut self, loan: &Self::Loan) -> bool;
    fn take_back(&mut self, loan: Self::Loan) -> Lent;
    fn shut(&mut self);
}

impl Link for QueuePair {
    type Registration = Registration;
    type Permit = Permit;
    type Loan = Loan;

    fn sizes(&self) -> &Sizes {
        self.sizes()
    }

    fn set_receives(&mut self, wanted: usize) -> usize {
        self.set_receives(wanted)
    }

    fn message(&self) -> Option<&[u8]> {
        self.message()
    }

    fn release_message(&mut self) {
        self.release_message();
    }

    fn can_send(&self) -> bool {
        self.can_send()
    }

    fn send_invalidating(&mut self, parts: &[&[u8]], key: Option<u32>) {
        self.send_invalidating(parts, key);
    }

    fn flush(&mut self) -> Result<()> {
        self.flush()
    }

    fn register(
        &self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Option<Registration>> {
        unless_later(self.register(buffer, range, access))
    }

    fn read(&mut self, sink: Buffer, key: Registration, pieces: impl Iterator<Item = Piece>) {
        self.read(sink, key, pieces);
    }

    fn write(
        &mut self,
        source: Buffer,
        key: Registration,
        pieces: impl Iterator<Item = Piece>,
        release: Release,
    ) {
        self.write(source, key, pieces, release);
    }

    fn permit(
        &mut self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Option<Permit>> {
        unless_later(self.permit(buffer, range, access))
    }

    fn lend(&mut self, permit: Permit, memory: Lent) -> (Loan, Remote) {
        self.lend(permit, memory)
    }

    fn revoke(&mut self, loan: &Loan) -> bool {
        self.revoke(loan)
    }

    fn take_back(&mut self, loan: Loan) -> Lent {
        self.take_back(loan)
    }

    fn shut(&mut self) {
        self.shut();
    }
}

fn unless_later<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Memlock | Error::Registering) => Ok(None),
        outcome => outcome.map(Some),
    }
}
