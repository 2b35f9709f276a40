//! `wirefs rm`

use std::io::ErrorKind;
use std::process::ExitCode;

use wirefs_copy::{Failure, Location, Options, expand, remove};

use super::running::Running;

#[derive(clap::Args)]
pub struct Arguments {
    /// Remove folders with everything in them
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Accept a name that does not exist, and a pattern that matches none
    #[arg(short, long)]
    force: bool,
    /// The names to remove
    #[arg(value_name = "URL", required = true, value_parser = super::remote())]
    names: Vec<Location>,
}

pub async fn run(Arguments { recursive, force, names }: Arguments) -> anyhow::Result<ExitCode> {
    let running = Running::new(Options::default(), false)?;
    let job = &running.job;
    let note = |outcome: Result<(), Failure>| match outcome {
        Err(failure) if force && failure.kind() == ErrorKind::NotFound => {}
        outcome => job.note(outcome),
    };
    let work = async {
        for pattern in &names {
            let mut matches = Vec::new();
            note(expand(pattern, job).await.map(|found| matches = found));
            // What is inside a folder goes before the folder.
            for name in matches.iter().rev() {
                note(remove(name, recursive, job).await);
            }
        }
        Ok(())
    };
    running.run_droppable(work).await
}
