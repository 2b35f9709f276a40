//! `wirefs sync`

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use indicatif::HumanBytes;
use wirefs_copy::{Action, Compare, Filter, Keep, Location, Options, Plan, printable};

use super::running::{Running, usage};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also keep owners, hard links and extended attributes
    #[arg(short, long)]
    archive: bool,
    /// Compare the contents of files of equal size, and not their times
    #[arg(short, long)]
    checksum: bool,
    /// Remove what only DESTINATION has, unless anything has failed
    #[arg(long)]
    delete: bool,
    /// List what would be done, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Neither copy nor delete what matches: *.tmp, /logs, cache/
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Sync only the paths in FILE, or - for standard input: one to a line, from SOURCE
    #[arg(long, value_name = "FILE")]
    files_from: Option<PathBuf>,
    /// The paths of --files-from each end in NUL
    #[arg(short = '0', long, requires = "files_from")]
    from0: bool,
    /// The most to move each second: 500K, 1.5M, 2G. A bare number is KiB, and 0 is no limit
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    bwlimit: Option<u64>,
    /// List each change
    #[arg(short, long)]
    itemize: bool,
    /// Print only the summary, as JSON
    #[arg(long, conflicts_with = "itemize")]
    json: bool,
    /// Show no progress bar and no summary
    #[arg(short, long)]
    quiet: bool,
    /// A local path or a URL
    #[arg(value_parser = super::stored())]
    source: Location,
    /// A local path or a URL. It is made the same as SOURCE, with or without a trailing slash
    #[arg(value_parser = super::stored())]
    destination: Location,
}

/// As in rsync: K, KiB, M and so on count in 1024s, and KB and MB in thousands.
fn parse_rate(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.strip_suffix("/s").unwrap_or(&text);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = |letter| "kmgt".find(letter).map(|index| index as i32 + 1);
    let scale = match unit.chars().collect::<Vec<_>>()[..] {
        [] => Some(1024.0),
        ['b'] => Some(1.0),
        [letter] | [letter, 'i', 'b'] => power(letter).map(|power| 1024f64.powi(power)),
        [letter, 'b'] => power(letter).map(|power| 1000f64.powi(power)),
        _ => None,
    };
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let rate = number.zip(scale).ok_or("give a rate such as 500K, 1.5M or 2G")?;
    Ok((rate.0 * rate.1).ceil() as u64)
}

impl Arguments {
    fn filter(&self) -> anyhow::Result<Filter> {
        let filter = Filter::excluding(&self.exclude).map_err(usage)?;
        let Some(path) = &self.files_from else { return Ok(filter) };
        let (mut list, shown) = (Vec::new(), printable(path.as_os_str()));
        let read = match path == Path::new("-") {
            true => io::stdin().read_to_end(&mut list),
            false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut list)),
        };
        read.with_context(|| shown.clone())?;
        filter.keeping_to(&list, self.from0).map_err(|problem| usage(format!("{shown}: {problem}")))
    }
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { source, destination, dry_run, json, quiet, .. } = &arguments;
    let options = Options {
        moves_data: true,
        keep: if arguments.archive { Keep::All } else { Keep::ModesAndTimes },
        dry_run: *dry_run,
        bytes_per_second: arguments.bwlimit.filter(|&rate| rate > 0),
        ..Options::default()
    };
    wirefs_copy::check_usage(std::slice::from_ref(source), destination, options).map_err(usage)?;
    let running = Running::new(options, !quiet && !dry_run)?;
    // A list that cannot be written does not stop the sync, and is reported once.
    let unwritten = Arc::new(OnceLock::new());
    let (bar, first_error) = (running.bar.clone(), unwritten.clone());
    let announce = move |action, path: &Path| {
        let print = || writeln!(io::stdout(), "{} {}", verb(action), printable(path.as_os_str()));
        let _ = bar.suspend(print).map_err(|error| first_error.set(error));
    };
    let plan = Plan {
        compare: if arguments.checksum { Compare::Contents } else { Compare::SizeAndTime },
        deletes: arguments.delete,
        filter: arguments.filter()?,
        announce: (arguments.itemize || *dry_run && !json).then(|| Box::new(announce) as _),
    };
    let start = Instant::now();
    let status = running.run(wirefs_copy::sync(source, destination, plan, &running.job)).await?;
    if let Some(error) = unwritten.get() {
        running.note_output(error);
        return Ok(ExitCode::FAILURE);
    }
    if *json || !quiet {
        writeln!(io::stdout(), "{}", summary(&running, &arguments, start.elapsed()))?;
    }
    Ok(status)
}

fn verb(action: Action) -> &'static str {
    match action {
        Action::Copy => "copy",
        Action::MakeFolder => "mkdir",
        Action::Link => "link",
        Action::Update => "update",
        Action::Delete => "delete",
    }
}

fn summary(running: &Running, arguments: &Arguments, time: Duration) -> String {
    let (progress, read) = (&running.job.progress, |count: &AtomicU64| count.load(Relaxed));
    let [copied, updated, deleted, unchanged] =
        [&progress.files, &progress.updated, &progress.deleted, &progress.unchanged].map(read);
    let [sent, resumed] = [&progress.sent_bytes, &progress.resumed_bytes].map(read);
    let (errors, seconds) = (running.errors(), time.as_secs_f64());
    if arguments.json {
        let summary = serde_json::json!({
            "version": 1, "dry_run": arguments.dry_run, "copied": copied, "updated": updated,
            "deleted": deleted, "unchanged": unchanged, "errors": errors, "sent_bytes": sent,
            "resumed_bytes": resumed, "seconds": seconds,
        });
        return summary.to_string();
    }
    let resumed =
        if resumed > 0 { format!(", {} resumed", HumanBytes(resumed)) } else { "".into() };
    format!(
        "{}{copied} copied ({}{resumed}), {updated} updated, {deleted} deleted, \
         {unchanged} unchanged, {errors} failed, in {seconds:.1} s",
        if arguments.dry_run { "dry run: " } else { "" },
        HumanBytes(sent),
    )
}

#[cfg(test)]
mod tests {
    use super::parse_rate;

    #[test]
    fn rates_read_as_in_rsync() {
        let rates = ["100", "1.5M", "2g", "1 MiB/s", "1MB", "7b", "0"].map(parse_rate);
        assert_eq!(rates, [102_400, 3 << 19, 2 << 30, 1 << 20, 1_000_000, 7, 0].map(Ok));
        assert!(["", "-1", "fast", "1Mbit", "1,5M"].map(parse_rate).iter().all(Result::is_err));
    }
}
