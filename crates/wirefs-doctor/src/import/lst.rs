//! The output of Lustre's `lst stat`.
//!
//! `[R]` is what a group received and `[W]` what it sent, so a read is `[R]` at the clients and
//! `[W]` at the servers. `Avg` is per node.

use super::{Import, Parsed, bandwidth, lines};
use crate::report::{Direction, Layer, Rung};
use crate::units::MIB;

/// Below this share of the other direction, traffic is only the requests for it.
const REQUESTS_SHARE: f64 = 0.05;

/// One interval of one group, in bytes a second.
struct Sample {
    group: String,
    received: f64,
    sent: f64,
}

pub(super) fn parse(text: &str) -> Parsed {
    let (samples, is_unit_ambiguous) = samples(text)?;
    let Some(first) = samples.first() else {
        return Err("it has no [LNet Bandwidth] lines; run `lst stat` with --bw".into());
    };
    let named = |role| samples.iter().find(|sample| is_server(&sample.group) == Some(role));
    let group = &named(false).or(named(true)).unwrap_or(first).group;

    let mut rung = Rung::new(Layer::Rpc, "lnet_selftest", None);
    for sample in samples.iter().filter(|sample| sample.group == *group) {
        let mut rates = [sample.received, sample.sent];
        if is_server(group) == Some(true) {
            rates.reverse();
        }
        for (direction, rate) in Direction::BOTH.into_iter().zip(rates) {
            if rate > sample.received.max(sample.sent) * REQUESTS_SHARE {
                rung.add_sample(direction, rate);
            }
        }
    }

    let mut notes = vec![format!("the figures are per node of the group {group:?}.")];
    if is_server(group).is_none() {
        notes.push(format!(
            "{group:?} is taken to be the clients. If it is the servers, swap reads and writes."
        ));
    }
    if is_unit_ambiguous {
        let note = "MB/s is taken as 2^20 bytes a second, as older releases of lst mean it. \
                    If this is `lst stat --mbs`, the figures are 4.9% too high.";
        notes.push(note.into());
    }
    let has_figures = rung.read.is_some() || rung.write.is_some();
    Ok(Import { rungs: has_figures.then_some(rung).into_iter().collect(), notes })
}

/// Going by the group's name. The usual wrapper script calls them `lfrom` and `lto`.
fn is_server(group: &str) -> Option<bool> {
    let has = |parts: &[&str]| parts.iter().any(|part| group.contains(part));
    if has(&["serv", "srv", "oss", "mds"]) || matches!(group, "to" | "lto") {
        Some(true)
    } else {
        has(&["cli", "from", "reader", "writer"]).then_some(false)
    }
}

/// The samples, and whether any was labelled MB/s.
fn samples(text: &str) -> Result<(Vec<Sample>, bool), String> {
    let (mut samples, mut is_bandwidth, mut is_unit_ambiguous) = (Vec::new(), false, false);
    for (line, words) in lines(text) {
        match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["[lnet", kind, "of", group, ..] => {
                is_bandwidth = kind == "bandwidth";
                let group = group.trim_end_matches(']').into();
                samples.extend(is_bandwidth.then_some(Sample { group, received: 0.0, sent: 0.0 }));
            }
            [side @ ("[r]" | "[w]"), "avg:", value, unit, ..] if is_bandwidth => {
                if !matches!(unit, "mib/s" | "mb/s") {
                    return Err(format!("line {line}: {unit:?} is neither MiB/s nor MB/s"));
                }
                is_unit_ambiguous |= unit == "mb/s";
                let Some(sample) = samples.last_mut() else { continue };
                let rate = if side == "[r]" { &mut sample.received } else { &mut sample.sent };
                *rate = bandwidth(value, line)? * MIB as f64;
            }
            ["[r]" | "[w]", ..] if is_bandwidth => {
                return Err(format!("line {line}: no average here; run `lst stat` with --avg"));
            }
            _ => {}
        }
    }
    Ok((samples, is_unit_ambiguous))
}
