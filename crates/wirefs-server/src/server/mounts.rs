//! The host's mounts, as procfs lists them. Reading that touches no disk.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

pub(super) const MOUNTINFO: &str = "/proc/self/mountinfo";

pub(super) struct Mounted {
    pub id: String,
    pub path: PathBuf,
    pub file_system: String,
}

pub(super) fn all() -> Vec<Mounted> {
    let text = std::fs::read(MOUNTINFO).unwrap_or_default();
    let read = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let text = |field| String::from_utf8_lossy(field).into_owned();
        let (id, path) = (text(fields.next()?), unescaped(fields.nth(3)?));
        Some(Mounted { id, path, file_system: text(fields.skip_while(|it| *it != b"-").nth(1)?) })
    };
    text.split(|&byte| byte == b'\n').filter_map(read).collect()
}

/// Every backslash there starts three octal digits (proc_pid_mountinfo(5)).
fn unescaped(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// This process's descriptors, and whether each is on FUSE.
pub(super) fn descriptors() -> Vec<(i32, bool)> {
    let is_fuse = |mounted: &Mounted| mounted.file_system.starts_with("fuse");
    let fuse: Vec<_> = all().into_iter().filter(is_fuse).map(|mounted| mounted.id).collect();
    let classify = |entry: std::fs::DirEntry| {
        let info = std::fs::read_to_string(entry.path()).ok()?;
        let mount = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
        Some((entry.file_name().to_str()?.parse().ok()?, fuse.iter().any(|id| id == mount)))
    };
    std::fs::read_dir("/proc/self/fdinfo")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(classify)
        .collect()
}
