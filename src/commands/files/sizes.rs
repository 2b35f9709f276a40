//! Sizes as `ls -h` and `du -h` write them.

/// Rounded up, with one decimal below ten.
pub fn human(bytes: u64) -> String {
    if bytes < 1024 {
        return bytes.to_string();
    }
    let in_unit = |(power, letter): (u32, char)| {
        let unit = 1024u128.pow(power);
        match (u128::from(bytes) * 10).div_ceil(unit) {
            tenths @ ..100 => Some(format!("{}.{}{letter}", tenths / 10, tenths % 10)),
            tenths @ ..=10230 => Some(format!("{}{letter}", tenths.div_ceil(10))),
            _ => None,
        }
    };
    (1..).zip("KMGTPE".chars()).find_map(in_unit).expect("a u64 is under 1023 EiB")
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_read_as_in_ls() {
        let sizes = [1023, 1024, 1025, 10239, 10241, (1 << 20) - 1, 5 << 30, u64::MAX];
        assert_eq!(
            sizes.map(super::human),
            ["1023", "1.0K", "1.1K", "10K", "11K", "1.0M", "5.0G", "16E"]
        );
    }
}
