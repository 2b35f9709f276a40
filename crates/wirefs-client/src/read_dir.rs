//! Listing a folder, one reply at a time.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStringExt;

use crate::paths::Namespace;
use crate::protocol::{Cursor, Listed, Named};
use crate::server::Object;
use crate::{Error, Metadata, Node, Result};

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
    namespace: Namespace,
    dir: Object,
    entries: VecDeque<Listed>,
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
    pub(crate) fn new(namespace: Namespace, dir: Object) -> Self {
        Self { namespace, dir, entries: VecDeque::new(), next: Some(Cursor::default()) }
    }

    /// The next entry, or `None` after the last.
    pub async fn next_entry(&mut self) -> Result<Option<DirEntry>> {
        while self.advance(false).await? {
            let metadata = match self.entries[0].metadata.take() {
                Some(metadata) => Ok(Some(metadata)),
                None => self.look_up().await.map(|node| node.map(|node| node.found.metadata)),
            };
            if let (name, Some(metadata)) = (self.pop_name(), metadata?) {
                return Ok(Some(DirEntry { name, metadata }));
            }
        }
        Ok(None)
    }

    /// As [`next_entry`](Self::next_entry), with the entry's handle. The listing carries handles,
    /// which costs the server a little more for each name, and the client no round trip.
    pub async fn next_node(&mut self) -> Result<Option<(OsString, Node)>> {
        while self.advance(true).await? {
            let Listed { handle, metadata, .. } = &mut self.entries[0];
            let node = match handle.take().zip(metadata.take()) {
                Some((handle, metadata)) => {
                    let found = self.dir.beside(Named { handle, metadata });
                    Ok(Some(Node { namespace: self.namespace.clone(), found }))
                }
                None => self.look_up().await,
            };
            if let (name, Some(node)) = (self.pop_name(), node?) {
                return Ok(Some((name, node)));
            }
        }
        Ok(None)
    }

    /// Brings an entry to report to the front of the queue, unless the folder has no more.
    async fn advance(&mut self, with_handles: bool) -> Result<bool> {
        loop {
            if let Some(entry) = self.entries.front() {
                match is_listed(&entry.name) {
                    Ok(true) => return Ok(true),
                    listed => _ = (self.entries.pop_front(), listed?),
                }
                continue;
            }
            let Some(cursor) = self.next else { return Ok(false) };
            let page = self.dir.protocol().list(&self.dir.handle, cursor, with_handles).await?;
            if page.next.is_some_and(|next| next.cookie == cursor.cookie) {
                let message = "the server's listing does not move on";
                return Err(Error::new(ErrorKind::InvalidData, message));
            }
            (self.entries, self.next) = (page.entries.into(), page.next);
        }
    }

    /// The front entry stays queued meanwhile, so that dropping this future loses none.
    async fn look_up(&self) -> Result<Option<Node>> {
        match Box::pin(self.dir.lookup(&self.entries[0].name)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => Ok(Some(Node { namespace: self.namespace.clone(), found: found? })),
        }
    }

    fn pop_name(&mut self) -> OsString {
        OsString::from_vec(self.entries.pop_front().expect("an entry is in front").name)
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
