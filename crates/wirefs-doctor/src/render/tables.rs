//! The parts of a report that are plain tables, for both the terminal and the page.

use crate::report::{Direction, Layer, Report, Work};
use crate::units::{megabytes, millis, percent};

/// Its first row is the heading. The first column holds names, and the rest numbers.
pub struct Table {
    pub title: &'static str,
    pub rows: Vec<Vec<String>>,
}

fn table(
    title: &'static str,
    heading: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> Option<Table> {
    let heading = heading.iter().map(ToString::to_string).collect();
    let rows: Vec<_> = [heading].into_iter().chain(rows).collect();
    (rows.len() > 1).then_some(Table { title, rows })
}

impl Report {
    pub(super) fn tables(&self) -> impl Iterator<Item = Table> {
        let everyday = Work::ALL.into_iter().filter_map(|work| {
            let paces = [Layer::Disk, Layer::Nfs, Layer::Mount].map(|layer| self.pace(work, layer));
            let cells = paces.map(|pace| pace.map_or(String::new(), |pace| format!("{pace:.0}")));
            paces
                .iter()
                .any(Option::is_some)
                .then(|| [work.name().into()].into_iter().chain(cells).collect())
        });
        let calls = self.watched.iter().flat_map(|watched| {
            watched.by_time().into_iter().map(|(name, calls, share)| {
                let moved = megabytes(calls.bytes as f64 / watched.seconds);
                vec![
                    name.into(),
                    calls.count.to_string(),
                    moved,
                    millis(calls.mean_seconds()),
                    percent(share),
                ]
            })
        });
        let nodes = self.fleet.iter().map(|node| {
            let [read, write] =
                Direction::BOTH.map(|it| node.rate(it).map(megabytes).unwrap_or_default());
            vec![
                node.name.clone(),
                read,
                write,
                node.round_trip_seconds.map(millis).unwrap_or_default(),
            ]
        });
        let tables = [
            table("Small operations a second", &["", "disk", "nfs", "mount"], everyday),
            table("The mount's calls", &["", "calls", "MB/s", "each", "of the time"], calls),
            table("The fleet, all at once", &["", "read MB/s", "write MB/s", "round trip"], nodes),
        ];
        tables.into_iter().flatten()
    }
}
