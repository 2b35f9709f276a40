//! Finds the mount that holds a folder, in /proc/self/mountinfo (proc_pid_mountinfo(5)).

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::{System, number};
use crate::report::Mount;
use crate::units::KIB;

/// A folder's mount, and where in it the folder lies.
#[derive(Clone, Debug)]
pub struct Place {
    pub mount: Mount,
    pub point: PathBuf,
    /// From the mount point to the folder.
    pub within: PathBuf,
    /// The part of an NFS source that follows the host.
    pub export: Option<PathBuf>,
}

impl System {
    /// `folder` must be canonical.
    pub fn place(&self, folder: &Path) -> Option<Place> {
        let table = std::fs::read(self.0.join("proc/self/mountinfo")).ok()?;
        let places = table.split(|byte| *byte == b'\n').filter_map(|line| place(line, folder));
        // Of two mounts on one point, the later hides the earlier, as NFS hides autofs.
        let mut place = places.max_by_key(|place| place.point.components().count())?;
        let bdi = self.0.join("sys/class/bdi").join(&place.mount.device);
        place.mount.read_ahead_bytes = number::<u64>(bdi.join("read_ahead_kb")).map(|k| k * KIB);
        place.mount.connections = self.mount_stats(&place.point).map(|stats| stats.connections);
        Some(place)
    }
}

fn place(line: &[u8], folder: &Path) -> Option<Place> {
    let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
    let separator = fields.iter().skip(6).position(|field| *field == b"-")? + 6;
    let [_, _, device, _, point, flags, ..] = fields[..separator] else { return None };
    let [file_system, source, options, ..] = fields[separator + 1..] else { return None };
    let point = PathBuf::from(OsString::from_vec(unescape(point)));
    let within = folder.strip_prefix(&point).ok()?.into();
    let source = unescape(source);
    let export = source.windows(2).position(|pair| pair == b":/");
    let export = export.map(|colon| OsString::from_vec(source[colon + 1..].into()).into());
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let options = format!("{},{}", text(flags), text(options));
    let options = options.split(',').map(|option| option.split_once('=').unwrap_or((option, "")));
    let mount = Mount {
        point: point.to_string_lossy().into(),
        source: text(&source),
        file_system: text(file_system),
        options: options.map(|(name, value)| (name.into(), value.into())).collect(),
        device: text(device),
        ..Mount::default()
    };
    Some(Place { mount, point, within, export })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
pub(super) fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a & 7) << 6 | (b & 7) << 3 | c & 7);
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return bytes,
        }
    }
}
