//! Figures as people read them. Every rate is in MB/s, 10^6 bytes a second.

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

/// A rate in MB/s, without the unit.
pub fn megabytes(bytes_per_second: f64) -> String {
    let megabytes = bytes_per_second / 1e6;
    let decimals = usize::from(megabytes < 99.95) + usize::from(megabytes < 0.995);
    format!("{megabytes:.decimals$}")
}

pub fn rate(bytes_per_second: f64) -> String {
    format!("{} MB/s", megabytes(bytes_per_second))
}

/// Operations a second.
pub fn pace(per_second: f64) -> String {
    format!("{per_second:.0}/s")
}

pub fn millis(seconds: f64) -> String {
    format!("{:.*} ms", 1 + usize::from(seconds < 1e-3), seconds * 1e3)
}

pub fn size(bytes: u64) -> String {
    match bytes {
        MIB.. if bytes.is_multiple_of(MIB) => format!("{} MiB", bytes / MIB),
        KIB.. => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} bytes"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// `number` and `noun`, which takes an s unless there is one.
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The median, or 0 of nothing.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => 0.0,
        length => values[(length - 1) / 2].midpoint(values[length / 2]),
    }
}
