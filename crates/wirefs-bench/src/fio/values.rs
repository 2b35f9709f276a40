//! Sizes, times and switches as fio reads them, with a warning wherever that is a surprise.

use std::time::Duration;

/// An option's value, and the warnings that reading it gives.
pub(super) struct Value<'a> {
    /// As written, leading space included. `None` for an option without `=`.
    pub raw: Option<&'a str>,
    pub kb_base: u64,
    pub warnings: Vec<String>,
}

pub(super) type Parsed<T> = Result<T, String>;

impl<'a> Value<'a> {
    pub fn text(&self) -> Parsed<&'a str> {
        self.raw
            .map(str::trim)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| "needs a value".into())
    }

    pub fn switch(&self) -> Parsed<bool> {
        match self.raw.map(str::trim) {
            None | Some("1") => Ok(true),
            Some("0") => Ok(false),
            Some(_) => Err("must be 0 or 1".into()),
        }
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Parsed<T> {
        choice_of(self.text()?, choices)
    }

    /// A count or a number of bytes.
    pub fn size(&mut self) -> Parsed<u64> {
        self.text()?;
        self.size_of(self.raw.unwrap_or_default())
    }

    pub fn count(&mut self) -> Parsed<u32> {
        self.size()?.try_into().map_err(|_| "is too large".into())
    }

    pub fn size_of(&mut self, text: &str) -> Parsed<u64> {
        let (number, suffix) = split_number(text)?;
        if suffix.contains(['%', '-', ':', '*', '/', '+', 'z']) {
            return Err("wirefs takes no percentage, range, zone or arithmetic here".into());
        }
        let power = suffix.chars().next().and_then(|unit| "kmgtp".find(unit));
        let Some(power) = power.filter(|_| !text.starts_with(char::is_whitespace)) else {
            if !matches!(&*suffix, "" | "b") {
                self.warn_of_lost_suffix(text, &number.to_string());
            }
            return Ok(number);
        };
        // fio swaps the meanings: by default `k` is 1024 and `KiB` is 1000.
        let is_iec = suffix[1..].starts_with("ib");
        let base: u64 = if is_iec == (self.kb_base == 1024) { 1000 } else { 1024 };
        let bytes = number.checked_mul(base.pow(power as u32 + 1)).ok_or("is too large")?;
        if is_iec && base == 1000 {
            let unit = &suffix[..1];
            self.warnings.push(format!(
                "this is {bytes}, as in fio, where the suffix counts in thousands; for powers of \
                 1024 write {number}{unit}"
            ));
        }
        Ok(bytes)
    }

    /// Seconds, unless it has a unit.
    pub fn time(&mut self) -> Parsed<Duration> {
        self.time_in(1_000_000)
    }

    pub fn time_in(&mut self, default_microseconds: u64) -> Parsed<Duration> {
        self.text()?;
        let text = self.raw.unwrap_or_default();
        let (number, suffix) = split_number(text)?;
        let microseconds = match &*suffix {
            "" => default_microseconds,
            _ if text.starts_with(char::is_whitespace)
                || !suffix.starts_with(char::is_alphabetic) =>
            {
                self.warn_of_lost_suffix(
                    text,
                    &format!("{number} {}", if default_microseconds == 1 { "µs" } else { "s" }),
                );
                default_microseconds
            }
            unit if unit.starts_with("us") => 1,
            unit if unit.starts_with("ms") => 1000,
            "s" => 1_000_000,
            "m" => 60_000_000,
            "h" => 3_600_000_000,
            "d" => 86_400_000_000,
            _ => {
                self.warnings.push(format!(
                    "this is {number} µs, as in fio, whose units are us, ms, s, m, h and d"
                ));
                1
            }
        };
        Ok(Duration::from_micros(number.checked_mul(microseconds).ok_or("is too large")?))
    }

    fn warn_of_lost_suffix(&mut self, text: &str, reading: &str) {
        let cause = if text.contains(char::is_whitespace) {
            "a space in the value makes it drop the suffix; remove the space"
        } else {
            "fractions and unknown suffixes are dropped; write a whole number"
        };
        self.warnings.push(format!("this is {reading}, as in fio, where {cause}"));
    }
}

pub(super) fn choice_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
        format!("wirefs supports only {}", words.join(", "))
    })
}

/// The leading whole number, and what follows it in lower case.
fn split_number(text: &str) -> Parsed<(u64, String)> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, radix) = text.strip_prefix("0x").map_or((&*text, 10), |digits| (digits, 16));
    let end = digits.find(|next: char| !next.is_digit(radix)).unwrap_or(digits.len());
    if end == 0 {
        return Err("is not a whole number".into());
    }
    let number = u64::from_str_radix(&digits[..end], radix).map_err(|_| "is too large")?;
    Ok((number, digits[end..].to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str, kb_base: u64) -> Value<'_> {
        Value { raw: Some(text), kb_base, warnings: Vec::new() }
    }

    #[test]
    fn sizes_are_fios_and_its_traps_give_a_warning() {
        for (text, kb_base, bytes, warns) in [
            ("8k", 1024, 8192, false),
            ("8KB", 1024, 8192, false),
            ("0x200", 1024, 512, false),
            ("512b", 1024, 512, false),
            ("2G", 1024, 2 << 30, false),
            (" 8192", 1024, 8192, false),
            ("8k", 1000, 8000, false),
            ("8KiB", 1000, 8192, false),
            ("8KiB", 1024, 8000, true),
            ("1MiB", 1024, 1_000_000, true),
            (" 8k", 1024, 8, true),
            ("8 k", 1024, 8, true),
            ("1.5G", 1024, 1, true),
        ] {
            let mut value = value(text, kb_base);
            assert_eq!((value.size(), !value.warnings.is_empty()), (Ok(bytes), warns), "{text:?}");
        }
        for text in ["", "k", "-1", "50%", "4k*2", "(4*8)", "99999999p", "99999999999999999999"] {
            assert!(value(text, 1024).size().is_err(), "{text:?}");
        }
    }

    #[test]
    fn times_are_fios_and_its_traps_give_a_warning() {
        for (text, microseconds, warns) in [
            ("3", 3_000_000, false),
            ("250ms", 250_000, false),
            ("250msec", 250_000, false),
            ("3M", 180_000_000, false),
            ("3min", 3, true),
            ("3sec", 3, true),
            (" 3m", 3_000_000, true),
            ("0.5", 0, true),
        ] {
            let mut value = value(text, 1024);
            let expected = (Ok(Duration::from_micros(microseconds)), warns);
            assert_eq!((value.time(), !value.warnings.is_empty()), expected, "{text:?}");
        }
    }
}
