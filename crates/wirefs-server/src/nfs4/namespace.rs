//! The one tree that a client sees: its exports, joined by pseudo folders (RFC 8881 §7).
//!
//! A pseudo folder is an ancestor of an export that the client may use. It is read-only, and shows
//! nothing but the way there. An `fsid=0` export takes the place of the root.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use wirefs_proto::nfs4::Status;
use wirefs_store::{Error, Handle, Kind};

use super::caller::Caller;
use super::stop::{Result, Stop, fail};
use crate::access::{Exported, Table, Visible};

/// Opens the handle of a pseudo folder. No handle of the store starts with it.
const PSEUDO_HANDLE_VERSION: u8 = 0x81;
const MAX_NAME_BYTES: usize = 255;

/// The handle of a pseudo folder: its version, then a hash of its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pseudo([u8; 8]);

impl Pseudo {
    /// Clients keep handles across restarts and releases, so the hash (FNV-1a) must never change.
    fn at(path: &Path) -> Self {
        let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = path.as_os_str().as_bytes().iter().fold(0xcbf2_9ce4_8422_2325, step);
        let mut bytes = hash.to_be_bytes();
        bytes[0] = PSEUDO_HANDLE_VERSION;
        Self(bytes)
    }

    pub fn fileid(self) -> u64 {
        u64::from_be_bytes(self.0) << 8 >> 8
    }
}

/// What a file handle names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    Pseudo(Pseudo),
    Real(Handle),
}

impl Node {
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match <[u8; 8]>::try_from(bytes) {
            Ok(pseudo @ [PSEUDO_HANDLE_VERSION, ..]) => Ok(Self::Pseudo(Pseudo(pseudo))),
            _ => Ok(Self::Real(Handle::from_bytes(bytes)?)),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Pseudo(Pseudo(bytes)) => bytes,
            Self::Real(handle) => handle.as_bytes(),
        }
    }
}

/// The places where a path may pass from one export to another, for any client.
#[derive(Default)]
pub struct Junctions {
    generation: u64,
    pseudo: FxHashMap<Pseudo, PathBuf>,
    /// By their last name, the paths that lie inside one export and lead to another.
    nested: FxHashMap<Vec<u8>, BTreeSet<PathBuf>>,
}

impl Junctions {
    fn of(table: &Table) -> Self {
        let mut junctions = Self { generation: table.generation(), ..Self::default() };
        junctions.pseudo.insert(Pseudo::at(Path::new("/")), "/".into());
        for path in table.exports().iter().flat_map(|exported| exported.path.ancestors()) {
            junctions.pseudo.insert(Pseudo::at(path), path.to_owned());
            if path.ancestors().skip(1).any(|outer| table.at(outer).is_some()) {
                let name = path.file_name().unwrap_or_default().as_bytes().to_vec();
                junctions.nested.entry(name).or_default().insert(path.to_owned());
            }
        }
        junctions
    }

    /// Whether `found`, which is `name` in `folder`, may be the way into another export.
    #[inline]
    pub fn may_cross(&self, folder: &Handle, name: &[u8], found: &Handle) -> bool {
        found.export() != folder.export()
            || found.kind() == Kind::Directory && self.nested.contains_key(name)
    }
}

/// One client's exports, as a tree.
pub(crate) struct View(Arc<Visible>);

impl std::ops::Deref for View {
    type Target = Visible;

    fn deref(&self) -> &Visible {
        &self.0
    }
}

impl View {
    /// Those at `path` or below it.
    fn under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Exported> {
        let exports = self.table.exports();
        let start = self.positions.partition_point(|&index| exports[index].path.as_path() < path);
        let later = self.positions[start..].iter().map(|&index| &exports[index]);
        later.take_while(move |exported| exported.path.starts_with(path))
    }

    /// The export at `path`, or else the pseudo folder that leads to one.
    fn enter(&self, path: &Path) -> Option<Node> {
        self.under(path).next().map(|first| {
            if first.path == path {
                Node::Real(first.export.root())
            } else {
                Node::Pseudo(Pseudo::at(path))
            }
        })
    }
}

impl Caller<'_, '_> {
    /// Brings `self.junctions` up to date.
    #[inline]
    pub fn refresh_junctions(&mut self) {
        let table = self.request.access.table(self.request.grants);
        if self.junctions.generation != table.generation() {
            *self.junctions = Junctions::of(table);
        }
    }

    fn view(&mut self) -> Result<Rc<View>> {
        if let Some(view) = &self.view {
            return Ok(view.clone());
        }
        let request = &mut *self.request;
        let visible = request.access.visible(request.grants, request.peer, request.patience)?;
        Ok(self.view.insert(Rc::new(View(visible))).clone())
    }

    /// Refuses a host that no export admits, and logs why.
    pub fn check_admitted(&mut self) -> Result {
        let view = self.view()?;
        if !view.positions.is_empty() {
            return Ok(());
        }
        if let Some(exported) = view.table.exports().first() {
            self.on(&exported.export.root())?;
        }
        fail(if view.table.has_pending() { Status::Delay } else { Status::Access })
    }

    pub fn root(&mut self) -> Result<Node> {
        self.root_and_path().map(|(root, _)| root)
    }

    fn root_and_path(&mut self) -> Result<(Node, PathBuf)> {
        self.check_admitted()?;
        let view = self.view()?;
        let request = &mut *self.request;
        let root = request.access.root(request.grants, request.peer, request.patience)?;
        let path = root.and_then(|id| view.table.get(id)).map_or(Path::new("/"), |it| &it.path);
        Ok((view.enter(path).ok_or(Status::Access)?, path.to_owned()))
    }

