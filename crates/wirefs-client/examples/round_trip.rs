//! Writes a scratch file with many calls in flight and no copy, reads it back, and removes it.
//!
//! `cargo run -p wirefs-client --example round_trip -- nfs://HOST/PATH`

use futures_util::{StreamExt, TryStreamExt, stream};
use wirefs_client::{Buffer, Client, Negotiated, OpenOptions};

const BLOCKS: u8 = 64;
const IN_FLIGHT: usize = 16;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).ok_or("give the nfs:// URL of a folder")?.parse()?;
    let client = Client::connect(&url).await?;
    let name = format!("round-trip-{}", std::process::id());
    let file = client.open_with(&name, OpenOptions::new().create_new(true)).await?;
    let offset = |block: u8| u64::from(block) * Buffer::MAX_LEN as u64;

    let writes = stream::iter(0..BLOCKS).map(async |block| {
        let mut buffer = client.buffer(Buffer::MAX_LEN)?;
        buffer.fill(block);
        file.write_at(buffer, offset(block)).await
    });
    writes.buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
    file.sync().await?;

    let reads = stream::iter(0..BLOCKS).map(async |block| {
        let buffer = file.read_at(client.buffer(Buffer::MAX_LEN)?, offset(block)).await?;
        let is_right = buffer.len() == Buffer::MAX_LEN && buffer.iter().all(|&byte| byte == block);
        wirefs_client::Result::Ok(is_right)
    });
    let right: Vec<bool> = reads.buffer_unordered(IN_FLIGHT).try_collect().await?;

    let count = right.iter().filter(|&&is_right| is_right).count();
    let Negotiated { version, transport, .. } = client.negotiated();
    println!("{count} of {BLOCKS} MiB came back, by NFS {version} over {transport}");

    file.close().await?;
    client.remove_file(&name).await?;
    Ok(client.disconnect().await?)
}
