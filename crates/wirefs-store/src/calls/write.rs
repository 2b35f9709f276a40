//! Writing and committing.

use rustix::io::pwrite;

use crate::files::traits::Medium;
use crate::identity::Acting;
use crate::open::cache::{Authorised, View};
use crate::open::node::{Direction, Node};
use crate::open::parallel::MIN_PARALLEL_BYTES;
use crate::{Attributes, Context, Errno, Error, Handle, Result};

/// What a write has made safe from a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stability {
    /// Nothing until a commit.
    Unstable,
    /// The data, and what it takes to find it.
    Data,
    /// The data and all attributes.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub count: usize,
    pub stability: Stability,
    pub verifier: [u8; 8],
    /// Those after the write, if asked for.
    pub attributes: Option<Attributes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Committed {
    pub verifier: [u8; 8],
    pub attributes: Attributes,
}

impl Context<'_> {
    /// Writes all of `data`, or as much as went in before an error.
    pub fn write(
        &self,
        file: &Handle,
        offset: u64,
        data: &[u8],
        stability: Stability,
        attributes: bool,
    ) -> Result<Written> {
        let Authorised { view, recent_size, .. } = self.authorise(file, Direction::Write)?;
        let node = &*view.node;
        check_range(offset, data.len() as u64)?;
        self.leave_loop_if(node.medium() != Medium::Memory)?;
        // Taken first: if a sync fails meanwhile, this data may be among what it lost.
        let (verifier, mark) = (self.store().verifier.get(), node.syncs.mark());
        let writes_behind = stability == Stability::Unstable
            && self.must_sync(node)
            && view.wants_write_behind(&(offset..offset + data.len() as u64));
        let count = match data {
            [] => 0,
            _ if data.len() >= MIN_PARALLEL_BYTES && node.medium() == Medium::Memory => {
                self.change_data(node, || self.write_in_parallel(&view, offset, data))?
            }
            _ => self.change_data(node, || write_all(&view, offset, data))?,
        };
        if writes_behind {
            view.write_behind(offset..offset + count as u64, recent_size);
        }
        self.sync_since(node, stability, mark)?;
        let attributes = attributes.then(|| self.describe_through(node, &*view)).transpose()?;
        Ok(Written { count, stability: self.reached(node, stability), verifier, attributes })
    }

    /// Makes the whole file stable.
    pub fn commit(&self, file: &Handle) -> Result<Committed> {
        let node = self.regular(file)?;
        self.sync(&node, Stability::File)?;
        Ok(Committed { verifier: self.store().verifier.get(), attributes: self.describe(&node)? })
    }

    /// A file in memory is as stable as it will ever be, and saying so spares the client a commit.
    #[inline]
    pub(super) fn reached(&self, node: &Node, asked: Stability) -> Stability {
        if node.medium() == Medium::Memory { Stability::File } else { asked }
    }

    /// Runs a system call that changes a file's data, under the caller's quota and so that set-ID
    /// bits are cleared.
    #[inline]
    pub(super) fn change_data<T>(
        &self,
        node: &Node,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let store = self.store();
        let acting = match node.medium() {
            Medium::Memory => store.user.limit_powers_to(self.identity).map(|()| Acting::default()),
            Medium::Disk => store.user.act_as_user_alone(self.identity),
            Medium::Remote => self.act_as_caller(),
        }?;
        let outcome = call();
        drop(acting);
        self.note_change(node);
        if self.must_sync(node) {
            node.syncs.set_dirty();
        }
        // Some file systems tell a writer, and no later sync, that earlier data was lost.
        match outcome {
            Err(Error::Os(Errno::IO)) => store.verifier.change(),
            Err(Error::Os(Errno::NOSPC | Errno::DQUOT)) if node.medium() == Medium::Remote => {
                store.verifier.change();
            }
            _ => {}
        }
        outcome
    }
}

pub(super) fn check_range(offset: u64, length: u64) -> Result<()> {
    match offset.checked_add(length) {
        Some(end) if end <= i64::MAX as u64 => Ok(()),
        _ => Err(Errno::FBIG.into()),
    }
}

pub(crate) fn write_all(file: &View, offset: u64, data: &[u8]) -> Result<usize> {
    let mut count = 0;
    while count < data.len() {
        match pwrite(file, &data[count..], offset + count as u64) {
            Ok(0) => return Err(Errno::IO.into()),
            Ok(more) => count += more,
            Err(Errno::INTR) => {}
            // The client sends the rest again, and hears the error then.
            Err(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) if count > 0 => break,
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(count)
}
