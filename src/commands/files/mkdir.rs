//! `wirefs mkdir`

use std::process::ExitCode;

use wirefs_copy::{Location, Options, make_folder};

use super::running::Running;

#[derive(clap::Args)]
pub struct Arguments {
    /// Make missing parents too, and accept a folder that exists
    #[arg(short, long)]
    parents: bool,
    /// The folders to make
    #[arg(value_name = "URL", required = true, value_parser = super::remote())]
    folders: Vec<Location>,
}

pub async fn run(
    Arguments { parents, folders }: Arguments,
    umask: u32,
) -> anyhow::Result<ExitCode> {
    let running = Running::new(Options::default(), false)?;
    let work = async {
        for folder in &folders {
            running.job.note(make_folder(folder, parents, 0o777 & !umask, &running.job).await);
        }
        Ok(())
    };
    running.run_droppable(work).await
}
