//! The report in a terminal of 80 columns.

use std::fmt::Write;

use super::{ABSENT, LEGEND, share};
use crate::report::{Comparison, Direction, Figure, Finding, Layer, Report};
use crate::units::megabytes;

const COLUMNS: usize = 80;
const LABEL_COLUMNS: usize = 19;
const BAR_COLUMNS: usize = 12;
const INDENT: &str = "   ";

/// Text in which nothing from a report can act as a control code.
struct Page {
    text: String,
    is_styled: bool,
}

impl Page {
    fn line(&mut self, line: &str) {
        for character in line.trim_end().chars() {
            match character.is_control() {
                true => self.text.extend(character.escape_default()),
                false => self.text.push(character),
            }
        }
        self.text.push('\n');
    }

    fn title(&mut self, title: &str) {
        let (bold, plain) = if self.is_styled { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
        let gap = if self.text.is_empty() { "" } else { "\n" };
        self.text.extend([gap, bold]);
        self.paragraph("", "", title);
        self.text.insert_str(self.text.len() - 1, plain);
    }

    fn paragraph(&mut self, first: &str, rest: &str, text: &str) {
        let options = textwrap::Options::new(COLUMNS)
            .initial_indent(first)
            .subsequent_indent(rest)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::wrap(&text.replace('\n', "\\n"), options).iter().for_each(|line| self.line(line));
    }

    /// Folds a command between its words, so that it can still be pasted.
    fn command(&mut self, command: &str) {
        let (mut line, mut word) = (format!("{INDENT} "), String::new());
        for part in command.split(' ') {
            word.extend([" ", part]);
            let is_inside_quotes = shlex::split(&word).is_none();
            if is_inside_quotes || part == "-o" {
                continue;
            }
            if line.len() + word.len() > COLUMNS - 2 && !line.trim().is_empty() {
                self.line(&format!("{line} \\"));
                line = format!("{INDENT}   ");
            }
            line.push_str(&std::mem::take(&mut word));
        }
        self.line(&(line + &word));
    }
}

impl Report {
    /// The ladder, the verdict and the findings. `is_styled` makes the titles bold.
    pub fn to_text(&self, is_styled: bool) -> String {
        let mut page = Page { text: String::new(), is_styled };
        page.title(&self.heading());
        if self.rungs.iter().all(|rung| rung.layer == Layer::Link) && self.target.is_none() {
            self.settings_table(&mut page);
        }
        if !self.rungs.is_empty() {
            self.ladder(&mut page);
        }
        for table in self.tables() {
            page.title(table.title);
            for row in &table.rows {
                let numbers: String = row[1..].iter().map(|cell| format!("{cell:>12}")).collect();
                let width = COLUMNS - INDENT.len() - 12 * (row.len() - 1);
                page.line(&format!("{INDENT}{:width$.width$}{numbers}", row[0]));
            }
        }
        page.title("Verdict");
        for sentence in &self.verdict.summary {
            page.paragraph(INDENT, INDENT, sentence);
        }
        for (index, finding) in self.findings.iter().enumerate() {
            write_finding(&mut page, index + 1, finding);
        }
        if let Some(comparison) = &self.comparison {
            write_comparison(&mut page, comparison);
        }
        if !self.notes.is_empty() {
            page.title("Notes");
        }
        for note in &self.notes {
            page.paragraph(" - ", INDENT, &note.text);
            note.commands.iter().for_each(|command| page.command(command));
        }
        page.text
    }

    fn settings_table(&self, page: &mut Page) {
        for (name, value) in self.settings() {
            let name = name.strip_prefix("client.").unwrap_or(&name);
            page.paragraph(&format!("{INDENT}{name:34} "), &" ".repeat(38), &value);
        }
    }

