//! Errors that name their file, and how names are shown.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// `name` as text that is safe on a terminal and stands for no other name.
pub fn printable(name: &OsStr) -> String {
    let reorders = |letter| matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut text = String::new();
    for chunk in name.as_bytes().utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_control() || reorders(letter) || letter == '\\' {
                let _ = write!(text, "{}", letter.to_string().as_bytes().escape_ascii());
            } else {
                text.push(letter);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

/// An error, and the file that it concerns.
#[derive(Debug, thiserror::Error)]
pub struct Failure {
    path: PathBuf,
    cause: io::Error,
}

impl Failure {
    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }

    pub(crate) fn reworded(self, words: impl FnOnce(&io::Error) -> String) -> Self {
        Self::new(&self.path, self.kind(), &words(&self.cause))
    }

    /// The same, with a kind that no caller excuses.
    pub(crate) fn unexpected(self) -> Self {
        match self.kind() {
            io::ErrorKind::NotFound => Self { cause: io::Error::other(self.cause), ..self },
            _ => self,
        }
    }

    pub fn new(path: &Path, kind: io::ErrorKind, cause: &str) -> Self {
        Self { path: path.into(), cause: io::Error::new(kind, cause) }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", printable(self.path.as_os_str()), self.cause)
    }
}

/// NFSv4 hides the exports that a client may not use, so a refused one looks like a missing name.
pub(crate) fn missing_or_hidden(error: wirefs_client::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::NotFound => {
            io::Error::new(kind, format!("{error}, or it is not exported to this host"))
        }
        _ => error.into(),
    }
}

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Failure { path: path.into(), cause: cause.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_text_reaches_the_terminal() {
        let name = OsStr::from_bytes(b"gr\xc3\xb6\xc3\x9fe \x1b[2J\n\xc2\x9b\xff\\\xe2\x80\xae");
        assert_eq!(printable(name), r"größe \x1b[2J\n\xc2\x9b\xff\\\xe2\x80\xae");
    }
}
