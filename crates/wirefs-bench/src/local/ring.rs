//! Depth through io_uring. Like fio's default, it submits and reaps one operation at a time.

use std::thread;
use std::time::Instant;

use wirefs_sys::ring::Ring;

use super::engine::{Block, OpenFile};
use crate::error::{Context, Result};
use crate::picker::{Direction, Operation};
use crate::plan::Next;
use crate::stream::Stream;

pub(super) type Issued = (Operation, Instant);

pub(super) fn run(
    ring: &mut Ring<Issued>,
    files: &[OpenFile],
    mut idle: Vec<Block>,
    stream: &mut Stream,
) -> Result<()> {
    let reap = |ring: &mut Ring<Issued>, idle: &mut Vec<Block>, stream: &mut Stream, timeout| {
        if let Some(done) = ring.complete(timeout).doing(|| "wait on io_uring".into())? {
            let (operation, issued) = done.tag;
            let moved = files[operation.file].moved(&done.buffers, operation, done.result);
            stream.transferred(operation, moved, issued..Instant::now())?;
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
                let mut block = idle.pop().expect("one was just reaped");
                files[operation.file].load(&mut block, operation);
                let at = (operation.file, operation.offset);
                let submitted = match operation.direction {
                    Direction::Read => ring.read((operation, now), block, at),
                    Direction::Write => ring.write((operation, now), block, at),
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
            Next::Sync(durability, file) => Some((durability, file)),
            Next::Done => None,
        };
        while ring.in_flight() > 0 {
            reap(ring, &mut idle, stream, None)?;
        }
        let Some((durability, file)) = sync else { return Ok(()) };
        files[file].sync(durability, stream)?;
    }
}