    fn ladder(&self, page: &mut Page) {
        let scale = self.full_scale();
        let head = |direction: Direction| {
            format!("  {:BAR_COLUMNS$}{:>7} {:>5}", direction.plural(), "MB/s", "share")
        };
        page.line("");
        page.line(&format!(
            "{:1$}{2}{3}",
            "",
            6 + LABEL_COLUMNS,
            head(Direction::Read),
            head(Direction::Write)
        ));
        let mut last_layer = None;
        for rung in &self.rungs {
            let layer = if last_layer.replace(rung.layer) == Some(rung.layer) {
                ""
            } else {
                rung.layer.name()
            };
            let mut line = format!("{layer:6}{:LABEL_COLUMNS$}", rung.label());
            if rung.label().chars().count() > LABEL_COLUMNS {
                page.paragraph("", "      ", &line);
                line = " ".repeat(6 + LABEL_COLUMNS);
            }
            for direction in Direction::BOTH {
                let _ =
                    write!(line, "  {:1$}", cell(rung.figure(direction), scale), BAR_COLUMNS + 13);
            }
            page.line(&line);
        }
        page.line("");
        page.paragraph("", "", LEGEND);
        for rung in self.rungs.iter().filter(|rung| !rung.search.is_empty()) {
            let best = Direction::BOTH.into_iter().filter_map(|direction| {
                let shape = rung.figure(direction)?.shape?;
                Some(format!("{} at {} x {}", direction.plural(), shape.streams, shape.depth))
            });
            let best = best.collect::<Vec<_>>().join(", ");
            page.paragraph(
                "",
                "",
                &format!("Best connections x depth for rpc ({}): {best}.", rung.label()),
            );
        }
    }
}

fn cell(figure: Option<&Figure>, scale: f64) -> String {
    let Some(figure) = figure else { return String::new() };
    let eighths = (figure.bytes_per_second / scale * (BAR_COLUMNS * 8) as f64).round() as usize;
    let mut bar = "█".repeat((eighths / 8).min(BAR_COLUMNS));
    if eighths > BAR_COLUMNS * 8 {
        bar.pop();
        bar.push('»');
    } else if !eighths.is_multiple_of(8) || eighths == 0 {
        bar.extend("▏▏▎▍▌▋▊▉".chars().nth(eighths % 8));
    }
    let mark = if figure.cached { '*' } else { ' ' };
    format!("{bar:BAR_COLUMNS$}{:>7}{mark}{:>5}", megabytes(figure.bytes_per_second), share(figure))
}

fn write_finding(page: &mut Page, number: usize, finding: &Finding) {
    page.title(&format!("{number}. {} ({})", finding.id, finding.standing()));
    page.paragraph(INDENT, INDENT, &finding.title);
    for evidence in &finding.evidence {
        page.paragraph("   - ", "     ", evidence);
    }
    page.paragraph(INDENT, INDENT, &finding.remedy);
    finding.commands.iter().for_each(|command| page.command(command));
}

fn write_comparison(page: &mut Page, comparison: &Comparison) {
    page.title(&format!("Against {}", comparison.baseline));
    for sentence in &comparison.summary {
        page.paragraph(INDENT, INDENT, sentence);
    }
    for change in comparison.rungs.iter().filter(|change| change.changed) {
        let rung =
            format!("{} ({}) {}", change.layer.name(), change.variant, change.direction.plural());
        let (before, after) = (megabytes(change.before), megabytes(change.after));
        let text = format!("{rung:38}{before:>7} -> {after:>6} MB/s {:>7}", change.difference());
        page.paragraph("   - ", "     ", &text);
    }
    page.line(if comparison.settings.is_empty() {
        "   No setting changed."
    } else {
        "   Settings that changed:"
    });
    for change in &comparison.settings {
        let [before, after] =
            [&change.before, &change.after].map(|v| v.as_deref().unwrap_or(ABSENT));
        page.paragraph("   - ", "     ", &format!("{}: {before} -> {after}", change.name));
    }
    for (kind, ids) in [("New", &comparison.new_findings), ("Gone", &comparison.gone_findings)] {
        if !ids.is_empty() {
            page.paragraph(INDENT, INDENT, &format!("{kind}: {}.", ids.join(", ")));
        }
    }
}
