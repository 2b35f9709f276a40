//! The output of `ib_write_bw` and `ib_read_bw`.
//!
//! A server answers a read with an RDMA Write, and fetches a write with an RDMA Read.

use super::{Import, Parsed, bandwidth, lines};
use crate::report::{Direction, Layer, Rung, Transport};
use crate::units::{MIB, size};

struct Row {
    direction: Direction,
    block_bytes: u64,
    bytes_per_second: f64,
}

pub(super) fn parse(text: &str) -> Parsed {
    let mut import = Import::default();
    let rows = rows(text, &mut import.notes)?;
    let mut rung = Rung::new(Layer::Wire, "perftest", Some(Transport::Rdma));
    for direction in Direction::BOTH {
        let rows = || rows.iter().filter(|row| row.direction == direction);
        let sizes = rows().map(|row| row.block_bytes);
        let Some(nearest) = sizes.min_by_key(|bytes| bytes.abs_diff(MIB)) else { continue };
        for row in rows().filter(|row| row.block_bytes == nearest) {
            rung.add_sample(direction, row.bytes_per_second);
        }
        if nearest != MIB {
            import.notes.push(format!("its messages are {}, not 1 MiB.", size(nearest)));
        }
    }
    import.rungs.extend((!rows.is_empty()).then_some(rung));
    Ok(import)
}

fn rows(text: &str, notes: &mut Vec<String>) -> Result<Vec<Row>, String> {
    let (mut rows, mut direction, mut unit, mut ways) = (Vec::new(), None, None, 1.0);
    for (line, words) in lines(text) {
        let whole = words.join(" ");
        if whole.contains("bw test") {
            let kinds = ["write", "read"].into_iter().zip(Direction::BOTH);
            direction = kinds.filter(|(kind, _)| whole.contains(kind)).map(|(_, way)| way).next();
            (unit, ways) = (None, 1.0);
            if whole.contains("bidirectional") {
                ways = 2.0;
                notes.push("it adds up both directions, so the figure is halved.".into());
            }
        } else if whole.starts_with("local results") || whole.starts_with("remote results") {
            // `--report-both` follows the sum with each direction alone.
            ways = 1.0;
        } else if let Some((_, label)) = whole.split_once("bw average") {
            unit = Some(match label.trim_start_matches([' ', '[']).split('/').next() {
                // Release 24.07 corrected the label. The unit was always 2^20.
                Some("mb" | "mib") => MIB as f64,
                Some("gb") => 1e9 / 8.0,
                _ => return Err(format!("line {line}: the unit is not MB, MiB or Gb a second")),
            });
        } else if let (Some(unit), [bytes, _, _, average, ..]) = (unit, &words[..])
            && let Ok(block_bytes) = bytes.parse()
        {
            let direction = direction.ok_or(format!(
                "line {line}: no \"RDMA_Write BW Test\" or \"RDMA_Read BW Test\" title precedes \
                 it; save the whole output of ib_write_bw or ib_read_bw"
            ))?;
            let bytes_per_second = bandwidth(average, line)? * unit / ways;
            rows.push(Row { direction, block_bytes, bytes_per_second });
        }
    }
    rows.retain(|row| row.bytes_per_second > 0.0);
    Ok(rows)
}
