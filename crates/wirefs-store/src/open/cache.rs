//! Each thread's view of the files that it reads and writes, and of who may do so.
//!
//! A hit takes the thread's own lock and counts a reference of the thread's own. Other threads
//! take that lock only to close a file, which they can do while this one sleeps.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use rustix::fs::Access;
use wirefs_sys::sync::{LocalMutex, SharedRwLock};

use super::descriptor::Descriptor;
use super::node::{Direction, Node};
use super::now_ms;
use crate::files::traits::Medium;
use crate::store::Shared;
use crate::{Attributes, Context, Errno, Handle, Identity, Patience, Result};

/// How long a permission lasts before it is checked again, and so how late a local `chmod` can
/// take hold on a file that is being read or written.
const GRANT_MS: u64 = 1000;
/// How many callers a thread remembers for one file and direction.
const MAX_GRANTS: usize = 64;
/// How many files a thread remembers.
const MAX_FILES: usize = 4096;

/// A file as one thread reads it, or writes it.
#[repr(align(64))]
pub(crate) struct View {
    pub(crate) node: Arc<Node>,
    file: Arc<Descriptor>,
}

impl AsFd for View {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[derive(Clone)]
pub(super) struct Grant {
    identity: Identity,
    /// [`Node::permissions`] at the time of the check.
    permissions: u32,
    expires_ms: u64,
}

impl Grant {
    #[inline]
    fn covers(&self, caller: &Identity, node: &Node, now_ms: u64) -> bool {
        self.identity == *caller
            && now_ms < self.expires_ms
            && self.permissions == node.permissions.load(Acquire)
    }

    fn join(self, grants: &mut Vec<Self>) {
        grants.retain(|other| other.identity != self.identity);
        grants.truncate(MAX_GRANTS - 1);
        grants.insert(0, self);
    }
}

struct Way {
    view: Arc<View>,
    grants: Vec<Grant>,
    size: u64,
    mode: u32,
}

/// By [`Direction`].
type Files = FxHashMap<Handle, [Option<Way>; 2]>;

/// A file that the caller may read, or write.
pub(crate) struct Authorised {
    pub(crate) view: Arc<View>,
    /// The file's size up to a second ago.
    pub(crate) recent_size: u64,
    recent_mode: u32,
}

pub(crate) enum NodeRef {
    Viewed(Arc<View>),
    Shared(Arc<Node>),
}

impl Deref for NodeRef {
    type Target = Arc<Node>;

    #[inline]
    fn deref(&self) -> &Arc<Node> {
        match self {
            Self::Viewed(view) => &view.node,
            Self::Shared(node) => node,
        }
    }
}

impl AsFd for NodeRef {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Viewed(view) => view.as_fd(),
            Self::Shared(node) => node.as_fd(),
        }
    }
}

/// Keep one per thread.
pub struct Cache {
    files: Arc<LocalMutex<Files>>,
    store: Arc<Shared>,
}

impl Cache {
    pub(crate) fn new(store: Arc<Shared>) -> Self {
        let files = Arc::default();
        let mut all = store.nodes.caches.0.write();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&files));
        drop(all);
        Self { files, store }
    }

    #[inline]
    pub(crate) fn store(&self) -> &Shared {
        &self.store
    }

    #[inline]
    pub(crate) fn knows(&self, file: &Handle) -> bool {
        self.files.lock().contains_key(file)
    }

    #[inline]
    pub(crate) fn node(&self, file: &Handle) -> Option<NodeRef> {
        let files = self.files.lock();
        let view = &files.get(file)?.iter().flatten().next()?.view;
        view.node.touch(now_ms(), Direction::Read);
        Some(NodeRef::Viewed(Arc::clone(view)))
    }

    #[inline]
    fn granted(
        &self,
        file: &Handle,
        direction: Direction,
        caller: &Identity,
    ) -> Option<Authorised> {
        let now = now_ms();
        let files = self.files.lock();
        let way = files.get(file)?[direction as usize].as_ref()?;
        let node = &way.view.node;
        way.grants.iter().find(|grant| grant.covers(caller, node, now))?;
        node.touch(now, direction);
        Some(Authorised {
            view: Arc::clone(&way.view),
            recent_size: way.size,
            recent_mode: way.mode,
        })
    }

    fn view(&self, node: &Arc<Node>, direction: Direction) -> Option<Arc<View>> {
        let files = self.files.lock();
        let view = &files.get(&node.handle)?[direction as usize].as_ref()?.view;
        Arc::ptr_eq(&view.node, node).then(|| Arc::clone(view))
    }

    fn remember(&self, granted: &Authorised, direction: Direction, grant: Grant) {
        let node = &granted.view.node;
        let mut files = self.files.lock();
        if node.is_closing() {
            return;
        }
        if files.len() >= MAX_FILES && !files.contains_key(&node.handle) {
            files.extract_if(|_, _| true).take(MAX_FILES / 4).for_each(drop);
        }
        let way = &mut files.entry(node.handle).or_default()[direction as usize];
        way.take_if(|way| !Arc::ptr_eq(&way.view, &granted.view));
        let view = Arc::clone(&granted.view);
        let way = way.get_or_insert_with(|| Way { view, grants: Vec::new(), size: 0, mode: 0 });
        (way.size, way.mode) = (granted.recent_size, granted.recent_mode);
        grant.join(&mut way.grants);
    }
}

