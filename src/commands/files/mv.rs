//! `wirefs mv`

use std::process::ExitCode;

use wirefs_copy::{Keep, Location, Options};

use super::running::{Running, usage};

#[derive(clap::Args)]
pub struct Arguments {
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
    /// A local path or a URL
    #[arg(value_name = "SOURCE", required = true, value_parser = super::stored())]
    sources: Vec<Location>,
    /// A local path or a URL
    #[arg(value_parser = super::stored())]
    destination: Location,
}

pub async fn run(Arguments { quiet, sources, destination }: Arguments) -> anyhow::Result<ExitCode> {
    let options =
        Options { moves_data: true, keep: Keep::AllButForeignOwners, ..Options::default() };
    wirefs_copy::check_usage(&sources, &destination, options).map_err(usage)?;
    let running = Running::new(options, !quiet)?;
    let work = async {
        if let Some(sources) = running.expand_sources(&sources).await {
            wirefs_copy::move_to(&sources, &destination, &running.job).await;
        }
    };
    running.run(work).await
}
