//! A pair of links in software, as strict as the strictest device.
//!
//! Nothing moves until the test says so, which exposes memory that is reused too early. A Send
//! that finds no receive, and any access outside what was lent or registered, panics.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use wirefs_sys::buffer::Buffer;
use wirefs_verbs::{Access, Done, Lent, Piece, Release, Remote, Result, Sizes};

use crate::rdma::link::Link;

/// Added to every offset that is lent, since a peer may not assume anything about addresses.
const BASE: u64 = 0xfeed << 32;

/// What both ends share.
pub struct Fabric {
    lent: RefCell<HashMap<u32, (Key, Lent)>>,
    last_key: Cell<u32>,
    pub operations: Cell<usize>,
}

impl Fabric {
    pub fn new() -> Rc<Self> {
        Rc::new(Self { lent: RefCell::default(), last_key: 0.into(), operations: 0.into() })
    }

    pub fn loans(&self) -> usize {
        self.lent.borrow().len()
    }

    fn with_lent(&self, piece: &Piece, access: Access, act: impl FnOnce(&mut Lent, Range<usize>)) {
        self.operations.set(self.operations.get() + 1);
        let mut lent = self.lent.borrow_mut();
        let (key, memory) = lent.get_mut(&piece.remote.key).expect("the key is not lent");
        let start = (piece.remote.address - BASE) as usize;
        act(memory, key.allow(access, start, piece.length));
    }
}

pub struct Key {
    access: Access,
    range: Range<usize>,
    pinnable: Rc<Cell<usize>>,
}

impl Key {
    fn allow(&self, access: Access, start: usize, length: u32) -> Range<usize> {
        let end = start + length as usize;
        assert!(self.access == access && length > 0);
        assert!(self.range.start <= start && end <= self.range.end);
        start..end
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.pinnable.set(self.pinnable.get() + self.range.len());
    }
}

pub struct Loan(u32, Rc<Fabric>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.1.lent.borrow_mut().remove(&self.0);
    }
}

enum Work {
    Send(Vec<u8>),
    Read(Buffer, Key, Vec<Piece>),
    Write(Buffer, Key, Vec<Piece>, Release),
}

pub struct SoftLink {
    fabric: Rc<Fabric>,
    sizes: Sizes,
    /// Stands for the memlock limit.
    pinnable: Rc<Cell<usize>>,
    arrived: VecDeque<Vec<u8>>,
    posted_receives: usize,
    work: VecDeque<Work>,
    flushed: usize,
    /// Written, and held until something completes that asked to.
    lazy: Vec<Buffer>,
    /// By the last Send.
    pub invalidated: Option<u32>,
}

impl SoftLink {
    pub fn new(fabric: &Rc<Fabric>, sizes: Sizes, pinnable_bytes: usize) -> Self {
        Self {
            fabric: fabric.clone(),
            sizes,
            pinnable: Rc::new(pinnable_bytes.into()),
            arrived: VecDeque::new(),
            posted_receives: sizes.receives,
            work: VecDeque::new(),
            flushed: 0,
            lazy: Vec::new(),
            invalidated: None,
        }
    }

    /// Carries out the oldest work that has been flushed, if any.
    pub fn step(&mut self, peer: &mut Self, mut done: impl FnMut(Done)) {
        let Some(left) = self.flushed.checked_sub(1) else { return };
        self.flushed = left;
        match self.work.pop_front().unwrap() {
            Work::Send(message) => {
                assert!(message.len() <= peer.sizes.receive_bytes);
                peer.posted_receives = peer.posted_receives.checked_sub(1).expect("no receive");
                peer.arrived.push_back(message);
            }
            Work::Read(mut sink, key, pieces) => {
                for piece in pieces {
                    let local = key.allow(Access::ReadInto, piece.offset, piece.length);
                    self.fabric.with_lent(&piece, Access::PeerReads, |memory, range| {
                        sink[local].copy_from_slice(&memory.buffer()[range]);
                    });
                }
                self.lazy.drain(..).map(Done::Written).chain([Done::Read(sink)]).for_each(done);
            }
            Work::Write(source, key, pieces, release) => {
                for piece in pieces {
                    let local = key.allow(Access::WriteFrom, piece.offset, piece.length);
                    self.fabric.with_lent(&piece, Access::PeerWrites, |memory, range| {
                        let Lent::Sink(sink) = memory else { panic!("a source was written to") };
                        sink[range].copy_from_slice(&source[local]);
                    });
                }
                self.lazy.push(source);
                if release == Release::Promptly {
                    self.lazy.drain(..).for_each(|buffer| done(Done::Written(buffer)));
                }
            }
        }
    }
}

impl Link for SoftLink {
    type Registration = Key;
    type Permit = Key;
    type Loan = Loan;

    fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    fn set_receives(&mut self, _: usize) -> usize {
        self.sizes.receives
    }

    fn message(&self) -> Option<&[u8]> {
        self.arrived.front().map(Vec::as_slice)
    }

    fn release_message(&mut self) {
        self.arrived.pop_front().unwrap();
    }

    fn can_send(&self) -> bool {
        self.work.iter().filter(|work| matches!(work, Work::Send(_))).count() < self.sizes.sends
    }

    fn send_invalidating(&mut self, parts: &[&[u8]], key: Option<u32>) {
        self.invalidated = key;
        let message = parts.concat();
        assert!(self.can_send() && message.len() <= self.sizes.send_bytes);
        self.work.push_back(Work::Send(message));
    }

    fn flush(&mut self) -> Result<()> {
        self.posted_receives = self.sizes.receives - self.arrived.len();
        self.flushed = self.work.len().min(self.sizes.send_queue);
        Ok(())
    }

    fn register(
        &self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Option<Key>> {
        let left = self.pinnable.get().checked_sub(buffer[range.clone()].len());
        Ok(left.map(|left| {
            self.pinnable.set(left);
            Key { access, range, pinnable: self.pinnable.clone() }
        }))
    }

    fn read(&mut self, sink: Buffer, key: Key, pieces: impl Iterator<Item = Piece>) {
        self.work.push_back(Work::Read(sink, key, at_least_one(pieces)));
    }

    fn write(
        &mut self,
        source: Buffer,
        key: Key,
        pieces: impl Iterator<Item = Piece>,
        release: Release,
    ) {
        self.work.push_back(Work::Write(source, key, at_least_one(pieces), release));
    }

    fn permit(
        &mut self,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Option<Key>> {
        self.register(buffer, range, access)
    }

    fn revoke(&mut self, _: &Loan) -> bool {
        true
    }

    fn shut(&mut self) {}

    fn lend(&mut self, key: Key, memory: Lent) -> (Loan, Remote) {
        let offset = key.range.start;
        let number = self.fabric.last_key.get() + 1;
        self.fabric.last_key.set(number);
        self.fabric.lent.borrow_mut().insert(number, (key, memory));
        (Loan(number, self.fabric.clone()), Remote { key: number, address: BASE + offset as u64 })
    }

    fn take_back(&mut self, loan: Loan) -> Lent {
        let (_, memory) = loan.1.lent.borrow_mut().remove(&loan.0).unwrap();
        memory
    }
}

fn at_least_one(pieces: impl Iterator<Item = Piece>) -> Vec<Piece> {
    let pieces: Vec<_> = pieces.collect();
    assert!(!pieces.is_empty());
    pieces
}
