//! `wirefs rm`

use std::io::ErrorKind;
use std::process::ExitCode;

use wirefs_copy::{Location, remove};

#[derive(clap::Args)]
pub struct Arguments {
    /// Remove folders with everything in them
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Accept a name that does not exist
    #[arg(short, long)]
    force: bool,
    /// The names to remove
    #[arg(value_name = "URL", required = true, value_parser = super::remote())]
    names: Vec<Location>,
}

pub async fn run(Arguments { recursive, force, names }: Arguments) -> ExitCode {
    super::for_each(&names, async |name| match remove(name, recursive).await {
        Err(failure) if force && failure.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    })
    .await
}
