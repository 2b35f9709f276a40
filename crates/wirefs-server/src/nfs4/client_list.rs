//! The file that names the clients who may reclaim after a restart (RFC 8881 §8.4.2.1).

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub(crate) const CLIENT_LIST_FILE: &str = "clients.json";

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Client owners, with `\xNN` for each byte that is not printable ASCII.
    clients: Vec<String>,
}

pub struct ClientList {
    folder: PathBuf,
}

impl ClientList {
    pub fn new(state_folder: &Path) -> Self {
        Self { folder: state_folder.to_owned() }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(CLIENT_LIST_FILE)
    }

    pub fn load(&self) -> io::Result<Vec<String>> {
        match self.read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(io::Error::other(format!(
                "cannot read the client list {}: {error}; remove it to start without it, and \
                 clients will lose their locks",
                self.path().display()
            ))),
            clients => clients,
        }
    }

    fn read(&self) -> io::Result<Vec<String>> {
        match serde_json::from_slice(&fs::read(self.path())?)? {
            Stored { version: VERSION, clients } => Ok(clients),
            Stored { version, .. } => {
                Err(io::Error::other(format!("it has version {version}, from a later wirefs")))
            }
        }
    }

    pub fn save(&self, clients: Vec<String>) -> io::Result<()> {
        let stored = serde_json::to_vec_pretty(&Stored { version: VERSION, clients })?;
        crate::durable::replace(&self.path(), &stored)
    }

    /// Lets nobody reclaim, which needs no free space.
    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(self.path())?;
        File::open(&self.folder)?.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(stored: &str) -> io::Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        let list = ClientList::new(folder.path());
        fs::write(list.path(), stored).unwrap();
        list.load()
    }

    #[test]
    fn a_list_stored_by_version_1_opens() {
        let stored = r#"{"version": 1, "clients": ["Linux NFSv4.2 node7", "\\xff\\x00"]}"#;
        assert_eq!(load(stored).unwrap(), ["Linux NFSv4.2 node7", r"\xff\x00"]);
    }

    #[test]
    fn a_damaged_or_later_list_is_named() {
        let damaged = load(r#"{"version": 1, "cli"#).unwrap_err().to_string();
        assert!(damaged.contains("clients.json") && damaged.contains("remove it"), "{damaged}");
        let later = load(r#"{"version": 2, "clients": []}"#).unwrap_err().to_string();
        assert!(later.contains("version 2"), "{later}");
    }
}
