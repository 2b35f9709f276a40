//! Puts the saved output of other benchmarks on the ladder, in true units.

mod fio;
mod lst;
mod perftest;

use std::path::Path;

use crate::report::{Report, Rung};
use crate::saved::read_text;
use crate::{Error, Result, verdict};

/// What one file adds to a report.
#[derive(Debug, Default)]
struct Import {
    rungs: Vec<Rung>,
    notes: Vec<String>,
}

/// The error says what is wrong with the file.
type Parsed = std::result::Result<Import, String>;

impl Report {
    /// Adds the output of `lst stat`, `ib_write_bw`, `ib_read_bw`, or fio's JSON.
    pub fn import(&mut self, path: &Path) -> Result<()> {
        let import = parse(&read_text(path)?)
            .map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        for rung in import.rungs {
            self.add_imported(Rung { imported: Some(name.to_string()), ..rung });
        }
        for note in import.notes {
            self.note(format!("{name}: {note}"), Vec::new());
        }
        verdict::judge(self);
        Ok(())
    }

    /// Adds all that was imported into `other`.
    pub fn absorb(&mut self, other: Self) {
        other.rungs.into_iter().for_each(|rung| self.add_imported(rung));
        other.notes.into_iter().for_each(|note| self.note(note.text, note.commands));
        verdict::judge(self);
    }

    /// A tool's reads and its writes often come in two files, and share a rung.
    fn add_imported(&mut self, new: Rung) {
        let other_half = self.rungs.iter_mut().find(|old| {
            (old.imported.is_some() && old.layer == new.layer && old.variant == new.variant)
                && (old.read.is_none() || new.read.is_none())
                && (old.write.is_none() || new.write.is_none())
        });
        let Some(old) = other_half else { return self.rungs.push(new) };
        old.read = old.read.take().or(new.read);
        old.write = old.write.take().or(new.write);
        old.imported = old.imported.take().zip(new.imported).map(|(a, b)| format!("{a}, {b}"));
    }
}

fn parse(text: &str) -> Parsed {
    let lower = text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ");
    let import = if fio::MARKS.iter().any(|mark| lower.contains(mark)) {
        fio::parse(text)?
    } else if lower.contains("[lnet ") {
        lst::parse(text)?
    } else if lower.contains("bw average") {
        perftest::parse(text)?
    } else if lower.contains("run status group") {
        return Err("this is fio's plain output; run fio with --output-format=json".into());
    } else {
        return Err("not the output of `lst stat`, ib_write_bw, ib_read_bw or fio's JSON".into());
    };
    if import.rungs.is_empty() {
        return Err("it holds no bandwidth above zero; was the run cut short?".into());
    }
    Ok(import)
}

/// Each line's number and its words in lower case, without the `>` of a quoted mail.
fn lines(text: &str) -> impl Iterator<Item = (usize, Vec<String>)> {
    text.lines().enumerate().map(|(index, line)| {
        let line = line.trim_start_matches(|c: char| c == '>' || c.is_whitespace());
        (index + 1, line.split_whitespace().map(str::to_lowercase).collect())
    })
}

fn bandwidth(word: &str, line: usize) -> std::result::Result<f64, String> {
    let value = word.parse().ok().filter(|value: &f64| (0.0..1e12).contains(value));
    value.ok_or_else(|| format!("line {line}: {word:?} is not a bandwidth, such as 1234.56"))
}