/// Every thread's cache.
#[derive(Default)]
pub(super) struct Caches(SharedRwLock<Vec<Weak<LocalMutex<Files>>>>);

impl Caches {
    pub(super) fn forget<'a>(&self, nodes: impl Iterator<Item = &'a Arc<Node>>) {
        let nodes: Vec<_> = nodes.collect();
        if nodes.is_empty() {
            return;
        }
        for files in self.0.read().iter().filter_map(Weak::upgrade) {
            // In small steps, so that the cache's thread never waits long.
            for some in nodes.chunks(64) {
                let mut files = files.lock();
                let forgotten: Vec<_> =
                    some.iter().filter_map(|n| files.remove(&n.handle)).collect();
                drop(files);
                drop(forgotten);
            }
        }
    }
}

impl Context<'_> {
    /// A regular file, if the caller may read it or write it.
    #[inline]
    pub(crate) fn authorise(&self, file: &Handle, direction: Direction) -> Result<Authorised> {
        self.check_export(file)?;
        let cached = self.cache.granted(file, direction, self.identity);
        let granted = cached.map_or_else(|| self.authorise_anew(file, direction), Ok)?;
        self.check_crossing(&granted.view.node.volume)?;
        if direction == Direction::Write {
            self.check_writable()?;
            self.leave_loop_to_keep_set_id(granted.recent_mode)?;
        }
        Ok(granted)
    }

    #[cold]
    fn authorise_anew(&self, file: &Handle, direction: Direction) -> Result<Authorised> {
        let node = self.regular(file)?;
        if direction == Direction::Write {
            self.check_writable()?;
        }
        let (grant, attributes) = self.grant(&node, direction)?;
        let view = match self.cache.view(&node, direction) {
            Some(view) => view,
            None => self.new_view(&node, direction)?,
        };
        node.touch(now_ms(), direction);
        let granted =
            Authorised { view, recent_size: attributes.size, recent_mode: attributes.mode };
        self.cache.remember(&granted, direction, grant);
        Ok(granted)
    }

    /// RFC 1813 §4.4: the owner may read and write whatever the mode, and to execute is to read.
    fn grant(&self, node: &Node, direction: Direction) -> Result<(Grant, Attributes)> {
        let (permissions, now) = (node.permissions.load(Acquire), now_ms());
        let attributes = self.describe(node)?;
        let grant =
            Grant { identity: self.identity.clone(), permissions, expires_ms: now + GRANT_MS };
        if [0, attributes.uid].contains(&self.store().user.uid_for(self.identity)) {
            return Ok((grant, attributes));
        }
        // An RDMA loop cannot ask the kernel as the caller, so it takes a worker's word.
        let shared = &node.grants[direction as usize];
        if self.patience == Patience::Inline
            && let Some(known) =
                shared.lock().iter().find(|known| known.covers(self.identity, node, now))
        {
            return Ok((known.clone(), attributes));
        }
        self.check_true_permission(node, direction)?;
        grant.clone().join(&mut shared.lock());
        Ok((grant, attributes))
    }

    pub(crate) fn check_io_permission(&self, node: &Node, direction: Direction) -> Result<()> {
        self.grant(node, direction).map(drop)
    }

    pub(crate) fn check_true_permission(&self, node: &Node, direction: Direction) -> Result<()> {
        let _acting = self.act_as_caller()?;
        let may = |access| wirefs_sys::files::may_access(node.as_fd(), access);
        match may(if direction == Direction::Read { Access::READ_OK } else { Access::WRITE_OK }) {
            Err(Errno::ACCESS) if direction == Direction::Read => may(Access::EXEC_OK)?,
            // A FUSE daemon may check nothing until the file is opened.
            Ok(()) if node.medium() == Medium::Remote => {
                self.store().descriptors.reopen(node, direction.flags())?;
            }
            verdict => verdict?,
        }
        Ok(())
    }

    fn new_view(&self, node: &Arc<Node>, direction: Direction) -> Result<Arc<View>> {
        let mut file = Arc::clone(self.data(node, direction)?);
        let share = &self.store().descriptors.cached;
        // Each system call counts a reference on its descriptor. While there is room, every loop
        // but the first gets one of its own, so that the loops do not pass that count around.
        if node.viewed.swap(true, SeqCst)
            && self.patience == Patience::Inline
            && share.in_use() < share.limit / 2
            && let Ok(own) = self.open_as_server(node, direction.flags())
        {
            file = share.count(own);
        }
        Ok(Arc::new(View { node: Arc::clone(node), file }))
    }
}
