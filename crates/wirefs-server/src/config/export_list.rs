//! Gathers entries from the command line and from files, and checks them against each other and
//! against the disk.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

use super::exports_file::{self, Entry};
use super::problem::{Place, Problem, Severity};
use super::text::{drop_ins, escaped};
use super::{Client, Config};

const SYSTEM_EXPORTS: &str = "/etc/exports";
const SYSTEM_DROP_INS: &str = "/etc/exports.d";

/// The exports that a [`Config`] asks for. It prints as `exportfs -v` does, one path and client
/// on each line.
#[derive(Clone, Debug, Default)]
pub struct ExportList {
    pub(crate) folders: Vec<Folder>,
    pub(crate) problems: Vec<Problem>,
}

/// One exported path, with all its entries.
#[derive(Clone, Debug)]
pub(crate) struct Folder {
    /// Where clients see it.
    pub path: PathBuf,
    /// Where it is, which differs under nfs.conf's `rootdir`.
    pub real_path: PathBuf,
    /// In order of precedence. A refused entry stays, so that its clients match no wider one.
    pub entries: Vec<Entry>,
}

impl ExportList {
    /// Reads the exports that `config` names. It looks up no host name and changes nothing.
    pub fn load(config: &Config) -> Self {
        let mut list = Self::default();
        let mut entries = list.command_line_entries(config);
        for file in list.files(config) {
            match std::fs::read(&file) {
                Ok(text) => entries.extend(exports_file::parse(&file, &text, &mut list.problems)),
                Err(error) => list.unreadable(&file, &error),
            }
        }
        list.gather(entries, config.root_folder.as_deref());
        list.check_disk();
        list.check_nesting();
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

    fn command_line_entries(&mut self, config: &Config) -> Vec<Entry> {
        let loopback = Client::loopback();
        let clients = if config.allow.is_empty() { &loopback[..] } else { &config.allow };
        let place = Place::CommandLine;
        self.problems
            .extend(clients.iter().filter_map(Client::trap).map(|trap| place.warning(trap)));
        let mut entries = Vec::new();
        for folder in &config.folders {
            let path = std::path::absolute(folder).unwrap_or_else(|_| folder.clone());
            entries.extend(clients.iter().map(|client| Entry {
                path: path.clone(),
                client: client.clone(),
                options: config.options.clone(),
                place: Place::CommandLine,
            }));
        }
        entries
    }

    fn files(&mut self, config: &Config) -> Vec<PathBuf> {
        let system = [SYSTEM_EXPORTS, SYSTEM_DROP_INS].map(PathBuf::from);
        let named: Vec<&PathBuf> = if config.uses_system_exports() {
            system.iter().filter(|path| !matches!(path.try_exists(), Ok(false))).collect()
        } else {
            config.exports_files.iter().collect()
        };
        let mut files = Vec::new();
        for path in named {
            match path.is_dir().then(|| drop_ins(path, "exports")) {
                None => files.push(path.clone()),
                Some(Ok(found)) => files.extend(found),
                Some(Err(error)) => self.unreadable(path, &error),
            }
        }
        files
    }

    fn unreadable(&mut self, file: &Path, error: &std::io::Error) {
        let message = format!("cannot read the exports in {}: {error}", escaped(file));
        self.problems.push(Place::CommandLine.fatal(message));
    }

    pub(super) fn gather(&mut self, entries: Vec<Entry>, root: Option<&Path>) {
        let real = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let root = real(root.unwrap_or(Path::new("/")).to_owned());
        let mut folders = BTreeMap::new();
        for entry in entries {
            let root = if entry.place == Place::CommandLine { Path::new("/") } else { &root };
            let real_path = real(root.join(entry.path.strip_prefix("/").unwrap_or(&entry.path)));
            let Ok(relative) = real_path.strip_prefix(root) else {
                let message = format!("{} leads outside rootdir", escaped(&entry.path));
                self.problems.push(entry.place.error(message));
                continue;
            };
            let path: PathBuf = Path::new("/").join(relative).components().collect();
            let folder =
                folders.entry(path.clone()).or_insert(Folder { path, real_path, entries: vec![] });
            folder.add(entry, &mut self.problems);
        }
        self.folders = folders.into_values().collect();
        for folder in &mut self.folders {
            folder.entries.sort_by_key(|entry| entry.client.rank());
        }
        self.check_fsids();
    }

    /// Several paths may be `fsid=0`, each for other clients.
    fn check_fsids(&mut self) {
        let mut owners = HashMap::new();
        for folder in &self.folders {
            for entry in &folder.entries {
                let Some(fsid) = entry.options.fsid else { continue };
                let owner = *owners.entry((fsid, &entry.client)).or_insert(&folder.path);
                if *owner != folder.path {
                    self.problems.push(entry.place.warning(format!(
                        "{} has fsid={fsid} too; the kernel server would confuse the two",
                        escaped(owner)
                    )));
                }
            }
        }
    }

    fn check_disk(&mut self) {
        for folder in &self.folders {
            let place = &folder.entries[0].place;
            let path = escaped(&folder.real_path);
            if let Some(mount) = folder.awaited_mount() {
                let mount = escaped(mount);
                self.problems.push(place.warning(format!(
                    "{path} is not served until a file system is mounted on {mount}"
                )));
                continue;
            }
            let cause = match std::fs::metadata(&folder.real_path) {
                Ok(metadata) if metadata.is_dir() => continue,
                Ok(_) => "it is not a folder; name the folder that holds it".to_owned(),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    "there is no such folder; create it, or correct the path".to_owned()
                }
                Err(error) => error.to_string(),
            };
            self.problems.push(folder.not_served(format!("cannot serve {path}: {cause}")));
        }
    }

