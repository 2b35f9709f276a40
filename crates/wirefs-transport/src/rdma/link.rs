//! What the protocol needs of a queue pair.

use std::ops::Range;

use wirefs_sys::buffer::Buffer;
use wirefs_verbs::{
    Access, Error, Lent, Loan, Piece, QueuePair, Registration, Release, Remote, Result, Sizes,
};

/// The methods are those of [`QueuePair`] and its domain.
pub(super) trait Link {
    type Registration;
    type Loan;

    fn sizes(&self) -> &Sizes;
    fn message(&self) -> Option<&[u8]>;
    fn release_message(&mut self);
    fn can_send(&self) -> bool;
    fn send_invalidating(&mut self, parts: &[&[u8]], key: Option<u32>);
    fn send(&mut self, parts: &[&[u8]]) {
        self.send_invalidating(parts, None);
    }
    fn flush(&mut self) -> Result<()>;

    /// `None` means that the memlock limit has no room just now.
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

    fn lend(&self, key: Self::Registration, memory: Lent, offset: usize) -> (Self::Loan, Remote);
    fn take_back(loan: Self::Loan) -> Lent;
}

impl Link for QueuePair {
    type Registration = Registration;
    type Loan = Loan;

    fn sizes(&self) -> &Sizes {
        self.sizes()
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
        match self.domain().register(buffer, range, access) {
            Err(Error::Memlock) => Ok(None),
            registered => registered.map(Some),
        }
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

    fn lend(&self, key: Registration, memory: Lent, offset: usize) -> (Loan, Remote) {
        let loan = key.lend(memory, offset);
        let remote = loan.remote();
        (loan, remote)
    }

    fn take_back(loan: Loan) -> Lent {
        loan.end()
    }
}
