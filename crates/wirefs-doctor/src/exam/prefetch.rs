//! Shows what more read-ahead would gain, without changing the setting: the reader asks for the
//! same pages in advance by itself.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise};

use crate::units::{KIB, MIB};
use crate::wire;

/// What `cat` and `cp` read at a time. A far larger read is its own read-ahead.
pub const BLOCK_BYTES: u64 = 128 * KIB;

/// Bytes a second of reading `length` bytes of `path` in order, past this host's cache, for about `slice`.
pub fn read(path: &Path, length: u64, ahead_bytes: u64, slice: Duration) -> io::Result<f64> {
    let mut buffer = wire::block(&wire::pool());
    let (mut bytes, mut spent) = (0, Duration::ZERO);
    while spent < slice {
        let file = File::open(path)?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        let (start, mut offset, mut asked) = (Instant::now(), 0, 0);
        // What was asked for is always read, or it would still be arriving under the next sample.
        loop {
            let has_time = spent + start.elapsed() < slice;
            while has_time && ahead_bytes > 0 && asked < length.min(offset + ahead_bytes) {
                // The kernel cuts a longer request down to one call's worth.
                fadvise(&file, asked, NonZeroU64::new(MIB), Advice::WillNeed)?;
                asked += MIB;
            }
            match file.read_at(&mut buffer[..BLOCK_BYTES as usize], offset)? {
                0 if offset == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                0 => break,
                read => offset += read as u64,
            }
            if offset >= length || !has_time && offset >= asked {
                break;
            }
        }
        bytes += offset;
        spent += start.elapsed();
    }
    Ok(bytes as f64 / spent.as_secs_f64())
}
