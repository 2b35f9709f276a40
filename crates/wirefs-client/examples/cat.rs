//! Streams a remote file to standard output.
//!
//! `cargo run -p wirefs-client --example cat -- nfs://HOST/PATH/FILE`

use wirefs_client::Client;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).ok_or("give the nfs:// URL of a file")?.parse()?;
    let (folder, name) = Client::locate(&url).await?;

    let mut reader = folder.open(name).await?.into_reader();
    tokio::io::copy_buf(&mut reader, &mut tokio::io::stdout()).await?;

    Ok(folder.disconnect().await?)
}
