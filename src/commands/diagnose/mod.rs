//! Subcommands that say where the speed goes.

mod agent;
mod doctor;
mod selftest;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure each layer under a file system, and say which loses the speed and why
    Doctor(doctor::Arguments),
    /// Be the far end of `wirefs doctor`, on a server
    Agent(agent::Arguments),
    /// Try every kind of transfer over RDMA and TCP with checked data, and print a report
    Selftest(selftest::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Doctor(arguments) => arguments.run(),
            Self::Agent(arguments) => arguments.run(),
            Self::Selftest(arguments) => arguments.run(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