    /// Stale unless the folder leads, or may yet lead, to something for this caller.
    pub fn path_of(&mut self, folder: Pseudo) -> Result<PathBuf> {
        let view = self.view()?;
        self.refresh_junctions();
        let path = self.junctions.pseudo.get(&folder).filter(|path| view.enter(path).is_some());
        Ok(path.ok_or(if view.is_complete { Status::Stale } else { Status::Delay })?.clone())
    }

    /// Each with a cookie that lasts for as long as its name does, in the order of the cookies.
    pub fn pseudo_entries(&mut self, folder: Pseudo) -> Result<Vec<(u64, Vec<u8>, Node)>> {
        let (path, view) = (self.path_of(folder)?, self.view()?);
        let depth = path.iter().count();
        let names = view.under(&path).filter_map(|exported| exported.path.iter().nth(depth));
        let entries = names.collect::<BTreeSet<_>>().into_iter().filter_map(|name| {
            let child = path.join(name);
            let cookie = Pseudo::at(&child).fileid().max(3);
            Some((cookie, name.as_bytes().to_vec(), view.enter(&child)?))
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_unstable_by_key(|(cookie, ..)| *cookie);
        Ok(entries)
    }

    pub fn lookup(&mut self, folder: Node, name: &[u8]) -> Result<Node> {
        let found = match folder {
            Node::Pseudo(folder) => {
                check_name(name)?;
                let path = self.path_of(folder)?.join(OsStr::from_bytes(name));
                let found = self.view()?.enter(&path);
                if found.is_none() {
                    self.log_refusal(&path)?;
                }
                found
            }
            Node::Real(folder) => {
                let found = self.on(&folder)?.lookup(&folder, name).map_err(name_symlink)?;
                self.cross(&folder, name, found.handle)?
            }
        };
        found.map_or(fail(Status::NoEnt), Ok)
    }

    /// The client is told only that there is no such name, so the log must say the rest.
    fn log_refusal(&mut self, path: &Path) -> Result {
        let table = self.view()?.table.clone();
        let first = table.exports().partition_point(|exported| exported.path.as_path() < path);
        let hidden = table.exports().get(first).filter(|exported| exported.path.starts_with(path));
        match hidden.map(|exported| self.on(&exported.export.root()).map(drop)) {
            Some(waits @ Err(Stop::Park | Stop::Fail(Status::Delay))) => waits,
            _ => Ok(()),
        }
    }

    /// What the caller sees where the store has `found`. `None` is an export that it may not use.
    pub fn cross(&mut self, folder: &Handle, name: &[u8], found: Handle) -> Result<Option<Node>> {
        self.refresh_junctions();
        if !self.junctions.may_cross(folder, name, &found) {
            return Ok(Some(Node::Real(found)));
        }
        let view = self.view()?;
        if found.export() != folder.export() {
            return Ok(view.table.get(found.export()).and_then(|it| view.enter(&it.path)));
        }
        let Some(path) = self.nested_path(folder, name)? else {
            return Ok(Some(Node::Real(found)));
        };
        Ok(Some(match view.enter(&path) {
            Some(export @ Node::Real(_)) => export,
            Some(pseudo) if found.fsid() == folder.fsid() && self.is_mounted_on(&path)? => pseudo,
            _ => Node::Real(found),
        }))
    }

    /// The path of `name` in `folder`, if it is a junction.
    fn nested_path(&mut self, folder: &Handle, name: &[u8]) -> Result<Option<PathBuf>> {
        let view = self.view()?;
        let outer = view.table.get(folder.export()).ok_or(Status::Stale)?;
        let way = match self.on(folder)?.path_within_export(folder) {
            // Moved out of the export.
            Err(Error::Stale) => return Ok(None),
            way => way?,
        };
        let path = outer.path.join(way).join(OsStr::from_bytes(name));
        Ok(self.junctions.nested.get(name).is_some_and(|it| it.contains(&path)).then_some(path))
    }

    fn is_mounted_on(&self, path: &Path) -> Result<bool> {
        self.need_worker()?;
        let device = |path: &Path| path.symlink_metadata().map(|it| it.dev()).ok();
        Ok(device(path) != path.parent().and_then(device))
    }

    /// Above an export's root lies what the caller would find by walking down to it.
    pub fn parent(&mut self, folder: Node) -> Result<Node> {
        let path = match folder {
            Node::Pseudo(folder) => self.path_of(folder)?,
            Node::Real(folder) => {
                if let Some(parent) = self.on(&folder)?.parent(&folder).map_err(name_symlink)? {
                    return Ok(Node::Real(parent.handle));
                }
                self.view()?.table.get(folder.export()).ok_or(Status::Stale)?.path.clone()
            }
        };
        let (root, root_path) = self.root_and_path()?;
        let way = path.parent().and_then(|parent| parent.strip_prefix(root_path).ok());
        way.ok_or(Status::NoEnt)?.iter().try_fold(root, |at, name| self.lookup(at, name.as_bytes()))
    }
}

/// A walk that meets a symbolic link has a status of its own (RFC 8881 §18.13.4).
pub fn name_symlink(error: Error) -> Stop {
    match error {
        Error::NotDirectory(Kind::Symlink) => Status::Symlink.into(),
        other => other.into(),
    }
}

/// For pseudo folders. The store checks the names that reach it.
fn check_name(name: &[u8]) -> Result {
    match name {
        b"" => fail(Status::Inval),
        b"." | b".." => fail(Status::BadName),
        _ if name.contains(&b'/') || name.contains(&0) => fail(Status::BadName),
        _ if name.len() > MAX_NAME_BYTES => fail(Status::NameTooLong),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pseudo_handles_are_those_that_clients_have_stored() {
        assert_eq!(Pseudo::at(Path::new("/")).0, 0x8163_a24c_8601_89fe_u64.to_be_bytes());
    }
}
