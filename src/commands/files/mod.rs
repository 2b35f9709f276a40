//! Subcommands that work on a server's files.

mod cat;
mod cp;
mod ls;
mod mkdir;
mod rm;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::builder::{OsStringValueParser, TypedValueParser};
use wirefs_copy::{Failure, Location};

const URL_HELP: &str = "A URL is nfs://HOST[:PORT]/PATH[?OPTION=VALUE&...]. The usual options are \
    version=3|4.1|4.2, proto=tcp|rdma, nconnect=N, rail=HOST and timeout=SECONDS.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy files to or from an NFS server, with no mount
    #[command(after_help = URL_HELP)]
    Cp(cp::Arguments),
    /// List a folder on an NFS server
    #[command(after_help = URL_HELP)]
    Ls(ls::Arguments),
    /// Write files from an NFS server to standard output
    #[command(after_help = URL_HELP)]
    Cat(cat::Arguments),
    /// Make folders on an NFS server
    #[command(after_help = URL_HELP)]
    Mkdir(mkdir::Arguments),
    /// Remove files or folders from an NFS server
    #[command(after_help = URL_HELP)]
    Rm(rm::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        // Reading the umask changes it for a moment, so it is read before any thread starts.
        let umask = rustix::process::umask(rustix::fs::Mode::empty());
        rustix::process::umask(umask);
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(async {
            match self {
                Self::Cp(arguments) => cp::run(arguments, umask.bits()).await,
                Self::Ls(arguments) => ls::run(arguments).await,
                Self::Cat(arguments) => cat::run(arguments).await,
                Self::Mkdir(arguments) => Ok(mkdir::run(arguments, umask.bits()).await),
                Self::Rm(arguments) => Ok(rm::run(arguments).await),
            }
        });
        // A thread may still be waiting on a pipe.
        runtime.shutdown_background();
        outcome
    }
}

fn location() -> impl TypedValueParser<Value = Location> {
    OsStringValueParser::new().try_map(|argument: OsString| Location::parse(&argument))
}

fn remote() -> impl TypedValueParser<Value = Location> {
    location().try_map(|location| match location {
        Location::Remote { .. } => Ok(location),
        _ => Err("give a URL such as nfs://HOST/PATH"),
    })
}

/// Does `work` for every location, whether or not an earlier one failed.
async fn for_each(
    locations: &[Location],
    work: impl AsyncFn(&Location) -> Result<(), Failure>,
) -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    for location in locations {
        if let Err(failure) = work(location).await {
            eprintln!("wirefs: {failure}");
            status = ExitCode::FAILURE;
        }
    }
    status
}
