//! Which names a sync concerns: `--exclude` and `--files-from`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::failure::printable;

#[derive(Default)]
pub struct Filter {
    any_kind: GlobSet,
    only_folders: GlobSet,
    /// The listed paths, and whether the source has had each.
    list: Option<BTreeMap<PathBuf, AtomicBool>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    /// It is neither copied nor deleted.
    Outside,
    /// A folder that leads to listed names.
    Above,
    Inside,
}

impl Filter {
    /// As in rsync, a pattern matches the end of a path, or with a leading `/` all of it. With a
    /// trailing `/` it matches only folders.
    pub fn excluding(patterns: &[String]) -> Result<Self, String> {
        let (mut any_kind, mut only_folders) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns {
            let set = if pattern.ends_with('/') { &mut only_folders } else { &mut any_kind };
            let path = pattern.trim_end_matches('/');
            let anchored = path.strip_prefix('/').or(path.strip_prefix("./"));
            let glob = anchored.map_or(format!("**/{path}"), String::from);
            let glob =
                GlobBuilder::new(&glob).literal_separator(true).empty_alternates(true).build();
            set.add(glob.map_err(|error| format!("--exclude {pattern:?}: {}", error.kind()))?);
        }
        let build = |set: GlobSetBuilder| set.build().map_err(|error| error.to_string());
        Ok(Self { any_kind: build(any_kind)?, only_folders: build(only_folders)?, list: None })
    }

    /// Keeps to the paths in `list`, one to a line or each ended by NUL.
    pub fn keeping_to(self, list: &[u8], is_nul_ended: bool) -> Result<Self, String> {
        let (list, end) = match is_nul_ended {
            true => (list, 0),
            false => (list.strip_prefix("\u{feff}".as_bytes()).unwrap_or(list), b'\n'),
        };
        let mut paths = BTreeMap::new();
        for (line, number) in list.split(|&byte| byte == end).zip(1..) {
            let line = line.strip_suffix(b"\r").filter(|_| !is_nul_ended).unwrap_or(line);
            if line.is_empty() || !is_nul_ended && line.trim_ascii().is_empty() {
                continue;
            }
            let path = Path::new(OsStr::from_bytes(line));
            let wrong = |problem| format!("line {number}, {}: {problem}", printable(path.as_ref()));
            if line.contains(&0) {
                return Err(format!("line {number} holds a NUL: add --from0, or save it as UTF-8"));
            }
            if path.components().any(|part| part == Component::ParentDir) {
                return Err(wrong("a path may not hold .."));
            }
            let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
            let path: PathBuf = names.collect();
            let is_top = path.as_os_str().is_empty();
            paths.insert(path, AtomicBool::new(is_top));
        }
        Ok(Self { list: Some(paths), ..self })
    }

    pub(super) fn has_list(&self) -> bool {
        self.list.is_some()
    }

    pub(super) fn excludes(&self, path: &Path, is_dir: bool) -> bool {
        !self.any_kind.is_empty() && self.any_kind.is_match(path)
            || is_dir && self.only_folders.is_match(path)
    }

    /// Whether the folder at `path` is synced whole.
    pub(super) fn covers(&self, path: &Path) -> bool {
        self.list.as_ref().is_none_or(|list| path.ancestors().any(|it| list.contains_key(it)))
    }

    fn listed_at_or_below(&self, path: &Path) -> impl Iterator<Item = &AtomicBool> {
        let from = (Bound::Included(path), Bound::Unbounded);
        let later = self.list.iter().flat_map(move |list| list.range::<Path, _>(from));
        later.take_while(move |(listed, _)| listed.starts_with(path)).map(|(_, seen)| seen)
    }

    /// Where the source's `path` stands. It counts as seen from now on.
    pub(super) fn visit(&self, path: &Path, is_dir: bool) -> Scope {
        if self.excludes(path, is_dir) {
            self.listed_at_or_below(path).for_each(|seen| seen.store(true, Relaxed));
            return Scope::Outside;
        }
        if let Some(seen) = self.list.as_ref().and_then(|list| list.get(path)) {
            seen.store(true, Relaxed);
        }
        match self.covers(path) {
            true => Scope::Inside,
            false if is_dir && self.listed_at_or_below(path).next().is_some() => Scope::Above,
            false => Scope::Outside,
        }
    }

    pub(super) fn unseen(&self) -> impl Iterator<Item = &PathBuf> {
        let listed = self.list.iter().flatten();
        listed.filter(|(_, seen)| !seen.load(Relaxed)).map(|(path, _)| path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_rsync() {
        for (pattern, path, is_dir, is_excluded) in [
            ("*.tmp", "a/b/.c.tmp", false, true),
            ("*.tmp", "a.tmp2", false, false),
            ("/logs", "logs", true, true),
            ("/logs", "a/logs", true, false),
            ("cache/", "a/cache", true, true),
            ("cache/", "a/cache", false, false),
            ("a/*.o", "x/a/b.o", false, true),
            ("a/*.o", "a/x/b.o", false, false),
            ("a/**/*.o", "a/x/y/b.o", false, true),
        ] {
            let filter = Filter::excluding(&[pattern.into()]).unwrap();
            assert_eq!(filter.excludes(path.as_ref(), is_dir), is_excluded, "{pattern} {path}");
        }
    }

    #[test]
    fn a_list_reads_alike_however_it_was_saved() {
        let read = |list: &str, is_nul_ended| {
            let filter = Filter::default().keeping_to(list.as_bytes(), is_nul_ended)?;
            Ok::<_, String>(filter.unseen().map(|it| it.display().to_string()).collect::<Vec<_>>())
        };
        for list in ["a/b\nc d", "\u{feff}./a/b\r\n \r\n/c d/\r\n\r\n", "c d\na//b\na/b\n"] {
            assert_eq!(read(list, false).unwrap(), ["a/b", "c d"], "{list:?}");
        }
        assert_eq!(read("a\nb\r\0", true).unwrap(), ["a\nb\r"]);
        assert!(read("a\n../b", false).unwrap_err().starts_with("line 2"));
        assert!(read("a\0b\0", false).unwrap_err().contains("--from0"));
    }
}
