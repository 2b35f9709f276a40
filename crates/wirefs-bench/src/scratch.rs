//! Chooses each stream's file, and remembers which files are ours to overwrite and to remove.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::folder::{self, Folder, Kind, Purpose};
use crate::target::Target;
use crate::workload::Workload;

/// How many other names are tried when a stream's usual one belongs to someone else.
const SPARE_NAMES: u32 = 100;

struct Made {
    target: Target,
    name: PathBuf,
    file_id: u64,
    /// The file holds written data up to here.
    filled_bytes: u64,
    keep: bool,
}

/// The files that this program created, by their full names.
#[derive(Default)]
pub(crate) struct Scratch(BTreeMap<PathBuf, Made>);

pub(crate) struct Chosen {
    pub name: PathBuf,
    pub bytes: u64,
    pub is_scratch: bool,
}

pub(crate) struct Site<'a> {
    pub target: &'a Target,
    pub folder: &'a dyn Folder,
}

impl Scratch {
    /// The file that the user named, made if it is missing.
    pub fn named(&mut self, site: &Site, name: &Path, workload: &Workload) -> Result<Chosen> {
        if let Some(ours) = self.ours(site.folder, name)? {
            return Ok(ours);
        }
        match site.folder.find(name)? {
            Some(entry) if entry.kind == Kind::Data => {
                Ok(Chosen { name: name.to_owned(), bytes: entry.bytes, is_scratch: false })
            }
            Some(_) => Err(workload.invalid(format!(
                "{} is neither a file nor a device",
                site.folder.full_name(name).display()
            ))),
            None => site.folder.named("create", name, self.create(site, name, workload)),
        }
    }

    /// A file of our own, under the usual name if that is free. Someone else's file of that name
    /// is used only to read, and only if it holds `needed_bytes`.
    pub fn unnamed(
        &mut self,
        site: &Site,
        usual: &Path,
        workload: &Workload,
        needed_bytes: u64,
    ) -> Result<Chosen> {
        let spare = |number| {
            let mut name = usual.as_os_str().to_owned();
            name.push(format!(".wirefs-{number}"));
            PathBuf::from(name)
        };
        let names = || [usual.to_owned()].into_iter().chain((1..=SPARE_NAMES).map(spare));
        for name in names() {
            if let Some(ours) = self.ours(site.folder, &name)? {
                return Ok(ours);
            }
        }
        if !workload.pattern.writes()
            && let Some(entry) = site.folder.find(usual)?
            && entry.kind == Kind::Data
            && entry.bytes >= needed_bytes
        {
            return Ok(Chosen { name: usual.to_owned(), bytes: entry.bytes, is_scratch: false });
        }
        for name in names() {
            match self.create(site, &name, workload) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => return site.folder.named("create", &name, result),
            }
        }
        site.folder.named("create", usual, Err(io::ErrorKind::AlreadyExists.into()))
    }

    /// The file, if we made it and nobody has put another in its place.
    fn ours(&self, folder: &dyn Folder, name: &Path) -> Result<Option<Chosen>> {
        let Some(made) = self.0.get(&folder.full_name(name)) else { return Ok(None) };
        let entry = folder.find(name)?.filter(|entry| entry.file_id == made.file_id);
        Ok(entry.map(|entry| Chosen {
            name: name.to_owned(),
            bytes: entry.bytes,
            is_scratch: true,
        }))
    }

    fn create(&mut self, site: &Site, name: &Path, workload: &Workload) -> io::Result<Chosen> {
        site.folder.create(name)?;
        let made = Made {
            target: site.target.clone(),
            name: name.to_owned(),
            file_id: site.folder.entry(name)?.file_id,
            filled_bytes: 0,
            keep: workload.keep_files,
        };
        self.0.insert(site.folder.full_name(name), made);
        Ok(Chosen { name: name.to_owned(), bytes: 0, is_scratch: true })
    }

    /// Notes a write to a file. Several must come in the order of their starts.
    pub fn wrote(&mut self, folder: &dyn Folder, name: &Path, range: &Range<u64>) {
        if let Some(made) = self.0.get_mut(&folder.full_name(name))
            && range.start <= made.filled_bytes
        {
            made.filled_bytes = made.filled_bytes.max(range.end);
        }
    }

    /// Cuts a file of ours back to what was written, so that no later run reads holes for data.
    pub fn trim(&self, folder: &dyn Folder, name: &Path) -> Result<()> {
        if let Some(ours) = self.ours(folder, name)?
            && let Some(made) = self.0.get(&folder.full_name(name))
            && ours.bytes > made.filled_bytes
            && !made.keep
        {
            folder.named("shorten", name, folder.set_len(name, made.filled_bytes))?;
        }
        Ok(())
    }

    /// Removes every file that it can, and names those that it cannot.
    pub fn remove_all(&mut self) -> Result<()> {
        let mut failures = Vec::new();
        let mut opened: Option<(&Target, Result<Box<dyn Folder>>)> = None;
        for (full_name, made) in self.0.iter().filter(|(_, made)| !made.keep) {
            opened.take_if(|(target, _)| **target != made.target);
            let (_, folder) = opened.get_or_insert_with(|| {
                (&made.target, folder::open(&made.target, Purpose::Housekeeping).map(|open| open.0))
            });
            let result = match folder {
                Ok(folder) => self.remove(&**folder, &made.name).map_err(|error| error.causes()),
                Err(error) => Err(error.causes()),
            };
            failures.extend(result.err().map(|cause| (full_name.display().to_string(), cause)));
        }
        self.0.clear();
        let Some((_, cause)) = failures.first() else { return Ok(()) };
        let names: Vec<_> = failures.iter().map(|(name, _)| name.as_str()).collect();
        let action = format!("remove the scratch files {}", names.join(", "));
        Err(Error::Io { action, source: io::Error::other(cause.clone()) })
    }

    fn remove(&self, folder: &dyn Folder, name: &Path) -> Result<()> {
        match self.ours(folder, name)? {
            Some(_) => folder.named("remove", name, folder.remove(name)),
            None => Ok(()),
        }
    }
}
