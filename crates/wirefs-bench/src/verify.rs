//! Contents that can be checked. Each byte depends only on its file's name and its offset, so
//! writes may overlap and land in any order, and a later run can check an earlier one's.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const CHECK_BYTES: usize = 4096;
/// Each begins with its share of zeros.
pub(crate) const COMPRESSIBLE_CHUNK_BYTES: usize = 512;

#[derive(Clone, Debug)]
pub(crate) enum Stamp {
    Keyed(u64),
    Repeated(Vec<u8>),
    Deduplicable(u64, Dedupe),
}

/// Blocks that repeat others. None do while the percentage is 0.
#[derive(Clone, Debug, Default)]
pub(crate) struct Dedupe {
    pub percent: u64,
    pub block_bytes: u64,
    pub compressible_percent: u64,
    /// How many distinct blocks at a file's start are repeated. With none, the last distinct one is.
    pub working_set_blocks: Option<u64>,
    /// The keys of the files whose working sets are drawn from. With none, it is the file's own.
    pub shared_keys: Vec<u64>,
}

impl Dedupe {
    /// The key of the file, and the block in it, that first has the contents of this one.
    fn original(&self, key: u64, block: u64) -> (u64, u64) {
        let draw = |key: u64, block: u64| mix(mix(!key ^ block));
        let is_distinct = |key, block| block == 0 || draw(key, block) % 100 >= self.percent;
        if is_distinct(key, block) {
            return (key, block);
        }
        let choice = mix(draw(key, block));
        let shared = (choice >> 40) as usize % self.shared_keys.len().max(1);
        let key = self.shared_keys.get(shared).copied().unwrap_or(key);
        let near = match (self.percent, self.working_set_blocks) {
            (100, _) => 0,
            (percent, Some(blocks)) => {
                choice % (blocks.saturating_mul(100) / (100 - percent)).max(1)
            }
            (_, None) => block,
        };
        (key, (0..=near).rfind(|block| is_distinct(key, *block)).unwrap_or(0))
    }

    fn fill(&self, key: u64, mut bytes: &mut [u8], mut offset: u64) {
        let zeros = COMPRESSIBLE_CHUNK_BYTES as u64 * self.compressible_percent / 100;
        while !bytes.is_empty() {
            let (key, block) = self.original(key, offset / self.block_bytes);
            let within = offset % self.block_bytes;
            let in_chunk = within % COMPRESSIBLE_CHUNK_BYTES as u64;
            let run_end = if in_chunk < zeros { zeros } else { COMPRESSIBLE_CHUNK_BYTES as u64 };
            let len = (run_end - in_chunk).min(self.block_bytes - within).min(bytes.len() as u64);
            let (run, rest) = bytes.split_at_mut(len as usize);
            match in_chunk < zeros {
                true => run.fill(0),
                false => Stamp::Keyed(key).fill(run, block * self.block_bytes + within),
            }
            (bytes, offset) = (rest, offset + len);
        }
    }
}

pub(crate) fn key_of(file: &Path) -> u64 {
    let name = file.file_name().unwrap_or_default().as_bytes();
    name.iter().fold(1, |key, byte| mix(key ^ u64::from(*byte)))
}

impl Stamp {
    /// `pattern` is the job's own, unless it is empty.
    pub fn new(file: &Path, pattern: &[u8], dedupe: &Dedupe) -> Self {
        match pattern {
            [] if dedupe.percent > 0 => Self::Deduplicable(key_of(file), dedupe.clone()),
            [] => Self::Keyed(key_of(file)),
            pattern => Self::Repeated(pattern.into()),
        }
    }

    pub fn fill(&self, bytes: &mut [u8], offset: u64) {
        match self {
            Self::Deduplicable(key, dedupe) => dedupe.fill(*key, bytes, offset),
            Self::Repeated(pattern) => {
                let pattern = pattern.iter().cycle().skip((offset % pattern.len() as u64) as usize);
                bytes.iter_mut().zip(pattern).for_each(|(byte, wanted)| *byte = *wanted);
            }
            Self::Keyed(key) => {
                let word = |index: u64| mix(key.wrapping_add(index)).to_le_bytes();
                let within = (offset % 8) as usize;
                let (head, rest) = bytes.split_at_mut(bytes.len().min(8 - within));
                head.copy_from_slice(&word(offset / 8)[within..][..head.len()]);
                for (part, index) in rest.chunks_mut(8).zip(offset / 8 + 1..) {
                    part.copy_from_slice(&word(index)[..part.len()]);
                }
            }
        }
    }

    pub fn check(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut wanted = [0; CHECK_BYTES];
        for (found, at) in bytes.chunks(CHECK_BYTES).zip((offset..).step_by(CHECK_BYTES)) {
            let wanted = &mut wanted[..found.len()];
            self.fill(wanted, at);
            if found != wanted {
                let same = found.iter().zip(wanted).take_while(|(a, b)| a == b).count() as u64;
                let message = format!("verify failed: byte {} is not what was written", at + same);
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
        }
        Ok(())
    }
}

fn mix(value: u64) -> u64 {
    let wide = u128::from(value) * 0xd6e8_feb8_6659_fd93;
    (wide as u64 ^ (wide >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_checks_out_in_its_own_place_and_file_only() {
        let named = |name: &str| Stamp::new(name.as_ref(), &[], &Dedupe::default());
        let (stamp, mut bytes) = (named("a/file"), vec![0; 10_000]);
        stamp.fill(&mut bytes, 3);
        for (start, end) in [(0, 1), (2, 7), (5, 13), (6, 9000)] {
            stamp.check(&bytes[start..end], 3 + start as u64).unwrap();
        }
        assert!(stamp.check(&bytes, 11).is_err());
        assert!(named("a/other").check(&bytes, 3).is_err());
        bytes[5000] ^= 1;
        assert!(stamp.check(&bytes, 3).unwrap_err().to_string().contains("byte 5003 "));
    }
}
