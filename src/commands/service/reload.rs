//! `wirefs reload`

use std::io::Write;
use std::process::ExitCode;

use wirefs_server::config::Problem;

use super::counted;
use super::state::State;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: State,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let reloaded = args.state.connect()?.reload()?;
    reloaded.problems.iter().for_each(Problem::log);
    anyhow::ensure!(reloaded.applied, "nothing was reloaded: the old exports stay in force");
    writeln!(std::io::stdout(), "{} in force", counted(reloaded.exports, "export"))?;
    Ok(if reloaded.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
