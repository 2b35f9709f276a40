//! A program written against `wirefs-client` 0.1.0. It names every item of that release, and must
//! go on compiling and running as it stands.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWriteExt};
use wirefs_client::{
    Buffer, Changes, Client, DirEntry, Error, File, FileKind, Metadata, Negotiated, OpenOptions,
    ReadDir, Reader, Result, Space, Transport, Url, Version, Writer,
};

use crate::site::{Site, VERSIONS};

fn shared<T: Send + Sync + Unpin + std::fmt::Debug + 'static>(value: T) -> T {
    value
}

fn plain<T: Clone + Send + Sync + UnwindSafe + RefUnwindSafe + std::fmt::Debug>(value: T) -> T {
    value
}

fn url_of(site: &Site, version: &str) -> Url {
    let mut url = plain(Url::new("127.0.0.1", &site.export));
    (url.port, url.mount_port) = (Some(site.server().port()), Some(site.server().port()));
    (url.version, url.transport) = (version.parse::<Version>().ok(), Some(Transport::Tcp));
    (url.nconnect, url.io_size, url.uncommitted) =
        (Some(2usize), Some(8192usize), Some(1usize << 20));
    (url.timeout, url.rails, url.traffic_class) =
        (Some(Duration::from_secs(60)), vec![], None::<u8>);
    (url.rdma_port, url.uid, url.gid) = (None::<u16>, None::<u32>, None::<u32>);
    assert!(url.to_string().parse::<Url>().unwrap() == url && url.host != Url::default().host);
    url
}

async fn use_a_file(client: &Client) -> Result<()> {
    let options = plain(OpenOptions::new()).write(true).create(true).create_new(true);
    let file: File = shared(client.open_with("file", options.truncate(false).mode(0o600)).await?);
    let mut buffer: Buffer = shared(client.buffer(Buffer::MAX_LEN)?);
    buffer.set_len(buffer.capacity().min(4));
    buffer.copy_from_slice(b"data");
    file.write_at(buffer.clone(), 0u64).await?;
    file.write_stable_at(buffer.clone(), 4).await?;
    file.set_len(6).await?;
    file.sync().await?;
    assert_eq!(file.read_at(buffer, 3).await?.as_ref(), b"ada");
    assert_eq!(file.next_data(0).await?, Some::<Range<u64>>(0..6));
    let Metadata { kind, len, used_bytes, mode, links, uid, gid, file_id, .. } =
        plain(file.metadata().await?);
    let _: (u64, u32, u32, u64) = (used_bytes, uid, gid, file_id);
    assert_eq!((kind, len, mode, links), (FileKind::File, 6u64, 0o600u32, 1u32));
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(9);
    file.set_metadata(plain(Changes::new()).uid(uid).gid(gid).accessed(time).modified(time))
        .await?;
    let Metadata { accessed, modified, changed, .. } = client.metadata("file").await?;
    assert!(accessed == time && modified == time && changed > time);
    file.close().await
}

async fn use_names(client: &Client) -> Result<()> {
    let folder: Client = shared(client.create_dir("folder", 0o755).await?);
    client.rename("file", Path::new("folder/file")).await?;
    folder.symlink("file", "link").await?;
    folder.set_metadata("file", Changes::default().mode(0o640)).await?;
    assert_eq!(folder.read_link("link").await?, PathBuf::from("file"));
    assert_eq!(folder.symlink_metadata("link").await?.kind, FileKind::Symlink);
    folder.remove_file("link").await?;
    let mut listing: ReadDir = shared(client.open_dir("folder").await?.read_dir("").await?);
    let DirEntry { name, metadata, .. } = plain(listing.next_entry().await?.unwrap());
    assert_eq!((name, metadata.mode), (OsString::from("file"), 0o640));
    let error: Error = plain(client.remove_dir("folder").await.unwrap_err());
    assert_eq!(error.kind(), ErrorKind::DirectoryNotEmpty);
    let _: (&dyn std::error::Error, std::io::Error) = (&error, error.clone().into());
    Ok(())
}

#[tokio::test]
async fn it_still_compiles_and_runs() -> std::result::Result<(), Box<dyn std::error::Error>> {
    for version in VERSIONS {
        let site = Site::new();
        let mut url = url_of(&site, version);
        let client = Client::connect(&url).await?;
        let Negotiated {
            version,
            transport,
            connections,
            addresses,
            read_size,
            write_size,
            slots,
            ..
        } = plain(client.negotiated());
        let _: (Vec<SocketAddr>, Option<usize>) = (addresses, slots);
        assert!(
            [Version::V3, Version::V4_1, Version::V4_2].contains(&version)
                && transport != Transport::Rdma
        );
        assert_eq!((connections, read_size, write_size), (2, 8192, 8192));
        let Space { total_bytes, free_bytes, available_bytes, .. } = plain(client.space().await?);
        assert!(total_bytes >= free_bytes && free_bytes >= available_bytes);
        client.ping().await?;
        use_a_file(&client).await?;
        use_names(&client).await?;

        let mut writer: Writer = shared(client.create("stream").await?.into_writer());
        writer.write_all(b"text").await.and(writer.shutdown().await)?;
        url.path.push("stream");
        let (folder, name): (Client, PathBuf) = Client::locate(&url).await?;
        let (mut reader, mut text): (Reader, _) =
            (shared(folder.open(name).await?.into_reader()), String::new());
        reader.read_to_string(&mut text).await?;
        let _: &dyn AsyncBufRead = &reader;
        assert!(
            text == "text"
                && ![FileKind::Dir, FileKind::Other]
                    .contains(&client.metadata("stream").await?.kind)
        );
        client.clone().disconnect().await?;
    }
    Ok(())
}
