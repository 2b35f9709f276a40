//! Gathers entries by folder, and checks them against each other and against the disk.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::entries::Entries;
use super::exports_file::Entry;
use super::folder::{Folder, Readiness, readiness_of};
use super::problem::{Origin, Problem, Severity};
use super::sources::Sources;
use super::text::escaped;
use super::{Client, Config};
use crate::patient::look_at;

/// The exports that a [`Config`] asks for. It prints as `exportfs -v` does, one path and client
/// on each line.
#[derive(Clone, Debug, Default)]
pub struct ExportList {
    pub(crate) folders: Vec<Folder>,
    pub(crate) problems: Vec<Problem>,
}

impl ExportList {
    /// Reads the exports that `config` names. It looks up no host name and changes nothing.
    pub fn load(config: &Config) -> Self {
        Self::of(Sources::read(config), config, &[])
    }

    /// A path whose links cannot be followed now leads where it did among the `known` folders.
    pub(crate) fn of(sources: Sources, config: &Config, known: &[Folder]) -> Self {
        let mut list = Self { folders: Vec::new(), problems: sources.problems };
        list.gather(sources.entries, config.root_folder.as_deref(), known);
        let readiness = readiness_of(&list.folders);
        let unready = list.folders.iter().zip(&readiness);
        list.problems.extend(unready.filter_map(|(folder, readiness)| folder.problem(readiness)));
        list.check_nesting(&readiness);
        list.check_state(&config.state);
        list
    }

    /// Warnings and errors, in the order found.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.problems.iter().all(|problem| problem.severity < Severity::Fatal)
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.problems.iter().all(|problem| problem.severity < Severity::Malformed)
    }

    pub(super) fn gather(&mut self, entries: Vec<Entry>, root: Option<&Path>, known: &[Folder]) {
        let root = root.unwrap_or(Path::new("/"));
        let root = root.canonicalize().unwrap_or_else(|_| root.to_owned());
        let root_of = |entry: &Entry| {
            if entry.origin == Origin::CommandLine { Path::new("/") } else { &root }
        };
        let written = |entry: &Entry| {
            root_of(entry).join(entry.path.strip_prefix("/").unwrap_or(&entry.path))
        };
        let known = known
            .iter()
            .flat_map(|it| it.entries.iter().map(|entry| (written(entry), &it.real_path)));
        let real_paths = follow_links(entries.iter().map(written).collect(), &known.collect());
        let mut drafts = BTreeMap::new();
        for entry in entries {
            let real_path = &real_paths[&written(&entry)];
            let Ok(relative) = real_path.strip_prefix(root_of(&entry)) else {
                let message = format!("{} leads outside rootdir", escaped(&entry.path));
                self.problems.push(entry.origin.error(message));
                continue;
            };
            let path: PathBuf = Path::new("/").join(relative).components().collect();
            let new = || Draft { real_path: real_path.clone(), ..Draft::default() };
            drafts.entry(path.clone()).or_insert_with(new).add(&path, entry, &mut self.problems);
        }
        let finish = |(path, draft): (PathBuf, Draft)| draft.finish(path, &mut self.problems);
        self.folders = drafts.into_iter().filter_map(finish).collect();
        self.check_fsids();
    }

    /// Several paths may be `fsid=0`, each for other clients.
    fn check_fsids(&mut self) {
        let mut owners = HashMap::new();
        for folder in &self.folders {
            for entry in folder.entries.iter() {
                let Some(fsid) = entry.options.fsid else { continue };
                let owner = *owners.entry((fsid, &entry.client)).or_insert(&folder.path);
                if *owner != folder.path {
                    self.problems.push(entry.origin.warning(format!(
                        "{} has fsid={fsid} too; the kernel server would confuse the two",
                        escaped(owner)
                    )));
                }
            }
        }
    }

    /// Within one file system, a handle of the outer export reaches everything below it.
    fn check_nesting(&mut self, readiness: &[Readiness]) {
        for (inner, state) in self.folders.iter().zip(readiness) {
            let at = |path| self.folders.binary_search_by(|it| it.path.as_path().cmp(path)).ok();
            let is_same_device =
                |at: &usize| matches!(state, Readiness::Ready { .. }) && readiness[*at] == *state;
            for outer in inner.path.ancestors().skip(1).filter_map(at).filter(is_same_device) {
                let outer = &self.folders[outer];
                let is_bypassed = |strict: &&Entry| {
                    let loose = outer.entries.covering(&strict.client).next().map(|it| &it.options);
                    loose.is_some_and(|it| it.refusal().is_none() && !it.is_within(&strict.options))
                };
                if let Some(Entry { client, origin, .. }) = inner.entries.iter().find(is_bypassed) {
                    self.problems.push(origin.warning(format!(
                        "{client} can reach {} through {}, and with the options of that export; \
                         only a file system of its own keeps a folder apart",
                        escaped(&inner.path),
                        escaped(&outer.path)
                    )));
                }
            }
        }
    }

    fn check_state(&mut self, state: &Path) {
        let existing = |path: &Path| Path::new(".").join(path).canonicalize().ok();
        let Some(state) = state.ancestors().find_map(existing) else { return };
        if let Some(folder) = self.folders.iter().find(|it| state.starts_with(&it.real_path)) {
            self.problems.push(folder.entries[0].origin.warning(format!(
                "{} holds the state folder, with the key that signs file handles; \
                 move that with --state",
                escaped(&folder.real_path)
            )));
        }
    }
}

