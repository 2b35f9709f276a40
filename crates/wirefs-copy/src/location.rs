//! What a command-line argument names, and how names are shown.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, percent_decode_str, percent_encode};
use wirefs_client::Url;

#[derive(Clone, Debug)]
pub enum Location {
    /// `-`: standard input or output.
    Standard,
    Local(PathBuf),
    Remote {
        url: Box<Url>,
        /// The path ended in `.` or `..`, which a parsed URL no longer shows.
        ends_in_dots: bool,
    },
}

fn ends_in_dots(path: &[u8]) -> bool {
    matches!(path.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty()), Some(b"." | b".."))
}

impl Location {
    /// Anything that starts with `nfs:` or another scheme is taken for a URL, so that a mistyped
    /// one is never a local name.
    pub fn parse(argument: &OsStr) -> Result<Self, wirefs_client::Error> {
        let text = percent_encode(argument.as_bytes(), &AsciiSet::EMPTY).to_string();
        let is_url = text.split_once(':').is_some_and(|(scheme, rest)| {
            let is_word = scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
            scheme.eq_ignore_ascii_case("nfs") || is_word && rest.starts_with("//")
        });
        Ok(match text.as_str() {
            "-" => Self::Standard,
            _ if is_url => {
                let path = text.split('?').next().unwrap_or_default();
                let path: Vec<u8> = percent_decode_str(path).collect();
                Self::Remote { url: Box::new(text.parse()?), ends_in_dots: ends_in_dots(&path) }
            }
            _ => Self::Local(argument.into()),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Standard => Path::new(""),
            Self::Local(path) => path,
            Self::Remote { url, .. } => &url.path,
        }
    }

    /// The name that a copy gets in a folder. A path that ends in dots stands for its contents.
    pub(crate) fn name(&self) -> Option<&OsStr> {
        let is_contents = matches!(self, Self::Remote { ends_in_dots: true, .. })
            || ends_in_dots(self.path().as_os_str().as_bytes());
        self.path().file_name().filter(|_| !is_contents)
    }

    pub(crate) fn ends_in_slash(&self) -> bool {
        self.path().as_os_str().as_bytes().ends_with(b"/")
    }

    /// What stands for it in messages.
    pub(crate) fn shown(&self) -> PathBuf {
        match self {
            Self::Standard => "-".into(),
            Self::Local(path) => path.clone(),
            Self::Remote { url, .. } => {
                let mut server = Url::new(url.host.clone(), "/");
                server.port = url.port;
                Path::new(&server.to_string()).join(url.path.strip_prefix("/").unwrap_or(&url.path))
            }
        }
    }
}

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

    pub(crate) fn new(path: &Path, kind: io::ErrorKind, cause: &str) -> Self {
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

    #[test]
    fn a_mistyped_url_is_not_a_local_name() {
        for wrong in ["nfs:/host/a", "NFS:host", "nsf://host/a", "https://host/a"] {
            assert!(Location::parse(wrong.as_ref()).is_err(), "{wrong}");
        }
        for local in ["./nfs:/a", "12:30", "a/b://c"] {
            assert!(matches!(Location::parse(local.as_ref()), Ok(Location::Local(_))), "{local}");
        }
    }

    #[test]
    fn dots_stand_for_contents() {
        let name = |text: &str| Location::parse(text.as_ref()).unwrap().name().map(printable);
        for text in ["a/b/", "nfs://host/a/b/?version=3"] {
            assert_eq!(name(text).as_deref(), Some("b"));
        }
        for text in [".", "a/.", "a/b/..", "nfs://host/a/./?version=3", "nfs://host/"] {
            assert_eq!(name(text), None, "{text}");
        }
    }
}
