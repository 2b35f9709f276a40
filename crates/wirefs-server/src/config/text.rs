//! Reading configuration files as editors save them.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// One line of a file, without its ending.
pub(super) struct Line<'a> {
    pub number: usize,
    pub text: &'a [u8],
    pub ends_in_cr: bool,
}

/// Splits at LF, CR LF or CR, after any byte-order mark.
pub(super) fn lines(text: &[u8]) -> Result<Vec<Line<'_>>, &'static str> {
    if text.contains(&0) {
        return Err("the file holds NUL bytes, as UTF-16 does; save it as UTF-8");
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let mut lines = Vec::new();
    for whole in text.split(|&byte| byte == b'\n') {
        let ends_in_cr = whole.contains(&b'\r');
        for text in whole.strip_suffix(b"\r").unwrap_or(whole).split(|&byte| byte == b'\r') {
            lines.push(Line { number: lines.len() + 1, text, ends_in_cr });
        }
    }
    Ok(lines)
}

/// The visible files in `folder` that end in `.extension`, in the order in which they apply.
pub(super) fn drop_ins(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let listing = match std::fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listing => listing?,
    };
    let mut files = Vec::new();
    for entry in listing {
        let entry = entry?;
        let hidden = entry.file_name().as_bytes().starts_with(b".");
        if !hidden && entry.path().extension() == Some(OsStr::new(extension)) {
            files.push(entry.path());
        }
    }
    files.sort_by_cached_key(|file| natural_order(file));
    Ok(files)
}

/// nfs-utils sorts with versionsort(3), which puts `9-a` before `10-a`.
fn natural_order(file: &Path) -> Vec<u8> {
    const WIDTH: usize = 20;
    let runs =
        file.as_os_str().as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let mut key = Vec::new();
    for run in runs {
        if run[0].is_ascii_digit() {
            key.resize(key.len() + WIDTH.saturating_sub(run.len()), b'0');
        }
        key.extend_from_slice(run);
    }
    key
}

/// A path as exports(5) would spell it between quotes, which is also safe to print.
pub(crate) fn escaped(path: &Path) -> String {
    let octal = |bytes: &[u8]| bytes.iter().map(|byte| format!("\\{byte:03o}")).collect::<String>();
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_control() || matches!(letter, '"' | '\\') {
                text += &octal(letter.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(letter);
            }
        }
        text += &octal(chunk.invalid());
    }
    text
}
