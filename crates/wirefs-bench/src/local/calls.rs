//! Blocking calls: one thread for each operation in flight.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, RwLock, mpsc};
use std::thread;
use std::time::Instant;

use super::engine::{Block, OpenFile};
use crate::error::{Context, Result};
use crate::picker::{Direction, Operation};
use crate::plan::Next;
use crate::stream::{Finished, Stream, lock};
use crate::usage::Crew;

/// Runs a lane for each block, one of them on this thread, and then `finish`.
pub(super) fn run(
    files: &[OpenFile],
    mut blocks: Vec<Block>,
    stream: &Mutex<Stream>,
    finish: impl FnOnce(&mut Stream) -> Result<Finished>,
) -> Result<Finished> {
    let own_block = blocks.pop().expect("the depth is at least 1");
    let halt = lock(stream).control.halt.clone();
    let run_lane = |block| lane(files, block, stream).inspect_err(|_| halt.cancel());
    // Helpers wait here after their work, because a thread's CPU time cannot be read once it ends.
    let exit = RwLock::new(());
    thread::scope(|scope| {
        let _closed = exit.write();
        let (sender, results) = mpsc::channel();
        let started = blocks.into_iter().try_for_each(|block| {
            let (sender, exit, run_lane) = (sender.clone(), &exit, &run_lane);
            let helper = move || {
                let _ = sender.send(run_lane(block));
                drop(sender);
                drop(exit.read());
            };
            thread::Builder::new().name(Crew::helper_name()).spawn_scoped(scope, helper).map(drop)
        });
        drop(sender);
        started.doing(|| "start a thread".into()).inspect_err(|_| halt.cancel())?;
        run_lane(own_block)?;
        results.into_iter().collect::<Result<()>>()?;
        finish(&mut lock(stream))
    })
}

fn lane(files: &[OpenFile], mut block: Block, stream: &Mutex<Stream>) -> Result<()> {
    let mut now = Instant::now();
    let mut next = lock(stream).next(now);
    loop {
        match next {
            Next::Transfer(operation) => {
                let file = &files[operation.file];
                file.load(&mut block, operation);
                let result = transfer(file, &mut block, operation);
                let moved = file.moved(&block, operation, result);
                (now, next) = Stream::advance(stream, operation, moved, now)?;
                continue;
            }
            Next::Sync(durability, file) => {
                let result = files[file].flush(durability);
                lock(stream).synced(result, now)?;
            }
            Next::Wait(time) => thread::sleep(time),
            Next::Done => return Ok(()),
        }
        now = Instant::now();
        next = lock(stream).next(now);
    }
}

fn transfer(file: &OpenFile, block: &mut Block, operation: Operation) -> io::Result<usize> {
    let (file, offset) = (&file.file, operation.offset);
    match (operation.direction, &mut block[..]) {
        (Direction::Read, [buffer]) => file.read_at(buffer, offset),
        (Direction::Write, [buffer]) => file.write_at(buffer, offset),
        (Direction::Read, buffers) => {
            let mut slices: Vec<_> = buffers.iter_mut().map(|part| IoSliceMut::new(part)).collect();
            Ok(rustix::io::preadv(file, &mut slices, offset)?)
        }
        (Direction::Write, buffers) => {
            let slices: Vec<_> = buffers.iter().map(|part| IoSlice::new(part)).collect();
            Ok(rustix::io::pwritev(file, &slices, offset)?)
        }
    }
}
