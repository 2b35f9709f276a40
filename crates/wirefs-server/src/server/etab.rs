//! Shares the table of exportfs(8), so that its changes take effect.
//!
//! A start or a reload writes the table from the exports files, as `exportfs -r` would. A restart
//! that finds both as it left them, in the same boot, keeps what exportfs has changed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::config::{Config, Sources, escaped};

const RECORD_NAME: &str = "etab-seen";
const RECORD_HEADER: &[u8] = b"wirefs etab 1\n";

pub(super) struct Etab {
    path: PathBuf,
    record: PathBuf,
    /// The files as of the last start or reload.
    sources: Sources,
    /// The table that is in force.
    seen: Vec<u8>,
}

impl Etab {
    /// Also returns the entries to serve. Changes nothing: call [`publish`](Self::publish).
    pub fn open(path: &Path, state: &Path, sources: Sources) -> (Self, Sources) {
        let (record, seen) = (state.join(RECORD_NAME), fs::read(path).unwrap_or_default());
        let mut etab = Self { path: path.into(), record, sources, seen };
        let (written, is_resumed) = (
            etab.sources.as_etab().into_bytes(),
            fs::read(&etab.record).is_ok_and(|it| it == etab.record_for(&etab.sources)),
        );
        if is_resumed && etab.seen != written {
            tracing::info!(
                "serving {} as exportfs left it; `wirefs reload` undoes that",
                escaped(path)
            );
            let mut sources = etab.sources.with_etab(path, &etab.seen);
            sources.problems.extend_from_slice(&etab.sources.problems);
            return (etab, sources);
        }
        etab.seen = written;
        let sources = etab.sources.clone();
        (etab, sources)
    }

    pub fn reset(&mut self, sources: Sources) {
        (self.seen, self.sources) = (sources.as_etab().into_bytes(), sources);
        self.publish();
    }

    pub fn publish(&mut self) {
        if let Err(error) = replace(&self.path, &self.seen) {
            let path = escaped(&self.path);
            tracing::warn!("cannot write {path}: {error}; `exportfs -u` will not find our exports");
            self.seen = fs::read(&self.path).unwrap_or_default();
        }
        self.remember(&self.sources);
    }

    /// The entries to serve, if exportfs has changed the table.
    pub fn take_change(&mut self, config: &Config) -> Option<Sources> {
        self.seen = fs::read(&self.path).ok().filter(|text| *text != self.seen)?;
        self.remember(&Sources::read(config));
        Some(self.sources.with_etab(&self.path, &self.seen))
    }

    fn record_for(&self, files: &Sources) -> Vec<u8> {
        let (boot, etab) = (wirefs_store::boot_id(), files.as_etab());
        [RECORD_HEADER, boot.as_bytes(), b"\n", etab.as_bytes(), b"\n", &self.seen].concat()
    }

    fn remember(&self, files: &Sources) {
        if let Err(error) = replace(&self.record, &self.record_for(files)) {
            let path = escaped(&self.record);
            tracing::warn!("cannot write {path}: {error}; a restart will undo what exportfs did");
        }
    }
}

/// Neither file has to outlast a boot, so nothing is synced.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("wirefs");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o644).open(&draft)?;
    file.write_all(contents)?;
    fs::rename(draft, path)
}
