//! `wirefs cp`

use std::process::ExitCode;

use wirefs_copy::{Location, Options};

use super::running::{Running, usage};

#[derive(clap::Args)]
pub struct Arguments {
    /// Copy folders with everything in them
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Copy what the symbolic links in a folder point to, and not the links
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Read each copy back and compare it with its source, before it gets its name
    #[arg(long)]
    verify: bool,
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
    /// A local path, a URL, or - for standard input
    #[arg(value_name = "SOURCE", required = true, value_parser = super::location())]
    sources: Vec<Location>,
    /// A local path, a URL, or - for standard output
    #[arg(value_parser = super::location())]
    destination: Location,
}

pub async fn run(arguments: Arguments, umask: u32) -> anyhow::Result<ExitCode> {
    let Arguments { recursive, dereference, verify, quiet, sources, destination } = arguments;
    let options =
        Options { recursive, follows_links: dereference, verify, umask, ..Options::default() };
    let shows_bar = !quiet && !matches!(destination, Location::Standard);
    copy(&sources, &destination, options, shows_bar).await
}

pub async fn copy(
    sources: &[Location],
    destination: &Location,
    options: Options,
    shows_bar: bool,
) -> anyhow::Result<ExitCode> {
    wirefs_copy::check_usage(sources, destination, options).map_err(usage)?;
    let running = Running::new(Options { moves_data: true, ..options }, shows_bar)?;
    let work = async {
        if let Some(sources) = running.expand_sources(sources).await {
            wirefs_copy::copy(&sources, destination, &running.job).await;
        }
    };
    running.run(work).await
}
