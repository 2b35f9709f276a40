//! `wirefs ls`

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use wirefs_client::{FileKind, Metadata};
use wirefs_copy::{Listed, Location, printable};

#[derive(clap::Args)]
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
    /// A folder, or one file
    #[arg(value_name = "URL", value_parser = super::remote())]
    location: Location,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let entries = wirefs_copy::list(&arguments.location, arguments.long, arguments.all).await?;
    match print(&entries, &arguments) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn print(entries: &[Listed], arguments: &Arguments) -> io::Result<()> {
    let is_raw = arguments.zero && !io::stdout().is_terminal();
    let mut output = BufWriter::new(io::stdout().lock());
    let width = |number: fn(&Metadata) -> u64| {
        entries.iter().map(|entry| number(&entry.metadata)).max().unwrap_or(0).to_string().len()
    };
    let columns: [fn(&Metadata) -> u64; 4] =
        [|it| it.links.into(), |it| it.uid.into(), |it| it.gid.into(), |it| it.len];
    let (widths, zone) = (columns.map(width), TimeZone::system());
    for Listed { name, metadata, target } in entries {
        if arguments.long {
            write!(output, "{}", mode_letters(metadata.kind, metadata.mode))?;
            for (number, width) in columns.iter().zip(widths) {
                write!(output, " {:width$}", number(metadata))?;
            }
            let time = Timestamp::try_from(metadata.modified).unwrap_or(Timestamp::UNIX_EPOCH);
            write!(output, " {} ", zone.to_datetime(time).strftime("%Y-%m-%d %H:%M"))?;
        }
        match is_raw {
            true => output.write_all(name.as_bytes())?,
            false => output.write_all(printable(name).as_bytes())?,
        }
        if let Some(target) = target {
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
