//! Each rung as a share of the one below, and the layer that loses most.

use crate::report::{Direction, Figure, Layer, Report, Rung, Shape};
use crate::units::KIB;

/// A load of smaller blocks says nothing about its share of a layer that was measured with 1 MiB.
const LEAST_COMPARABLE_BYTES: u64 = 128 * KIB;

pub fn is_comparable(shape: Option<Shape>) -> bool {
    shape.is_none_or(|shape| shape.block_bytes >= LEAST_COMPARABLE_BYTES)
}

pub fn share_out(report: &mut Report) {
    for index in 0..report.rungs.len() {
        for direction in Direction::BOTH {
            let below = below(report, &report.rungs[index], direction);
            if let Some(figure) = report.rungs[index].figure_mut(direction) {
                let share =
                    |(_, rate): (_, f64)| (figure.bytes_per_second / rate * 1e3).round() / 1e3;
                (figure.share, figure.below) = (below.map(share), below.map(|(layer, _)| layer));
            }
        }
    }
}

/// The nearest measured layer under `rung`, and its rate.
///
/// The disk stands beside the network, not on it, so what is above both is held to the slower.
/// Reads that a cache may have served owe nothing to the disk.
fn below(report: &Report, rung: &Rung, direction: Direction) -> Option<(Layer, f64)> {
    let transport = rung.transport.or(report.transport());
    rung.figure(direction).filter(|figure| is_comparable(figure.shape))?;
    let rate_of = |layer: Layer| {
        let same_peer = report.rungs.iter().find(|other| {
            rung.peer.is_some()
                && (other.layer, other.transport, &other.peer) == (layer, transport, &rung.peer)
        });
        let best = || Some(report.best(layer, direction, transport)?.1);
        let rate =
            same_peer.and_then(|other| other.figure(direction)).or_else(best)?.bytes_per_second;
        (layer < rung.layer && rate > 0.0).then_some((layer, rate))
    };
    // A wire is as fast one way as the other, and people often measure only one.
    let other_way = || {
        let (_, wire) =
            report.best(Layer::Wire, Direction::BOTH[1 - direction as usize], transport)?;
        (rung.layer > Layer::Wire && wire.bytes_per_second > 0.0)
            .then_some((Layer::Wire, wire.bytes_per_second))
    };
    let network =
        || rate_of(Layer::Rpc).or(rate_of(Layer::Wire)).or_else(other_way).or(rate_of(Layer::Link));
    let disk = rate_of(Layer::Disk).filter(|_| rung.figure(direction).is_some_and(|f| !f.cached));
    rate_of(Layer::Nfs)
        .or_else(|| network().into_iter().chain(disk).min_by(|a, b| a.1.total_cmp(&b.1)))
}

/// The rung with the least share, among those that the user's own traffic passes through.
pub fn greatest_loss(report: &Report, direction: Direction) -> Option<(&Rung, &Figure)> {
    let fastest =
        [Layer::Nfs, Layer::Rpc].into_iter().find_map(|l| report.best(l, direction, None));
    let transport = report.transport().or(fastest.and_then(|(rung, _)| rung.transport));
    let lower = [Layer::Wire, Layer::Rpc, Layer::Disk, Layer::Nfs];
    let lower = lower.into_iter().filter_map(|layer| report.best(layer, direction, transport));
    let others = report.rungs.iter().filter(|r| r.layer == Layer::Mount || r.imported.is_some());
    let others = others.filter_map(|rung| Some((rung, rung.figure(direction)?)));
    let shares = lower.chain(others).filter_map(|entry| Some((entry.1.share?, entry)));
    shares.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, entry)| entry)
}
