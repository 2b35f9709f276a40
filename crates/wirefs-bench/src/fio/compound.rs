//! Option values that have several parts: lists, ranges and weights.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::values::{Parsed, Value, choice_of};
use crate::choices::{BlockSizes, Distribution};

impl Value<'_> {
    /// A value for reads and one for writes: `A`, `A,B`, or `,B` to set only the second.
    pub fn pair<T: Clone>(
        &mut self,
        one: fn(&mut Self, &str) -> Parsed<T>,
    ) -> Parsed<[Option<T>; 2]> {
        self.text()?;
        let parts = self.raw.unwrap_or_default().split(',');
        let mut parts =
            parts.map(|part| (!part.trim().is_empty()).then(|| one(self, part)).transpose());
        let read = parts.next().unwrap_or(Ok(None))?;
        Ok([read.clone(), parts.next().unwrap_or(Ok(read))?])
    }

    /// `4k`, `4k-64k` or `4k:64k`, in either order.
    pub fn range_of(&mut self, text: &str) -> Parsed<RangeInclusive<u64>> {
        let (first, second) = text.split_once(['-', ':']).unwrap_or((text, text));
        let (first, second) = (self.size_of(first)?, self.size_of(second)?);
        Ok(first.min(second)..=first.max(second))
    }

    pub fn block_size_of(&mut self, text: &str) -> Parsed<BlockSizes> {
        self.size_of(text).map(BlockSizes::fixed)
    }

    pub fn block_range_of(&mut self, text: &str) -> Parsed<BlockSizes> {
        let (least, most) = self.range_of(text)?.into_inner();
        Ok(BlockSizes::Range { least, most })
    }

    /// `4k/50:1k/:32k/`
    pub fn block_split_of(&mut self, text: &str) -> Parsed<BlockSizes> {
        let (sizes, shares): (Vec<_>, Vec<_>) = text.split(':').map(halves).unzip();
        let sizes = sizes.into_iter().map(|size| self.size_of(size)).collect::<Parsed<Vec<_>>>()?;
        let split = sizes.into_iter().zip(percentages(&shares)?).filter(|(_, share)| *share > 0.0);
        Ok(BlockSizes::Split(split.collect()))
    }

    /// A colon separates paths, unless a backslash precedes it.
    pub fn paths(&self) -> Parsed<Vec<PathBuf>> {
        let text = self.text()?.replace("\\:", "\0");
        let paths = text.split(':').filter(|path| !path.is_empty());
        let paths: Vec<_> = paths.map(|path| path.replace('\0', ":").into()).collect();
        if paths.is_empty() { Err("names no path".into()) } else { Ok(paths) }
    }

    /// `WORD` or `WORD:MORE`.
    pub fn modified_choice<T: Copy>(&self, choices: &[(&str, T)]) -> Parsed<(T, Option<String>)> {
        let text = self.text()?;
        let (word, more) =
            text.split_once(':').map_or((text, None), |(word, more)| (word, Some(more.into())));
        Ok((choice_of(word, choices)?, more))
    }

    pub fn distribution(&self) -> Parsed<Distribution> {
        let text = self.text()?.to_ascii_lowercase();
        let (kind, rest) = text.split_once(':').unwrap_or((&text, ""));
        match (kind, rest.parse::<f64>()) {
            ("random", _) => Ok(Distribution::Uniform),
            ("zipf", Ok(theta @ 1e-3..100.0)) if theta != 1.0 => Ok(Distribution::Zipf { theta }),
            ("pareto", Ok(power @ 1e-3..1.0)) => Ok(Distribution::Pareto { power }),
            ("normal" | "gauss", Ok(percent @ 1e-3..=100.0)) => Ok(Distribution::Normal { deviation: percent / 100.0 }),
            ("zoned", _) => {
                let (weights, sizes): (Vec<_>, Vec<_>) = rest.split(':').map(halves).unzip();
                let ends = percentages(&sizes)?.into_iter().scan(0.0, |start, size| {
                    let end = *start + size / 100.0;
                    Some((std::mem::replace(start, end), end))
                });
                Ok(Distribution::Zoned(ends.zip(percentages(&weights)?).collect()))
            }
            _ => Err("wirefs supports random, zipf:THETA (not 1), pareto:POWER (below 1), normal:PERCENT and zoned:SHARE/SIZE:...".into()),
        }
    }

    /// `0xdeadbeef`, or `"text"`.
    pub fn bytes(&self) -> Parsed<Vec<u8>> {
        let text = self.text()?;
        let quoted = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let hexadecimal = || {
            let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"))?;
            let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
            digits.as_bytes().rchunks(2).rev().map(byte).collect()
        };
        let bytes = quoted.map(Vec::from).or_else(hexadecimal).filter(|bytes| !bytes.is_empty());
        bytes.ok_or_else(|| "wirefs supports only 0xDIGITS and \"TEXT\"".into())
    }
}

fn halves(text: &str) -> (&str, &str) {
    text.split_once('/').unwrap_or((text, ""))
}

/// Those that are left blank share the rest of 100 evenly.
fn percentages(texts: &[&str]) -> Parsed<Vec<f64>> {
    let parse = |text: &&str| {
        Some(text.trim()).filter(|it| !it.is_empty()).map(str::parse::<u8>).transpose()
    };
    let given = texts
        .iter()
        .map(parse)
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| "a share is not a percentage")?;
    let sum: f64 = given.iter().flatten().map(|share| f64::from(*share)).sum();
    let blanks = given.iter().filter(|share| share.is_none()).count() as f64;
    if sum > 100.0 || sum + blanks == 0.0 {
        return Err("the percentages must add up to at most 100, and not to 0".into());
    }
    Ok(given.iter().map(|share| share.map_or((100.0 - sum) / blanks, f64::from)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Value<'_> {
        Value { raw: Some(text), kb_base: 1024, warnings: Vec::new() }
    }

    #[test]
    fn the_examples_of_fios_manual_mean_what_it_says() {
        let split = Some(BlockSizes::Split(vec![(4096, 50.0), (1024, 25.0), (32768, 25.0)]));
        assert_eq!(value("4k/50:1k/:32k/").pair(Value::block_split_of), Ok([split.clone(), split]));
        assert!(value("4k/60:8k/50").pair(Value::block_split_of).is_err());
        assert_eq!(
            value("1k-4k,8k:2k").pair(Value::range_of),
            Ok([Some(1024..=4096), Some(2048..=8192)])
        );
        assert_eq!(value(",2k").pair(Value::size_of), Ok([None, Some(2048)]));
        assert_eq!(value("a:b\\:c").paths(), Ok(vec!["a".into(), "b:c".into()]));
        let zones = vec![((0.0, 0.25), 60.0), ((0.25, 1.0), 40.0)];
        assert_eq!(value("zoned:60/25:40/").distribution(), Ok(Distribution::Zoned(zones)));
        assert_eq!(value("0xa55aa").bytes(), Ok(vec![0x0a, 0x55, 0xaa]));
    }
}
