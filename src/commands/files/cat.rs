//! `wirefs cat`

use std::process::ExitCode;

use wirefs_copy::{Location, Options};

#[derive(clap::Args)]
pub struct Arguments {
    /// The files to write, in order
    #[arg(value_name = "URL", required = true, value_parser = super::remote())]
    files: Vec<Location>,
}

pub async fn run(Arguments { files }: Arguments) -> anyhow::Result<ExitCode> {
    super::cp::copy(&files, &Location::Standard, Options::default(), false).await
}
