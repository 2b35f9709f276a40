//! Subcommands that run and watch the server.

mod cluster;
mod drain;
mod evict;
mod limit;
mod manual;
mod reload;
mod serve;
mod state;
mod status;
mod systemd;
mod top;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve folders over NFS, on RDMA and TCP
    Serve(Box<serve::Args>),
    /// Show a running server's load, and its busiest clients, users and files
    Top(top::Args),
    /// List a running server's exports, clients and locks
    Status(status::Args),
    /// Make a running server read its exports again
    Reload(reload::Args),
    /// Free the locks and open files of a client that is dead
    Evict(evict::Args),
    /// Move all of a cluster member's work to the others, as before an upgrade
    Drain(drain::Args),
    /// Limit the bytes and calls per second of a client or a user, or list the limits
    Limit(limit::Args),
    /// Print a shell's completion script
    #[command(display_order = 1000)]
    Completions(manual::CompletionsArgs),
    /// Write the manual pages
    #[command(hide = true)]
    Manual(manual::ManualArgs),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve(args) => serve::run(*args),
            Self::Top(args) => top::run(&args),
            Self::Status(args) => status::run(&args),
            Self::Reload(args) => reload::run(&args),
            Self::Evict(args) => evict::run(&args),
            Self::Drain(args) => drain::run(&args),
            Self::Limit(args) => limit::run(&args),
            Self::Completions(args) => manual::completions(&args),
            Self::Manual(args) => manual::manual(&args),
        }
    }
}

/// A count with its noun, such as "1 lock" or "2 locks".
fn counted(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}
