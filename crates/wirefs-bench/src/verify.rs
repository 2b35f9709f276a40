//! Contents that can be checked. Each byte depends only on its file's name and its offset, so
//! writes may overlap and land in any order, and a later run can check an earlier one's.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const CHECK_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) enum Stamp {
    Keyed(u64),
    Repeated(Vec<u8>),
}

impl Stamp {
    /// `pattern` is the job's own, unless it is empty.
    pub fn new(file: &Path, pattern: &[u8]) -> Self {
        let name = file.file_name().unwrap_or_default().as_bytes();
        match pattern {
            [] => Self::Keyed(name.iter().fold(1, |key, byte| mix(key ^ u64::from(*byte)))),
            pattern => Self::Repeated(pattern.into()),
        }
    }

    pub fn fill(&self, bytes: &mut [u8], offset: u64) {
        match self {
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
        let (stamp, mut bytes) = (Stamp::new("a/file".as_ref(), &[]), vec![0; 10_000]);
        stamp.fill(&mut bytes, 3);
        for (start, end) in [(0, 1), (2, 7), (5, 13), (6, 9000)] {
            stamp.check(&bytes[start..end], 3 + start as u64).unwrap();
        }
        assert!(stamp.check(&bytes, 11).is_err());
        assert!(Stamp::new("a/other".as_ref(), &[]).check(&bytes, 3).is_err());
        bytes[5000] ^= 1;
        assert!(stamp.check(&bytes, 3).unwrap_err().to_string().contains("byte 5003 "));
    }
}
