//! `wirefs doctor`.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::error::ErrorKind;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use wirefs_bench::{Cancel, Target};
use wirefs_doctor::{Fleet, Plan, Report, examine, watch};

const PROGRESS_STEPS: u64 = 100;

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder on any mount, an nfs:// URL, or a saved report. With none, this host is checked
    #[arg(value_name = "TARGET")]
    target: Option<PathBuf>,

    /// A host that runs `wirefs agent`; may be repeated. An NFS server is tried without this
    #[arg(long = "peer", value_name = "HOST[:PORT]")]
    peers: Vec<String>,

    /// Add the saved output of `lst stat`, ib_write_bw, ib_read_bw or fio's JSON; may be repeated
    #[arg(long = "import", value_name = "FILE")]
    imports: Vec<PathBuf>,

    /// Add no load: read an NFS mount's counters while your job runs, and say where its time goes
    #[arg(long, requires = "target", conflicts_with_all = ["peers", "fleet"])]
    watch: bool,

    /// Load TARGET together with other doctors, N in all. Under srun or mpirun, that is the default
    #[arg(long, value_name = "N", requires = "target", conflicts_with = "peers",
          value_parser = clap::value_parser!(u16).range(1..))]
    fleet: Option<u16>,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also keep the report, as a baseline for --against
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

    /// Say which layers and settings differ from this saved report
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,

    /// About how long to measure
    #[arg(long, value_name = "SECONDS", default_value_t = Plan::default().time.as_secs(),
          value_parser = clap::value_parser!(u64).range(1..=3600))]
    time: u64,

    /// The most that a scratch file may hold; a run writes up to four to the target
    #[arg(long, value_name = "MIB", default_value_t = Plan::default().file_bytes >> 20,
          value_parser = clap::value_parser!(u64).range(8..=1 << 20))]
    file_size: u64,
}

impl Arguments {
    pub fn run(self) -> anyhow::Result<()> {
        // What can be wrong with the files is found before the minute is spent.
        let baseline = self.against.as_deref().map(Report::load).transpose()?;
        let mut imported = Report::new();
        self.imports.iter().try_for_each(|file| imported.import(file))?;
        self.save.iter().chain(&self.html).try_for_each(|file| check_folder(file))?;

        let mut report = match &self.target {
            Some(saved) if saved.is_file() && !self.peers.is_empty() => {
                let message =
                    "a saved report is not measured again, so --peer does not go with it\n";
                return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message).into());
            }
            Some(saved) if saved.is_file() => Report::load(saved)?,
            // Figures from elsewhere say nothing of this host's link.
            None if self.peers.is_empty() && !self.imports.is_empty() => Report::new(),
            _ => match self.measure()? {
                Some(report) => report,
                // Another doctor of the fleet has the report.
                None => return Ok(()),
            },
        };
        report.absorb(imported);
        if let Some(baseline) = &baseline {
            report.compare_with(baseline);
        }

        let mut output = std::io::stdout();
        let is_styled = output.is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let text = if self.json { report.to_json() } else { report.to_text(is_styled) };
        let printed = output.write_all(text.as_bytes());
        self.save.iter().try_for_each(|file| replace(file, &report.to_json()))?;
        self.html.iter().try_for_each(|file| replace(file, &report.to_html()))?;
        match printed {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            printed => printed.context("cannot print the report"),
        }
    }

    fn measure(&self) -> anyhow::Result<Option<Report>> {
        let mut plan = Plan::default();
        (plan.target, plan.peers) = (self.target.clone().map(Into::into), self.peers.clone());
        (plan.time, plan.file_bytes) = (Duration::from_secs(self.time), self.file_size << 20);
        let bar = ProgressBar::new(PROGRESS_STEPS)
            .with_style(ProgressStyle::with_template("{bar:20} {elapsed:>3} {wide_msg}")?)
            .with_finish(ProgressFinish::AndClear);
        let progress = |share: f64, what: &str| {
            bar.set_position((share * PROGRESS_STEPS as f64) as u64);
            bar.set_message(what.to_owned());
        };
        let (cancel, fleet) = (Cancel::on_signals()?, Fleet::new(self.fleet.map(usize::from)));
        Ok(match (&plan.target, fleet) {
            (Some(Target::Local(folder)), _) if self.watch => {
                Some(watch(folder, plan.time, &cancel, &progress)?)
            }
            (Some(Target::Local(folder)), Some(fleet)) if self.peers.is_empty() => {
                fleet.examine(folder, &plan, &cancel, &progress)?
            }
            _ if self.watch || self.fleet > Some(1) => {
                let message = "--watch and --fleet need a folder on a mount, and not a URL\n";
                return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message).into());
            }
            _ => Some(examine(&plan, &cancel, &progress)?),
        })
    }
}

fn check_folder(file: &Path) -> anyhow::Result<()> {
    let folder = file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "cannot write {}: there is no such folder", file.display());
    ensure!(!file.is_dir(), "cannot write {}: it is a folder", file.display());
    Ok(())
}

/// An old baseline is lost only once the new one is whole. A pipe or a link is written through.
fn replace(file: &Path, contents: &str) -> anyhow::Result<()> {
    let written = if file.symlink_metadata().is_ok_and(|old| old.is_file()) {
        let mut new = file.as_os_str().to_owned();
        new.push(format!(".{}.new", std::process::id()));
        std::fs::File::create_new(&new)
            .and_then(|mut partial| {
                partial.write_all(contents.as_bytes()).and_then(|()| partial.sync_all())
            })
            .and_then(|()| std::fs::rename(&new, file))
            .inspect_err(|_| _ = std::fs::remove_file(&new))
    } else {
        std::fs::write(file, contents)
    };
    written.with_context(|| format!("cannot write {}", file.display()))
}
