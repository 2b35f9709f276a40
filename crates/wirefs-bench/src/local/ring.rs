//! Depth through io_uring. Like fio's default, it submits and reaps one operation at a time.

use std::thread;
use std::time::Instant;

use wirefs_sys::ring::Ring;

use super::engine::{Block, OpenFile};
use crate::error::{Context, Result};
use crate::plan::{Direction, Next, Operation};
use crate::stream::Stream;

pub(super) type Issued = (Operation, Instant);

pub(super) fn run(
    ring: &mut Ring<Issued>,
    file: &OpenFile,
    mut idle: Vec<Block>,
    stream: &mut Stream,
) -> Result<()> {
    let reap = |ring: &mut Ring<Issued>, idle: &mut Vec<Block>, stream: &mut Stream, timeout| {
        if let Some(done) = ring.complete(timeout).doing(|| "wait on io_uring".into())? {
            let (operation, issued) = done.tag;
            let bytes = file.moved(operation, done.result)?;
            stream.transferred(operation.direction, bytes, issued..Instant::now());
            idle.push(done.buffers);
        }
        Ok(())
    };
    loop {
        if idle.is_empty() {
            reap(ring, &mut idle, stream, None)?;
        }
        let now = Instant::now();
        let sync = match stream.next(now) {
            Next::Transfer(operation) => {
                let block = idle.pop().expect("one was just reaped");
                let submitted = match operation.direction {
                    Direction::Read => ring.read((operation, now), block, operation.offset),
                    Direction::Write => ring.write((operation, now), block, operation.offset),
                };
                submitted.doing(|| "submit to io_uring".into())?;
                continue;
            }
            Next::Wait(time) if ring.in_flight() == 0 => {
                thread::sleep(time);
                continue;
            }
            Next::Wait(time) => {
                reap(ring, &mut idle, stream, Some(time))?;
                continue;
            }
            Next::Sync(durability) => Some(durability),
            Next::Done => None,
        };
        while ring.in_flight() > 0 {
            reap(ring, &mut idle, stream, None)?;
        }
        let Some(durability) = sync else { return Ok(()) };
        file.sync(durability, stream)?;
    }
}
