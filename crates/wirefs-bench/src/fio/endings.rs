//! The values that say when a job ends, and what does not end it.

use rustix::io::Errno;

use super::values::{Parsed, Value, choice_of};
use crate::steady::Criterion;
use crate::workload::Reach;

pub(super) const REACHES: &[(&str, Reach)] =
    &[("group", Reach::Group), ("stonewall", Reach::Running), ("all", Reach::All)];

/// For reads, for writes, and for verifying.
pub(super) const ERROR_KINDS: &[(&str, [bool; 3])] = &[
    ("none", [false; 3]),
    ("0", [false; 3]),
    ("read", [true, false, false]),
    ("write", [false, true, false]),
    ("io", [true, true, false]),
    ("verify", [false, false, true]),
    ("all", [true; 3]),
    ("1", [true; 3]),
];

/// Whether each counts bytes, and whether it judges the slope.
const CRITERIA: &[(&str, (bool, bool))] = &[
    ("iops", (false, false)),
    ("iops_slope", (false, true)),
    ("bw", (true, false)),
    ("bw_slope", (true, true)),
];

#[rustfmt::skip]
const ERRNO_NAMES: &[(&str, Errno)] = &[
    ("EPERM", Errno::PERM), ("EIO", Errno::IO), ("EAGAIN", Errno::AGAIN), ("ENOMEM", Errno::NOMEM),
    ("EACCES", Errno::ACCESS), ("EINVAL", Errno::INVAL), ("EFBIG", Errno::FBIG),
    ("ENOSPC", Errno::NOSPC), ("EROFS", Errno::ROFS), ("EILSEQ", Errno::ILSEQ),
    ("ETIMEDOUT", Errno::TIMEDOUT), ("ESTALE", Errno::STALE), ("EDQUOT", Errno::DQUOT),
];

impl Value<'_> {
    /// `iops:2`, `bw:1M` or `bw_slope:0.1%`
    pub fn criterion(&mut self) -> Parsed<Criterion> {
        let ((counts_bytes, judges_slope), limit) = self.modified_choice(CRITERIA)?;
        let limit = limit.ok_or("needs a limit, as in iops:2%")?;
        let percent = limit.strip_suffix('%');
        let limit = match percent.unwrap_or(&limit).parse() {
            Ok(limit @ 0.0..) => limit,
            _ => self.size_of(&limit)? as f64,
        };
        Ok(Criterion { counts_bytes, judges_slope, limit, is_relative: percent.is_some() })
    }

    /// `EAGAIN,ENOSPC:122`: those of reads, of writes, and of verifying.
    pub fn errno_lists(&self) -> Parsed<[Vec<Errno>; 3]> {
        let errno = |text: &str| match text.parse() {
            Ok(number @ 1..4096) => Ok(Errno::from_raw_os_error(number)),
            _ => choice_of(text, ERRNO_NAMES).map_err(|known| known + ", and numbers"),
        };
        let mut lists = self.text()?.split(',');
        let mut list = || {
            let names = lists.next().unwrap_or_default().split(':').filter(|it| !it.is_empty());
            names.map(errno).collect::<Parsed<_>>()
        };
        Ok([list()?, list()?, list()?])
    }
}
