//! Listing a folder, one reply at a time.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use crate::connect::Server;
use crate::protocol::{Cursor, Handle, Place};
use crate::{Error, Metadata, Result};

/// A name in a folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DirEntry {
    /// Never empty, `.` or `..`, and free of `/` and NUL, whatever the server sent.
    pub name: OsString,
    /// Of the entry itself: a symbolic link is not followed.
    pub metadata: Metadata,
}

/// A listing in progress, in the server's order.
pub struct ReadDir {
    server: Arc<Server>,
    dir: Handle,
    entries: VecDeque<(Vec<u8>, Option<Metadata>)>,
    next: Option<Cursor>,
}

/// Whether `name` is one to report. An error if no file could have it.
fn is_listed(name: &[u8]) -> Result<bool> {
    if name.is_empty() || name.contains(&b'/') || name.contains(&0) {
        let message = format!("the server listed the impossible name \"{}\"", name.escape_ascii());
        return Err(Error::new(ErrorKind::InvalidData, message));
    }
    Ok(name != b"." && name != b"..")
}

impl ReadDir {
    pub(crate) fn new(server: Arc<Server>, dir: Handle) -> Self {
        Self { server, dir, entries: VecDeque::new(), next: Some(Cursor::default()) }
    }

    /// The next entry, or `None` after the last.
    pub async fn next_entry(&mut self) -> Result<Option<DirEntry>> {
        let protocol = &self.server.namespace.protocol;
        loop {
            let Some((name, metadata)) = self.entries.front_mut() else {
                let Some(cursor) = self.next else { return Ok(None) };
                let page = protocol.list(&self.dir, cursor).await?;
                if page.next.is_some_and(|next| next.cookie == cursor.cookie) {
                    let message = "the server's listing does not move on";
                    return Err(Error::new(ErrorKind::InvalidData, message));
                }
                (self.entries, self.next) = (page.entries.into(), page.next);
                continue;
            };
            // The entry stays queued meanwhile, so that dropping this future loses none.
            let found = match (is_listed(name), metadata.take()) {
                (Ok(true), None) => match protocol.lookup(Place { dir: &self.dir, name }).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                    found => found.map(|node| Some(node.metadata)),
                },
                (listed, metadata) => listed.map(|listed| metadata.filter(|_| listed)),
            };
            let name = OsString::from_vec(std::mem::take(name));
            self.entries.pop_front();
            if let Some(metadata) = found? {
                return Ok(Some(DirEntry { name, metadata }));
            }
        }
    }
}

impl fmt::Debug for ReadDir {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ReadDir").field("next", &self.next).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_listed_name_can_lead_out_of_its_folder() {
        for name in [&b""[..], b"../up", b"/etc/passwd", b"a/b", b"cut\0off"] {
            assert_eq!(is_listed(name).unwrap_err().kind(), ErrorKind::InvalidData);
        }
        assert!(!is_listed(b".").unwrap() && !is_listed(b"..").unwrap());
        assert!(is_listed(b"...").unwrap());
    }
}