    /// Within one file system, a handle of the outer export reaches everything below it.
    fn check_nesting(&mut self) {
        let device = Folder::ready_device;
        for inner in &self.folders {
            let at = |path| self.folders.binary_search_by(|it| it.path.as_path().cmp(path)).ok();
            let outers = inner.path.ancestors().skip(1).filter_map(at).map(|at| &self.folders[at]);
            for outer in outers.filter(|it| device(it).is_some() && device(it) == device(inner)) {
                let is_bypassed = |strict: &&Entry| {
                    let covers = |it: &&Entry| it.client.covers(&strict.client);
                    let loose = outer.entries.iter().find(covers).map(|entry| &entry.options);
                    loose.is_some_and(|it| it.refusal().is_none() && !it.is_within(&strict.options))
                };
                if let Some(Entry { client, place, .. }) = inner.entries.iter().find(is_bypassed) {
                    self.problems.push(place.warning(format!(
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
            self.problems.push(folder.entries[0].place.warning(format!(
                "{} holds the state folder, with the key that signs file handles; \
                 move that with --state",
                escaped(&folder.real_path)
            )));
        }
    }
}

impl Folder {
    fn add(&mut self, entry: Entry, problems: &mut Vec<Problem>) {
        let (path, client, place) = (escaped(&self.path), &entry.client, &entry.place);
        if let Some(first) = self.entries.iter().find(|first| first.client == entry.client) {
            if first.options != entry.options {
                problems.push(place.error(format!(
                    "this entry is ignored: {} already exports {path} to {client}",
                    first.place
                )));
            }
            return;
        }
        let shadows = |first: &&Entry| {
            first.client.rank() == client.rank()
                && first.client.covers(client)
                && first.options != entry.options
        };
        if let Some(first) = self.entries.iter().find(shadows) {
            problems.push(place.warning(format!(
                "{client} never applies, because {} comes first and the first network that \
                 matches wins; list the narrower one first",
                first.client
            )));
        }
        if let Some(refusal) = entry.options.refusal() {
            problems.push(place.error(format!("{path} is not served to {client}: {refusal}")));
        }
        self.entries.push(entry);
    }

    /// A folder that the user typed must be served; one in a file must not stop the others.
    pub(crate) fn not_served(&self, message: impl fmt::Display) -> Problem {
        let place = &self.entries[0].place;
        let severity = if *place == Place::CommandLine { Severity::Fatal } else { Severity::Error };
        place.problem(severity, message)
    }

    /// The folder's device, if it can be served now.
    pub(crate) fn ready_device(&self) -> Option<u64> {
        let metadata = self.real_path.metadata().ok()?;
        let is_ready = metadata.is_dir() && self.awaited_mount().is_none();
        is_ready.then(|| metadata.dev())
    }

    /// The path that a `mountpoint` option names, while nothing is mounted on it.
    pub(crate) fn awaited_mount(&self) -> Option<&Path> {
        self.entries
            .iter()
            .filter_map(|entry| entry.options.mountpoint.as_deref())
            .map(|path| if path.as_os_str().is_empty() { &self.real_path } else { path })
            .find(|path| !is_mount_point(path))
    }
}

fn is_mount_point(path: &Path) -> bool {
    let Ok(status) = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty()) else {
        return false;
    };
    // A subvolume is no mount, but mountd counts any change of device as one.
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        || device(&path.join("..")).is_some_and(|parent| Some(parent) != device(path))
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
