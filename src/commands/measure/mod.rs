//! Subcommands that measure speed.

mod bench;
mod fio_options;

use std::process::ExitCode;

pub use fio_options::with_two_dashes;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure a folder, a mount or an NFS server, with fio's options and job files
    Bench(bench::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Bench(arguments) => arguments.run(),
        }
    }
}
