//! Every large loss between two rungs is either put down to a finding, or is a finding itself.

use super::suspects;
use crate::report::{
    Direction, Figure, Finding, Layer, Report, Rung, Severity, Work, mount_variant,
};
use crate::units::{count, pace, percent, rate, size};

pub const ID: &str = "unexplained-loss";
/// A layer that keeps less than this of the one below has lost much.
const LARGE_SHARE: f64 = 0.5;
/// With less than this it holds everything back.
const GRAVE_SHARE: f64 = 0.25;
/// The kernel does more for a small or a buffered operation, so the same bounds are lower there.
const EVERYDAY_ALLOWANCE: f64 = 0.4;
/// The findings under which every figure is lower than it could be.
pub const COLOURING_ALL: [&str; 7] = [
    "busy-host",
    "storage-stalls",
    "network-outages",
    "packet-loss",
    "high-latency",
    "small-tcp-buffers",
    "cpu-quota",
];

/// Whether `finding` accounts for a loss in `layer`.
fn explains(finding: &Finding, layer: Layer) -> bool {
    let layers: &[Layer] = match finding.id.as_str() {
        id if COLOURING_ALL.contains(&id) || id == "link-errors" => return true,
        "slow-link" | "narrow-pcie" | "small-mtu" => &[Layer::Wire],
        "lnet-few-connections" | "lnet-few-credits" | "hfi1-few-queues" | "low-memlock" => {
            &[Layer::Wire, Layer::Rpc]
        }
        "few-server-threads" | "slow-disk" | "slow-sync" | "disk-underused" | "debug-logging" => {
            &[Layer::Nfs, Layer::Mount]
        }
        "small-io-size" | "few-slots" | "sync-mount" | "no-attribute-cache" | "retransmissions"
        | "single-connection" | "small-dirty-limit" => &[Layer::Mount],
        _ => &[],
    };
    finding.severity != Severity::Note && layers.contains(&layer)
}

pub fn unexplained(report: &Report, findings: &[Finding]) -> Vec<Finding> {
    let layers = [Layer::Wire, Layer::Rpc, Layer::Nfs, Layer::Mount].into_iter();
    let open = layers.filter(|layer| !findings.iter().any(|finding| explains(finding, *layer)));
    open.filter_map(|layer| {
        let streams = Direction::BOTH
            .into_iter()
            .flat_map(|direction| stream_losses(report, layer, direction));
        let small = Work::ALL.into_iter().filter_map(|work| everyday_loss(report, layer, work));
        let buffered = Direction::BOTH.into_iter().filter(|_| layer == Layer::Mount);
        let buffered = buffered.filter_map(|direction| buffering_loss(report, direction));
        let (shares, evidence): (Vec<f64>, Vec<_>) =
            streams.chain(small).chain(buffered).filter(|(share, _)| *share < LARGE_SHARE).unzip();
        let is_grave = shares.into_iter().reduce(f64::min)? < GRAVE_SHARE;
        let title =
            format!("Much is lost at the {} rung, and the doctor cannot say why.", layer.name());
        let finding =
            Finding::new(ID, if is_grave { Severity::Limit } else { Severity::Note }, title);
        Some(finding.because(evidence).fixed_by(where_to_look(layer), Vec::new()))
    })
    .collect()
}

/// The doctor's own best load of the layer, which is like that of the layer below, and each import.
fn stream_losses(report: &Report, layer: Layer, direction: Direction) -> Vec<(f64, String)> {
    let best = report.best(layer, direction, report.transport());
    let best = best.filter(|(rung, _)| rung.imported.is_none());
    let imported =
        report.rungs.iter().filter(|rung| rung.layer == layer && rung.imported.is_some());
    let imported = imported.filter_map(|rung| Some((rung, rung.figure(direction)?)));
    let loss = |(rung, figure): (&Rung, &Figure)| {
        let (share, below) = figure.share.zip(figure.below)?;
        let (kind, got, name) = (direction.plural(), rate(figure.bytes_per_second), below.name());
        let mut text = format!(
            "For {kind}, {} has {got}, which is {} of {name}",
            rung.label(),
            percent(share)
        );
        if report.rate(below, direction).is_none() {
            text += " in the other direction";
        }
        if let Some(shape) = figure.shape.filter(|_| rung.imported.is_some()) {
            let blocks = count(u64::from(shape.streams) * u64::from(shape.depth), "block");
            text += &format!(", with {blocks} of {} in flight", size(shape.block_bytes));
        }
        Some((share * lead_of_mount(report, rung, figure, direction), text + "."))
    };
    best.into_iter().chain(imported).filter_map(loss).collect()
}

/// A loss that the mount above does not have is that of the doctor's own load.
fn lead_of_mount(report: &Report, rung: &Rung, figure: &Figure, direction: Direction) -> f64 {
    let is_below = rung.layer < Layer::Mount && rung.imported.is_none();
    let above = report.rate(Layer::Mount, direction).filter(|_| is_below);
    above.map_or(1.0, |above| (above / figure.bytes_per_second.max(1.0)).max(1.0))
}

/// Buffered I/O is what most programs do. Small read-ahead has a finding of its own.
fn buffering_loss(report: &Report, direction: Direction) -> Option<(f64, String)> {
    (direction == Direction::Write || suspects::small_read_ahead(report).is_none()).then_some(())?;
    let best = |direct| {
        let rungs = report.rungs.iter().filter(|rung| {
            let streams = rung.figure(direction).and_then(|it| it.shape).map_or(0, |it| it.streams);
            rung.variant == mount_variant(direct, streams)
        });
        rungs.filter_map(|rung| Some(rung.figure(direction)?.bytes_per_second)).reduce(f64::max)
    };
    let (direct, buffered, kind) = (best(true)?, best(false)?, direction.plural());
    let text =
        format!("Buffered {kind} reach {}, and direct ones {}.", rate(buffered), rate(direct));
    Some((buffered / direct / EVERYDAY_ALLOWANCE, text))
}

fn everyday_loss(report: &Report, layer: Layer, work: Work) -> Option<(f64, String)> {
    let (got, below) = (
        report.pace(work, layer).filter(|_| layer == Layer::Mount)?,
        report.pace(work, Layer::Nfs)?,
    );
    let text = format!(
        "For {}, it has {}, and the wirefs client {}.",
        work.name(),
        pace(got),
        pace(below)
    );
    Some((got / below / EVERYDAY_ALLOWANCE, text))
}

fn where_to_look(layer: Layer) -> &'static str {
    match layer {
        Layer::Rpc => {
            "Bare streams are far faster than calls. Look at the CPU time of both ends under load, and at the calls in flight."
        }
        Layer::Nfs => {
            "Neither the path nor the storage accounts for it, as far as they were measured. Look at the server's software and settings."
        }
        Layer::Mount => {
            "Look at the client's software and settings, and measure the layers between with `wirefs agent` on the server."
        }
        _ => "Look at the CPU time of both ends under load, and at each hop between them.",
    }
}
