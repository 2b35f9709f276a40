//! The report as one page with no script and nothing to fetch. maud escapes every value.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{ABSENT, LEGEND, share};
use crate::report::{Comparison, Direction, Experiment, Figure, Finding, Report, Rung};
use crate::units::{count, megabytes, percent, rate};

impl Report {
    pub fn to_html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy"
                        content="default-src 'none'; style-src 'unsafe-inline'";
                    title { "wirefs doctor: " (self.heading()) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body { (self.body()) }
            }
        };
        page.into_string()
    }

    fn body(&self) -> Markup {
        let searches = || self.rungs.iter().filter(|rung| !rung.search.is_empty());
        html! {
            h1 { (self.heading()) }
            p.quiet { "wirefs doctor " (self.wirefs) ", " (self.origin()) }
            ul.verdict { @for sentence in &self.verdict.summary { li { (sentence) } } }
            @if !self.rungs.is_empty() { h2 { "The ladder" } (self.ladder_chart()) }
            @for table in self.tables() {
                h2 { (table.title) }
                table.figures { @for (index, row) in table.rows.iter().enumerate() { tr {
                    @for cell in row { @if index == 0 { th { (cell) } } @else { td { (cell) } } }
                } } }
            }
            @if !self.findings.is_empty() { h2 { "Findings" } }
            @for entry in &self.findings { (finding(entry)) }
            @if let Some(changes) = &self.comparison { (comparison(changes)) }
            @if !self.experiments.is_empty() { h2 { "Experiments" } }
            div.charts { @for entry in &self.experiments { (experiment(entry)) } }
            @if searches().next().is_some() { h2 { "RPC by connections and depth" } }
            div.charts { @for rung in searches() { @for way in Direction::BOTH { (search(rung, way)) } } }
            @if !self.notes.is_empty() { h2 { "Notes" } }
            @for note in &self.notes { p { (note.text) } (commands(&note.commands)) }
            @if !self.hosts.is_empty() { h2 { "Settings" } }
            table.settings { @for (name, value) in self.settings() { tr { th { (name) } td { (value) } } } }
        }
    }

    fn ladder_chart(&self) -> Markup {
        let scale = self.full_scale();
        html! {
            div.wide { table.ladder {
                tr {
                    th colspan="2" {}
                    @for direction in Direction::BOTH {
                        th { (direction.plural()) } th.number { "MB/s" } th { "share" }
                    }
                }
                @for rung in &self.rungs {
                    tr {
                        th { (rung.layer.name()) } td { (rung.label()) }
                        @for direction in Direction::BOTH {
                            @let worst = [self.verdict.read, self.verdict.write][direction as usize];
                            (cells(rung.figure(direction), scale, worst == Some(rung.layer)))
                        }
                    }
                }
            } }
            p.quiet { (LEGEND) " A thin line spans the samples, and the layer that loses most is orange." }
        }
    }
}

fn width(rate: f64, scale: f64) -> String {
    format!("{:.1}%", (rate / scale * 100.0).clamp(0.0, 100.0))
}

/// A bar for `rate`, with a line from the least of `samples` to the greatest.
fn bar(rate: f64, samples: &[f64], scale: f64, is_marked: bool) -> Markup {
    let low = samples.iter().copied().fold(rate, f64::min);
    let high = samples.iter().copied().fold(rate, f64::max);
    html! {
        td.bar { svg height="14" width="100%" aria-hidden="true" {
            rect.marked[is_marked] height="14" rx="2" width=(width(rate, scale)) {}
            line y1="7" y2="7" x1=(width(low, scale)) x2=(width(high, scale)) {}
        } }
    }
}

fn cells(figure: Option<&Figure>, scale: f64, is_worst: bool) -> Markup {
    let Some(figure) = figure else { return html! { td colspan="3" {} } };
    html! {
        (bar(figure.bytes_per_second, &figure.samples, scale, is_worst))
        td.number title=[figure.spread().map(|spread| format!("\u{b1}{}", percent(spread)))] {
            (megabytes(figure.bytes_per_second)) @if figure.cached { "*" }
        }
        td.quiet.share { @if let Some(below) = figure.below { (share(figure)) " of " (below.name()) } }
    }
}

fn commands(commands: &[String]) -> Markup {
    html! { @if !commands.is_empty() { pre { (commands.join("\n")) } } }
}

fn finding(finding: &Finding) -> Markup {
    html! {
        section.finding.(finding.severity.name()) {
            h3 { (finding.title) }
            p.quiet { code { (finding.id) } ": " (finding.standing()) }
            ul { @for evidence in &finding.evidence { li { (evidence) } } }
            p { (finding.remedy) }
            (commands(&finding.commands))
        }
    }
}

/// A small chart of labelled rates, each with its samples.
fn chart(caption: &str, rows: &[(String, f64, &[f64])], unit: fn(f64) -> String) -> Markup {
    let all = rows.iter().flat_map(|(_, rate, samples)| samples.iter().chain([rate]));
    let scale = all.copied().fold(1.0, f64::max);
    html! {
        figure {
            figcaption { (caption) }
            table { @for (label, rate, samples) in rows {
                tr { td { (label) } (bar(*rate, samples, scale, false)) td.number { (unit(*rate)) } }
            } }
        }
    }
}

fn experiment(experiment: &Experiment) -> Markup {
    let arms = [&experiment.before, &experiment.after];
    let rows = arms.map(|arm| (arm.label.clone(), arm.rate(), &arm.samples[..]));
    chart(&format!("{}: {:.1}x", experiment.load, experiment.gain()), &rows, experiment.unit())
}

fn search(rung: &Rung, direction: Direction) -> Markup {
    let points = rung.search.iter().filter(|point| point.direction == direction);
    let rows = points.map(|point| {
        let label = format!("{}, depth {}", count(point.connections, "connection"), point.depth);
        (label, point.bytes_per_second, &[][..])
    });
    chart(&format!("{}, {}", rung.label(), direction.plural()), &rows.collect::<Vec<_>>(), rate)
}

fn comparison(comparison: &Comparison) -> Markup {
    html! {
        h2 { "Against " (comparison.baseline) }
        ul.verdict { @for sentence in &comparison.summary { li { (sentence) } } }
        div.charts { @for change in comparison.rungs.iter().filter(|change| change.changed) {
            @let (layer, kind) = (change.layer.name(), change.direction.plural());
            (chart(
                &format!("{layer} ({}) {kind}: {}", change.variant, change.difference()),
                &[("baseline".into(), change.before, &[]), ("now".into(), change.after, &[])],
                rate,
            ))
        } }
        @if comparison.settings.is_empty() { p { "No setting changed." } } @else {
            table.settings {
                tr { th {} th { "baseline" } th { "now" } }
                @for change in &comparison.settings { tr {
                    th { (change.name) }
                    @for value in [&change.before, &change.after] { td { (value.as_deref().unwrap_or(ABSENT)) } }
                } }
            }
        }
    }
}
