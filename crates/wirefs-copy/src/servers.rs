//! The servers that a command's arguments name. Those with the same options share a session.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use wirefs_client::{Client, Host, Url};

/// How many connections a URL gets by default to move data, given as many cores.
const CONNECTIONS: usize = 4;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Servers {
    default_connections: usize,
    hosts: Mutex<Vec<(Url, Arc<Host>)>>,
}

impl Servers {
    pub fn new(moves_data: bool) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let default_connections = if moves_data { CONNECTIONS.min(cores) } else { 1 };
        Self { default_connections, hosts: Mutex::default() }
    }

    fn host(&self, url: &Url) -> Arc<Host> {
        let mut server = url.clone();
        server.path.clear();
        server.nconnect.get_or_insert(self.default_connections);
        let mut hosts = lock(&self.hosts);
        if let Some((_, host)) = hosts.iter().find(|(known, _)| *known == server) {
            return host.clone();
        }
        let host = Arc::new(Host::new(server.clone()));
        hosts.push((server, host.clone()));
        host
    }

    /// As [`Client::locate`].
    pub async fn locate(&self, url: &Url) -> wirefs_client::Result<(Client, PathBuf)> {
        self.host(url).locate(&url.path).await
    }

    /// The folder at `path` on the server of `url`.
    pub async fn open_dir(
        &self,
        url: &Url,
        path: &std::path::Path,
    ) -> wirefs_client::Result<Client> {
        let (folder, name) = self.host(url).locate(path).await?;
        folder.open_dir(name).await
    }

    /// The work is safe by now, and a server that is not told only waits out the lease.
    pub async fn disconnect(&self) {
        let hosts = std::mem::take(&mut *lock(&self.hosts));
        futures_util::future::join_all(hosts.iter().map(|(_, host)| host.disconnect())).await;
    }
}
