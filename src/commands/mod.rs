//! The subcommands, in groups.

mod diagnose;
mod files;
mod measure;
mod service;

use std::process::ExitCode;

pub use measure::with_two_dashes;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Service(service::Command),
    #[command(flatten)]
    Files(files::Command),
    #[command(flatten)]
    Measure(measure::Command),
    #[command(flatten)]
    Diagnose(diagnose::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Service(command) => command.run(),
            Self::Files(command) => command.run(),
            Self::Measure(command) => command.run(),
            Self::Diagnose(command) => command.run(),
        }
    }
}
