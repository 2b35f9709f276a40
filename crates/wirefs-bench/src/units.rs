//! Figures as text, each with a unit that means what it says.

use std::time::Duration;

/// At least three significant digits.
fn digits(value: f64) -> String {
    let decimals = match value {
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

fn scale(mut value: f64, base: f64, units: &[&'static str]) -> (f64, &'static str) {
    let mut unit = 0;
    while value >= base && unit + 1 < units.len() {
        (value, unit) = (value / base, unit + 1);
    }
    (value, units[unit])
}

const BINARY: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// Exact if it is a whole number of a binary unit, or small.
pub(crate) fn size(bytes: u64) -> String {
    match scale(bytes as f64, 1024.0, &BINARY) {
        (value, unit) if value.fract() == 0.0 => format!("{value} {unit}"),
        (_, "KiB") => format!("{bytes} B"),
        (value, unit) => format!("{} {unit}", digits(value)),
    }
}

/// In binary units, then in decimal ones.
pub(crate) fn speed(bytes_per_second: f64) -> String {
    let (binary, binary_unit) = scale(bytes_per_second, 1024.0, &BINARY);
    let (decimal, decimal_unit) = scale(bytes_per_second, 1000.0, &["B", "kB", "MB", "GB", "TB"]);
    format!("{} {binary_unit}/s ({} {decimal_unit}/s)", digits(binary), digits(decimal))
}

pub(crate) fn time(time: Duration) -> String {
    let (value, unit) = scale(time.as_nanos() as f64, 1000.0, &["ns", "µs", "ms", "s"]);
    format!("{} {unit}", digits(value))
}

/// With commas between the thousands.
pub(crate) fn number(value: f64) -> String {
    if value < 1000.0 {
        return digits(value);
    }
    let mut text = format!("{value:.0}");
    for position in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(position, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_true() {
        assert_eq!(speed(3254.0 * 1048576.0), "3.18 GiB/s (3.41 GB/s)");
        assert_eq!([size(4096), size(4000), size(3 << 19)], ["4 KiB", "4000 B", "1.50 MiB"]);
        assert_eq!(time(Duration::from_nanos(12_340)), "12.3 µs");
        assert_eq!(
            [number(1_234_567.0), number(123_456.0), number(19.96)],
            ["1,234,567", "123,456", "20.0"]
        );
    }
}
