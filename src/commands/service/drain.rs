//! `wirefs drain`

use std::io::Write;
use std::process::ExitCode;

use super::state::State;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: State,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    args.state.connect()?.drain()?;
    writeln!(std::io::stdout(), "drained: this member takes no work until it is started again")?;
    Ok(ExitCode::SUCCESS)
}
