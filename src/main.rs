//! The `wirefs` command: parses the command line and hands over to one file per subcommand.

mod commands;
mod log;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use wirefs_sys::costs::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// An NFS server and client over RDMA and TCP, and a doctor that says where the speed goes.
#[derive(Parser)]
#[command(name = "wirefs", version)]
struct Cli {
    /// Log more detail to standard error
    #[arg(short, long, global = true)]
    verbose: bool,

    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    wirefs_sys::signals::survive_file_size_limit();
    let cli = Cli::parse_from(commands::with_two_dashes(std::env::args_os()));
    log::start(cli.verbose);
    let outcome = cli.command.run();
    log::flush();
    outcome.unwrap_or_else(|error| match error.downcast::<clap::Error>() {
        // Wrong usage that only a subcommand can see also exits with status 2.
        Ok(usage) => usage.exit(),
        Err(error) if is_closed_output(&error) => ExitCode::FAILURE,
        Err(error) => {
            _ = writeln!(std::io::stderr(), "wirefs: {error:#}");
            ExitCode::FAILURE
        }
    })
}

/// Whether the reader of a pipe has left, as `head` does. Any other broken pipe names its peer.
fn is_closed_output(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    kind == Some(std::io::ErrorKind::BrokenPipe) && error.source().is_none()
}
