//! What a command-line argument names.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, percent_decode_str, percent_encode};
use wirefs_client::Url;

use crate::failure::{Failure, Result};

#[derive(Clone, Debug)]
pub enum Location {
    /// `-`: standard input or output.
    Standard,
    Local(PathBuf),
    Remote {
        url: Box<Url>,
        /// The path ended in `.` or `..`, which a parsed URL no longer shows.
        ends_in_dots: bool,
        /// The path as a pattern, if it may be one. A backslash makes the next byte plain.
        pattern: Option<PathBuf>,
    },
}

fn ends_in_dots(path: &[u8]) -> bool {
    matches!(path.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty()), Some(b"." | b".."))
}

/// A wildcard that is written with `%` stands for itself.
fn pattern_of(address: &str) -> Result<Option<PathBuf>, wirefs_client::Error> {
    let path = address.splitn(4, '/').nth(3).unwrap_or_default();
    if !path.contains(['*', '[', '{']) {
        return Ok(None);
    }
    let mut escaped = String::from("nfs://host/");
    for (at, letter) in path.char_indices() {
        let code = path.get(at..at + 3).unwrap_or_default().to_ascii_uppercase();
        let is_plain = ["%2A", "%2C", "%3F", "%5B", "%5C", "%5D", "%7B", "%7D"].contains(&&*code);
        escaped.extend((is_plain || letter == '\\').then_some('\\').into_iter().chain([letter]));
    }
    Ok(Some(escaped.parse::<Url>()?.path))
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
                let (url, pattern) = (Box::new(text.parse()?), pattern_of(path)?);
                let path: Vec<u8> = percent_decode_str(path).collect();
                Self::Remote { url, ends_in_dots: ends_in_dots(&path), pattern }
            }
            _ => Self::Local(argument.into()),
        })
    }

    pub(crate) fn url(&self) -> Result<&Url> {
        match self {
            Self::Remote { url, .. } => Ok(url),
            _ => Err(Failure::new(&self.shown(), ErrorKind::InvalidInput, "not an nfs:// URL")),
        }
    }

    /// The same URL with the plain `path`, which its pattern has matched.
    pub(crate) fn with_path(&self, path: PathBuf) -> Self {
        let mut location = self.clone();
        if let Self::Remote { url, pattern, .. } = &mut location {
            (url.path, *pattern) = (path, None);
        }
        location
    }

    pub fn path(&self) -> &Path {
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
    pub fn shown(&self) -> PathBuf {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::printable;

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
