//! `wirefs ls`

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use wirefs_client::{FileKind, Metadata};
use wirefs_copy::{Folder, Listed, Location, Options, look_at, printable};

use super::running::Running;
use super::sizes::human;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    /// Also show the mode, links, owner, group, size in bytes and time of last change
    #[arg(short, long)]
    long: bool,
    /// Also show names that start with a dot
    #[arg(short, long)]
    all: bool,
    /// End each name with NUL and, except on a terminal, escape nothing
    #[arg(short = '0', long, conflicts_with = "long")]
    zero: bool,
    /// Also list every folder below. No link is followed
    #[arg(short = 'R', long)]
    recursive: bool,
    /// With -l, show sizes such as 1.5K, 234M and 2G
    #[arg(short, long)]
    human_readable: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    /// Folders or files
    #[arg(value_name = "URL", required = true, value_parser = super::remote())]
    locations: Vec<Location>,
}

struct Lister<'a> {
    arguments: &'a Arguments,
    running: &'a Running,
    has_printed: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let running = Running::new(Options::default(), false)?;
    let mut lister = Lister { arguments: &arguments, running: &running, has_printed: false };
    running.run_droppable(lister.list_all()).await
}

/// The deepest folder that holds all of `locations`.
fn common_folder(locations: &[Location]) -> PathBuf {
    let parents: Vec<_> = locations.iter().filter_map(|it| it.path().parent()).collect();
    let holds_all = |folder: &&Path| parents.iter().all(|parent| parent.starts_with(folder));
    parents.iter().take(1).flat_map(|first| first.ancestors().find(holds_all)).collect()
}

impl Lister<'_> {
    /// As ls(1) does: the files first, and then each folder under a heading.
    async fn list_all(&mut self) -> io::Result<()> {
        let locations = self.running.expand(&self.arguments.locations).await;
        let (common, mut files, mut folders) = (common_folder(&locations), Vec::new(), Vec::new());
        for location in &locations {
            let path = location.path().strip_prefix(&common).unwrap_or(location.path());
            match look_at(location, &self.running.job).await {
                Ok((_, Some(folder))) if locations.len() == 1 => {
                    folders.push((Path::new(""), folder))
                }
                Ok((_, Some(folder))) => folders.push((path, folder)),
                Ok((file, None)) => files.push(Listed { name: path.into(), ..file }),
                Err(failure) => self.running.job.note(Err(failure)),
            }
        }
        print(&files, self.arguments)?;
        self.has_printed = !files.is_empty();
        for (path, folder) in folders {
            self.list(&folder, path).await?;
        }
        Ok(())
    }

    async fn list(&mut self, folder: &Folder, path: &Path) -> io::Result<()> {
        let Arguments { long, all, zero, recursive, .. } = *self.arguments;
        let mut entries = Vec::new();
        let listed = folder.list(long, all).await.map(|listed| entries = listed);
        self.running.job.note(listed);
        let is_subfolder = |entry: &&Listed| recursive && entry.metadata.kind == FileKind::Dir;
        let subfolders: Vec<_> =
            entries.iter().filter(is_subfolder).map(|it| it.name.clone()).collect();
        if zero {
            // A program gets paths, since it could not tell a heading from a name.
            entries.iter_mut().for_each(|entry| entry.name = path.join(&entry.name).into());
        } else if recursive || !path.as_os_str().is_empty() {
            let heading = if path.as_os_str().is_empty() { Path::new(".") } else { path };
            let gap = if std::mem::replace(&mut self.has_printed, true) { "\n" } else { "" };
            writeln!(io::stdout(), "{gap}{}:", printable(heading.as_os_str()))?;
        }
        print(&std::mem::take(&mut entries), self.arguments)?;
        for name in subfolders {
            match folder.enter(name.as_ref()).await {
                Ok(inner) => Box::pin(self.list(&inner, &path.join(name))).await?,
                Err(failure) => self.running.job.note(Err(failure)),
            }
        }
        Ok(())
    }
}

fn print(entries: &[Listed], arguments: &Arguments) -> io::Result<()> {
    let is_raw = arguments.zero && !io::stdout().is_terminal();
    let mut output = BufWriter::new(io::stdout().lock());
    let columns = |it: &Metadata| {
        let size = if arguments.human_readable { human(it.len) } else { it.len.to_string() };
        [it.links.to_string(), it.uid.to_string(), it.gid.to_string(), size]
    };
    let (mut widths, zone) = ([0; 4], TimeZone::system());
    for entry in entries.iter().filter(|_| arguments.long) {
        for (width, text) in widths.iter_mut().zip(columns(&entry.metadata)) {
            *width = text.len().max(*width);
        }
    }
    for Listed { name, metadata, target } in entries {
        if arguments.long {
            write!(output, "{}", mode_letters(metadata.kind, metadata.mode))?;
            for (text, width) in columns(metadata).iter().zip(widths) {
                write!(output, " {text:>width$}")?;
            }
            let time = Timestamp::try_from(metadata.modified).unwrap_or(Timestamp::UNIX_EPOCH);
            write!(output, " {} ", zone.to_datetime(time).strftime("%Y-%m-%d %H:%M"))?;
        }
        match is_raw {
            true => output.write_all(name.as_bytes())?,
            false => output.write_all(printable(name).as_bytes())?,
        }
        if let Some(target) = target.as_ref().filter(|_| arguments.long) {
            write!(output, " -> {}", printable(target.as_os_str()))?;
        }
        output.write_all(if arguments.zero { b"\0" } else { b"\n" })?;
    }
    output.flush()
}

fn mode_letters(kind: FileKind, mode: u32) -> String {
    let mut letters = String::from(match kind {
        FileKind::File => '-',
        FileKind::Dir => 'd',
        FileKind::Symlink => 'l',
        _ => '?',
    });
    for (shift, special_bit, special) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let has = |bit: u32| mode >> shift & bit != 0;
        letters.push(if has(4) { 'r' } else { '-' });
        letters.push(if has(2) { 'w' } else { '-' });
        letters.push(match (mode & special_bit != 0, has(1)) {
            (true, true) => special,
            (true, false) => special.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    letters
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_read_as_in_ls() {
        assert_eq!(mode_letters(FileKind::File, 0o6741), "-rwsr-S--x");
        assert_eq!(mode_letters(FileKind::Dir, 0o1777), "drwxrwxrwt");
    }
}
