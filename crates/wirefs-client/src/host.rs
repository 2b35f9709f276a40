//! One server by its absolute paths, for programs that are given paths one by one.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tokio::sync::Mutex;
use wirefs_sys::sync::LocalMutex;

use crate::connect::Goal;
use crate::{Client, FileKind, Result, Url};

/// How many top-level names are remembered. A further one costs a look-up each time.
const MAX_TOPS: usize = 1024;

/// A server. It is connected to when first needed, and all its paths share one session, across
/// exports too. Only a path that needs another version of NFS than the rest gets a second.
#[derive(Debug)]
pub struct Host {
    url: Url,
    clients: Mutex<Vec<Client>>,
    /// Which client serves the paths that start with each name.
    tops: LocalMutex<Vec<(Option<OsString>, Client)>>,
}

/// Whether another path, or another version of NFS, may still be served.
fn is_about_the_path(kind: ErrorKind) -> bool {
    use ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound, PermissionDenied};
    matches!(kind, NotFound | NotADirectory | PermissionDenied | InvalidInput | InvalidFilename)
        || kind == ErrorKind::StaleNetworkFileHandle
}

impl Host {
    /// The path of `url` is not used.
    pub fn new(url: Url) -> Self {
        Self { url, clients: Mutex::default(), tops: LocalMutex::default() }
    }

    /// A client on which the absolute `path` can be used. The path need not exist. This costs no
    /// round trip once a path with the same first name has been seen.
    pub async fn client_for(&self, path: &Path) -> Result<Client> {
        let top = path.iter().nth(1);
        let known = || {
            let tops = self.tops.lock();
            tops.iter().find(|(name, _)| name.as_deref() == top).map(|(_, client)| client.clone())
        };
        if let Some(client) = known() {
            return Ok(client);
        }
        let mut clients = self.clients.lock().await;
        if let Some(client) = known() {
            return Ok(client);
        }
        let client = match Box::pin(self.reach(&mut clients, path)).await {
            // The caller's own call then fails, in its own words.
            Err(error) if is_about_the_path(error.kind()) && !clients.is_empty() => {
                return Ok(clients[0].clone());
            }
            reached => reached?,
        };
        let mut tops = self.tops.lock();
        if tops.len() < MAX_TOPS {
            tops.push((top.map(Into::into), client.clone()));
        }
        Ok(client)
    }

    /// Connects to the nearest folder at or above `path` that exists, unless a client has its top.
    async fn reach(&self, clients: &mut Vec<Client>, path: &Path) -> Result<Client> {
        for client in clients.iter() {
            if client.shows_top_of(path).await {
                return Ok(client.clone());
            }
        }
        let mut first_failure = None;
        for folder in path.ancestors() {
            match Client::reach(&self.url_of(folder), Goal { or_parent: false, is_shared: true })
                .await
            {
                Ok((client, _)) => {
                    let same = clients.iter().find(|it| it.version() == client.version());
                    if let Some(same) = same {
                        let _ = client.disconnect().await;
                        return Ok(same.clone());
                    }
                    clients.push(client.clone());
                    return Ok(client);
                }
                Err(error) if is_about_the_path(error.kind()) => first_failure.get_or_insert(error),
                Err(error) => return Err(error),
            };
        }
        Err(first_failure.expect("a path is its own first ancestor"))
    }

    /// As [`Client::locate`], for the absolute `path`.
    pub async fn locate(&self, path: &Path) -> Result<(Client, PathBuf)> {
        let known = self.clients.lock().await.clone();
        for client in known {
            match locate_with(&client, path).await {
                Err(error) if is_about_the_path(error.kind()) => {}
                located => return located,
            }
        }
        let (client, name) =
            Client::reach(&self.url_of(path), Goal { or_parent: true, is_shared: true }).await?;
        self.clients.lock().await.push(client.clone());
        Ok((client, name))
    }

    /// Ends its sessions. Close files first. A later call connects again.
    pub async fn disconnect(&self) -> Result<()> {
        let mut clients = self.clients.lock().await;
        self.tops.lock().clear();
        let mut outcome = Ok(());
        for client in clients.drain(..) {
            outcome = outcome.and(client.disconnect().await);
        }
        outcome
    }

    fn url_of(&self, path: &Path) -> Url {
        Url { path: path.into(), ..self.url.clone() }
    }
}

async fn locate_with(client: &Client, path: &Path) -> Result<(Client, PathBuf)> {
    let path: PathBuf = path.components().collect();
    let parts = path.parent().zip(path.file_name());
    let (parent, name) = match (client.node(&path).await, parts) {
        (Ok(node), _) if node.metadata().kind == FileKind::Dir => {
            return Ok((node.try_into()?, PathBuf::new()));
        }
        (Ok(_), Some(parts)) => parts,
        // A missing name at the top may be an export that only NFSv3 has.
        (Err(error), Some(parts))
            if error.kind() == ErrorKind::NotFound && parts.0.parent().is_some() =>
        {
            parts
        }
        (node, _) => return Ok((node?.try_into()?, PathBuf::new())),
    };
    Ok((client.open_dir(parent).await?, name.into()))
}
