//! `wirefs mkdir`

use std::process::ExitCode;

use wirefs_copy::{Location, make_folder};

#[derive(clap::Args)]
pub struct Arguments {
    /// Make missing parents too, and accept a folder that exists
    #[arg(short, long)]
    parents: bool,
    /// The folders to make
    #[arg(value_name = "URL", required = true, value_parser = super::remote())]
    folders: Vec<Location>,
}

pub async fn run(Arguments { parents, folders }: Arguments, umask: u32) -> ExitCode {
    super::for_each(&folders, async |folder| make_folder(folder, parents, 0o777 & !umask).await)
        .await
}
