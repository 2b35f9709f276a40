//! A report for people: in a terminal, or as one page.

mod html;
mod tables;
mod text;

use crate::report::{Direction, Figure, Layer, Report};

impl Report {
    fn heading(&self) -> String {
        match (&self.target, &self.mount) {
            (Some(target), Some(mount)) => {
                format!("{target} ({} from {})", mount.file_system, mount.source)
            }
            (Some(target), None) => target.clone(),
            (None, _) => match &self.hosts[..] {
                [] => "Imported figures".into(),
                hosts => hosts.iter().map(|host| host.name.as_str()).collect::<Vec<_>>().join(", "),
            },
        }
    }

    /// The rate of a full bar. A disk can be far faster than everything else and is left to
    /// overflow, so that the other bars can still be told apart.
    fn full_scale(&self) -> f64 {
        let fastest = |with_disk: bool| {
            let rungs = self.rungs.iter().filter(|rung| with_disk || rung.layer != Layer::Disk);
            let figures = rungs.flat_map(|rung| Direction::BOTH.map(|d| rung.figure(d))).flatten();
            figures.map(|figure| figure.bytes_per_second).fold(1.0, f64::max)
        };
        fastest(true).min(fastest(false) * 1.5)
    }
}

/// A figure's share, in at most five characters.
fn share(figure: &Figure) -> String {
    match figure.share {
        Some(share @ 9.995..) => format!("{share:.0}x"),
        Some(share) => crate::units::percent(share),
        None => String::new(),
    }
}

const LEGEND: &str =
    "MB/s is 10^6 bytes a second. Each share is of the layer that the rung rests on.";
const ABSENT: &str = "(none)";
