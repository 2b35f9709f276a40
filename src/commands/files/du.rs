//! `wirefs du`

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use wirefs_copy::{Location, Options, Usage, look_at, printable};

use super::running::Running;
use super::sizes::human;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    /// Show only a total for each argument
    #[arg(short, long, conflicts_with = "max_depth")]
    summarize: bool,
    /// Show folders down to this depth only
    #[arg(short = 'd', long, value_name = "N")]
    max_depth: Option<usize>,
    /// Show sizes such as 1.5K, 234M and 2G, and not in KiB
    #[arg(short, long)]
    human_readable: bool,
    /// Count the lengths of files, and not the space that they take
    #[arg(long)]
    apparent_size: bool,
    /// As --apparent-size, in bytes
    #[arg(short, long)]
    bytes: bool,
    /// End with the total of all arguments
    #[arg(short = 'c', long)]
    total: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    /// Folders or files
    #[arg(value_name = "URL", required = true, value_parser = super::remote())]
    locations: Vec<Location>,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let running = Running::new(Options::default(), false)?;
    running.run_droppable(add_up(&arguments, &running)).await
}

async fn add_up(arguments: &Arguments, running: &Running) -> io::Result<()> {
    let deepest = if arguments.summarize { 0 } else { arguments.max_depth.unwrap_or(usize::MAX) };
    let mut print = |path: &Path, depth: usize, bytes: u64| {
        let size = match (arguments.human_readable, arguments.bytes) {
            _ if depth > deepest => return Ok(()),
            (true, _) => human(bytes),
            (_, true) => bytes.to_string(),
            _ => bytes.div_ceil(1024).to_string(),
        };
        writeln!(io::stdout(), "{size}\t{}", printable(path.as_os_str()))
    };
    let mut usage = Usage::new(&running.job, arguments.apparent_size || arguments.bytes);
    let mut total = 0u64;
    for location in running.expand(&arguments.locations).await {
        let (entry, folder) = match look_at(&location, &running.job).await {
            Ok(found) => found,
            Err(failure) => {
                running.job.note(Err(failure));
                continue;
            }
        };
        let (mut bytes, shown) = (usage.of_entry(&entry.metadata), location.shown());
        if let Some(folder) = folder {
            bytes = bytes.saturating_add(usage.of_contents(&folder, &shown, &mut print).await?);
        }
        print(&shown, 0, bytes)?;
        total = total.saturating_add(bytes);
    }
    if arguments.total { print("total".as_ref(), 0, total) } else { Ok(()) }
}
