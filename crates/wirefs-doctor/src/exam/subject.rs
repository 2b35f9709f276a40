//! The target of a run: the user's mount if there is one, and the NFS server behind it.

use std::collections::BTreeSet;
use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use wirefs_bench::{Bench, Target};
use wirefs_client::{Client, OpenOptions, Url, Version};

use super::existing;
use crate::host::{Place, System};
use crate::report::{Mount, Transport};
use crate::scratch::{Files, unique_name};
use crate::{Error, Result};

/// Large enough for any server to stripe.
const STRIPED_BYTES: u64 = 256 << 20;
const NFS_PORT: u16 = 2049;
/// The connections of the `nfs` rung, unless the target's URL says otherwise.
const CONNECTIONS: usize = 4;
/// A server that does not answer our client must not use up the run.
const CLIENT_PATIENCE: Duration = Duration::from_secs(20);

pub struct Subject {
    /// The folder, if the target is on this host, and its mount.
    pub folder: Option<PathBuf>,
    pub place: Option<Place>,
    /// The same folder for our own client, if it is on an NFS server.
    pub url: Option<Url>,
    pub server: Option<IpAddr>,
    /// Those on the mount, then those that our client uses over each transport.
    pub mount_files: Option<Files>,
    pub client_files: [Option<Files>; 2],
    /// Why the target cannot be written, if it cannot.
    pub refusal: Option<Error>,
    /// Blocks in flight on every rung.
    pub depth: u32,
    /// The agent that can empty the server's cache, and the way to our files from its scratch.
    pub evictor: Option<(usize, PathBuf)>,
}

impl Subject {
    pub fn find(target: &Target, system: &System) -> Result<Self> {
        let (folder, place, url) = match target {
            Target::Remote(url) => {
                let mut url = url.parse::<Url>().map_err(|e| Error::Failed(e.to_string()))?;
                // The port in a URL is that of the transport which it names, and both are tried.
                if url.transport == Some(wirefs_client::Transport::Rdma) {
                    url.rdma_port = url.rdma_port.or_else(|| url.port.take());
                }
                (None, None, Some(url))
            }
            Target::Local(path) => {
                // Listing it also mounts it, if it is an automount point.
                let folder = path.read_dir().and_then(|_| path.canonicalize());
                let folder = folder.map_err(Error::io(format!("examine {}", path.display())))?;
                let place = system.place(&folder);
                let url = place.as_ref().and_then(url_of);
                (Some(folder), place, url)
            }
        };
        let server = url.as_ref().and_then(|url| {
            let host = url.host.trim_start_matches('[').trim_end_matches(']');
            Some((host, 0).to_socket_addrs().ok()?.next()?.ip())
        });
        let (mount_files, client_files, evictor) = Default::default();
        Ok(Self {
            folder,
            place,
            url,
            server,
            mount_files,
            client_files,
            refusal: None,
            depth: 16,
            evictor,
        })
    }

    /// Sizes the files, and so finds out whether the target can be written at all.
    /// Returns those that it tried, or else a file of the user's to read.
    pub fn prepare(
        &mut self,
        bench: &mut Bench,
        most_bytes: u64,
        slice: Duration,
    ) -> Result<Option<Files>> {
        let target = self.client(|_| ()).filter(|_| self.folder.is_none());
        let target =
            target.unwrap_or_else(|| Target::Local(self.folder.clone().unwrap_or_default()));
        let is_refusal = |error: &Error| matches!(error, Error::Io { cause, .. } if matches!(cause.kind(), ReadOnlyFilesystem | PermissionDenied));
        let files = match Files::sized(bench, target.clone(), most_bytes, slice * 2) {
            Err(error) if is_refusal(&error) => {
                self.refusal = Some(error);
                let Some(files) = existing::largest(target, most_bytes) else { return Ok(None) };
                files
            }
            sized => sized?,
        };
        // A slow target would take many slices to drain a deep queue.
        self.depth = (files.bytes >> 21).clamp(4, 16) as u32 / 4 * 4;
        self.client_files = Transport::BOTH.map(|transport| {
            let target = self.client_over(transport, |_| ())?;
            Some(if files.existing.is_some() {
                files.through(target)
            } else {
                Files::new(target, files.bytes)
            })
        });
        self.mount_files = self.folder.is_some().then(|| files.clone());
        Ok(Some(files))
    }

    /// The other hosts that a large file of the target is striped over.
    pub async fn data_servers(&self) -> wirefs_client::Result<BTreeSet<IpAddr>> {
        let Some(mut url) = self.url.clone().filter(|url| url.version != Some(Version::V3)) else {
            return Ok(BTreeSet::new());
        };
        (url.transport, url.timeout) = (Some(wirefs_client::Transport::Tcp), Some(CLIENT_PATIENCE));
        let (client, name) = (Client::connect(&url).await?, unique_name());
        let ask = async {
            let file =
                client.open_with(&name, OpenOptions::new().write(true).create_new(true)).await?;
            // It stays a hole.
            let servers = file.set_len(STRIPED_BYTES).await.and(Ok(file.data_servers().await));
            file.close().await.and(client.remove_file(&name).await).and(servers)
        };
        let servers = ask.await;
        let _ = client.disconnect().await;
        Ok(servers?.iter().map(SocketAddr::ip).filter(|ip| Some(*ip) != self.server).collect())
    }

    pub fn mount(&self) -> Option<&Mount> {
        self.place.as_ref().map(|place| &place.mount)
    }

    /// Where the server keeps the folder, unless it exports it under another name.
    pub fn folder_at_server(&self) -> Option<PathBuf> {
        Some(self.url.as_ref()?.path.clone()).filter(|path| path != Path::new("/"))
    }

    /// For TCP.
    pub fn nfs_address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.server?, self.url.as_ref()?.port.unwrap_or(NFS_PORT)))
    }

    pub fn connections(&self) -> u32 {
        self.url.as_ref().and_then(|url| url.nconnect).unwrap_or(CONNECTIONS) as u32
    }

    /// The target as our client reaches it over `transport`, with one more change.
    pub fn client_over(
        &self,
        transport: Transport,
        change: impl FnOnce(&mut Url),
    ) -> Option<Target> {
        self.client(|url| {
            change(url);
            url.transport = transport.name().parse().ok();
        })
    }

    fn client(&self, change: impl FnOnce(&mut Url)) -> Option<Target> {
        let mut url = self.url.clone()?;
        url.nconnect.get_or_insert(CONNECTIONS);
        url.timeout.get_or_insert(CLIENT_PATIENCE);
        change(&mut url);
        Some(Target::Remote(url.to_string()))
    }
}

fn url_of(place: &Place) -> Option<Url> {
    let mount = Some(&place.mount).filter(|mount| mount.is_nfs())?;
    let path: PathBuf = place.export.as_ref()?.join(&place.within).components().collect();
    let mut url = Url::new(mount.options.get("addr")?, path);
    url.version = mount.options.get("vers").and_then(|version| version.parse().ok());
    let port = |option| {
        mount.number(option).and_then(|port| u16::try_from(port).ok()).filter(|port| *port != 0)
    };
    url.mount_port = port("mountport");
    match mount.transport() {
        Some(Transport::Rdma) => url.rdma_port = port("port"),
        _ => url.port = port("port"),
    }
    Some(url)
}