fn follow_links(
    paths: BTreeSet<PathBuf>,
    known: &HashMap<PathBuf, &PathBuf>,
) -> HashMap<PathBuf, PathBuf> {
    let answers = look_at(paths.iter().map(|path| (path.clone(), ())).collect(), |path, ()| {
        path.canonicalize()
    });
    let settle = |(path, answer): (PathBuf, Option<std::io::Result<PathBuf>>)| {
        let real = answer
            .and_then(Result::ok)
            .unwrap_or_else(|| known.get(&path).map_or(&path, |it| it).clone());
        (path, real)
    };
    paths.into_iter().zip(answers).map(settle).collect()
}

/// A folder whose entries are still being read.
#[derive(Default)]
struct Draft {
    real_path: PathBuf,
    entries: Entries,
    /// Entries whose client could not be read.
    nameless: Vec<Entry>,
}

impl Draft {
    fn add(&mut self, path: &Path, entry: Entry, problems: &mut Vec<Problem>) {
        if !entry.is_client_known {
            return self.nameless.push(entry);
        }
        let (client, origin) = (&entry.client, &entry.origin);
        if let Some(first) = self.entries.of(client) {
            if first.options != entry.options && !entry.options.is_in_doubt {
                problems.push(origin.error(format!(
                    "this entry is ignored: {} already exports {} to {client}",
                    first.origin,
                    escaped(path)
                )));
            }
            return;
        }
        let shadows =
            |first: &&Entry| first.client.rank() == client.rank() && first.options != entry.options;
        if let Some(first) = self.entries.covering(client).find(shadows) {
            problems.push(origin.warning(format!(
                "{client} never applies, because {} comes first and the first network that \
                 matches wins; list the narrower one first",
                first.client
            )));
        }
        if let Some(refusal) = entry.options.refusal().filter(|_| !entry.options.is_in_doubt) {
            problems.push(
                origin.error(format!("{} is not served to {client}: {refusal}", escaped(path))),
            );
        }
        self.entries.push(entry);
    }

    /// A client that could not be read may lie in any network, wildcard or netgroup of its folder.
    /// Those that would give it more than it was meant to have are refused.
    fn finish(mut self, path: PathBuf, problems: &mut Vec<Problem>) -> Option<Folder> {
        self.nameless.dedup_by(|one, other| one.options == other.options);
        self.entries.finish(|entry| {
            let is_exceeded = |it: &&Entry| !entry.options.is_within(&it.options);
            if entry.client.rank() > 0
                && entry.options.refusal().is_none()
                && let Some(nameless) = self.nameless.iter().find(is_exceeded)
            {
                entry.options.is_in_doubt = true;
                problems.push(entry.origin.error(format!(
                    "{} is not served to {}, which may take in the client at {} and give it more",
                    escaped(&path),
                    entry.client,
                    nameless.origin
                )));
            }
        });
        let folder = Folder { path, real_path: self.real_path, entries: Arc::new(self.entries) };
        (!folder.entries.is_empty()).then_some(folder)
    }
}

impl fmt::Display for ExportList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for folder in self.folders.iter().filter(|_| self.is_usable()) {
            for entry in folder.entries.iter().filter(|entry| entry.options.refusal().is_none()) {
                let anyone = entry.client == Client::ANYONE;
                let client = if anyone { "<world>".to_owned() } else { entry.client.to_string() };
                writeln!(f, "{:<14}\t{client}({})", escaped(&folder.path), entry.options)?;
            }
        }
        Ok(())
    }
}
