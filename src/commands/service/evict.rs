//! `wirefs evict`

use std::io::Write;
use std::process::ExitCode;

use super::counted;
use super::state::State;

#[derive(clap::Args)]
pub struct Args {
    /// The client's address, host name or ID, as `wirefs status` lists them
    client: String,

    #[command(flatten)]
    state: State,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let evicted = args.state.connect()?.evict(&args.client)?;
    anyhow::ensure!(
        !evicted.is_empty(),
        "no client is {:?}; `wirefs status` lists them",
        args.client
    );
    for client in evicted {
        let (opens, locks) =
            (counted(client.opens, "open file"), counted(client.locks.len(), "lock"));
        writeln!(
            std::io::stdout(),
            "evicted {} ({}): freed {opens} and {locks}",
            client.id,
            client.name
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
