//! Reads entries from the command line, from exports files and from exportfs's table.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use super::exports_file::{self, Entry};
use super::problem::{Origin, Problem, Severity};
use super::text::{drop_ins, escaped};
use super::{Client, Config};

pub(super) const SYSTEM_EXPORTS: &str = "/etc/exports";
const SYSTEM_DROP_INS: &str = "/etc/exports.d";

/// Entries as they were written, in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sources {
    pub(super) entries: Vec<Entry>,
    pub problems: Vec<Problem>,
    /// The positions of those that exportfs cannot read, and so must not withdraw.
    own: HashSet<usize>,
}

impl Sources {
    pub fn read(config: &Config) -> Self {
        let mut sources = Self::default();
        sources.entries = sources.command_line_entries(config);
        sources.own.extend(0..sources.entries.len());
        for file in sources.files(config) {
            match std::fs::read(&file) {
                Ok(text) => sources.add_file(&file, &text, config.etab.is_some()),
                Err(error) => sources.unreadable(&file, &error),
            }
        }
        sources
    }

    /// exportfs gives up on a file at the first thing that it does not understand.
    fn add_file(&mut self, file: &Path, text: &[u8], is_shared: bool) {
        let mut problems = Vec::new();
        let entries = exports_file::parse(file, text, &mut problems);
        let is_ours_alone = entries.iter().any(|it| it.options.is_unknown_to_exportfs)
            || problems.iter().any(|it| it.severity >= Severity::Malformed || it.stops_exportfs());
        if is_ours_alone && is_shared {
            problems.push(Origin::CommandLine.warning(format!(
                "exportfs cannot read all of {}, so only `wirefs reload` changes its exports",
                escaped(file)
            )));
        }
        for entry in entries {
            if is_ours_alone || entry.options.refusal().is_some() {
                self.own.insert(self.entries.len());
            }
            self.entries.push(entry);
        }
        self.problems.append(&mut problems);
    }

    /// What `exportfs -r` would put in its table.
    pub fn as_etab(&self) -> String {
        let mut text = String::new();
        for (_, entry) in self.entries.iter().enumerate().filter(|(at, _)| !self.own.contains(at)) {
            let path = escaped(&entry.path).replace(' ', "\\040").replace('#', "\\043");
            let subtree_check = if entry.options.subtree_check { "subtree_check," } else { "" };
            _ = writeln!(text, "{path}\t{}({subtree_check}{})", entry.client, entry.options);
        }
        text
    }

    /// These, with the table at `path` in place of all that exportfs can read.
    pub fn with_etab(&self, path: &Path, text: &[u8]) -> Self {
        let own = self.entries.iter().enumerate().filter(|(at, _)| self.own.contains(at));
        let mut sources =
            Self { entries: own.map(|(_, it)| it.clone()).collect(), ..Self::default() };
        let mut listed = exports_file::parse(path, text, &mut sources.problems);
        let taken: HashSet<_> = sources.entries.iter().map(|it| (&it.path, &it.client)).collect();
        listed.retain(|entry| !taken.contains(&(&entry.path, &entry.client)));
        sources.entries.append(&mut listed);
        sources
    }

    fn command_line_entries(&mut self, config: &Config) -> Vec<Entry> {
        let loopback = Client::loopback();
        let clients = if config.allow.is_empty() { &loopback[..] } else { &config.allow };
        let origin = Origin::CommandLine;
        self.problems
            .extend(clients.iter().filter_map(Client::trap).map(|trap| origin.warning(trap)));
        let mut entries = Vec::new();
        for folder in &config.folders {
            let path = std::path::absolute(folder).unwrap_or_else(|_| folder.clone());
            entries.extend(clients.iter().map(|client| Entry {
                path: path.clone(),
                client: client.clone(),
                options: config.options.clone(),
                origin: Origin::CommandLine,
                is_client_known: true,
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
        self.problems.push(Origin::CommandLine.fatal(message));
    }
}
