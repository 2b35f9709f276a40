//! The failures that a workload goes on after.

use std::io;

use rustix::io::Errno;

use crate::picker::Direction;

/// fio's `continue_on_error` and `ignore_error`: for reads, for writes, and for verifying.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tolerance {
    pub continues: [bool; 3],
    /// Each list that is not empty takes the place of EIO and EILSEQ.
    pub ignored: [Vec<Errno>; 3],
}

impl Tolerance {
    pub fn allows(&self, direction: Direction, errno: Errno) -> bool {
        let kind = if errno == Errno::ILSEQ { 2 } else { direction as usize };
        match &self.ignored[kind][..] {
            [] => self.continues[kind] && matches!(errno, Errno::IO | Errno::ILSEQ),
            ignored => ignored.contains(&errno),
        }
    }
}

pub(crate) fn is_full(errno: Errno) -> bool {
    matches!(errno, Errno::NOSPC | Errno::DQUOT)
}

/// As in fio, wrong contents are EILSEQ.
pub(crate) fn errno_of(error: &io::Error) -> Errno {
    let of_client = error.get_ref().and_then(|inner| inner.downcast_ref::<wirefs_client::Error>());
    match (of_client.map(wirefs_client::Error::errno).or(error.raw_os_error()), error.kind()) {
        (Some(number), _) => Errno::from_raw_os_error(number),
        (None, io::ErrorKind::InvalidData) => Errno::ILSEQ,
        (None, io::ErrorKind::InvalidInput) => Errno::INVAL,
        (None, _) => Errno::IO,
    }
}
