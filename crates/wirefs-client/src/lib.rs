//! An async NFS client for tokio: NFSv4.2, 4.1 and 3, over RDMA and TCP, with no mount and no root.
//!
//! ```no_run
//! # async fn example() -> wirefs_client::Result<()> {
//! let url = "nfs://server/scratch?nconnect=4".parse()?;
//! let client = wirefs_client::Client::connect(&url).await?;
//!
//! let file = client.create("greeting").await?;
//! let mut buffer = client.buffer(5)?;
//! buffer.copy_from_slice(b"hello");
//! file.write_at(buffer, 0).await?;
//! file.close().await?;
//!
//! client.disconnect().await
//! # }
//! ```
//!
//! # Speed
//! Data moves in owned [`Buffer`]s, which the network reads and fills directly. Run many
//! [`File::read_at`] or [`File::write_at`] calls at once: they spread over every connection. The
//! connections are tasks of the runtime that made the client, so a multi-threaded runtime spreads
//! them over cores. Nothing is cached.
//!
//! For many small files, [`Client::read`] takes one round trip each, and a [`Node`] from a listing
//! is used with no look-up. A [`Host`] shares one session among all the paths of a server.
//!
//! # Failures
//! A call outlives lost connections and restarts of the server. It fails once the server has been
//! silent for [`Url::timeout`]. Written data is kept until the server has committed it, and is
//! written again if the server may have lost it. It is safe once [`File::sync`] or [`File::close`]
//! has succeeded.
//!
//! Any future may be dropped. The change that it began may then still happen, even after later ones.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod buffer;
mod client;
mod connect;
mod error;
mod file;
mod host;
mod metadata;
mod node;
mod paths;
mod protocol;
mod reach;
mod read_dir;
mod rpc;
mod server;
mod url;
mod v3;
mod v4;

pub use buffer::Buffer;
pub use client::Client;
pub use error::{Error, Result};
pub use file::{File, OpenOptions, Reader, Writer};
pub use host::Host;
pub use metadata::{Changes, FileKind, Metadata, Space};
pub use node::Node;
pub use read_dir::{DirEntry, ReadDir};
pub use server::Negotiated;
pub use url::{Security, Transport, TransportSecurity, Url, Version};

/// Never called: it fails to compile if a future stops being `Send`.
#[cfg(test)]
fn _every_future_is_send(
    client: Client,
    file: File,
    mut listing: ReadDir,
    buffer: Buffer,
    url: Url,
    host: Host,
    node: Node,
) {
    fn assert_send(_: impl Send) {}
    assert_send(async move {
        let _ = tokio::join!(
            Client::connect(&url),
            Client::locate(&url),
            client.ping(),
            client.read(""),
            client.hard_link(&node, ""),
            host.client_for("".as_ref()),
            host.locate("".as_ref()),
            host.disconnect(),
            node.open(OpenOptions::new()),
            node.xattrs(),
            client.create(""),
            client.metadata(""),
            client.set_metadata("", Changes::new()),
            client.read_dir(""),
            client.create_dir("", 0),
            client.remove_file(""),
            client.rename("", ""),
            client.symlink("", ""),
            client.space(),
            client.clone().disconnect(),
            listing.next_entry(),
            file.read_at(buffer.clone(), 0),
            file.write_at(buffer.clone(), 0),
            file.write_stable_at(buffer, 0),
            file.metadata(),
            file.set_len(0),
            file.next_data(0),
            file.data_servers(),
        );
        file.close().await
    });
}
